"""What can be checked about a run before its model loads: its config, its data, and the packages that it needs."""

import inspect
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, TypeAlias, TypeVar

import torch
from accelerate.utils import is_peft_model
from datasets import Dataset, IterableDataset
from peft import PeftConfig
from transformers import BitsAndBytesConfig, PreTrainedModel

from gd2po_trl.common.files import digest
from gd2po_trl.common.messages import UserError, announce, logger
from gd2po_trl.common.optional_packages import require
from gd2po_trl.config import AsyncGD2POConfig, GD2POConfig, SharedConfig, is_plain_grpo
from gd2po_trl.data.preprocessing import Data, is_chat, read_slices, with_gaps_of
from gd2po_trl.data.tokens import PromptLimit
from gd2po_trl.goals.language import parse_goals, steering_goals
from gd2po_trl.goals.slices import SliceReader
from gd2po_trl.reporting.bounds import unseen_slices
from gd2po_trl.rewards.builtin.from_trl import AccuracyWrapper
from gd2po_trl.rewards.checks import TRAINING_DATA, check_reward_columns, names_of, outside_training
from gd2po_trl.rewards.text import RewardFunc
from gd2po_trl.shipping.saving import TrainedModel

EvalData: TypeAlias = Data | dict[str, Data] | None

Config = TypeVar("Config", bound=SharedConfig)

_ROWS_FINGERPRINTED = 256
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_TRACKERS = {
    **{name: name for name in ("tensorboard", "mlflow", "comet_ml", "trackio", "swanlab", "clearml", "neptune")},
    **{name: name for name in ("codecarbon", "dagshub", "dvclive")},
    "azure_ml": "azureml",
    "flyte": "flytekit",
}
# By a pattern of the optimizer's name. The first that fits counts.
_OPTIMIZERS = {
    r"adamw_torch_\dbit": "torchao",
    "galore": "galore_torch",
    "apollo": "apollo_torch",
    "lomo": "lomo_optim",
    "grokadamw": "grokadamw",
    "schedule_free": "schedulefree",
    "stable_adamw": "optimi",
    r"\dbit|bnb|ademamix": "bitsandbytes",
}


def resolve_config(args: object, model: str | PreTrainedModel, kind: type[Config]) -> Config:
    """Check that `args` is a config of the trainer's `kind`, or make a default one that is named after the model."""
    if args is None:
        name = model if isinstance(model, str) else model.config.name_or_path
        args = kind(f"{name.rstrip('/').split('/')[-1]}-GD2PO")
    if not isinstance(args, kind):
        raise UserError(
            f"args must be {'an' if kind.__name__[0] == 'A' else 'a'} {kind.__name__}, not a {type(args).__name__}. "
            f"It takes all of {kind.__bases__[-1].__name__}'s fields."
        )
    args._claim()
    return args


def announce_estimator(args: SharedConfig, compute_advantages: object) -> None:
    """Say which estimator the run uses, since a recipe for GRPO that names none trains GD²PO."""
    if is_plain_grpo(args):
        name = "GRPO (multi_objective_aggregation: sum_then_normalize)"
    elif args.conflict_filter == "none":
        name = f"GDPO (conflict_filter: none, advantage_normalization: {args.advantage_normalization})"
    elif args.conflict_filter == "hard":
        name = "GD²PO-Hard (conflict_filter: hard)"
    else:
        name = f"GD²PO-SNR (conflict_filter: snr, snr_threshold: {args.snr_threshold:g})"
    if not str(getattr(compute_advantages, "__module__", None)).startswith("gd2po_trl."):
        own = getattr(compute_advantages, "__qualname__", "compute_advantages")
        announce(f"Estimator: {own}, which overrides {name}.")
    elif args.conflict_filter == "snr":  # the default
        others = "For GDPO, set conflict_filter: none. For GRPO, also multi_objective_aggregation: sum_then_normalize."
        announce(f"Estimator: {name}. {others}")
    else:
        announce(f"Estimator: {name}.")


def _map_sets(eval_dataset: EvalData, change: Callable[[Data, str], Any]) -> Any:
    """Apply `change` to each evaluation set, with the label by which messages name it."""
    if isinstance(eval_dataset, dict):
        return {name: change(data, f"evaluation set {name!r}") for name, data in eval_dataset.items()}
    return None if eval_dataset is None else change(eval_dataset, "evaluation data")


