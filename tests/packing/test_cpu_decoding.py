import torch
from torch import nn

from gd2po_trl.packing.cpu_decoding import weights_laid_out_once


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
