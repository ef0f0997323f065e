"""What a checkpoint records of its run's settings, and what follows when a resumed run has others."""

import json
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model
from transformers import PreTrainedModel, TrainingArguments
from trl import GRPOTrainer

from gd2po_trl.credentials import redact
from gd2po_trl.formats import digest
from gd2po_trl.messages import UserError, logger
from gd2po_trl.rewards.reward_set import RewardSet
from gd2po_trl.runs import checkpoints

BATCH_FIELDS = (
    "world_size",
    "num_generations",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "steps_per_generation",
    "num_iterations",
)
# The optimizer's saved state holds these, and overrides what a resumed run is given.
_OPTIMIZER_FIELDS = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_OTHER_FIELDS = (
    "optim",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "max_grad_norm",
    "seed",
    "metric_for_best_model",
)
_LEAVES_TRAINING_ALONE = re.compile(
    r"log_.*|num_completions_to_print|vllm_(server|gpu|group|enable).*|model_init_kwargs|trust_remote_code|"
    r"skip_dropped_rollouts|share_prompts|token_budget|generation_batch_size|merge_adapter"
)
_SHAPE_OF_MODEL = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")


def describe_run(trainer: GRPOTrainer, rewards: RewardSet, data: str | None) -> dict[str, Any]:
    """It may be uploaded, so a reward's own arguments are there as a digest alone."""
    general = {field.name for field in fields(TrainingArguments)}
    given = {**trainer.args.to_dict(), "world_size": trainer.args.world_size}
    of_method = [name for name in given if name not in general and not _LEAVES_TRAINING_ALONE.fullmatch(name)]
    origins = dict(zip(rewards.names, rewards.origins, strict=True))
    # With goals, the trainer's own change from step to step.
    weights = trainer.args.reward_weights or [] if trainer.args.reward_goals else trainer.reward_weights.tolist()
    settings = {
        "model": redact(trainer.model.config.name_or_path),
        "training data": data,
        "estimator": getattr(getattr(trainer, "loop_cls", trainer).compute_advantages, "__qualname__", None),
        "rewards": [f"{name}: {origin}" for name, origin in origins.items()],
        **{f"the digest of the args of {name}": digest(origin.plain_args) for name, origin in origins.items()},
        **{
            name: given[name]
            for name in (*of_method, *BATCH_FIELDS, *_OPTIMIZER_FIELDS, *_OTHER_FIELDS)
            if name in given
        },
        "reward_weights": [float(f"{weight:.7g}") for weight in weights],
    }
    return json.loads(json.dumps(settings, default=lambda value: type(value).__name__))


def reconcile(trainer: GRPOTrainer, folder: Path, before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Warns of each setting that differs, and returns their names. Those that cannot change are put back."""
    before = {**_from_scheduler(trainer, folder), **before}
    if "rewards" in before:  # the first release wrote each reward's arguments after its source
        before["rewards"] = [re.sub(r"\(\w+=.*\)$", "", reward) for reward in before["rewards"]]
    changed = [name for name in now if name in before and before[name] != now[name]]
    overridden = [] if checkpoints.is_model_only(folder) else [name for name in changed if name in _OPTIMIZER_FIELDS]
    if differences := [f"{n} was {before[n]!r} and is now {now[n]!r}" for n in changed if n not in overridden]:
        logger.warning(f"The settings differ from those of {folder.name}: {'; '.join(differences)}.")
    for name in overridden:
        logger.warning(
            f"{name} = {now[name]!r} is not used: the optimizer of {folder.name} goes on with {before[name]!r}. To "
            "change it, start a new run from that checkpoint's model."
        )
        setattr(trainer.args, name, before[name])
        if trainer.recipe is not None:
            trainer.recipe = {**trainer.recipe, name: before[name]}
    return changed


def _from_scheduler(trainer: GRPOTrainer, folder: Path) -> dict[str, float]:
    """The learning rate of a checkpoint whose manifest does not have it, such as one of plain TRL."""
    if trainer.optimizer is not None or not (folder / "scheduler.pt").is_file():
        return {}
    rates = set(torch.load(folder / "scheduler.pt", weights_only=True).get("base_lrs", []))
    return {"learning_rate": float(rates.pop())} if len(rates) == 1 else {}


def check_same_kind_of_model(model: PreTrainedModel, folder: Path) -> None:
    adapter, whole = (checkpoints.read_json(folder / name) for name in ("adapter_config.json", "config.json"))
    is_adapter = is_peft_model(model) or hasattr(model, "peft_config")
    if (adapter or whole) and bool(adapter) != is_adapter:
        kinds = ("an adapter", "all weights") if adapter else ("all weights", "an adapter")
        raise UserError(
            f"Cannot resume from {folder}: it holds {kinds[0]}, and this run trains {kinds[1]}. Set use_peft as it "
            "was, or choose another output_dir."
        )
    config = next(iter(model.peft_config.values())) if is_adapter else model.config
    for name in checkpoints.SHAPE_OF_ADAPTER if is_adapter else _SHAPE_OF_MODEL:
        stored, current = (adapter or whole or {}).get(name), getattr(config, name, None)
        if isinstance(stored, list) and isinstance(current, set | list):
            stored, current = sorted(stored), sorted(current)
        if None not in (stored, current) and stored != current:
            raise UserError(
                f"Cannot resume from {folder}: its {'adapter' if is_adapter else 'model'} has {name} = {stored!r}, and "
                f"this run's has {current!r}. Set it as it was, or choose another output_dir."
            )
