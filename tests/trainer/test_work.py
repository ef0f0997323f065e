"""How many tokens pass through the model."""

import pytest
import torch
from datasets import Dataset
from trl import GRPOTrainer

from tests.support import runs, tiny
from tests.support.runs import AGREEING, MIXED, OPPOSED


def count_passes(trainer):
    """The shape of each input that reaches the embeddings, and whether it was in the update."""
    passes = []
    trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: passes.append((tuple(inputs[0].shape), torch.is_grad_enabled()))
    )
    trainer.train()
    return passes


@pytest.mark.parametrize("micro_batch", [2, 4, 16])
def test_each_live_prompt_and_completion_is_computed_once(model, micro_batch):
    groups = (MIXED, AGREEING, OPPOSED, MIXED)
    data = runs.dataset(groups).map(lambda row, index: {"prompt": str(index) * 100}, with_indices=True)
    extras = {"train_dataset": data, "rollout_func": runs.fixed_rollouts([5] * 16)}
    sizes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": 16 // micro_batch}
    trainer = runs.make(model, trainer_options=extras, num_iterations=2, **sizes)
    passes = count_passes(trainer)
    # A completion's last token predicts nothing.
    assert sum(shape[1] for shape, in_update in passes if in_update) == 3 * 100 + 8 * 4
    assert sum(shape[1] for shape, in_update in passes if not in_update) == 4 * 100 + 16 * 4  # the old policy
    assert runs.logged(trainer, "gd2po/tokens_saved") == pytest.approx([1 - (300 + 8 * 5) / (16 * 105)])


@pytest.mark.parametrize(
    ("model_type", "shape", "lora"),
    [("llama", {}, False), ("qwen3", {}, True), ("gpt2", {}, False), ("mistral", {"sliding_window": 6}, False)],
)
@pytest.mark.parametrize("sampled", [False, True])
def test_generation_prefills_each_prompt_once_and_gives_trls_tokens(tmp_path, model_type, shape, lora, sampled):
    model = tiny.save_model(tmp_path / "model", model_type, **shape)
    data = Dataset.from_dict({"prompt": ["a", "a longer prompt", "twice", "twice"]})
    completions = []

    def record(completion_ids, **_):
        completions.append(completion_ids)
        return [0] * len(completion_ids)

    extras = {"train_dataset": data, "rollout_func": None, "peft_config": runs.lora() if lora else None}
    options = {"rewards": [record], "trainer_options": extras, "generation_kwargs": {"do_sample": sampled}}
    options |= {"max_completion_length": 10, "pad_to_multiple_of": None}
    ours = count_passes(runs.make(model, **options))
    theirs = count_passes(runs.make(model, trainer_class=GRPOTrainer, **options))
    assert completions[0] == completions[1]
    assert [shape for shape, _ in ours[:2]] == [(3, 14), (16, 1)] and theirs[0][0] == (16, 15)
