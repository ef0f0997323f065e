"""Plumbing that every layer may use: messages, files, processes, and loading models and users' code."""
