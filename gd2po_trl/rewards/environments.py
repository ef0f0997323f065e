"""The rewards of environments, for both trainers: `get_reward` returns a number, or a dict of named ones."""

import ast
import asyncio
import inspect
import textwrap
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

from gd2po_trl.common.messages import RewardError, UserError
from gd2po_trl.config import SharedConfig
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.rewards.options import parse_ranges
from gd2po_trl.rewards.reward import Reward, RewardColumn


class EnvironmentKind(NamedTuple):
    """One entry of `environment_factory`."""

    name: str | None  # its value in the data's `environment` column, where there are several kinds
    cls: type
    example: Any  # an instance where one exists, or else the class
    make: Callable[[], Any]  # gives an instance on which to begin an episode

    @classmethod
    def of_instance(cls, name: str | None, instance: Any) -> Self:
        return cls(name, type(instance), instance, lambda: instance)

    @classmethod
    def of_factory(cls, name: str | None, factory: Callable[[], Any]) -> Self:
        """Describe a factory. A class is not called until an episode is needed, since that may be costly."""
        return cls(name, factory, factory, factory) if inspect.isclass(factory) else cls.of_instance(name, factory())


class FinishedEpisode(NamedTuple):
    """An environment's class and its reward, which the async trainer has taken at the end of an episode."""

    cls: type | None
    reward: Any


def environment_rewards(
    kinds: Iterable[EnvironmentKind],
    other_rewards: Collection[str],
    args: SharedConfig,
    dataset: Iterable[dict[str, Any]],
    run_coroutine: Callable[[Any], Any] = asyncio.run,
    finished_column: str | None = None,
) -> list[RewardColumn]:
    """One reward for each number that the environments give. Environments that use the same key share that reward.

    The rewards read TRL's keyword `environments`, or else the `FinishedEpisode`s in `finished_column`.
    """
    scoring = {kind.cls: kind for kind in kinds if hasattr(kind.cls, "get_reward")}
    known = [*other_rewards, *(cls.__name__ for cls in scoring)]
    with_goals = {goal.reward for goal in parse_goals(args.reward_goals).values()}
    expects_more = not with_goals <= set(known) or len(args.reward_weights or ()) > len(known)
    keys = {cls: _reward_names(kind, expects_more, dataset, run_coroutine) for cls, kind in scoring.items()}
    keyed = {cls: names for cls, names in keys.items() if names}
    shared = _columns(keyed, finished_column) if keyed else []
    columns = []
    for cls, names in keys.items():
        columns += [each for each in shared if each.__name__ in names] or _columns({cls: []}, finished_column)
    return list(dict.fromkeys(columns))


def _columns(names: Mapping[Any, list[str]], finished_column: str | None) -> list[RewardColumn]:
    is_async = not finished_column and any(inspect.iscoroutinefunction(cls.get_reward) for cls in names)
    scores = (_AsyncEpisodeScores if is_async else EpisodeScores)(names, finished_column)
    name = None if scores.keys else next(iter(names)).__name__
    return Reward(scores, name, keys=scores.keys or None, range=_declared_ranges(names)).columns


def _declared_ranges(names: Mapping[Any, list[str]]) -> Any:
    """Read the classes' `score_range`. A key that several classes share has a range only if they agree on it."""
    declared = {cls: getattr(cls, "score_range", None) for cls in names}
    if len(declared) == 1:
        return next(iter(declared.values()))
    by_key: dict[str, list[Any]] = {}
    for cls, keys in names.items():
        for key, ends in zip(keys, parse_ranges(declared[cls], keys), strict=True):
            by_key.setdefault(key, []).append(ends)
    return {key: found[0] for key, found in by_key.items() if found[0] and len(set(found)) == 1}


def _reward_names(
    kind: EnvironmentKind, expects_more: bool, dataset: Iterable[dict[str, Any]], run_coroutine: Callable[[Any], Any]
) -> list[str]:
    """Find the keys of `get_reward`'s dict, by a trial episode if they are not declared. A number has none."""
    if declared := getattr(kind.example, "reward_names", None):
        return list(declared)
    returned = inspect.signature(kind.example.get_reward).return_annotation
    if typing.is_typeddict(returned):
        return list(returned.__annotations__)
    is_annotated = any(word in str(returned) for word in ("dict", "Dict", "Mapping"))
    if not (expects_more or is_annotated or _may_build_a_dict(kind.example.get_reward)):
        return []
    row: dict[str, Any] = next((row for row in dataset if kind.name in (None, row.get("environment"))), {})
    try:
        environment = kind.make()
        environment.reset(**{key: value for key, value in row.items() if kind.name is None or key != "environment"})
        result = environment.get_reward()
        result = run_coroutine(result) if inspect.iscoroutine(result) else result
    except Exception as error:
        if not expects_more:  # it may well be a single number, which needs a finished episode
            return []
        raise RewardError(
            f"{kind.cls.__name__} raised {type(error).__name__} when asked for its rewards after a reset: "
            f"{error}. Name them in its attribute reward_names."
        ) from error
    return [str(key) for key in result] if isinstance(result, Mapping) else []


def _may_build_a_dict(method: Callable[..., Any]) -> bool:
    """Whether the source of `method` has a dict. If not, it needs no trial episode, which may be slow or cost money."""
    try:
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method))))
    except (OSError, TypeError, SyntaxError):  # its source is not to be had
        return True
    return any(isinstance(node, ast.Dict | ast.DictComp) or getattr(node, "id", None) == "dict" for node in nodes)


class EpisodeScores:
    """The reward function of some kinds of environment. It is missing for the rollouts of other kinds."""

    def __init__(self, names: Mapping[type, list[str]], finished_column: str | None) -> None:
        self._names = names
        self.finished_column = finished_column
        self.keys = list(dict.fromkeys(key for keys in names.values() for key in keys))
        self.__name__ = " and ".join(cls.__name__ for cls in names) if self.keys else "get_reward"

    def __call__(self, **columns: Any) -> Any:
        if self.finished_column:
            return [self._scores_of(*episode) for episode in columns[self.finished_column]]
        return [self._scores_of(type(each), self._ask(each)) for each in columns["environments"]]

    def _ask(self, environment: Any) -> Any:
        return environment.get_reward() if type(environment) in self._names else None

    def _scores_of(self, cls: type, reward: Any) -> Any:
        if cls not in self._names:
            return None
        if not (self.keys and isinstance(reward, Mapping)):
            return reward
        if unknown := [key for key in reward if key not in self._names[cls]]:
            raise UserError(f"{cls.__name__} returned {unknown[0]!r} too. Name all in its attribute reward_names.")
        return {key: reward.get(key) for key in self.keys}


class _AsyncEpisodeScores(EpisodeScores):
    async def __call__(self, **columns: Any) -> Any:
        async def score(environment: Any) -> Any:
            reward = self._ask(environment)
            return self._scores_of(type(environment), await reward if inspect.isawaitable(reward) else reward)

        if not self.keys:  # one after the other, as TRL asks them
            return [await score(each) for each in columns["environments"]]
        return await asyncio.gather(*map(score, columns["environments"]))
