"""Tells what kind of folder each one is, and reads it."""

from collections.abc import Sequence
from pathlib import Path

from gd2po_trl.comparison.candidate import Candidate
from gd2po_trl.comparison.common_ground import listed
from gd2po_trl.comparison.from_evaluation import from_evaluation
from gd2po_trl.comparison.from_run import from_run
from gd2po_trl.messages import UserError
from gd2po_trl.runs.checkpoints import TRAINER_STATE
from gd2po_trl.runs.evaluation_folder import GENERATION, METRICS
from gd2po_trl.runs.stored_run import read_run


def read_candidates(names: Sequence[str], output_dir: Path) -> list[Candidate]:
    """A pattern such as runs/* may bring a folder twice, and that of an earlier report."""
    candidates = []
    folders: dict[Path, str] = {}
    for name in names:
        folders.setdefault(Path(name).resolve(), name)
    for folder, name in folders.items():
        if candidate := _read(name, Path(name)):
            candidates.append(candidate)
        elif folder != output_dir.resolve() or len(folders) == 1:
            raise UserError(_why_not(name, Path(name)))
    # As checkpoint-* brings them, they would make the comparison one of training rewards.
    early = [each for each in candidates if not each.held_out and Path(each.name).name.startswith("checkpoint-")]
    if early and (others := [each for each in candidates if each not in early]) and all(o.held_out for o in others):
        others[0].notes.append(f"Left out, since there was no evaluation yet: {listed(each.name for each in early)}.")
        return others
    return candidates


def _read(name: str, folder: Path) -> Candidate | None:
    if not folder.is_dir():
        return None
    if (run := read_run(folder)) is None:
        return from_evaluation(name, folder) if (folder / METRICS).is_file() else None
    candidate = from_run(name, run)
    if not all((folder / file).is_file() for file in (METRICS, GENERATION)):
        return candidate
    if candidate.held_out:
        candidate.notes.append(f"{name} is measured by the evaluations of its training, and not by its {METRICS}.")
        return candidate
    evaluation = from_evaluation(name, folder)
    evaluation.training_curves = candidate.training_curves
    return evaluation


def _why_not(name: str, folder: Path) -> str:
    if not folder.is_dir():
        return f"{name} is no folder. Give the output_dir of a run or of an evaluation, or a checkpoint."
    if (folder / GENERATION).is_file():
        return f"The evaluation in {name} has not finished: it has no {METRICS}. Run its command again."
    if inner := next((path for file in (TRAINER_STATE, METRICS) for path in sorted(folder.glob(f"*/{file}"))), None):
        return f"{name} is no run, but {inner.parent} is. Did you mean {folder / '*'}?"
    return (
        f"{name} has neither a {TRAINER_STATE}, of its own or in a checkpoint, nor an evaluation's {METRICS}. With "
        "plain TRL, trainer.save_state() writes the first."
    )
