"""Which speed-ups leave the gradient as it is, for a given model and settings, and the notices for the others."""

from dataclasses import dataclass
from typing import Literal

import torch
from accelerate.utils import gather_object
from torch import nn
from trl import GRPOTrainer

from gd2po_trl.messages import logger
from gd2po_trl.packing.batches import Batch, has_images
from gd2po_trl.packing.check import Verdict, check_packing, needs_whole_rows
from gd2po_trl.packing.forward import without_adapter_wrapper
from gd2po_trl.packing.loads import MemoryModel
from gd2po_trl.packing.prefill import PLAIN_GENERATION_KWARGS, SharedPrefill
from gd2po_trl.pretrained import steady_rotary_length

_STEPS_OF_THE_UPDATE = (
    "compute_loss",
    "_compute_loss",
    "training_step",
    "_prepare_inputs",
    "_get_per_token_logps_and_entropies",
)
_OWN_MODULES = ("gd2po_trl.", "trl.trainer.grpo_trainer", "transformers.trainer")


@dataclass(frozen=True)
class Choice:
    skip: bool  # leave out rollouts whose advantage is 0
    share: bool  # pack a pass into one row, with each common prefix once
    # What the loss needs of TRL's micro-batches: nothing, each whole within a pass, or a pass for each.
    micro_batches: Literal["free", "whole", "apart"]
    # Where the loss depends on who shares a micro-batch, this must not depend on the switches.
    by_length: bool
    free_positions: int
    prefill: SharedPrefill | None


