"""A column that is named in another letter case or spacing than its header."""

from pathlib import Path

import pytest
from datasets import Dataset

from gd2po_trl.common.messages import UserError
from gd2po_trl.data.splits import DataSettings, Source, load_splits
from gd2po_trl.rewards import Judge, Reward
from gd2po_trl.rewards.checks import TRAINING_DATA, check_reward_columns
from tests.support import runs
from tests.support.judge_server import MODEL, material
from tests.support.scoring import score


def checked_scores(entry, columns):
    check_reward_columns(entry.columns, runs.config(), Dataset.from_dict(columns), list(columns), TRAINING_DATA)
    return score(entry, ["a", "b"], **columns)


def exact(completions, true_answer, bonus=None, factor=1, **_):
    return [factor * (a == b) + extra for a, b, extra in zip(completions, true_answer, bonus, strict=True)]


def test_parameters_and_when_but_not_an_option_with_its_own_default():
    columns = {"True Answer": ["a", "b"], "BONUS": [2, 2], "Factor": [9, 9], "Task-Kind": ["math", "code"]}
    assert checked_scores(Reward(exact, when={"task_kind": "math"}), columns) == {"exact": [3, None]}


def test_an_exact_name_wins_and_two_near_ones_are_refused():
    columns = {"TRUE_ANSWER": ["x", "x"], "True Answer": ["x", "x"], "bonus": [0, 0]}
    assert checked_scores(Reward(exact), columns | {"true_answer": ["a", "c"]}) == {"exact": [1, 0]}
    with pytest.raises(UserError, match=r"takes 'true_answer'.*'TRUE_ANSWER', 'True Answer'"):
        checked_scores(Reward(exact), columns)


def test_verls_columns():
    entry = Reward(lambda solution_str, ground_truth, extra_info: (solution_str == ground_truth) + extra_info, "r")
    assert checked_scores(entry, {"Ground Truth": ["a", "c"], "Extra Info": [1, 0]}) == {"r": [2, 0]}


def test_tool_calls_are_checked_under_their_header():
    with pytest.raises(UserError, match="Row 2 of the training data: ground_truth has no"):
        checked_scores(Reward("tool_format_reward"), {"Ground Truth": ["<think></think>", "none"]})


def test_a_judges_rubric_and_reference(server):
    judge = Judge(MODEL, {"fits": {"column": "rubric"}}, base_url=server.url, reference_column="answer")
    checked_scores(judge, {"Rubric": ["Does it rhyme?"] * 2, "ANSWER": ["moon"] * 2})
    assert "Does it rhyme?" in server.requests[-1]["messages"][0]["content"]
    assert material(server.requests[-1])["reference"] == "moon"


@pytest.mark.parametrize("streaming", [False, True])
def test_the_sources_of_a_mixture_and_its_evaluation_sets_share_their_columns(streaming):
    Path("a.csv").write_text("Prompt,Answer,Data Source,Hint,Other\np,1,first,h,x\n")
    Path("b.csv").write_text("PROMPT,answer\nq,2\n")
    Path("c.csv").write_text("prompt,HINT\nr,i\n")
    sources = [Source("a.csv", columns=["prompt", "Answer", "Data Source", "hint"]), Source("b.csv")]
    settings = DataSettings(datasets=sources, streaming=streaming, eval_datasets={"c": "c.csv"})
    training, sets = load_splits(settings, True, True)
    rows = [(row["prompt"], row["answer"], row["Answer"], row["data_source"], row["hint"]) for row in training]
    assert rows == [("p", "1", "1", "first", "h"), ("q", "2", "2", None, None)]
    assert sets["c"][0]["hint"] == "i"
