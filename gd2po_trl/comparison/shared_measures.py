"""The runs, rewards, sets and prompts that can be compared. Each function adds to `notes` what it leaves out."""

import math
from collections.abc import Mapping, Sequence

from gd2po_trl.common.messages import UserError
from gd2po_trl.comparison.candidates import TRAINING, Candidate, Column, Measure, MeasuredSet
from gd2po_trl.evaluation import intervals
from gd2po_trl.goals.goal import Goal
from gd2po_trl.reporting.text_tables import join_words


def columns_of(sets: Mapping[str, MeasuredSet]) -> dict[Column, Measure]:
    return {Column(name, reward): measure for name, each in sets.items() for reward, measure in each.measures.items()}


def without_failed_runs(runs: Sequence[Candidate], goals: dict[str, Goal] | None, notes: list[str]) -> list[Candidate]:
    """Leave out each run in which every call of a reward has failed, where that reward decides.

    The run has no mean there. Kept, it would take the reward and its bound out of the comparison of all runs.
    """
    stated = [goals] if goals is not None else [run.goals for run in runs]
    deciding = {goal.reward for each in stated for goal in each.values() if goal.bounds}
    is_held_out = all(run.held_out for run in runs)
    measures = {run: columns_of(run.held_out | ({} if is_held_out else {TRAINING: run.training})) for run in runs}
    deciding |= {column.reward for each in measures.values() for column in _with_a_mean(each)}
    lost = {
        run: [column for column, measure in each.items() if math.isnan(measure.mean) and column.reward in deciding]
        for run, each in measures.items()
    }
    kept = [run for run in runs if not lost[run]]
    if len(kept) < len(runs):
        what = join_words(dict.fromkeys(str(column) for columns in lost.values() for column in columns))
        names = join_words(run.name for run in runs if lost[run])
        if not kept:
            raise UserError(f"Every call of {what} has failed in {names}, so there is nothing to compare.")
        notes.append(f"Left out, since every call of {what} failed: {names}.")
    return kept


def share_measures(runs: Sequence[Candidate], notes: list[str]) -> dict[str, int]:
    """Set each run's `compared` to the held-out columns and prompts that all share, or else to its training rewards.

    Returns the number of shared prompts in each held-out set that is compared, with 0 where it is not known.
    """
    _match_sets_by_prompts(runs)
    for run in runs:
        run.compared = columns_of(run.held_out)
    prompts = {name: _keep_shared_prompts(name, runs, notes) for name in sorted({each.set for each in _shared(runs)})}
    if not _shared(runs):
        prompts = {}
        _fall_back_on_training(runs, notes)
    order = [*runs[0].weights, *(column.reward for column in runs[0].compared)]
    columns = sorted(_shared(runs), key=lambda column: (column.set, order.index(column.reward)))
    if left_out := ", ".join(map(str, sorted({column for run in runs for column in run.compared} - set(columns)))):
        notes.append(f"Not compared, since not all have it: {left_out}. A bound that is missed there counts.")
    unknown = [run.name for run in runs if any(not run.held_out[name].scores for name in prompts)]
    if unknown and len(runs) > 1:
        names = join_words(unknown)
        notes.append(f"The held-out prompts of {names} are not recorded, and are taken to be those of the others.")
    decodings = dict.fromkeys(str(run.settings["decoding"]) for run in runs if "decoding" in run.settings)
    if len(decodings) > 1:
        notes.append(f"The completions were not made alike ({'; '.join(decodings)}), which moves rewards by itself.")
    for run in runs:
        run.compared = {column: run.compared[column] for column in columns}
    return prompts


def _with_a_mean(measures: Mapping[Column, Measure]) -> set[Column]:
    return {column for column, measure in measures.items() if not math.isnan(measure.mean)}


def _shared(runs: Sequence[Candidate]) -> set[Column]:
    return set.intersection(*(_with_a_mean(run.compared) for run in runs))


def _match_sets_by_prompts(runs: Sequence[Candidate]) -> None:
    """Give one name to sets that have the same prompts."""
    names: dict[frozenset[object], str] = {}
    for sets in (run.held_out for run in runs):
        for own in [name for name in sets if sets[name].scores]:
            if (name := names.setdefault(frozenset(sets[own].prompts), own)) not in sets:
                sets[name] = sets.pop(own)


def _keep_shared_prompts(name: str, runs: Sequence[Candidate], notes: list[str]) -> int:
    """Measure the set `name` on the prompts that all runs share, and return their number, or 0 if it is not known."""
    known = [set(prompts) for run in runs if (prompts := run.held_out[name].prompts)]
    if not known:
        return 0
    shared = set.intersection(*known)
    if not shared:
        notes.append(f"The evaluation set {name!r} has other prompts in each, so it is left out.")
    elif len(shared) < (most := max(map(len, known))):
        notes.append(
            f"The evaluation set {name!r} differs between them. It is compared on the {len(shared):,} prompts that "
            f"they share, of up to {most:,}. Bounds are judged on all of each one's own."
        )
    for run in runs:
        for reward, measure in run.held_out[name].measures.items():
            if measure.by_prompt or not shared:
                kept = Measure.of_prompts({key: mean for key, mean in measure.by_prompt.items() if key in shared})
                run.compared[Column(name, reward)] = kept._replace(failed=measure.failed, unscored=measure.unscored)
            elif measure.std is not None:  # that of rollouts, and so no smaller than that of the prompts' means
                interval = intervals.from_spread(measure.mean, measure.std, len(shared)).interval
                run.compared[Column(name, reward)] = measure._replace(interval=interval)
    return len(shared)


def _fall_back_on_training(runs: Sequence[Candidate], notes: list[str]) -> None:
    for run in runs:
        run.compared = columns_of({TRAINING: run.training})
    if not _shared(runs):
        own = (f"  {run.name}: {', '.join(map(str, columns_of(run.own_sets))) or 'no rewards'}" for run in runs)
        raise UserError("\n".join(["These have no reward in common on one set.", *notes, *own]))
    lacking = [run.name for run in runs if not run.held_out]
    reason = f"There is no evaluation of {join_words(lacking)}" if lacking else "No held-out reward is shared"
    notes.append(
        f"{reason}, so these are training rewards, over the last tenth of each run. gd2po eval rewards gives "
        "held-out ones."
    )
