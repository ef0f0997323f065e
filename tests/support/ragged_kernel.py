"""Plain attention in the place of a GPU's variable-length kernel, behind PyTorch's own operators and their autograd."""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch

from gd2po_trl.packing import attention


def _sequences(query, key, starts, key_starts, longest, longest_key, is_causal, scale, left, fault):
    """Each sequence's queries, keys and (heads, queries, keys) scores. The causal mask ends at the last key."""
    assert starts.dtype == key_starts.dtype == torch.int32 and (starts[-1], key_starts[-1]) == (len(query), len(key))
    assert 0 < starts.diff().min() <= starts.diff().max() <= longest and key_starts.diff().max() <= longest_key
    for span, key_span in zip(pairwise(starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        rows, columns = slice(*span), slice(*key_span)
        scores = _by_head(query[rows], query) @ _by_head(key[columns], query).mT * scale
        offset = 0 if fault == "mask from the first key" else scores.size(2) - scores.size(1)
        behind = torch.arange(scores.size(1))[:, None] + offset - torch.arange(scores.size(2))
        if is_causal:
            scores = scores.masked_fill(behind < 0, -torch.inf)
        if left is not None and left >= 0:
            scores = scores.masked_fill(behind > left + (fault == "window too wide"), -torch.inf)
        yield rows, columns, scores


def _by_head(states, query):
    return states.float().repeat_interleave(query.size(1) // states.size(1), dim=1).transpose(0, 1)


@contextmanager
def standing_in(fault=None):
    """Packed attention takes the GPU's path on a CPU, in any precision. Gives the numbers of keys of the calls."""
    calls = []

    def forward(q, k, v, starts, key_starts, longest, longest_key, _, is_causal, __, scale=None, **options):
        if fault == "unsupported":
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
        calls.append(len(k))
        output, lse = torch.empty_like(q), torch.empty(q.size(1), len(q))
        given = (starts, key_starts, longest, longest_key, is_causal, scale or q.size(2) ** -0.5)
        for rows, columns, scores in _sequences(q, k, *given, options.get("window_size_left"), fault):
            output[rows] = (scores.softmax(2) @ _by_head(v[columns], q)).transpose(0, 1)
            lse[:, rows] = scores.logsumexp(2)
        return output, lse + (fault == "shifted log-sum-exp") * is_causal, *(torch.empty(0) for _ in range(3))

    def backward(
        up, q, k, v, output, lse, starts, key_starts, longest, longest_key, _, is_causal, *__, scale=None, **options
    ):
        """As FlashAttention's: from the given output and log-sum-exp."""
        scale = scale or q.size(2) ** -0.5
        dq, dk, dv = (torch.empty_like(x) for x in (q, k, v))
        given = (starts, key_starts, longest, longest_key, is_causal, scale, options.get("window_size_left"), fault)
        for rows, columns, scores in _sequences(q, k, *given):
            chances = (scores - lse[:, rows, None] + (fault == "shifted log-sum-exp") * is_causal).exp()
            of_output = _by_head(up[rows], q)
            mean = (of_output * _by_head(output[rows], q)).sum(2, keepdim=True)
            of_scores = scale * chances * (of_output @ _by_head(v[columns], q).mT - mean)
            dq[rows] = (of_scores @ _by_head(k[columns], q)).transpose(0, 1)
            for total, by_head in ((dk, of_scores.mT @ _by_head(q[rows], q)), (dv, chances.mT @ of_output)):
                grouped = by_head.unflatten(0, (k.size(1), -1))
                total[columns] = (grouped[:, 0] if fault == "one head of a group" else grouped.sum(1)).transpose(0, 1)
            if fault == "no gradient for one token" and scores.size(1) == 1:
                dq[rows] = 0
        return dq, dk, dv

    def forget():
        attention.working_kernels.cache_clear()
        attention._say_once.cache_clear()

    forget()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        with mock.patch.object(attention, "_has_ragged_kernel", lambda device, dtype: True):
            try:
                yield calls
            finally:
                forget()
