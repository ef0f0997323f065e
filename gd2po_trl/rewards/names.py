"""Gives every reward a name of its own, since metrics and table columns are keyed by name."""

from collections import Counter
from collections.abc import Sequence

TABLE_COLUMNS = ("step", "prompt", "completion", "advantage", "kept", "snr", "group")


def distinct_names(names: Sequence[str]) -> list[str]:
    """`names`, with a number after each that is repeated or that the completions table uses itself."""
    counts = Counter([*names, *TABLE_COLUMNS])
    taken = set(counts)
    result = []
    for name in names:
        if counts[name] > 1:
            numbered = (f"{name.strip('<>')}_{number}" for number in range(1, len(taken) + 2))
            name = next(candidate for candidate in numbered if candidate not in taken)
            taken.add(name)
        result.append(name)
    return result
