"""Saves what a run needs to go on exactly, and restores it."""
