"""GD²PO for TRL: reinforcement learning with several rewards that disagree."""

from typing import TYPE_CHECKING

from gd2po_trl.common.lazy import on_first_use

if TYPE_CHECKING:
    from gd2po_trl.advantages.estimator import compute_advantages
    from gd2po_trl.config import AsyncGD2POConfig, GD2POConfig
    from gd2po_trl.trainer import GD2POTrainer
    from gd2po_trl.trainer.asynchronous.async_trainer import AsyncGD2POTrainer

__all__ = ["AsyncGD2POConfig", "AsyncGD2POTrainer", "GD2POConfig", "GD2POTrainer", "compute_advantages"]
__getattr__ = on_first_use(
    __name__,
    AsyncGD2POConfig=".config",
    AsyncGD2POTrainer=".trainer.asynchronous.async_trainer",
    GD2POConfig=".config",
    GD2POTrainer=".trainer",
    compute_advantages=".advantages",
)
