"""The rewards that a recipe can name without a file: ours, and wrappers of TRL's."""
