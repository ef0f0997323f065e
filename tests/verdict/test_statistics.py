"""Seeded simulations of the verdict's statistics, without any model."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.verdict import CASES, made_easier, rates
from gd2po_trl.common.files import digest
from gd2po_trl.evaluation.verdict import GREEDY, by_goal, judge, overall
from gd2po_trl.goals.goal import LengthRange
from gd2po_trl.goals.language import parse_goals
from tests.support.scores import FAILED, scores_of, verdict_on

TRIALS = 200
AT_MOST_ONE_IN_TWENTY = stats.binom.isf(0.005, TRIALS, 0.05) / TRIALS  # and what chance adds in so many trials


def bound(*given, **options):
    return verdict_on(*given, **options).bounds[0]


def against_start(goal, values, known_range):
    return bound(goal, values, known_range, start=values)


@pytest.mark.parametrize("name", CASES)
def test_a_model_at_its_level_rarely_passes_or_fails(name):
    found = rates(CASES[name], TRIALS)
    assert found["pass"] <= AT_MOST_ONE_IN_TWENTY and found["fail"] <= AT_MOST_ONE_IN_TWENTY


@pytest.mark.parametrize("name", CASES)
def test_a_model_comfortably_inside_its_level_passes(name):
    assert rates(made_easier(CASES[name]), 40)["pass"] >= 0.75


@pytest.mark.parametrize("name", CASES)
def test_without_a_range_nothing_is_decided(name):
    assert rates(made_easier(CASES[name])._replace(known_range=None), 5)["undecided"] == 1


def test_zeros_and_ones_get_clopper_and_pearsons_limits():
    expected = stats.binomtest(93, 100).proportion_ci(0.9, "exact")
    assert bound({"at_least": 0.8}, [1] * 93 + [0] * 7)["interval"] == pytest.approx(expected)


def test_twenty_right_out_of_twenty_do_not_show_95_percent():
    few = bound({"at_least": 0.95}, [1] * 20)
    assert (few["verdict"], few["more_prompts"]) == ("undecided", 39)
    assert [bound({"at_least": 0.95}, [1] * count)["verdict"] for count in (58, 59)] == ["undecided", "pass"]
    assert bound({"at_least": 0.95}, [1] * 20, confidence=0.6)["verdict"] == "pass"


@pytest.mark.parametrize(
    ("goal", "values"),
    [({"at_most": 0.13}, [1] + [0] * 49), ({"at_least": 1.98}, [2] * 30), ({"at_least": 100}, [5, 6] * 500)],
)
def test_values_do_not_show_their_own_range(goal, values):
    entry = bound(goal, values, None)
    found = [entry[key] for key in ("verdict", "doubt", "interval", "is_exact")]
    assert found == ["undecided", "no range", None, False]


def test_a_share_needs_no_range():
    assert bound({"at_most": 100, "share": 0.9}, [5, 6] * 15, None)["verdict"] == "pass"


def test_the_verdict_names_missing_values():
    verdict = judge(parse_goals({"x": {"at_most": 0.2}}), {"a": scores_of([0] * 20 + [None])}, 0.95)
    assert verdict.notes == ["x applies to 20 of the 21 prompts of a."]


@pytest.mark.parametrize("goal", [{"at_most": 1}, {"at_least": 0}, {"at_most": 2, "share": 0.5}])
def test_a_bound_that_no_value_could_miss_shows_nothing(goal):
    entry = bound(goal, [0, 1] * 50)
    assert (entry["verdict"], entry["doubt"]) == ("undecided", "it cannot be missed")


def test_a_ceiling_relative_to_start_that_lands_past_the_longest_reply_shows_nothing():
    assert against_start({"at_most": "start * 1.2"}, [64] * 300, LengthRange(0, 64))["doubt"] == "it cannot be missed"
    assert against_start({"at_least": "start - 0.1"}, [0] * 300, (0, 1))["verdict"] == "pass"


def test_more_prompts_decide_a_share_at_a_measured_level():
    def entry(count):
        values = np.random.default_rng(0).permutation((np.arange(count) + 0.5) / count).tolist()
        return against_start({"at_most": "start", "share": 0.4}, values, (0, 1))

    total = 60 + entry(60)["more_prompts"]
    assert [entry(count)["verdict"] for count in (total // 2, total * 2)] == ["undecided", "pass"]


def test_repeats_and_samples_of_a_prompt_count_once():
    repeated = bound({"at_least": 0.9}, [1] * 100, identities=list("ab") * 50)
    sampled = bound({"at_least": 0.9}, [[1] * 50] * 2)
    assert repeated.pop("more_rows") > sampled.pop("more_rows")  # 50 rows to a prompt, against one
    assert repeated == sampled and (repeated["prompts"], repeated["verdict"]) == (2, "undecided")


def test_the_order_of_the_rows_does_not_matter():
    values = np.random.default_rng(0).beta(8, 2, 80)
    names = np.array([digest(row) for row in range(80)])
    given, ordered = (
        bound({"at_least": 0.7}, values[order].tolist(), (0, 1), identities=names[order].tolist())
        for order in (np.arange(80), values.argsort())
    )
    assert given == ordered


@pytest.mark.parametrize("stated", [None, 1.0])
def test_a_failed_call_is_the_worst_against_a_pass_and_the_best_against_a_fail(stated):
    entry = bound({"at_least": 0.9}, [1] * 80 + [FAILED] * 20, on_error=stated)
    as_zeros = bound({"at_least": 0.9}, [1] * 80 + [0] * 20)
    assert (entry["verdict"], entry["failed"], entry["more_prompts"]) == ("undecided", 20, None)
    assert entry["interval"] == (as_zeros["interval"][0], 1) and as_zeros["verdict"] == "fail"
    assert bound({"at_least": 0.6}, [1] * 80 + [FAILED] * 20, on_error=stated)["verdict"] == "pass"
    assert bound({"at_least": 0.9}, [1] * 80 + [None] * 20)["prompts"] == 80  # where the reward does not apply


def test_the_error_of_a_fail_is_divided_among_all_bounds_and_sets():
    marginal = scores_of([1] * 84 + [0] * 16)  # the upper limit is 0.897 alone, and 0.906 as one of two
    goals = parse_goals({"x": {"at_least": 0.9}})
    alone, of_two = (judge(goals, dict.fromkeys(sets, marginal), 0.95) for sets in ("a", "ab"))
    assert (alone.verdict, of_two.verdict) == ("fail", "undecided")
    assert alone.bounds[0]["interval"][0] == of_two.bounds[0]["interval"][0]


def test_a_model_passes_only_on_every_set_to_which_the_reward_applies():
    good, unknown, absent = scores_of([1] * 99), scores_of([1] * 5), scores_of([None] * 9)
    goals = parse_goals({"x": {"at_least": 0.9}})
    cases = [(good, absent), (good, unknown), (absent, absent), (unknown, scores_of([0] * 9))]
    verdicts = [judge(goals, {"a": a, "b": b}, 0.95).verdict for a, b in cases]
    assert verdicts == ["pass", "undecided", "undecided", "fail"]


@pytest.mark.parametrize(
    ("draw", "known_range", "goal"),
    [
        (lambda rng, n: rng.permutation(np.arange(n) < 0.95 * n) * 1.0, (0, 1), {"at_least": 0.92}),
        (lambda rng, n: rng.permutation(np.arange(n) < 0.85 * n) * 1.0, (0, 1), {"at_least": 0.9}),
        (lambda rng, n: rng.permutation(stats.beta.ppf((np.arange(n) + 0.5) / n, 8, 2)), (0, 1), {"at_least": 0.785}),
        (lambda rng, n: rng.permutation(stats.norm.ppf((np.arange(n) + 0.5) / n)), (-5, 5), {"at_most": 0.1}),
    ],
)
def test_the_prompts_that_would_decide_are_right_within_a_factor_of_two(draw, known_range, goal):
    rng = np.random.default_rng(0)
    total = 40 + bound(goal, draw(rng, 40).tolist(), known_range)["more_prompts"]
    fewer, more = (bound(goal, draw(rng, count).tolist(), known_range)["verdict"] for count in (total // 2, total * 2))
    assert fewer == "undecided" != more


@pytest.mark.parametrize(
    ("goal", "ones", "outcomes"),
    [
        ({"at_least": 0.4, "at_most": 0.6}, 200, ["pass", "pass"]),
        ({"at_least": 0.4, "at_most": 0.6}, 235, ["pass", "undecided"]),
        ({"at_least": 0.4, "at_most": 0.6}, 100, ["fail", "pass"]),
    ],
)
def test_each_side_of_a_band_has_its_own_result(goal, ones, outcomes):
    results = verdict_on(goal, [1] * ones + [0] * (400 - ones)).results
    assert [each.verdict for each in results] == outcomes
    assert [each.verdict for each in by_goal(results)] == [overall(results)]


@pytest.mark.parametrize(("ones", "word"), [(100, "undecided"), (50, "missed")])
def test_scores_in_doubt_can_miss_a_bound_but_not_meet_it(ones, word):
    (result,) = verdict_on({"at_least": 0.9}, [1] * ones + [0] * (100 - ones)).results
    assert result.doubted(GREEDY).word == word and result.doubted(None) == result
