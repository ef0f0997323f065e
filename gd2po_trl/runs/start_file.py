"""`start` for the verdict: each held-out row's scores before training, which every checkpoint of a run keeps."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pydantic

from gd2po_trl.common.files import DamagedFile, read_stamped, write_json
from gd2po_trl.rewards.scored_set import Scores, identity_of
from gd2po_trl.runs.held_out import StoredScore
from gd2po_trl.runs.layout import START

HeldOutStart = dict[str, Scores]  # by `row_key`


def row_key(row: Mapping[str, Any]) -> str:
    """A digest of all of a row, since two rows with one prompt may be graded differently."""
    return identity_of(row, has_environment=True)


def write_start(checkpoint: Path, start: HeldOutStart) -> None:
    rows = {key: {name: StoredScore.of(score) for name, score in scores.items()} for key, scores in start.items()}
    write_json(checkpoint / START, {"rows": rows}, indent=None)


def read_start(checkpoint: Path, is_outdated: Callable[[str], bool]) -> HeldOutStart:
    """The start in a checkpoint, which is empty where its run has measured none. Outdated rewards are left out."""
    stored = read_stamped(checkpoint / START) or {"rows": {}}
    try:
        rows = pydantic.TypeAdapter(dict[str, dict[str, StoredScore]]).validate_python(stored.get("rows"))
    except pydantic.ValidationError:
        raise DamagedFile(
            f"{checkpoint / START} is damaged. Without it, gd2po verify can measure start anew."
        ) from None
    return {
        key: {name: score.as_score() for name, score in scores.items() if not is_outdated(name)}
        for key, scores in rows.items()
    }
