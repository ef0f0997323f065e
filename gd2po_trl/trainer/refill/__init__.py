"""`refill_rounds`: groups without a signal make way for fresh prompts."""
