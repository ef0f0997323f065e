"""What works with TRL works with us."""

import json
from functools import partial, update_wrapper
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from gd2po_trl import GD2POTrainer
from gd2po_trl.commands.startup import load_recipe
from gd2po_trl.commands.wiring import build_rewards
from gd2po_trl.common.messages import UserError
from tests.support import classifiers, processes, runs, tiny

pytestmark = pytest.mark.slow

PLAIN_TRL = {"config_class": GRPOConfig, "use_cpu": not torch.cuda.is_available()}
GRPO = {"conflict_filter": "none", "multi_objective_aggregation": "sum_then_normalize"}


def added_term(model, inputs):
    """Counts once a micro-batch, and runs the model on every row of it."""
    logits = model(input_ids=inputs["completion_ids"][:, :1]).logits
    return logits.square().mean() + model.get_input_embeddings().weight.square().sum()


class OuterLoss:
    def compute_loss(self, model, inputs, *args, **kwargs):
        return super().compute_loss(model, inputs, *args, **kwargs) + added_term(model, inputs)


class InnerLoss(GRPOTrainer):
    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, inputs) + added_term(model, inputs)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ((OuterLoss, GD2POTrainer), (OuterLoss, GRPOTrainer)),
        ((InnerLoss, GD2POTrainer), (InnerLoss,)),
        ((GD2POTrainer, InnerLoss), (InnerLoss,)),
    ],
)
def test_a_subclass_with_its_own_loss_gets_trls_gradient_and_is_told(model, warned, ours, theirs):
    groups = (runs.MIXED, runs.FLAT, runs.AGREEING, runs.FLAT)
    actual = runs.train(model, groups, trainer_class=type("Ours", ours, {}), **GRPO)
    expected = runs.train(model, groups, trainer_class=type("Theirs", theirs, {}), **PLAIN_TRL)
    assert runs.relative_error(actual.gradients[0], expected.gradients[0]) < 1e-5
    assert len(warned("Loss overrides")) == 2


def test_a_loss_that_is_set_on_the_object_sees_every_micro_batch_with_its_own_tensors(model):
    class Adding(GD2POTrainer):
        def _generate_and_score_completions(self, inputs):
            return super()._generate_and_score_completions(inputs) | {"features": torch.ones(len(inputs), 300)}

    trainer, seen = runs.make(model, trainer_class=Adding), []
    loss = trainer._compute_loss
    trainer._compute_loss = lambda model, inputs: seen.append(inputs["features"].shape) or loss(model, inputs)
    trainer.train()
    assert seen == [(4, 300)] * 4


def test_a_partial_under_its_functions_name_and_columns_from_a_transform(model):
    def near(completions, answer, target, **_):
        return [-abs(len(text) - target) + bonus for text, bonus in zip(completions, answer, strict=True)]

    data = Dataset.from_dict({"text": list("abcd")})
    data = data.with_transform(lambda rows: {"prompt": rows["text"], "answer": [100] * len(rows["text"])})
    extras = {"train_dataset": data, "eval_dataset": data, "rollout_func": None}
    trainer = runs.train(
        model, rewards=[update_wrapper(partial(near, target=3), near)], trainer_options=extras, max_completion_length=4
    )
    assert 90 < runs.logged(trainer, "rewards/near/mean")[0] <= 100


@pytest.mark.parametrize(("is_chat", "pad_token"), [(False, "<pad>"), (True, "<|im_end|>")])
def test_reward_model_name_or_path_scores_as_in_trls_script(model, is_chat, pad_token):
    judge = classifiers.save_classifier(Path("judge"), tiny.tokenizer(pad_token=pad_token))
    prompts = [[{"role": "user", "content": "x" * n}] if is_chat else "x" * n for n in range(1, 5)]
    extras = {"train_dataset": Dataset.from_dict({"prompt": prompts}), "rollout_func": None}
    theirs = runs.train(
        model, rewards=[judge], trainer_class=GRPOTrainer, trainer_options=extras, max_completion_length=4, **PLAIN_TRL
    )
    (ours,) = build_rewards(load_recipe(None, ["--model_name_or_path", model, "--reward_model_name_or_path", judge]))
    scores = ours(prompts=list(theirs._logs["prompt"]), completions=list(theirs._logs["completion"]))
    assert scores == pytest.approx(list(theirs._logs["rewards"]["judge"]), abs=1e-4)


def test_a_reward_file_named_like_a_library_gets_the_library(model, monkeypatch, tmp_path):
    Path("installed").mkdir()
    Path("installed/some_grader.py").write_text("GRADE = 7")
    Path("some_grader.py").write_text("from some_grader import GRADE\n\ndef grade(**_):\n    return [GRADE]\n")
    monkeypatch.syspath_prepend(tmp_path / "installed")
    monkeypatch.syspath_prepend(tmp_path)  # as `python -m` has it
    (reward,) = build_rewards(load_recipe(processes.write_recipe(model, reward_funcs=["some_grader.py:grade"]), []))
    assert reward(completions=["a"]) == [7]


@pytest.mark.parametrize("model_type", ["llama", "gemma"])
def test_a_stray_sliding_window_samples_as_in_trl(tmp_path, warned, model_type):
    model = tiny.save_model(tmp_path / "model", model_type, sliding_window=4)
    ours, theirs = (
        runs.sampling(model, max_steps=1, save_strategy="no", **more) for more in ({}, {"trainer_class": GRPOTrainer})
    )
    for trainer in (ours, theirs):
        torch.manual_seed(0)
        trainer.train()
    assert ours._logs["completion"] == theirs._logs["completion"]
    assert len(warned("the config has a sliding window")) == 1


@pytest.mark.parametrize("beta", [0, 0.1])
def test_a_frozen_adapter_is_refused(model, beta):
    runs.make(model, trainer_options={"peft_config": runs.lora()}).save_model("adapter")

    def load(**options):
        return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), "adapter", **options)

    with pytest.raises(UserError, match="is_trainable=True"):
        runs.train(load(), beta=beta)
    assert runs.train(load(is_trainable=True), beta=beta).gradients[0].any()


def test_the_printed_table_shows_users_text_as_text(gd2po, model):
    entries = [{"name": "[/red]\x1b[2J", "func": "my_rewards.py:letters"}]
    recipe = processes.write_recipe(model, reward_funcs=entries, log_completions=True, max_steps=1)
    Path("prompts.jsonl").write_text((json.dumps({"prompt": "\x1b]0;hi"}) + "\n") * 2)
    output = gd2po("train", "--config", recipe)
    assert "\x1b" not in output and r"\x1b]0" in output and "Step 1" in output
