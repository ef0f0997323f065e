"""The configs: TRL's settings, and those of GD²PO. `training_args.bin` pickles this module's path."""

import copy
import json
import os
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields, replace
from multiprocessing.reduction import ForkingPickler
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import torch
from trl import AsyncGRPOConfig, GRPOConfig

from gd2po_trl.advantages.options import DEFAULTS, ESTIMATOR_FIELDS, EstimatorOptions
from gd2po_trl.common.credentials import marked_texts, redact, redacted_places
from gd2po_trl.common.messages import UserError, logger
from gd2po_trl.common.optional_packages import require
from gd2po_trl.common.pretrained import clean_token
from gd2po_trl.goals.language import keep_fraction_under, parse_goals
from gd2po_trl.goals.start import FEWEST_PROMPTS

if TYPE_CHECKING:
    from transformers import TrainingArguments as _TrlConfig
else:
    _TrlConfig = object

# TRL checks its own of these only at the first step, after the model has loaded.
_CHOICES = {
    "overlong_prompts": ("drop", "truncate_left"),
    "multi_objective_aggregation": ("normalize_then_sum", "sum_then_normalize"),
    "loss_type": ("dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"),
    "importance_sampling_level": ("token", "sequence"),
    "scale_rewards": ("group", "batch", "none", True, False),
    "vllm_mode": ("colocate", "server"),
}
# The settings that take a whole number, each with its least value.
_COUNTS = {
    "max_prompt_length": 1,
    "max_completion_length": 1,
    "num_generations": 1,
    "num_generations_eval": 1,
    "num_iterations": 1,
    "generation_batch_size": 1,
    "steps_per_generation": 1,
    "gradient_accumulation_steps": 1,
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "token_budget": 1,
    "window_groups": 1,
    "weight_sync_steps": 1,
    "max_concurrent_rollouts": 1,
    "refill_rounds": 0,
    "landing_rounds": 0,
    "max_staleness": 0,
    "start_prompts": FEWEST_PROMPTS,
}


def option(default: Any, description: str) -> Any:
    """A dataclass field with a default and a `--help` text."""
    return field(default=default, metadata={"help": description})


