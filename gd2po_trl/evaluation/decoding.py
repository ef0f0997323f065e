"""Samples without a trainer: decodes completions with a model, an adapter or a checkpoint, and scores them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from transformers import TrainerState, set_seed
from trl import get_quantization_config
from trl.chat_template_utils import parse_response

from gd2po_trl.common.files import digest, read_json
from gd2po_trl.common.optional_packages import require
from gd2po_trl.common.processes import with_progress
from gd2po_trl.config import completion_budget
from gd2po_trl.data.preprocessing import Data
from gd2po_trl.data.tokens import PromptLimit, Stops, tokenize_prompts
from gd2po_trl.evaluation.sampling import Draw, Record, Row, Store, label_of_set
from gd2po_trl.evaluation.scores import Rollout
from gd2po_trl.evaluation.with_transformers import TOKENS_WITHOUT_A_LIMIT, Sampling, decode_with_transformers
from gd2po_trl.evaluation.with_vllm import decode_with_vllm, engine_options
from gd2po_trl.goals.goal import Range
from gd2po_trl.recipe.settings import Recipe
from gd2po_trl.rewards.builtin import SERVED_TOKENS
from gd2po_trl.rewards.checks import TRAINING_DATA, check_reward_columns, collect_rewards, training_gates
from gd2po_trl.rewards.ranges import is_model
from gd2po_trl.rewards.scorer import Scorer
from gd2po_trl.rewards.text import Completion, ReplyDecoder, RewardFunc, Rollouts
from gd2po_trl.runs.layout import TRAINER_STATE
from gd2po_trl.runs.policy import Policy

_ROLLOUTS_A_CALL = 64


class Request(NamedTuple):
    """One completion to decode."""

    place: Record  # names it in the file of completions
    prompt: list[int]
    budget: int  # of new tokens


class Reply(NamedTuple):
    """One completion that is yet to be scored."""

    text: str
    ids: list[int]
    is_cut_off: bool
    served_tokens: int | None = None  # a server's own count, which stands for the length of `ids`


@dataclass
class Decoder:
    """Generates completions of tokenized prompts with a policy, through transformers or vLLM.

    Another way to decode is one more function like `decode_with_vllm`, and one more branch in `decode`.
    """

    policy: Policy
    batch_size: int | None  # None chooses it by the prompts' lengths
    vllm: dict[str, Any] | None = None  # the engine's options. None decodes with transformers
    sampling: Sampling = field(default_factory=Sampling)
    is_chat: bool = True

    def __post_init__(self) -> None:
        if self.vllm is not None:
            require("vllm", "use_vllm")
        self.tokenizer = self.policy.tokenizer

    @cached_property
    def stops(self) -> Stops:
        return self.sampling.stops(self.policy.generation_config, self.tokenizer, self.is_chat, self.vllm is not None)

    def decode(
        self, prompts: Sequence[list[int]], budgets: Sequence[int], already_done: int = 0
    ) -> Iterator[tuple[int, list[int]]]:
        """Yield each prompt's index and its new tokens, at most its budget of them, the longest prompt first.

        The model is loaded for this call alone, which leaves the device to the reward models afterwards.
        """
        order = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        yield from ((row, []) for row in order if budgets[row] < 1)
        if not (rows := [row for row in order if budgets[row] > 0]):
            return
        ends = list(self.stops.tokens)
        work = (self.policy, self.sampling, ends, [prompts[row] for row in rows], [budgets[row] for row in rows])
        seed = self.sampling.seed_after(already_done)
        if self.vllm is not None:
            decoded = decode_with_vllm(*work, self.vllm | {"seed": seed})
        else:
            set_seed(seed)
            decoded = decode_with_transformers(*work, self.batch_size)
        for row, tokens in zip(rows, decoded, strict=True):
            yield row, self.stops.until_stop(tokens)

    def text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def load_or_decode(
        self, store: Store, origin: Record, requests: Sequence[Request], describe: Callable[[list[int]], Record]
    ) -> Iterator[tuple[int, Record]]:
        """Yield each request's index with its completion's record, which `describe` makes of the tokens."""

        def decode(waiting: list[int], already_done: int) -> Iterator[tuple[int, Record]]:
            prompts = [requests[place].prompt for place in waiting]
            budgets = [requests[place].budget for place in waiting]
            for row, tokens in self.decode(prompts, budgets, already_done):
                yield waiting[row], describe(tokens)

        return store.load_or_make(origin, [each.place for each in requests], describe([]).keys(), decode, "Decoding")


class DecodingBackend:
    """The `Backend` of a recipe without tools or environments."""

    has_environment = False

    def __init__(
        self, recipe: Recipe, policy: Policy, funcs: list[RewardFunc], batch_size: int | None, sampling: Sampling
    ) -> None:
        args = self._args = recipe.args
        self._funcs = collect_rewards(funcs, args, has_environment=False)
        vllm = engine_options(recipe) if args.use_vllm else None
        self._decoder = Decoder(policy, batch_size, vllm, sampling, is_chat=False)
        self._budget = completion_budget(args) or TOKENS_WITHOUT_A_LIMIT
        self._state = trainer_state_of(policy, recipe)
        self._limit = PromptLimit.for_model(policy.config, policy.tokenizer, args)
        self._scorer = Scorer(self._funcs, self._limit.opening_of_replies, decoder=ReplyDecoder(policy.tokenizer))
        self.rewards = dict(zip(self._scorer.names, self._funcs, strict=True))

    def ranges(self) -> dict[str, Range | None]:
        return {name: self._scorer.range_of(name, func, self._budget) for name, func in self.rewards.items()}

    def usable(self, dataset: Data, label: str) -> Data:
        first = next(iter(dataset))
        check_reward_columns(self._funcs, self._args, dataset, list(first), label)
        self._decoder.is_chat |= not isinstance(first["prompt"], str)
        return self._limit.apply(dataset, label)

    def roll_out(self, sets: Mapping[str, Sequence[Row]], draws: Sequence[Draw], store: Store) -> list[Rollout]:
        """Only the completions are stored, and all of them are scored anew."""
        text, stops = self._decoder.text, self._decoder.stops
        prompts = {name: self._tokenize(rows) for name, rows in sets.items()}
        requests = [Request(draw.place, prompts[draw.set][draw.index], self._budget) for draw in draws]
        records: Iterable[tuple[int, Record]] = self._decoder.load_or_decode(
            store, self._origin(prompts), requests, lambda ids: {"completion": text(ids), "completion_ids": ids}
        )
        # Only async rewards can work during decoding, and a reward model needs the device for itself.
        if not any(each.runner.is_async for each in self._scorer.columns) or any(map(is_model, self._funcs)):
            records = sorted(records)
        ids = ((draws[index], stops.until_stop(record["completion_ids"])) for index, record in records)
        replies = ((draw, Reply(text(each), each, stops.is_cut_off(each))) for draw, each in ids)
        scored = self._score(sets, replies, len(draws))
        return [scored[draw] for draw in draws]

    def _origin(self, prompts: Mapping[str, Any]) -> Record:
        """What stored completions depend on. The number of samples is left out, so that a larger one adds to them."""
        return {"data": digest(prompts), "max_new_tokens": self._budget, **self._decoder.sampling.recorded}

    def _tokenize(self, rows: Sequence[Row]) -> list[list[int]]:
        prompts = [row["prompt"] for row in rows]
        return self._limit.cut(tokenize_prompts(self._decoder.tokenizer, prompts, **self._limit.template_options))

    def _score(
        self, sets: Mapping[str, Sequence[Row]], replies: Iterable[tuple[Draw, Reply]], count: int
    ) -> dict[Draw, Rollout]:
        """Score `count` replies as they come. A batch's async rewards run while the next batch is being made."""
        scored: dict[Draw, Rollout] = {}
        try:
            with ExitStack() as running:
                for name, batch in _batches_by_set(with_progress(replies, "Scoring", count)):
                    running.close()  # finishes the batch before
                    running.enter_context(self._scoring(name, sets[name], batch, scored))
        finally:
            self._scorer.end_workers()
        self._scorer.failures.check_all_have_answered()
        return scored

    @contextmanager
    def _scoring(
        self, name: str, rows: Sequence[Row], batch: Mapping[Draw, Reply], scored: dict[Draw, Rollout]
    ) -> Iterator[None]:
        """Begin to score a `batch` of one set, and add its rollouts to `scored` when the block ends."""
        scorer = self._scorer
        scorer.gates = training_gates(self._args, scorer) if name == TRAINING_DATA else {}
        pairs = [(rows[draw.index], reply) for draw, reply in batch.items()]
        given = [
            row if each.served_tokens is None else row | {SERVED_TOKENS: each.served_tokens} for row, each in pairs
        ]
        completions = [self._completion(row, reply) for row, reply in pairs]
        asked = Rollouts.of_rows(given, completions, [reply.ids for reply in batch.values()])
        texts = [(row["prompt"], reply.text, reply.is_cut_off) for row, reply in pairs]
        with closing(scorer.begin(asked, label_of_set(name), self._state)) as scoring:
            yield
            scored.update(zip(batch, Rollout.of_batch(scoring.finish(is_training=False), texts), strict=True))

    def _completion(self, row: Row, reply: Reply) -> Completion:
        if isinstance(row["prompt"], str):
            return reply.text
        if self._scorer.decoder.is_needed:
            return [parse_response(self._decoder.tokenizer, reply.ids, prefix=self._tokenize([row])[0])]
        return [{"role": "assistant", "content": reply.text}]


def _batches_by_set(replies: Iterable[tuple[Draw, Reply]]) -> Iterator[tuple[str, dict[Draw, Reply]]]:
    """Yield a set's name with a batch of its replies as soon as that is full, and at last the rest."""
    waiting: dict[str, dict[Draw, Reply]] = defaultdict(dict)
    for draw, reply in replies:
        waiting[draw.set][draw] = reply
        if len(waiting[draw.set]) == _ROLLOUTS_A_CALL:
            yield draw.set, waiting.pop(draw.set)
    yield from waiting.items()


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