@dataclass
class DataChecks:
    """Checks that the data sets have the columns that the rewards read, and prompts that fit."""

    args: SharedConfig
    reward_funcs: list[RewardFunc | str]
    has_environment: bool
    has_rollout_func: bool
    fingerprint: str | None = None  # of the training data, once its prompts are fitted
    is_chat: bool = True  # whether its prompts are messages
    slices: dict[str, dict[str, set[str]]] = field(default_factory=dict)  # by data set and column

    def check_columns(self, train_dataset: Data | None, eval_dataset: EvalData) -> EvalData:
        """Check every data set, and return the evaluation sets as `checked` gives them."""
        if train_dataset is not None:
            if not self.has_environment and {*names_of(self.reward_funcs)} <= outside_training(self.args):
                raise UserError("Every reward has only bounds with train: false, so there is nothing to train on.")
            self.is_chat = is_chat(self.checked(train_dataset, TRAINING_DATA))
        eval_dataset = _map_sets(eval_dataset, partial(self.checked, training=train_dataset))
        held_out = [each for label, each in self.slices.items() if label != TRAINING_DATA]
        sets = eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]
        if held_out and all(isinstance(each, Dataset) for each in sets):
            for note in unseen_slices(self.slices.get(TRAINING_DATA, {}), held_out):
                logger.warning(note)
        return eval_dataset

    def checked(self, dataset: Data, label: str, training: Data | None = None) -> Data:
        """Check one data set, after giving it the columns that only some rows of `training` have, as missing values."""
        dataset = with_gaps_of(training, dataset)
        if not isinstance(dataset, Dataset | IterableDataset):
            raise UserError(f"The {label} must be one Dataset or IterableDataset, not a {type(dataset).__name__}.")
        first = next(iter(dataset), None)
        columns = list(first or dataset.column_names or [])  # a transform's columns show only in a row
        if first is None:
            raise UserError(f"The {label} has no rows. Its columns: {columns}.")
        if "prompt" not in columns and not self.has_environment:
            raise UserError(f"The {label} has no 'prompt' column. Its columns: {columns}.")
        # These two hand the rewards further arguments, which only a run reveals.
        complete = not self.has_rollout_func and not self.has_environment
        check_reward_columns(self.reward_funcs, self.args, dataset, columns, label, are_all=complete)
        slices = read_slices(SliceReader(steering_goals(parse_goals(self.args.reward_goals))), dataset, label)
        self.slices[label] = {column: set(names) for column, names in slices.items()}
        return dataset

    def fit_prompts(
        self, train_dataset: Data | None, eval_dataset: EvalData, limit: PromptLimit
    ) -> tuple[Data | None, EvalData]:
        """Drop the prompts that are too long, and check that the rest fill a generation batch."""
        if train_dataset is not None:
            train_dataset = limit.apply(train_dataset, "training data")
            self._check_fills_a_batch(train_dataset)
        return train_dataset, _map_sets(eval_dataset, limit.apply)

    def _check_fills_a_batch(self, dataset: Dataset | IterableDataset) -> None:
        args = self.args
        needed = args.generation_batch_size // args.num_generations if isinstance(args, GD2POConfig) else 1
        if isinstance(dataset, Dataset):
            rows = len(dataset)
            sample = dataset.with_format(None).select(range(0, rows, -(-rows // _ROWS_FINGERPRINTED)))
            self.fingerprint = f"{rows:,} rows with the digest {_digest_rows(sample)}"
        else:
            rows = len(first_rows := list(islice(dataset, needed)))
            self.fingerprint = f"a stream with the digest {_digest_rows(first_rows[:1])}"
        if rows < needed:
            raise UserError(
                f"The training data has {rows} usable rows, but one generation batch takes {needed} prompts "
                f"(generation_batch_size {args.generation_batch_size} / num_generations {args.num_generations}). "
                "Add rows, or lower generation_batch_size, which by default is per_device_train_batch_size × "
                "gradient_accumulation_steps × processes."
            )
        if isinstance(dataset, IterableDataset) and args.max_steps <= 0:
            raise UserError("Streamed data has no length, so max_steps must be set.")


def _digest_rows(rows: Iterable[dict[str, object]]) -> str:
    # The text of an object, such as an image, holds its address.
    return digest([json.dumps(row, sort_keys=True, default=lambda value: type(value).__name__) for row in rows])


def check_something_trains(model: torch.nn.Module) -> None:
    # The adapter "ref" is TRL's frozen copy.
    if not any(p.requires_grad for name, p in model.named_parameters() if "ref" not in name.split(".")):
        advice = "Load the adapter with is_trainable=True." if hasattr(model, "peft_config") else "Unfreeze some."
        raise UserError(f"None of the model's weights is trainable, so training would change nothing. {advice}")


def changes_its_base(adapter: PeftConfig) -> bool:
    """Whether the adapter's initialization, such as PiSSA, has changed the base model's own weights."""
    return str(getattr(adapter, "init_lora_weights", "")).lower().startswith(_INITS_THAT_CHANGE_THE_BASE)


def check_adapter_can_be_served(adapter: PeftConfig) -> None:
    """Refuse an adapter that TRL is about to send to a vLLM server, which would then sample from another model."""
    if changes_its_base(adapter) or getattr(adapter, "trainable_token_indices", None):
        setting = "init_lora_weights" if changes_its_base(adapter) else "trainable_token_indices"
        raise UserError(
            f"The vLLM server would get only LoRA's own tensors, and this adapter's {setting} changes other weights "
            "too. Start the server without --enable-lora, so that it gets the merged weights."
        )


def warn_about_settings(args: SharedConfig, trained: TrainedModel) -> None:
    """Warn of settings under which a run would work badly and say nothing."""
    if args.enable_jit_checkpoint:
        logger.warning("enable_jit_checkpoint is not needed, and can save in mid-step: SIGTERM is handled anyway.")
    has_master_copy = trained.uses_deepspeed or (trained.fsdp_plugin is not None and args.bf16)
    halves = {p.dtype for p in trained.model.parameters() if p.requires_grad} & {torch.bfloat16, torch.float16}
    if halves and not has_master_copy and not is_peft_model(trained.model):
        logger.warning(
            f"All weights are trained in {halves.pop()} with no float32 master copy, so most small updates will round "
            "to nothing. Load the model with dtype float32 and set bf16 to true, or use LoRA or DeepSpeed."
        )


def require_for_training(args: SharedConfig, loads_model: bool, is_quantized: bool = False) -> None:
    """Refuse settings whose package is missing. `is_quantized` means by bitsandbytes, as the model loads."""
    if getattr(args, "use_vllm", False):
        require("vllm", "use_vllm")
    if isinstance(args, AsyncGD2POConfig) and args.device.type != "cpu":
        require("kernels", "The async trainer")
    if args.use_liger_kernel:
        require("liger_kernel", "use_liger_kernel")
    for tracker in args.report_to or []:
        if tracker in _TRACKERS:
            require(_TRACKERS[tracker], f"report_to: {tracker}")
    optimizer = str(getattr(args.optim, "value", args.optim))
    if module := next((module for pattern, module in _OPTIMIZERS.items() if re.search(pattern, optimizer)), None):
        require(module, f"optim: {optimizer}")
    if not loads_model:
        return
    options = args.model_init_kwargs or {}
    if is_quantized or isinstance(options.get("quantization_config"), BitsAndBytesConfig):
        require("bitsandbytes", "Loading in 4 or 8 bits")
    attention = options.get("attn_implementation")
    if attention == "flash_attention_2":
        require("flash_attn", f"attn_implementation: {attention}")
    elif isinstance(attention, str) and "/" in attention:  # a kernel on the Hub
        require("kernels", f"attn_implementation: {attention}")
    if options.get("use_kernels"):
        require("kernels", "use_kernels")


def require_for_rewards(rewards: Iterable[Any]) -> None:
    """Refuse TRL's maths rewards without math-verify, which they miss only at their first call."""
    for reward in map(inspect.unwrap, rewards):
        if isinstance(reward, AccuracyWrapper):
            require("math_verify", f"The reward {reward.__name__!r}")
