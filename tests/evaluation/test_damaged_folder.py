"""An evaluation's damaged file is named, and never half used."""

import json
import shutil
from pathlib import Path

import pytest

from gd2po_trl.common.messages import UserError
from gd2po_trl.evaluation.sampling import Store
from gd2po_trl.runs.policy import Policy

STORED = Path(__file__).parents[1] / "release/36e8b51/finished/sampled"


@pytest.fixture
def folder():
    return shutil.copytree(STORED, Path("sampled"))


def change_lines(path, change):
    path.write_bytes(b"".join(change(path.read_bytes().splitlines(keepends=True))))


def resume(folder):
    settings = json.loads((STORED / "generation.json").read_text())
    origin = {name: settings[name] for name in ("data", "max_new_tokens", "generation", "seed")}
    policy = Policy(str(STORED.parent / "goals"), {"dtype": settings["dtype"]}, base=str(STORED.parents[1] / "model"))
    return Store(folder, policy)._resume(folder, origin, ["completion", "completion_ids"])


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("scores.jsonl", lambda lines: lines[:8], "is cut short"),
        ("scores.jsonl", lambda lines: lines[:11], "is cut short"),
        ("scores.jsonl", lambda lines: lines[:6] * 2, "is cut short"),
        ("scores.jsonl", lambda lines: [], "has no rows"),
        ("metrics.json", lambda lines: lines[:-3], "is damaged"),
        ("generation.json", lambda lines: lines[:-3], "is damaged"),
    ],
)
def test_compare_names_it(gd2po, folder, file, change, cause):
    change_lines(folder / file, change)
    error = gd2po("compare", folder, "--output_dir", "report", fails=True)
    assert str(folder / file) in error and cause in error


@pytest.mark.parametrize(
    ("change", "kept", "warnings"),
    [
        (lambda lines: lines, 12, 0),
        (lambda lines: lines[:8], 8, 1),
        (lambda lines: [], 0, 1),
        (lambda lines: [*lines[:8], bytes(300)], 8, 2),
        (lambda lines: [bytes(300)], 0, 2),
    ],
)
def test_lost_completions_are_named_and_the_whole_ones_kept(folder, warned, change, kept, warnings):
    change_lines(folder / "completions.jsonl", change)
    assert (len(resume(folder)), len(warned("completions.jsonl"))) == (kept, warnings)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("generation.json", lambda lines: lines[:-3], "generation.json is damaged"),
        ("completions.jsonl", lambda lines: [b'{"index": 0}\n', *lines], "line 1 has no 'completion'"),
        ("completions.jsonl", lambda lines: [*lines[:3], bytes(99), *lines[5:]], "completions.jsonl, line 4"),
        ("completions.jsonl", lambda lines: [*lines, lines[0].replace(b'ion": "', b'ion": "x')], "a second completion"),
    ],
)
def test_an_evaluation_does_not_go_on_from_it(folder, file, change, cause):
    change_lines(folder / file, change)
    with pytest.raises(UserError, match=cause):
        resume(folder)
