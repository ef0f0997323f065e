"""Validates the options of `Reward`, `Judge` and `RewardModel`. Their docstrings say what each one does."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, StrictBool, StrictFloat, StrictInt, TypeAdapter, ValidationError

from gd2po_trl.common.messages import UserError, excerpt, suggest
from gd2po_trl.goals.goal import Range

DeclaredRange = Sequence[float] | Mapping[str, Sequence[float]]
OnError = str | float | Mapping[str, float]


def _ascending(ends: Range) -> Range:
    if ends[0] >= ends[1]:
        raise ValueError
    return ends


_Score = Annotated[StrictFloat, Field(gt=-1e38, lt=1e38)]  # finite in float32
_Seconds = Annotated[StrictFloat, Field(ge=0, allow_inf_nan=False)]
_Count = Annotated[StrictInt, Field(ge=1)]
_Range = Annotated[tuple[_Score, _Score], AfterValidator(_ascending)]
# By option: its type, and the words for that type in an error.
_OPTIONS: dict[str, tuple[Any, str]] = {
    "keys": (Annotated[Sequence[str], Field(min_length=1)] | None, "a list of the names of a function's scores"),
    "when": (Mapping | None, "a mapping of columns to values, as in {data_source: [math]}"),
    "concurrency": (Annotated[_Count, Field(le=1024)] | None, "a whole number from 1 to 1024"),
    "timeout": (Annotated[_Seconds, Field(gt=0)] | None, "a number of seconds above 0"),
    "retries": (Annotated[StrictInt, Field(ge=0)], "a whole number of 0 or more"),
    "on_error": (
        Literal["raise", "missing"] | _Score | Mapping[Any, _Score],
        "'raise' or 'missing', a finite number, or such a number for each of `keys`",
    ),
    **dict.fromkeys(["range", "clip"], (_Range | None, "two finite numbers, the lower one first, as in [0, 10]")),
    "request": (Mapping | None, "a mapping of a request's fields"),
    "max_wait": (_Seconds, "a number of seconds, 0 or more"),
    "hide_thinking": (StrictBool, "true or false"),
    "on_refusal": (
        Literal["worst", "missing", "error"] | _Score | Mapping[Any, Literal["worst", "missing"] | _Score],
        "'worst', 'missing' or a number, for all criteria or in a mapping by criterion, or else 'error'",
    ),
    "input_format": (Literal["auto", "chat", "pair", "template", "trl"], "one of auto, chat, pair, template and trl"),
    "template": (tuple[str] | tuple[str, str] | str | None, "one text, or two for a text pair"),
    "output": (Literal["logit", "probability", None], "'logit' or 'probability'"),
    "truncation_side": (Literal["left", "right"], "'left' or 'right'"),
    "dtype": (Literal["auto", "float32", "bfloat16", "float16"], "one of auto, float32, bfloat16 and float16"),
    "batch_size": (_Count, "a whole number above 0"),
    "max_length": (_Count | None, "a whole number above 0"),
}


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Begin the message of any `UserError` in the block with `subject`, such as "The reward 'x'"."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{subject}: {error}") from None


def check_options(**given: Any) -> dict[str, Any]:
    """Return the options as their types, or raise a `UserError` that says what is allowed."""
    for option, value in given.items():
        kind, allowed = _OPTIONS[option]
        try:
            given[option] = TypeAdapter(kind).validate_python(value)
        except ValidationError:
            raise UserError(f"{option} must be {allowed}, not {excerpt(value)}.") from None
    return given


def parse_ranges(declared: object, keys: Sequence[str] | None, option: str = "range") -> list[Range | None]:
    """Read a reward's `range` or `clip`: one for each of its `keys`, or a single one."""
    return [check_options(**{option: ends})[option] for ends in for_each_key(option, declared, keys)]


def for_each_key(option: str, value: Any, keys: Sequence[str] | None, default: Any = None) -> list[Any]:
    """Read an option that is one value for all `keys`, or a mapping for some. Without keys, the list has one item."""
    if not isinstance(value, Mapping):
        return [value] * len(keys or [""])
    for key in value.keys() - set(keys or ()):
        raise UserError(f"{option} names {excerpt(key)}, which is none of its scores.{suggest(key, keys or ())}")
    return [value.get(key, default) for key in keys or [""]]
