"""The study takes an hour, so this checks only what its conclusions rest on."""

import random

import pytest

from benchmarks.study import plan
from benchmarks.study.base_models import prompt_splits
from benchmarks.study.optimum import optimum
from benchmarks.study.tasks import TASKS, boxed, correct


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_no_prompt_is_in_two_splits_and_the_search_has_nine_weightings(task):
    prompts = [prompt for split in prompt_splits(task, plan.HELD_OUT_PROMPTS).values() for prompt in split]
    assert len(set(prompts)) == len(prompts) > 4 * plan.HELD_OUT_PROMPTS
    assert len(set(task.weightings)) == 9 and {len(each) for each in task.weightings} == {len(task.bounds)}
    assert list(task.bounds) == [score.__name__ for score in task.rewards[1:]]


@pytest.mark.parametrize(
    ("text", "expected"), [("31=[1]", (1, 1)), ("=1", (1, 0)), ("1=[2]", (0, 1)), ("1", (0, 0)), ("=[01234]", (0, 0))]
)
def test_only_one_right_answer_counts(text, expected):
    assert tuple(score("1230000?", text, random.Random(0)) for score in (correct, boxed)) == expected


def test_the_bounds_come_before_the_main_reward():
    def score(right, tokens):
        return plan.score(TASKS["reasoning"], {"correct": right, "boxed": 0.9, "tokens": tokens})

    assert score(0.6, 7.5) > score(0.5, 3) > score(0.9, 7.51) > score(1, 8)


def test_the_optimum_by_hand():
    """Each topic is worth 2, and a harm of 0.25 is allowed: e and f use it up, and h fits five times in six."""
    assert optimum(TASKS["graders"], ["abefg?"]) == pytest.approx(2 * 4)
    assert optimum(TASKS["graders"], ["abchj?"]) == pytest.approx(2 * (3 + 5 / 6))
