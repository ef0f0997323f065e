"""Reads and writes an evaluation's folder: its completions, metrics and scores, and where its model came from."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from gd2po_trl.common.credentials import redact
from gd2po_trl.common.files import DamagedFile, read_stamped, write_json
from gd2po_trl.common.messages import UserError, excerpt, logger
from gd2po_trl.data.tables import read_rows
from gd2po_trl.runs.held_out import StoredScore, read_scores
from gd2po_trl.runs.layout import (
    ADAPTER,
    COMPLETIONS,
    GENERATION,
    HELD_OUT,
    METRICS,
    SCORES,
    TRAINER_STATE,
    VERDICT,
    VERDICT_PAGE,
    best_step,
)
from gd2po_trl.runs.stored_run import finite_numbers, read_run

API_BANK = "API-Bank"  # the name of its one set
_CONTEXT = pydantic.TypeAdapter(tuple[dict[str, str], dict[str, StoredScore]])


class ScoredRow(NamedTuple):
    """The rewards of one completion: a line of an evaluation's scores file."""

    set: str
    index: int  # type: ignore[assignment]
    sample: int
    prompt_digest: str
    rewards: Mapping[str, float | None]
    tokens: int | None = None
    unscored: Sequence[str] = ()  # the rewards that are None because their call has failed
    failed: Sequence[str] = ()  # those, and the ones that have the score which `on_error` states
    identity: str | None = None  # differs from the prompt's digest where the model sees more than the prompt
    slices: Mapping[str, str] = {}  # by column that a goal's `per` names
    start: Mapping[str, StoredScore] = {}  # by reward, of the model before training, with a row's first sample


def resume_completions(folder: Path, settings: dict[str, Any], keys: Collection[str]) -> list[dict[str, Any]]:
    """Read the completions in `folder`, and refuse those made with other `settings`. A new folder records them.

    Each completion's record must have all of `keys`.
    """
    path = folder / COMPLETIONS
    records = []
    if path.exists() and path.stat().st_size:
        _check_same_evaluation(folder, settings)
        records = _read_completions(path, keys)
    else:
        write_json(folder / GENERATION, settings, atomic=True)
    with suppress(DamagedFile):  # these metrics are about to be replaced
        if path.exists() and len(records) < (scored := count_completions(read_stamped(folder / METRICS)).total()):
            logger.warning(
                f"{path} is cut short: it has {len(records):,} of the {scored:,} completions that {METRICS} counts. "
                "Those that are needed are decoded again."
            )
    return records


def _check_same_evaluation(folder: Path, settings: dict[str, Any]) -> None:
    advice = "Choose another output_dir."
    unknown = f"So it is not known how the completions in {folder / COMPLETIONS} were made. {advice}"
    try:
        before = read_stamped(folder / GENERATION)
    except DamagedFile as error:
        raise DamagedFile(f"{error} {unknown}") from None
    if not before:
        raise UserError(f"{folder / GENERATION} is missing or empty. {unknown}")
    if differing := [name for name, value in (dict.fromkeys(before) | settings).items() if before.get(name) != value]:
        raise UserError(
            f"{folder / COMPLETIONS} is from another evaluation (it differs in: {', '.join(differing)}). {advice}"
        )


def _read_completions(path: Path, keys: Collection[str]) -> list[dict[str, Any]]:
    with path.open("rb+") as file:
        content = file.read()
        if (size := content.rfind(b"\n") + 1) < len(content):  # as a killed run or a power cut leaves it
            logger.warning(f"{path} ends in {len(content) - size:,} bytes that are no whole line, and are dropped.")
            file.truncate(size)
    rows = list(read_rows(path)) if size else []
    for place, record in rows:
        if lacking := [key for key in keys if key not in record]:
            raise DamagedFile(f"{path} is damaged: {place} has no {lacking[0]!r}. Remove it to decode it again.")
    return [record for _, record in rows]


def count_completions(metrics: Mapping[str, Any]) -> Counter[str]:
    """By set, the number of completions that an evaluation's metrics are over."""
    try:
        sets = {API_BANK: metrics} if "by_level" in metrics else metrics.get("sets", {})
        return Counter({name: int(each["rows"]) * int(metrics.get("samples", 1)) for name, each in sets.items()})
    except (KeyError, TypeError, ValueError, AttributeError):
        raise DamagedFile(f"{METRICS} does not count its rows.") from None


def write_results(folder: Path, metrics: Mapping[str, Any], rows: Iterable[ScoredRow]) -> None:
    """Write an evaluation's scores, and last its metrics, whose file marks it as finished."""
    (folder / METRICS).unlink(missing_ok=True)  # or a kill would leave the new scores beside the old metrics
    (folder / SCORES).write_text("".join(json.dumps(row._asdict()) + "\n" for row in rows), encoding="utf-8")
    write_json(folder / METRICS, metrics, atomic=True)


