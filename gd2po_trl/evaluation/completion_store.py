"""Writes completions as they come, so that a stopped evaluation goes on where it was."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from gd2po_trl.evaluation.decoding import Decoder
from gd2po_trl.formats import digest
from gd2po_trl.messages import logger
from gd2po_trl.runs.evaluation_folder import resume_completions
from gd2po_trl.runs.layout import COMPLETIONS, weight_files

_SAMPLED_BYTES = 1 << 16
_SAMPLES_A_FILE = 64


class Request(NamedTuple):
    """One completion to decode."""

    key: dict[str, Any]  # names the row in the file
    prompt: list[int]
    budget: int  # of new tokens


def load_or_decode(
    requests: Sequence[Request],
    decoder: Decoder,
    folder: Path,
    settings: dict[str, Any],
    describe: Callable[[list[int]], dict[str, Any]],
) -> list[dict[str, Any]]:
    """Return a completion's record for each request, and decode only those that the folder does not hold yet."""
    path = folder / COMPLETIONS
    model = {"model": _identify(decoder.policy.name), "dtype": str(decoder.policy.options.get("dtype"))}
    earlier = resume_completions(folder, settings | model, describe([]).keys())
    done = {digest({name: record.get(name) for name in requests[0].key}): record for record in earlier}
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
    """Identify a local model by samples of its weights, since training again leaves its folder's name as it was."""
    files = weight_files(Path(model)) if Path(model).is_dir() else []
    content = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            for offset in range(0, path.stat().st_size, max(path.stat().st_size // _SAMPLES_A_FILE, _SAMPLED_BYTES)):
                file.seek(offset)
                content.update(file.read(_SAMPLED_BYTES))
    return f"weights {content.hexdigest()[:16]}" if files else model
