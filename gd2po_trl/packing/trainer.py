"""Where the speed-ups meet TRL."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object, is_peft_model
from torch import Tensor
from trl import GRPOTrainer
from trl.trainer.utils import permute_sequence_dict, split_tensor_dict

from gd2po_trl.packing import batches
from gd2po_trl.packing.attention import PACKED_ATTENTION
from gd2po_trl.packing.batches import Batch
from gd2po_trl.packing.forward import score_packed
from gd2po_trl.packing.planning import MemoryModel, Row, count_tokens, describe_rows, end_of_pass
from gd2po_trl.packing.prefill import generate_with_shared_prefill
from gd2po_trl.packing.support import choose_speed_ups
from gd2po_trl.scoped import replaced

_ORDER = "sampled_order"


@dataclass
class _Pass:
    """The micro-batches that one forward and backward pass stands for."""

    start: int
    stop: int
    scale: float | Tensor = 1.0
    live_counts: Sequence[int] = ()  # of each process


class PackingTrainer(GRPOTrainer):
    """`GRPOTrainer` with `skip_dropped_rollouts` and `share_prompts`.

    `_prepare_inputs` puts the rows that TRL has shuffled back into their groups, and gathers the live rows of one or
    more micro-batches into a pass, which runs in place of the last of them. `compute_loss` rescales TRL's loss on
    those rows. `_get_per_token_logps_and_entropies` packs them, and `_generate_single_turn` shares the prefill.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._speed_ups = choose_speed_ups(self)
        self._memory = MemoryModel.for_model(
            self.model.config.get_text_config(), self.args.device, self.args.activation_checkpointing,
            self._speed_ups.share,
        )  # fmt: skip
        self._described: list[Batch] | None = None
        self._rows_by_process: list[list[Row]] = []
        self._pass: _Pass | None = None
        self._until_backward_ends: ExitStack | None = None
        self._tokens_computed = self._tokens_sampled = 0

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any) -> Tensor:
        with ExitStack() as stack, replaced(self, _until_backward_ends=stack):
            return super().training_step(model, inputs, num_items_in_batch)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        batch = super()._generate_and_score_completions(inputs)
        if self.model.training and not self._is_vlm:
            batch[_ORDER] = torch.arange(len(batch["advantages"]))
        return batch

    def _prepare_inputs(self, generation_batch: Any) -> Batch:
        inputs = super()._prepare_inputs(generation_batch)
        if not self.model.training or self._is_vlm:
            return inputs
        if _ORDER in inputs:
            # Done with the switches off too, so that they change the speed and nothing else.
            shuffled = batches.join(self._buffered_inputs)
            grouped = permute_sequence_dict(shuffled, shuffled.pop(_ORDER).argsort())
            self._buffered_inputs: list[Batch] = split_tensor_dict(grouped, self.args.steps_per_generation)
            self._pass = None
        slot = self._step % self.args.steps_per_generation
        if self._until_backward_ends is None:  # not called by `training_step`, so no later call will end a pass
            return self._buffered_inputs[slot]
        if self._pass is None:
            self._pass = _Pass(slot, self._last_slot_of_pass(slot) + 1)
        if slot + 1 < self._pass.stop and not self.accelerator.sync_gradients:
            return {}
        self._pass.stop = slot + 1
        return self._rows_of_pass(self._pass)

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        if self._pass is None:
            return super().compute_loss(model, inputs, *args, **kwargs)
        assert self._until_backward_ends is not None
        if not inputs:  # waits for a later micro-batch
            # DeepSpeed fails on a backward pass that reaches no weight.
            self._until_backward_ends.enter_context(replaced(self.accelerator, backward=lambda *_, **__: None))
            return torch.zeros((), device=self.args.device)
        current, self._pass = self._pass, None
        with ExitStack() as stack:
            if not any(current.live_counts):  # a placeholder measures nothing
                stack.enter_context(replaced(self, _metrics={"train": defaultdict(list)}))
            if len(set(current.live_counts)) > 1:
                gather = partial(_gather_uneven_rows, self.accelerator.gather, max(current.live_counts))
                stack.enter_context(replaced(self.accelerator, gather=gather))
            return super().compute_loss(model, inputs, *args, **kwargs) * current.scale

    def _all_rows(self) -> list[list[Row]]:
        """The rows of the generation batch on each process. All plan alike from these, as collectives require."""
        if self._described is not self._buffered_inputs:
            self._described = self._buffered_inputs
            batch = batches.join(self._buffered_inputs)
            has_gradient = (batch["advantages"].view(len(batch["advantages"]), -1) * batches.loss_mask(batch)).any(1)
            live = has_gradient if self._speed_ups.skip else None
            rows = describe_rows(batch["prompt_ids"], batch["prompt_mask"], batch["completion_mask"], live)
            self._rows_by_process = gather_object([rows])
        return self._rows_by_process

    def _last_slot_of_pass(self, slot: int) -> int:
        if not self._speed_ups.merge:
            return slot
        size, accumulation = len(self._buffered_inputs[0]["advantages"]), self.args.gradient_accumulation_steps
        limit = min(self.args.steps_per_generation, slot + accumulation - self._step % accumulation)
        return end_of_pass(self._all_rows(), slot * size, limit * size, size, self._memory) // size - 1

    def _rows_of_pass(self, current: _Pass) -> Batch:
        size = len(self._buffered_inputs[0]["advantages"])
        rows_by_process = [rows[current.start * size : current.stop * size] for rows in self._all_rows()]
        self._log_tokens_saved(rows_by_process)
        whole = batches.join(self._buffered_inputs[current.start : current.stop])
        live = [index for index, row in enumerate(rows_by_process[self.accelerator.process_index]) if row.live]
        computed = batches.take(whole, live, self.pad_to_multiple_of) if live else batches.placeholder(whole)
        if self._speed_ups.skip or self._speed_ups.merge:
            current.scale = batches.loss_scale(self.loss_type, computed, whole, size)
        current.live_counts = [sum(row.live for row in rows) for rows in rows_by_process]
        return computed

    def _log_tokens_saved(self, rows_by_process: list[list[Row]]) -> None:
        for rows in rows_by_process:
            self._tokens_sampled += count_tokens(rows, shared=False)
            self._tokens_computed += count_tokens([row for row in rows if row.live], self._speed_ups.share)
        if self.accelerator.sync_gradients:
            self._metrics["train"]["gd2po/tokens_saved"].append(1 - self._tokens_computed / self._tokens_sampled)
            self._tokens_computed = self._tokens_sampled = 0

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, batch_size: int | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:  # fmt: skip
        # Activation checkpointing runs the layers again in the backward pass, so the packed attention has to stay
        # until that ends, and only `training_step` tells when it does.
        scope = self._until_backward_ends if torch.is_grad_enabled() else ExitStack()
        if not self._speed_ups.share or scope is None:
            return super()._get_per_token_logps_and_entropies(
                model, input_ids, attention_mask, logits_to_keep, batch_size, **kwargs
            )
        unwrapped = self.accelerator.unwrap_model(model)
        backbone = (unwrapped.get_base_model() if is_peft_model(unwrapped) else unwrapped).base_model
        prompts, completions = slice(None, -logits_to_keep), slice(-logits_to_keep, None)
        rows = describe_rows(input_ids[:, prompts], attention_mask[:, prompts], attention_mask[:, completions], None)
        sampling_mask = kwargs.get("sampling_mask")
        scope.enter_context(replaced(backbone.config, _attn_implementation=PACKED_ATTENTION))
        try:
            with self.accelerator.autocast():
                scores = [
                    score_packed(
                        model, backbone, input_ids[part], rows[part], logits_to_keep,
                        None if sampling_mask is None else sampling_mask[part],
                    )
                    for part in self._split_into_passes(rows, batch_size)
                ]  # fmt: skip
        finally:
            if not torch.is_grad_enabled():
                scope.close()
        entropies = [entropy for _, entropy in scores if entropy is not None and kwargs.get("compute_entropy")]
        return torch.cat([log_probs for log_probs, _ in scores]), torch.cat(entropies) if entropies else None, None

    def _split_into_passes(self, rows: list[Row], batch_size: int | None) -> list[slice]:
        if batch_size is None:
            return [slice(None)]
        rows_by_process, parts, start = gather_object([rows]), [], 0
        while start < len(rows):
            stop = end_of_pass(rows_by_process, start, len(rows), batch_size, self._memory)
            parts.append(slice(start, stop))
            start = stop
        return parts

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        if not self._speed_ups.prefill:
            return super()._generate_single_turn(*args, **kwargs)
        model = self.accelerator.unwrap_model(self.model_wrapped)
        with replaced(model, generate=partial(generate_with_shared_prefill, model, model.generate)):
            return super()._generate_single_turn(*args, **kwargs)


def _gather_uneven_rows(gather: Callable[[Tensor], Tensor], most_rows: int, values: Tensor) -> Tensor:
    """TRL gathers one clip ratio a row, which takes as many rows on each process. It passes over NaN."""
    if values.dim() == 1:
        values = torch.nn.functional.pad(values, (0, most_rows - len(values)), value=torch.nan)
    return gather(values)
