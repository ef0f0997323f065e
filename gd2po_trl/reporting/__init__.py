"""Output for people and trackers: the terminal, plots, HTML reports, the model card and wandb."""
