"""A summary in a few plain sentences. The cut-offs are rules of thumb, which docs/diagnose.md states."""

from itertools import combinations
from typing import Any

_RARE_CONFLICT = 0.05
_LOW_KEEP = 0.4
_TARGET_KEEP = 0.5
_STARVED = 0.5
_MANY_FLAT = 0.3


def findings(summary: dict[str, Any]) -> list[str]:
    names = [name for name, weight in zip(summary["rewards"], summary["reward_weights"], strict=True) if weight]
    if len(names) < 2:
        return [f"There is only one reward, {names[0]}, so nothing can conflict and the filter would drop nothing."]
    sentences = _about_conflicts(summary, names) if summary["conflict_rate"] else ["The rewards never conflict."]
    if silent := [name for name in names if not summary["varies_in_groups"][name]]:
        sentences.append(f"No group varies in {' or '.join(silent)}, so no method would learn from it here.")
    return [*sentences, *_flags_to_try(summary)]


def _about_conflicts(summary: dict[str, Any], names: list[str]) -> list[str]:
    rates, kept = summary["pair_conflict_rate"], summary["keep_fraction"]
    first, second = max(combinations(names, 2), key=lambda pair: rates[pair[0]][pair[1]])
    signal = {name: share for name, share in summary["signal_kept"]["snr"].items() if share is not None}
    weakest = min(signal, key=signal.__getitem__)
    loss = f"{weakest}, which keeps {signal[weakest]:.0%} of its signal"
    return [
        f"The rewards conflict on {summary['conflict_rate']:.0%} of the rollouts. {first} and {second} fight most: "
        f"they pull opposite ways on {rates[first][second]:.0%}.",
        f"The SNR filter at τ = {summary['snr_threshold']:g} would keep {kept['snr']:.0%} of the rollouts, and the "
        f"Hard filter {kept['hard']:.0%}.",
        f"The SNR filter would starve {loss}."
        if signal[weakest] < _STARVED
        else f"It would starve no reward; the one that loses most is {loss}.",
    ]


def _flags_to_try(summary: dict[str, Any]) -> list[str]:
    curve, advice = summary["keep_by_threshold"], []
    shares = [share for share in summary["signal_kept"]["snr"].values() if share is not None]
    if summary["conflict_rate"] < _RARE_CONFLICT:
        advice.append("With so few conflicts, expect GD²PO to train like GDPO (--conflict_filter none).")
    elif summary["keep_fraction"]["snr"] < _LOW_KEEP:
        points = zip(curve["threshold"], curve["keep_fraction"], strict=True)
        highest = max(threshold for threshold, kept in points if kept >= _TARGET_KEEP)
        advice.append(
            f"That is little to learn from. Try --target_keep_fraction {_TARGET_KEEP}, or --snr_threshold {highest:g}, "
            "which keeps at least half of these rollouts, and compare with --conflict_filter none."
        )
    elif min(shares) < _STARVED:
        advice.append(
            "Try a higher weight for that reward in --reward_weights or a lower --snr_threshold, and compare with "
            "--conflict_filter none."
        )
    else:
        advice.append(
            f"Try --conflict_filter snr --snr_threshold {summary['snr_threshold']:g}, and compare with "
            "--conflict_filter none."
        )
    if summary["flat_group_fraction"] >= _MANY_FLAT:
        advice.append(
            f"{summary['flat_group_fraction']:.0%} of the groups are flat: no reward tells their rollouts apart. "
            "--drop_flat_groups true leaves them out of the update."
        )
    return advice