@dataclass
class SharedConfig(_TrlConfig):
    """The settings that both trainers add to TRL's. A mixin, which goes before TRL's config among a class's bases."""

    conflict_filter: str = option(
        DEFAULTS.conflict_filter,
        "Which conflicting rollouts to drop: 'snr' (those under snr_threshold), 'hard' (all) or 'none' (GDPO).",
    )
    snr_threshold: float = option(
        DEFAULTS.snr_threshold, "τ, from 0 to 1: a conflicting rollout with a lower SNR is dropped."
    )
    query_reweighting: bool = option(
        DEFAULTS.query_reweighting, "Weight each prompt by the share of its rollouts that it kept."
    )
    advantage_normalization: str = option(
        DEFAULTS.advantage_normalization,
        "Normalize the kept advantages over the batch, counted by 'token' or by 'rollout', or 'none'.",
    )
    drop_flat_groups: bool = option(
        DEFAULTS.drop_flat_groups, "Drop the groups in which no reward tells the rollouts apart."
    )
    target_keep_fraction: float | None = option(
        None, "Lower τ for each generation batch, until it keeps this share of the rollouts that have a signal."
    )
    reward_goals: dict[str, Any] | str | None = option(  # noqa: RUF009
        None, "By reward: at_least, at_most, share, per, only_if, weight and train, as in {format: {at_least: 0.95}}."
    )
    start_prompts: int = option(256, "The training prompts on which a goal's `start` is measured, before training.")
    max_prompt_length: int | None = option(
        None, "The longest prompt, in tokens. By default, what the model's context leaves beside the completion."
    )
    overlong_prompts: str = option("drop", "What happens to a longer prompt: 'drop' or 'truncate_left'.")
    merge_adapter: bool = option(False, "Save and push the adapter merged into its base, as a whole model.")
    multi_objective_aggregation: str = option(
        "normalize_then_sum", "'sum_then_normalize', with conflict_filter 'none', is plain GRPO."
    )

    _belongs_to_a_trainer = False
    # Without annotations, so that they are not fields. `_uploads` holds the token of a copy whose push is switched off.
    _uploads = None  # type: tuple[str | None] | None
    _redacted_places = ()  # type: tuple[str, ...]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Only multiprocessing uses this pickler. A child process works with the config, so it gets all of it.
        ForkingPickler.register(cls, lambda config: (object.__new__, (type(config),), vars(config)))

    def __post_init__(self) -> None:
        self._check_values()
        if self._uses_deepspeed:
            require("deepspeed", "Training with DeepSpeed")
        self.hub_token: str | None = clean_token(self.hub_token, "hub_token")
        self._apply_goals()
        self._fit_to_cpu()
        try:
            super().__post_init__()
        except ValueError as error:
            raise UserError(str(error)) from error
        if self.device.type == "cpu":
            # With several processes it is "cpu:0", to which torch cannot load a checkpoint's optimizer.
            self._setup_devices = torch.device("cpu")
        if "token" in (options := getattr(self, "model_init_kwargs", None) or {}):
            self.model_init_kwargs = {**options, "token": clean_token(options["token"], "model_init_kwargs.token")}
        self._warn_about_ignored_settings()

    def __getstate__(self) -> dict[str, Any]:
        """Leave credentials out of every pickle that may be stored, whoever writes `training_args.bin`."""
        given = {option.name: vars(self)[option.name] for option in fields(self) if option.name in vars(self)}
        if "token" in (options := given.get("model_init_kwargs") or {}):  # so that a copy falls back on the login
            given["model_init_kwargs"] = {**options, "token": None}
        given["hub_token"] = None
        places = (*self._redacted_places, *redacted_places(given))
        return {**vars(self), **redact(given), "_uploads": None, "_redacted_places": places}

    def __copy__(self) -> Self:
        return self._copy_with(self.__dict__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._copy_with(copy.deepcopy(self.__dict__, memo))

    def _copy_with(self, values: dict[str, Any]) -> Self:
        """Make a copy that holds `values`.

        A copy of a trainer's config cannot push, since a plain `Trainer` would upload all of `output_dir`.
        """
        duplicate: Any = object.__new__(type(self))
        vars(duplicate).update(values)
        if self._belongs_to_a_trainer and self.push_to_hub:
            vars(duplicate).update(_uploads=(self.hub_token,), push_to_hub=False, hub_token=None)
        return duplicate

    def _claim(self) -> None:
        """Mark this config as belonging to one of our trainers, and restore the push that copying switched off.

        That is safe because our trainers upload only a known list of files.
        """
        if place := next((place for place in self._redacted_places if place in marked_texts(vars(self))), None):
            raise UserError(
                f"{place} was taken out of this config when it was saved, as it may hold a credential. Put it back in."
            )
        if self._uploads is not None:
            self.push_to_hub = True
            self.hub_token = self.hub_token or self._uploads[0]
        self._belongs_to_a_trainer = True
        self._uploads = None

    def to_dict(self) -> dict[str, Any]:
        """The settings as trackers get them: without credentials, also those nested in `model_init_kwargs`."""
        return redact(super().to_dict())

    def _check_values(self) -> None:
        try:
            estimator_options(self)
        except ValueError as error:
            raise UserError(str(error)) from None
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name, None)
            if name in _CHOICES and value not in _CHOICES[name]:
                raise UserError(f"{name} must be one of {_CHOICES[name]}, not {value!r}.")
            may_be_none = setting.default is None or name == "max_completion_length"
            is_checked = name in _COUNTS and not (value is None and may_be_none)
            if is_checked and (not isinstance(value, Integral) or isinstance(value, bool) or value < _COUNTS[name]):
                raise UserError(f"{name} must be a whole number of {_COUNTS[name]} or more, not {value!r}.")
        if not self.temperature > 0:
            raise UserError(f"temperature must be above 0, not {self.temperature}: a group needs varied rollouts.")
        if is_plain_grpo(self) and self.conflict_filter != "none":
            raise UserError(
                "multi_objective_aggregation 'sum_then_normalize' adds the rewards up before they can conflict. "
                f"Use it with conflict_filter 'none' (plain GRPO), or use 'normalize_then_sum' with "
                f"{self.conflict_filter!r}."
            )

    def _apply_goals(self) -> None:
        if isinstance(self.reward_goals, str):  # as transformers' own parser hands a mapping over
            with suppress(ValueError, RecursionError):
                self.reward_goals = json.loads(self.reward_goals)
        goals = parse_goals(self.reward_goals)
        self.target_keep_fraction = keep_fraction_under(goals, self.conflict_filter, self.target_keep_fraction)
        if self.conflict_filter == "hard" and any(goal.bounds and goal.train for goal in goals.values()):
            logger.warning(
                "A bound asks for a trade-off, and conflict_filter 'hard' drops every rollout that makes one, so the "
                "bound may be missed. Use 'snr' or 'none'."
            )
        metric: str | None = getattr(self, "metric_for_best_model", None)
        picks_a_best = self.load_best_model_at_end or self.save_strategy == "best"
        wants_a_loss = self.greater_is_better is False or self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy")
        if metric is None and picks_a_best and not wants_a_loss:  # transformers' default, the loss, is noise here
            self.metric_for_best_model = "goals" if goals else "reward"
        elif metric in ("goals", "eval_goals") and not goals:
            raise UserError("metric_for_best_model is 'goals', but there are no reward_goals. Use 'reward'.")

    @property
    def _uses_deepspeed(self) -> bool:
        return bool(self.deepspeed) or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"

    def _fit_to_cpu(self) -> None:
        if getattr(self, "use_cpu", False) or torch.accelerator.is_available() or "PJRT_DEVICE" in os.environ:
            return
        if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
            raise UserError("accelerate runs FSDP only on GPUs, and there is none. Launch with ddp.yaml or zero3.yaml.")
        if self._uses_deepspeed:
            # `use_cpu` would switch DeepSpeed off, and without a back end each process believes it is alone.
            self.ddp_backend: str | None = self.ddp_backend or "gloo"
            if getattr(self, "bf16", None):
                logger.warning("bf16 is switched off: DeepSpeed on a CPU runs in float32.")
            self.bf16 = False
        else:
            self.use_cpu = True
            self.bf16 = bool(self.bf16)  # TRL's default is on, which is very slow on most CPUs
        self.dataloader_pin_memory = False

    def _warn_about_ignored_settings(self) -> None:
        if is_plain_grpo(self):
            ignored = ["advantage_normalization", "drop_flat_groups"]
            reason = "plain GRPO uses TRL's own advantages, which scale_rewards sets"
        else:
            ignored = ["scale_rewards"]
            reason = "each reward is scaled within its group, and advantage_normalization scales the batch"
        for name in ignored:
            if getattr(self, name, None) != getattr(type(self), name, None):
                logger.warning(f"{name} = {getattr(self, name)!r} is ignored: {reason}.")
        if self.snr_threshold != DEFAULTS.snr_threshold:
            if self.conflict_filter != "snr":
                logger.warning(f"snr_threshold is ignored with conflict_filter {self.conflict_filter!r}.")
            elif self.target_keep_fraction == 1:
                logger.warning(
                    "snr_threshold is ignored while target_keep_fraction is 1, as it is by default under a bound. Set "
                    "that to 0 for a fixed threshold."
                )


