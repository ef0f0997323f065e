"""What a run leaves in its folder, from Python as from a recipe: settings, held-out scores, log, curves."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerState, TrainingArguments

from gd2po_trl.common.files import without_nan
from gd2po_trl.common.messages import warn_on_error
from gd2po_trl.config import SharedConfig, own_fields
from gd2po_trl.goals.evidence import Evidence
from gd2po_trl.goals.goal import Range
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.verdict import Verdict
from gd2po_trl.reporting.curves import plot_curves
from gd2po_trl.reporting.history import Results
from gd2po_trl.rewards.scorer import ScoredBatch
from gd2po_trl.runs import held_out, layout
from gd2po_trl.runs.start_file import HeldOutStart
from gd2po_trl.runs.stored_settings import adapter_settings, write_settings

# `generation_batch_size` is left to follow from `steps_per_generation`: TRL refuses to be given both.
_DERIVED_FIELDS = ("generation_batch_size", "accelerator_config", "gradient_checkpointing", "fsdp_config", "local_rank")


class RunRecord:
    """Writes those files, but none before training starts, since until then the folder may hold another run.

    `save_state` writes the trainer's log. `results` and `verdict` tell how the model stands at the time.
    """

    def __init__(
        self,
        args: SharedConfig,
        save_state: Callable[[], None],
        results: Callable[[], Results],
        verdict: Callable[[], Verdict | None],
    ) -> None:
        self._args = args
        self._save_state = save_state
        self._results = results
        self._verdict = verdict
        self._has_started = self.has_finished = False
        self.draws_curves = True
        self.begin_evaluation()

    @property
    def _folder(self) -> Path:
        return Path(self._args.output_dir)

    def start(self, trainer_name: str, model: torch.nn.Module, run_settings: Mapping[str, Any]) -> None:
        self._has_started = True
        self.has_finished = False
        adapter = next(iter(getattr(model, "peft_config", {}).values()), None)
        settings = {**self._args.to_dict(), "trainer": trainer_name, **run_settings}
        if self._args.should_save:
            with self._writing():
                write_settings(self._folder, settings | adapter_settings(adapter and adapter.to_dict()))

    def begin_evaluation(self) -> None:
        self._rows: list[tuple[str, str, str]] = []
        self._rewards: list[Tensor] = []
        self._failures: list[Tensor] = []
        self._slices: dict[str, list[Any]] = {}

    def add_held_out(self, rows: Sequence[tuple[str, str, str]], scored: ScoredBatch, group_size: int) -> None:
        """Add an evaluation batch of all processes. `rows` has each rollout's prompt digest, identity and `row_key`."""
        for column, names in scored.slices.items():
            self._slices.setdefault(column, []).extend(names[::group_size])
        self._rows += rows[::group_size]
        self._rewards.append(scored.rewards.view(-1, group_size, len(scored.names)))
        self._failures.append(scored.failures.view(-1, group_size, len(scored.names)))

    def end_evaluation(
        self,
        prefix: str,
        count: int | None,
        ranges: Mapping[str, Range | None],
        start: HeldOutStart,
        state: TrainerState,
    ) -> dict[str, Evidence]:
        """Write and return what the set's `count` prompts show. After those come repeats, which fill the last batch."""
        if not self._rows:
            return {}
        prompts, identities, keys = map(list, zip(*self._rows[:count], strict=True))
        rewards, failures = (torch.cat(parts)[:count].unbind(2) for parts in (self._rewards, self._failures))
        evidence = {
            name: Evidence.of_samples(
                identities, [*map(without_nan, values.tolist())], failed.tolist(), known_range
            ).with_context(self._slices, [start.get(key, {}).get(name) for key in keys])
            for (name, known_range), values, failed in zip(ranges.items(), rewards, failures, strict=True)
        }
        if self._has_started and self._args.should_save:
            with self._writing():
                path = layout.scores_file(self._folder, prefix, state.global_step, state.log_history)
                held_out.write_scores(
                    path, held_out.PromptScores.of_evidence(prompts, evidence, parse_goals(self._args.reward_goals))
                )
        return evidence

    def finish(self, state: TrainerState) -> None:
        self.has_finished = True
        self.update(state)

    def update(self, state: TrainerState) -> None:
        """Write the log and the curves of a finished run. Call again when its log has grown."""
        if not (self.has_finished and self._args.should_save):
            return
        with self._writing():
            self._save_state()
            if not self.draws_curves:
                return
            goals = parse_goals(self._args.reward_goals)
            results, verdict = self._results(), self._verdict()
            saved_step = results.history[-1]["step"] if results.history else None
            words = verdict.words if verdict else [(row.check.name, row.standing.word) for row in results.standings]
            plot_curves(state.log_history, self._folder / layout.CURVES, goals, words, saved_step)

    def _writing(self) -> AbstractContextManager[None]:
        return warn_on_error(f"The record of this run in {self._folder} is incomplete")


def recipe_from_args(args: SharedConfig, model_name: str) -> dict[str, Any]:
    """The recipe of a run that was started from Python: all of our settings, and those of TRL's that were changed."""
    settings = TrainingArguments.to_dict(args)  # with the credentials, so that `save_recipe` knows what it takes out
    ours = {field.name for field in own_fields(type(args))}
    changed = {
        field.name: settings[field.name]
        for field in dataclasses.fields(args)
        if field.init
        and field.name not in _DERIVED_FIELDS
        and isinstance(settings[field.name], str | int | float | list | dict | None)
        and (field.name in ours or settings[field.name] not in (field.default, []))
    }
    return {"model_name_or_path": model_name, **changed}
