"""Which speed-ups are known to leave the gradient as it is, for a given model and settings."""

from dataclasses import dataclass

from torch import nn
from trl import GRPOTrainer

from gd2po_trl.messages import logger
from gd2po_trl.packing.architectures import PACKABLE_MODEL_TYPES, can_share_prefill
from gd2po_trl.packing.prefill import PLAIN_GENERATION_KWARGS

STEPS_OF_THE_UPDATE = (
    "compute_loss",
    "_compute_loss",
    "training_step",
    "_prepare_inputs",
    "_get_per_token_logps_and_entropies",
)
_OWN_MODULES = ("gd2po_trl.", "trl.trainer.grpo_trainer", "transformers.trainer")


@dataclass(frozen=True)
class SpeedUps:
    skip: bool  # leave out rollouts whose advantage is 0
    share: bool  # pack a pass into one row, with each prompt once
    merge: bool  # let one pass take several micro-batches
    prefill: bool  # prefill each distinct prompt once in `generate`


def choose_speed_ups(trainer: GRPOTrainer) -> SpeedUps:
    """What `trainer` asks for, less what is not known to be safe. Logs each reason."""
    args = trainer.args
    watched = _why_the_update_is_watched(trainer)
    coupling = watched or _why_rows_are_coupled(trainer)
    skip = _allowed("skip_dropped_rollouts", args.skip_dropped_rollouts, coupling or _why_not_skip(trainer))
    unshareable = _why_not_share(trainer)
    share = _allowed("share_prompts", args.share_prompts, unshareable or watched)
    generates = args.share_prompts and not unshareable and not args.use_vllm and trainer.rollout_func is None
    prefill = _allowed("Prompt sharing in generation", generates, _why_not_prefill(trainer))
    if (skip or share) and any(isinstance(module, nn.Dropout) and module.p for module in trainer.model.modules()):
        logger.warning(
            "The model uses dropout. skip_dropped_rollouts and share_prompts draw other dropout masks than TRL would, "
            "so the gradient is the same on average, not draw for draw. Set disable_dropout to make it exact."
        )
    # `bnpo` divides by the tokens of each micro-batch, which one joint pass cannot do.
    merge = (skip or share) and not coupling and args.loss_type != "bnpo"
    return SpeedUps(skip, share, merge, prefill)


def _allowed(name: str, wanted: bool, obstacle: str | None) -> bool:
    if wanted and obstacle:
        logger.warning(f"{name} is off: {obstacle}.")
    return wanted and not obstacle


def _why_the_update_is_watched(trainer: GRPOTrainer) -> str | None:
    """Such code would see fewer and fuller micro-batches than under TRL, and an added term would count less often."""
    for name in STEPS_OF_THE_UPDATE:
        for owner in (trainer, *type(trainer).__mro__):
            module = getattr(vars(owner).get(name), "__module__", None) or ""
            if name in vars(owner) and not module.startswith(_OWN_MODULES):
                where = getattr(owner, "__name__", "this trainer")
                return f"{where} overrides {name}, which therefore gets each micro-batch as it would under TRL"
    return None


def _why_rows_are_coupled(trainer: GRPOTrainer) -> str | None:
    if trainer._is_vlm:
        return "the model takes images"
    if trainer.aux_loss_enabled:
        return "the MoE auxiliary loss counts every token of a micro-batch"
    if trainer._entropy_bonus_enabled:
        return "the entropy bonus acts on every rollout"
    if trainer.top_entropy_quantile < 1:
        return "top_entropy_quantile is taken over every rollout of a micro-batch"
    return None


def _why_not_skip(trainer: GRPOTrainer) -> str | None:
    if trainer.beta:
        return "with beta above 0, dropped rollouts still get the KL term"
    return _why_shapes_matter(trainer)


def _why_shapes_matter(trainer: GRPOTrainer) -> str | None:
    args = trainer.args
    if args.neftune_noise_alpha:
        return "NEFTune scales its noise by the padded length"
    if args.torch_compile or args.device.type in ("xla", "neuron"):
        return "a compiled model would be compiled again for each new shape"
    rope = getattr(trainer.model.config.get_text_config(), "rope_parameters", None)
    if "dynamic" in str(rope) or "longrope" in str(rope):
        return "this rotary embedding changes with the longest sequence of a pass"
    return None


def _why_not_share(trainer: GRPOTrainer) -> str | None:
    config = trainer.model.config
    if trainer._is_vlm:
        return "the model takes images"
    if config.model_type not in PACKABLE_MODEL_TYPES:
        return f"it is tested for {', '.join(PACKABLE_MODEL_TYPES)}, and the model is a {config.model_type}"
    base = trainer.model.get_base_model() if hasattr(trainer.model, "peft_config") else trainer.model
    if not type(base.base_model).__module__.startswith("transformers.models."):
        return "the model brings its own code"
    if config._attn_implementation not in ("sdpa", "eager"):
        return f"it is tested against 'sdpa' and 'eager' attention, not {config._attn_implementation!r}"
    if getattr(config, "attn_logit_softcapping", None):
        return "the model caps its attention logits"
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        return "the model's attention is not causal"
    if trainer.args.use_liger_kernel:
        return "it is not tested with use_liger_kernel"
    for adapter in getattr(trainer.model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or adapter.alora_invocation_tokens:
            return "of the PEFT methods, it is tested with LoRA alone"
    return _why_shapes_matter(trainer)


def _why_not_prefill(trainer: GRPOTrainer) -> str | None:
    args, defaults = trainer.args, trainer.model.generation_config
    if not can_share_prefill(trainer.model.config):
        return "the config has a sliding window, which this model's cache follows and its attention does not"
    if args.use_transformers_continuous_batching:
        return "continuous batching keeps its own cache"
    if args.cache_implementation or defaults.cache_implementation or (defaults.num_beams or 1) > 1:
        return "generation is set to a special cache or to beam search"
    if unusual := sorted(set(args.generation_kwargs or {}) - PLAIN_GENERATION_KWARGS):
        return f"it is not tested with generation_kwargs {unusual}"
    if trainer.is_fsdp_enabled or (trainer._dist.is_zero3 and not args.ds3_gather_for_generation):
        return "the weights stay sharded while the model generates"
    return None
