"""The exact speed-ups: skip rollouts that carry no gradient, and compute each common prefix once."""
