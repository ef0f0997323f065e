"""The GD²PO advantage estimator (Liu et al., arXiv 2606.16771): tensors in, tensors out.

Shapes: N rollouts in P consecutive groups of G, with M rewards each.
"""

from typing import TYPE_CHECKING

from gd2po_trl.common.lazy import on_first_use

if TYPE_CHECKING:
    from gd2po_trl.advantages.estimator import AdvantageResult, batch_stage, compute_advantages
    from gd2po_trl.goals.controller import GoalController

__all__ = ["AdvantageResult", "GoalController", "batch_stage", "compute_advantages"]
__getattr__ = on_first_use(
    __name__,
    AdvantageResult=".estimator",
    GoalController="..goals.controller",  # released under this package's name
    batch_stage=".estimator",
    compute_advantages=".estimator",
)
