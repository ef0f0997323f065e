"""`Key`: the one value that says what a verdict is about, and by which any two verdicts are told apart."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from datasets import Dataset
from torch import nn
from transformers import GenerationConfig, PreTrainedTokenizerBase

from gd2po_trl.common.credentials import redact, redact_text
from gd2po_trl.common.files import digest
from gd2po_trl.config import SharedConfig, completion_budget
from gd2po_trl.data.preprocessing import row_digest
from gd2po_trl.evaluation.with_transformers import SAMPLING_KEYS, TOKENS_WITHOUT_A_LIMIT, Sampling
from gd2po_trl.goals.goal import Goal, scheduled
from gd2po_trl.goals.language import has_a_floor, parse_goals
from gd2po_trl.rewards.environments import EpisodeScores
from gd2po_trl.rewards.judges import JudgeCall
from gd2po_trl.rewards.models import RewardModel
from gd2po_trl.rewards.origin import Origin, code_digest
from gd2po_trl.rewards.ranges import range_of, unwrapped
from gd2po_trl.rewards.reward import RewardColumn
from gd2po_trl.rewards.text import content_text
from gd2po_trl.rewards.verl import VerlReward
from gd2po_trl.runs.hashes import hash_tensors, whole_tensors

SERVER = "server"  # the only entry in a served model's `Key.model`, since its files are not known
# Of a generation config: what changes no token, and what `max_new_tokens` and `stop_strings` stand for.
_NOT_OF_DECODING = (
    *("transformers_version", "_from_model_config", "bos_token_id", "pad_token_id", "use_cache"),
    *("cache_implementation", "output_attentions", "output_hidden_states", "max_length", "stop"),
)
_OF_PROMPTS_AND_TURNS = ("chat_template_kwargs", "max_prompt_length", "overlong_prompts", "max_tool_calling_iterations")
_DIGESTED = ("chat_template", "tools", "environment_factory", "rollout_func")
_MOST_NAMED = 3
_hashes_of_models: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


class Key(NamedTuple):
    """Each part is plain JSON by name, so that a message can name a difference. All but `model` are the *question*."""

    model: Mapping[str, Any] = {}  # `Policy.description`
    prompts: Mapping[str, Any] = {}
    decoding: Mapping[str, Any] = {}
    graders: Mapping[str, Any] = {}
    goals: Mapping[str, Any] = {}  # only a verdict has them

    @property
    def is_whole(self) -> bool:
        """Whether a stored key has either no goals, or all that they consist of."""
        return not self.goals or self.goals.keys() >= {"reward_goals", "confidence", "maximized", "slices", "start"}

    def shortfalls(self, question: "Key") -> list[str]:
        """What keeps a verdict with this key from answering `question`, as clauses. Empty if it does answer it.

        It may have more prompts, more bounds, stricter levels and a higher confidence, and nothing else.
        """
        if not self.goals:
            return ["it does not record what it is about"]
        if not question.goals:  # of a run without bounds or evaluation sets
            return self.samples_unlike(question)
        return [*_lacking_prompts(self, question), *self.samples_unlike(question), *_weaker_goals(self, question)]

    def samples_unlike(self, other: "Key") -> list[str]:
        """The settings of decoding and the graders in which this key differs from `other`, as clauses."""
        found = [
            f"it differs in {name}"
            if name in _DIGESTED
            else f"its {name} is {self.decoding.get(name)!r} and not {other.decoding.get(name)!r}"
            for name in differing(self.decoding, other.decoding)
        ]
        for name, grader in other.graders.items():
            if name not in self.graders:
                found.append(f"it lacks the reward {name}")
                continue
            # A range changes no score, and a floor on a maximized reward may need one that the run had not.
            without_effect = {"source", *([] if grader["range"] and self.graders[name]["range"] else ["range"])}
            if parts := [part for part in differing(self.graders[name], grader) if part not in without_effect]:
                found.append(f"its reward {name} differs in {' and '.join(parts)} ({grader['source']})")
        return found


def differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The names under which two mappings have other values."""
    return [name for name in {**first, **second} if first.get(name) != second.get(name)]


