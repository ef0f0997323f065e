"""Opens our own JSON files in today's format. This is the one module that knows what earlier releases wrote.

Format 1 is that of the releases e39c583, 36e8b51 and 8cfaecc. Each migration takes a file's content as plain data, and
returns what this release would have written. tests/release has a folder of each release's real files.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

from gd2po_trl.common.credentials import redact
from gd2po_trl.common.files import DamagedFile, digest, read_json, unstamped
from gd2po_trl.common.messages import UserError
from gd2po_trl.data.tables import read_rows
from gd2po_trl.goals.goal import Goal
from gd2po_trl.runs import layout

Content = dict[str, Any]
# One reward on one prompt: its mean, the share of its calls that failed, the others' mean, and perhaps their values.
_OlderScore = Sequence[Any]

# Settings that an earlier release did not have, with their defaults.
_LATER_DEFAULTS = (("refill_rewards", None), ("require_goals", False), ("start_prompts", 256), ("landing_rounds", None))


def read_current(path: Path) -> Content:
    """The content of one of our JSON files in today's format, which is empty where there is no such file."""
    stored = read_json(path)
    try:
        if stored is None:
            return _scores_of_lines(path.with_name(layout.SCORE_LINES)) if path.name == layout.SCORES else {}
        content = unstamped(stored, path)
        migrate = _held_out if path.parent.name == layout.HELD_OUT else _MIGRATIONS.get(path.name)
        return migrate(content, path) if migrate and stored.get("format_version", 1) == 1 else content
    except UserError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, ArithmeticError):
        raise DamagedFile(f"{path} is damaged, or was not written by gd2po.") from None


def recipe_digest(values: Mapping[str, Any]) -> str:
    """The digest by which a finished run's mark names its recipe. It is the same in every release."""
    kept = {key: value for key, value in values.items() if (key, value) not in _LATER_DEFAULTS}
    kept.pop("resume_from_checkpoint", None)
    return digest(redact(kept))


def is_of_format_1(path: Path) -> bool:
    """Whether an earlier release has written this file."""
    return (read_json(path) or {"format_version": None}).get("format_version", 1) == 1


def with_described_model(stored: Content, now: Content, name: str, folder: Path, dtype: object) -> Content:
    """A `stored` generation.json with the model of `now`, as far as format 1 can tell that it is the one `name`.

    That has only a Hub id with its commit, or samples of the weights in `folder`.
    """
    if isinstance(stored.get("model"), dict):
        return stored
    known = (_sampled_digest(folder) if Path(name).is_dir() else name, folder.name, str(dtype))
    is_same = (stored.get("model"), stored.get("commit", folder.name), stored.get("dtype")) == known
    others = {key: value for key, value in stored.items() if key != "commit"}
    return others | {"decoding": now["decoding"], "dtype": now["dtype"], "model": now["model"] if is_same else {}}


