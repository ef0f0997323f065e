"""Turns the `reward_funcs` of a recipe into what the same words would give in Python."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from gd2po_trl.common.messages import UserError
from gd2po_trl.rewards.judges import Judge
from gd2po_trl.rewards.models import RewardModel
from gd2po_trl.rewards.reward import Imported, Reward, check_args, check_sources
from gd2po_trl.rewards.runner import CallOptions
from gd2po_trl.rewards.text import RewardFunc

_HOW_TO_CALL = [field.name for field in fields(CallOptions)]


@dataclass
class RewardEntry:
    """One mapping in a recipe's `reward_funcs`."""

    name: str | None = None
    func: str | None = None
    model: str | None = None
    args: dict[str, Any] | None = None
    keys: list[str] | None = None
    judge: str | None = None
    when: dict[str, Any] | None = None
    concurrency: int | None = None
    timeout: float | None = None
    retries: int | None = None
    on_error: Any = None  # `Reward` checks it: a declared type would turn `true` into a score
    range: Any = None
    clip: Any = None


def load_rewards(
    entries: Sequence[str | RewardEntry] | None, first: RewardEntry | None, folder: Path
) -> list[RewardFunc]:
    """Build a recipe's rewards: one for each entry, or for each of its `keys` or criteria."""
    given = [RewardEntry(func=entry) if isinstance(entry, str) else entry for entry in entries or []]
    check_sources(entry.func for entry in given if entry.func)
    return [column for entry in filter(None, [first, *given]) for column in _load(entry, folder).columns]


def _load(entry: RewardEntry, folder: Path) -> Reward:
    sources = [source for source in (entry.func, entry.model, entry.judge) if source is not None]
    label = entry.name or next(iter(sources), "")
    args = entry.args or {}
    if len(sources) != 1:
        raise UserError(f"The reward {label!r} needs either `func` or `model` or `judge`, and only one of them.")
    if entry.keys is not None and entry.func is None:
        raise UserError(f"The reward {label!r}: `keys` lists scores of a `func`.")
    options = {name: value for name in (*_HOW_TO_CALL, "range", "clip") if (value := getattr(entry, name)) is not None}
    if entry.judge is not None:
        if entry.range is not None or entry.clip is not None:
            raise UserError(f"The judge {label!r} takes no `range` or `clip`: its scores are from 0 to 1.")
        if "api_key" in args:
            raise UserError(
                f"The judge {label!r} takes its key from the variable that api_key_env names, not from args."
            )
        check_args(Judge, args, entry.judge, is_strict=True)
        return Judge(entry.judge, **{"criteria": None, "name": entry.name or "judge", **args, **options})
    if entry.model is not None:
        check_args(RewardModel, args, entry.model, is_strict=True)
        return Reward(RewardModel(entry.model, **{"name": entry.name, **args}), entry.name, **options)
    return Reward(Imported(sources[0], args, folder.resolve()), entry.name, keys=entry.keys, **options)
