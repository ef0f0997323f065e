"""The one evaluation: `sampling.sample` gives `Scores`, and `verdict.judge` holds those against the goals.

The trainer's evaluations, `start`, `verify`, `eval rewards`, `diagnose --config` and `compare` all go this way.
"""
