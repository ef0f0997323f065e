"""What a checkpoint records of its run's settings, and what follows when a resumed run has others."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import is_peft_model
from transformers import PreTrainedModel, TrainingArguments

from gd2po_trl.common.credentials import redact
from gd2po_trl.common.files import digest, read_json
from gd2po_trl.common.messages import UserError, logger
from gd2po_trl.config import SharedConfig
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.runs import checkpoints, layout

BATCH_FIELDS = (
    "world_size",
    "num_generations",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "steps_per_generation",
    "num_iterations",
)
# The optimizer's saved state holds these. Only the learning rate can be changed in it.
_OPTIMIZER_FIELDS = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_FOLLOWING_THE_GOALS = ("reward_goals", "reward_weights", "target_keep_fraction", "metric_for_best_model")
_OTHER_FIELDS = (
    "optim",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "max_grad_norm",
    "seed",
    "metric_for_best_model",
)
_ARGS_OF = "the digest of the args of "
_LEAVES_TRAINING_ALONE = re.compile(
    r"log_.*|num_completions_to_print|vllm_(server|gpu|group|enable).*|model_init_kwargs|trust_remote_code|"
    r"skip_dropped_rollouts|share_prompts|token_budget|generation_batch_size|merge_adapter|require_goals|landing_rounds"
)
_OF_SAMPLING = re.compile(
    r"temperature|top_[pk]|min_p|repetition_penalty|generation_kwargs|chat_template_kwargs|max_completion_length|"
    r"max_tool_calling_iterations"
)
_SHAPE_OF_MODEL = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")


def describe_run(
    args: SharedConfig,
    model_name: str,
    data_fingerprint: str | None,
    estimator: object,
    origins: Mapping[str, Origin],
    reward_weights: torch.Tensor,
) -> dict[str, Any]:
    """The settings that decide what a run learns. They may be uploaded, so a reward's arguments are only a digest."""
    general = {field.name for field in fields(TrainingArguments)}
    given = {**args.to_dict(), "world_size": args.world_size}
    of_method = [name for name in given if name not in general and not _LEAVES_TRAINING_ALONE.fullmatch(name)]
    # With goals, the trainer's own change from step to step.
    weights = args.reward_weights or [] if args.reward_goals else reward_weights.tolist()
    settings = {
        "model": redact(model_name),
        "training data": data_fingerprint,
        "estimator": getattr(estimator, "__qualname__", None),
        "rewards": [f"{name}: {origin}" for name, origin in origins.items()],
        **{_ARGS_OF + name: digest(origin.plain_args) for name, origin in origins.items()},
        **{
            name: given[name]
            for name in (*of_method, *BATCH_FIELDS, *_OPTIMIZER_FIELDS, *_OTHER_FIELDS)
            if name in given
        },
        "reward_weights": [float(f"{weight:.7g}") for weight in weights],
    }
    return json.loads(json.dumps(settings, default=lambda value: type(value).__name__))


class Resumed(NamedTuple):
    """The checkpoint that a run has resumed from, and how the run differs from it."""

    folder: Path
    manifest: dict[str, Any]  # empty for a checkpoint of plain TRL
    changed: set[str]  # the settings that differ
    kept: dict[str, Any]  # the settings among them that cannot change, with the checkpoint's values
    learning_rate_factor: float  # by which the rates in the optimizer's saved state have to be multiplied
    changed_rewards: set[str]  # that have another source or other arguments
    has_another_measure: bool  # of which model is the best

    def alters(self, reward: str) -> bool:
        """Whether the same model may now get other values of `reward`."""
        return reward in self.changed_rewards or any(map(_OF_SAMPLING.fullmatch, self.changed))


