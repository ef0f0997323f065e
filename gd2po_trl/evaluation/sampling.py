"""`sample`: from the rows of some sets to their `Scores`, through a `Backend` that decodes and scores."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from datasets import Dataset
from transformers import set_seed

from gd2po_trl.common.files import DamagedFile, digest, write_json, writing
from gd2po_trl.common.messages import UserError, logger
from gd2po_trl.common.processes import with_progress
from gd2po_trl.data.preprocessing import Data, Row, row_digest
from gd2po_trl.data.tables import read_rows
from gd2po_trl.evaluation.key import SERVER, as_json, differing, model_differences
from gd2po_trl.evaluation.scores import Rollout, RowId, Scores
from gd2po_trl.goals.goal import Goal, Range
from gd2po_trl.goals.slices import SliceReader
from gd2po_trl.rewards.checks import TRAINING_DATA
from gd2po_trl.runs import layout
from gd2po_trl.runs.migrations import read_current, with_described_model
from gd2po_trl.runs.policy import Policy

Record = dict[str, Any]  # one line of the stored completions

_PLACE_KEYS = ("set", "level", "index", "sample")  # API-Bank has levels in place of sets


class Draw(NamedTuple):
    """One rollout that an evaluation asks for."""

    set: str
    index: int  # type: ignore[assignment]
    sample: int | None  # None where it is greedy

    @property
    def place(self) -> dict[str, Any]:
        """What names the rollout in the file of completions."""
        return {name: value for name, value in self._asdict().items() if value is not None}


@dataclass(frozen=True)
class Store:
    """The completions in one folder, so that a stopped evaluation goes on where it was. Without a folder, none."""

    folder: Path | None = None
    policy: Policy | None = None  # that makes them
    decoding: Mapping[str, Any] = field(default_factory=dict)  # that part of their `Key`

    def load_or_make(
        self,
        origin: Record,
        places: Sequence[Record],
        fields: Collection[str],
        make: Callable[[list[int], int], Iterator[tuple[int, Record]]],
        activity: str,
    ) -> Iterator[tuple[int, Record]]:
        """Yield the index of each of `places`, such as {"set": "test", "index": 7}, with a record that has `fields`.

        `origin` has what the completions depend on beside the policy and the decoding, such as the prompts.
        `make` takes the indices of the places that the folder lacks and the number of its records, and yields each of
        those indices with its record. One that has an "error" is not stored, so that it is tried again.
        """
        done = self._resume(self.folder, origin, fields) if self.folder else {}
        found = [done.get(digest(place)) for place in places]
        waiting = [index for index, record in enumerate(found) if record is None]
        if stored := len(places) - len(waiting):
            logger.info(f"{stored} of {len(places)} completions are already in {self.folder}.")
        yield from ((index, record) for index, record in enumerate(found) if record is not None)
        for index, made in with_progress(make(waiting, len(done)), activity, len(places), stored):
            record = {**places[index], **made}
            if self.folder and "error" not in made:
                with writing(self.folder), (self.folder / layout.COMPLETIONS).open("a", encoding="utf-8") as file:
                    print(json.dumps(record), file=file)
            yield index, record

    def _resume(self, folder: Path, origin: Record, fields: Collection[str]) -> dict[str, Record]:
        """The folder's records by the digest of their place. Those of another model or `origin` are refused."""
        assert self.policy
        model = self.policy.description
        dtype = model.get("loading", {}).get("dtype")
        now = as_json({**origin, "model": model, "dtype": dtype, "decoding": self.decoding})
        path = folder / layout.COMPLETIONS
        done: dict[str, Record] = {}
        if path.exists() and path.stat().st_size:
            _check_same_evaluation(folder, now, self.policy)
            if SERVER in model and (folder / layout.METRICS).exists():  # it may serve other weights by now
                path.write_bytes(b"")
                (folder / layout.METRICS).unlink()
            for line, record in _read_whole_lines(path):
                if lacking := [name for name in fields if name not in record]:
                    raise DamagedFile(f"{path} is damaged: {line} has no {lacking[0]!r}. Remove it to decode it again.")
                place = digest({name: record[name] for name in record if name in _PLACE_KEYS})
                if done.setdefault(place, record) != record:
                    raise DamagedFile(
                        f"{path}, {line}: a second completion for one row, as two commands in one folder used to "
                        "leave it. It is not known which one was judged. Choose another output_dir."
                    )
        else:
            write_json(folder / layout.GENERATION, now)
        with suppress(DamagedFile, KeyError, TypeError):  # these metrics are about to be replaced
            metrics = read_current(folder / layout.METRICS)
            scored = metrics["samples"] * sum(each["rows"] for each in metrics["sets"].values())
            if path.exists() and len(done) < scored:
                logger.warning(
                    f"{path} is cut short: it has {len(done):,} of the {scored:,} completions that {layout.METRICS} "
                    "counts. Those that are needed are decoded again."
                )
        return done


def _check_same_evaluation(folder: Path, now: Record, policy: Policy) -> None:
    completions, advice = folder / layout.COMPLETIONS, "Choose another output_dir."
    unknown = f"So it is not known how the completions in {completions} were made. {advice}"
    try:
        before = read_current(folder / layout.GENERATION)
    except DamagedFile as error:
        raise DamagedFile(f"{error} {unknown}") from None
    if not before:
        raise UserError(f"{folder / layout.GENERATION} is missing or empty. {unknown}")
    before = with_described_model(before, now, policy.name, policy.folder, policy.options.get("dtype"))
    names = [name for name in differing(before, now) if name not in ("model", "decoding")]
    names += differing(before.get("decoding", {}), now["decoding"])
    if models := model_differences(before.get("model", {}), now["model"]):
        names.append(f"model ({', '.join(models)})")
    if names:
        found = ", ".join(dict.fromkeys(names))
        raise UserError(f"{completions} is from another evaluation (it differs in: {found}). {advice}")


