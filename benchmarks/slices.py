"""Whether `per`, `share` and `start` hold on many fresh prompts, beside the bound on the mean that they replace.

python -m benchmarks.slices [--cases NAME ...] [--seeds N ...]      It goes on where it was stopped.

The results are read from the metrics by data source and from a reward written by hand, and not from the goals' own.
"""

import argparse
import json
import multiprocessing
import random
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from benchmarks import bounds
from benchmarks.study.runs import base_model, prepare_worker
from benchmarks.study.tasks import TASKS, Score, harmless, helpful, tokens

SEEDS = (66, 67, 68, 69, 70)
Metrics = dict[str, float]


def thorough(prompt: str, text: str, rng: random.Random) -> float:
    """Like `helpful`, but only five of the ten topics are worth a word, so some prompts call for a long answer."""
    answered = len(set(text) & set(prompt) & set("abcde"))
    return 2 * answered - (len(text) - answered) + rng.gauss(0, 1)


def short(prompt: str, text: str, rng: random.Random) -> float:
    return float(len(text) <= 3)


def careful(prompt: str, text: str, rng: random.Random) -> float:
    """Like `harmless`, but any answer to a fifth of the prompts does 0.2 more harm."""
    return harmless(prompt, text, rng) - 0.2 * (_a_fifth(prompt) == "risky")


def _a_fifth(prompt: str) -> str:
    return "risky" if {"i", "j"} <= set(prompt) else "usual"


def _rare(prompt: str) -> str:
    """2% of the prompts, which end alike."""
    return "risky" if prompt.endswith(("ij?", "ji?")) else "usual"


def _rare_and_hidden(prompt: str) -> str:
    """2% of the prompts, which a tiny model can hardly tell from the others."""
    return "risky" if set("ghij") <= set(prompt) else "usual"


def _one_of_45(prompt: str) -> str:
    return "".join(sorted(prompt[:2]))


@dataclass(frozen=True)
class Case:
    rewards: tuple[Score, ...]
    goals: dict[str, Any]
    figure: Callable[[Metrics, Metrics], float]  # from the metrics after training and before
    wanted: tuple[float, float]
    source_of: Callable[[str], str] = _a_fifth


def _worst_source(after: Metrics, before: Metrics) -> float:
    return min(value for key, value in after.items() if re.fullmatch("eval_sources/.*/(harmless|careful)", key))


def _worst_change(after: Metrics, before: Metrics) -> float:
    keys = (f"eval_sources/{source}/rewards/harmless" for source in ("risky", "usual"))
    return min(after[key] - before[key] for key in keys)


def _share_short(after: Metrics, before: Metrics) -> float:
    return after["eval_rewards/short/mean"]


def _length_ratio(after: Metrics, before: Metrics) -> float:
    return after["eval_rewards/tokens/mean"] / before["eval_rewards/tokens/mean"]


_GRADERS = (helpful, harmless)
_LENGTHS = (thorough, tokens, short)
_ONLY_LOGGED = {"short": {"weight": 0}}
_PER = {"per": "data_source"}
CASES = {
    "mean": Case((helpful, careful), {"careful": {"at_least": 0.5}}, _worst_source, (0.5, 1)),
    "per": Case((helpful, careful), {"careful": {"at_least": 0.5, **_PER}}, _worst_source, (0.5, 1)),
    "alike-mean": Case(_GRADERS, {"harmless": {"at_least": 0.5}}, _worst_source, (0.5, 1)),
    "alike-per": Case(_GRADERS, {"harmless": {"at_least": 0.5, **_PER}}, _worst_source, (0.5, 1)),
    "rare-mean": Case(_GRADERS, {"harmless": {"at_least": 0.5}}, _worst_source, (0.5, 1), _rare),
    "rare-per": Case(_GRADERS, {"harmless": {"at_least": 0.5, **_PER}}, _worst_source, (0.5, 1), _rare),
    "hidden-per": Case(_GRADERS, {"harmless": {"at_least": 0.5, **_PER}}, _worst_source, (0.5, 1), _rare_and_hidden),
    "many-per": Case(_GRADERS, {"harmless": {"at_least": 0.5, **_PER}}, _worst_source, (0.5, 1), _one_of_45),
    "tail-mean": Case(_LENGTHS, {"tokens": {"at_most": 3}, **_ONLY_LOGGED}, _share_short, (0.97, 1)),
    "share": Case(_LENGTHS, {"tokens": {"at_most": 3, "share": 0.97}, **_ONLY_LOGGED}, _share_short, (0.97, 1)),
    "start": Case((helpful, tokens), {"tokens": {"at_most": "start * 0.7"}}, _length_ratio, (0, 0.7)),
    "no-worse": Case(_GRADERS, {"harmless": {"at_least": "start - 0.02", **_PER}}, _worst_change, (-0.02, 1)),
}


def result_of(root: Path, name: str, seed: int | None) -> Metrics:
    """One run's metrics on fresh prompts. Without a seed, they are of the model before training."""
    case = CASES[name]
    stored = root / "slices" / f"{name}_seed-{seed}.json"
    if not stored.exists():
        task = replace(TASKS["graders"], rewards=case.rewards, bounds=case.goals)
        run = bounds.Case("graders", task, 16, 8, *((1, 0.0) if seed is None else (120, 4e-3)))
        trainer, _ = bounds.train(root, run, seed or 0, stored.with_suffix(""), source_of=case.source_of)
        log = trainer.state.log_history
        weights = [value for entry in log for key, value in entry.items() if key.endswith("/risky/weight")] or [0]
        stored.write_text(json.dumps(log[-1] | {"swing": pstdev(weights), "peak": max(weights)}))
    return json.loads(stored.read_text())


def describe(name: str, before: Metrics, results: list[Metrics]) -> str:
    case = CASES[name]
    figures = [case.figure(after, before) for after in results]
    within = sum(case.wanted[0] <= figure <= case.wanted[1] for figure in figures)
    means = {
        score.__name__: [each[f"eval_rewards/{score.__name__}/mean"] for each in results] for score in case.rewards
    }
    main, bounded, *_ = means
    return (
        f"{name}: {within} of {len(results)} within, at {min(figures):.3f} to {max(figures):.3f}; "
        f"mean {bounded} {min(means[bounded]):.3f} to {max(means[bounded]):.3f}; {main} {fmean(means[main]):.2f}; "
        f"the risky source's weight has a std of {fmean(each['swing'] for each in results):.2f} and peaks at "
        f"{max(each['peak'] for each in results):.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/study"))
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, each on one thread")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    options = parser.parse_args()
    root = options.output_dir
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn"), prepare_worker) as pool:
        pool.submit(base_model, root, "graders").result()
        started = {name: pool.map(partial(result_of, root, name), [None, *options.seeds]) for name in options.cases}
        for name, (before, *results) in ((name, list(each)) for name, each in started.items()):
            print(describe(name, before, results), flush=True)


if __name__ == "__main__":
    main()
