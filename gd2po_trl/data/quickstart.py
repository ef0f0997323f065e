"""The quickstart's task: turn a one-line request into a tool call. Generated here, so that it needs no download."""

import json
import random
from itertools import product
from typing import Any

NAME = "builtin:tool_calls"

_CITIES = ["Oslo", "Lima", "Cairo", "Tokyo", "Madrid", "Dublin", "Vienna", "Seoul", "Prague", "Boston", "Delhi", "Rome"]
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
_REQUESTS = {
    "weather": ["Check the weather in {city} on {day}.", "I am in {other}. What is {day}'s weather in {city}?"],
    "hotel": ["Find a hotel in {city} for {day}.", "After {other}, I need a hotel on {day} in {city}."],
    "flight": ["Get a flight to {city} on {day}.", "I want a {day} flight from {other} to {city}."],
    "taxi": ["Call a taxi in {city} on {day}.", "On {day} I need a taxi in {city}, not in {other}."],
}
_HELD_OUT_SHARE = 0.2


def tool_call_rows(split: str) -> list[dict[str, Any]]:
    """Generate the "train" or "test" split. No call occurs in both, and the rows are the same on every machine."""
    rng = random.Random(0)
    calls = list(product(_REQUESTS, _CITIES, _DAYS))
    rng.shuffle(calls)
    rows = [_row(tool, city, day, rng) for tool, city, day in calls]
    held_out = round(len(rows) * _HELD_OUT_SHARE)
    return {"test": rows[:held_out], "train": rows[held_out:]}[split]


def _answer(thought: str, tool: str, city: str, day: str) -> str:
    call = json.dumps({"name": tool, "parameters": {"city": city, "day": day}})
    return f"<think>{thought}</think>\n<tool_call>\n{call}\n</tool_call>"


def _row(tool: str, city: str, day: str, rng: random.Random) -> dict[str, Any]:
    other = rng.choice([name for name in _CITIES if name != city])
    return {
        "prompt": [
            {"role": "system", "content": f"Think, then call one tool: {', '.join(_REQUESTS)}."},
            {"role": "user", "content": "Check the weather in Paris on Friday."},
            {"role": "assistant", "content": _answer("I need the weather tool.", "weather", "Paris", "Friday")},
            {"role": "user", "content": rng.choice(_REQUESTS[tool]).format(city=city, day=day, other=other)},
        ],
        "ground_truth": _answer("", tool, city, day),
    }
