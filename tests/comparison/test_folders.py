"""Folders that do not match, are damaged, or hold hostile text."""

import json
import pickle
import re
import zipfile
from pathlib import Path

import pytest

from tests.comparison.made_up import compare, run, said


def rewards_of(summary, index=0):
    sets = summary["runs"][index]["rewards"]
    return {(name, reward): entry["mean"] for name, each in sets.items() for reward, entry in each.items()}


def test_only_shared_rewards_and_sets_count():
    goals = {"reward_goals": {"style": {"at_least": 1}}}
    first = run("a", sets=("eval_near", "eval_far"), settings=goals, right=0.5, style=0.25)
    summary = compare(first, run("b", sets=("eval_near",), right=0.75))
    assert rewards_of(summary) == {("near", "right"): 0.5} and summary["best"] == "b"
    assert "right on far, style on far, style on near" in said(summary) and "Undecided (no values): b" in said(summary)


def test_only_shared_prompts_count_and_missing_rewards_do_not():
    first = run("a", prompts=list("wxyz"), right=[100, 1, None, 3])
    summary = compare(first, run("b", prompts=list("xyz"), right=[2, 5, 2]))
    assert [rewards_of(summary, index) for index in (0, 1)] == [{("test", "right"): 2}, {("test", "right"): 3}]
    assert "the 3 prompts that they share, of up to 4" in said(summary)


def test_a_set_is_known_by_its_prompts():
    first = run("a", prompts=list("xy"), right=[1, 2])
    assert compare(first, run("b", sets=["eval_mine"], prompts=list("yx"), right=[1, 3]))["held_out"]
    summary = compare(first, run("c", prompts=list("uv"), right=[1, 3]))
    assert not summary["held_out"] and "has other prompts in each" in said(summary)


def test_without_an_evaluation_the_end_of_training_counts():
    summary = compare(run("a", right=0.5), run("b", sets=(), right=0.25, state={"max_steps": 40}))
    assert rewards_of(summary, 1) == {("training", "right"): 0.25} and not summary["held_out"]
    assert "no evaluation of b" in said(summary) and "b has not finished: it is at step 10 of 40" in said(summary)
    assert summary["runs"][0]["cost"] == {"generated_tokens": 1000, "update_tokens": 300, "seconds": 20}


def test_a_pattern_may_bring_a_folder_twice_and_the_last_report():
    compare(run("a", right=0), run("b", right=1))
    assert [each["run"] for each in compare("a", "b", "./a/", "report")["runs"]] == ["a", "b"]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("trainer_state.json", '{"log_history": [', "trainer_state.json is damaged"),
        ("trainer_state.json", "[" * 100_000, "trainer_state.json is damaged"),
        ("trainer_state.json", '{"log_history": [3, {"step": "x"}]}', "b: no rewards"),
        ("gd2po_settings.json", "", "gd2po_settings.json is damaged"),
        ("gd2po_settings.json", '{"format_version": 99}', "Upgrade"),
        ("held_out/eval_00010.json", '{"prompts": ["x"], "rewards": {"right": [1, 2]}}', "00010.json is damaged"),
    ],
    ids=["cut", "deep", "odd", "empty", "newer", "uneven"],
)
def test_a_damaged_file_is_named(gd2po, file, content, cause):
    runs = run("a", right=0), run("b", right=1)
    Path("b", file).write_text(content)
    assert cause in gd2po("compare", *runs, "--output_dir", "report", fails=True)
    assert not Path("report").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["runs/a", "nowhere"], "nowhere is no folder"),
        (["runs"], "Did you mean runs/*?"),
        (["runs/a", "other"], "other: style on test"),
        (["runs/a", "--reward_goals", "{rigt: {at_least: 1}}"], "Did you mean 'right'?"),
        (["runs/a", "--tolerance", "5"], "a share from 0"),
    ],
)
def test_mistakes_are_named(gd2po, words, cause):
    run("runs/a", right=0), run("other", style=1)
    assert cause in gd2po("compare", *words, "--output_dir", "report", fails=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_an_editor_has_saved_again(encoding):
    runs = run("a", right=[0.5, 1]), run("b", right=[0.25, 0.5])
    before = compare(*runs)
    for path in Path("b").rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding=encoding, newline="\r\n")
    assert compare(*runs) == before


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_nothing_in_a_pickle_is_called():
    Path(run("a", right=0), "gd2po_settings.json").unlink()
    with zipfile.ZipFile("a/training_args.bin", "w") as archive:
        archive.writestr("training_args/data.pkl", pickle.dumps(Trap()))
    assert compare("a")["runs"][0]["seed"] is None and not Path("sprung").exists()


@pytest.mark.draws_curves
def test_users_text_stays_text(gd2po):
    name = "<script>$\\x{[red]\x1b[2J"
    goals = {"reward_goals": {name: {"at_most": 3}}}
    runs = [run(f"<b>{n}", settings={"<i>": f"<img src={n}>", **goals}, right=n, **{name: n}) for n in (1, 2)]
    output = gd2po("compare", *runs, "--output_dir", "report")
    page = Path("report/report.html").read_text(encoding="utf-8")
    assert "\x1b" not in output and "[red]" in output and "&lt;script&gt;" in page
    assert not re.search("<(script|b|i)>|<img src=\\d|https?:", page)
    assert page.count('src="data:image/svg+xml') == 3  # one trade-off, and two curves


def test_a_sets_name_stays_text_in_a_caption(gd2po):
    name = run("a", sets=["eval_x"], right=0)
    state = Path(name, "trainer_state.json")
    state.write_text(state.read_text().replace("eval_x", "eval_\\u001b[2J"))
    Path(name, "held_out/eval_x_00010.json").rename(Path(name, "held_out/eval_%1B%5B2J_00010.json"))
    output = gd2po("compare", name, "--output_dir", "report")
    assert "8 prompts of \\x1b[2J" in output and "\x1b" not in output


def test_a_narrow_terminal_splits_no_number(gd2po, monkeypatch):
    monkeypatch.setenv("COLUMNS", "70")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    scores = {"correct": [0.25, 0.5] * 4, "characters": [1000, 2000] * 4}
    runs = [run(f"outputs/a-long-name-of-a-run-number-{n}", sets=("eval_near", "eval_far"), **scores) for n in (1, 2)]
    output = re.sub(r"\x1b\[\d+m", "", gd2po("compare", *runs, "--output_dir", "report"))
    assert output.count("[0.263, 0.487]") == output.count("[1053.1, 1946.9]") == 4 and "generated" in output
    assert max(len(line) for line in output.splitlines() if line.startswith(" ")) <= 70


def test_like_runs_share_one_note():
    like = [run(f"like{number}", right=0) for number in range(20)]
    others = [run(name, settings={"beta": beta}, right=0) for name, beta in (("a", 1), ("b", 1), ("c", 2))]
    first, second = compare(*like, *others)["notes"]
    assert "like11 and 8 more have a seed" in first and second.startswith("a and b have a seed")
