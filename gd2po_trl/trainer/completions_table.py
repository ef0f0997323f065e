"""TRL's table of completions, with held-out rollouts kept apart and nothing in it that a terminal would act on."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rich.markup import escape
from trl import GRPOTrainer
from trl.trainer.utils import print_prompt_completions_sample

from gd2po_trl.messages import printable
from gd2po_trl.runs import output_folder
from gd2po_trl.runs.run_folder import completions_file
from gd2po_trl.scoped import replaced


class CompletionsTable:
    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer
        self._empty_logs = copy.deepcopy(trainer._logs)
        self.evaluation: str | None = None  # the prefix of its metrics, while one is running

    @contextmanager
    def evaluating(self, prefix: str) -> Iterator[None]:
        with replaced(self, evaluation=prefix), replaced(self._trainer, _logs=copy.deepcopy(self._empty_logs)):
            yield

    @contextmanager
    def adding_rows(self, count: int) -> Iterator[None]:
        """A reward may log a column for some batches only. TRL would leave it short, or with older rows' values."""
        logs = self._trainer._logs
        columns, rows_before = logs["extra"], len(logs["prompt"])
        added = logs["extra"] = copy.deepcopy(self._empty_logs["extra"])
        try:
            yield
        finally:
            logs["extra"] = columns
        for name in dict.fromkeys([*columns, *added]):
            gap = [] if name in columns else [None] * rows_before
            columns[name].extend([*gap, *(list(added[name])[-count:] or [None] * count)])

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Around TRL's `log`, which writes the file and the trackers' table."""
        trainer = self._trainer
        if not (trainer.log_completions and trainer.accelerator.is_main_process):
            yield
            return
        folder, step = Path(trainer.args.output_dir), trainer.state.global_step
        has_rows = bool(trainer._logs["prompt"])  # not after resuming inside a generation batch
        with output_folder.writing(folder), ExitStack() as stack:
            stack.enter_context(replaced(trainer, log_completions=has_rows, num_completions_to_print=-1))
            if self.evaluation is not None and has_rows:
                target = completions_file(folder, step, self.evaluation)
                stack.enter_context(_diverted(completions_file(folder, step), target))
            yield
        if has_rows and trainer.num_completions_to_print != 0:
            print_rows(trainer._logs, step, trainer.num_completions_to_print)


def print_rows(logs: dict[str, Any], step: int, count: int | None) -> None:
    rewards, extra = (
        {escape(printable(str(name))): _as_text(list(values)) for name, values in logs[part].items()}
        for part in ("rewards", "extra")
    )
    texts = (_as_text(list(logs[part])) for part in ("prompt", "completion"))
    print_prompt_completions_sample(*texts, rewards, logs["advantages"], step, count, extra=extra)


@contextmanager
def _diverted(path: Path, target: Path) -> Iterator[None]:
    """What is written to `path` goes to `target`, and `path` is left as it was."""
    kept = path.with_suffix(".kept")
    if path.exists():
        path.replace(kept)
    try:
        yield
        path.replace(target)
    finally:
        if kept.exists():
            kept.replace(path)


def _as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {_as_text(key): _as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    return printable(value) if isinstance(value, str) else value
