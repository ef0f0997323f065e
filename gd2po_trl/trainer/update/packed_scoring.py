"""Scores the tokens of a padded batch in packed passes."""

from contextlib import ExitStack

import torch
from accelerate.utils import gather_object
from torch import Tensor

from gd2po_trl.packing.forward import reading_packed_rows, without_adapter_wrapper
from gd2po_trl.packing.loads import Capacity, Rollout, describe, unpadded
from gd2po_trl.packing.planning import plan_packed
from gd2po_trl.packing.scoring import Scores, score_packed
from gd2po_trl.trainer.update.speed_ups import SpeedUps


def score(
    speed_ups: SpeedUps,
    model: torch.nn.Module,
    input_ids: Tensor,  # (B, T)
    attention_mask: Tensor,  # (B, T)
    completion_width: int,
    batch_size: int | None,
    sampling_mask: Tensor | None,
    rows_per_aux_loss: int | None,
    scope: ExitStack,
) -> Scores:
    """The completions' log-probabilities and entropies, as TRL's padded pass gives them.

    The model reads packed rows until `scope` ends.
    """
    setup = speed_ups.describe_setup()
    bare = without_adapter_wrapper(setup.accelerator.unwrap_model(model))
    keep_positions = input_ids.size(1) > speed_ups.choose().free_positions
    rollouts = unpadded(input_ids, attention_mask, completion_width, keep_positions)
    # The update's passes come planned, and an auxiliary loss is taken over all that is given.
    is_one_pass = torch.is_grad_enabled() or rows_per_aux_loss or not (batch_size or setup.args.token_budget)
    scope.enter_context(reading_packed_rows(bare))

    def run(rows: list[int]) -> Scores:
        support = None if sampling_mask is None or not rows else sampling_mask[rows]
        chosen = [rollouts[row] for row in rows] or [rollouts[0]._replace(completion=rollouts[0].completion[:0])]
        with setup.accelerator.autocast():
            return score_packed(model, bare, chosen, completion_width, input_ids.device, support, rows_per_aux_loss)

    if is_one_pass:
        return run(list(range(len(rollouts))))
    passes = _plan(speed_ups, rollouts, batch_size or len(rollouts))
    scored = [scores for rows, scores in zip(passes, [run(rows) for rows in passes], strict=True) if rows]
    order = torch.tensor([row for rows in passes for row in rows]).argsort()
    entropies = [scores.entropies for scores in scored if scores.entropies is not None]
    log_probs = torch.cat([scores.log_probs for scores in scored])[order]
    return Scores(log_probs, torch.cat(entropies)[order] if entropies else None, None, 0)


def _plan(speed_ups: SpeedUps, rollouts: list[Rollout], batch_size: int) -> list[list[int]]:
    setup = speed_ups.describe_setup()
    rows_by_process = gather_object([describe(rollouts)])
    all_rows = [row for rows in rows_by_process for row in rows]
    batch_size = min(batch_size, *map(len, rows_by_process))
    capacity = Capacity(speed_ups.memory, all_rows, batch_size, setup.args.token_budget)
    plan = plan_packed(rows_by_process, capacity, tied=False, may_move=False)
    return [[row for _, row in places[setup.accelerator.process_index]] for places in plan]
