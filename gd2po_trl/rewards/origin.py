"""Where a reward comes from, as checkpoints, verdicts and the model card record it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trl.trainer.utils import get_callable_name

from gd2po_trl.common.credentials import redact


@dataclass(frozen=True)
class Origin:
    """A reward's function, file or model, and the arguments that it was given."""

    source: str
    args: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, func: object) -> "Origin":
        if isinstance(origin := getattr(func, "origin", None), cls):
            return origin
        source = getattr(getattr(func, "config", None), "name_or_path", None) or get_callable_name(func)
        return cls(source, func.keywords if isinstance(func, partial) else {})

    def __str__(self) -> str:
        return redact(self.source)

    @property
    def plain_args(self) -> dict[str, Any]:
        """The arguments that are plain data, without credentials, so that rotating an API key is no change."""
        return {key: value for key, value in redact(dict(self.args), "args").items() if _is_plain(value)}


def _is_plain(value: object) -> bool:
    """Whether `value` is JSON data. Another object's repr may hold an address, which changes from run to run."""
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)
