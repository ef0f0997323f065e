"""The optimizer step: skips dropped rollouts and packs shared prompts, and leaves the gradient as it is."""
