"""A comparison in a few plain sentences."""

import json
import shlex

from gd2po_trl.comparison.arms import Arm, difference
from gd2po_trl.comparison.candidate import Candidate
from gd2po_trl.comparison.choice import Comparison
from gd2po_trl.comparison.common_ground import listed
from gd2po_trl.comparison.tables import number_format
from gd2po_trl.goals.standing import standing

_ARMS_NAMED = 12


def findings(comparison: Comparison) -> list[str]:
    sentences = _about_the_best(comparison, comparison.best) if comparison.best else [_why_none_is_best(comparison)]
    if len(comparison.candidates) > 1:
        on_front = ([run for run in arm.runs if run in comparison.pareto] for arm in comparison.arms)
        names = [Arm(runs).name for runs in on_front if runs]
        shown = [*names[:_ARMS_NAMED], "more"] if len(names) > _ARMS_NAMED else names
        sentences.append(f"On the Pareto front: {listed(shown)}.")
    first, *others = comparison.arms
    if alike := [arm.name for arm in others if _is_within_the_noise(comparison, arm, first)]:
        sentences.append(f"Every difference of {listed(alike)} from {first.name} is within the noise.")
    if others and all(len(arm.runs) == 1 for arm in comparison.arms):
        sentences.append(
            "With one seed each, the intervals tell how these models differ, not whether their settings would again."
        )
    return sentences


def _is_within_the_noise(comparison: Comparison, arm: Arm, other: Arm) -> bool:
    differences = [difference(comparison.ground, arm, other, column) for column in comparison.ground.columns]
    return all(each.estimate.interval and not each.is_clear for each in differences)


def _about_the_best(comparison: Comparison, best: Candidate) -> list[str]:
    ground, wanted = comparison.ground, comparison.preferences
    sentences = [
        f"The best run{' by its training rewards' * (not ground.is_held_out)} is {best.name}: {_why(comparison)}."
    ]
    if len(comparison.arm_of(best).runs) > 1:  # its row has the arm's means
        means = comparison.of_runs[best].items()
        own = (f"{ground.title(column)} {mean:{number_format(comparison, column)}}" for column, mean in means)
        sentences.append(f"It has {listed(own)}.")
    close = [
        ground.title(column)
        for column, measure in ground.measures[best].items()
        if column.reward in wanted.bounds
        and standing(wanted.bounds[column.reward], measure.mean, measure.interval).is_within_noise
    ]
    if close:
        sentences.append(f"Its distance from the bound on {listed(close)} is within the noise.")
    arm = comparison.arm_of(best)
    if comparison.best_arm not in (None, arm):
        assert comparison.best_arm
        sentences.append(f"On average over its seeds, {comparison.best_arm.name} is the best arm.")
    rivals = (comparison.arm_of(run) for run in comparison.ranking(comparison.of_runs))
    if comparison.maximized and (rival := next((each for each in rivals if each is not arm), None)):
        sentences.append(_about_the_lead(comparison, arm, rival))
    return sentences


def _why(comparison: Comparison) -> str:
    wanted, within = comparison.preferences, len(comparison.ranking(comparison.of_runs))
    weights = {name: weight for name, weight in wanted.weights.items() if weight}
    if within == 1:
        return "it alone meets every bound" if wanted.bounds else "it is the only one"
    if not (wanted.can_rank and weights):
        return f"no other{' that meets the bounds' * bool(wanted.bounds)} is ahead of it on any reward"
    if len(weights) == 1:
        measure = f"{'highest' if max(weights.values()) > 0 else 'lowest'} {next(iter(weights))}"
    else:
        terms = (f"{'+' if w > 0 else '−'} {f'{abs(w):g} × ' * (abs(w) != 1)}{name}" for name, w in weights.items())
        measure = f"highest {' '.join(terms).removeprefix('+ ')}"
    measure += ", averaged over the sets," * (len(comparison.maximized) > len(weights))
    return f"it has the {measure} of the {within}{' that meet every bound' * bool(wanted.bounds)}"


def _about_the_lead(comparison: Comparison, arm: Arm, rival: Arm) -> str:
    ground, parts = comparison.ground, []
    for column in comparison.maximized:
        gap = difference(ground, arm, rival, column)
        size = gap.estimate.show(f"+z{number_format(comparison, column)}")
        parts.append(f"{ground.title(column)} {size}, {gap.verdict}")
    return f"{arm.name} against the next, {rival.name}: {'; '.join(parts)}."


def _why_none_is_best(comparison: Comparison) -> str:
    wanted, ground = comparison.preferences, comparison.ground
    if (within := comparison.ranking(comparison.of_runs)) and wanted.can_rank:
        return f"{len(within)} runs meet every bound, and none is ahead on every reward. Leave one reward to maximize."
    if within:
        last = ground.columns[-1]
        side = "at_most" if wanted.weights[last.reward] < 0 else "at_least"
        example = json.dumps({last.reward: {side: float(f"{comparison.of_runs[within[0]][last]:.2g}")}})
        return (
            "No run is ahead on every reward, and there are no goals to choose by. A bound or a weight names the best, "
            f"as in --reward_goals {shlex.quote(example)}."
        )
    nearest = min(comparison.candidates, key=lambda run: wanted.shortfall(comparison.of_runs[run]))
    means = comparison.of_runs[nearest]
    misses = [
        f"{ground.title(column)} at {means[column]:{number_format(comparison, column)}} "
        f"({wanted.bounds[column.reward].describe_bounds()})"
        for column, is_met in wanted.bounds_met(means).items()
        if not is_met
    ]
    return f"No run meets every bound, so none is the best. The nearest is {nearest.name}, with {listed(misses)}."
