"""What can be checked about a run before its model loads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from accelerate.utils import is_peft_model
from datasets import Dataset, IterableDataset

from gd2po_trl.advantages import check_weights
from gd2po_trl.config import GD2POConfig
from gd2po_trl.data.prompt_length import PromptLimit
from gd2po_trl.messages import UserError, excerpt, logger
from gd2po_trl.rewards.columns import check_reward_columns


def resolve_config(args: Any, model: Any) -> GD2POConfig:
    if args is None:
        name = model if isinstance(model, str) else model.config.name_or_path
        return GD2POConfig(f"{name.rstrip('/').split('/')[-1]}-GD2PO")
    if not isinstance(args, GD2POConfig):
        raise UserError(
            f"args must be a GD2POConfig, not a {type(args).__name__}. It takes all of GRPOConfig's fields."
        )
    return args


def check_rewards(reward_funcs: Any, args: GD2POConfig, has_environment: bool) -> list[Any]:
    """The rewards as a list of our own, since TRL changes the one that it is given."""
    if reward_funcs is None:
        reward_funcs = []
    funcs = list(reward_funcs) if isinstance(reward_funcs, list | tuple) else [reward_funcs]
    for func in funcs:
        if not callable(func) and not isinstance(func, str):
            raise UserError(f"A reward must be a function, a model or a model's name, not {excerpt(func)}.")
    if not funcs and not has_environment:
        raise UserError("There is no reward: set reward_funcs.")
    if args.reward_weights is not None:
        # An environment may add a reward of weight 1, and then the others may all be 0.
        extra = [1.0] * has_environment
        try:
            weights = torch.tensor([*args.reward_weights, *extra], dtype=torch.float64)
            check_weights(weights, len(funcs) + len(extra))
        except (TypeError, ValueError) as error:
            raise UserError(f"reward_weights = {excerpt(args.reward_weights)}: {error}") from None
    return funcs


@dataclass
class DataChecks:
    args: GD2POConfig
    reward_funcs: list[Any]
    environment_factory: Any
    rollout_func: Callable[..., Any] | None

    def check_columns(self, train_dataset: Any, eval_dataset: Any) -> None:
        for label, dataset in _labelled(train_dataset, eval_dataset):
            if not isinstance(dataset, Dataset | IterableDataset):
                raise UserError(f"The {label} must be one Dataset or IterableDataset, not a {type(dataset).__name__}.")
            first = next(iter(dataset), None)
            columns = list(dataset.column_names or first or [])
            if first is None:
                raise UserError(f"The {label} has no rows. Its columns: {columns}.")
            if "prompt" not in columns and self.environment_factory is None:
                raise UserError(f"The {label} has no 'prompt' column. Its columns: {columns}.")
            # These two hand the rewards further arguments, which only a run reveals.
            complete = self.rollout_func is None and self.environment_factory is None
            check_reward_columns(self.reward_funcs, dataset, columns, label, columns_are_complete=complete)

    def fit_prompts(self, train_dataset: Any, eval_dataset: Any, limit: PromptLimit) -> tuple[Any, Any]:
        """The data without the prompts that are to be dropped, once it is known to fill a generation batch."""
        if train_dataset is not None:
            train_dataset = limit.apply(train_dataset, "training data")
            self._check_fills_a_batch(train_dataset)
        if isinstance(eval_dataset, dict):
            eval_dataset = {name: limit.apply(data, f"evaluation set {name!r}") for name, data in eval_dataset.items()}
        elif eval_dataset is not None:
            eval_dataset = limit.apply(eval_dataset, "evaluation data")
        return train_dataset, eval_dataset

    def _check_fills_a_batch(self, dataset: Dataset | IterableDataset) -> None:
        args = self.args
        needed = args.generation_batch_size // args.num_generations
        rows = len(dataset) if isinstance(dataset, Dataset) else sum(1 for _ in islice(dataset, needed))
        if rows < needed:
            raise UserError(
                f"The training data has {rows} usable rows, but one generation batch takes {needed} prompts "
                f"(generation_batch_size {args.generation_batch_size} / num_generations {args.num_generations}). "
                "Add rows, or lower generation_batch_size, which by default is per_device_train_batch_size × "
                "gradient_accumulation_steps × processes."
            )
        if isinstance(dataset, IterableDataset) and args.max_steps <= 0:
            raise UserError("Streamed data has no length, so max_steps must be set.")


def warn_about_rounded_updates(trainer: Any) -> None:
    has_master_copy = trainer.is_deepspeed_enabled or (trainer.is_fsdp_enabled and trainer.args.bf16)
    halves = {p.dtype for p in trainer.model.parameters() if p.requires_grad} & {torch.bfloat16, torch.float16}
    if halves and not has_master_copy and not is_peft_model(trainer.model):
        logger.warning(
            f"All weights are trained in {halves.pop()} with no float32 master copy, so most small updates will round "
            "to nothing. Load the model with dtype float32 and set bf16 to true, or use LoRA or DeepSpeed."
        )


def _labelled(train_dataset: Any, eval_dataset: Any) -> Iterator[tuple[str, Any]]:
    if train_dataset is not None:
        yield "training data", train_dataset
    if isinstance(eval_dataset, dict):
        yield from ((f"evaluation set {name!r}", dataset) for name, dataset in eval_dataset.items())
    elif eval_dataset is not None:
        yield "evaluation data", eval_dataset
