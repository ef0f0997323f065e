"""The check at start-up turns away what packing would get wrong, in half precision too, and with weak weights."""

import numpy as np
import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.models.qwen3_5 import modeling_qwen3_5

from gd2po_trl.packing.check import check_packing, rounding_tolerance
from gd2po_trl.packing.forward import packed_inputs, reading_packed_rows
from gd2po_trl.packing.layout import Branch, PackedLayout
from tests.support import families, tiny

CPU = torch.device("cpu")


def build(family, dtype=torch.bfloat16, **shape):
    torch.manual_seed(0)
    config = tiny.config(family, **families.SHAPES.get(family, {}) | {"initializer_range": 0.02} | shape)
    return AutoModelForCausalLM.from_config(config, dtype=dtype)


def check(model):
    return check_packing(model, model, CPU)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "problem"),
    [
        ("gpt_oss", "attention sinks"),
        ("mamba", "recurrent layer"),
        ("jamba", "recurrent layer"),
        ("llama4_text", "neither causal nor a sliding window"),  # its chunks are 8,192 tokens long
        ("bloom", "fails on a packed row"),
    ],
)
def test_turns_away(family, problem, dtype):
    assert problem in check(build(family, dtype)).problem


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "shape", "free_positions"),
    [
        ("llama", {}, 1024),
        ("llama", {"intermediate_size": 80}, 1024),  # a width at which AMX reads on into the next row
        ("qwen3_moe", {}, 1024),
        ("qwen3_5_text", {}, 1024),
        ("gpt2", {}, 0),
        ("ministral3", {"max_position_embeddings": 2**18}, 16384),  # beyond that it scales queries by position
    ],
)
def test_finds_how_far_positions_are_relative(family, shape, free_positions, dtype):
    support = check(build(family, dtype, **shape))
    assert support.problem is None and support.free_positions == free_positions


def test_a_model_that_ignores_the_given_positions():
    model = build("llama")
    model.model.register_forward_pre_hook(lambda _, a, k: (a, k | {"position_ids": None}), with_kwargs=True)
    assert "counts positions by itself" in check(model).problem


def test_a_leak_too_faint_for_any_comparison():
    model = build("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, output: output + 1e-9 * output.roll(1, 1))
    assert "meet outside attention" in check(model).problem


def test_an_attention_of_the_users_own_that_computes_something_else(monkeypatch):
    def own_values(module, query, key, value, *args, **kwargs):
        return 50 * value.repeat_interleave(2, dim=1).transpose(1, 2), None

    monkeypatch.setitem(AttentionInterface._global_mapping, "own", own_values)
    model = build("llama")
    model.config._attn_implementation = "own"
    assert "differ from those on padded rows" in check(model).problem


def test_it_leaves_no_trace():
    model, kernel = build("qwen3_5_text", attention_dropout=0.5).train(), modeling_qwen3_5.causal_conv1d_fn
    state = torch.get_rng_state()
    assert check(model).problem is None
    assert torch.equal(state, torch.get_rng_state()) and all(module.training for module in model.modules())
    assert modeling_qwen3_5.causal_conv1d_fn is kernel and model.config._attn_implementation == "sdpa"


def test_the_tolerance_is_that_of_the_device_that_computes():
    offloaded = build("llama", torch.float32)  # its weights lie on the CPU
    assert rounding_tolerance(offloaded, torch.device("cuda")) > 50 * rounding_tolerance(offloaded, CPU)


@pytest.mark.parametrize(
    ("tree", "batches"),
    [
        ([(40, 0), (38, 30), (45, 30), (33, 20), (35, 30), (9, 0)], [2, 2, 5]),
        ([(105, 0), *[(7, 5)] * 9], [1, 2, 8]),  # one level in two calls, or its padding would be 8 times the row
    ],
)
def test_the_delta_rule_runs_once_for_each_level_of_the_tree(monkeypatch, tree, batches):
    model, kernel, calls = build("qwen3_5_text", torch.float32), modeling_qwen3_5.torch_chunk_gated_delta_rule, []

    def counted(query, *args, **kwargs):
        calls.append(len(query))
        return kernel(query, *args, **kwargs)

    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", counted)
    rng, branches = np.random.default_rng(0), [Branch(np.zeros(0, dtype=int), 0)]
    for length, shared in tree:
        branches.append(Branch(np.append(branches[-1].tokens[:shared], rng.integers(3, 200, length - shared)), shared))
    layout = PackedLayout(branches[1:], CPU)
    with reading_packed_rows(model):
        packed = model(**packed_inputs(layout), use_cache=False).logits[0]
    assert calls == batches
    for branch, path in zip(branches[1:], layout.paths, strict=True):
        torch.testing.assert_close(packed[path], model(torch.from_numpy(branch.tokens)[None]).logits[0])
