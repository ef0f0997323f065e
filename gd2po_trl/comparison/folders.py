"""Reads the folders to compare, each of which is a run, a checkpoint or an evaluation."""

from collections.abc import Sequence
from pathlib import Path

from gd2po_trl.common.messages import UserError
from gd2po_trl.comparison.candidate import Candidate
from gd2po_trl.comparison.from_evaluation import from_evaluation
from gd2po_trl.comparison.from_run import from_run
from gd2po_trl.comparison.shared_measures import join_words
from gd2po_trl.runs.evaluation_folder import has_decoded, has_results, why_no_results
from gd2po_trl.runs.layout import METRICS
from gd2po_trl.runs.stored_run import read_run


def read_candidates(names: Sequence[str], output_dir: Path) -> list[Candidate]:
    """Read each folder once, and pass over an earlier report's, which a pattern such as runs/* may bring."""
    candidates = []
    folders: dict[Path, str] = {}
    for name in names:
        folders.setdefault(Path(name).resolve(), name)
    for folder, name in folders.items():
        if candidate := _read(name, Path(name)):
            candidates.append(candidate)
        elif folder != output_dir.resolve() or len(folders) == 1:
            raise UserError(why_no_results(name))
    # Checkpoints from before the first evaluation would make the whole comparison one of training rewards.
    early = [each for each in candidates if each.is_checkpoint and not each.held_out]
    if early and (others := [each for each in candidates if each not in early]) and all(o.held_out for o in others):
        left_out = join_words(each.name for each in early)
        others[0].notes.append(f"Left out, since there was no evaluation yet: {left_out}.")
        return others
    return candidates


def _read(name: str, folder: Path) -> Candidate | None:
    if not folder.is_dir():
        return None
    run = read_run(folder)
    if not run.has_log:
        return from_evaluation(name, folder) if has_results(folder) else None
    candidate = from_run(name, run)
    if not (has_results(folder) and has_decoded(folder)):
        return candidate
    if candidate.held_out:
        candidate.notes.append(f"{name} is measured by the evaluations of its training, and not by its {METRICS}.")
        return candidate
    evaluation = from_evaluation(name, folder)
    evaluation.training_curves = candidate.training_curves
    return evaluation
