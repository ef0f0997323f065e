"""The processes in which a plain reward function runs with `concurrency` or `timeout`."""
