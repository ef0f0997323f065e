"""Reads and writes verdict.json, which names the weights that it is about."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import pydantic

from gd2po_trl.common.files import DamagedFile, read_json, read_stamped, write_json
from gd2po_trl.goals.standing import NO_RANGE
from gd2po_trl.goals.verdict import BoundVerdict, Verdict, overall
from gd2po_trl.runs.layout import METRICS, VERDICT, verdict_scores_file


class ModelIdentity(NamedTuple):
    """Which model a verdict is about, as digests of weights. Either is None where there are no such files."""

    weights: str | None = None  # of the whole model, or of the adapter
    base_weights: str | None = None  # of an adapter's base


def write_verdict(folder: Path, verdict: Verdict, model: ModelIdentity) -> None:
    write_json(folder / VERDICT, {**asdict(verdict), **model._asdict()}, atomic=True)


def read_verdict(path: Path) -> tuple[Verdict, ModelIdentity]:
    """The verdict in a file, and the model that it is about."""
    content = read_stamped(path)
    damaged = DamagedFile(f"{path} is damaged, or was not written by gd2po. Run gd2po verify again.")
    try:
        verdict = pydantic.TypeAdapter(Verdict).validate_python(content)
    except pydantic.ValidationError:
        raise damaged from None
    if verdict.verdict != overall(verdict.bounds) or not 0.5 < verdict.confidence < 1:
        raise damaged
    if "cut_off" not in content:
        verdict = _without_invalid_tests(verdict, path.parent)
    return verdict, ModelIdentity(*map(content.get, ModelIdentity._fields))


def _without_invalid_tests(verdict: Verdict, folder: Path) -> Verdict:
    """Undecide the bounds that 8cfaecc decided without a range, or with a share's measured level taken as exact."""

    def is_valid(entry: BoundVerdict) -> bool:
        if entry.get("within"):
            return entry.get("start") is None
        of_run = (read_json(verdict_scores_file(folder, entry["set"])) or {}).get("ranges")
        ranges = of_run or (read_json(folder / METRICS) or {}).get("reward_ranges")
        return entry["is_exact"] and (ranges is None or bool(ranges.get(entry["reward"])))

    invalid = [place for place, entry in enumerate(verdict.bounds) if entry["interval"] and not is_valid(entry)]
    bounds = list(verdict.bounds)
    for place in invalid:
        bounds[place] = bounds[place] | {"verdict": "undecided", "doubt": NO_RANGE, "more_prompts": None}
    note = (
        f"This was stored as {verdict.verdict.upper()}, by a test that is not valid without a range or with a measured "
        "level. Give each bounded reward its range, and run gd2po verify."
    )
    return replace(verdict, verdict=overall(bounds), bounds=bounds, notes=[*verdict.notes, *[note] * bool(invalid)])
