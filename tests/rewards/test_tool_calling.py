import json
import random
import re
from pathlib import Path

import pytest

from gd2po_trl.rewards import Reward, think_length_reward, tool_correctness_reward, tool_format_reward
from tests.support.replies import parsing_tokenizer, score_replies

REFERENCE = [json.loads(line) for line in (Path(__file__).parents[1] / "reference/tool_rewards.jsonl").open()]
CALL = '{"name": "f", "parameters": {"x": 1}}'
TRUTH = f"<think> t </think>\n<tool_call>\n{CALL}\n</tool_call>"
REWARDS = {"correctness": tool_correctness_reward, "format": tool_format_reward, "length": think_length_reward}


def scores(completion, truth=TRUTH):
    return {name: reward(completions=[completion], ground_truth=[truth])[0] for name, reward in REWARDS.items()}


@pytest.mark.parametrize("case", REFERENCE)
def test_matches_the_released_code(case):
    expected = pytest.approx({name: case[name] for name in REWARDS}, abs=1e-5)
    assert scores(case["completion"], case["ground_truth"]) == expected
    assert scores([{"role": "assistant", "content": case["completion"]}], case["ground_truth"]) == expected


@pytest.mark.parametrize("blocks", [[], ["tool_call"], ["response"], ["tool_call", "response"]])
def test_format_is_the_obvious_regular_expression(blocks):
    shapes = {"tool_call": "\n<tool_call>\n{}\n</tool_call>", "response": "\n<response>{}</response>"}
    template = "<think>{}</think>" + "".join(shapes[name] for name in blocks)
    pattern, rng, outcomes = re.compile(template.replace("{}", ".*?"), re.S), random.Random(0), set()
    pieces = ["x", "\n", "", *(f"<{end}{tag}>" for end in ("", "/") for tag in ("think", "tool_call", "response"))]
    for _ in range(3000):
        parts = re.split(r"(</?\w+>|\n)", template.replace("{}", "x"))
        for _ in range(rng.randint(0, 2)):
            place = rng.randrange(len(parts))
            parts[place : place + rng.randint(0, 2)] = [rng.choice(pieces)]
        text = "".join(parts).strip()
        expected = bool(pattern.fullmatch(text)) and all(
            text.count(f"<{e}{n}>") == 1 for n in blocks for e in ("", "/")
        )
        assert scores(text, template.replace("{}", CALL))["format"] == expected, text
        outcomes.add(expected)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "line",
    [
        "[" * 200_000,
        '{"a":' * 100_000,
        '{"name": "f", "parameters": ' + "[" * 900 + "]" * 900 + "}",
        "9" * 100_000,
        '{"name": ["f"], "parameters": {}}',
        '{"name": "f", "parameters": null}',
        "\ud800\x00",
        "",
        "null",
        "</think>\n<tool_call>\n" * 50_000,
    ],
    ids=range(10),
)
def test_a_broken_call_scores_the_least(line):
    assert scores(f"<think></think>\n<tool_call>\n{line}\n</tool_call>")["correctness"] == -3


@pytest.mark.parametrize(
    "completion", [None, [], [{}], [{"role": "assistant", "content": None}], [{"tool_calls": [3]}]]
)
def test_a_completion_without_text(completion):
    assert scores(completion) == {"correctness": -3, "format": 0, "length": 0}


def test_a_completion_that_trl_has_parsed():
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    turn = {"role": "assistant", "content": "", "reasoning_content": "word " * 256, "tool_calls": [call]}
    assert scores([turn, {"role": "tool", "content": "<think>"}]) == {"correctness": 3, "format": 1, "length": 0.5}


@pytest.mark.parametrize("name", REWARDS)
def test_a_tokenizer_whose_replies_trl_parses_changes_no_score(name):
    texts, truths, expected = ([case[key] for case in REFERENCE] for key in ("completion", "ground_truth", name))
    for entry in (REWARDS[name], Reward(REWARDS[name].__name__)):
        found = score_replies(entry, texts, parsing_tokenizer(), ground_truth=truths)
        assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("has_tools", "expected"), [(True, 3), (False, -3)])
def test_the_chat_templates_own_format_for_calls_counts_only_in_a_run_with_tools(has_tools, expected):
    texts, tokenizer = [TRUTH.replace("parameters", "arguments")], parsing_tokenizer()
    found = score_replies(tool_correctness_reward, texts, tokenizer, has_tools=has_tools, ground_truth=[TRUTH])
    assert found == [expected]


def test_target_words_and_a_missing_ground_truth():
    assert think_length_reward(["<think>a b c</think>"], target_words=4) == [0.75]
    assert scores(TRUTH, None) == {"correctness": None, "format": None, "length": 0}
