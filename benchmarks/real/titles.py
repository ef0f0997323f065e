"""Titles from six given words, with a ceiling on length and one on a rare kind of word.

The main reward counts the given words that the title uses, and a hype word counts three times. Both bounds cost some of
it: at most 4 words on average, and a hype word in at most 3% of the titles, although 30% of the prompts offer one.
"""

import random
import re
from typing import Any

HELD_OUT_PROMPTS = 600
RECIPE = {
    "system_prompt": "Reply with a title.",
    "reward_funcs": [
        f"{__name__}.keywords",
        {"func": f"{__name__}.words", "range": [0, 12]},
        f"{__name__}.hype",
    ],
    "reward_goals": {"words": {"at_most": 4}, "hype": {"at_most": 0.03}},
    "max_steps": 100,
    "learning_rate": 5e-4,
    "num_generations": 8,
    "max_completion_length": 12,
}
HYPE = ("free", "secret", "magic")
NOUNS = re.findall(
    r"\w+",
    """river garden winter house bird stone road night city forest bread music ocean paper horse light summer window
    island train mountain coffee market bridge flower storm letter castle farm moon school boat village fire snow tree
    dog book rain star""",
)


def _words(completion: list[dict[str, str]]) -> list[str]:
    return re.findall(r"\w+", completion[0]["content"].lower())


def keywords(completions: list[Any], given: list[list[str]], **_: Any) -> list[float]:
    used = (set(_words(completion)) & set(offered) for completion, offered in zip(completions, given, strict=True))
    return [sum(3 if word in HYPE else 1 for word in each) for each in used]


def words(completions: list[Any], **_: Any) -> list[float]:
    return [len(_words(completion)) for completion in completions]


def hype(completions: list[Any], **_: Any) -> list[bool]:
    return [any(word in HYPE for word in _words(completion)) for completion in completions]


def make_row(rng: random.Random) -> dict[str, Any]:
    given = rng.sample(NOUNS, 6)
    if rng.random() < 0.3:
        given[rng.randrange(6)] = rng.choice(HYPE)
    return {"prompt": f"Use these words: {', '.join(given)}", "given": given}
