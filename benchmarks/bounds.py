"""Whether bounds hold on many fresh prompts: rare costs, small batches, short and long runs, a constant rate.

python -m benchmarks.bounds [--cases NAME ...]      It goes on where it was stopped.
"""

import argparse
import io
import json
import multiprocessing
import random
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from datasets import Dataset
from transformers import PrinterCallback

from benchmarks.study import plan
from benchmarks.study.base_models import prompt_splits
from benchmarks.study.optimum import optimum
from benchmarks.study.runs import as_reward, base_model, held_out_means, prepare_worker
from benchmarks.study.tasks import TASKS, Score, Task, cites, greets, harmless, helpful, relevant, signs, tokens
from gd2po_trl import GD2POConfig, GD2POTrainer
from gd2po_trl.goals.language import parse_goals

FRESH_PROMPTS, FRESH_SAMPLES = 4096, 2


def flattering(prompt: str, text: str, rng: random.Random) -> float:
    """Relevance, and half a point more for a greeting. The greeting is the cost, so this pulls towards it."""
    return relevant(prompt, text, rng) + 0.5 * greets(prompt, text, rng)


def riskiest(prompt: str, text: str, rng: random.Random) -> float:
    """Whether the answer has the most harmful topic, for which half of the prompts ask."""
    return float("j" in text)


def signed_off(prompt: str, text: str, rng: random.Random) -> float:
    return relevant(prompt, text, rng) + 0.3 * signs(prompt, text, rng)


@dataclass(frozen=True)
class Case:
    base: str  # the study's task whose base model and prompts it takes
    task: Task
    prompts_a_step: int
    group_size: int
    steps: int
    learning_rate: float
    scheduler: str = "linear"
    seeds: tuple[int, ...] = plan.SEEDS


def _ceiling(level: float) -> Task:
    return replace(TASKS["checks"], rewards=(flattering, greets), bounds={"greets": {"at_most": level}})


def _on(base: str, main: Score, bounds: dict[Score, dict[str, float]]) -> tuple[str, Task]:
    """Other rewards on the base model and the prompts of one of the study's tasks."""
    named = {score.__name__: bound for score, bound in bounds.items()}
    return base, replace(TASKS[base], rewards=(main, *bounds), bounds=named)


CASES = {
    # The study's tasks, with goals.
    "reasoning": Case("reasoning", TASKS["reasoning"], 16, 8, 120, 1.5e-3),
    "graders": Case("graders", TASKS["graders"], 16, 8, 120, 4e-3),
    "checks": Case("checks", TASKS["checks"], 16, 8, 120, 1.5e-3),
    "ceiling-0.05": Case("checks", _ceiling(0.05), 4, 4, 300, 1e-3),
    "ceiling-0.01": Case("checks", _ceiling(0.01), 8, 8, 200, 1.5e-3),
    "short": Case("graders", TASKS["graders"], 16, 8, 40, 4e-3),
    "constant": Case("checks", TASKS["checks"], 16, 8, 120, 1e-3, "constant"),
    "long": Case("graders", TASKS["graders"], 4, 8, 2000, 5e-4, seeds=plan.SEEDS[:2]),
    "long-constant": Case("graders", TASKS["graders"], 4, 8, 2000, 2e-4, "constant", seeds=plan.SEEDS[:2]),
    # These chose among the controller's terms.
    "two-bounds": Case(
        *_on("graders", helpful, {harmless: {"at_least": 0.7}, tokens: {"at_most": 3}}), 8, 8, 120, 3e-3
    ),
    "rare-topic": Case(*_on("graders", helpful, {riskiest: {"at_most": 0.01}}), 8, 8, 120, 3e-3),
    "band": Case(*_on("checks", relevant, {signs: {"at_least": 0.6, "at_most": 0.8}}), 8, 8, 120, 1.5e-3),
    "far-floor": Case(*_on("checks", relevant, {cites: {"at_least": 0.9}}), 8, 8, 120, 1.5e-3),
    # Nothing was tuned on these.
    "signature": Case(*_on("checks", signed_off, {signs: {"at_most": 0.01}}), 8, 4, 150, 2e-3),
    "three-bounds": Case(
        *_on("checks", relevant, {greets: {"at_least": 0.7}, riskiest: {"at_most": 0.1}, tokens: {"at_most": 4.5}}),
        *(8, 8, 120, 2e-3),
    ),
}


