"""The rewards, sets and prompts on which all candidates were measured, and so can be compared."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gd2po_trl.common.messages import UserError
from gd2po_trl.comparison.candidates import TRAINING, Candidate, Measure, MeasuredSet, join_words
from gd2po_trl.evaluation import intervals


class Column(NamedTuple):
    """One reward on one evaluation set, or on the training data."""

    set: str
    reward: str


@dataclass
class SharedMeasures:
    """Every candidate's measures on the columns that all of them have."""

    columns: list[Column]
    measures: dict[Candidate, dict[Column, Measure]]
    prompts: dict[str, int]  # by set, how many they share, where that is known
    is_held_out: bool
    notes: list[str]

    @property
    def rewards(self) -> list[str]:
        return list(dict.fromkeys(column.reward for column in self.columns))

    @property
    def sets(self) -> list[str]:
        return list(dict.fromkeys(column.set for column in self.columns))

    def title(self, column: Column) -> str:
        """A column's heading, which names its set unless that is the only one."""
        return column.reward if self.sets == [column.set] else f"{column.reward} on {column.set}"


def shared_measures(candidates: Sequence[Candidate]) -> SharedMeasures:
    """Find the held-out columns and prompts that all candidates share, or else fall back on training rewards."""
    _match_sets_by_prompts(candidates)
    notes: list[str] = []
    measures = {each: columns_of(each.held_out) for each in candidates}
    prompts = {name: _keep_shared_prompts(name, measures, notes) for name in sorted({c.set for c in _shared(measures)})}
    if not (is_held_out := bool(_shared(measures))):
        measures, prompts = {each: columns_of({TRAINING: each.training}) for each in candidates}, {}
        if not _shared(measures):
            own = (f"  {each.name}: {_describe(columns_of(each.own_sets)) or 'no rewards'}" for each in candidates)
            raise UserError("\n".join(["These have no reward in common on one set.", *notes, *own]))
        lacking = [candidate.name for candidate in candidates if not candidate.held_out]
        reason = f"There is no evaluation of {join_words(lacking)}" if lacking else "No held-out reward is shared"
        notes.append(
            f"{reason}, so these are training rewards, over the last tenth of each run. gd2po eval rewards gives "
            "held-out ones."
        )
    order = [*candidates[0].weights, *(column.reward for column in measures[candidates[0]])]
    columns = sorted(_shared(measures), key=lambda column: (column.set, order.index(column.reward)))
    if left_out := sorted({column for each in measures.values() for column in each} - set(columns)):
        notes.append(
            f"Not compared, since not all have it: {_describe(left_out)}. A bound that is missed there counts."
        )
    if unknown := [each.name for each in candidates if any(not each.held_out[name].scores for name in prompts)]:
        note = (
            f"The held-out prompts of {join_words(unknown)} are not recorded, and are taken to be those of the others."
        )
        notes += [note] * (len(candidates) > 1)
    decodings = dict.fromkeys(str(each.settings["decoding"]) for each in candidates if "decoding" in each.settings)
    if len(decodings) > 1:
        notes.append(f"The completions were not made alike ({'; '.join(decodings)}), which moves rewards by itself.")
    shared = {candidate: {column: each[column] for column in columns} for candidate, each in measures.items()}
    return SharedMeasures(columns, shared, prompts, is_held_out, notes)


def columns_of(sets: Mapping[str, MeasuredSet]) -> dict[Column, Measure]:
    return {Column(name, reward): measure for name, each in sets.items() for reward, measure in each.measures.items()}


def _shared(measures: Mapping[Candidate, Mapping[Column, Measure]]) -> set[Column]:
    """The columns in which every candidate has a mean."""
    return set.intersection(
        *({c for c, measure in each.items() if not math.isnan(measure.mean)} for each in measures.values())
    )


def _describe(columns: Iterable[Column]) -> str:
    return ", ".join(f"{column.reward} on {column.set}" for column in columns)


def _match_sets_by_prompts(candidates: Sequence[Candidate]) -> None:
    """Give one name to sets that have the same prompts."""
    names: dict[frozenset[object], str] = {}
    for sets in (candidate.held_out for candidate in candidates):
        for own in [name for name in sets if sets[name].scores]:
            if (name := names.setdefault(frozenset(sets[own].prompts), own)) not in sets:
                sets[name] = sets.pop(own)


def _keep_shared_prompts(name: str, measures: Mapping[Candidate, dict[Column, Measure]], notes: list[str]) -> int:
    """Measure the set `name` on the prompts that all candidates share, and return their number, or 0 if unknown."""
    known = [set(prompts) for candidate in measures if (prompts := candidate.held_out[name].prompts)]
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
    for each in measures.values():
        for column, measure in [item for item in each.items() if item[0].set == name]:
            if measure.by_prompt or not shared:
                kept = Measure.of_prompts({key: mean for key, mean in measure.by_prompt.items() if key in shared})
                each[column] = kept._replace(failed=measure.failed, unscored=measure.unscored)
            elif measure.std is not None:  # that of rollouts, and so no smaller than that of the prompts' means
                interval = intervals.from_spread(measure.mean, measure.std, len(shared)).interval
                each[column] = measure._replace(interval=interval)
    return len(shared)
