"""Groups runs that differ only in their seed into arms, and measures how arms differ in settings and rewards."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from statistics import fmean, stdev
from typing import Any, NamedTuple

from gd2po_trl.comparison.candidates import Candidate, Column, Measure, are_shares
from gd2po_trl.evaluation import intervals
from gd2po_trl.evaluation.intervals import Estimate
from gd2po_trl.evaluation.verdict import NO_VALUES
from gd2po_trl.runs.stored_run import Cost

# Where and how often a run reports, its seed, and keys of a recipe that its other settings repeat.
_IGNORED_SETTINGS = re.compile(
    r"(data_)?seed|output_dir|run_name|project|report_to|trackio_.*|disable_tqdm|log(ging)?_.*|num_completions_to_print|"
    r"save_.*|(push_to_)?hub(_.*)?|merge_adapter|require_goals|resume_from_checkpoint|"
    r"eval_(strategy|steps|delay|on_start)|do_.*|"
    r"per_device_eval_batch_size|local_rank|dataloader_.*|ddp_.*|vllm_(server|group)_.*|model_name_or_path|"
    r"reward_funcs|use_(peft|rslora|dora)|lora_(r|alpha|target_modules)|accelerator_config|fsdp_config"
)
_MOST_LACKING = 5
_FEWEST_PROMPTS = 6  # fewer may all differ by the same amount by chance, and then show no spread


class Difference(NamedTuple):
    """The difference between two arms' means on one column, with its confidence interval."""

    estimate: Estimate
    paired_by: str | None  # "seed" or "prompt"

    @property
    def is_within_noise(self) -> bool | None:
        """Whether the interval includes 0, or None where there is no interval."""
        return None if (interval := self.estimate.interval) is None else interval[0] <= 0 <= interval[1]

    @property
    def verdict(self) -> str:
        return {True: "within the noise", False: "beyond the noise", None: "noise unknown"}[self.is_within_noise]


@dataclass(eq=False)
class Arm:
    """Runs with the same settings and different seeds. A single run is ranked as an arm of one."""

    runs: list[Candidate]

    @property
    def name(self) -> str:
        """The runs' names as a shell would write them, such as runs/seed{1,2}."""
        names = [run.name for run in self.runs]
        start = _common_start(names)
        end = _common_start([name[len(start) :][::-1] for name in names])[::-1]
        parts = (name[len(start) : len(name) - len(end)] for name in names)
        return names[0] if len(names) == 1 else f"{start}{{{','.join(parts)}}}{end}"

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings that can tell this arm from another."""
        settings = {
            name: value for name, value in self.runs[0].settings.items() if not _IGNORED_SETTINGS.fullmatch(name)
        }
        weights = settings.get("reward_weights", ())
        if weights is None or (isinstance(weights, list) and all(weight == 1 for weight in weights)):
            settings["reward_weights"] = "1 each"
        if isinstance(variables := settings.pop("env", None), dict):
            settings |= {f"env {name}": value for name, value in variables.items() if not name.startswith("WANDB_")}
        return settings

    @property
    def cost(self) -> Cost:
        """The mean cost of one run."""
        return Cost.combine((run.cost for run in self.runs), fmean)

    @cached_property
    def means(self) -> dict[Column, float]:
        return {column: fmean(run.compared[column].mean for run in self.runs) for column in self.runs[0].compared}

    def failed_share(self, column: Column) -> float:
        return fmean(run.compared[column].failed for run in self.runs)

    @property
    def meets_bounds(self) -> bool:
        return all(run.meets_bounds for run in self.runs)

    @property
    def has_means_within_bounds(self) -> bool:
        """Whether each mean is on the right side, which may be chance, and no run has a miss or a failed call."""
        gaps = defaultdict(list)  # in each run
        for result in (result for run in self.runs for result in run.results if result.doubt != NO_VALUES):
            if result.verdict == "fail" or result.failed_share or result.gap is None:
                return False
            gaps[result.set, result.label, result.side].append(result.gap)
        return all(fmean(each) <= 0 for each in gaps.values())

    def estimate(self, column: Column) -> Estimate:
        """The mean, with the wider of its intervals over seeds and over prompts: a few seeds may tie by chance."""
        measures = [run.compared[column] for run in self.runs]
        by_prompt = self._pooled(column).estimate
        if len(measures) == 1:
            return by_prompt
        estimate = intervals.at_least_as_wide(intervals.mean([each.mean for each in measures]), by_prompt)
        is_share = all(are_shares(each.by_prompt.values()) for each in measures)
        return intervals.as_share(estimate) if is_share else estimate

    def difference(self, other: "Arm", column: Column) -> Difference:
        """How far this arm's mean lies above that of `other`."""
        by_prompt = _over_prompts(self._pooled(column), other._pooled(column))
        if len(self.runs) == len(other.runs) == 1:
            return by_prompt
        ours, theirs = ({run.seed: run.compared[column].mean for run in arm.runs} for arm in (self, other))
        by_seed = _over_seeds(ours, theirs)
        return by_seed._replace(estimate=intervals.at_least_as_wide(by_seed.estimate, by_prompt.estimate))

    def _pooled(self, column: Column) -> Measure:
        """The mean of the runs' measures, with the interval that the choice of prompts gives it."""
        measures = [run.compared[column] for run in self.runs]
        scores = [each.by_prompt for each in measures]
        if shared := [key for key in scores[0] if all(key in each for each in scores)]:
            return Measure.of_prompts({key: fmean(each[key] for each in scores) for key in shared})
        if len(ends := [each.interval for each in measures if each.interval]) < len(measures):
            return Measure(self.means[column])
        return Measure(self.means[column], (fmean(low for low, _ in ends), fmean(high for _, high in ends)))


def _common_start(names: list[str]) -> str:
    """The common prefix of `names`, without a part of a number, so that seeds 10 and 11 stay whole."""
    return os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071


def group_into_arms(candidates: Sequence[Candidate]) -> list[Arm]:
    """Group runs with equal settings. Two with one seed stay apart: they differ in something that is not recorded."""
    arms: list[Arm] = []
    for candidate in candidates:
        own = Arm([candidate])
        alike = (arm for arm in arms if candidate.seed is not None and arm.settings == own.settings)
        if arm := next((each for each in alike if {None, candidate.seed}.isdisjoint(r.seed for r in each.runs)), None):
            arm.runs.append(candidate)
        else:
            arms.append(own)
    return arms


def differing_settings(arms: Sequence[Arm]) -> dict[str, dict[Arm, Any]]:
    """The settings in which arms differ. One that some lack, as plain TRL does ours, counts only if no other does."""
    settings = {arm: {name: json.dumps(v, sort_keys=True) for name, v in arm.settings.items()} for arm in arms}
    names = dict.fromkeys(name for each in settings.values() for name in each)
    differing = [name for name in names if len({each[name] for each in settings.values() if name in each}) > 1]
    for first, second in combinations(settings.values(), 2):
        if first and second and all(first.get(name) == second.get(name) for name in differing):
            differing += [name for name in names if first.get(name) != second.get(name)][:_MOST_LACKING]
    return {name: {arm: arm.settings[name] for arm in arms if name in settings[arm]} for name in differing}


def _over_prompts(ours: Measure, theirs: Measure) -> Difference:
    if gaps := [mean - theirs.by_prompt[key] for key, mean in ours.by_prompt.items() if key in theirs.by_prompt]:
        is_enough = len(gaps) >= _FEWEST_PROMPTS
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
