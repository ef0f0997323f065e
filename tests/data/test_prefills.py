"""Prompts that end in an unfinished assistant turn."""

import json
from pathlib import Path

import pytest
from datasets import Dataset
from trl.chat_template_utils import qwen3_chat_template

from gd2po_trl import AsyncGD2POConfig, AsyncGD2POTrainer
from gd2po_trl.common.messages import UserError
from gd2po_trl.data.tokens import PromptLimit, checked_for_prefills, refuse_prefills_beside, render_prompts
from gd2po_trl.rewards.models import InputFormat
from tests.support import processes, runs, tiny
from tests.support.replies import QUESTION, parsing_tokenizer, prefilled, score_replies

NEW_TURN = "<|im_start|>user\nq<|im_end|><|im_start|>assistant\n"
PROMPTS = [prefilled("Well, "), QUESTION]


def test_an_unfinished_turn_stays_open_and_is_measured_so():
    tokenizer = tiny.tokenizer()
    assert render_prompts(tokenizer, PROMPTS) == [f"{NEW_TURN}Well, ", NEW_TURN]
    assert render_prompts(tokenizer, PROMPTS[:1]) == [f"{NEW_TURN}Well, "]
    limit = len(tokenizer.encode(NEW_TURN))
    assert PromptLimit(tokenizer, limit).misfits(Dataset.from_dict({"prompt": PROMPTS}), "data") == {0: limit + 6}


def test_qwen3s_template_writes_an_empty_thought_first():
    (text,) = render_prompts(tiny.tokenizer(qwen3_chat_template), PROMPTS[:1])
    assert text.endswith("assistant\n<think>\n\n</think>\n\nWell, ")


def test_a_reward_gets_the_prefill_and_the_rest_apart_unless_trl_parses_replies():
    def noting(completions, reply_opening, **_):
        seen.append((reply_opening[0], completions[0][0]["content"]))
        return [0]

    seen = []
    for tokenizer in (tiny.tokenizer(), parsing_tokenizer()):
        score_replies(noting, ["yes."], tokenizer, PROMPTS[0])
    assert seen == [("Well, ", "yes."), ("Well, ", "Well, yes.")]


@pytest.mark.parametrize("content", ["yes.", "Well, yes."])
def test_a_reward_model_reads_one_turn(content):
    tokenizer = tiny.tokenizer()
    encoded = InputFormat("chat", ()).encode(tokenizer, PROMPTS[0], [{"role": "assistant", "content": content}])
    assert tokenizer.decode(encoded["input_ids"]) == f"{NEW_TURN}Well, yes.<|im_end|>"


@pytest.mark.slow
def test_training_evaluation_and_the_commands_continue_it_as_they_would_its_plain_text(gd2po, model):
    noting = "\ndef noting(completion_ids, **_):\n    open('seen', 'a').writelines(f'{i}\\n' for i in completion_ids)\n"
    noting += "    return [0] * len(completion_ids)\n"
    settings = {"reward_funcs": ["my_rewards.py:noting"], "top_k": 1, "max_steps": 1, "learning_rate": 0}
    settings |= {"eval_datasets": {"same": "prompts.jsonl"}, "eval_strategy": "steps", "eval_steps": 1}
    recipe = processes.write_recipe(model, noting, **settings)

    def completions(prompts, folder, *command):
        Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        Path("seen").write_text("")
        gd2po(*command, "--config", recipe, "--output_dir", folder)
        return set(Path("seen").read_text().splitlines())

    expected = completions([f"{NEW_TURN}Well, ", NEW_TURN], "plain", "eval", "rewards")
    assert len(expected) == 2
    for command in (["train"], ["eval", "rewards"], ["diagnose"]):
        assert completions(PROMPTS, command[0], *command) == expected


def test_the_async_trainer_refuses_it_in_any_row():
    data = Dataset.from_dict({"prompt": PROMPTS[::-1]})
    with pytest.raises(UserError, match="'Well, ', which cannot be continued by the async trainer"):
        AsyncGD2POTrainer("model", runs.total, AsyncGD2POConfig("out"), data)
    stream = iter(checked_for_prefills(data.to_iterable_dataset(), "here"))
    assert next(stream) == {"prompt": QUESTION}
    with pytest.raises(UserError, match="cannot be continued here"):
        next(stream)


def test_environments_and_images_refuse_it():
    with pytest.raises(UserError, match="with an environment"):
        refuse_prefills_beside(PROMPTS, has_environment=True)
    with pytest.raises(UserError, match="with images"):
        refuse_prefills_beside([*PROMPTS, [{"role": "user", "content": [{"type": "image"}]}]], has_environment=False)
