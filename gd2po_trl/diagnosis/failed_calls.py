"""Tells, of the rollouts that lack a reward, whether its call has failed or the reward does not apply."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from gd2po_trl.diagnosis.rollout_table import RolloutTable
from gd2po_trl.goals.standing import Measured
from gd2po_trl.runs.logged_rollouts import LoggedRollouts
from gd2po_trl.runs.stored_run import Entry


def unscored_shares(
    table: RolloutTable, source: LoggedRollouts, first_step: float = -math.inf
) -> dict[str, float | None]:
    """By reward, the share of its calls from `first_step` on that have failed and left no score.

    It is None where values are missing and nothing records why.
    """
    steps = np.zeros(len(table.rewards)) if table.steps is None else table.steps
    rows = ~(steps < first_step)
    shares: dict[str, float | None] = {}
    for column, name in enumerate(table.reward_names):
        is_missing = np.isnan(table.rewards[rows, column])
        if not is_missing.any():
            shares[name] = 0.0
        elif table.failed is not None:
            unscored = int((table.failed[rows, column] & is_missing).sum())
            shares[name] = unscored / max(unscored + int((~is_missing).sum()), 1)
        else:
            shares[name] = _from_the_log(source.history, name, first_step, steps[rows][is_missing].max())
    return shares


def _from_the_log(history: Sequence[Entry], reward: str, first_step: float, last_missing: float) -> float | None:
    prefix = f"rewards/{reward}"
    entries = [entry for entry in history if f"{prefix}/failed" in entry]
    if history and not entries:  # a failure of this reward would have stopped the run
        return 0.0
    if any(shares := [Measured.logged(entry, prefix).unscored for entry in entries if entry["step"] >= first_step]):
        return fmean(shares)
    is_logged = any(entry["step"] >= last_missing for entry in history)  # a stopped run's tables outlast its log
    return 0.0 if is_logged else None
