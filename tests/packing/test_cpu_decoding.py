from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from gd2po_trl.packing.prefill import weights_laid_out_once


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
