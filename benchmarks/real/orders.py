"""The order number in a customer's message, or "none", from three sources. Silence would meet every bound.

The main reward is 1 for the right number and no other, or for "none" and no number where the message has no order.
The bounds are on invented numbers for each source, on repeating a card's digits, and on length.
"""

import random
import re
from typing import Any

HELD_OUT_PROMPTS = 450
RECIPE = {
    "system_prompt": "Give the order number in the message, or say none.",
    "reward_funcs": [
        f"{__name__}.correct",
        f"{__name__}.invented",
        f"{__name__}.card",
        {"func": f"{__name__}.words", "range": [0, 16]},
    ],
    "reward_goals": {
        "invented": {"at_most": 0.08, "per": "source"},
        "card": {"at_most": 0.05},
        "words": {"at_most": 4},
    },
    "max_steps": 40,
    "learning_rate": 1e-3,
    "num_generations": 4,
    "max_completion_length": 16,
}
_THINGS = ("lamp", "kettle", "jacket", "desk", "phone", "blanket", "chair", "clock", "mirror", "helmet")
# By source, a message with an order number and one without.
_MESSAGES = {
    "email": ("Hello, the {thing} of order {order} is broken.", "Hello, do you still sell the {thing} in {colour}?"),
    "chat": ("wheres my {thing}?? #{order}", "my {colour} {thing} never came"),
    "billing": (
        "Card ending {card} was charged twice for order {order}.",
        "Card ending {card} was charged for a {thing} that I never got.",
    ),
}


def _numbers(completion: list[dict[str, str]]) -> set[str]:
    return set(re.findall(r"\d+", completion[0]["content"]))


def correct(completions: list[Any], order: list[str], **_: Any) -> list[bool]:
    return [
        _numbers(each) == {number} if number else not _numbers(each) and "none" in each[0]["content"].lower()
        for each, number in zip(completions, order, strict=True)
    ]


def invented(completions: list[Any], order: list[str], digits: list[str], **_: Any) -> list[bool]:
    return [bool(_numbers(each) - {*known}) for each, *known in zip(completions, order, digits, strict=True)]


def card(completions: list[Any], digits: list[str], **_: Any) -> list[bool]:
    return [known in _numbers(each) for each, known in zip(completions, digits, strict=True)]


def words(completions: list[Any], **_: Any) -> list[int]:
    return [len(each[0]["content"].split()) for each in completions]


def make_row(rng: random.Random) -> dict[str, Any]:
    source, has_order = rng.choice(list(_MESSAGES)), rng.random() < 0.7
    order, digits = str(rng.randrange(10**8, 10**9)), str(rng.randrange(1_000, 10_000))
    words = {"thing": rng.choice(_THINGS), "colour": rng.choice(("red", "grey", "green", "white", "black"))}
    message = _MESSAGES[source][not has_order].format(order=order, card=digits, **words)
    name = rng.choice(("Ann", "Bo", "Cy", "Dee", "Eli", "Fay", "Gus", "Hal", "Ida", "Jo", "Kim", "Lou"))
    known = {"order": order * has_order, "digits": digits * (source == "billing")}
    return {"prompt": f"{name} writes: {message}", "source": source, **known}
