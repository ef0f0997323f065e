"""Mistakes that are refused before the model loads, and settings that get a warning."""

import pytest
import trl.trainer.grpo_trainer
from datasets import Dataset
from trl import GRPOConfig

from gd2po_trl import GD2POConfig, GD2POTrainer
from gd2po_trl.common.messages import UserError
from gd2po_trl.data.tokens import PromptLimit
from gd2po_trl.rewards import tool_correctness_reward
from tests.support import runs, tiny


def length(completions, **_):
    return [len(text) for text in completions]


def prompts(*sizes):
    return Dataset.from_dict({"prompt": ["x" * (size - 1) + "!" for size in sizes]})


def sampling(model, data, rewards=(length,), eval_dataset=None, **options):
    extras = {"train_dataset": data, "eval_dataset": eval_dataset, "rollout_func": None}
    return runs.make(model, rewards=rewards, trainer_options=extras, **{"max_completion_length": 4} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conflict_filter": "sign"}, "'snr', 'hard', 'none'"),
        ({"snr_threshold": 1.5}, "from 0 to 1"),
        ({"overlong_prompts": "cut"}, "'drop', 'truncate_left'"),
        ({"loss_type": "ppo"}, "loss_type must be one of"),
        ({"num_generations": 0}, "num_generations must be a whole number"),
        ({"temperature": 0}, "temperature must be above 0"),
        ({"multi_objective_aggregation": "sum_then_normalize"}, "conflict_filter 'none'"),
        ({"num_generations": 3}, "divisible"),
        ({"reward_weights": [1, 2]}, "1 rewards and 2 weights"),
        ({"reward_weights": [0]}, "at least one not 0"),
        ({"reward_weights": ["x"]}, "reward_weights"),
        ({"rewards": []}, "no reward"),
        ({"rewards": [3]}, "must be a function"),
        ({"rewards": [lambda completions: 0]}, r"add \*\*kwargs"),
        ({"rewards": [lambda completion, **_: 0]}, "Did you mean 'completions'"),
        ({"rewards": [tool_correctness_reward]}, r"takes 'ground_truth'.*columns: \['prompt'\]"),
        (
            {
                "rewards": [tool_correctness_reward],
                "data": prompts(2, 2).add_column("ground_truth", ["<think>", "<tool_call>x</tool_call>"]),
            },
            "Row 2 of the training data: ground_truth has a call that is not",
        ),
        ({"data": Dataset.from_dict({"prompt": [], "answer": []})}, r"no rows. Its columns: \['prompt', 'answer'\]"),
        ({"data": Dataset.from_dict({"text": ["a"]})}, r"no 'prompt' column. Its columns: \['text'\]"),
        ({"eval_dataset": {"x": Dataset.from_dict({"text": ["a"]})}}, "evaluation set 'x' has no 'prompt'"),
        ({"data": prompts(3, 3, 3)}, "3 usable rows.*takes 4 prompts.*lower generation_batch_size"),
        ({"data": prompts(3, 3, 3).to_iterable_dataset()}, "3 usable rows"),
        ({"data": prompts(3, 3, 3, 9), "max_prompt_length": 5}, "3 usable rows"),
        ({"max_prompt_length": 2}, "4 of 4 prompts.*longer than max_prompt_length = 2"),
    ],
)
def test_refused_before_the_model_loads(model, monkeypatch, options, message):
    monkeypatch.setattr(trl.trainer.grpo_trainer, "create_model_from_path", lambda *a, **k: pytest.fail("it loaded"))
    with pytest.raises(UserError, match=message):
        sampling(model, **{"data": prompts(3, 4, 5, 6)} | options)


def test_messages_need_a_chat_template_unless_a_rollout_func_renders_them(model, warned):
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": "hi"}]] * 4})
    extras = {"train_dataset": data, "processing_class": tiny.tokenizer(chat_template=None)}
    with pytest.raises(UserError, match="chat template cannot render"):
        runs.make(model, rewards=[length], trainer_options=extras | {"rollout_func": None})
    limit = PromptLimit.for_model(model, extras["processing_class"], runs.config(), None, can_cut=False)
    assert limit.apply(data, "data") is data and len(warned("not held to max_prompt_length")) == 1


def test_a_grpo_config_is_refused(model):
    with pytest.raises(UserError, match="must be a GD2POConfig, not a GRPOConfig"):
        GD2POTrainer(model, length, GRPOConfig(use_cpu=True), prompts(3))


def test_no_config_and_one_bare_reward(model):
    trainer = GD2POTrainer(model, length, train_dataset=prompts(3))
    assert isinstance(trainer.args, GD2POConfig) and trainer.reward_func_names == ["length"]


@pytest.mark.parametrize("streaming", [False, True])
def test_prompts_beyond_the_context_are_dropped_and_counted(model, warned, streaming):
    data = prompts(3, 1021, 1020, 5, 6)  # a context of 1,024 leaves 1,020
    trainer = sampling(model, data.to_iterable_dataset() if streaming else data)
    assert [len(row["prompt"]) for row in trainer.train_dataset] == [3, 1020, 5, 6]
    assert len(warned("max_prompt_length = 1020 tokens: 1" if streaming else "1 of 5 prompts")) == 1


def test_overlong_prompts_can_be_cut_on_the_left(model, warned):
    trainer = sampling(model, prompts(3, 30, 5, 40), max_prompt_length=5, overlong_prompts="truncate_left")
    trainer.train()
    seen = [
        trainer.processing_class.decode(b["prompt_ids"][0], skip_special_tokens=True) for b in trainer._buffered_inputs
    ]
    assert seen == ["xx!", "xxxx!", "xxxx!", "xxxx!"]
    assert len(warned("cut on the left")) == len(warned("2 of 4 prompts")) == 1


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"scale_rewards": "batch"}, "scale_rewards = 'batch' is ignored"),
        ({"conflict_filter": "hard", "snr_threshold": 0.5}, "snr_threshold is ignored"),
        ({"reward_goals": {"second": {"at_most": 0.5}}, "snr_threshold": 0.5}, "by default under a bound"),
        (
            {"conflict_filter": "none", "multi_objective_aggregation": "sum_then_normalize", "drop_flat_groups": True},
            "drop_flat_groups = True is ignored",
        ),
        ({"model_init_kwargs": {"dtype": "bfloat16"}}, "no float32 master copy"),
        ({"max_completion_length": 2000}, "context of 1024 tokens cannot hold"),
    ],
)
def test_one_warning(model, warned, options, warning):
    runs.make(model, **options)
    assert len(warned()) == len(warned(warning)) == 1


def test_sound_settings_get_no_warning(model, warned):
    runs.make(model, model_init_kwargs={"dtype": "bfloat16"}, trainer_options={"peft_config": runs.lora()})
    assert warned() == []


class Clipped(GD2POTrainer):
    def compute_advantages(self, rewards, **batch):
        return super().compute_advantages(rewards, **batch).advantages.clamp(-2, 2)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "GD²PO-SNR (conflict_filter: snr, snr_threshold: 0.8). For GDPO, set"),
        ({"conflict_filter": "hard"}, "GD²PO-Hard"),
        ({"conflict_filter": "none"}, "GDPO"),
        ({"conflict_filter": "none", "multi_objective_aggregation": "sum_then_normalize"}, "GRPO"),
        ({"trainer_class": Clipped}, "Clipped.compute_advantages, which overrides GD²PO-SNR"),
    ],
)
def test_a_script_without_logging_first_names_its_estimator(model, capsys, options, name):
    runs.make(model, **options)
    assert capsys.readouterr().err.startswith(f"Estimator: {name}")
