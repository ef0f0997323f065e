"""What the reader of a verdict must know about how it was measured."""

from collections.abc import Mapping

from datasets import Dataset

from gd2po_trl.formats import digest
from gd2po_trl.rewards.scored_set import ScoredSet
from gd2po_trl.runs.evaluation_folder import describe_decoding
from gd2po_trl.shared_config import SharedConfig, completion_budget

_WITHOUT_EFFECT = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


def describe_sampling(args: SharedConfig) -> str:
    """The settings of decoding for which a verdict holds."""
    given = {name: getattr(args, name) for name in ("temperature", *_WITHOUT_EFFECT)} | (args.generation_kwargs or {})
    parts = [describe_decoding(given["temperature"] if given.get("do_sample", True) else None)]
    parts += [f"{name} {given[name]:g}" for name, plain in _WITHOUT_EFFECT.items() if given[name] not in (None, plain)]
    if budget := completion_budget(args):
        parts.append(f"at most {budget:,} tokens")
    return ", ".join(parts)


def caveats_on_sets(sets: Mapping[str, ScoredSet], training: object) -> list[str]:
    """Name the prompts that were left out, and those that the `training` data has too, unless that is a stream."""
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
    return notes
