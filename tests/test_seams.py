"""Fails, naming the seam, when TRL or transformers changes something private that the trainer relies on."""

import inspect

import pytest
from trl import GRPOTrainer

from gd2po_trl import GD2POTrainer
from tests.support import runs

# Each method that we wrap, with the leading parameters that we name or pass by position.
METHODS = {
    "_calculate_rewards": ["inputs", "prompts", "completions", "completion_ids_list"],
    "_generate_and_score_completions": ["inputs"],
    "_generate_single_turn": [],
    "_tokenize_prompts": ["prompts"],
    "_prepare_inputs": ["generation_batch"],
    "_get_per_token_logps_and_entropies": ["model", "input_ids", "attention_mask", "logits_to_keep", "batch_size"],
    "_get_train_sampler": [],
    "_init_training_state": [
        "max_steps",
        "num_update_steps_per_epoch",
        "num_train_epochs",
        "resume_from_checkpoint",
        "trial",
    ],
    "_save": [],
    "_save_checkpoint": ["model", "trial"],
    "_save_rng_state": ["output_dir"],
    "_push_from_checkpoint": ["checkpoint_folder"],
    "_finish_current_push": [],
}
ATTRIBUTES = ["_buffered_inputs", "_step", "_metrics", "_logs", "_is_vlm", "_entropy_bonus_enabled", "_dist", "_paper"]
ADVICE = "Read the new source, adapt gd2po_trl to it, and then widen the version range in pyproject.toml."


@pytest.mark.parametrize("name", METHODS)
def test_wrapped_method_is_unchanged(name):
    assert hasattr(GRPOTrainer, name), f"GRPOTrainer.{name} is gone. {ADVICE}"
    parameters = list(inspect.signature(getattr(GRPOTrainer, name)).parameters)[1:]
    assert parameters[: len(METHODS[name])] == METHODS[name], f"GRPOTrainer.{name} takes {parameters} now. {ADVICE}"


def test_every_private_override_is_listed():
    ours = [cls for cls in GD2POTrainer.__mro__ if cls.__module__.startswith("gd2po_trl")]
    overrides = {name for cls in ours for name, value in vars(cls).items() if inspect.isfunction(value)}
    assert {name for name in overrides if name[0] == "_" and name[1] != "_" and hasattr(GRPOTrainer, name)} == set(
        METHODS
    )


def test_the_constructor_takes_what_trls_takes():
    ours, theirs = (inspect.signature(cls.__init__).parameters.values() for cls in (GD2POTrainer, GRPOTrainer))
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs], ADVICE


def test_private_state_has_the_expected_shape(model):
    trainer = runs.make(model, trainer_class=GRPOTrainer)
    assert not [name for name in ATTRIBUTES if not hasattr(trainer, name)], ADVICE
    trainer.train()
    keys = {"prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "advantages", "num_items_in_batch"}
    assert [set(batch) for batch in trainer._buffered_inputs] == [keys] * 4, f"The batches have changed. {ADVICE}"
    assert trainer._step == 4, f"_step no longer counts micro-batches. {ADVICE}"
    assert {"advantages", "extra"} <= trainer._logs.keys(), f"The completions table has changed. {ADVICE}"
