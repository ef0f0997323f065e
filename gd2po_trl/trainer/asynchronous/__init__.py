"""GD²PO on TRL's `AsyncGRPOTrainer`, whose rollouts are generated and scored in a process of their own."""
