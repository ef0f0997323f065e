"""The configs: TRL's settings, and those of GD²PO. `training_args.bin` pickles this module's path."""

from dataclasses import Field, dataclass, fields
from typing import Any

from trl import AsyncGRPOConfig, GRPOConfig

from gd2po_trl.messages import UserError
from gd2po_trl.shared_config import SharedConfig, option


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

    def __post_init__(self) -> None:
        if isinstance(self.refill_rewards, str):
            self.refill_rewards = [self.refill_rewards]
        if type(self.refill_rounds) is not int or self.refill_rounds < 0:
            raise UserError(f"refill_rounds must be a whole number of 0 or more, not {self.refill_rounds!r}.")
        super().__post_init__()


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
        if type(self.max_staleness) is not int or self.max_staleness < 0:
            raise UserError(f"max_staleness must be a whole number of 0 or more, not {self.max_staleness!r}.")
        if self.overlong_prompts == "truncate_left":
            raise UserError("overlong_prompts = 'truncate_left' cannot work with the async trainer. Use 'drop'.")
        if "attn_implementation" in (self.model_init_kwargs or {}):
            raise UserError("attn_implementation cannot work with the async trainer, which brings its own attention.")
        super().__post_init__()


def own_fields(config: type[SharedConfig] = GD2POConfig) -> list[Field[Any]]:
    """The fields of `config` that this package adds to TRL's, or gives another default."""
    ours = {name for cls in config.__mro__ if cls.__module__.startswith("gd2po_trl.") for name in cls.__annotations__}
    return [each for each in fields(config) if each.name in ours]
