"""Fails, naming the seam, when TRL or transformers changes something private that the trainer relies on."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
from accelerate import PartialState
from transformers import AutoModelForCausalLM
from transformers.integrations import deepspeed
from transformers.utils import cached_file
from trl import AsyncGRPOTrainer, GRPOTrainer

import gd2po_trl
from gd2po_trl import GD2POTrainer
from tests.support import runs

# Each method that we wrap, with the leading parameters that we name or pass by position.
METHODS = {
    "_calculate_rewards": ["inputs", "prompts", "completions", "completion_ids_list"],
    "_generate_and_score_completions": ["inputs"],
    "_generate": [],
    "_generate_single_turn": [],
    "_tokenize_prompts": ["prompts"],
    "_prepare_inputs": ["generation_batch"],
    "_get_per_token_logps_and_entropies": ["model", "input_ids", "attention_mask", "logits_to_keep", "batch_size"],
    "_get_dataloader": ["dataset"],
    "_get_train_sampler": [],
    "_init_training_state": [
        "max_steps",
        "num_update_steps_per_epoch",
        "num_train_epochs",
        "resume_from_checkpoint",
        "trial",
    ],
    "_prepare_for_training": [],
    "_run_epoch": [],
    "_maybe_log_save_evaluate": ["tr_loss", "grad_norm", "model", "trial"],
    "_evaluate": ["trial", "ignore_keys_for_eval", "skip_scheduler"],
    "_save_checkpoint": ["model", "trial"],
    "_load_from_checkpoint": ["resume_from_checkpoint"],
    "_load_best_model": [],
    "_push_from_checkpoint": ["checkpoint_folder"],
    "_finish_current_push": [],
}
CALLED = {
    "_issue_warnings_after_load": ["load_result"],
    "_get_output_dir": ["trial"],
    "_load_rng_state": ["checkpoint"],
    "save_model": ["output_dir", "_internal_call"],
}
ATTRIBUTES = [
    "_buffered_inputs",
    "_step",
    "_metrics",
    "_logs",
    "_is_vlm",
    "_entropy_bonus_enabled",
    "_dist",
    "_paper",
    "_name",
    "_tag_names",
    "_pending_extra_logs",
    "_tokenizer",
    "_tp_size",
]
# Of the async trainer, its worker and its loop. test_async_loop.py and tests/vllm/test_async.py use them for real.
ASYNC = ["_sync_weight", "_lora_name", "_lora_dir", "_lora_sync", "_loop_kwargs", "_run", "_score_group", "_rates"]
ASYNC += [
    "_put_in_buffer",
    "_stop_event",
    "_groups_to_score",
    "_dropped_in_a_row",
    "_max_dropped_groups",
]
# Private names of other objects, each with a test below or in test_environments.py.
OTHERS = [
    "_setup_devices",
    "_log_model",  # in tests/verdict/test_door.py
    "_original_forward",  # in tests/verdict/test_shipped_folder.py
    "_weight_metadata",  # in tests/vllm/test_colocated.py
    "_environment_pool",
    "_tr_loss",
    "_get_logits_processor",  # in tests/packing/test_decoding.py
    "_attn_implementation",
    "_shared_state",
    "_hf_deepspeed_config_weak_ref",
    "_raise_exceptions_for_missing_entries",
    "_internal_call",
    "_is_avx512_bf16_supported",
    "_is_amx_tile_supported",
    "_flash_attention_forward",  # these two in tests/packing/test_attention.py
    "_flash_attention_backward",
    "_scaled_dot_product_flash_attention_for_cpu",  # in tests/packing/test_decoding.py
    "_get_default_store",  # in tests/trainer/test_distributed.py
    "_reorder_linear_weight",  # in tests/packing/test_cpu_decoding.py
    "_linear_pointwise",
    "_is_mkldnn_bf16_supported",
    "_forward_hooks",
    "_forward_pre_hooks",
]
ADVICE = "Read the new source, adapt gd2po_trl to it, and then widen the version range in pyproject.toml."


@pytest.mark.parametrize(("name", "leading"), (METHODS | CALLED).items())
def test_wrapped_method_is_unchanged(name, leading):
    assert hasattr(GRPOTrainer, name), f"GRPOTrainer.{name} is gone. {ADVICE}"
    parameters = list(inspect.signature(getattr(GRPOTrainer, name)).parameters)[1:]
    assert parameters[: len(leading)] == leading, f"GRPOTrainer.{name} takes {parameters} now. {ADVICE}"


def test_the_async_trainer_has_its_private_names():
    source = inspect.getsource(inspect.getmodule(AsyncGRPOTrainer))
    assert [name for name in ASYNC if not re.search(rf"\.{name}\b", source)] == [], ADVICE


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
    assert trainer._tr_loss.dim() == 0 and hasattr(
        runs.make(model, use_adaptive_entropy=True, entropy_target=1.0), "_last_world_entropy"
    ), ADVICE
    assert trainer._step == 4, f"_step no longer counts micro-batches. {ADVICE}"
    assert {"advantages", "extra"} <= trainer._logs.keys(), f"The completions table has changed. {ADVICE}"


def test_every_private_name_of_a_library_is_listed(model):
    """Foreign is what the source never defines, and what `trainer/` uses of TRL's trainer."""
    used, defined = set(), set()
    package = Path(gd2po_trl.__file__).parent
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            name = getattr(node, "attr", None) or (node.arg if isinstance(node, ast.keyword) else None)
            if name and name[0] == "_" and name[:2] != "__":
                used.add((path.relative_to(package).parts[0], name))
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                defined.add(node.name)
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                defined.add(name or getattr(node, "id", None))
    theirs = runs.make(model, trainer_class=GRPOTrainer)
    foreign = {name for folder, name in used if name not in defined or (folder == "trainer" and hasattr(theirs, name))}
    assert (
        foreign
        - {"_asdict", "_replace", "_fields", "_exit", "_SubParsersAction"}
        - {*METHODS, *CALLED, *ATTRIBUTES, *OTHERS, *ASYNC}
        == set()
    )
    assert {"_step", "_get_output_dir", "_shared_state"} <= foreign


