"""Landing's decisions, the cap on the bounds' pull, and a collapse, without a trainer."""

import math

import numpy as np
import pytest
import torch

from gd2po_trl.evaluation.limits import Evidence
from gd2po_trl.goals.controller import GoalController
from gd2po_trl.goals.landing import Landing, Probe, Standing, assess
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.main_skill import MainReward, MainSkill


def standings(goal, values, prompts=600, sources=None, ends=(0, 1)):
    controller = GoalController({"x": goal}, ["x"])
    table = controller.table(torch.tensor(values).double()[:, None], {"source": sources} if sources else {}, math.inf)
    return list(assess(table, [None] * len(values), {(None, None): prompts}, {"x": ends}))


def standing(slack, name="x", error=0.01):
    return Standing(name, (name, "at_most"), 0.5, slack, error, [3, 1], True)


def landing(rounds=3):
    started = Landing()
    started.start(100, rounds, {})
    return started


def test_a_mean_within_its_level_has_no_slack_until_the_verdict_would_pass():
    # Of 600 prompts, 10 may break a ceiling of 3%.
    slacks = [standings({"at_most": 0.03}, [1] * count + [0] * (500 - count))[0].slack for count in (0, 4, 7, 14)]
    assert slacks == sorted(slacks, reverse=True) and slacks[1] > 0 > slacks[2]
    assert slacks[1] == pytest.approx(10.5 / 600 - 4 / 500 - 1.28 * 0.08917 * math.sqrt(1 / 500 + 1 / 600), abs=1e-4)


@pytest.mark.parametrize("prompts", [70, 600])
@pytest.mark.parametrize("shares", [(0, 0.04, 0.96, 0, 0), (0, 0.2, 0.7, 0.1, 0), (0.1, 0.2, 0.45, 0.2, 0.05)])
def test_the_slack_foresees_the_limit_of_a_verdict_at_any_spread(prompts, shares):
    samples = np.random.default_rng(0).choice([2.0, 3, 4, 5, 6], (10, prompts), p=shares)
    limits = [Evidence(each, each, each, 0 * each, (0, 12)).limit(-1, 0.05) for each in samples]
    (probed,) = standings({"at_most": 4}, samples.flatten(), prompts, ends=(0, 12))
    noise = 1.28 * samples.std() * math.sqrt(1.1 / prompts)
    assert 4 - probed.mean - probed.slack - noise == pytest.approx(np.mean(limits) - probed.mean, rel=0.12)


def test_a_mean_that_is_within_its_level_says_why_it_is_corrected():
    near, beyond = (str(standings({"at_most": 0.03}, [1] * count + [0] * (500 - count))[0]) for count in (14, 20))
    assert near == "x ≤ 0.03 is at 0.028 (too near its level for the held-out prompts)"
    assert beyond == "x ≤ 0.03 is at 0.04"


def test_a_mean_too_near_its_level_is_corrected_although_no_rollout_breaks_it():
    (near,) = standings({"at_most": 4}, [3] * 10 + [4] * 490, ends=(0, 12))
    assert near.slack < 0 and near.broken == list(range(10, 500))


def test_equal_values_too_near_their_level_are_not_said_to_pass_and_the_other_bounds_are_still_corrected():
    (flat,) = standings({"at_most": 4}, [4] * 500, ends=(0, 12))
    values = np.full(600, 4.0)
    assert Evidence(values, values, values, 0 * values, (0, 12)).limit(-1, 0.05) > 4
    state = landing()
    assert not state.clearly_needs_a_round(Probe([flat, standing(-0.01, "y")]))
    state.advance(Probe([flat, standing(-0.01, "y")]), 100)
    assert state.corrected == {("y", "at_most")}
    line, kept = state.advance(Probe([flat, standing(0.05, "y")]), 106)
    assert "x ≤ 4 is at 4 (too near" in line and "pass" not in line and state.is_hopeless and kept == pytest.approx(0.5)
    (far,) = standings({"at_most": 4}, [3] * 500, ends=(0, 12))
    assert landing().advance(Probe([far]), 100)[0] == "Landing: every bound is likely to pass."


