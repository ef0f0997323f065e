"""The two trainers and their parts. Only `adapters/` touches the private state of TRL's and transformers' trainers."""

from gd2po_trl.trainer.gd2po_trainer import GD2POTrainer

__all__ = ["GD2POTrainer"]
