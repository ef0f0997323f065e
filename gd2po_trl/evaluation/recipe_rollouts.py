"""A recipe's model, prompts and rewards, put together for decoding and scoring without training."""

from collections.abc import Sequence
from typing import Any

import torch
from trl.trainer.utils import get_callable_name

from gd2po_trl import preflight
from gd2po_trl.data.prompt_length import PromptLimit, tokenize_prompts
from gd2po_trl.evaluation.decoding import Decoder, Sampling
from gd2po_trl.evaluation.scoring import score_completions
from gd2po_trl.recipe.settings import Recipe
from gd2po_trl.rewards.columns import check_reward_columns
from gd2po_trl.rewards.names import distinct_names

_TOKENS_WITHOUT_A_LIMIT = 1024  # where max_completion_length is null


class RecipeRollouts:
    def __init__(
        self, recipe: Recipe, rewards: list[Any], model: str | None, batch_size: int, use_vllm: bool, sampling: Sampling
    ) -> None:
        args = recipe.args
        self._rewards = preflight.check_rewards(rewards, args, has_environment=False)
        self.reward_names = distinct_names([get_callable_name(func) for func in rewards])
        options = {"trust_remote_code": args.trust_remote_code, **recipe.model_init_kwargs}
        if model:
            options.pop("revision", None)  # of the recipe's model, not of this one
        self.decoder = Decoder(model or recipe.model.model_name_or_path, options, batch_size, use_vllm, sampling)
        self.budget = args.max_completion_length or _TOKENS_WITHOUT_A_LIMIT
        self._limit = PromptLimit.for_config(self.decoder.config, self.decoder.tokenizer, args)

    def usable(self, dataset: Any, label: str) -> Any:
        """`dataset` once it is checked, and held to the recipe's prompt length."""
        check_reward_columns(self._rewards, dataset, list(next(iter(dataset))), label)
        return self._limit.apply(dataset, label)

    def tokenize(self, rows: Sequence[dict[str, Any]]) -> list[list[int]]:
        prompts = [row["prompt"] for row in rows]
        return self._limit.cut(tokenize_prompts(self.decoder.tokenizer, prompts, **self._limit.template_options), {})[0]

    def score(self, rows: Sequence[dict[str, Any]], tokens: Sequence[list[int]], when: str) -> torch.Tensor:
        texts = [self.decoder.text(ids) for ids in tokens]
        return score_completions(self._rewards, self.reward_names, rows, texts, tokens, when)
