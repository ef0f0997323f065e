"""Chooses the speed-ups that leave the gradient as it is for a model and its settings, and scores with them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from peft import LoraConfig
from peft.helpers import disable_input_dtype_casting
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from gd2po_trl.common.messages import UserError, logger
from gd2po_trl.common.pretrained import steady_rotary_length
from gd2po_trl.config import GD2POConfig
from gd2po_trl.packing.batches import Batch, has_images
from gd2po_trl.packing.check import PackingSupport, check_packing, needs_whole_rows
from gd2po_trl.packing.forward import TokenScores, reading_packed_rows, score_packed, without_adapter_wrapper
from gd2po_trl.packing.planning import Capacity, MemoryModel, describe, plan_packed, unpadded
from gd2po_trl.packing.prefill import PLAIN_GENERATION_KWARGS, SharedPrefill

# What the loss needs of TRL's micro-batches: nothing, each whole within a pass, or a pass for each.
MicroBatches = Literal["free", "whole", "apart"]


class TrainingSetup(NamedTuple):
    """What the speed-ups need to know of a trainer."""

    args: GD2POConfig
    accelerator: Accelerator
    model: Any
    loss_type: str
    beta: float
    top_entropy_quantile: float
    pad_to_multiple_of: int | None
    has_entropy_bonus: bool
    has_aux_loss: bool  # of a mixture of experts
    has_rollout_func: bool
    reads_images: bool
    generates_sharded: bool
    splits_rows: bool  # tensor, context or sequence parallelism, under which the processes must keep the same rows
    update_override: str | None  # who overrides which method of the update, as in "MyTrainer overrides compute_loss"


@dataclass(frozen=True)
class Choice:
    """The speed-ups that a run uses."""

    skip: bool  # leave out rollouts whose advantage is 0
    share: bool  # pack a pass into one row, with each common prefix once
    micro_batches: MicroBatches
    # Where the loss depends on who shares a micro-batch, this must not depend on the switches.
    by_length: bool  # sort the rollouts by their length before cutting them into micro-batches
    free_positions: int  # as in `PackingSupport`
    prefill: SharedPrefill | None


class SpeedUps:
    """Chooses the speed-ups at the first batch, when the model is placed, sharded and patched as it will train."""

    def __init__(self, describe_setup: Callable[[], TrainingSetup]) -> None:
        self.describe_setup = describe_setup
        setup = describe_setup()
        config = setup.model.config
        self._reads_images = setup.reads_images
        self._steady_length = steady_rotary_length(config)
        self._choice: Choice | None = None
        self._said: set[str] = set()
        self.memory = MemoryModel.for_model(
            config.get_text_config(), setup.args.device, setup.args.activation_checkpointing
        )

    def forget(self) -> None:
        self._choice = None

    def choose(self) -> Choice:
        """The speed-ups of this run. The first call runs the model, so every process must make it."""
        self._choice = self._choice or self._choose_anew()
        return self._choice

    def _choose_anew(self) -> Choice:
        setup = self.describe_setup()
        args = setup.args
        against = _obstacles(setup)
        is_overridden = setup.update_override is not None
        is_free = not (against["regrouping"] or setup.has_aux_loss)
        skip = self._allow("skip_dropped_rollouts", args.skip_dropped_rollouts, against["skipping"])

        support = PackingSupport("it is not checked")
        if not against["packing"] and (args.share_prompts or not (is_free or is_overridden)):
            support = _check_the_model(setup)
        unshareable = against["packing"] + against["sharing"]
        if support.problem and not unshareable:
            unshareable.append(
                f"this {setup.model.config.model_type} cannot be packed, since {support.problem}. A model of "
                "a family that docs/training.md names as tested brings it back"
            )
        share = self._allow("share_prompts", args.share_prompts, unshareable)
        generates = args.share_prompts and not (against["packing"] or args.use_vllm or setup.has_rollout_func)
        prefill = self._allow("Prompt sharing in generation", generates, against["prefill"])
        micro_batches: MicroBatches = "free" if is_free else "whole" if share and not against["regrouping"] else "apart"
        if args.token_budget and not is_free:
            of_experts = "the MoE auxiliary loss is taken over each. router_aux_loss_coef: 0 lifts that"
            verb = "split" if micro_batches == "whole" else "resize"
            self._say(f"token_budget does not {verb} micro-batches: {next(iter(against['regrouping']), of_experts)}.")
        if (skip or share) and any(isinstance(module, nn.Dropout) and module.p for module in setup.model.modules()):
            self._say(
                "The model uses dropout. skip_dropped_rollouts and share_prompts draw other dropout masks than TRL "
                "would, so the gradient is the same on average, not draw for draw. disable_dropout makes it exact."
            )
        by_length = bool(is_overridden or support.problem)
        shared_prefill = SharedPrefill(support) if prefill else None
        return Choice(skip, share, micro_batches, by_length, support.free_positions, shared_prefill)

    def leaves_to_trl(self, batch: Batch, width: int) -> bool:
        """Whether no speed-up can serve a batch, so that TRL computes it in its own way."""
        return self._why_left_to_trl(batch, width) is not None

    def any_process_leaves_to_trl(self, batch: Batch, width: int) -> bool:
        """Whether `leaves_to_trl` holds on any process. That decides for all, which must run as many passes."""
        if not self._reads_images and not self._steady_length:
            return False
        reason = next(filter(None, gather_object([self._why_left_to_trl(batch, width)])), None)
        if reason and (self.choose().skip or self.choose().share):
            self._say(f"skip_dropped_rollouts and share_prompts are off for {reason}.")
        return reason is not None

    def _why_left_to_trl(self, batch: Batch, width: int) -> str | None:
        if has_images(batch):
            return "batches with images. A generation batch of text alone gets them"
        if self._steady_length and width > self._steady_length:
            return (
                f"batches over {self._steady_length:,} tokens wide, where this rotary embedding changes with the "
                "longest sequence of a pass. A max_prompt_length and max_completion_length within that bring them back"
            )
        return None

    def _allow(self, name: str, wanted: bool, obstacles: list[str]) -> bool:
        if wanted and obstacles:
            self._say(f"{name} is off: {'. Also, '.join(obstacles)}.")
        return wanted and not obstacles

    def _say(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            logger.warning(notice)


def _check_the_model(setup: TrainingSetup) -> PackingSupport:
    """Try packing on every process, and go by the worst result."""
    bare = without_adapter_wrapper(setup.accelerator.unwrap_model(setup.model))
    with setup.accelerator.autocast():
        support = check_packing(setup.model, bare, torch.device(setup.args.device))
    return min(gather_object([support]), key=lambda each: (not each.problem, each.free_positions))


def _obstacles(setup: TrainingSetup) -> dict[str, list[str]]:
    """Why this setup rules out each speed-up, and what would bring it back.

    The keys are "skipping" rollouts, "regrouping" TRL's micro-batches, "sharing" prompts in the update, sharing them
    in generation's "prefill", and "packing", which both kinds of sharing need.
    """
    args = setup.args
    defaults = setup.model.generation_config
    against: dict[str, list[str]] = defaultdict(list)

    def rule_out(speed_ups: Sequence[str], reason: str, remedy: str) -> None:
        for each in speed_ups:
            against[each].append(f"{reason}. {remedy} brings it back")

    new_rows = ["skipping", "regrouping"]
    new_shapes = [*new_rows, "packing"]
    if setup.update_override:  # it would see fewer and fuller micro-batches, and an added term would count less often
        reason = f"{setup.update_override}, which therefore gets each micro-batch as it would under TRL"
        rule_out([*new_rows, "sharing"], reason, "Overriding compute_advantages or using a callback instead")
    if args.neftune_noise_alpha:
        rule_out(new_shapes, "NEFTune scales its noise by the padded length", "neftune_noise_alpha: null")
    if args.torch_compile:
        rule_out(new_shapes, "a compiled model would be compiled again for each new shape", "torch_compile: false")
    if args.device.type in ("xla", "neuron"):
        rule_out(new_shapes, "this device compiles the model again for each new shape", "A GPU or a CPU")
    if needs_whole_rows(setup.model):
        rule_out(["packing"], "the adapter acts on each whole sequence", "Plain LoRA")
    if setup.loss_type == "bnpo":
        rule_out(["regrouping"], "bnpo divides by the tokens of each micro-batch", "loss_type: dapo")
    if setup.has_entropy_bonus:
        rule_out(new_rows, "the entropy bonus acts on every rollout", "entropy_coef: 0, without use_adaptive_entropy,")
    if setup.top_entropy_quantile < 1:
        rule_out(new_rows, "top_entropy_quantile is taken over a whole micro-batch", "top_entropy_quantile: 1")
    if setup.has_aux_loss:
        rule_out(["skipping"], "the MoE auxiliary loss counts every token of a micro-batch", "router_aux_loss_coef: 0")
    if setup.beta:
        rule_out(["skipping"], "with beta above 0, dropped rollouts still get the KL term", "beta: 0")
    if args.use_transformers_continuous_batching:
        rule_out(["prefill"], "continuous batching keeps its own cache", "use_transformers_continuous_batching: false")
    if args.cache_implementation or defaults.cache_implementation or (defaults.num_beams or 1) > 1:
        rule_out(["prefill"], "generation uses a special cache or beam search", "The default cache with one beam")
    if unusual := sorted(set(args.generation_kwargs or {}) - PLAIN_GENERATION_KWARGS):
        rule_out(["prefill"], f"it is not tested with generation_kwargs {unusual}", "Leaving them out")
    if setup.generates_sharded:
        rule_out(["prefill"], "the weights stay sharded in generation", "ZeRO with ds3_gather_for_generation")
    return against


def score_in_packed_passes(
    speed_ups: SpeedUps,
    model: torch.nn.Module,
    input_ids: Tensor,  # (B, T)
    attention_mask: Tensor,  # (B, T)
    completion_width: int,
    batch_size: int | None,
    sampling_mask: Tensor | None,
    rows_per_aux_loss: int | None,
    scope: ExitStack,
) -> TokenScores:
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
    if setup.accelerator.native_amp and isinstance(getattr(setup.model, "active_peft_config", None), LoraConfig):
        # LoRA would copy each of its inputs to float32, only for autocast to round it back.
        scope.enter_context(disable_input_dtype_casting(bare))

    def run(rows: list[int]) -> TokenScores:
        support = None if sampling_mask is None or not rows else sampling_mask[rows]
        chosen = [rollouts[row] for row in rows] or [rollouts[0]._replace(completion=rollouts[0].completion[:0])]
        with setup.accelerator.autocast():
            return score_packed(model, bare, chosen, completion_width, input_ids.device, support, rows_per_aux_loss)

    if is_one_pass:
        return run(list(range(len(rollouts))))
    rows_by_process = gather_object([describe(rollouts)])
    size = min(batch_size or len(rollouts), *map(len, rows_by_process))
    all_rows = [row for rows in rows_by_process for row in rows]
    capacity = Capacity(speed_ups.memory, all_rows, size, setup.args.token_budget)
    plan = plan_packed(rows_by_process, capacity, tied=False, may_move=False)
    passes = [[row for _, row in places[setup.accelerator.process_index]] for places in plan]
    scored = [scores for rows, scores in zip(passes, [run(rows) for rows in passes], strict=True) if rows]
    order = torch.tensor([row for rows in passes for row in rows]).argsort()
    entropies = [scores.entropies for scores in scored if scores.entropies is not None]
    log_probs = torch.cat([scores.log_probs for scores in scored])[order]
    return TokenScores(log_probs, torch.cat(entropies)[order] if entropies else None, None, 0)


def check_torch_version(fsdp_version: int | None) -> None:
    if fsdp_version == 2 and torch.__version__ < "2.13.0.dev0":
        raise UserError(
            f"FSDP2 needs torch 2.13 or later with TRL's fused head, and this is torch {torch.__version__}. "
            "Upgrade torch, or launch with zero3.yaml."
        )


def reshard(model: torch.nn.Module) -> None:
    """Reshard FSDP's modules. A pass without gradients leaves some gathered, on which TRL's sync to vLLM fails."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
