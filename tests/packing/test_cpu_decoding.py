from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.utils import prune

from gd2po_trl.packing.cpu_linear import weights_laid_out_once


@torch.no_grad()
def test_the_layers_compute_the_same_and_follow_their_weights_afterwards():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 500), nn.Linear(500, 301, bias=False), nn.Linear(301, 4))
    states = torch.randn(3, 7, 300)[:, -1:]
    expected = model(states)
    with weights_laid_out_once(model, 16):
        model[1].weight.zero_()  # shows that the copy is what computes
        torch.testing.assert_close(model(states), expected)
    torch.testing.assert_close(model(states), model[2].bias.expand(3, 1, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"use_dora": True}, {"lora_bias": True}])
@torch.no_grad()
def test_an_adapter_counts_unless_it_is_disabled(dtype, options):
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=8, target_modules=["0"], **options)
    model = get_peft_model(nn.Sequential(nn.Linear(300, 500)).to(dtype), config)
    model.base_model.model[0].lora_B["default"].weight.normal_(std=0.1)
    states = torch.randn(3, 1, 300, dtype=dtype)
    tolerance = {"atol": 0.03, "rtol": 0.02} if dtype == torch.bfloat16 else {}
    outputs = []
    for adapter in (nullcontext(), model.disable_adapter()):
        with adapter:
            outputs.append(model(states))
            with weights_laid_out_once(model, 3):
                torch.testing.assert_close(model(states), outputs[-1], **tolerance)
    assert (outputs[0] - outputs[1]).abs().max() > 0.3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("inputs", [(0, 0, 0), (0, 1, 1), (0, 0, 1)])
@torch.no_grad()
def test_layers_that_share_a_call_each_give_their_own_output_for_their_own_input(dtype, inputs):
    torch.manual_seed(0)
    layers = {"q_proj": nn.Linear(300, 500), "k_proj": nn.Linear(300, 250), "v_proj": nn.Linear(300, 260, bias=False)}
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(nn.ModuleDict(layers).to(dtype), config).base_model.model
    states = list(torch.randn(2, 3, 1, 300, dtype=dtype))
    calls = [*zip(model.values(), (states[each] for each in inputs), strict=True), (model["q_proj"], states[0])]
    expected = [layer(each) for layer, each in calls]
    tolerance = {"atol": 0.03, "rtol": 0.02} if dtype == torch.bfloat16 else {}
    with weights_laid_out_once(model, 3):
        for (layer, each), wanted in zip(calls, expected, strict=True):
            output = layer(each)
            torch.testing.assert_close(output, wanted, **tolerance)
            output.view(-1).zero_()  # a model may reshape it, or change it in place


@pytest.mark.parametrize("part", ["up_proj", *(f"up_proj.{name}" for name in ("base_layer", "lora_B.default"))])
@pytest.mark.parametrize("is_before", [False, True])
@torch.no_grad()
def test_a_hook_on_any_part_of_a_layer_still_acts(part, is_before):
    layers = nn.ModuleDict({"gate_proj": nn.Linear(300, 500), "up_proj": nn.Linear(300, 500)})
    model = get_peft_model(layers, LoraConfig(target_modules=[*layers], init_lora_weights=False)).base_model.model
    if is_before:
        model.get_submodule(part).register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(2))
    else:
        model.get_submodule(part).register_forward_hook(lambda _, __, output: 2 * output)

    def outputs():
        states = torch.ones(3, 1, 300)
        return [layer(states) for layer in model.values()]

    expected = outputs()
    with weights_laid_out_once(model, 3):
        torch.testing.assert_close(outputs(), expected)


@torch.no_grad()
def test_a_pruned_layer_has_the_weights_of_the_last_update():
    layer = prune.l1_unstructured(nn.Linear(300, 500, bias=False), "weight", 0.3)
    layer.weight_orig.zero_()
    with weights_laid_out_once(layer, 3):
        assert not layer(torch.ones(3, 300)).any()
