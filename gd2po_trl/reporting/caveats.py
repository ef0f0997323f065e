"""What the reader of a verdict must know about how it was measured."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from datasets import Dataset, IterableDataset

from gd2po_trl.common.files import digest
from gd2po_trl.config import SharedConfig, completion_budget
from gd2po_trl.data.slice_columns import read_slices
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.slices import SliceReader
from gd2po_trl.rewards.scored_set import ScoredSet
from gd2po_trl.runs.evaluation_folder import describe_decoding

_MOST_NAMED = 5
_WITHOUT_EFFECT = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


def describe_sampling(args: SharedConfig) -> str:
    """The settings of decoding for which a verdict holds."""
    given = {name: getattr(args, name) for name in ("temperature", *_WITHOUT_EFFECT)} | (args.generation_kwargs or {})
    parts = [describe_decoding(given["temperature"] if given.get("do_sample", True) else None)]
    parts += [f"{name} {given[name]:g}" for name, plain in _WITHOUT_EFFECT.items() if given[name] not in (None, plain)]
    if budget := completion_budget(args):
        parts.append(f"at most {budget:,} tokens")
    return ", ".join(parts)


def caveats_on_sets(goals: Mapping[str, Goal], sets: Mapping[str, ScoredSet], training: object) -> list[str]:
    """Name what was left out, and the prompts that the `training` data has too, unless that is a stream."""
    has_prompts = isinstance(training, Dataset) and "prompt" in training.column_names
    trained_on = {digest(prompt) for prompt in training["prompt"]} if has_prompts else set()  # type: ignore[index]
    notes = []
    for name, scored in sets.items():
        prompts = set(scored.identities)
        if scored.overlong:
            notes.append(f"{scored.overlong:,} rows of {name} are left out, since they are over max_prompt_length.")
        if shared := len(prompts & trained_on):
            notes.append(
                f"{shared:,} of the {len(prompts):,} prompts of {name} are in the training data, so they show "
                "nothing about new ones."
            )
    reader = SliceReader(goals)
    if isinstance(training, Dataset | IterableDataset) and len(reader.spellings(next(iter(training)))) == len(
        reader.columns
    ):
        notes += unseen_slices(read_slices(reader, training, "training data"), [each.slices for each in sets.values()])
    return notes


def unseen_slices(
    training: Mapping[str, Collection[str]], held_out: Sequence[Mapping[str, Collection[str]]]
) -> Iterator[str]:
    """A note for each column of which the training data has slices that no evaluation set has."""
    for column, names in training.items():
        if unseen := sorted(set(names).difference(*(each[column] for each in held_out))):
            more = f" and {len(unseen) - _MOST_NAMED:,} more" * (len(unseen) > _MOST_NAMED)
            yield (
                f"No held-out prompt that is used has {column} {', '.join(map(repr, unseen[:_MOST_NAMED]))}{more}, "
                "which the training data has. A verdict says nothing about such a slice."
            )
