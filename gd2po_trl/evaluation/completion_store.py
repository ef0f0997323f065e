"""Writes completions as they come, so that a stopped evaluation goes on where it was."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from gd2po_trl.data.tables import read_rows
from gd2po_trl.evaluation.decoding import Decoder
from gd2po_trl.formats import digest, stamped, unstamped
from gd2po_trl.messages import UserError, logger
from gd2po_trl.runs.checkpoints import weight_files
from gd2po_trl.runs.evaluation_folder import GENERATION

COMPLETIONS = "completions.jsonl"
_SAMPLED_BYTES = 1 << 16
_SAMPLES_A_FILE = 64


@dataclass(frozen=True)
class Request:
    key: dict[str, Any]  # names the row in the file
    prompt: list[int]
    budget: int


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(stamped(content), indent=2) + "\n", encoding="utf-8")


def complete(
    requests: Sequence[Request],
    decoder: Decoder,
    folder: Path,
    settings: dict[str, Any],
    describe: Callable[[list[int]], dict[str, Any]],
) -> list[dict[str, Any]]:
    """A record for each request: from the folder's file where it has one, and decoded where not."""
    path = folder / COMPLETIONS
    _check_same_run(
        folder, {**settings, "model": _identify(decoder.policy.name), "dtype": str(decoder.policy.options.get("dtype"))}
    )
    done = {digest({name: record.get(name) for name in requests[0].key}): record for record in _earlier_records(path)}
    waiting = [request for request in requests if digest(request.key) not in done]
    if len(waiting) < len(requests):
        logger.info(f"{len(requests) - len(waiting)} of {len(requests)} completions are already in {path}.")
    decoded = decoder.decode([each.prompt for each in waiting], [each.budget for each in waiting], len(done))
    with path.open("a", encoding="utf-8") as file:
        for row, tokens in tqdm(decoded, "Decoding", total=len(requests), initial=len(requests) - len(waiting)):
            record = {**waiting[row].key, **describe(tokens)}
            done[digest(waiting[row].key)] = record
            print(json.dumps(record), file=file, flush=True)
    return [done[digest(request.key)] for request in requests]


def _identify(model: str) -> str:
    """A local model by samples of its weights, since training again leaves its folder's name as it was."""
    files = weight_files(Path(model)) if Path(model).is_dir() else []
    content = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            for offset in range(0, path.stat().st_size, max(path.stat().st_size // _SAMPLES_A_FILE, _SAMPLED_BYTES)):
                file.seek(offset)
                content.update(file.read(_SAMPLED_BYTES))
    return f"weights {content.hexdigest()[:16]}" if files else model


def _check_same_run(folder: Path, settings: dict[str, Any]) -> None:
    if not (folder / COMPLETIONS).exists() or not (folder / COMPLETIONS).stat().st_size:
        write_json(folder / GENERATION, settings)
        return
    try:
        before = dict(json.loads((folder / GENERATION).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        before = {}
    before = unstamped(before, folder / GENERATION)
    if differing := [name for name, value in (dict.fromkeys(before) | settings).items() if before.get(name) != value]:
        raise UserError(
            f"{folder / COMPLETIONS} is from another evaluation (it differs in: {', '.join(differing)}). "
            "Choose another output_dir."
        )


def _earlier_records(path: Path) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    with path.open("rb+") as file:
        size = file.truncate(file.read().rfind(b"\n") + 1)  # a killed run may have left half a line
    return [record for _, record in read_rows(path)] if size else []
