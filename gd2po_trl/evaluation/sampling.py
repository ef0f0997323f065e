"""Samples rollouts from a recipe's model, and writes them as a table. Trains nothing."""

import json
from itertools import islice
from pathlib import Path

from tqdm.auto import tqdm

from gd2po_trl.data.splits import load_splits
from gd2po_trl.evaluation.recipe_rollouts import RecipeRollouts
from gd2po_trl.formats import without_nan
from gd2po_trl.recipe.settings import Recipe
from gd2po_trl.rewards.types import RewardFunc
from gd2po_trl.runs.logged_rollouts import FAILED_REWARDS

_ROLLOUTS_A_BATCH = 16


def sample_rollouts(recipe: Recipe, rewards: list[RewardFunc], num_prompts: int, path: Path) -> list[str]:
    """Write scored rollouts of `num_prompts` training prompts to `path`, and return the rewards' names."""
    size = recipe.args.num_generations
    training, _ = load_splits(recipe.data, train=True, evaluation=False)
    assert training is not None
    rollouts = RecipeRollouts(recipe, rewards, None, size * max(1, _ROLLOUTS_A_BATCH // size), is_random=True)
    prompts = list(islice(rollouts.usable(training, "training data").shuffle(seed=recipe.args.seed), num_prompts))
    rows = [row for row in prompts for _ in range(size)]
    decoded = rollouts.decoder.decode(rollouts.tokenize(rows), [rollouts.budget] * len(rows))
    tokens = [ids for _, ids in sorted(tqdm(decoded, "Sampling", total=len(rows)))]
    scores, unscored, _ = rollouts.score(rows, tokens, "sampling")
    with path.open("w", encoding="utf-8") as file:
        for index, (row, ids, values) in enumerate(zip(rows, tokens, scores.tolist(), strict=True)):
            record = {"group": index // size, "prompt": row["prompt"], "completion": rollouts.decoder.text(ids)}
            record.update(zip(rollouts.rewards.names, without_nan(values), strict=True))
            print(json.dumps({**record, FAILED_REWARDS: unscored[index]}), file=file)
    return rollouts.rewards.names
