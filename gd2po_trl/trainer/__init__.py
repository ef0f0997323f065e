"""The one place that subclasses a TRL trainer or touches its private state."""

from gd2po_trl.trainer.gd2po_trainer import GD2POTrainer

__all__ = ["GD2POTrainer"]
