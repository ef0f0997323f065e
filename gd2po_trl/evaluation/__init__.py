"""Decodes and scores completions without training, for `gd2po eval` and `gd2po diagnose --config`."""
