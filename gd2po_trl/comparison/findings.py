"""A comparison in a few plain sentences."""

from gd2po_trl.comparison.arms import Arm, difference
from gd2po_trl.comparison.candidate import Candidate
from gd2po_trl.comparison.choice import Comparison
from gd2po_trl.comparison.common_ground import listed
from gd2po_trl.comparison.tables import number_format

_RUNS_NAMED = 12


def findings(comparison: Comparison) -> list[str]:
    sentences = _about_the_best(comparison, comparison.best) if comparison.best else [_why_none_is_best(comparison)]
    if len(comparison.candidates) > 1:
        names, more = [run.name for run in comparison.pareto], len(comparison.pareto) - _RUNS_NAMED
        shown = [*names[:_RUNS_NAMED], f"{more} more"] if more > 0 else names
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
    maximized = [name for name, weight in wanted.weights.items() if weight]
    if len(comparison.candidates) == 1:
        reason = "it is the only one"
    elif not (wanted.can_rank and maximized):
        reason = f"no other{' that meets the bounds' * bool(wanted.bounds)} is ahead of it on any reward"
    else:
        terms = " ".join(f"{wanted.weights[name]:+g} × {name}" for name in maximized).lstrip("+")
        extreme = f"{'highest' if wanted.weights[maximized[0]] > 0 else 'lowest'} {maximized[0]}"
        reason = f"it has the {extreme if len(maximized) == 1 else f'highest {terms}'}"
        if wanted.bounds:
            reason += f" of the {len(comparison.ranking(comparison.of_runs))} that meet every bound"
            reason = reason if len(comparison.ranking(comparison.of_runs)) > 1 else "it alone meets every bound"
    sentences = [f"The best run is {best.name}: {reason}."]
    close = [
        ground.title(column)
        for column, measure in ground.measures[best].items()
        if column.reward in wanted.bounds and wanted.bounds[column.reward].is_in_doubt(measure.interval)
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


def _about_the_lead(comparison: Comparison, arm: Arm, rival: Arm) -> str:
    ground, parts = comparison.ground, []
    for column in comparison.maximized:
        gap = difference(ground, arm, rival, column)
        size = gap.estimate.show(f"+z{number_format(comparison, column)}")
        parts.append(f"{ground.title(column)} {size}, {gap.verdict}")
    return f"{arm.name} against the next, {rival.name}: {'; '.join(parts)}."


def _why_none_is_best(comparison: Comparison) -> str:
    wanted, ground = comparison.preferences, comparison.ground
    if comparison.ranking(comparison.of_runs):
        lacking = "no reward is maximized" if wanted.can_rank else "there are no goals to choose by"
        return (
            f"No run is ahead on every reward, and {lacking}. --reward_goals names the best, as in "
            "'{format: {at_least: 0.95}}' or '{correct: {weight: 2}}'."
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
