"""What the trainer and the commands sample: the prompts' tokens, where completions stop, and the random numbers."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from tokenizers.processors import TemplateProcessing

from gd2po_trl.common.messages import UserError
from gd2po_trl.common.scoped import replaced
from gd2po_trl.data.tokens import PromptLimit, tokenize_prompts
from tests.support import processes, runs, tiny

pytestmark = pytest.mark.slow

RECORDING = """
def recording(completion_ids, completions, **kwargs):
    import json
    with open("seen.jsonl", "a") as file:
        file.writelines(json.dumps(pair) + "\\n" for pair in zip(completion_ids, completions))
    return [len(ids) for ids in completion_ids]
"""
DIGITS = list("0123456789")


@pytest.mark.parametrize(("pad_token", "stated_in"), [("<pad>", "model"), ("<|im_end|>", "recipe")])
def test_a_completion_ends_with_its_stop_string(gd2po, tmp_path, pad_token, stated_in):
    model = tiny.save_model(tmp_path / "model")
    tiny.tokenizer(pad_token=pad_token).save_pretrained(model)
    options = {"reward_funcs": ["my_rewards.py:recording"], "max_completion_length": 24, "test_split_size": 4}
    if stated_in == "recipe":
        options["generation_kwargs"] = {"stop_strings": DIGITS}
    else:
        Path(model, "generation_config.json").write_text(json.dumps({"stop_strings": DIGITS}))
    recipe = processes.write_recipe(model, RECORDING, **options)
    for command in (["train"], ["eval", "rewards", "--samples", 4, "--output_dir", "eval"]):
        Path("seen.jsonl").unlink(missing_ok=True)
        gd2po(*command, "--config", recipe)
        seen = [json.loads(line) for line in Path("seen.jsonl").read_text().splitlines()]
        stopped = [(ids, text) for ids, text in seen if set(text) & set(DIGITS)]
        assert len({len(ids) for ids, _ in stopped}) > 2 and len(stopped) < len(seen)
        for ids, text in stopped:
            assert text[-1] in DIGITS and not set(text[:-1]) & set(DIGITS) and ids[-1] not in (tiny.PAD, tiny.END)
    cut_off = [ids[-1] != tiny.END and not set(text) & set(DIGITS) for ids, text in seen]
    assert json.loads(Path("eval/metrics.json").read_text())["sets"]["test"]["length"]["cut_off"] == np.mean(cut_off)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generation_kwargs": {"stop_strings": [3]}}, "must be a list of texts"),
        ({"generation_kwargs": {"stop_strings": "."}, "mask_truncated_completions": True}, "never be trained on"),
    ],
)
def test_stop_strings_that_cannot_work_are_refused(model, options, message):
    with pytest.raises(UserError, match=message):
        runs.sampling(model, **options)


@pytest.mark.parametrize("order", [1, -1])
def test_each_plain_prompt_begins_with_one_bos_token(model, order):
    tokenizer = tiny.tokenizer(bos_token="<|im_start|>")
    template = TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", tiny.START)])
    tokenizer.backend_tokenizer.post_processor = template
    prompts = ["<|im_start|>ab", "ab"][::order]
    expected = [[tiny.START, *tokenizer.convert_tokens_to_ids(["a", "b"])]] * 2
    trainer = runs.make(model, trainer_options={"processing_class": tokenizer})
    assert trainer._tokenize_prompts(prompts)[0] == tokenize_prompts(tokenizer, prompts) == expected
    assert PromptLimit(tokenizer, 2).misfits(Dataset.from_dict({"prompt": prompts}), "data") == {0: 3, 1: 3}


def draws():
    return random.random(), np.random.random(), float(torch.rand(()))


def test_a_verdict_draws_its_own_numbers_from_every_generator(model):
    drawn = []

    def drawing(completions, **_):
        drawn.append(draws())
        return [True] * len(completions)

    held_out = Dataset.from_dict({"prompt": ["one"]})
    goals = {"drawing": {"at_least": 0.5}}
    trainer = runs.sampling(model, eval_dataset=held_out, rewards=[drawing], reward_goals=goals)
    trainer.verify()  # its first one runs the model's checks
    after = []
    for verifies in (True, False):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        if verifies:
            trainer.verify()
        after.append(draws())
    assert after[0] == after[1] and drawn[0] == drawn[1] != after[0]


def test_the_ranks_of_one_engine_draw_the_same_numbers(model, monkeypatch):
    trainer = runs.sampling(model, vllm_tensor_parallel_size=2, vllm_mode="colocate")
    by_rank = []
    for rank in range(4):
        monkeypatch.setattr(type(trainer.args), "process_index", rank)
        with replaced(trainer, use_vllm=True), trainer._own_random_numbers():
            by_rank.append(draws())
    assert by_rank[0] == by_rank[1] != by_rank[2] == by_rank[3]


def test_each_evaluation_set_is_named_once_in_its_metrics(model):
    sets = {name: Dataset.from_dict({"prompt": ["one", "two"]}) for name in ("math", "code")}
    metrics = runs.sampling(model, eval_dataset=sets, per_device_eval_batch_size=8).evaluate()
    means = {key for key in metrics if key.endswith("parity/mean")}
    assert means == {"eval_math_rewards/parity/mean", "eval_code_rewards/parity/mean"}
