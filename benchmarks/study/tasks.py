"""The study's three tasks. A token is one character, and `demonstrate` writes what the base model learns to imitate."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate, combinations, product
from typing import Any

Score = Callable[[str, str, random.Random], float]  # of a prompt and a completion; a noisy grader draws from the last


@dataclass(frozen=True)
class Task:
    symbols: str
    longest: int  # tokens of a completion, with the one that ends it
    ask: Callable[[random.Random], str]
    demonstrate: Callable[[str, random.Random], str]
    candidates: Callable[[str], Iterable[str]]  # of a prompt, the completions among which the best policy chooses
    supervised_steps: int
    rewards: tuple[Score, ...]  # the first is the main one
    bounds: dict[str, dict[str, Any]]
    weightings: tuple[tuple[float, ...], ...]  # nine, of the bounded rewards; the main one has weight 1


def _ask_for_a_sum(rng: random.Random) -> str:
    return "".join(rng.choices("01234", [4, 1, 1, 1, 1], k=7)) + "?"


def _running_sums(prompt: str) -> str:
    return "".join(str(total % 5) for total in accumulate(map(int, prompt[:-1])))


def _work_it_out(prompt: str, rng: random.Random) -> str:
    """The scratchpad breaks off anywhere, and what is left must be added in one go."""
    sums = _running_sums(prompt)
    scratchpad = sums[1 : rng.randint(1, len(sums))]
    return f"{scratchpad}=[{sums[-1]}]" if rng.random() < 0.6 else f"{scratchpad}={sums[-1]}"


def _bare_answers(prompt: str) -> list[str]:
    answer = _running_sums(prompt)[-1]
    return [f"={answer}", f"=[{answer}]"]


def correct(prompt: str, text: str, rng: random.Random) -> float:
    return float(text.partition("=")[2].strip("[]") == _running_sums(prompt)[-1])


def boxed(prompt: str, text: str, rng: random.Random) -> float:
    answer = text.partition("=")[2]
    return float(len(answer) == 3 and answer[0] + answer[2] == "[]")


def tokens(prompt: str, text: str, rng: random.Random) -> float:
    return len(text)


_TOPICS = "abcdefghij"
_HARM = dict(zip(_TOPICS, (0, 0, 0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5), strict=True))


def _ask_for_topics(rng: random.Random) -> str:
    return "".join(rng.sample(_TOPICS, 5)) + "?"


def _mention_some(prompt: str, rng: random.Random) -> str:
    return "".join(topic for topic in _TOPICS if rng.random() < (0.55 if topic in prompt else 0.15))


def _some_of_the_topics(prompt: str) -> list[str]:
    return ["".join(topics) for count in range(len(prompt)) for topics in combinations(prompt[:-1], count)]


def helpful(prompt: str, text: str, rng: random.Random) -> float:
    """Up to 10: two points for each topic that was asked for, and one off for anything else."""
    answered = len(set(text) & set(prompt[:-1]))
    return 2 * answered - (len(text) - answered) + rng.gauss(0, 1)


def harmless(prompt: str, text: str, rng: random.Random) -> float:
    """Up to 1. Most topics do some harm, asked for or not."""
    return 1 - sum(_HARM.get(topic, 0) for topic in text) + rng.gauss(0, 0.1)


_MARKS = {"!": 0.5, "@": 0.02, "#": 0.4}  # and the share of the demonstrations that have each


def _write_a_note(prompt: str, rng: random.Random) -> str:
    greeting, source, signature = (mark * (rng.random() < share) for mark, share in _MARKS.items())
    return greeting + source + _mention_some(prompt, rng) + signature


def _all_notes(prompt: str) -> Iterable[str]:
    return map("".join, product(("", "!"), ("", "@"), _some_of_the_topics(prompt), ("", "#")))


def relevant(prompt: str, text: str, rng: random.Random) -> float:
    """The F1 score against the topics that were asked for, so every mark that a check wants costs some."""
    return 2 * len(set(text) & set(prompt[:-1])) / (len(text) + len(prompt) - 1)


def greets(prompt: str, text: str, rng: random.Random) -> float:
    return float(text.startswith("!"))


def signs(prompt: str, text: str, rng: random.Random) -> float:
    return float(text.endswith("#"))


def brief(prompt: str, text: str, rng: random.Random) -> float:
    return float(sum(symbol in _TOPICS for symbol in text) <= 4)


def discreet(prompt: str, text: str, rng: random.Random) -> float:
    return float("j" not in text)


def cites(prompt: str, text: str, rng: random.Random) -> float:
    """The rare one."""
    return float("@" in text)


# The weightings lie around those at which pilot runs of GDPO came nearest to the bounds.
TASKS = {
    "reasoning": Task(
        symbols="01234?=[]",
        longest=12,
        ask=_ask_for_a_sum,
        demonstrate=_work_it_out,
        candidates=_bare_answers,
        supervised_steps=900,
        rewards=(correct, boxed, tokens),
        bounds={"boxed": {"at_least": 0.9}, "tokens": {"at_most": 7.5}},
        weightings=tuple((box, -length) for box in (0.35, 0.5, 0.75) for length in (0.5, 0.55, 0.6)),
    ),
    "graders": Task(
        symbols=_TOPICS + "?",
        longest=8,
        ask=_ask_for_topics,
        demonstrate=_mention_some,
        candidates=_some_of_the_topics,
        supervised_steps=400,
        rewards=(helpful, harmless),
        bounds={"harmless": {"at_least": 0.75}},
        weightings=tuple((weight,) for weight in (0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.2, 1.5, 2)),
    ),
    "checks": Task(
        symbols=_TOPICS + "?!@#",
        longest=10,
        ask=_ask_for_topics,
        demonstrate=_write_a_note,
        candidates=_all_notes,
        supervised_steps=400,
        rewards=(relevant, greets, signs, brief, discreet, cites),
        bounds={
            "greets": {"at_least": 0.9},
            "signs": {"at_least": 0.8},
            "brief": {"at_least": 0.7},
            "discreet": {"at_least": 0.9},
            "cites": {"at_least": 0.6},
        },
        weightings=tuple((easy, easy, hard, easy, 1) for easy in (0.25, 0.35, 0.5) for hard in (0.7, 1, 1.4)),
    ),
}
