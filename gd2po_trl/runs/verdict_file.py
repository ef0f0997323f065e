"""Reads and writes verdict.json, which names the weights that it is about."""

from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import pydantic

from gd2po_trl.formats import DamagedFile, read_stamped, write_json
from gd2po_trl.goals.verdict import Verdict, overall
from gd2po_trl.runs.layout import VERDICT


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
    return verdict, ModelIdentity(*map(content.get, ModelIdentity._fields))