@pytest.mark.parametrize(("main", "at_start", "is_undone"), [(0.2, 1, True), (1.4, 1, False), (2.5, 5, False)])
def test_corrections_are_undone_once_they_halve_the_main_reward_and_take_it_below_its_start(main, at_start, is_undone):
    state = landing()
    state.advance(Probe([standing(-0.1)], MainReward(4, at_start)), 100)
    state.advance(Probe([standing(-0.04)], MainReward(3, at_start)), 106)
    line, kept = state.advance(Probe([standing(0.04)], MainReward(main, at_start)), 112)
    assert (kept, state.first_step, "undone" in line) == ((0, 100, True) if is_undone else (0.75, 106, False))


def test_only_the_slice_and_the_rollouts_that_break_a_share_are_corrected():
    values = [1, 9] * 50 + [1] * 100
    found = standings({"at_most": 5, "share": 0.8, "per": "source"}, values, sources=["a"] * 100 + ["b"] * 100)
    assert [(each.slack < 0, each.broken) for each in found] == [(True, list(range(1, 100, 2))), (False, [])]


@pytest.mark.parametrize(("slack", "share"), [(0.07, 0.5), (0.01, 1)])
def test_the_correction_is_kept_up_to_where_the_last_bound_has_two_errors_of_slack(slack, share):
    state = landing()
    line, kept = state.advance(Probe([standing(-0.01), standing(-0.03, "y"), standing(0.2, "z")]), 100)
    assert "round 1" in line and kept == 1 and (state.last_step, state.broken) == (106, [1, 3])
    assert state.corrected == {("x", "at_most"), ("y", "at_most")}
    _, kept = state.advance(Probe([standing(0.09), standing(slack, "y"), standing(0.1, "z")]), 106)
    assert kept == pytest.approx(share) and not state.is_open and state.corrected is None


@pytest.mark.parametrize(
    ("enough", "probed", "kept"), [(0.1, [0.15], 0.15), (0.2, [0.15, 0.3], 0.3), (0.5, [0.15, 0.3], 0.6)]
)
def test_a_small_share_of_a_correction_is_probed_and_doubled_until_it_is_enough(enough, probed, kept):
    state, asked = landing(), []

    def probe_of_share(share):
        asked.append(share)
        return Probe([standing(0.01 if share >= enough else -0.01)])

    state.advance(Probe([standing(-0.01)]), 100, probe_of_share)
    line, found = state.advance(Probe([standing(0.19)]), 106, probe_of_share)
    assert asked == pytest.approx(probed) and found == pytest.approx(kept) and f"{kept:.0%} of the last" in line


@pytest.mark.parametrize(("main", "slack", "kept"), [(3, 0.01, 0.6), (0.2, 0.01, 0), (3, -0.01, 0)])
def test_a_part_of_a_destructive_correction_is_kept_if_it_passes_and_spares_the_main_reward(main, slack, kept):
    state = landing()
    state.advance(Probe([standing(-0.01)], MainReward(4, 1)), 100)
    line, found = state.advance(
        Probe([standing(0.04)], MainReward(0.1, 1)), 106, lambda _: Probe([standing(slack)], MainReward(main, 1))
    )
    assert found == pytest.approx(kept) and ("undone" in line) == (not kept)


def test_a_very_near_miss_does_not_take_many_probes():
    state, asked = landing(), []
    state.advance(Probe([standing(-1e-6)]), 100)
    whole = Probe([standing(0.1, error=0)])
    assert state.advance(whole, 106, lambda share: asked.append(share) or Probe([standing(-1)]))[1] == 0.5
    assert asked == [0.125, 0.25]


def test_a_bound_that_was_mended_keeps_some_weight_in_the_next_round():
    state = landing()
    state.advance(Probe([standing(-0.01), standing(0.1, "y"), standing(0.1, "z")]), 100)
    state.advance(Probe([standing(0.01), standing(-0.01, "y"), standing(0.1, "z")]), 106)
    assert [state.least_multiplier(name, "at_most") for name in "xyz"] == [1, 3, 0]


