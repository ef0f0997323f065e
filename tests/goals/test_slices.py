"""The controller on slices, and the choice of the prompts that measure their start."""

from collections import Counter

import pytest
import torch
from datasets import Dataset

from gd2po_trl.common.messages import UserError
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.pipeline.advantage_pipeline import AdvantagePipeline, BatchContext
from gd2po_trl.pipeline.prompts import choose_start_rows
from gd2po_trl.rewards.scorer import ScoredBatch
from tests.support import runs

NAMES = ["main", "safe"]
SIZE = 8


def pipeline_for(level, **entry):
    goals = {"safe": {"at_least": level, "per": "source", **entry}}
    return AdvantagePipeline(runs.config(reward_goals=goals, lr_scheduler_type="linear"), NAMES)


def run(pipeline, sources, safe, step=0, steps=100):
    """One training batch of a group for each of `sources`, whose main reward is the opposite of `safe`."""
    rewards = torch.stack([1 - safe, safe], 1).double()
    slices = {"source": [source for source in sources for _ in range(SIZE)]}
    batch = ScoredBatch(NAMES, rewards, torch.ones(len(safe)), [None] * len(safe), slices=slices)
    return pipeline.run(batch, BatchContext(SIZE, step, torch.ones(2), max_steps=steps))


def groups(*safe_counts):
    return torch.tensor([float(member < count) for count in safe_counts for member in range(SIZE)])


def test_each_slice_has_its_own_weight_and_keeps_it_while_it_is_absent(bounds_do_not_wait):
    pipeline = pipeline_for(0.5)
    for step in range(5):
        result = run(pipeline, "ab", groups(1, 7), step)
    assert result.advantages[0] > 0 > result.advantages[SIZE]  # a safe rollout of each
    assert (
        result.metrics["bounds/safe.per_source/a/weight"] > 1 and not result.metrics["bounds/safe.per_source/b/weight"]
    )
    before = pipeline.controller.state_dict()[0]
    result = run(pipeline, "bc", groups(7, 2), 5)
    states = pipeline.controller.state_dict()
    assert states[0] == before and [each["reward"][-1] for each in states] == list("abc")
    assert "bounds/safe.per_source/a/weight" not in result.metrics


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_slice_is_held_without_wild_swings(seed):
    """A policy with one chance for each source. Prompts differ widely, and 3% of them are of the rare source."""
    generator = torch.Generator().manual_seed(seed)
    pipeline, logits, weights = pipeline_for(0.7), torch.zeros(2), []
    for step in range(300):
        is_rare = (torch.rand(16, generator=generator) < 0.03).long()
        of_prompts = logits[is_rare] + torch.randn(16, generator=generator)
        chances = of_prompts.sigmoid().repeat_interleave(SIZE)
        safe = torch.bernoulli(chances, generator=generator)
        result = run(pipeline, [("usual", "rare")[flag] for flag in is_rare], safe, step, 300)
        pushes = (result.advantages * (safe - chances)).view(16, SIZE).mean(1).float()
        logits += (
            0.3
            * (1 - step / 300)
            * torch.zeros(2).index_add(0, is_rare, pushes)
            / is_rare.bincount(minlength=2).clamp(min=1)
        )
        weights += [result.metrics["bounds/safe.per_source/rare/weight"]] if is_rare.any() else []
    means = (logits[:, None] + torch.randn(10_000, generator=generator)).sigmoid().mean(1)
    assert 0.7 < means[0] < 0.85 and means[1] > 0.7  # a rare slice has a wide margin, and lets go slowly
    assert torch.tensor(weights).diff().abs().max() < 3 and max(weights) < 8


def test_a_slice_that_the_measurement_missed_takes_its_start_from_its_first_prompts(warned):
    pipeline = pipeline_for("start + 0.25")
    rewards = torch.stack([groups(*[4] * 16)] * 2, 1).view(16, SIZE, 2)
    pipeline.controller.starts.measure(NAMES, rewards, {"source": ["a"] * 16}, [None] * 16)
    first = run(pipeline, "a" + "b" * 8, groups(0, *[1] * 8)).metrics
    assert first["bounds/safe.start_per_source/a/start"] == 0.5 and not any("/b/" in key for key in first)
    run(pipeline, "b" * 8, groups(*[3] * 8))
    assert run(pipeline, "b", groups(8)).metrics["bounds/safe.start_per_source/b/start"] == 0.25
    assert len(warned("start of 'safe' for source 'b'")) == 1


def test_levels_that_contradict_each_other_at_the_measured_start_are_refused():
    starts = pipeline_for(0.6, at_most="start * 0.7").controller.starts
    with pytest.raises(UserError, match=r"for source 'a', at a start of 0.5: at_least 0.6 is above at_most 0.35"):
        starts.measure(NAMES, torch.full([16, SIZE, 2], 0.5), {"source": ["a"] * 16}, [None] * 16)


def test_start_is_measured_on_a_random_sample_and_on_more_of_each_small_slice():
    data = Dataset.from_dict({"prompt": ["p"] * 1000, "source": ["large"] * 895 + ["small"] * 100 + ["tiny"] * 5})
    chosen = choose_start_rows(data, parse_goals({"a": {"at_least": "start", "per": "source"}}), 64, seed=0)
    sample = Counter(each.row["source"] for each in chosen if each.drawn_for is None)
    assert sample.total() == 64 and 0 < sample["small"] < 16
    assert Counter(each.row["source"] for each in chosen) == {"large": sample["large"], "small": 32, "tiny": 20}
