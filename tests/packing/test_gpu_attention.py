"""PyTorch's variable-length kernel on a packed row, against plain attention in float64. It needs a GPU."""

import numpy as np
import pytest
import torch

from gd2po_trl.packing.attention import _attend_ragged
from gd2po_trl.packing.layout import Branch, PackedLayout
from tests.support.runs import relative_error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="the variable-length kernel needs a GPU")

# Each branch's length, and how many of its tokens it shares with the branch before it.
TREES = {
    "a shared prefix": [(420, 0), (390, 300), (301, 300), (350, 140), (77, 0)],
    "nothing shared": [(130, 0), (257, 0), (1, 0)],
    "one token a branch": [(1, 0), (2, 1), (2, 1)],  # for these, the kernel has a path of its own
}


def plain_attention(query, key, value, layout, window):
    visible = torch.zeros(layout.size, layout.size, dtype=torch.bool)
    for path in layout.paths:
        for place, token in enumerate(path):
            visible[token, path[max(place + 1 - window, 0) if window else 0 : place + 1]] = True
    key, value = (states.repeat_interleave(query.size(1) // key.size(1), dim=1) for states in (key, value))
    scores = (query @ key.mT / query.size(3) ** 0.5).masked_fill(~visible.cuda(), -torch.inf)
    return (scores.softmax(-1) @ value).transpose(1, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize(("heads", "key_heads", "width"), [(8, 8, 64), (32, 8, 128), (8, 1, 256)])
@pytest.mark.parametrize("tree", TREES)
def test_the_output_and_the_gradients(tree, heads, key_heads, width, window, dtype):
    layout = PackedLayout([Branch(np.arange(length), shared) for length, shared in TREES[tree]], torch.device("cuda"))
    torch.manual_seed(0)
    states = [torch.randn(1, n, layout.size, width, device="cuda", dtype=dtype) for n in (heads, key_heads, key_heads)]
    upstream = torch.randn(1, layout.size, heads, width, device="cuda", dtype=dtype)

    def output_and_gradients(attend, precision):
        leaves = [each.to(precision, copy=True).requires_grad_() for each in states]
        output = attend(*leaves)
        return output.detach(), *torch.autograd.grad(output, leaves, upstream.to(precision))

    actual = output_and_gradients(lambda *qkv: _attend_ragged(*qkv, layout, None, window), dtype)
    expected = output_and_gradients(lambda *qkv: plain_attention(*qkv, layout, window), torch.float64)
    errors = [relative_error(ours.double(), exact) for ours, exact in zip(actual, expected, strict=True)]
    assert all(error < 2 * torch.finfo(dtype).eps for error in errors), errors
