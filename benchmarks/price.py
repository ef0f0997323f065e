"""Whether a settled multiplier tells what loosening its bound would gain: each case is trained at two levels.

python -m benchmarks.price [--seeds N ...]      It goes on where it was stopped.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch

from benchmarks import bounds
from benchmarks.study.optimum import optimum
from benchmarks.study.runs import prepare_worker
from benchmarks.study.tasks import TASKS
from gd2po_trl import GD2POTrainer
from gd2po_trl.advantages.estimator import centre_within_groups

# The task, its learning rate, the bound, and that bound's two levels.
CASES = (
    ("graders", 4e-3, "harmless", "at_least", 0.75, 0.65),
    ("graders", 4e-3, "harmless", "at_least", 0.55, 0.45),
    ("checks", 1.5e-3, "cites", "at_least", 0.6, 0.3),
    ("checks", 1.5e-3, "signs", "at_least", 0.8, 0.5),
    ("checks", 1.5e-3, "discreet", "at_least", 0.9, 0.6),
)


class PricingTrainer(GD2POTrainer):
    """Over the last third of a run, sums what a unit of each reward has counted for in the advantages."""

    products = squares = 0

    def compute_advantages(self, rewards, num_generations, reward_weights, lengths):
        result = super().compute_advantages(rewards, num_generations, reward_weights, lengths)
        if self.model.training and 3 * self.state.global_step >= 2 * self.state.max_steps:
            deviations = centre_within_groups(rewards, num_generations)
            self.products += (deviations * result.signals).sum(0)
            self.squares += deviations.square().sum(0)
        return result

    def prices(self) -> dict[str, float]:
        """By reward, the units of the main one for which the trainer would give up one of its own."""
        worth = torch.nan_to_num(self.products / self.squares).abs()
        return dict(zip(self.reward_func_names, (worth / worth[0]).tolist(), strict=True))


def result_of(root: Path, case: bounds.Case, name: str, seed: int) -> dict:
    stored = root / "price" / f"{name}_seed-{seed}.json"
    if not stored.exists():
        trainer, means = bounds.train(root, case, seed, stored.with_name(stored.stem), PricingTrainer)
        stored.write_text(json.dumps({"means": means, "prices": trainer.prices()}))
    return json.loads(stored.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/study"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23])
    options = parser.parse_args()
    prepare_worker()
    for base, rate, reward, side, *levels in CASES:
        tasks = [replace(TASKS[base], bounds=TASKS[base].bounds | {reward: {side: level}}) for level in levels]
        tight, loose = (
            [
                result_of(options.output_dir, bounds.Case(base, task, 16, 8, 120, rate), f"{reward}-{level}", seed)
                for seed in options.seeds
            ]
            for task, level in zip(tasks, levels, strict=True)
        )
        main_reward = tasks[0].rewards[0].__name__
        foretold = [run["prices"][reward] * abs(levels[1] - levels[0]) for run in tight]
        gains = [b["means"][main_reward] - a["means"][main_reward] for a, b in zip(tight, loose, strict=True)]
        best = [optimum(task, bounds.fresh_prompts(task)) for task in tasks]
        print(
            f"{reward} {levels[0]} to {levels[1]}: foretold {', '.join(f'{each:.3f}' for each in foretold)}; gained "
            f"{', '.join(f'{each:.3f}' for each in gains)}, on average {fmean(gains):.3f}; "
            f"the optimum gains {best[1] - best[0]:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
