"""The quickstart's task: turn a one-line request into a tool call. Generated here, so that it needs no download."""

import json
import random
from itertools import product
from typing import Any

NAME = "builtin:tool_calls"

_CITIES = ["Oslo", "Lima", "Cairo", "Tokyo", "Madrid", "Dublin", "Vienna", "Seoul", "Prague", "Boston", "Delhi", "Rome"]
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
_GOODS = ["apples", "pens", "candles", "lemons", "socks", "stamps", "eggs", "plates", "towels", "bulbs"]
_WORDS = ["bread", "river", "window", "garden", "winter", "horse", "cloud", "bridge", "table", "moon"]
_LANGUAGES = ["French", "German", "Spanish", "Italian", "Polish", "Dutch"]
_COUNTS = list(range(2, 10))

# Each tool's parameters with their values, and the ways to ask for it.
_TOOLS: dict[str, tuple[dict[str, list[Any]], list[str]]] = {
    "weather": (
        {"city": _CITIES, "day": _DAYS},
        ["Will it rain in {city} on {day}?", "How warm is {city} on {day}?"],
    ),
    "hotel": (
        {"city": _CITIES, "nights": _COUNTS},
        ["Book a room in {city} for {nights} nights.", "I need a bed for {nights} nights in {city}."],
    ),
    "order": (
        {"item": _GOODS, "count": _COUNTS},
        ["Buy {count} {item}.", "We are out of {item}, get {count} more."],
    ),
    "translate": (
        {"word": _WORDS, "language": _LANGUAGES},
        ["How do you say {word} in {language}?", "What is the {language} for {word}?"],
    ),
    "flight": (
        {"origin": _CITIES[:8], "destination": _CITIES[4:]},
        ["Fly me from {origin} to {destination}.", "Find a plane to {destination} from {origin}."],
    ),
}
_HELD_OUT_SHARE = 0.2


def tool_call_rows(split: str) -> list[dict[str, Any]]:
    """The rows of "train" or "test". No call occurs in both, and the rows are the same on every machine."""
    rng = random.Random(0)
    calls = [
        (tool, dict(zip(parameters, values, strict=True)))
        for tool, (parameters, _) in _TOOLS.items()
        for values in product(*parameters.values())
        if len(set(values)) == len(values)
    ]
    rng.shuffle(calls)
    rows = [_row(tool, parameters, rng.choice(_TOOLS[tool][1])) for tool, parameters in calls]
    held_out = round(len(rows) * _HELD_OUT_SHARE)
    return {"test": rows[:held_out], "train": rows[held_out:]}[split]


def _answer(thought: str, tool: str, parameters: dict[str, Any]) -> str:
    return f"<think>{thought}</think>\n<tool_call>\n{json.dumps({'name': tool, 'parameters': parameters})}\n</tool_call>"


def _row(tool: str, parameters: dict[str, Any], request: str) -> dict[str, Any]:
    tools = ", ".join(f"{name}({', '.join(arguments)})" for name, (arguments, _) in _TOOLS.items())
    example = _answer("They want a forecast, so I call weather.", "weather", {"city": "Paris", "day": "Friday"})
    return {
        "prompt": [
            {"role": "system", "content": f"Think, then call one tool: {tools}."},
            {"role": "user", "content": "Is it sunny in Paris on Friday?"},
            {"role": "assistant", "content": example},
            {"role": "user", "content": request.format(**parameters)},
        ],
        "ground_truth": _answer("", tool, parameters),
    }
