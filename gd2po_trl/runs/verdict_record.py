"""What a run's folder keeps for verdicts on its model: the prompts that it has trained on, and the verdicts so far."""

from collections.abc import Collection
from pathlib import Path

from gd2po_trl.common.files import write_json
from gd2po_trl.common.messages import warn_on_error
from gd2po_trl.runs import layout
from gd2po_trl.runs.migrations import read_current


def run_of(model: str) -> Path | None:
    """The folder of the run that has made `model`: its result, a checkpoint, an adapter or a merge."""
    folder = Path(model).resolve()
    merged_from = read_current(folder / layout.MERGED).get("run")
    is_inside = folder.name == layout.ADAPTER or layout.is_checkpoint(folder)
    places = [folder.parent if is_inside else folder, *([Path(merged_from)] if merged_from else [])]
    return next((place for place in places if (place / layout.SETTINGS).is_file()), None)


def read_trained_on(run: Path) -> set[str]:
    """The `prompt_identity` of each prompt that the run has drawn for training."""
    return set(read_current(run / layout.TRAINED_ON).get("prompts", ()))


def write_trained_on(run: Path, prompts: Collection[str]) -> None:
    write_json(run / layout.TRAINED_ON, {"prompts": sorted(prompts)}, indent=None)


def add_verdict(run: Path, name: str, outcome: str, prompts: set[str]) -> list[str]:
    """Record a verdict, and return the outcomes of the run's others on any of these `prompts`.

    A command that is repeated, and gives the same verdict from the same scores, has the same `name` and counts once.
    """
    own = run / layout.VERDICTS / f"{name}.json"
    others = [read_current(path) for path in sorted(own.parent.glob("*.json")) if path != own]
    with warn_on_error(f"Later verdicts will not count this one, since {run} cannot be written to"):
        write_json(own, {"verdict": outcome, "prompts": sorted(prompts)}, indent=None)
    return [each.get("verdict", "") for each in others if not prompts.isdisjoint(each.get("prompts", ()))]
