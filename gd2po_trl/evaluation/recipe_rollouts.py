"""A recipe's model, prompts and rewards, put together for decoding and scoring without a trainer."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from trl.chat_template_utils import parse_response

from gd2po_trl.common.files import digest
from gd2po_trl.common.processes import with_progress
from gd2po_trl.config import completion_budget
from gd2po_trl.data.preprocessing import Data
from gd2po_trl.data.prompt_length import PromptLimit, tokenize_prompts
from gd2po_trl.evaluation.completion_store import Request, Store
from gd2po_trl.evaluation.decoding import Decoder
from gd2po_trl.evaluation.sampler import Draw, Row, policy_of, trainer_state_of
from gd2po_trl.evaluation.sampling_options import Sampling
from gd2po_trl.evaluation.with_vllm import EngineSettings
from gd2po_trl.goals.goal import Range
from gd2po_trl.recipe.settings import Recipe
from gd2po_trl.rewards.checks import check_reward_columns, collect_rewards
from gd2po_trl.rewards.scored_set import ScoredRollout, scored_rollouts
from gd2po_trl.rewards.scorer import Scorer
from gd2po_trl.rewards.text import Completion, ReplyDecoder, RewardFunc, Rollouts

_TOKENS_WITHOUT_A_LIMIT = 1024  # where max_completion_length is null
_ROLLOUTS_A_CALL = 64


class RecipeRollouts:
    """A `Sampler` that decodes first, greedily unless `is_random`, and then scores. `model` replaces the recipe's."""

    has_environment = False

    def __init__(
        self, recipe: Recipe, rewards: list[RewardFunc], model: str | None, batch_size: int, is_random: bool
    ) -> None:
        args = recipe.args
        self._funcs = collect_rewards(rewards, args, has_environment=False)
        self.policy = policy = policy_of(recipe, model)
        self.sampling = Sampling.of_training(args, is_random)
        vllm = EngineSettings.of_recipe(recipe) if args.use_vllm else None
        self._decoder = Decoder(policy, batch_size, vllm, self.sampling, is_chat=False)
        self._budget = completion_budget(args) or _TOKENS_WITHOUT_A_LIMIT
        self._state = trainer_state_of(policy, recipe)
        self._limit = PromptLimit.for_config(policy.config, policy.tokenizer, args)
        self._scorer = Scorer(self._funcs, self._limit.opening_of_replies, decoder=ReplyDecoder(policy.tokenizer))
        self.rewards = dict(zip(self._scorer.names, self._funcs, strict=True))

    @property
    def ranges(self) -> dict[str, Range | None]:
        return {name: self._scorer.range_of(name, func, self._budget) for name, func in self.rewards.items()}

    def usable(self, dataset: Data, label: str) -> Data:
        first = next(iter(dataset))
        check_reward_columns(self._funcs, dataset, list(first), label)
        self._decoder.is_chat |= not isinstance(first["prompt"], str)
        return self._limit.apply(dataset, label)

    def roll_out(self, rows: Sequence[Row]) -> list[ScoredRollout]:
        decoded = self._decoder.decode(self._tokenize(rows), [self._budget] * len(rows))
        tokens = [ids for _, ids in sorted(with_progress(decoded, "Sampling", len(rows)))]
        return self._score(rows, tokens, "sampling")

    def load_or_roll_out(
        self, sets: Mapping[str, Sequence[Row]], draws: Sequence[Draw], store: Store
    ) -> list[ScoredRollout]:
        """The number of samples is not recorded, so a larger one adds to those in the folder. All are scored anew."""
        prompts = {name: self._tokenize(rows) for name, rows in sets.items()}
        requests = [Request(draw.key, prompts[draw.set][draw.index], self._budget) for draw in draws]
        settings = {"data": digest(prompts), "max_new_tokens": self._budget, **self.sampling.recorded}
        records = store.load_or_decode(requests, self._decoder, settings, self._describe)
        rollouts = []
        for name, of_set in groupby(zip(draws, records, strict=True), lambda pair: pair[0].set):
            rows, tokens = zip(*((sets[name][d.index], record["completion_ids"]) for d, record in of_set), strict=True)
            rollouts += self._score(rows, tokens, f"evaluation set {name!r}")
        return rollouts

    def _describe(self, ids: list[int]) -> dict[str, Any]:
        return {"completion": self._decoder.text(ids), "completion_ids": ids}

    def _tokenize(self, rows: Sequence[Row]) -> list[list[int]]:
        prompts = [row["prompt"] for row in rows]
        return self._limit.cut(tokenize_prompts(self.policy.tokenizer, prompts, **self._limit.template_options))

    def _score(self, rows: Sequence[Row], tokens: Sequence[list[int]], when: str) -> list[ScoredRollout]:
        """Score one completion, given as `tokens`, for each row. `when` is for messages."""
        decoder = self._decoder
        ids = [decoder.stops.until_stop(each) for each in tokens]
        completions = list(map(self._completion, rows, self._tokenize(rows), ids))
        texts = [(row["prompt"], decoder.text(each)) for row, each in zip(rows, ids, strict=True)]
        is_cut_off = [*map(decoder.stops.is_cut_off, ids)]
        starts = range(0, len(rows), _ROLLOUTS_A_CALL)
        rollouts = []
        try:
            for start in with_progress(starts, "Scoring batches", len(starts)):
                part = slice(start, start + _ROLLOUTS_A_CALL)
                batch = self._scorer.score(
                    Rollouts.of_rows(rows[part], completions[part], ids[part]), when, self._state
                )
                rollouts += scored_rollouts(batch, texts[part], is_cut_off[part])
        finally:
            self._scorer.end_workers()
        self._scorer.failures.check_all_have_answered()
        return rollouts

    def _completion(self, row: Row, prompt_ids: list[int], ids: list[int]) -> Completion:
        if isinstance(row["prompt"], str):
            return self._decoder.text(ids)
        if self._scorer.decoder.is_needed:
            return [parse_response(self.policy.tokenizer, ids, prefix=prompt_ids)]
        return [{"role": "assistant", "content": self._decoder.text(ids)}]
