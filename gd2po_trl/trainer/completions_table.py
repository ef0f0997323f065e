"""TRL's table of completions, with held-out rollouts kept apart and nothing in it that a terminal would act on."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.markup import escape
from trl.trainer.utils import print_prompt_completions_sample

from gd2po_trl.common.files import writing
from gd2po_trl.common.messages import printable, warn_on_error
from gd2po_trl.runs.layout import completions_file


@contextmanager
def adding_rows(logs: dict[str, Any], count: int) -> Iterator[None]:
    """Keep the further columns of TRL's `logs` aligned while the block adds `count` rows.

    A reward may log a column for some batches only. TRL would leave it short, or with older rows' values.
    """
    columns = logs["extra"]
    rows_before = len(logs["prompt"])
    added = logs["extra"] = defaultdict[str, Any](columns.default_factory)
    try:
        yield
    finally:
        logs["extra"] = columns
    for name in dict.fromkeys([*columns, *added]):
        gap = [] if name in columns else [None] * rows_before
        columns[name].extend([*gap, *(list(added[name])[-count:] or [None] * count)])


@contextmanager
def writing_table(run: Path, step: int, evaluation: str | None) -> Iterator[None]:
    """Around TRL's writing of a step's table. That of an `evaluation` is moved to a name of its own."""
    path = completions_file(run, step)
    of_training = path.with_suffix(".kept")
    with writing(run):
        if evaluation and path.exists():
            path.replace(of_training)
        try:
            yield
            if evaluation:
                path.replace(completions_file(run, step, evaluation))
        finally:
            if evaluation and of_training.exists():
                of_training.replace(path)


@warn_on_error("The completions were not printed")
def print_rows(logs: dict[str, Any], step: int, count: int | None) -> None:
    """Print `count` rows as TRL does, with the rollouts' text made harmless."""
    rewards, extra = (
        {escape(printable(str(name))): _as_text(list(values)) for name, values in logs[part].items()}
        for part in ("rewards", "extra")
    )
    texts = (_as_text(list(logs[part])) for part in ("prompt", "completion"))
    print_prompt_completions_sample(*texts, rewards, logs["advantages"], step, count, extra=extra)


def _as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {_as_text(key): _as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    return printable(value) if isinstance(value, str) else value