@pytest.mark.parametrize(
    ("before", "slack", "is_enough"),
    [(None, -0.03, True), (None, -0.015, False), (None, 0.5, False), (-0.5, -0.5, False)],
)
def test_half_of_a_probe_begins_a_round_on_a_clear_miss_and_never_ends_the_landing(before, slack, is_enough):
    state = landing()
    if before:
        state.advance(Probe([standing(before)]), 100)
    unchanged = state.state_dict()
    assert state.clearly_needs_a_round(Probe([standing(slack)])) == is_enough and state.state_dict() == unchanged


def test_one_probe_is_all_where_nothing_needs_correcting():
    state = landing()
    assert state.advance(Probe([standing(0.01)]), 100) == ("Landing: every bound is likely to pass.", 1)
    assert (state.probes, state.rounds, state.is_open) == (1, 0, False)


@pytest.mark.parametrize(("after", "kept"), [(-0.49, 1), (-0.6, 0)])
def test_a_bound_that_no_round_can_reach_ends_it_and_a_useless_round_is_undone(after, kept):
    state = landing()
    state.advance(Probe([standing(-0.5)]), 100)
    line, found = state.advance(Probe([standing(after)]), 106)
    assert "no further round would mend" in line and found == kept and state.is_hopeless and state.rounds == 1


@pytest.mark.parametrize(("after", "rate"), [(-0.04, 0.2), (-0.08, 0.4)])
def test_a_round_that_has_not_got_halfway_doubles_the_rate(after, rate):
    state = landing()
    for step, slack in ((100, -0.1), (106, after)):
        state.advance(Probe([standing(slack)]), step)
    assert (state.rounds, state.rate_factor) == (2, rate)


def test_a_last_round_that_did_not_help_is_not_said_to_rule_out_more():
    state = landing(1)
    state.advance(Probe([standing(-0.01)]), 100)
    line, kept = state.advance(Probe([standing(-0.02)]), 106)
    assert line.endswith("and no round is left. The last round did not help, and is undone.") and kept == 0


@pytest.mark.parametrize("is_within", [False, True])
def test_a_bound_within_its_level_gets_every_round(is_within):
    state = landing()
    for step in (100, 106, 112):
        state.advance(Probe([standing(-0.05)._replace(is_within=is_within)]), step)
    assert (state.rounds, state.is_open) == ((3, True) if is_within else (2, False))


def test_more_rounds_or_more_steps_land_again():
    state = landing(1)
    state.advance(Probe([standing(-0.02)]), 100)
    assert "no round is left" in state.advance(Probe([standing(-0.01)]), 106)[0]
    state.start(100, 1, {})
    assert not state.is_open
    state.start(100, 4, {})
    assert "round 2" in state.advance(Probe([standing(-0.01)]), 106)[0] and state.rate_factor == 0.4
    state.start(200, 4, {})
    assert (state.rounds, state.is_open) == (0, True)


@pytest.mark.parametrize(
    ("live_groups", "rise", "went_back", "weight", "cap"),
    [
        (8, 0, False, None, 50**0.25),  # by the run's progress alone
        (8, 1, False, None, 50**0.5),
        (8, 1, True, None, 50**0.25),
        (8, -1, False, None, 50**0.25),
        (2, 0, False, None, 50**0.25**2),
        (2, 1.6, False, None, 50**0.8**5),  # a skill that is learnt seldom varies either
        (8, 0, False, 4, 4),
        (8, 1, True, 4, 50**0.25),
    ],
)
def test_the_bounds_wait_until_the_main_reward_varies_and_has_risen(live_groups, rise, went_back, weight, cap):
    goals = {"long": {"at_most": 4} | ({"weight": weight} if weight else {}), "wrong": {"at_most": 0.01}}
    controller = GoalController(goals, ["main", "long", "wrong"])
    if went_back:
        controller.main_skill.go_back(0)
    main = torch.tensor([[float(group < live_groups), 0, 0, 0] for group in range(8)]).flatten()
    pulls = []
    for step in range(80):
        risen = main + rise * main.std(correction=0) * (step >= 5)
        rewards = torch.stack([risen, torch.arange(32.0) % 3 + 10, torch.arange(32.0) % 2], 1)
        controller.main_skill.observe(controller.names, rewards, torch.tensor([1.0, 0, 0]), 4)
        pulls.append(float(-controller.update(rewards, step, max_steps=80)[1:].sum()))
    assert pulls[20] == pytest.approx(cap, rel=0.06) and pulls[-1] > 10