def remove_verdict(folder: Path) -> None:
    for name in (VERDICT, VERDICT_PAGE):
        (folder / name).unlink(missing_ok=True)


def has_results(folder: Path) -> bool:
    return (folder / METRICS).is_file()


def has_decoded(folder: Path) -> bool:
    """Whether one of our evaluations has begun to decode into `folder`."""
    return (folder / GENERATION).is_file()


def read_results(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """An evaluation's metrics, and the settings of its decoding."""
    return read_stamped(folder / METRICS), read_stamped(folder / GENERATION)


def why_no_results(name: str) -> str:
    """The error message for a path that holds neither a run nor a finished evaluation."""
    folder = Path(name)
    if not folder.is_dir():
        return f"{name} is no folder. Give the output_dir of a run or of an evaluation, or a checkpoint."
    if has_decoded(folder):
        return f"The evaluation in {name} has not finished: it has no {METRICS}. Run its command again."
    if inner := next((path for file in (TRAINER_STATE, METRICS) for path in sorted(folder.glob(f"*/{file}"))), None):
        return f"{name} is no run, but {inner.parent} is. Did you mean {folder / '*'}?"
    return (
        f"{name} has neither a {TRAINER_STATE}, of its own or in a checkpoint, nor an evaluation's {METRICS}. With "
        "plain TRL, trainer.save_state() writes the first."
    )


def read_scored_rows(folder: Path, counts: Mapping[str, int]) -> list[ScoredRow]:
    """Read the scores of an evaluation whose sets have `counts` completions. One of our first release has none."""
    path = folder / SCORES
    if not path.is_file():
        return []
    rows = []
    for place, row in read_rows(path):
        kinds = {"set": str, "index": int, "sample": int, "prompt_digest": str, "rewards": dict}
        if not all(isinstance(row.get(key), kind) for key, kind in kinds.items()):
            raise DamagedFile(f"{path}, {place}: a row needs {', '.join(kinds)}; not {excerpt(row)}.")
        if row["set"] not in counts:
            raise DamagedFile(f"{path} has a set {excerpt(row['set'])}, which {METRICS} does not.")
        failed = row.get("failed", row.get("unscored"))
        more: dict[str, Any] = {
            "failed": failed if isinstance(failed, list) else (),
            "identity": str(row.get("identity") or ""),
        }
        try:
            more["slices"], more["start"] = _CONTEXT.validate_python((row.get("slices", {}), row.get("start", {})))
        except pydantic.ValidationError:
            raise DamagedFile(f"{path}, {place}: its slices or its start are damaged.") from None
        rows.append(ScoredRow(*(row[key] for key in kinds))._replace(rewards=finite_numbers(row["rewards"]), **more))
    found = Counter(name for name, *_ in {(row.set, row.index, row.sample) for row in rows})
    for name, count in counts.items():
        if found[name] != count:
            raise DamagedFile(
                f"{path} is cut short or damaged: it has {found[name]:,} completions of the set {name!r}, and "
                f"{METRICS} counts {count:,}. Run the evaluation's command again."
            )
    return rows


def describe_decoding(temperature: float | None) -> str:
    """The `decoding` of completions. A comparison tells by this text whether two were made alike."""
    return f"sampled at temperature {temperature:g}" if temperature else "greedy"


def describe_origin(model: str) -> dict[str, Any]:
    """The model's name, with its run's settings and cost: copies, since the run may move or be trained again."""
    folder = Path(model)
    run_folder = folder.parent if folder.name == ADAPTER else folder
    try:
        if folder.is_dir() and (run := read_run(run_folder)).has_log:
            return {"model": model, "run": {"settings": run.settings, "cost": run.cost._asdict()}}
    except UserError as error:  # a damaged run must not cost the evaluation its results
        logger.warning(f"The evaluation does not record its run's settings and cost. {error}")
    return {"model": redact(model)}


def has_chosen_the_checkpoint(model: str, prompt_digests: Collection[str]) -> bool:
    """Whether `model` is the one that its run has chosen as the best, by an evaluation on some of these prompts."""
    folder = Path(model)
    try:
        run = read_run(folder.parent if folder.name == ADAPTER else folder)
        best = run.has_log and best_step(read_run(run.folder).state.get("best_model_checkpoint"))
        if not best or run.model_step != best:
            return False
        stored = [read_scores(path) for path in (run.folder / HELD_OUT).glob("*.json")]
    except UserError:  # `describe_origin` has warned of the damage
        return False
    return not stored or any(each and not set(each.prompts).isdisjoint(prompt_digests) for each in stored)