def model_differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The files and the options of loading in which two `Policy.description`s differ."""
    labels = {"files": "{}", "base": "the base's {}", "loading": "{}", SERVER: "the server's {}"}
    names = [label.format(name) for at, label in labels.items() for name in differing(*_at(at, first, second))]
    return names[:_MOST_NAMED] + [f"{len(names) - _MOST_NAMED} more"] * (len(names) > _MOST_NAMED)


def _at(part: str, *mappings: Mapping[str, Any]) -> list[Any]:
    return [each.get(part) or {} for each in mappings]


def _lacking_prompts(key: Key, question: Key) -> Iterator[str]:
    if key.prompts.get("system_prompt") != question.prompts.get("system_prompt"):
        yield "it has another system prompt"
        return
    sets, asked = _at("rows", key.prompts, question.prompts)
    for name, rows in asked.items():
        # A lone set may have been given another name.
        own = sets.get(name, next(iter(sets.values())) if len(sets) == len(asked) == 1 else ())
        if lacking := set(rows).difference(own):
            yield f"it lacks {len(lacking):,} of the {len(rows):,} rows of the evaluation set {name!r}"


def _weaker_goals(key: Key, question: Key) -> Iterator[str]:
    own, asked = key.goals, question.goals
    if own["confidence"] < asked["confidence"]:
        yield f"its confidence is {own['confidence']:g} and not {asked['confidence']:g}"
    goals = parse_goals(own["reward_goals"])
    sides = [side for goal in goals.values() for side in goal.sides]
    for side in (side for goal in parse_goals(asked["reward_goals"]).values() for side in goal.sides):
        if not any(_implies(each, side) for each in sides):
            yield f"it does not judge {side.reward} {side.describe()}"
    for name in differing(own["maximized"], asked["maximized"]):
        # A recipe's question cannot name the rewards of an environment.
        is_known = name in asked["maximized"] or name in key.graders
        if is_known and (name in own["maximized"] or not has_a_floor(goals, name, asked["maximized"][name])):
            yield f"it maximizes other rewards, such as {name}"
    for column, names in asked["slices"].items():
        if lacking := sorted(set(names).difference(own["slices"].get(column, ()))):
            yield f"it does not ask for the {column} {lacking[0]!r}"
    if asked["start"] and own["start"] != asked["start"]:
        yield "its start is another model"


def _implies(goal: Goal, other: Goal) -> bool:
    """Whether every model that meets `goal` also meets `other`."""
    if (goal.reward, goal.per, not goal.share) != (other.reward, other.per, not other.share):
        return False
    return (goal.share or 0) >= (other.share or 0) and all(
        any((own.direction, own.factor) == (b.direction, b.factor) and b.gap(own.level) <= 0 for own in goal.bounds)
        for b in other.bounds
    )


def as_json(value: Any) -> Any:
    """`value` as it is after it has been stored, so that it compares equal to that."""
    return json.loads(json.dumps(value, default=str))


def describe_prompts(sets: Mapping[str, Iterable[Mapping[str, Any]]]) -> dict[str, Any]:
    """The prompts' part: a digest of each row, and the system prompt if all rows share one."""
    rows: dict[str, list[str]] = {}
    openings = set()
    for name, data in sets.items():
        first_turns = (row["prompt"][0] for row in data if row.get("prompt") and isinstance(row["prompt"], list))
        openings |= {content_text(turn["content"]) if turn["role"] == "system" else None for turn in first_turns}
        stored = data.with_format(None) if isinstance(data, Dataset) else data  # a transform may differ each time
        rows[name] = sorted({row_digest(without_gaps(row)) for row in stored})
    shared = openings.pop() if len(openings) == 1 else None
    return {"system_prompt": shared and redact_text(shared), "rows": rows}


def without_gaps(value: Any) -> Any:
    """Leave out the None that a row gets for each key which only other rows have."""
    if isinstance(value, Mapping):
        return {name: without_gaps(each) for name, each in value.items() if each is not None}
    return [*map(without_gaps, value)] if isinstance(value, list) else value


