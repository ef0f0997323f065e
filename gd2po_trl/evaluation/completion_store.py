"""Writes completions as they come, so that a stopped evaluation goes on where it was."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gd2po_trl.common.files import digest
from gd2po_trl.common.messages import logger
from gd2po_trl.common.processes import with_progress
from gd2po_trl.evaluation.decoding import Decoder
from gd2po_trl.runs.evaluation_folder import remove_verdict, resume_completions
from gd2po_trl.runs.layout import COMPLETIONS
from gd2po_trl.runs.policy import Policy

Record = dict[str, Any]


class Request(NamedTuple):
    """One completion to decode."""

    key: Record  # names the row in the file
    prompt: list[int]
    budget: int  # of new tokens


@dataclass(frozen=True)
class Store:
    """The completions of one model in one folder."""

    folder: Path
    policy: Policy
    for_verdict: bool = False

    def load_or_decode(
        self, requests: Sequence[Request], decoder: Decoder, settings: Record, describe: Callable[[list[int]], Record]
    ) -> list[Record]:
        """Return a completion's record for each request. `describe` makes one of a completion's tokens."""

        def decode(waiting: list[int], already_done: int) -> Iterator[tuple[int, Record]]:
            prompts = [requests[place].prompt for place in waiting]
            budgets = [requests[place].budget for place in waiting]
            for row, tokens in decoder.decode(prompts, budgets, already_done):
                yield waiting[row], describe(tokens)

        return self.load_or_make([each.key for each in requests], describe([]).keys(), settings, decode, "Decoding")

    def load_or_make(
        self,
        keys: Sequence[Record],
        fields: Collection[str],
        settings: Record,
        make: Callable[[list[int], int], Iterator[tuple[int, Record]]],
        activity: str,
    ) -> list[Record]:
        """Return a record with `fields` for each of `keys`.

        `make` takes the places of the keys that the folder lacks and the number of its records, and yields each of
        those places with its record.
        """
        path = self.folder / COMPLETIONS
        earlier = resume_completions(self.folder, settings | self._model, fields)
        if self.for_verdict:  # so that none is left if this command fails
            remove_verdict(self.folder)
        done = {digest({name: record.get(name) for name in keys[0]}): record for record in earlier}
        waiting = [place for place, key in enumerate(keys) if digest(key) not in done]
        if stored := len(keys) - len(waiting):
            logger.info(f"{stored} of {len(keys)} completions are already in {path}.")
        with path.open("a", encoding="utf-8") as file:
            for place, made in with_progress(make(waiting, len(done)), activity, len(keys), stored):
                record = done[digest(keys[place])] = {**keys[place], **made}
                print(json.dumps(record), file=file, flush=True)
        return [done[digest(key)] for key in keys]

    @property
    def _model(self) -> Record:
        """A local model is named by its weights, since training again leaves its folder's name as it was."""
        policy = self.policy
        is_local = Path(policy.name).is_dir()
        model = {"model": (is_local and policy.weights) or policy.name, "dtype": str(policy.options.get("dtype"))}
        # The name of a cached snapshot is its commit. Released evaluations lack it, and must still go on.
        return model | {"commit": policy.folder.name} if self.for_verdict and not is_local else model
