"""`gd2po verify`, and the same states in `eval rewards` and `compare`."""

import json
import re
import shutil
from pathlib import Path

import pytest
from scipy import stats
from trl.chat_template_utils import qwen3_chat_template

from tests.support import tiny
from tests.support.verdicts import FAILS, IS_OPEN, PASSES, read, write_recipe

pytestmark = pytest.mark.slow

VERIFY = ("verify", "--config", "recipe.yaml", "--output_dir", "v")


@pytest.mark.parametrize(
    ("goals", "verdict", "status", "word"),
    [(PASSES, "pass", 0, "met"), (FAILS, "fail", 3, "missed"), (IS_OPEN, "undecided", 4, "undecided")],
)
def test_the_status_the_file_and_the_other_commands_agree(command, model, goals, verdict, status, word):
    write_recipe(model, goals)
    output = command(*VERIFY, status=status)
    content = read("v/verdict.json")
    (bound,) = content["bounds"]
    assert [content[key] for key in ("format_version", "verdict", "confidence")] == [2, verdict, 0.95]
    keys = ("reward", "set", "slice", "level", "mean", "prompts", "failed", "verdict")
    assert [bound[key] for key in keys] == ["sound", "held", None, goals["sound"]["at_least"], 0.9, 40, 0, verdict]
    assert bound["interval"] == pytest.approx(stats.binomtest(36, 40).proportion_ci(0.9, "exact"))
    assert f"\n{verdict.upper()}: " in output and ("more prompts would decide" in output) == (status == 4)
    assert content["decoding"] == "sampled at temperature 1, at most 3 tokens" and "\r" not in output

    command("eval", "rewards", "--config", "recipe.yaml", "--output_dir", "sampled", "--samples", 1)
    entry = read("sampled/metrics.json")["sets"]["held"]["bounds"]["sound"]
    assert (entry["met"], entry["result"], entry["interval"]) == (not status, word, bound["interval"])
    command("compare", "v", "--output_dir", "report")
    entry = read("report/summary.json")["runs"][0]["rewards"]["held"]["sound"]
    assert (entry["met"], entry["result"], entry["limits"]) == (not status, word, bound["interval"])


def test_greedy_decoding_shows_no_bound_to_be_met(command, model):
    write_recipe(model)
    assert "undecided, decoded greedily" in command("eval", "rewards", "--config", "recipe.yaml", "--output_dir", "e")
    assert "not shown to meet" in command("compare", "e", "--output_dir", "report")
    assert read("report/summary.json")["runs"][0]["meets_bounds"] is False


def test_compare_has_pass_at_k_the_length_and_the_missing_counts(command, model):
    flaky = {"func": "my_rewards.py:flaky", "on_error": "missing", "concurrency": 1}
    write_recipe(model, reward_funcs=["my_rewards.py:sound", flaky])
    command(*VERIFY, "--samples", 2)
    output = command("compare", "v", "--output_dir", "report")
    assert re.search(r"length +cut off +sound pass@1 +sound pass@2 .* flaky missing +flaky failed", output)
    (run,) = read("report/summary.json")["runs"]
    assert run["rewards"]["held"]["sound"]["pass_at"] == {"1": 0.9, "2": 0.9}
    assert run["rewards"]["held"]["flaky"]["missing"] == 8 and 2.5 < run["length"]["held"]["mean"] <= 3


def test_the_worst_completions_are_shown_as_text(command, model):
    write_recipe(model, FAILS)
    output = command(*VERIFY, status=3)
    page = Path("v/verdict.html").read_text(encoding="utf-8")
    assert re.findall(r"0, in row (\d+)", output) == ["1", "11", "21"]
    assert r"<script>alert(1)</script> \x1b[2J [bold]0" in output and "\x1b" not in output
    assert "&lt;script&gt;" in page and "<script" not in page and "://" not in page and "data:image/svg" in page
    assert "held out" not in Path("v/verdict.json").read_text()


def test_it_goes_on_with_stored_completions_and_leaves_no_stale_verdict(command, model):
    write_recipe(model)
    command(*VERIFY, "--limit", 10, status=4)
    assert "10 of 40 completions are already" in command(*VERIFY)
    assert "it differs in: generation" in command(*VERIFY, "--temperature", 0.5, status=1)
    assert not Path("v/verdict.json").exists() and not Path("v/verdict.html").exists()
    flaky = "[{name: sound, func: 'my_rewards.py:flaky'}]"
    for mistake in (("--reward_funcs", flaky), ("--no_such_key", 1), ("--model", "v"), ("--confidence", 2)):
        command(*VERIFY)
        command(*VERIFY, *mistake, status=1)
        assert not Path("v/verdict.json").exists()


def test_failed_calls_count_as_the_worst_case(command, model):
    flaky = {"name": "sound", "func": "my_rewards.py:flaky", "on_error": 1, "concurrency": 1}
    write_recipe(model, {"sound": {"at_least": 0.91}}, reward_funcs=[flaky])
    assert "calls failed on 4 of 40 prompts, and count as the worst case" in command(*VERIFY, status=4)


def test_without_a_range_the_output_has_the_line_that_decides_the_bound(command, model):
    write_recipe(model, {"letters": {"at_most": 2.9}})
    line = re.search(r"in its entry of reward_funcs: (.*)", command(*VERIFY, status=4))[1]
    assert line == "{func: my_rewards.py:letters, range: [LOW, HIGH]}"
    assert line in command("eval", "rewards", "--config", "recipe.yaml", "--output_dir", "e", "--samples", 1)
    assert "PASS" in command(*VERIFY, "--reward_funcs", f"[{line.replace('LOW, HIGH', '0, 3')}]")


