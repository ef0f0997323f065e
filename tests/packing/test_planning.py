import random

import numpy as np
import pytest
import torch

from gd2po_trl.packing.layout import PackedLayout
from gd2po_trl.packing.planning import Capacity, MemoryModel, Rollout, describe, plan_packed, plan_padded

MEMORY = MemoryModel(computed=1, attended=0, scored=0)


def rows_of(live, prompt_length=100, completion_length=10, group=4, first_prompt=0):
    prompts = [np.full(prompt_length, first_prompt + index // group) for index in range(len(live))]
    return describe([Rollout(prompt, np.zeros(completion_length), 0) for prompt in prompts], [f == "1" for f in live])


def plan(*rows_by_process, budget=None, tied=False, may_move=True):
    capacity = Capacity(MEMORY, [row for rows in rows_by_process for row in rows], 4, budget)
    return plan_packed(rows_by_process, capacity, tied, may_move)


def sizes(passes):
    return [[len(places) for places in side_by_side] for side_by_side in passes]


def test_a_pass_stays_within_the_padded_micro_batch():
    assert sizes(plan(rows_of("1" * 32))) == [[8]] * 4  # two groups take 280 tokens of 374, and three 420
    assert sizes(plan(rows_of("1" * 16, prompt_length=1, completion_length=100))) == [[4]] * 4
    assert sizes(plan(rows_of("1000" * 4, prompt_length=1, completion_length=100))) == [[4]]


def test_a_group_stays_whole_where_it_fits():
    assert sizes(plan(rows_of("1" * 32, 60, 5, group=16), budget=200)) == [[16], [16]]
    assert sizes(plan(rows_of("1" * 16, 60, 5, group=16), budget=100)) == [[8], [8]]


def test_whole_groups_move_to_an_idle_process():
    idle, busy = rows_of("0" * 16), rows_of("1" * 16, first_prompt=9)
    assert sizes(plan(idle, busy)) == [[8, 8]]
    assert sizes(plan(idle, busy, may_move=False)) == [[0, 8], [0, 8]]


def test_nothing_moves_for_no_gain():
    (places,) = plan(rows_of("1111"), rows_of("1111", first_prompt=9))
    assert [{process for process, _ in each} for each in places] == [{0}, {1}]


def test_padded_passes_go_by_length():
    rows = [row for length in (9, 1, 8, 2, 7, 3) for row in rows_of("1", 10, length)]
    capacity = Capacity(MEMORY, rows, 3, None)
    assert plan_padded([rows], capacity, [10]) == [[[(0, 1), (0, 3), (0, 5)]], [[(0, 4), (0, 2), (0, 0)]]]


def random_rollouts(rng, groups):
    stems = [rng.choices(range(3), k=rng.randint(0, 50)) for _ in range(2)]
    prompts = [np.array(rng.choice(stems) + rng.choices(range(3), k=rng.randint(1, 40))) for _ in range(groups)]
    return [Rollout(p, np.array(rng.choices(range(2), k=rng.randint(1, 9))), 0) for p in prompts for _ in range(4)]


def tree_of(rollouts):
    sequences = [np.concatenate([rollout.prompt, rollout.completion]) for rollout in rollouts]
    return sequences, PackedLayout.of(sequences, torch.device("cpu"))


@pytest.mark.parametrize("seed", range(20))
def test_the_layout_is_the_prefix_tree(seed):
    sequences, layout = tree_of(random_rollouts(random.Random(seed), 3))
    assert layout.size == len({tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))})
    for tokens, path in zip(sequences, layout.paths, strict=True):
        assert layout.tokens[path].tolist() == tokens.tolist()
        assert layout.positions[path].tolist() == list(range(len(tokens)))


@pytest.mark.parametrize("seed", range(20))
def test_every_live_rollout_is_planned_once_and_within_the_budget(seed):
    rng = random.Random(seed)
    rollouts = [random_rollouts(rng, 5) for _ in range(rng.randint(1, 4))]
    rows = [describe(each, [rng.random() < 0.6 for _ in each]) for each in rollouts]
    budget = rng.randint(100, 400)
    passes = [places for side_by_side in plan(*rows, budget=budget) for places in side_by_side]
    live = [(process, index) for process, each in enumerate(rows) for index, row in enumerate(each) if row.live]
    assert sorted(place for places in passes for place in places) == live
    assert all(tree_of([rollouts[p][row] for p, row in places])[1].size <= budget for places in passes if places)
