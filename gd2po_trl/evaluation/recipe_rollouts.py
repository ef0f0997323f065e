"""A recipe's model, prompts and rewards, put together for decoding and scoring without training."""

from collections.abc import Sequence
from typing import Any

import torch

from gd2po_trl.data.prompt_length import PromptLimit, tokenize_prompts
from gd2po_trl.data.splits import Data
from gd2po_trl.evaluation.decoding import Decoder, Sampling
from gd2po_trl.recipe.settings import Recipe
from gd2po_trl.rewards.data_checks import check_reward_columns
from gd2po_trl.rewards.reward_set import RewardSet, check_rewards
from gd2po_trl.rewards.types import RewardFunc, Rollout

_TOKENS_WITHOUT_A_LIMIT = 1024  # where max_completion_length is null


class RecipeRollouts:
    def __init__(
        self,
        recipe: Recipe,
        rewards: list[RewardFunc],
        model: str | None,
        batch_size: int,
        use_vllm: bool,
        sampling: Sampling,
    ) -> None:
        args = recipe.args
        self.rewards = RewardSet(check_rewards(rewards, args.reward_weights, has_environment=False))
        options = {"trust_remote_code": args.trust_remote_code, **recipe.model_init_kwargs}
        if model:
            options.pop("revision", None)  # of the recipe's model, not of this one
        self.decoder = Decoder(model or recipe.model.model_name_or_path, options, batch_size, use_vllm, sampling)
        self.budget = args.max_completion_length or _TOKENS_WITHOUT_A_LIMIT
        self._limit = PromptLimit.for_config(self.decoder.config, self.decoder.tokenizer, args)

    def usable(self, dataset: Data, label: str) -> Data:
        """`dataset` once it is checked, and held to the recipe's prompt length."""
        check_reward_columns(self.rewards.funcs, dataset, list(next(iter(dataset))), label)
        return self._limit.apply(dataset, label)

    def tokenize(self, rows: Sequence[dict[str, Any]]) -> list[list[int]]:
        prompts = [row["prompt"] for row in rows]
        return self._limit.cut(tokenize_prompts(self.decoder.tokenizer, prompts, **self._limit.template_options), {})[0]

    def score(self, rows: Sequence[dict[str, Any]], tokens: Sequence[list[int]], when: str) -> torch.Tensor:
        return self.rewards.score([self._rollout(row, ids) for row, ids in zip(rows, tokens, strict=True)], when)

    def _rollout(self, row: dict[str, Any], tokens: list[int]) -> Rollout:
        text = self.decoder.text(tokens)
        return Rollout(
            row, text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}], tokens
        )