def test_a_ceiling_at_the_token_limit_is_refused_and_cut_off_replies_are_counted(command, model):
    write_recipe(model, {"completion_length": {"at_most": 3}}, reward_funcs=["completion_length"])
    for words in (VERIFY, ("train", "--config", "recipe.yaml")):
        assert "completion_length ≤ 3 cannot be missed" in command(*words, status=1)
    output = command("eval", "rewards", "--config", "recipe.yaml", "--output_dir", "e", "--samples", 1)
    assert "undecided, it cannot be missed" in output
    output = command(*VERIFY, "--reward_goals.completion_length.at_most", 2, status=3)
    replies = [json.loads(line)["completion_ids"] for line in Path("v/completions.jsonl").read_text().splitlines()]
    share = sum(ids[-1] != tiny.END for ids in replies) / 40
    assert read("v/verdict.json")["cut_off"] == {"held": share} and share > 0.5
    assert all(f"Cut off: {100 * share:g}%" in text for text in (output, Path("v/verdict.html").read_text()))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--reward_goals", "{letters: {weight: 2}}"], "needs a bound"),
        *((["--confidence", value], "above 0.5 and below 1") for value in (0.5, 1, 95, "nan")),
        (["--eval_datasets", "{held: empty.jsonl}"], "empty.jsonl"),
        (["--reward_funcs", "[{func: 'my_rewards.py:sound', range: [0.5, 1]}]"], r"returned 0 .*row 0.*\[0.5, 1\]"),
        (["--reward_funcs", "[{func: 'my_rewards.py:sound', range: [1, 0]}]"], "the lower one first"),
        (["--output_dir", "."], "holds something else"),
    ],
)
def test_bad_input(command, model, flags, cause):
    write_recipe(model)
    Path("empty.jsonl").touch()
    assert re.search(cause, command(*VERIFY, *flags, status=1))
    assert not list(Path().rglob("verdict.*"))


def test_the_verdict_says_what_it_does_not_cover(command, model):
    write_recipe(model, eval_datasets={"held": "held.jsonl", "seen": "prompts.jsonl"}, max_prompt_length=20)
    command(*VERIFY, "--model", model, "--top_k", 1, status=4)
    content = read("v/verdict.json")
    assert "top_k 1" in content["decoding"]
    assert [note[:36] for note in content["notes"]] == [
        "1 rows of held are left out, since t",
        "All 8 prompts of seen are in the tra",
        "The model before training is the rec",
        "The model's run is not at hand, so i",
    ]


def test_a_set_that_chose_the_checkpoint_is_named(command, model):
    steps = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    write_recipe(model, load_best_model_at_end=True, num_generations_eval=1, **steps)
    assert "too kind" in command("train", "--config", "recipe.yaml")
    assert "too kind" in command(*VERIFY, "--model", "out")
    assert "too kind" in command("merge", "out", "--config", "recipe.yaml", "--output_dir", "merged")
    shutil.rmtree("v")
    assert "too kind" not in command(*VERIFY, "--model", "out", "--eval_datasets", "{a: prompts.jsonl}", status=4)


AGENT = '''
class Game:
    score_range = {"moves": (0, 10)}

    def reset(self, prompt, **kwargs):
        self.moves = 2 + prompt[-1]["content"].endswith("0")
        return " (the board)"

    def move(self, x: int) -> int:
        """Makes a move.

        Args:
            x: The field.
        """
        return x

    def get_reward(self):
        return {"moves": self.moves}
'''


def test_environments_work_in_every_command(command, model):
    Path("agent.py").write_text(AGENT)
    agent = {"environment_factory": "agent.py:Game", "chat_template": qwen3_chat_template, "chat_prompts": True}
    write_recipe(model, {"moves": {"at_most": 4}}, reward_funcs=["my_rewards.py:letters"], **agent)
    command(*VERIFY, "--limit", 5, status=4)
    output = command(*VERIFY)
    (bound,) = read("v/verdict.json")["bounds"]
    assert (bound["mean"], bound["prompts"], bound["is_exact"]) == (2.1, 40, True)
    assert "5 of 40 completions are already" in output and "0 (the board)" in output
    Path("agent.py").write_text(AGENT.replace("2 +", "5 +"))
    assert "it differs in: the code of" in command(*VERIFY, status=1)

    for folder in ("a", "b"):
        command(
            "eval", "rewards", "--config", "recipe.yaml", "--output_dir", folder, "--limit", 4, "--seed", ord(folder)
        )
    assert Path("a/completions.jsonl").read_text() == Path("b/completions.jsonl").read_text()  # greedy
    command("diagnose", "--config", "recipe.yaml", "--output_dir", "report", "--num_prompts", 3)
    assert read("report/summary.json")["rewards"] == ["letters", "moves"] and not Path("out").exists()


def test_the_next_command_asks_the_same_question(command, model):
    write_recipe(model, {"sound": {"at_least": 0.85}})
    flags = ("--samples", 2, "--confidence", 0.99)
    output = command("verify", "--config", "recipe.yaml", "--output_dir", "v", *flags, status=4)
    assert "--samples 2 --confidence 0.99" in output.partition("Next, add")[2]


def test_after_a_limit_the_next_command_takes_all_rows(command, model):
    write_recipe(model, {"sound": {"at_least": 0.85}})
    output = command(*VERIFY, "--limit", 10, status=4)
    assert (
        "gd2po verify" in (advice := output.partition("Next, verify on all of the rows")[2]) and "limit" not in advice
    )
