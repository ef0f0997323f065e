"""From scored rollouts to advantages and their metrics. Nothing here knows a trainer."""
