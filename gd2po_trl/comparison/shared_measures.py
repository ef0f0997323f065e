"""The rewards, sets and prompts on which all candidates were measured."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gd2po_trl.common.messages import UserError
from gd2po_trl.comparison.candidate import Candidate, Column, Measure

_MOST_NAMED = 12


@dataclass
class SharedMeasures:
    """Every candidate's measures on the columns that all of them have."""

    columns: list[Column]
    measures: dict[Candidate, dict[Column, Measure]]
    is_held_out: bool
    notes: list[str]

    @property
    def rewards(self) -> list[str]:
        return list(dict.fromkeys(column.reward for column in self.columns))

    def title(self, column: Column) -> str:
        """A column's heading, which names its set only where there are several."""
        return column.reward if len({each.set for each in self.columns}) == 1 else f"{column.reward} on {column.set}"


def shared_measures(candidates: Sequence[Candidate]) -> SharedMeasures:
    """Find the held-out columns and prompts that all candidates share, or else fall back on training rewards."""
    _match_sets_by_prompts(candidates)
    notes: list[str] = []
    measures = _on_shared_prompts(candidates, notes)
    is_held_out = bool(_shared_columns(measures.values()))
    if not is_held_out:
        measures = {candidate: candidate.end_of_training for candidate in candidates}
        if not _shared_columns(measures.values()):
            raise UserError(
                "\n".join(["These have no reward in common on one set.", *notes, *map(_describe_rewards, candidates)])
            )
        lacking = [candidate.name for candidate in candidates if not candidate.held_out]
        reason = f"There is no evaluation of {join_words(lacking)}" if lacking else "No held-out reward is shared"
        notes.append(
            f"{reason}, so these are training rewards, over the last tenth of each run. gd2po eval rewards gives "
            "held-out ones."
        )
    order = [*candidates[0].weights, *(column.reward for column in measures[candidates[0]])]
    columns = sorted(_shared_columns(measures.values()), key=lambda column: (column.set, order.index(column.reward)))
    notes += _left_out(measures, columns) + (_unchecked_sets(candidates, columns) if is_held_out else [])
    decodings = dict.fromkeys(str(each.settings["decoding"]) for each in candidates if "decoding" in each.settings)
    if len(decodings) > 1:
        notes.append(f"The completions were not made alike ({'; '.join(decodings)}), which moves rewards by itself.")
    shared = {candidate: {column: each[column] for column in columns} for candidate, each in measures.items()}
    return SharedMeasures(columns, shared, is_held_out, notes)


def join_words(words: Iterable[str]) -> str:
    """Join words as a sentence does: "a, b and c"."""
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def join_some(names: Sequence[str]) -> str:
    """Join names as `join_words` does, and only count those after the first dozen."""
    rest = len(names) - _MOST_NAMED
    return join_words([*names[:_MOST_NAMED], f"{rest:,} more"] if rest > 1 else names)


def _shared_columns(measures: Iterable[dict[Column, Measure]]) -> set[Column]:
    return set.intersection(*map(set, measures))


def _describe_rewards(candidate: Candidate) -> str:
    columns = candidate.held_out or candidate.end_of_training
    return f"  {candidate.name}: {', '.join(f'{each.reward} on {each.set}' for each in columns) or 'no rewards'}"


def _match_sets_by_prompts(candidates: Sequence[Candidate]) -> None:
    """Give one name to sets that have the same prompts."""
    names: dict[frozenset[object], str] = {}
    for candidate in candidates:
        for own, keys in list(candidate.prompts.items()):
            name = names.setdefault(frozenset(keys), own)
            if name not in {column.set for column in candidate.held_out}:
                candidate.prompts[name] = candidate.prompts.pop(own)
                for table in (candidate.held_out, candidate.held_out_curves, candidate.details):
                    for column in [column for column in table if column.set == own]:
                        table[Column(name, column.reward)] = table.pop(column)  # type: ignore[assignment]


def _on_shared_prompts(candidates: Sequence[Candidate], notes: list[str]) -> dict[Candidate, dict[Column, Measure]]:
    measures = {candidate: dict(candidate.held_out) for candidate in candidates}
    for name in sorted({column.set for column in _shared_columns(measures.values())}):
        known = [set(candidate.prompts[name]) for candidate in candidates if name in candidate.prompts]
        if not known or len(shared := set.intersection(*known)) == (most := max(map(len, known))):
            continue
        notes.append(
            f"The evaluation set {name!r} differs between them. It is compared on the {len(shared):,} prompts that "
            f"they share, of up to {most:,}. A bound that one misses on all of its own stays missed."
            if shared
            else f"The evaluation set {name!r} has other prompts in each, so it is left out."
        )
        for candidate, each in measures.items():
            for column, measure in list(each.items()):
                if column.set == name and (measure.by_prompt or not shared):
                    if kept := {key: value for key, value in measure.by_prompt.items() if key in shared}:
                        evidence = measure.evidence and measure.evidence.only(
                            k in shared for k in candidate.prompts[name]
                        )
                        each[column] = Measure.of_prompts(kept)._replace(
                            unscored=measure.unscored, evidence=evidence, obstacle=measure.obstacle
                        )
                    elif not (shared and measure.unscored):  # failures must not take a bound out of the comparison
                        del each[column]
    return measures


def _unchecked_sets(candidates: Sequence[Candidate], columns: list[Column]) -> list[str]:
    sets = dict.fromkeys(column.set for column in columns)
    unknown = [each.name for each in candidates if sets.keys() - each.prompts.keys()]
    if not unknown or len(candidates) == 1:
        return []
    notes = [
        f"The held-out prompts of {join_words(unknown)} are not recorded, and are taken to be those of the others."
    ]
    for name in sets:
        counts = {len(each.prompts.get(name, ())) or each.prompt_counts.get(name, 0) for each in candidates} - {0}
        if counts and max(counts) > 1.01 * min(counts):  # a count from the log is rounded
            notes.append(f"They cannot be: the set {name!r} has from {min(counts):,} to {max(counts):,} prompts.")
    return notes


def _left_out(measures: dict[Candidate, dict[Column, Measure]], columns: list[Column]) -> list[str]:
    def describe(column: Column) -> str:
        if all(column.set != each.set for each in columns):
            return f"the set {column.set}"
        is_shared_elsewhere = any(column.reward == each.reward for each in columns)
        return f"{column.reward} on {column.set}" if is_shared_elsewhere else column.reward

    described = {describe(column) for each in measures.values() for column in each if column not in columns}
    return [f"Left out, since not all have it: {join_words(sorted(described))}."] if described else []