@pytest.mark.parametrize(
    ("end", "weight", "has_collapsed"), [(0, 1, True), (1, 1, False), (1, -1, True), (0, -1, False)]
)
def test_a_flat_main_reward_has_collapsed_only_where_it_is_worse_than_at_first(end, weight, has_collapsed):
    skill, weights = MainSkill(), torch.tensor([float(weight)])
    for _ in range(5):
        skill.observe(["main"], torch.tensor([1.0, 0, 0, 0] * 8)[:, None], weights, 4)
    seen = []
    for _ in range(6):
        skill.observe(["main"], torch.full((32, 1), float(end)), weights, 4)
        seen.append(skill.has_collapsed)
    assert seen == [False] * 5 + [has_collapsed]


@pytest.mark.parametrize(("groups", "batches"), [(8, 6), (4, 6), (1, 24)])
def test_a_fall_takes_several_low_batches_in_a_row_and_enough_groups(groups, batches):
    skill, seen = MainSkill(), []
    for best in [4.0] * 5 + [1.0] * (batches - 1) + [3.0] + [1.0] * batches:
        skill.observe(["main"], torch.tensor([best, 0, 0, 0] * groups)[:, None], torch.ones(1), 4)
        seen.append(skill.has_fallen)
    assert seen[-1] and not any(seen[:-1]) and not skill.has_collapsed


def test_in_a_round_a_bound_that_is_far_inside_lets_go_and_the_chosen_prompts_raise_no_weight():
    controller = GoalController({"b": {"at_most": 4}}, ["a", "b"], margin=0)

    def weight(low, high):
        return controller.update(torch.tensor([[0.0, low], [0.0, high]] * 16))[1].item()

    assert weight(3, 5) == 0
    controller.landing = Landing(100, [], 3, 1, slacks=[["b", "at_most", -1]], ever_corrected=[["b", "at_most"]])
    assert [weight(3, 5), weight(8, 9), weight(3, 4.5), weight(2, 3)] == pytest.approx([-3, -3, -1.75, 0])
    assert controller.bound_states["b", "at_most"].integral == 0


@pytest.mark.parametrize("zero", [0, -1, 100])
@pytest.mark.parametrize(
    ("before", "after", "has_fallen"), [(0.4, 0, True), (0.4, 0.3, False), (1, 0.6, False), (1, 0.4, True)]
)
def test_a_fall_does_not_depend_on_where_a_rewards_zero_is(zero, before, after, has_fallen):
    skill = MainSkill()
    for share in [before] * 5 + [after] * 6:
        skill.observe(["main"], zero + (torch.arange(40) < 40 * share).double()[:, None], torch.ones(1), 4)
    assert skill.has_fallen == has_fallen


@pytest.mark.parametrize(("style", "weights"), [(-3, range(20)), (3, range(20, 0, -1))])
def test_a_weight_that_changes_is_neither_a_fall_nor_a_rise(style, weights):
    skill, rewards = MainSkill(), torch.tensor([[1.0, style], [0, style], [0, math.nan], [0, style]] * 8).double()
    for weight in weights:
        skill.observe(["main", "style"], rewards, torch.tensor([1.0, weight]), 4)
        assert (skill.rise, skill.low_batches, skill.is_below_start) == (0, 0, False)


def test_other_goals_land_again_and_drop_the_earlier_outcome():
    state, seen = Landing(), []
    for level in (3, 3, 0.8):
        state.start(100, 3, parse_goals({"x": {"at_most": level}}))
        seen.append((state.is_open, bool(state.outcome)))
        state.advance(Probe([standing(0.01)]), 100)
    assert seen == [(True, False), (False, True), (True, False)]
