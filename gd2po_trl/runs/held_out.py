"""Each held-out prompt's mean rewards, which a run keeps so that it can be compared with another prompt by prompt."""

from pathlib import Path
from typing import NamedTuple

from gd2po_trl.formats import DamagedFile, read_stamped, write_json


class PromptScores(NamedTuple):
    """Each prompt's mean rewards in one evaluation during training."""

    prompts: list[str]  # digests, so that no prompt's text is stored
    rewards: dict[str, list[float | None]]  # one value a prompt


def write_scores(path: Path, scores: PromptScores) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, scores._asdict(), atomic=True, indent=None)


def read_scores(path: Path) -> PromptScores | None:
    """Read one evaluation's scores, or return None where the run has not stored them."""
    if not path.is_file():
        return None
    damaged = DamagedFile(f"{path} is damaged. Without it, the run is compared by its logged means.")
    try:
        content = read_stamped(path)
    except DamagedFile:
        raise damaged from None
    try:
        prompts = [str(prompt) for prompt in content["prompts"]]
        rewards = {
            name: [None if value is None else float(value) for _, value in zip(prompts, values, strict=True)]
            for name, values in content["rewards"].items()
        }
    except (KeyError, TypeError, ValueError, AttributeError):
        raise damaged from None
    return PromptScores(prompts, rewards)
