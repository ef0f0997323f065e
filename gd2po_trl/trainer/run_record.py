"""What a run leaves in its folder, from Python as from a recipe: settings, held-out scores, log, curves."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from trl import GRPOTrainer

from gd2po_trl.formats import stamped
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.messages import first_line, logger
from gd2po_trl.reporting.curves import plot_curves
from gd2po_trl.reporting.history import history_of_final_model, standings
from gd2po_trl.runs import held_out
from gd2po_trl.runs.output_folder import CURVES, SETTINGS
from gd2po_trl.runs.stored_settings import adapter_settings


class RunRecord:
    """Writes nothing before training starts, since until then the folder may hold another run."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer
        self._has_started = self._has_finished = False
        self._prompts: list[str] = []
        self._means: list[Tensor] = []

    @property
    def _folder(self) -> Path:
        return Path(self._trainer.args.output_dir)

    def start(self, described: Mapping[str, Any]) -> None:
        self._has_started, self._has_finished = True, False
        settings = {**self._trainer.args.to_dict(), "trainer": type(self._trainer).__name__, **described}
        adapter = next(iter(getattr(self._trainer.model, "peft_config", {}).values()), None)
        settings |= adapter_settings(adapter and adapter.to_dict())
        if self._trainer.args.should_save:
            text = json.dumps(stamped({"settings": settings}), indent=2, default=lambda value: type(value).__name__)
            with self._writing():
                (self._folder / SETTINGS).write_text(text + "\n", encoding="utf-8")

    def begin_evaluation(self) -> None:
        self._prompts, self._means = [], []

    def add_held_out(self, prompts: Sequence[str], rewards: Tensor, group_size: int) -> None:
        """A digest and a row of rewards for each rollout, of all processes."""
        self._prompts += prompts[::group_size]
        self._means.append(rewards.view(-1, group_size, rewards.size(1)).nanmean(1))

    def end_evaluation(self, prefix: str, count: int | None) -> None:
        """After the set's `count` prompts come repeats, which fill the last batch of several processes."""
        trainer = self._trainer
        if self._has_started and self._means and trainer.args.should_save:
            columns = zip(trainer.reward_func_names, torch.cat(self._means)[:count].T.tolist(), strict=True)
            scores = held_out.PromptScores(self._prompts[:count], {n: held_out.without_nan(v) for n, v in columns})
            with self._writing():
                path = held_out.scores_file(self._folder, prefix, trainer.state.global_step, trainer.state.log_history)
                held_out.write_scores(path, scores)

    def finish(self) -> None:
        self._has_finished = True
        self.update()

    def update(self) -> None:
        """Call when the log of a finished run has grown."""
        trainer = self._trainer
        if not (self._has_finished and trainer.args.should_save):
            return
        goals, of_model = parse_goals(trainer.args.reward_goals), history_of_final_model(trainer.args, trainer.state)
        with self._writing():
            trainer.save_state()
            saved_step = of_model[-1]["step"] if of_model else None
            plot_curves(trainer.state.log_history, self._folder / CURVES, goals, standings(goals, of_model), saved_step)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """An error here would cost the caller a model that is trained and not yet saved."""
        try:
            yield
        except OSError as error:
            logger.warning(f"The record of this run in {self._folder} is incomplete: {first_line(error)}")
