"""A run's log, settings and cost, from its folder or one of its checkpoints. It may be ours or plain TRL's."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gd2po_trl.messages import UserError
from gd2po_trl.runs import checkpoints
from gd2po_trl.runs.checkpoints import TRAINER_STATE
from gd2po_trl.runs.stored_settings import read_settings

Entry = dict[str, float]


class Cost(NamedTuple):
    """Of training, without its evaluations. None where the log does not tell."""

    generated_tokens: float | None = None
    update_tokens: float | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    history: list[Entry]  # the finite numbers of each log entry
    settings: dict[str, Any]
    model_step: int  # that of the weights which the folder stands for
    unfinished: str | None = None  # such as "step 40 of 100"
    is_checkpoint: bool = False

    @property
    def cost(self) -> Cost:
        spent, step, tokens = [], 0.0, 0.0
        steps = [entry for entry in self.history if entry.keys() & {"num_tokens", "step_time", "gd2po/update_tokens"}]
        for entry in steps:  # one without a new generation batch has no num_tokens
            sampled = entry.get("num_tokens", tokens) - tokens
            spent.append(_cost_of(entry, entry["step"] - step, sampled, self.settings))
            step, tokens = entry["step"], tokens + sampled
        generated, computed, seconds = (
            None if not steps or None in (parts := [each[place] for each in spent]) else sum(filter(None, parts))
            for place in range(len(Cost._fields))
        )
        runtimes = [entry["train_runtime"] for entry in self.history if "train_runtime" in entry]
        return Cost(generated, computed, seconds or sum(runtimes) or None)


def read_run(path: Path) -> StoredRun | None:
    """None where `path` holds no log."""
    is_checkpoint = bool(re.fullmatch(r"checkpoint-\d+", path.resolve().name))
    places = [place for place in (path, *checkpoints.list_checkpoints(path)) if (place / TRAINER_STATE).is_file()]
    if not places:
        return None
    # The folder's own log is older than a checkpoint's while a finished run is trained further.
    states = {place: state for place in places[:3] if _is_a_state(state := _read_state(place))}
    if not states:
        raise UserError(f"{places[0] / TRAINER_STATE} is damaged, or no trainer's log: it has no list of log_history.")
    saved = max(states, key=lambda place: states[place]["global_step"])
    state, folder = states[saved], path.resolve().parent if is_checkpoint else path
    history = [numbers for entry in state["log_history"] if "step" in (numbers := finite_numbers(entry))]
    settings, step = read_settings(folder, saved), state["global_step"]
    if is_checkpoint:
        return StoredRun(folder, history, {**settings, "checkpoint": step}, step, is_checkpoint=True)
    planned = finite_numbers(state).get("max_steps", 0)
    if step < planned and not any("train_runtime" in entry and entry["step"] == step for entry in history):
        return StoredRun(folder, history, {**settings, "checkpoint": step}, step, f"step {step} of {planned}")
    best = re.search(r"checkpoint-(\d+)$", str(state.get("best_model_checkpoint")))
    model_step = int(best[1]) if best and settings.get("load_best_model_at_end") else step
    return StoredRun(folder, history, {**settings, "checkpoint": "final"}, model_step)


def finite_numbers(entry: object) -> Entry:
    items = entry.items() if isinstance(entry, dict) else ()
    return {key: value for key, value in items if type(value) in (int, float) and abs(value) < 1e300}


def _read_state(place: Path) -> dict[str, Any]:
    state = checkpoints.read_json(place / TRAINER_STATE) or {}
    if isinstance(log := state.get("log_history"), list) and type(state.get("global_step")) is not int:
        state["global_step"] = int(max((finite_numbers(entry).get("step", 0) for entry in log), default=0))
    return state


def _is_a_state(state: dict[str, Any]) -> bool:
    return isinstance(state.get("log_history"), list)


def _cost_of(entry: Entry, steps: float, sampled: float, settings: dict[str, Any]) -> Cost:
    """An entry holds means over the `steps` since the one before, in which `sampled` tokens were added."""
    seconds = steps * entry.get("step_time", entry.get("perf/step_s", entry.get("perf/fwd_bwd_s", 0)))
    if "gd2po/update_tokens" in entry:
        return Cost(steps * entry.get("gd2po/generated_tokens", 0), steps * entry["gd2po/update_tokens"], seconds)
    if "perf/fwd_bwd_s" in entry:  # the async trainer counts only what it computes
        return Cost(None, sampled, seconds)
    given = finite_numbers(settings)
    micro_steps_a_batch = given.get("steps_per_generation", 1) * given.get("num_iterations", 1) or 1
    batches = max(steps * given.get("gradient_accumulation_steps", 1) / micro_steps_a_batch, 1)
    rollouts = batches * given.get("generation_batch_size", math.nan)
    generated = rollouts * entry.get("completions/mean_length", math.nan) if sampled else 0
    computed = sampled * given.get("num_iterations", 1) * (1 - entry.get("gd2po/tokens_saved", 0))
    return Cost(None if math.isnan(generated) else generated, computed, seconds)