def reconcile(args: SharedConfig, folder: Path, now: dict[str, Any], has_own_optimizer: bool) -> Resumed:
    """Tell of each setting that differs from the checkpoint's, and put those that cannot change back in `args`."""
    manifest = checkpoints.read_manifest(folder) or {}
    before = manifest.get("settings", {})
    if not has_own_optimizer:
        before = _from_scheduler(folder) | before
    changed = [name for name in now if name in before and before[name] != now[name]]
    is_model_only = checkpoints.is_model_only(folder)
    stored = [] if is_model_only else [name for name in changed if name in _OPTIMIZER_FIELDS]
    # An optimizer of the user's own never had its rate from `args`.
    scales_rate = "learning_rate" in stored and before["learning_rate"] > 0 and not has_own_optimizer
    kept = {name: before[name] for name in stored if not (name == "learning_rate" and scales_rate)}

    def listed(names: Iterable[str]) -> str:
        return "; ".join(f"{name} was {before[name]!r} and is now {now[name]!r}" for name in names)

    steering = ("learning_rate", *(_FOLLOWING_THE_GOALS if "reward_goals" in changed else ()))
    if steered := listed(name for name in steering if name in changed and name not in kept):
        logger.warning(f"From {folder.name} on, these changes take effect: {steered}.")
    if others := listed(name for name in changed if name not in steering and name not in kept):
        logger.warning(f"The settings differ from those of {folder.name}: {others}.")
    for name, value in kept.items():
        logger.warning(
            f"{name} = {now[name]!r} is not used: the optimizer of {folder.name} goes on with {value!r}. To "
            f"change it, {_how_to_start_from(folder)}."
        )
        setattr(args, name, value)
    if is_model_only:
        logger.warning(
            f"{folder.name} was saved with save_only_model, so the optimizer, the learning rate's schedule and the "
            "random numbers start afresh."
        )
    sources = {*now["rewards"]} ^ {*before.get("rewards", now["rewards"])}
    rewards = {source.partition(": ")[0] for source in sources}
    rewards |= {name.removeprefix(_ARGS_OF) for name in changed if name.startswith(_ARGS_OF)}
    factor = now["learning_rate"] / before["learning_rate"] if scales_rate else 1.0
    has_another_measure = any(before.get(name) != now[name] for name in ("metric_for_best_model", "reward_goals"))
    return Resumed(folder, manifest, set(changed), kept, factor, rewards, has_another_measure)


def _how_to_start_from(checkpoint: Path) -> str:
    folder = shlex.quote(str(checkpoint))
    if not (checkpoint / layout.ADAPTER_CONFIG).is_file():
        return f"start a new run with --model_name_or_path {folder} and another output_dir"
    step = checkpoints.saved_step(checkpoint)
    return (
        f"merge the adapter, by adding --resume_from_checkpoint {folder} --max_steps {step} --merge_adapter "
        "--output_dir merged, and start a new run with --model_name_or_path merged. In Python, give a new trainer "
        f"PeftModel.from_pretrained(base, {str(checkpoint)!r}, is_trainable=True)"
    )


def _from_scheduler(folder: Path) -> dict[str, float]:
    """The learning rate of a checkpoint whose manifest does not have it, such as one of plain TRL."""
    if not (folder / layout.SCHEDULER).is_file():
        return {}
    rates = set(torch.load(folder / layout.SCHEDULER, weights_only=True).get("base_lrs", []))
    return {"learning_rate": float(rates.pop())} if len(rates) == 1 else {}


def check_same_kind_of_model(model: PreTrainedModel, folder: Path) -> None:
    """Refuse a checkpoint whose weights are of another kind or shape than `model`'s."""
    adapter, whole = (read_json(folder / name) for name in (layout.ADAPTER_CONFIG, layout.MODEL_CONFIGS[0]))
    is_adapter = is_peft_model(model) or hasattr(model, "peft_config")
    if (adapter or whole) and bool(adapter) != is_adapter:
        kinds = ("an adapter", "all weights") if adapter else ("all weights", "an adapter")
        raise UserError(
            f"Cannot resume from {folder}: it holds {kinds[0]}, and this run trains {kinds[1]}. Set use_peft as it "
            "was, or choose another output_dir."
        )
    config = next(iter(model.peft_config.values())) if is_adapter else model.config
    for name in checkpoints.SHAPE_OF_ADAPTER if is_adapter else _SHAPE_OF_MODEL:
        stored = (adapter or whole or {}).get(name)
        current = getattr(config, name, None)
        if isinstance(stored, list) and isinstance(current, set | list):
            stored, current = sorted(stored), sorted(current)
        if None not in (stored, current) and stored != current:
            raise UserError(
                f"Cannot resume from {folder}: its {'adapter' if is_adapter else 'model'} has {name} = {stored!r}, and "
                f"this run's has {current!r}. Set it as it was, or choose another output_dir."
            )
