"""Runs a packed row through a model and TRL's fused head, and hands the scores back in the padded shape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gd2po_trl.packing.layout import PackedLayout
from gd2po_trl.packing.planning import Row


def score_packed(
    model: torch.nn.Module,
    backbone: torch.nn.Module,
    input_ids: Tensor,  # (B, T)
    rows: Sequence[Row],
    completion_width: int,
    sampling_mask: Tensor | None,  # (B, completion_width, K)
) -> tuple[Tensor, Tensor | None]:
    """The log-probabilities and entropies of the completion tokens, each (B, completion_width) and 0 on padding."""
    width = input_ids.size(1)
    prompt_width = width - completion_width
    layout = PackedLayout(rows, prompt_width, width, input_ids.device)
    target_rows, target_columns = layout.targets // width, layout.targets % width - prompt_width
    tokens = input_ids.flatten()
    inputs = {
        "input_ids": tokens[layout.sources][None],
        "attention_mask": torch.ones_like(layout.sources)[None],
        # TRL passes no positions, so left padding counts. With absolute position embeddings that changes the result.
        "position_ids": (layout.sources % width)[None],
        "shift_labels": tokens[layout.targets][None],
    }
    if sampling_mask is not None:
        inputs["support_ids"] = sampling_mask[target_rows, target_columns][None]

    def keep_predictors(_module: Any, _args: Any, output: Any) -> Any:
        hidden = output.last_hidden_state
        output.last_hidden_state = hidden.index_select(1, layout.predictors.to(hidden.device))
        return output

    with backbone.register_forward_hook(keep_predictors):
        outputs = model(**inputs, fused_lm_head=True, packed_layout=layout)

    def padded(scores: Tensor) -> Tensor:
        empty = scores.new_zeros(len(rows), completion_width)
        return empty.index_put((target_rows.to(scores.device), target_columns.to(scores.device)), scores[0])

    return padded(outputs.log_probs), None if outputs.entropy is None else padded(outputs.entropy)