class SpeedUps:
    """Chooses at the first batch, when the model is placed, sharded and patched as it will train."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer, config = trainer, trainer.model.config
        self._steady_length = steady_rotary_length(config)
        self._choice: Choice | None = None
        self._said: set[str] = set()
        self.memory = MemoryModel.for_model(
            config.get_text_config(), trainer.args.device, trainer.args.activation_checkpointing
        )

    def forget(self) -> None:
        self._choice = None

    def choose(self) -> Choice:
        """The first call runs the model, so every process must make it."""
        self._choice = self._choice or self._choose_anew()
        return self._choice

    def _choose_anew(self) -> Choice:
        trainer, args = self._trainer, self._trainer.args
        watched, shaped = _why_the_update_is_watched(trainer), _why_shapes_matter(trainer)
        apart = watched or shaped or _why_micro_batches_stay_apart(trainer)
        micro_batches: Literal["free", "whole", "apart"] = "whole" if trainer.aux_loss_enabled else "free"
        micro_batches = "apart" if apart else micro_batches
        skip = self._allow(
            "skip_dropped_rollouts", args.skip_dropped_rollouts, watched, shaped, *_why_not_skip(trainer)
        )

        unshareable, verdict = shaped or _why_the_adapter_needs_whole_rows(trainer), Verdict("it is not checked")
        if not unshareable and (args.share_prompts or (micro_batches != "free" and not watched)):
            verdict = self._check_the_model()
        refusal = None
        if verdict.problem and not unshareable and not watched:
            refusal = (
                f"this {trainer.model.config.model_type} cannot be packed, since {verdict.problem}. A model of "
                "a family that docs/performance.md has tests for brings it back"
            )
        share = self._allow("share_prompts", args.share_prompts, unshareable, refusal, watched)
        generates = args.share_prompts and not unshareable and not args.use_vllm and trainer.rollout_func is None
        prefill = self._allow("Prompt sharing in generation", generates, _why_not_prefill(trainer))
        micro_batches = "apart" if micro_batches == "whole" and not share else micro_batches
        if args.token_budget and micro_batches != "free":
            reason = apart or "the MoE auxiliary loss is taken over each. router_aux_loss_coef: 0 lifts that"
            self._say(
                f"token_budget does not {'split' if micro_batches == 'whole' else 'resize'} micro-batches: {reason}."
            )
        if (skip or share) and any(isinstance(module, nn.Dropout) and module.p for module in trainer.model.modules()):
            self._say(
                "The model uses dropout. skip_dropped_rollouts and share_prompts draw other dropout masks than TRL "
                "would, so the gradient is the same on average, not draw for draw. disable_dropout makes it exact."
            )
        by_length = bool(watched or verdict.problem)
        return Choice(
            skip, share, micro_batches, by_length, verdict.free_positions, SharedPrefill(verdict) if prefill else None
        )

    def leaves_to_trl(self, batch: Batch, width: int) -> bool:
        """Whether a batch is one that no speed-up serves."""
        return self._why_left_to_trl(batch, width) is not None

    def any_process_leaves_to_trl(self, batch: Batch, width: int) -> bool:
        """The processes must run as many passes as each other, so one such batch decides for all."""
        if not self._trainer._is_vlm and not self._steady_length:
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

    def _check_the_model(self) -> Verdict:
        trainer = self._trainer
        bare = without_adapter_wrapper(trainer.accelerator.unwrap_model(trainer.model))
        with trainer.accelerator.autocast():
            verdict = check_packing(trainer.model, bare, torch.device(trainer.args.device))
        return min(gather_object([verdict]), key=lambda each: (not each.problem, each.free_positions))

    def _allow(self, name: str, wanted: bool, *obstacles: str | None) -> bool:
        found = list(filter(None, obstacles))
        if wanted and found:
            self._say(f"{name} is off: {'. Also, '.join(found)}.")
        return wanted and not found

    def _say(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            logger.warning(notice)


def _why_the_update_is_watched(trainer: GRPOTrainer) -> str | None:
    """Such code would see fewer and fuller micro-batches than under TRL, and an added term would count less often."""
    for name in _STEPS_OF_THE_UPDATE:
        for owner in (trainer, *type(trainer).__mro__):
            module = getattr(vars(owner).get(name), "__module__", None) or ""
            if name in vars(owner) and not module.startswith(_OWN_MODULES):
                return (
                    f"{getattr(owner, '__name__', 'this trainer')} overrides {name}, which therefore gets each "
                    "micro-batch as it would under TRL. Overriding compute_advantages or using a callback instead "
                    "brings it back"
                )
    return None


def _why_entropy_ties_rows(trainer: GRPOTrainer) -> str | None:
    if trainer._entropy_bonus_enabled:
        return "the entropy bonus acts on every rollout. entropy_coef: 0, without use_adaptive_entropy, brings it back"
    if trainer.top_entropy_quantile < 1:
        return (
            "top_entropy_quantile is taken over every rollout of a micro-batch. top_entropy_quantile: 1 brings it back"
        )
    return None


def _why_micro_batches_stay_apart(trainer: GRPOTrainer) -> str | None:
    if trainer.loss_type == "bnpo":
        return "bnpo divides by the tokens of each micro-batch. loss_type: dapo brings it back"
    return _why_entropy_ties_rows(trainer)


def _why_not_skip(trainer: GRPOTrainer) -> list[str | None]:
    reasons = [_why_entropy_ties_rows(trainer)]
    if trainer.aux_loss_enabled:
        reasons.append(
            "the MoE auxiliary loss counts every token of a micro-batch. router_aux_loss_coef: 0 brings it back"
        )
    if trainer.beta:
        reasons.append("with beta above 0, dropped rollouts still get the KL term. beta: 0 brings it back")
    return reasons


def _why_shapes_matter(trainer: GRPOTrainer) -> str | None:
    args = trainer.args
    if args.neftune_noise_alpha:
        return "NEFTune scales its noise by the padded length. neftune_noise_alpha: null brings it back"
    if args.torch_compile:
        return "a compiled model would be compiled again for each new shape. torch_compile: false brings it back"
    if args.device.type in ("xla", "neuron"):
        return "this device compiles the model again for each new shape. A GPU or a CPU brings it back"
    return None


def _why_the_adapter_needs_whole_rows(trainer: GRPOTrainer) -> str | None:
    if needs_whole_rows(trainer.model):
        return "the adapter acts on each whole sequence. Plain LoRA brings it back"
    return None


def _why_not_prefill(trainer: GRPOTrainer) -> str | None:
    args, defaults = trainer.args, trainer.model.generation_config
    if args.use_transformers_continuous_batching:
        return "continuous batching keeps its own cache. use_transformers_continuous_batching: false brings it back"
    if args.cache_implementation or defaults.cache_implementation or (defaults.num_beams or 1) > 1:
        return "generation is set to a special cache or to beam search. The default cache and one beam bring it back"
    if unusual := sorted(set(args.generation_kwargs or {}) - PLAIN_GENERATION_KWARGS):
        return f"it is not tested with generation_kwargs {unusual}. Leaving them out brings it back"
    if trainer.is_fsdp_enabled or (trainer._dist.is_zero3 and not args.ds3_gather_for_generation):
        return "the weights stay sharded while the model generates. ZeRO with ds3_gather_for_generation brings it back"
    return None
