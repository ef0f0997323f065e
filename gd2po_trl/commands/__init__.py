"""The subcommands of `gd2po`. Each module's `run` takes the options that `main` has parsed."""
