"""Scores the tokens of a padded batch in packed passes, with each prompt once."""

from contextlib import ExitStack

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, is_peft_model
from torch import Tensor

from gd2po_trl.packing.attention import PACKED_ATTENTION
from gd2po_trl.packing.forward import score_packed
from gd2po_trl.packing.planning import MemoryModel, Row, describe_rows, end_of_pass
from gd2po_trl.trainer.scoped import replaced


class PackedScorer:
    def __init__(self, accelerator: Accelerator, memory: MemoryModel) -> None:
        self._accelerator, self._memory = accelerator, memory

    def score(
        self,
        model: torch.nn.Module,
        input_ids: Tensor,  # (B, T)
        attention_mask: Tensor,  # (B, T)
        completion_width: int,
        batch_size: int | None,
        sampling_mask: Tensor | None,
        scope: ExitStack,
    ) -> tuple[Tensor, Tensor | None]:
        """Log-probabilities and entropies, each (B, completion_width). Attention is packed until `scope` ends."""
        unwrapped = self._accelerator.unwrap_model(model)
        backbone = (unwrapped.get_base_model() if is_peft_model(unwrapped) else unwrapped).base_model
        prompts, completions = slice(None, -completion_width), slice(-completion_width, None)
        rows = describe_rows(input_ids[:, prompts], attention_mask[:, prompts], attention_mask[:, completions], None)
        scope.enter_context(replaced(backbone.config, _attn_implementation=PACKED_ATTENTION))
        scores = []
        with self._accelerator.autocast():
            for part in self._split_into_passes(rows, batch_size):
                support = None if sampling_mask is None else sampling_mask[part]
                scores.append(score_packed(model, backbone, input_ids[part], rows[part], completion_width, support))
        entropies = [entropy for _, entropy in scores if entropy is not None]
        return torch.cat([log_probs for log_probs, _ in scores]), torch.cat(entropies) if entropies else None

    def _split_into_passes(self, rows: list[Row], batch_size: int | None) -> list[slice]:
        if batch_size is None:
            return [slice(None)]
        rows_by_process, parts, start = gather_object([rows]), [], 0
        while start < len(rows):
            stop = end_of_pass(rows_by_process, start, len(rows), batch_size, self._memory)
            parts.append(slice(start, stop))
            start = stop
        return parts
