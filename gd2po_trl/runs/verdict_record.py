"""What a run's folder keeps for verdicts on its model: the prompts that it has trained on, and the verdicts so far."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from gd2po_trl.common.files import write_json
from gd2po_trl.common.messages import warn_on_error
from gd2po_trl.runs import layout
from gd2po_trl.runs.migrations import read_current


def source_of(model: str) -> Path:
    """The folder of `model` in its run: for a merge or for the adapter beside one, that of the trained weights."""
    folder = Path(model).resolve()
    if not (folder / layout.SETTINGS).is_file():
        folder = Path(read_current(folder / layout.MERGED).get("source", folder))
    return folder.parent if folder.name == layout.ADAPTER else folder


def run_of(model: str) -> Path | None:
    """The folder of the run that has made `model`: its result, a checkpoint, an adapter or a merge."""
    folder = source_of(model)
    run = folder.parent if layout.is_checkpoint(folder) else folder
    return run if (run / layout.SETTINGS).is_file() else None


def read_trained_on(run: Path) -> set[str]:
    """The `prompt_identity` of each prompt that the run has drawn for training."""
    return set(read_current(run / layout.TRAINED_ON).get("prompts", ()))


def write_trained_on(run: Path, prompts: Collection[str]) -> None:
    write_json(run / layout.TRAINED_ON, {"prompts": sorted(prompts)}, indent=None)


def add_verdict(run: Path, name: str, outcome: str, prompts: set[str]) -> list[str]:
    """Record a verdict, and return the outcomes of the run's others on any of these `prompts`.

    A command that is repeated, and gives the same verdict from the same scores, has the same `name` and counts once.
    """
    others = [entry for other, entry in _read_verdicts(run).items() if other != name]
    entry = {"verdict": outcome, "number": 1 + max((each["number"] for each in others), default=0)}
    with warn_on_error(f"Later verdicts will not count this one, since {run} cannot be written to"):
        write_json(run / layout.VERDICTS / f"{name}.json", entry | {"prompts": sorted(prompts)}, indent=None)
    return [each["verdict"] for each in others if not prompts.isdisjoint(each["prompts"])]


def verdicts_after(run: Path, name: str) -> list[str]:
    """The outcomes of the verdicts that the run has had since the one `name`, on any of its prompts."""
    entries = _read_verdicts(run)
    later = [each for each in entries.values() if name in entries and each["number"] > entries[name]["number"]]
    return [each["verdict"] for each in later if not set(each["prompts"]).isdisjoint(entries[name]["prompts"])]


def _read_verdicts(run: Path) -> dict[str, dict[str, Any]]:
    empty = {"verdict": "unknown", "number": 0, "prompts": []}
    return {path.stem: empty | read_current(path) for path in sorted((run / layout.VERDICTS).glob("*.json"))}
