"""The folders of runs and evaluations: their layout, and how they are read, written and uploaded."""