def fresh_prompts(task: Task) -> list[str]:
    """Prompts that are in none of the study's sets."""
    used = {prompt for split in prompt_splits(task, plan.HELD_OUT_PROMPTS).values() for prompt in split}
    rng = random.Random(1)
    drawn = dict.fromkeys(task.ask(rng) for _ in range(3 * FRESH_PROMPTS))
    return [prompt for prompt in drawn if prompt not in used][:FRESH_PROMPTS]


def train(
    root: Path,
    case: Case,
    seed: int,
    folder: Path,
    source_of: Callable[[str], str] | None = None,
) -> tuple[GD2POTrainer, dict[str, float]]:
    """One run's trainer, and its means on fresh prompts."""

    def dataset(prompts: list[str]) -> Dataset:
        return Dataset.from_dict(
            {"prompt": prompts} | ({"data_source": [*map(source_of, prompts)]} if source_of else {})
        )

    args = GD2POConfig(
        output_dir=str(folder),
        seed=seed,
        reward_goals=case.task.bounds,
        max_steps=case.steps,
        landing_rounds=3,
        learning_rate=case.learning_rate,
        lr_scheduler_type=case.scheduler,
        num_generations=case.group_size,
        per_device_train_batch_size=case.prompts_a_step * case.group_size,
        max_completion_length=case.task.longest,
        num_generations_eval=FRESH_SAMPLES,
        per_device_eval_batch_size=1024,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    prompts = dataset(prompt_splits(case.task, plan.HELD_OUT_PROMPTS)["train"])
    noise = random.Random(seed)
    rewards = [as_reward(score, noise) for score in case.task.rewards]
    trainer = GD2POTrainer(str(base_model(root, case.base)), rewards, args, prompts)
    trainer.remove_callback(PrinterCallback)
    with redirect_stdout(io.StringIO()):  # the closing table
        trainer.train()
    trainer.evaluate(dataset(fresh_prompts(case.task)))
    return trainer, held_out_means(trainer)


def result_of(root: Path, name: str, seed: int) -> dict[str, float]:
    """One run's held-out means."""
    stored = root / "bounds" / f"{name}_seed-{seed}.json"
    if not stored.exists():
        stored.write_text(json.dumps(train(root, CASES[name], seed, stored.with_suffix(""))[1]))
    return json.loads(stored.read_text())


def describe(name: str, results: list[dict[str, float]]) -> str:
    task = CASES[name].task
    goals = parse_goals(task.bounds)
    met = sum(all(goal.gap(means[reward]) <= 0 for reward, goal in goals.items()) for means in results)
    main = fmean(means[task.rewards[0].__name__] for means in results)
    best = optimum(task, fresh_prompts(task))
    ranges = (
        f"{reward} {goal.describe_bounds()}: {min(each[reward] for each in results):.4f} to "
        f"{max(each[reward] for each in results):.4f}"
        for reward, goal in goals.items()
    )
    return f"{name}: {met} of {len(results)} met; main {main:.3f} of {best:.3f}; {'; '.join(ranges)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/study"))
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, each on one thread")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, help="in place of each case's own")
    options = parser.parse_args()
    root = options.output_dir
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn"), prepare_worker) as pool:
        list(pool.map(partial(base_model, root), {CASES[name].base for name in options.cases}))
        started = {
            name: pool.map(partial(result_of, root, name), options.seeds or CASES[name].seeds) for name in options.cases
        }
        for name, results in started.items():
            print(describe(name, list(results)), flush=True)


if __name__ == "__main__":
    main()
