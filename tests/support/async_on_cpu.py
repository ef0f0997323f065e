"""Stand-ins for the two things that TRL's async trainer takes from a GPU. As a script, it runs `gd2po` with them."""

import sys
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch


def _attend(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """FlashAttention's variable-length kernel, with its mask aligned at the last query and key."""
    outputs = []
    for rows, columns in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        q, k, v = (x[slice(*part)].transpose(0, 1) for x, part in ((query, rows), (key, columns), (value, columns)))
        mask = torch.ones(q.size(1), k.size(1), dtype=torch.bool).tril(k.size(1) - q.size(1))
        output = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=softmax_scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


@contextmanager
def stand_ins():
    with mock.patch.multiple(
        "trl.trainer.async_grpo_trainer",
        _flash_attn=lambda *_: SimpleNamespace(flash_attn_varlen_func=_attend),
        get_peak_flops_per_device=lambda *_: None,
    ):
        yield


if __name__ == "__main__":
    from gd2po_trl.commands.main import main

    with stand_ins():
        sys.exit(main(sys.argv[1:]))