def describe_decoding(
    args: SharedConfig,
    sampling: Sampling,
    defaults: GenerationConfig,
    tokenizer: PreTrainedTokenizerBase,
    is_chat: bool,
    **code: Any,
) -> dict[str, Any]:
    """The decoding's part: every setting in effect, also those of the model's own `defaults`.

    `code` has the user's functions that take part, such as `tools`: each is one, a list or a mapping of them.
    """
    uses_vllm = getattr(args, "use_vllm", True)  # the async trainer always does
    stops = sampling.stops(defaults, tokenizer, is_chat, uses_vllm)
    settings = ({} if uses_vllm else generation_settings(defaults.to_diff_dict())) | sampling.options
    if uses_vllm:
        settings["top_k"] = max(settings.get("top_k", 0), 0)  # of which transformers takes none for 50, and no -1
    is_random = sampling.is_random and settings.get("temperature") != 0  # which is vLLM's way to be greedy
    left_out = (*_NOT_OF_DECODING, *(() if is_random else SAMPLING_KEYS))
    settings = {name: value for name, value in settings.items() if name not in left_out}
    settings |= {
        "do_sample": is_random,
        "max_new_tokens": completion_budget(args) or TOKENS_WITHOUT_A_LIMIT,
        "eos_token_id": sorted(stops.tokens),
        "stop_strings": stops.strings or None,
        "seed": sampling.seed if is_random else None,
        "is_chat": is_chat,
        "chat_template": digest(tokenizer.chat_template) if is_chat else None,
    }
    settings |= {name: getattr(args, name, None) or None for name in _OF_PROMPTS_AND_TURNS}
    for name, given in code.items():
        funcs = given.values() if isinstance(given, Mapping) else given if isinstance(given, list) else [given]
        settings[name] = digest(sorted(map(code_digest, funcs))) if given else None
    return as_json(redact({name: value for name, value in settings.items() if value is not None}))


def generation_settings(decoding: Mapping[str, Any]) -> dict[str, Any]:
    """Those settings of a `Key`'s decoding that `generate` takes."""
    known = vars(GenerationConfig())
    return {name: value for name, value in decoding.items() if name in known}


def describe_graders(rewards: Mapping[str, Any]) -> dict[str, Any]:
    """The graders' part: each reward's code or model, its arguments and its range.

    An environment's rewards are left out, since the decoding has its code.
    """
    graders = {}
    for name, func in rewards.items():
        origin = Origin.of(func)
        *_, inner = unwrapped(func)
        inner = inner.compute_score if isinstance(inner, VerlReward) else inner
        if isinstance(inner, EpisodeScores):
            continue
        if isinstance(inner, RewardModel | nn.Module):
            model = inner.model if isinstance(inner, RewardModel) else inner
            if model not in _hashes_of_models:
                _hashes_of_models[model] = hash_tensors(whole_tensors(model))
            code = digest([_hashes_of_models[model], getattr(inner, "settings", None)])
        else:
            code = digest(str(origin)) if isinstance(inner, str | JudgeCall) else code_digest(inner)
        runner = func.runner if isinstance(func, RewardColumn) else None
        args = [origin.plain_args, runner.options.when if runner else {}, runner and runner.keys]
        graders[name] = {"source": str(origin), "code": code, "args": digest(args), "range": range_of(func, None)}
    return as_json(graders)


def describe_goals(
    args: SharedConfig, names: Sequence[str], confidence: float, slices: Mapping[str, Iterable[str]], start: Key | None
) -> dict[str, Any]:
    """The goals' part. `slices` are those that must be judged, and `start` is the key of the model before training."""
    goals = parse_goals(args.reward_goals)
    weights = dict.fromkeys(names, 1.0) | dict(zip(names, args.reward_weights or (), strict=False))
    for name in weights.keys() & goals.keys():
        goal = goals[name]
        stated = scheduled(goal.schedule, math.inf) if goal.schedule else goal.weight
        weights[name] = 0 if not goal.is_maximized else weights[name] if stated is None else stated
    described = {
        "reward_goals": args.reward_goals,
        "confidence": confidence,
        "maximized": {name: 1 if weight > 0 else -1 for name, weight in weights.items() if weight},
        "slices": {column: sorted(each) for column, each in slices.items()},
        "start": digest(start.model["files"]) if start and start.model else None,
    }
    return as_json(described)
