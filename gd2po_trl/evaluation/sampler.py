"""What an evaluation needs of whoever samples and scores a recipe's rollouts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from transformers import TrainerState
from trl import get_quantization_config

from gd2po_trl.common.files import read_json
from gd2po_trl.data.preprocessing import Data
from gd2po_trl.evaluation.completion_store import Store
from gd2po_trl.evaluation.sampling_options import Sampling
from gd2po_trl.goals.goal import Range
from gd2po_trl.recipe.settings import Recipe
from gd2po_trl.rewards.scored_set import ScoredRollout
from gd2po_trl.runs.layout import TRAINER_STATE
from gd2po_trl.runs.policy import Policy

Row = dict[str, Any]


class Draw(NamedTuple):
    """One rollout that an evaluation asks for."""

    set: str
    index: int  # type: ignore[assignment]
    sample: int | None  # None where it is greedy

    @property
    def key(self) -> dict[str, Any]:
        """What names the rollout in the evaluation's file of completions."""
        return {name: value for name, value in self._asdict().items() if value is not None}


class Sampler(Protocol):
    """Samples and scores as training does: `RecipeRollouts`, or `AgentRollouts` where there are tools."""

    policy: Policy
    sampling: Sampling
    rewards: dict[str, Any]  # by name
    has_environment: bool

    @property
    def ranges(self) -> dict[str, Range | None]:
        """Of every reward, in their order. One that returns `bool` has its range once it has answered."""

    def usable(self, dataset: Data, label: str) -> Data:
        """Check that `dataset` has the rewards' columns, and hold it to the recipe's prompt length."""

    def roll_out(self, rows: Sequence[Row]) -> list[ScoredRollout]:
        """One rollout for each row."""

    def load_or_roll_out(
        self, sets: Mapping[str, Sequence[Row]], draws: Sequence[Draw], store: Store
    ) -> list[ScoredRollout]:
        """One rollout for each draw, of which only those are sampled that `store` does not hold yet."""


def policy_of(recipe: Recipe, model: str | None) -> Policy:
    """The recipe's own model, or `model` in its place, with the recipe's options and chat template."""
    own_model = recipe.model.model_name_or_path
    options = {"trust_remote_code": recipe.args.trust_remote_code, **recipe.model_init_kwargs}
    if quantization := get_quantization_config(recipe.model):
        options["quantization_config"] = quantization
    policy = Policy(model or own_model, options, revision_of=own_model)
    if recipe.agent.chat_template:
        policy.tokenizer.chat_template = recipe.agent.chat_template
    return policy


def trainer_state_of(policy: Policy, recipe: Recipe) -> TrainerState:
    """The model's saved state, or that of step 0, for a reward that follows a schedule."""
    stored = Path(policy.name, TRAINER_STATE)
    if read_json(stored):
        return TrainerState.load_from_json(stored)
    return TrainerState(max_steps=max(recipe.args.max_steps, 1))
