"""The verdict's statistics for slices, shares and levels that are relative to start."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from gd2po_trl.evaluation.key import Key, describe_goals
from gd2po_trl.evaluation.scores import read_scores, write_scores
from gd2po_trl.evaluation.verdict import judge
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.reporting.bounds import statement, verdict_table
from tests.support.scores import FAILED, scores_of, verdict_on


def test_a_slice_fails_where_the_mean_passes_and_the_worst_comes_first():
    given = {"values": [1] * 400 + [0, 1] * 50 + [None] * 9, "sources": ["a"] * 400 + ["b"] * 100 + ["c"] * 9}
    assert verdict_on({"at_least": 0.8}, **given).passed
    verdict = verdict_on({"at_least": 0.8, "per": "source"}, **given)
    assert [(e["slice"], e["mean"], e["prompts"], e["verdict"]) for e in verdict.bounds] == [
        ("b", 0.5, 100, "fail"),
        ("a", 1, 400, "pass"),
    ]
    assert verdict.bounds[0]["interval"][1] == pytest.approx(stats.beta.isf(0.05 / 2, 51, 50))
    assert statement(verdict).endswith("misses x ≥ 0.8 for source 'b'.")


def test_a_table_has_the_worst_slices_and_counts_the_others():
    values = [float(row >= source) for source in range(20) for row in range(40)]
    verdict = verdict_on({"at_least": 0.7, "per": "source"}, values, sources=[f"{n // 40}" for n in range(800)])
    rows = verdict_table(verdict).rows
    assert len(verdict.bounds) == 20 and [row[1][-4:] for row in rows[:2]] == ["'19'", "'18'"]
    assert (rows[8][1], rows[8][-1]) == ("for 12 more values of source", "5 UNDECIDED, 7 PASS")


def test_a_share_is_judged_like_a_reward_of_0_and_1_by_hand():
    samples = np.random.default_rng(0).integers(0, 100, (80, 3)).tolist()
    samples[0][0] = FAILED
    by_hand = [[value if value is FAILED else float(5 <= value <= 90) for value in each] for each in samples]
    (ours,) = verdict_on({"at_least": 5, "at_most": 90, "share": 0.7}, samples, None).bounds
    (theirs,) = verdict_on({"at_least": 0.7}, by_hand, (0, 1)).bounds
    figures = ("side", "level", "mean", "interval", "prompts", "failed", "verdict")
    assert [ours[key] for key in figures] == [theirs[key] for key in figures]
    assert ours["within"] == {"at_least": 5, "at_most": 90}


def test_start_is_compared_prompt_by_prompt():
    rng = np.random.default_rng(0)
    before = rng.uniform(0, 1000, 300)
    after = 0.66 * before + rng.uniform(0, 4, 300)
    (entry,) = verdict_on({"at_most": "start * 0.7"}, after.tolist(), (0, 1000), before.tolist()).bounds
    (of_differences,) = verdict_on({"at_most": 0}, (after - 0.7 * before).tolist(), (-700, 1000)).bounds
    assert (entry["start"], entry["level"], entry["mean"]) == pytest.approx(
        (before.mean(), 0.7 * before.mean(), after.mean())
    )
    assert entry["interval"][1] - entry["level"] == pytest.approx(of_differences["interval"][1])
    assert entry["verdict"] == "pass"
    assert verdict_on({"at_most": entry["level"]}, after.tolist(), (0, 1000)).verdict == "undecided"


def test_a_model_that_is_at_the_level_seldom_passes_or_fails():
    rng = np.random.default_rng(0)
    results = []
    for _ in range(200):
        chances = rng.uniform(0.1, 1, 100)
        before, after = ((rng.random(100) < chances - loss).astype(float).tolist() for loss in (0, 0.05))
        results.append(verdict_on({"at_least": "start - 0.05"}, after, start=before).verdict)
    assert max(results.count("pass"), results.count("fail")) <= 14


@pytest.mark.parametrize(("before", "after"), [(FAILED, 1), (1, FAILED), ([FAILED, 1], [0, FAILED])])
def test_a_failed_call_of_either_model_counts_as_the_worst_case(before, after):
    def limits(before, after, ends=(0, 1)):
        given = [after] * 10 + [0.5, 0.75] * 50
        (entry,) = verdict_on({"at_least": "start - 0.125"}, given, ends, [before] * 10 + [0.5] * 100).bounds
        return entry["interval"] and [end - entry["level"] for end in entry["interval"]]

    def filled(value, by):
        return [by if each is FAILED else each for each in (value if isinstance(value, list) else [value])]

    lower, upper = limits(before, after)
    assert lower == pytest.approx(limits(filled(before, 1), filled(after, 0))[0])
    assert upper == pytest.approx(limits(filled(before, 0), filled(after, 1))[1])
    assert limits(before, after, ends=None) is None


def test_a_verdict_covers_only_the_goals_that_it_has_judged():
    goal = {"at_least": "start - 0.5", "per": "source"}

    def key(stated):
        args = SimpleNamespace(reward_goals={"x": stated}, reward_weights=None)
        return Key(goals=describe_goals(args, ["x"], 0.95, {}, None))

    judged = key([goal, {"at_least": 0.1, "share": 0.6}])
    milder = (goal, {"at_least": "start - 0.6", "per": "source"}, {"at_least": 0.05, "share": 0.5})
    others = ({"at_least": "start - 0.4", "per": "source"}, {"at_least": 0.5}, {"at_least": 0.2, "share": 0.6})
    assert not any(judged.shortfalls(key(each)) for each in milder)
    assert all(judged.shortfalls(key(each)) for each in (*others, {"at_least": 0.1, "share": 0.7}))


def test_a_failed_call_for_the_start_of_a_share_counts_as_the_strictest_level():
    def lower_limit(start):
        (entry,) = verdict_on({"at_most": "start", "share": 0.5}, [*range(100)], (0, 100), start).bounds
        return entry["interval"][0]

    assert lower_limit([FAILED] * 30 + [80] * 70) == lower_limit([0] * 30 + [80] * 70) < lower_limit([80] * 100) - 0.2


@pytest.mark.parametrize("share", [{}, {"share": 0.5}])
def test_nothing_is_met_without_its_start(share):
    scores = scores_of([0] * 50)
    for each in (scores, scores.with_start([scores_of([1] * 49)])):
        (entry,) = judge(parse_goals({"x": {"at_most": "start", **share}}), {"test": each}).bounds
        assert (entry["verdict"], entry["doubt"]) == ("undecided", "its start is not measured")


def test_stored_scores_give_the_same_verdict(tmp_path):
    goals = parse_goals({"x": [{"at_most": 5, "share": 0.5}, {"at_most": "start * 0.9", "per": "source"}]})
    sets = {"held": scores_of([[1, 2]] * 79 + [[FAILED, 7]], (0, 10), [[8, 9]] * 80, ["a_rewards/x", "b/mean"] * 40)}
    write_scores(tmp_path / "scores.json", sets)
    assert judge(goals, sets).passed and judge(goals, read_scores(tmp_path / "scores.json")) == judge(goals, sets)


def test_a_reward_of_0_and_1_is_shown_within_its_range():
    verdict = verdict_on({"at_most": "start * 0.7"}, [0] * 70, start=[0, 0, 0, 1, 0, 0, 1] * 10)
    ((_, _, _, mean, interval, *_),) = verdict_table(verdict).rows
    assert verdict.passed and mean == "0" and interval.startswith("[0, 0.")


def test_the_sentence_of_a_pass_reads_each_slice_only_a_few_times():
    class Counted(list):
        reads = 0

        def __iter__(self):
            self.reads += 1
            return super().__iter__()

    verdict = verdict_on({"at_least": 0.01, "per": "source"}, [1] * 1000, sources=[*map(str, range(1000))])
    results = Counted(verdict.results)
    assert statement(replace(verdict, results=results)).endswith("x ≥ 0.01 per source (1,000 held out).")
    assert results.reads < 5