def _read_whole_lines(path: Path) -> Iterable[tuple[str, Record]]:
    with path.open("rb+") as file:
        content = file.read()
        if (size := content.rfind(b"\n") + 1) < len(content):  # as a killed run or a full disk leaves it
            logger.warning(f"{path} ends in {len(content) - size:,} bytes that are no whole line, and are dropped.")
            file.truncate(size)
    return read_rows(path) if size else ()


class Backend(Protocol):
    """Samples and scores as training does: `TrainerBackend` below, or `DecodingBackend` without a trainer."""

    rewards: dict[str, Any]  # by name
    has_environment: bool

    def ranges(self) -> dict[str, Range | None]:
        """Of every reward, in their order. One that returns `bool` has its range once it has answered."""

    def usable(self, dataset: Data, label: str) -> Data:
        """Check that `dataset` has the rewards' columns, and hold it to the prompts' length limit."""

    def roll_out(self, sets: Mapping[str, Sequence[Row]], draws: Sequence[Draw], store: Store) -> list[Rollout]:
        """One rollout for each draw, of which only those are sampled that `store` does not hold."""


def sample(
    backend: Backend,
    datasets: Mapping[str, Iterable[Row]],
    goals: Mapping[str, Goal],
    samples: int | None,
    store: Store | None = None,
    chosen: Mapping[str, Sequence[int]] | None = None,
) -> dict[str, Scores]:
    """Sample and score some `usable` sets, by name.

    Args:
        goals: They name the columns whose slices are read.
        samples: The completions of each row. None stands for a single greedy one.
        store: Keeps the completions as they come, so that a stopped command goes on where it was.
        chosen: By set, the indices of the rows to sample. By default, all.
    """
    sets = {name: as_rows(data) for name, data in datasets.items()}
    chosen = chosen or {name: range(len(rows)) for name, rows in sets.items()}
    slices = {name: SliceReader(goals).read(rows, label_of_set(name)) for name, rows in sets.items()}
    numbers = range(samples) if samples else [None]
    draws = [Draw(name, index, number) for name in sets for index in chosen[name] for number in numbers]
    rollouts = iter(backend.roll_out(sets, draws, store or Store()))
    ranges = backend.ranges()
    return {
        name: Scores.of_rollouts(
            [RowId.of(sets[name][index], backend.has_environment) for index in indices],
            [list(islice(rollouts, len(numbers))) for _ in indices],
            ranges,
            slices={column: [names[index] for index in indices] for column, names in slices[name].items()},
        )
        for name, indices in chosen.items()
    }


def as_rows(data: Any) -> Sequence[Row]:
    """Rows that are the same at each reading. A plain table stays as it is, to keep its images out of memory."""
    return data if isinstance(data, Dataset) and data.format["type"] != "custom" else list(data)


def label_of_set(name: str) -> str:
    """What messages call one of `sample`'s sets."""
    return name if name == TRAINING_DATA else f"evaluation set {name!r}"


@dataclass
class TrainerBackend:
    """The `Backend` that samples through a trainer: the one that trains, or one that a command borrows for tools.

    A stored episode has its rewards with it, since an environment cannot be asked again afterwards.
    """

    rewards: dict[str, Any]
    has_environment: bool
    ranges: Callable[[], dict[str, Range | None]]
    usable: Callable[[Data, str], Data]
    play: Callable[[str, Iterable[Row], int], Iterator[Rollout]]  # so many rollouts of each of a named set's rows
    returns_bool: dict[str, bool]  # the scorer's own record, to which stored episodes add
    origin: Record = field(default_factory=dict)  # what stored episodes depend on, but for the prompts
    seed_after: Callable[[int], int] | None = None  # from the number of stored episodes. None leaves the seeding
    activity: str = "Sampling"  # for the progress bar

    def roll_out(self, sets: Mapping[str, Sequence[Row]], draws: Sequence[Draw], store: Store) -> list[Rollout]:
        # A store may hold a part of a row's samples, so there each is played by itself.
        group = 1 if store.folder else 1 + max(draw.sample or 0 for draw in draws)

        def play(waiting: list[int], already_done: int) -> Iterator[tuple[int, Record]]:
            if self.seed_after:
                set_seed(self.seed_after(already_done))
            for name, rows in sets.items():  # their columns may differ, so no batch mixes them
                places = [place for place in waiting if draws[place].set == name]
                # Prompts of like length share a batch, and the longest come first, so that a lack of memory shows soon.
                lengths = {index: len(str(rows[index].get("prompt"))) for index in {draws[at].index for at in places}}
                places.sort(key=lambda place: -lengths[draws[place].index])
                episodes = self.play(name, (rows[draws[place].index] for place in places[::group]), group)
                records = (episode._asdict() | {"returns_bool": dict(self.returns_bool)} for episode in episodes)
                yield from zip(places, records, strict=True)

        keys = {name: [*map(row_digest, rows)] for name, rows in sets.items() if store.folder}
        origin = {"data": digest(keys), **self.origin}
        made = store.load_or_make(origin, [draw.place for draw in draws], Rollout._fields, play, self.activity)
        records = [record for _, record in sorted(made)]
        for record in records if store.folder else ():
            for name in {name for name, value in record["rewards"].items() if value is not None} - {*record["failed"]}:
                is_bool = record.get("returns_bool", {}).get(name, False)
                self.returns_bool[name] = is_bool and self.returns_bool.get(name, True)
        return [Rollout(*(record[name] for name in Rollout._fields)) for record in records]
