"""Real trainers whose completions and rewards are fixed by the test."""

import random

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback

from gd2po_trl import GD2POConfig, GD2POTrainer
from tests.support import tiny

# Each group's two rewards, one value a rollout.
MIXED = ([1, 1, 0, 0], [0.9, 0.1, 0.2, 0.8])  # the second and the last conflict
AGREEING = ([1, 0, 0, 0], [0.5, 0.1, 0.2, 0.2])
OPPOSED = ([1, 0, 1, 0], [0, 1, 0, 1])  # all conflict
FLAT = ([1, 1, 1, 1], [0.3, 0.3, 0.3, 0.3])
GROUPS = (MIXED, AGREEING, OPPOSED, MIXED)
OFF = {"skip_dropped_rollouts": False, "share_prompts": False}


def dataset(groups=GROUPS):
    return Dataset.from_list(
        [
            {"prompt": f"prompt {index}" + "?" * (3 * index % 7), "a": [*map(_number, a)], "b": [*map(_number, b)]}
            for index, (a, b) in enumerate(groups)
        ]
    )


def _number(value):
    return None if value is None else float(value)


def first(a, member, **_):
    return [values[index] for values, index in zip(a, member, strict=True)]


def second(b, member, **_):
    return [values[index] for values, index in zip(b, member, strict=True)]


def fixed_rollouts(lengths=None, with_tool_mask=False, truncate=False):
    """A `rollout_func` whose completions depend on the prompt and the place in the group, not on the process."""

    def rollout(prompts, trainer):
        size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        offset = trainer.accelerator.process_index * len(prompts)
        members = [(offset + index) % size for index in range(len(prompts))]
        completions, masks = [], []
        for index, (prompt, member) in enumerate(zip(prompts, members, strict=True)):
            rng = random.Random(f"{prompt}/{member}")
            length = lengths[offset + index] if lengths else rng.randint(1, 9)
            ids = [rng.randrange(3, tiny.VOCABULARY) for _ in range(length)]
            completions.append(ids if truncate and member == 2 else [*ids[:-1], tiny.END])
            masks.append([int(place not in (1, 2)) for place in range(length)])
        output = {"prompt_ids": trainer._tokenizer(prompts)["input_ids"], "completion_ids": completions}
        return output | {"logprobs": None, "member": members} | ({"env_mask": masks} if with_tool_mask else {})

    return rollout


def lora():
    # Not the usual zero start, at which half of the adapter gets no gradient.
    return LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")


def config(config_class=GD2POConfig, **changes):
    settings = {
        "output_dir": "out",
        "num_generations": 4,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 4,
        "max_completion_length": 48,
        "max_steps": 1,
        "learning_rate": 1e-2,
        "lr_scheduler_type": "constant",
        "adam_epsilon": 1e-2,  # so that an update follows the gradient's size, not just its sign
        "max_grad_norm": 1e6,
        "shuffle_dataset": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": False,
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return config_class(**settings | changes)


class Recorder(TrainerCallback):
    def __init__(self):
        self.gradients = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).cpu())


def make(model, groups=GROUPS, rewards=(first, second), trainer_class=GD2POTrainer, trainer_options=None, **changes):
    options = {"train_dataset": dataset(groups), "rollout_func": fixed_rollouts()} | (trainer_options or {})
    return trainer_class(model, list(rewards), config(**changes), **options)


def count_passes(trainer):
    """Trains. The shape of each input of the embeddings after the check at start-up, and whether it is the update's."""
    passes = []
    trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda layer, inputs: (
            passes.append((tuple(inputs[0].shape), torch.is_grad_enabled())) if layer.training else None
        )
    )
    trainer.train()
    return passes


def assert_same_training(model, switches=None, tolerance=1e-4, **options):
    options = {"max_steps": 2} | options
    slow = make(model, **options | OFF | {"output_dir": "slow"})
    start = weights(slow)
    slow, fast = with_gradients(slow), train(model, **options | (switches or {}))
    assert len(fast.gradients) == len(slow.gradients) == options["max_steps"]
    assert relative_error(torch.cat(fast.gradients), torch.cat(slow.gradients)) < tolerance
    assert relative_error(weights(fast) - start, weights(slow) - start) < tolerance
    assert logged(fast, "loss") == pytest.approx(logged(slow, "loss"), abs=1e-4, rel=1e-4)
    fast.slow = slow
    return fast


def train(model, *args, **options):
    """The trainer after training, with each step's gradient in `gradients`."""
    return with_gradients(make(model, *args, **options))


def with_gradients(trainer):
    """Trains, and returns the trainer with each step's gradient in `gradients`."""
    recorder = Recorder()
    trainer.add_callback(recorder)
    trainer.train()
    trainer.gradients = recorder.gradients
    return trainer


def weights(trainer):
    return torch.cat([p.detach().flatten() for p in trainer.model.parameters() if p.requires_grad]).cpu()


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def assert_same_weights(actual, expected, on_gpu):
    """Bit for bit on a CPU. A GPU adds gradients up in no fixed order."""
    torch.testing.assert_close(actual, expected, atol=1e-5 if on_gpu else 0, rtol=0)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def parity(completion_ids, **_):
    return [sum(token % 2 for token in ids) for ids in completion_ids]


def total(completion_ids, **_):
    return [sum(ids) / 100 for ids in completion_ids]


def sampling(model, streaming=False, adapter=False, eval_dataset=None, **options):
    data = Dataset.from_dict({"prompt": [f"prompt {number}" for number in range(6)]})
    extras = {"train_dataset": data.to_iterable_dataset() if streaming else data, "rollout_func": None}
    extras |= {"peft_config": lora() if adapter else None, "eval_dataset": eval_dataset}
    settings = {"rewards": [parity, total], "max_completion_length": 4, "shuffle_dataset": True, "max_steps": 2}
    settings |= {"gradient_accumulation_steps": 1, "save_strategy": "steps", "save_steps": 1}
    return make(model, trainer_options=extras, **settings | options)
