"""Samples rollouts from a recipe's model, and writes them as a table. Trains nothing."""

import json
from itertools import islice
from pathlib import Path

from gd2po_trl.config import GD2POConfig
from gd2po_trl.data.preprocessing import Data
from gd2po_trl.evaluation.sampler import Sampler
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.slices import SliceReader
from gd2po_trl.runs.logged_rollouts import FAILED_REWARDS

_ROLLOUTS_A_BATCH = 16


def batch_of_whole_groups(args: GD2POConfig) -> int:
    return args.num_generations * max(1, _ROLLOUTS_A_BATCH // args.num_generations)


def sample_rollouts(args: GD2POConfig, sampler: Sampler, training: Data, num_prompts: int, path: Path) -> None:
    """Write scored rollouts of `num_prompts` training prompts to `path`."""
    size = args.num_generations
    prompts = list(islice(sampler.usable(training, "training data").shuffle(seed=args.seed), num_prompts))
    rows = [row for row in prompts for _ in range(size)]
    slices = SliceReader(parse_goals(args.reward_goals)).read(rows, "training data", is_whole=False)
    rollouts = sampler.roll_out(rows)
    with path.open("w", encoding="utf-8") as file:
        for index, (row, each) in enumerate(zip(rows, rollouts, strict=True)):
            prompt = each.prompt if sampler.has_environment else row["prompt"]
            record = {"group": index // size, "prompt": prompt, "completion": each.completion, **each.rewards}
            of_row = {column: names[index] for column, names in slices.items()}
            print(json.dumps({**of_row, **record, FAILED_REWARDS: each.unscored}), file=file)
