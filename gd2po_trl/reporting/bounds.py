"""Bounds' results as one table and as sentences, for the terminal, the verdict's page and the model card alike."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

from gd2po_trl.evaluation.falls import Fall
from gd2po_trl.evaluation.key import SERVER
from gd2po_trl.evaluation.verdict import (
    CALLS_FAILED,
    CANNOT_MISS,
    NO_PROMPTS,
    NO_RANGE,
    NO_START,
    NO_VALUES,
    NOT_HELD_OUT,
    BoundResult,
    Verdict,
    by_bound,
)
from gd2po_trl.evaluation.with_transformers import name_decoding
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.misses import Miss
from gd2po_trl.reporting.text_tables import Table, join_words
from gd2po_trl.rewards.ranges import how_to_give_a_range

Explain = Callable[[str, float], Miss]  # from a column's label, and the mean with which it is beyond its bound

MOST_SHOWN = 8  # slices of one bound, in a table that people read
CHOSE_THE_CHECKPOINT = (
    "These prompts also chose the best checkpoint, so the verdict is too kind. Verify on others before you rely on it."
)
START_IS_UNKNOWN = "The model before training is not at hand for these prompts, so a fall of a reward may go unseen."
_MOST_NAMED = 5
_MOST_EXPLAINED = 3  # slices of one bound
_WITHOUT_EFFECT = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
_REMEDIES = {
    NO_VALUES: "the reward applies to none of these prompts.",
    NO_PROMPTS: "the data has this slice, and none of the prompts that are judged has. Add some to an evaluation set.",
    NOT_HELD_OUT: "all of these prompts are in the training data, so they show nothing about new ones.",
    NO_START: (
        "the model before training was not sampled on all of these prompts with today's rewards and decoding, or got "
        "no value. gd2po verify samples both models."
    ),
    CANNOT_MISS: "no value of the reward could miss this level, so it shows nothing. Tighten it.",
}


def bounds_table(
    results: Iterable[BoundResult], place: str | None, most: int = MOST_SHOWN, verdict: Verdict | None = None
) -> Table:
    """A row for each bound, or for its `most` worst slices and one for its others.

    Args:
        place: The heading under which each result's `set` is shown, if it is.
        verdict: Has the table say PASS in place of "met", and adds a row for each reward without a bound.
    """
    before = verdict.before if verdict else {}

    def word(result: BoundResult) -> str:
        return result.verdict.upper() if verdict else result.word

    def mean_before(result: BoundResult) -> str:
        if result.within or (result.slice is not None and result.start is None):
            return ""
        return result.target.show(
            before.get(result.set, {}).get(result.reward) if result.start is None else result.start
        )

    rows = []
    for slices in by_bound(results):
        for each in slices[:most]:
            failed = f"{each.failed:,}" if each.failed else f"{100 * each.failed_share:.3g}%"
            prompts = f"{each.prompts:,}" * bool(each.prompts) + f" ({failed} failed)" * bool(each.failed_share)
            figures = [each.target.show(each.mean), each.target.show_interval(each.interval), prompts.strip()]
            standing = word(each) + f", {each.doubt}" * bool(each.doubt and not verdict)
            rows.append([each.reward, each.set, each.bound, mean_before(each), *figures, standing])
        if others := slices[most:]:
            counts = ", ".join(f"{count:,} {name}" for name, count in Counter(map(word, others)).items())
            rows.append([others[0].reward, others[0].set, more_slices(others[0].per, len(others)), *[""] * 4, counts])
    if verdict:
        has_its_row = {each.reward for each in verdict.results if not (each.per or each.within)}
        falls = {(each.set, each.reward): each.verdict.upper() for each in verdict.falls}
        for set_name, means in verdict.means.items():
            for name in (name for name in means if name not in has_its_row):
                pair = (before.get(set_name, {}).get(name), means[name])
                if pair != (None, None):
                    rows.append([name, set_name, "", *map(Goal().show, pair), "", "", falls.get((set_name, name), "")])
    means_header = ["before", "after"] if before else [None, "mean"]
    header = ["reward", place, "bound", *means_header, "interval", "prompts", "verdict" if verdict else "result"]
    return Table([*filter(None, header)], [list(compress(row, header)) for row in rows])


def more_slices(column: str | None, count: int) -> str:
    """What stands for the slices that a table leaves out."""
    return f"for {count:,} more value{'s' * (count > 1)} of {column}"


def verdict_table(verdict: Verdict, most: int = MOST_SHOWN) -> Table:
    """The table of a verdict, with a caption on how it was sampled."""
    has_sets = len(verdict.means) > 1
    caption = f"Completions: {verdict.samples} a prompt, {verdict.decoding}."
    shares = (f"{100 * share:.3g}%" + f" on {name}" * has_sets for name, share in verdict.cut_off.items())
    caption += f" Cut off: {', '.join(shares)}." * bool(verdict.cut_off)
    return bounds_table(verdict.results, "set" if has_sets else None, most, verdict)._replace(caption=caption)


def name_of(verdict: Verdict, result: BoundResult, bound: str | None = None) -> str:
    """A bound as people read it, with its set where there are several."""
    return f"{result.reward} {bound or result.bound}" + f" on {result.set}" * (len(verdict.means) > 1)


def statement(verdict: Verdict) -> str:
    """The verdict as one sentence."""
    outcome = verdict.verdict
    names = [name_of(verdict, each) for each in verdict.results if each.verdict == outcome]
    if outcome == "pass":  # a bound has then passed on all of its slices
        names = [
            name_of(verdict, first, first.per and f"{first.stated} ({len(others) + 1:,} held out)")
            for first, *others in by_bound(verdict.results)
        ]
    names = list(dict.fromkeys(names))
    bounds = " and ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    confidence = f"{100 * verdict.confidence:g}% confidence"
    server = verdict.key.model.get(SERVER)
    model = f"{server['model']!r}, as served at {server['base_url']}," if server else "the model"
    if not names:
        rewards = " and ".join(dict.fromkeys(each.reward for each in verdict.falls if each.verdict == outcome))
        if outcome == "fail" and server:
            return f"FAIL: with {confidence}, {model} is worse in {rewards} than the recipe's model before training."
        if outcome == "fail":
            return f"FAIL: with {confidence}, training has made {rewards} worse, and no maximized reward better."
        return f"UNDECIDED: {rewards} has a value for fewer answers than before training, so it may have got worse."
    own_code = (name for name in verdict.key.decoding if name == "rollout_func" or name.startswith("override of"))
    proviso = f" That holds only with the run's own {code}." if (code := " and ".join(own_code)) else ""
    return {
        "pass": f"PASS: with {confidence}, {model} meets {bounds}.{proviso}",
        "fail": f"FAIL: with {confidence}, {model} misses {bounds}.",
        "undecided": f"UNDECIDED: these prompts do not show {bounds} with {confidence}, and do not refute it.",
    }[outcome]


def remarks(verdict: Verdict) -> list[str]:
    """What would decide each undecided bound, and what the reader should know before relying on the verdict."""
    shown = (result for slices in by_bound(verdict.results) for result in slices[:MOST_SHOWN])
    undecided = (result for result in shown if result.doubt not in (None, NO_RANGE))  # a note has the range to add
    lines = [
        f"{name_of(verdict, result)}: {_what_would_decide(result, SERVER in verdict.key.model)}" for result in undecided
    ]
    return [*lines, *(_how_to_accept(verdict, fall) for fall in verdict.falls), *verdict.notes]


def _how_to_accept(verdict: Verdict, fall: Fall) -> str:
    if fall.verdict == "undecided":
        return f"{fall.reward}: its calls fail or return None more often than before training. Give those a score."
    before, after = (Goal().show(means.get(fall.set, {}).get(fall.reward)) for means in (verdict.before, verdict.means))
    needs = "" if verdict.key.graders.get(fall.reward, {}).get("range") else ", which needs the reward's range or bool"
    return (
        f"{fall.reward} has gone from {before} to {after}{f' on {fall.set}' * (len(verdict.means) > 1)}. To accept "
        f"that, add {fall.reward}: {fall.floor} to reward_goals{needs}, and run gd2po verify. It needs no new training."
    )


def _what_would_decide(result: BoundResult, is_served: bool) -> str:
    more = result.more_prompts
    enough = ""
    if more:
        rows = f", in about {result.more_rows:,} rows like these," if (result.more_rows or 0) > more else ""
        likely = "FAIL" if (result.gap or 0) > 0 else "PASS"
        enough = f"about {more:,} more prompt{'s' * (more != 1)}{rows} would decide it, most likely as {likely}."
    if result.doubt != CALLS_FAILED:
        too_near = "the mean is so near the level that no likely number of prompts would decide it."
        return _REMEDIES.get(result.doubt or "") or enough or too_near
    failed = f"calls failed on {result.failed:,} of {result.prompts:,} prompts"
    culprit = "the server or the reward, as verdict.html shows" if is_served else "the reward"
    return f"{failed}, and count as the worst case. Mend {culprit}{f', or {enough}' if more else '.'}"


def advice_on(results: Sequence[BoundResult], rewards: Mapping[str, Any], explain: Explain | None = None) -> list[str]:
    """The reason for each mean that is beyond its bound, where training can `explain` it, and each range to add."""
    beyond = by_bound(result for result in results if (result.gap or 0) > 0)
    reasons = (
        f"Why {result.reward} is not {result.bound}: {explain(result.label, result.mean)}"
        for slices in beyond
        for result in slices[:_MOST_EXPLAINED]
        if explain and result.mean is not None
    )
    ranges = (how_to_give_a_range(each.reward, rewards[each.reward]) for each in results if each.doubt == NO_RANGE)
    return list(dict.fromkeys([*reasons, *ranges]))


def describe_sampling(decoding: Mapping[str, Any]) -> str:
    """The main settings of that part of a `Key`, in words."""
    parts = [name_decoding(decoding.get("temperature"))]
    parts += [f"{key} {decoding[key]:g}" for key, plain in _WITHOUT_EFFECT.items() if decoding.get(key, plain) != plain]
    return ", ".join([*parts, f"at most {decoding['max_new_tokens']:,} tokens"])


def unseen_slices(
    training: Mapping[str, Collection[str]], held_out: Sequence[Mapping[str, Collection[str]]]
) -> Iterator[str]:
    """A note for each column of which the training data has slices that no evaluation set has."""
    for column, names in training.items():
        if unseen := sorted(set(names).difference(*(each[column] for each in held_out))):
            yield (
                f"No held-out prompt that is used has {column} {join_words(map(repr, unseen), _MOST_NAMED)}, which "
                "the training data has. A verdict leaves such a slice undecided."
            )