def is_plain_grpo(args: SharedConfig) -> bool:
    """Whether the rewards are summed before they are normalized, as in GRPO."""
    return args.multi_objective_aggregation == "sum_then_normalize"


def completion_budget(args: SharedConfig) -> int | None:
    """The most tokens of a completion, which `generation_kwargs` may override."""
    given = getattr(args, "generation_kwargs", None) or {}
    return given.get("max_new_tokens") or given.get("max_tokens") or args.max_completion_length


def landing_rounds(args: SharedConfig) -> int:
    """The most rounds of landing. The best checkpoint would replace what they have corrected."""
    given = getattr(args, "landing_rounds", 0)  # the async trainer has none
    default = 3 if getattr(args, "require_goals", False) and not args.load_best_model_at_end else 0
    return default if given is None else given


def estimator_options(args: SharedConfig) -> EstimatorOptions:
    """The advantage estimator's settings in `args`. Plain GRPO never drops flat groups."""
    options = EstimatorOptions(**{name: getattr(args, name) for name in ESTIMATOR_FIELDS})
    return replace(options, drop_flat_groups=False) if is_plain_grpo(args) else options


@dataclass
class GD2POConfig(SharedConfig, GRPOConfig):
    """The settings of `GD2POTrainer`: those of `GRPOConfig` and `SharedConfig`, and the fields below.

    Without an accelerator, the config sets itself up for the CPU.
    """

    skip_dropped_rollouts: bool = option(
        True, "Leave rollouts with advantage 0 out of the update, where the gradient stays the same."
    )
    share_prompts: bool = option(True, "Compute what rollouts begin with in common once, and no padding.")
    token_budget: int | None = option(
        None, "The most tokens in one pass. By default, what fits the memory of one padded micro-batch."
    )
    refill_rounds: int = option(
        0, "Further rounds of sampling in which a generation batch may replace its groups that have no signal."
    )
    refill_rewards: list[str] | None = option(  # noqa: RUF009
        None, "With refill, a group stays only if one of these rewards varies in it. By default any reward will do."
    )
    require_goals: bool = option(False, "End training with a verdict, and push nothing to the Hub without a PASS.")
    landing_rounds: int | None = option(
        None, "The most rounds of correction after the last step. By default 3 with require_goals, and else 0."
    )

    def __post_init__(self) -> None:
        if isinstance(self.refill_rewards, str):
            self.refill_rewards = [self.refill_rewards]
        super().__post_init__()
        if self.landing_rounds and self.load_best_model_at_end:
            raise UserError("landing_rounds cannot work with load_best_model_at_end, which would undo the landing.")


