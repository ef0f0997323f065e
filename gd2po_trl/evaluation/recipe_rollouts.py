"""A recipe's model, prompts and rewards, put together for decoding and scoring without training."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm.auto import trange
from transformers import TrainerState
from trl import get_quantization_config
from trl.chat_template_utils import parse_response

from gd2po_trl.data.prompt_length import PromptLimit
from gd2po_trl.data.splits import Data
from gd2po_trl.data.token_counts import tokenize_prompts
from gd2po_trl.evaluation.decoding import Decoder
from gd2po_trl.evaluation.sampling_options import Sampling
from gd2po_trl.evaluation.with_vllm import EngineSettings
from gd2po_trl.formats import read_json
from gd2po_trl.messages import UserError
from gd2po_trl.recipe.settings import Recipe
from gd2po_trl.rewards.collecting import collect_rewards
from gd2po_trl.rewards.data_checks import check_reward_columns
from gd2po_trl.rewards.replies import ReplyDecoder
from gd2po_trl.rewards.scorer import Scorer
from gd2po_trl.rewards.types import Completion, RewardFunc, Rollouts
from gd2po_trl.runs.layout import TRAINER_STATE
from gd2po_trl.runs.policy import Policy

_TOKENS_WITHOUT_A_LIMIT = 1024  # where max_completion_length is null
_ROLLOUTS_A_CALL = 64


class Scored(NamedTuple):
    """The rewards of N completions. A reward is NaN both where it does not apply and where its call has failed."""

    rewards: torch.Tensor  # (N, M)
    unscored: list[list[str]]  # for each completion, the rewards whose failed call has left no score
    failed: Counter[str]  # each reward's failed calls, including those that `on_error` has given a score


class RecipeRollouts:
    """Samples and scores as training does, greedily unless `is_random`. `model` replaces the recipe's own."""

    def __init__(
        self,
        recipe: Recipe,
        rewards: list[RewardFunc],
        model: str | None,
        batch_size: int,
        is_random: bool,
    ) -> None:
        args = recipe.args
        own_model = recipe.model.model_name_or_path
        if recipe.agent.tools or recipe.agent.environment_factory:
            raise UserError(
                "This command runs no tools or environments. Evaluate in training, and diagnose the run's folder."
            )
        self._funcs = collect_rewards(rewards, args, has_environment=False)
        options = {"trust_remote_code": args.trust_remote_code, **recipe.model_init_kwargs}
        if quantization := get_quantization_config(recipe.model):
            options["quantization_config"] = quantization
        policy = Policy(model or own_model, options, revision_of=own_model)
        vllm = EngineSettings.of_recipe(recipe) if args.use_vllm else None
        self.decoder = Decoder(policy, batch_size, vllm, Sampling.of_training(args, is_random), is_chat=False)
        given = args.generation_kwargs or {}
        self.budget = (
            given.get("max_new_tokens")
            or given.get("max_tokens")
            or args.max_completion_length
            or _TOKENS_WITHOUT_A_LIMIT
        )
        stored = Path(policy.name, TRAINER_STATE)  # for a reward that follows a schedule
        self._state = (
            TrainerState.load_from_json(stored) if read_json(stored) else TrainerState(max_steps=max(args.max_steps, 1))
        )
        if recipe.agent.chat_template:
            policy.tokenizer.chat_template = recipe.agent.chat_template
        self._limit = PromptLimit.for_config(policy.config, policy.tokenizer, args)
        self.rewards = Scorer(self._funcs, self._limit.opening_of_replies, decoder=ReplyDecoder(policy.tokenizer))

    def usable(self, dataset: Data, label: str) -> Data:
        """Check that `dataset` has the rewards' columns, and hold it to the recipe's prompt length."""
        first = next(iter(dataset))
        check_reward_columns(self._funcs, dataset, list(first), label)
        self.decoder.is_chat |= not isinstance(first["prompt"], str)
        return self._limit.apply(dataset, label)

    def tokenize(self, rows: Sequence[dict[str, Any]]) -> list[list[int]]:
        prompts = [row["prompt"] for row in rows]
        return self._limit.cut(tokenize_prompts(self.decoder.tokenizer, prompts, **self._limit.template_options), {})[0]

    def score(self, rows: Sequence[dict[str, Any]], tokens: Sequence[list[int]], when: str) -> Scored:
        """Score one completion, given as `tokens`, for each row. `when` is for messages."""
        ids = [self.decoder.until_stop(each) for each in tokens]
        completions = list(map(self._completion, rows, self.tokenize(rows), ids))
        parts = []
        unscored: list[list[str]] = [[] for _ in rows]
        failed_before = self.rewards.failures.counts()
        try:
            for start in trange(0, len(rows), _ROLLOUTS_A_CALL, desc="Scoring", leave=False):
                part = slice(start, start + _ROLLOUTS_A_CALL)
                rollouts = Rollouts.of_rows(rows[part], completions[part], ids[part])
                batch = self.rewards.score(rollouts, when, self._state)
                parts.append(batch.rewards)
                for name, failed_rows in batch.failed_rows.items():
                    for row in failed_rows:
                        unscored[start + row].append(name)
        finally:
            self.rewards.end_workers()
        self.rewards.failures.check_all_have_answered()
        return Scored(torch.cat(parts), unscored, self.rewards.failures.counts() - failed_before)

    def _completion(self, row: dict[str, Any], prompt_ids: list[int], ids: list[int]) -> Completion:
        tokenizer = self.decoder.tokenizer
        if isinstance(row["prompt"], str):
            return self.decoder.text(ids)
        if getattr(tokenizer, "response_template", None) or getattr(tokenizer, "response_schema", None):
            return [parse_response(tokenizer, ids, prefix=prompt_ids)]
        return [{"role": "assistant", "content": self.decoder.text(ids)}]
