"""Runs that differ only in their seed are one arm. Arms are told apart by their settings, and by their rewards."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean, stdev
from typing import Any, NamedTuple

from gd2po_trl import intervals
from gd2po_trl.comparison.candidate import Candidate, Column, Measure
from gd2po_trl.comparison.common_ground import CommonGround
from gd2po_trl.intervals import Estimate
from gd2po_trl.runs.stored_run import Cost

# Where and how often a run reports, its seed, and keys of a recipe that its other settings repeat.
_NO_DIFFERENCE = re.compile(
    r"(data_)?seed|output_dir|run_name|project|report_to|trackio_.*|disable_tqdm|log(ging)?_.*|num_completions_to_print|"
    r"save_.*|(push_to_)?hub(_.*)?|merge_adapter|resume_from_checkpoint|eval_(strategy|steps|delay|on_start)|do_.*|"
    r"per_device_eval_batch_size|local_rank|dataloader_.*|ddp_.*|vllm_(server|group)_.*|model_name_or_path|"
    r"reward_funcs|use_(peft|rslora|dora)|lora_(r|alpha|target_modules)|accelerator_config|fsdp_config"
)
_MOST_LACKING = 5
_PROMPTS_THAT_TELL = 6  # fewer may all differ by the same amount by chance, and then show no spread


@dataclass(eq=False)
class Arm:
    runs: list[Candidate]

    @property
    def name(self) -> str:
        """Its runs as a shell would write them, such as runs/seed{1,2}."""
        names = [run.name for run in self.runs]
        start = _common_start(names)
        end = _common_start([name[len(start) :][::-1] for name in names])[::-1]
        parts = (name[len(start) : len(name) - len(end)] for name in names)
        return names[0] if len(names) == 1 else f"{start}{{{','.join(parts)}}}{end}"

    @property
    def settings(self) -> dict[str, Any]:
        return _telling_settings(self.runs[0])

    @property
    def cost(self) -> Cost:
        """Of one run, on average."""
        parts = zip(*(run.cost for run in self.runs), strict=True)
        return Cost(*(None if None in values else fmean(values) for values in parts))

    def means(self, ground: CommonGround, column: Column) -> list[float]:
        return [ground.measures[run][column].mean for run in self.runs]

    def pooled(self, ground: CommonGround, column: Column) -> Measure:
        return Measure.pooled([ground.measures[run][column] for run in self.runs])

    def estimate(self, ground: CommonGround, column: Column) -> Estimate:
        """Over the seeds or over the prompts, whichever is wider: a few seeds may tie by chance."""
        measures, by_prompt = [ground.measures[run][column] for run in self.runs], self.pooled(ground, column).estimate
        if len(measures) == 1:
            return by_prompt
        estimate = intervals.at_least_as_wide(intervals.mean(self.means(ground, column)), by_prompt)
        return intervals.as_share(estimate) if all(each.is_share for each in measures) else estimate


def _common_start(names: list[str]) -> str:
    """Without a part of a number, so that seeds 10 and 11 stay whole."""
    return os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071


def group_into_arms(candidates: Sequence[Candidate]) -> list[Arm]:
    """Two runs with one seed and the same settings stay apart: they differ in something that is not recorded."""
    arms: list[Arm] = []
    for candidate in candidates:
        settings = _telling_settings(candidate)
        alike = (arm for arm in arms if candidate.seed is not None and arm.settings == settings)
        if arm := next((each for each in alike if {None, candidate.seed}.isdisjoint(r.seed for r in each.runs)), None):
            arm.runs.append(candidate)
        else:
            arms.append(Arm([candidate]))
    return arms


def _telling_settings(candidate: Candidate) -> dict[str, Any]:
    settings = {name: value for name, value in candidate.settings.items() if not _NO_DIFFERENCE.fullmatch(name)}
    weights = settings.get("reward_weights", ())
    if weights is None or (isinstance(weights, list) and all(weight == 1 for weight in weights)):
        settings["reward_weights"] = "1 each"
    if isinstance(variables := settings.pop("env", None), dict):
        settings |= {f"env {name}": value for name, value in variables.items() if not name.startswith("WANDB_")}
    return settings


def differing_settings(arms: Sequence[Arm]) -> dict[str, dict[Arm, Any]]:
    """A setting that some lack, as plain TRL does ours, counts only where nothing else tells two arms apart."""
    settings = {arm: {name: json.dumps(v, sort_keys=True) for name, v in arm.settings.items()} for arm in arms}
    names = dict.fromkeys(name for each in settings.values() for name in each)
    differing = [name for name in names if len({each[name] for each in settings.values() if name in each}) > 1]
    for first, second in combinations(settings.values(), 2):
        if first and second and all(first.get(name) == second.get(name) for name in differing):
            differing += [name for name in names if first.get(name) != second.get(name)][:_MOST_LACKING]
    return {name: {arm: arm.settings[name] for arm in arms if name in settings[arm]} for name in differing}


class Difference(NamedTuple):
    estimate: Estimate
    paired_by: str | None  # "seed" or "prompt"

    @property
    def is_clear(self) -> bool:
        interval = self.estimate.interval
        return interval is not None and not interval[0] <= 0 <= interval[1]

    @property
    def verdict(self) -> str:
        return (
            "beyond the noise" if self.is_clear else "within the noise" if self.estimate.interval else "noise unknown"
        )


def difference(ground: CommonGround, arm: Arm, other: Arm, column: Column) -> Difference:
    """How far `arm` lies above `other`."""
    by_prompt = _over_prompts(arm.pooled(ground, column), other.pooled(ground, column))
    if len(arm.runs) == len(other.runs) == 1:
        return by_prompt
    ours, theirs = ({run.seed: ground.measures[run][column].mean for run in each.runs} for each in (arm, other))
    by_seed = _over_seeds(ours, theirs)
    return by_seed._replace(estimate=intervals.at_least_as_wide(by_seed.estimate, by_prompt.estimate))


def _over_prompts(ours: Measure, theirs: Measure) -> Difference:
    first, second = ours.by_prompt or {}, theirs.by_prompt or {}
    if gaps := [first[key] - second[key] for key in first if key in second]:
        is_enough = len(gaps) >= _PROMPTS_THAT_TELL
        return Difference(intervals.mean(gaps) if is_enough else Estimate(fmean(gaps), None), "prompt")
    return Difference(intervals.difference(ours.estimate, theirs.estimate), None)


def _over_seeds(ours: dict[int | None, float], theirs: dict[int | None, float]) -> Difference:
    if ours.keys() == theirs.keys():
        return Difference(intervals.mean([ours[seed] - theirs[seed] for seed in ours]), "seed")
    first, second = list(ours.values()), list(theirs.values())
    if min(len(first), len(second)) > 1:
        return Difference(intervals.difference(intervals.mean(first), intervals.mean(second)), None)
    several = max(first, second, key=len)  # the lone run is taken to vary with its seed as these do
    spread = stdev(several) * (len(several) + 1) ** 0.5
    return Difference(intervals.from_spread(fmean(first) - fmean(second), spread, len(several)), None)