def _sampled_digest(folder: Path) -> str:
    content = hashlib.sha256()
    for path in layout.weight_files(folder):
        with path.open("rb") as file:
            for offset in range(0, path.stat().st_size, max(path.stat().st_size // 64, 1 << 16)):
                file.seek(offset)
                content.update(file.read(1 << 16))
    return f"weights {content.hexdigest()[:16]}"


def is_merge_of(mark: Content, adapter: Path, merged: Path) -> bool:
    """Whether the `mark` in the folder `merged` is one of format 1 for this `adapter`, and for those weights."""
    weights = _sampled_digest(merged)
    return mark.get("adapter") == _sampled_digest(adapter) and mark.get("weights", weights) == weights


def prompts_on_both_sides(run: Path, held_out: Iterable[str]) -> set[str]:
    """The prompts of the set of `test_split_size` that a `run` of format 1, which split by row, may have trained on."""
    if (run / layout.TRAINED_ON).exists():
        return set()
    return {prompt for prompt, count in Counter(held_out).items() if count > 1}


def has_lost_its_images(micro_batch: Mapping[str, Any]) -> bool:
    """Whether a stored batch holds the processor's output in place of its images. TRL would train without them."""
    return "num_images" in micro_batch


def _table(rows: list[Any], scores: Mapping[str, Sequence[_OlderScore | None]], **others: Any) -> Content:
    """A stored `Scores` from each reward's scores by row. A row's failed calls become samples of their own."""
    values: dict[str, list[list[float | None]]] = {name: [] for name in scores}
    failed: dict[str, list[tuple[int, int]]] = {name: [] for name in scores}
    for name, by_row in scores.items():
        for row, (mean, share, answered, samples) in enumerate(each or (None, 0, None, None) for each in by_row):
            failures, calls = Fraction(share).limit_denominator(4096).as_integer_ratio()
            if samples:
                failures = round(len(samples) * share / (1 - share))
            samples = samples or [answered if share else mean] * (calls - failures)
            on_error = None if not share or mean == answered else ((mean or 0) - (1 - share) * (answered or 0)) / share
            values[name].append([*[on_error] * failures, *samples])
            failed[name] += [(row, sample) for sample in range(failures)]
    return {"rows": rows, "ranges": dict.fromkeys(scores), "values": values, "failed": failed} | others


def _start_table(rows: list[Any], scores: Mapping[str, Sequence[_OlderScore | None]]) -> Content | None:
    is_measured = map(any, zip(*scores.values(), strict=True))
    marked = [row if flag else (*row[:2], "") for row, flag in zip(rows, is_measured, strict=False)]
    return _table(marked, scores) if scores else None


def _held_out(content: Content, path: Path) -> Content:
    """Format 1 has each prompt's mean, and its samples only for a reward that a goal has a share of."""
    prompts = content["prompts"]
    identities = content.get("identities") or prompts
    rows = list(zip(prompts, identities, identities, strict=True))
    samples = content.get("samples") or {}
    scores = {}
    for name, means in content["rewards"].items():
        failures = {row: others for row, *others in (content.get("failed") or {}).get(name, ())}
        values = samples.get(name) or [None] * len(means)
        scores[name] = [(mean, *failures.get(row, (0, None)), values[row]) for row, mean in enumerate(means)]
    table = _table(
        rows,
        scores,
        ranges=dict.fromkeys(scores) | (content.get("ranges") or {}),
        slices=content.get("slices") or {},
        start=_start_table(rows, content.get("start") or {}),
        averaged=[name for name in scores if name not in samples],
    )
    return {"sets": {"": table}}


def _start(content: Content, path: Path) -> Content:
    """Format 1 has each row's scores under its key."""
    by_key = content["rows"]
    names = dict.fromkeys(name for scores in by_key.values() for name in scores)
    scores = {name: [each.get(name) for each in by_key.values()] for name in names}
    return {"sets": {"": _table([(key, key, key) for key in by_key], scores)}}


def _scores_of_lines(path: Path) -> Content:
    """In format 1, an evaluation's folder has its scores only in scores.jsonl, and that of e39c583 has none."""
    metrics_file = path.with_name(layout.METRICS)
    if not path.is_file() or (read_json(metrics_file) or {}).get("format_version", 1) != 1:
        return {}
    metrics = read_current(metrics_file)
    sets: dict[str, dict[int, list[Content]]] = {name: {} for name in metrics["sets"]}
    try:
        for _, line in read_rows(path):
            sets[line["set"]].setdefault(line["index"], []).append(line)
        tables = {name: _table_of_lines([rows[i] for i in sorted(rows)], metrics) for name, rows in sets.items()}
        counts = {name: [*map(len, rows.values())] for name, rows in sets.items()}
        is_whole = counts == {name: [metrics["samples"]] * each["rows"] for name, each in metrics["sets"].items()}
    except (KeyError, IndexError, TypeError, AttributeError):
        is_whole = False
    if not is_whole:
        raise DamagedFile(f"{path} is cut short or damaged. Run the evaluation's command again.")
    return {"sets": tables}


def _table_of_lines(by_row: list[list[Content]], metrics: Content) -> Content:
    first = [lines[0] for lines in by_row]
    rows = [(line["prompt_digest"], *[line.get("identity") or line["prompt_digest"]] * 2) for line in first]
    names = list(first[0]["rewards"])
    failures = [
        (name, row, sample)
        for row, lines in enumerate(by_row)
        for sample, line in enumerate(lines)
        for name in line.get("failed") or line.get("unscored", ())
    ]
    start = {name: [line["start"].get(name) for line in first] for name in first[0].get("start", ())}
    return {
        "rows": rows,
        "ranges": {name: metrics.get("reward_ranges", {}).get(name) for name in names},
        "values": {name: [[line["rewards"][name] for line in lines] for lines in by_row] for name in names},
        "failed": {name: [place for reward, *place in failures if reward == name] for name in names},
        "slices": {column: [line["slices"][column] for line in first] for column in first[0].get("slices", ())},
        "start": _start_table(rows, start),
    }


def _metrics(content: Content, path: Path) -> Content:
    """API-Bank's metrics had no `sets`, no failed call had a score, and at first all decoding was greedy."""
    if "by_level" in content:
        rewards = {name: {"mean": content[name], "interval": ends} for name, ends in content["intervals"].items()}
        content |= {"sets": {layout.API_BANK: {"rows": content["rows"], "rewards": rewards}}}
    for entry in (entry for each in content["sets"].values() for entry in each["rewards"].values()):
        entry |= {"unscored": entry.get("unscored", entry["failed"])} if "failed" in entry else {}
    is_as_trained = "by_level" in content or content.get("decoding", "greedy") != "greedy"
    return {"samples": 1, "decoded_as_in_training": is_as_trained} | content


def _verdict(content: Content, path: Path) -> Content:
    """Name each plain bound, and undecide those that were decided without a range, or at a measured level."""

    def is_valid(entry: Content) -> bool:
        if entry.get("within"):
            return entry.get("start") is None
        of_run = (read_json(layout.verdict_scores_file(path.parent, entry["set"])) or {}).get("ranges")
        ranges = of_run or (read_json(path.with_name(layout.METRICS)) or {}).get("reward_ranges")
        return entry["is_exact"] and (ranges is None or bool(ranges.get(entry["reward"])))

    for entry in (entry for entry in content["bounds"] if "goal" not in entry):
        text = Goal.of_levels({entry["side"]: entry["level"]}).describe()
        entry |= {"goal": entry["reward"], "stated": text, "bound": text}
    if invalid := [entry for entry in content["bounds"] if entry["interval"] and not is_valid(entry)]:
        for entry in invalid:
            entry |= {"verdict": "undecided", "doubt": "no range", "more_prompts": None}
        content["notes"].append(
            f"This was stored as {content['verdict'].upper()}, by a test that is not valid without a range or with a "
            "measured level. Give each bounded reward its range, and run gd2po verify."
        )
        content["verdict"] = "fail" if any(entry["verdict"] == "fail" for entry in content["bounds"]) else "undecided"
    return content


def _finished(content: Content, path: Path) -> Content:
    """A finished run's verdict is what its verdict file says by today's rules."""
    with suppress(DamagedFile):
        if content.get("verdict") and read_current(path.with_name(layout.VERDICT)).get("verdict") == "undecided":
            return content | {"verdict": "undecided"}
    return content


def _manifest(content: Content, path: Path) -> Content:
    """Leave out of a manifest what would count as a changed setting or a wandb run, and name its warnings."""
    settings = content.get("settings", {})
    if "rewards" in settings:  # e39c583 wrote each reward's arguments after its source
        settings["rewards"] = [re.sub(r"\(\w+=.*\)$", "", reward) for reward in settings["rewards"]]
    if "refill_rewards" not in settings and settings.get("target_keep_fraction") == 0.5:
        del settings["target_keep_fraction"]  # the default of 36e8b51 under a bound
    if (content.get("wandb") or {}).get("project") == "dummy":  # how e39c583 stored a disabled run
        content["wandb"] = None
    if watch := content.get("reward_watch"):
        watch["streaks"] = {_as_subject(stored): streak for stored, streak in watch["streaks"].items()}
        watch["said"] = sorted(map(_as_subject, watch["said"]))
    return content


def _as_subject(stored: str) -> str:
    """Turn a stored warning's text into its subject. The releases up to 36e8b51 have stored the text."""
    if match := re.match(r"Reward (.+) has (been None|not varied) ", stored):
        return f"{'missing' if match[2] == 'been None' else 'constant'} {match[1]}"
    return "all_dropped" if stored.startswith("The rewards conflict") else stored


_MIGRATIONS = {
    layout.START: _start,
    layout.METRICS: _metrics,
    layout.VERDICT: _verdict,
    layout.FINISHED: _finished,
    layout.MANIFEST: _manifest,
}