def test_only_the_adapters_touch_a_trainers_private_state():
    private = {*METHODS, *CALLED, *ATTRIBUTES, *ASYNC, "_environment_pool", "_tr_loss"} - {"save_model"}
    found = set()
    for path in (Path(gd2po_trl.__file__).parent / "trainer").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            name = next((vars(node)[key] for key in ("attr", "arg", "name", "id") if key in vars(node)), None)
            if name in private or name in ("GRPOTrainer", "AsyncGRPOTrainer", "AsyncRolloutLoop", "Trainer"):
                found.add(path.parent.name)
    assert found == {"adapters"}


def test_no_part_but_the_shipper_holds_the_trainer(model):
    trainer = runs.make(model, refill_rounds=1, reward_goals={"second": {"at_least": 0.5}})
    trainer.train()
    parts, seen = list(vars(trainer).values()), {id(trainer.shipper)}
    for part in parts:
        if type(part).__module__.startswith("gd2po_trl") and id(part) not in seen:
            assert part is not trainer
            seen.add(id(part))
            parts += getattr(part, "__dict__", {}).values()
    assert {id(trainer._pipeline.controller), id(trainer._speed_ups)} <= seen


def test_the_config_takes_its_device_from_setup_devices():
    args = runs.config()
    args._setup_devices = torch.device("meta")
    assert args.device.type == "meta", ADVICE


def test_the_shared_state_holds_the_device():
    assert runs.config().device.type == PartialState._shared_state["device"].type, ADVICE


def test_layers_look_their_attention_up_at_each_call(model):
    loaded = AutoModelForCausalLM.from_pretrained(model)
    loaded.config._attn_implementation = "no_such_attention"
    with pytest.raises((KeyError, ValueError), match="no_such_attention"):
        loaded(torch.tensor([[5]]))


def test_deepspeeds_config_is_a_weak_reference():
    config = type("Config", (), {})()
    deepspeed.set_hf_deepspeed_config(config)
    try:
        assert deepspeed._hf_deepspeed_config_weak_ref() is config, ADVICE
    finally:
        deepspeed.unset_hf_deepspeed_config()


def test_a_missing_file_can_be_asked_for(model):
    assert cached_file(model, "nothing.json", _raise_exceptions_for_missing_entries=False) is None, ADVICE
    with pytest.raises(OSError, match=r"nothing\.json"):
        cached_file(model, "nothing.json")


def test_the_card_takes_our_name_and_tags(model):
    runs.make(model).create_model_card()
    card = Path("out/README.md").read_text(encoding="utf-8")
    assert "trained with GD²PO" in card and "\n- gd2po\n" in card, ADVICE


def test_torch_has_its_private_functions():
    assert {torch.cpu._is_avx512_bf16_supported(), torch.cpu._is_amx_tile_supported()} <= {True, False}
    taken = {argument.name for argument in torch.ops.aten._flash_attention_forward.default._schema.arguments}
    assert {"dropout_p", "is_causal", "return_debug_mask", "scale", "window_size_left", "window_size_right"} <= taken
