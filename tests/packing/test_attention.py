"""Each way of attending over a packed row, against plain attention in float64.

The variable-length kernel is the real one on a GPU, and elsewhere a plain stand-in.
"""

import random
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from gd2po_trl.packing import attention
from gd2po_trl.packing.attention import (
    KEYS_A_TOKEN,
    MaskRule,
    attend_by_chain,
    attend_merged,
    attend_ragged,
    packed_attention,
    plain_attention,
    working_kernels,
)
from gd2po_trl.packing.layout import Branch, PackedLayout
from tests.support import ragged_kernel
from tests.support.runs import relative_error

ON_GPU = torch.cuda.is_available()
CPU, DEVICE = torch.device("cpu"), torch.device("cuda" if ON_GPU else "cpu")
# Each branch's length, and how many of its tokens it shares with the branch before it.
TREES = {
    "a shared prefix": [(420, 0), (390, 300), (301, 300), (301, 301), (350, 140), (77, 0)],
    "nothing shared": [(130, 0), (257, 0), (1, 0)],
    "one token a branch": [(1, 0), (2, 1), (2, 1)],  # for these, the kernel has a path of its own
    "many short branches": [(204, 0), *[(204, 200)] * 40],
}
WAYS = {
    "copied": (attend_ragged, None),
    "copied with a window": (attend_ragged, 100),
    "merged": (attend_merged, None),
    "sdpa": (attend_by_chain, None),
    "sdpa with a window": (attend_by_chain, 100),
}


def layout_of(tree, device=CPU):
    return PackedLayout([Branch(np.arange(length), shared) for length, shared in tree], device)


def errors(attend, layout, window, dtype, heads=4, key_heads=2, width=16):
    """The relative errors of the output and of the three gradients."""
    torch.manual_seed(0)
    *states, upstream = (
        torch.randn(layout.size, n, width).to(layout.device, dtype) for n in (heads, key_heads, key_heads, heads)
    )

    def results(compute, precision):
        leaves = [each.to(precision, copy=True).requires_grad_() for each in states]
        output = compute(*leaves, layout, width**-0.5)
        return output.detach(), *torch.autograd.grad(output, leaves, upstream.to(precision))

    expected = results(partial(plain_attention, window=window), torch.float64)
    return [relative_error(ours.double(), exact) for ours, exact in zip(results(attend, dtype), expected, strict=True)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16 if ON_GPU else torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(8, 8, 64), (32, 8, 128), (8, 1, 256)] if ON_GPU else [(4, 2, 16)], ids=str)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("tree", TREES)
def test_the_output_and_the_gradients(tree, way, shape, dtype):
    attend, window = WAYS[way]
    attend = attend if "merged" in way else partial(attend, window=window)
    with nullcontext() if ON_GPU else ragged_kernel.standing_in():
        found = errors(attend, layout_of(TREES[tree], DEVICE), window, dtype, *shape)
    assert max(found) < max(2 * torch.finfo(dtype).eps, 1e-5), found


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("attend", [attend_merged, partial(attend_by_chain, window=None)])
def test_any_tree(attend, seed, monkeypatch):
    monkeypatch.setattr(attention, "_QUERIES_A_CALL", 3 * seed)
    rng = random.Random(seed)
    layout = PackedLayout.of([np.array(rng.choices(range(2), k=rng.randint(1, 9))) for _ in range(20)], CPU)
    with ragged_kernel.standing_in():
        assert max(errors(attend, layout, None, torch.float32)) < 1e-5


def as_a_layer_calls_it(q, k, v, layout, scale, window=None):
    states = (x.transpose(0, 1)[None] for x in (q, k, v))
    return packed_attention(None, *states, MaskRule(None, window), layout, scaling=scale)[0][0]


def test_short_rollouts_share_a_call_of_sdpa_which_leaves_cudnn_out(monkeypatch):
    calls = []

    def counted(q, k, *others, **options):
        calls.append((q.size(2), k.size(2), torch.backends.cuda.cudnn_sdp_enabled()))
        return torch.nn.functional.scaled_dot_product_attention(q, k, *others, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", counted)
    layout = layout_of(TREES["many short branches"])
    as_a_layer_calls_it(*torch.randn(3, layout.size, 2, 16), layout, None)
    # 41 rollouts: the first with 13 more, and the other 27 with one copy of the prompt's 200 keys.
    assert calls == [(256, 256, False), (108, 308, False)] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("as_on_a_gpu", "window"), [(False, 100), (True, None), (True, 100)])
def test_no_pass_holds_a_copy_of_the_keys_for_each_rollout(as_on_a_gpu, window):
    layout = layout_of(TREES["many short branches"])
    states = [torch.randn(layout.size, 2, 16, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with ragged_kernel.standing_in() if as_on_a_gpu else nullcontext([0]) as calls:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            output = as_a_layer_calls_it(*states, layout, None, window)
        output.sum().backward()
    assert sum(saved.values()) < 5 * states[0].nbytes and max(calls) <= KEYS_A_TOKEN * layout.size


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_right_kernel_passes_the_check_in_silence(warned, dtype):
    with nullcontext() if ON_GPU else ragged_kernel.standing_in():
        assert working_kernels(DEVICE, dtype, (8, 2, 64, 64)) == (True, True) and not warned()


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("unsupported", "SDPA instead of the variable-length kernel: FlashAttention only"),
        ("mask from the first key", "its output differs from float32's."),
        ("window too wide", "its output differs from float32's with a sliding window"),
        ("one head of a group", "its gradient of k differs"),
        ("no gradient for one token", "its gradient of q differs"),
        ("shifted log-sum-exp", "copies shared keys for each rollout"),
    ],
)
def test_a_wrong_kernel_is_caught_and_said_once_and_not_used(warned, fault, warning):
    with ragged_kernel.standing_in(fault):
        for tree, window in (("many short branches", None), ("a shared prefix", None), ("a shared prefix", 100)):
            attend = partial(checkpoint, as_a_layer_calls_it, window=window, use_reentrant=False)
            assert max(errors(attend, layout_of(TREES[tree]), window, torch.bfloat16)) < 2**-6
    assert len(warned()) == len(warned(warning)) == 1
