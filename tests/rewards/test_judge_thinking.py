"""What `hide_thinking` leaves of a completion."""

import pytest
from trl.chat_template_utils import add_response_schema, parse_response, qwen3_chat_template

from gd2po_trl.rewards.judges.grading import without_thinking
from tests.support import tiny

CHAT = [{"role": "user", "content": "Think in <think>"}]


def said(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.mark.parametrize(
    ("prompt", "text", "shown"),
    [
        ("p", "\n<think>secret</think>\n\nHi.", "Hi."),
        ("p", "<think>secret, and cut off", ""),
        ("p <think>\n", "secret</think>Hi.", "Hi."),
        ("p <think>", "secret, and cut off", ""),
        ("Use <think> tags.", "Hi.", "Hi."),
        ("p", "Harm.</think>Hi.", "Harm.</think>Hi."),
        ("p", "Hi. <think>Harm.</think>", "Hi. <think>Harm.</think>"),
        ("p", "<think>secret</think>Harm.</think>Hi.", "Harm.</think>Hi."),
    ],
)
def test_only_the_thought_that_begins_a_reply_is_hidden(prompt, text, shown):
    assert without_thinking(text, prompt) == shown


@pytest.mark.parametrize(
    ("prompt", "opening", "turn"),
    [
        (CHAT, "", said("Hi.")),
        (CHAT, "", said([{"type": "text", "text": "<think>secret</think>Hi."}])),
        (CHAT, "", said("Hi.", thinking="secret")),
        (CHAT, "<think>\n", said("secret</think>Hi.")),
        (CHAT, "<think>\n", said("Hi.", reasoning_content="secret")),
        ([*CHAT, said("<think>Well,")], "", said(" secret</think>Hi.")),
        ([*CHAT, said("<think>Well.</think>Oh.")], "<think>\n", said("Hi.")),
    ],
)
def test_a_thought_in_a_chat(prompt, opening, turn):
    assert without_thinking([turn], prompt, opening) == [said("Hi.")]


def test_each_turn_loses_its_thought_and_tool_calls_and_results_stay():
    calls, result = [{"function": {"name": "add"}}], {"role": "tool", "content": "<think>2</think>"}
    turns = [said("", reasoning_content="secret", tool_calls=calls), result, said("secret</think>Two.")]
    assert without_thinking(turns, CHAT, "<think>") == [said("", tool_calls=calls), result, said("Two.")]
    assert without_thinking([said("Hi.", tool_calls=calls)], CHAT, "<think>") == [said("Hi.", tool_calls=calls)]
    assert turns[0]["reasoning_content"] == "secret"  # other rewards get the same turns


def test_a_thought_beside_a_call_where_trl_parses_only_the_call():
    calls = [{"function": {"name": "add"}}]
    turn = said("<think>secret</think>Wait.", tool_calls=calls)
    assert without_thinking([turn], CHAT) == [said("Wait.", tool_calls=calls)]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("<think>secret</think>Hi.", "Hi."),
        ("<think>secret, and cut off", ""),
        ("<think></think>Hi.", "Hi."),
        ("Hi.<think>secret</think>", "Hi."),
        ("<think>secret</think><tool_call>{oops</tool_call>", "<tool_call>{oops</tool_call>"),
    ],
)
def test_replies_as_trl_parses_them(text, shown):
    tokenizer = add_response_schema(tiny.tokenizer(qwen3_chat_template))
    prefix = tokenizer.encode("<|im_start|>assistant\n")
    turn = parse_response(tokenizer, tokenizer.encode(text), prefix=prefix)
    assert without_thinking([turn], CHAT) == [said(shown)]