@dataclass
class AsyncGD2POConfig(SharedConfig, AsyncGRPOConfig):
    """The settings of `AsyncGD2POTrainer`: those of `AsyncGRPOConfig` and `SharedConfig`, and the fields below."""

    reward_weights: list[float] | None = option(None, "One for each reward, 1 each by default.")  # noqa: RUF009
    window_groups: int = option(
        64, "With trainer: async, the recent groups that stand for a batch: for its scale, for τ and for the goals."
    )
    scale_rewards: str = option("group", "For plain GRPO: divide by the std of the 'group', the 'batch', or 'none'.")
    shuffle_dataset: bool = option(True, "Shuffle the prompts, once.")

    def __post_init__(self) -> None:
        asked_for = {
            "eval_strategy": self.eval_strategy != "no",
            "eval_on_start": self.eval_on_start,
            "load_best_model_at_end": self.load_best_model_at_end,
            "save_strategy": self.save_strategy == "best",
        }
        if name := next((name for name, is_asked_for in asked_for.items() if is_asked_for), None):
            raise UserError(
                f"{name} = {getattr(self, name)!r} cannot work with the async trainer, which does not evaluate. "
                "Run gd2po eval rewards on its checkpoints."
            )
        if self.overlong_prompts == "truncate_left":
            raise UserError("overlong_prompts = 'truncate_left' cannot work with the async trainer. Use 'drop'.")
        if "attn_implementation" in (self.model_init_kwargs or {}):
            raise UserError("attn_implementation cannot work with the async trainer, which brings its own attention.")
        super().__post_init__()


def own_fields(config: type[SharedConfig] = GD2POConfig) -> list[Field[Any]]:
    """The fields of `config` that this package adds to TRL's, or gives another default."""
    ours = {name for cls in config.__mro__ if cls.__module__.startswith("gd2po_trl.") for name in cls.__annotations__}
    return [each for each in fields(config) if each.name in ours]
