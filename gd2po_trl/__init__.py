"""GD²PO for TRL: reinforcement learning with several rewards that disagree."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gd2po_trl.advantages import compute_advantages
    from gd2po_trl.config import GD2POConfig
    from gd2po_trl.trainer import GD2POTrainer

__all__ = ["GD2POConfig", "GD2POTrainer", "compute_advantages"]

# Loaded on first use, so that `gd2po --help` needs no torch and the maths needs no TRL.
_MODULES = {"compute_advantages": "advantages", "GD2POConfig": "config", "GD2POTrainer": "trainer"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
