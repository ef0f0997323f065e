"""Runs a packed row through a model, whatever attention it was loaded with, and scores its completions.

Short convolutions and the gated delta rule (Qwen3.5, LFM2) follow the row's paths through the model's own kernels.
transformers' layers call these two by their names in the model's module, and hand them the forward's arguments. TRL's
`patch_tree_ops` uses the same seam, but it patches for good, and its operators exist in Triton alone.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func  # the one that TRL's head calls

from gd2po_trl.common.scoped import replaced
from gd2po_trl.packing.attention import PACKED_ATTENTION
from gd2po_trl.packing.layout import PackedLayout
from gd2po_trl.packing.planning import Rollout

_MOST_PADDED = 2  # tokens of one call of the delta rule, for each token of the row


def without_adapter_wrapper(model: torch.nn.Module) -> PreTrainedModel:
    """The model inside PEFT's wrapper. Its layers still hold the adapter."""
    bare: Any = model
    return bare.get_base_model() if hasattr(bare, "get_base_model") else bare


@contextmanager
def reading_packed_rows(model: PreTrainedModel) -> Iterator[None]:
    """Switch `model`'s decoder to packed attention and recurrence. In the block, it takes only `packed_inputs`."""
    packed_ops: dict[str, Callable[..., Any]] = {"causal_conv1d_fn": _convolve, "torch_chunk_gated_delta_rule": _scan}
    with with_attention(model, PACKED_ATTENTION), ExitStack() as stack:
        for name in {cls.__module__ for cls in type(model.get_decoder()).__mro__} & sys.modules.keys():
            kernels = vars(sys.modules[name])
            found = {key: partial(_dispatch, op, kernels[key]) for key, op in packed_ops.items() if key in kernels}
            stack.enter_context(replaced(sys.modules[name], **found))
        yield


@contextmanager
def with_attention(model: PreTrainedModel, name: str) -> Iterator[None]:
    """Switch `model`'s decoder to the attention that is registered under `name`."""
    decoder = model.get_decoder()
    configs = (model.config.get_text_config(), getattr(decoder, "config", model.config).get_text_config())
    with ExitStack() as stack:
        for config in configs:
            stack.enter_context(replaced(config, _attn_implementation=name))
        yield


def packed_inputs(layout: PackedLayout) -> dict[str, Any]:
    """The keyword arguments for a forward pass over the packed row."""
    return {
        "input_ids": layout.tokens[None],
        "attention_mask": torch.ones_like(layout.tokens)[None],  # or transformers would read the positions as packing
        "position_ids": layout.positions[None],
        "packed_layout": layout,
    }


class TokenScores(NamedTuple):
    """The per-token results of a packed pass, in the padded shape that TRL expects."""

    log_probs: Tensor  # (B, completion_width), 0 on padding
    entropies: Tensor | None
    aux_loss: Tensor | None  # the mean over the micro-batches
    tokens_spared: int  # of the rollouts' tokens, those that the pass did not compute


def score_packed(
    model: torch.nn.Module,
    bare: PreTrainedModel,
    rollouts: Sequence[Rollout],
    completion_width: int,
    device: torch.device,
    sampling_mask: Tensor | None = None,  # (B, completion_width, K)
    rows_per_aux_loss: int | None = None,
) -> TokenScores:
    """Score completions in one packed pass, within `reading_packed_rows`. `bare` is `model` without its wrappers."""
    # A completion's last token predicts nothing, so only the auxiliary loss needs it.
    end = None if rows_per_aux_loss else -1
    rows = [row for row, rollout in enumerate(rollouts) if len(rollout.completion) or rows_per_aux_loss]
    if not rows:  # every process must run the model even so
        two_tokens = np.repeat(rollouts[0].prompt[-1:], 2)
        dummy = score_packed(model, bare, [Rollout(two_tokens, two_tokens[:1], 0)], 1, device)
        zeros = (0 * dummy.log_probs).expand(len(rollouts), completion_width)
        return TokenScores(zeros, None if dummy.entropies is None else zeros, None, 0)
    kept = [rollouts[row] for row in rows]
    sequences = [np.concatenate([rollout.prompt, rollout.completion])[:end] for rollout in kept]
    layout = PackedLayout.of(sequences, device, [rollout.first_position for rollout in kept])

    predictors = [path[len(r.prompt) - 1 :][: len(r.completion)] for path, r in zip(layout.paths, kept, strict=True)]
    pairs = np.stack([np.concatenate(predictors), np.concatenate([rollout.completion for rollout in kept])])
    target_rows = layout.tensor([np.full(len(rollouts[row].completion), row) for row in rows])
    target_columns = layout.tensor([np.arange(len(rollout.completion)) for rollout in kept])
    inputs = packed_inputs(layout)
    copies = np.arange(pairs.shape[1])
    if not len(copies):  # the head needs a token
        pairs = np.zeros((2, 1), dtype=np.int64)
    elif sampling_mask is None:  # completions that begin alike are scored once, too
        pairs, copies = np.unique(pairs, axis=1, return_inverse=True)
    else:
        inputs["support_ids"] = sampling_mask[target_rows, target_columns][None]
    places, labels, copied = (layout.tensor([index.ravel()]) for index in (*pairs, copies))
    if rows_per_aux_loss:
        inputs["output_router_logits"] = True
    router_logits: list[Tensor] = []

    def keep_predictors(_module: Any, _args: Any, output: Any) -> Any:
        hidden = output.last_hidden_state
        output.last_hidden_state = hidden.index_select(1, places.to(hidden.device))
        router_logits.extend(getattr(output, "router_logits", None) or ())
        return output

    with bare.base_model.register_forward_hook(keep_predictors):
        outputs = model(**inputs, shift_labels=labels[None], fused_lm_head=True)

    def padded(scores: Tensor) -> Tensor:
        targets = (target_rows.to(scores.device), target_columns.to(scores.device))
        return scores.new_zeros(len(rollouts), completion_width).index_put(targets, scores[0, copied.to(scores.device)])

    aux_loss = outputs.aux_loss if rows_per_aux_loss else None
    if rows_per_aux_loss and router_logits:
        top_k = bare.config.get_text_config().num_experts_per_tok
        aux_loss = _mean_aux_loss(tuple(router_logits), top_k, layout, rows_per_aux_loss)
    entropies = None if outputs.entropy is None else padded(outputs.entropy)
    spared = sum(len(rollout.prompt) + len(rollout.completion) for rollout in rollouts) - layout.size
    return TokenScores(padded(outputs.log_probs), entropies, aux_loss, spared)


def _mean_aux_loss(router_logits: tuple[Tensor, ...], top_k: int, layout: PackedLayout, size: int) -> Tensor:
    """Average the load-balancing loss over micro-batches of `size` rollouts.

    The loss is not linear, so each micro-batch has its own. A shared token counts once for each of its rollouts.
    """
    num_experts = router_logits[0].size(-1)
    losses = []
    for start in range(0, len(layout.paths), size):
        counts = np.bincount(np.concatenate(layout.paths[start : start + size]), minlength=layout.size)
        losses.append(load_balancing_loss_func(router_logits, num_experts, top_k, layout.tensor([counts])))
    return torch.stack(losses).mean()


def _dispatch(packed_op: Callable[..., Any], kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `packed_op` for a packed row, and the model's own `kernel` for any other input."""
    layout = kwargs.pop("packed_layout", None)
    return kernel(*args, **kwargs) if layout is None else packed_op(kernel, layout, *args, **kwargs)


def _convolve(
    kernel: Callable[..., Tensor], layout: PackedLayout, states: Tensor, weight: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Convolve in one call, on a row in which each chain is preceded by the earlier tokens of its path, or zeros."""
    reach = (weight.size(-1) - 1) * kwargs.get("dilation", 1)

    def index() -> list[Tensor]:
        zeros = np.full(reach, layout.size)
        sources = [np.concatenate([zeros, chain.path])[chain.shared :] for chain in layout.chains]
        own = [chain.path[chain.shared :] + reach * (place + 1) for place, chain in enumerate(layout.chains)]
        return [layout.tensor(each).to(states.device) for each in (sources, own)]

    gathered, kept = layout.remember(("convolution", reach, states.device), index)
    by_token = torch.nn.functional.pad(states.transpose(1, 2), (0, 0, 0, 1))  # (1, S + 1, channels)
    output = kernel(by_token.index_select(1, gathered).transpose(1, 2), weight, *args, **kwargs)
    return output.transpose(1, 2).index_select(1, kept).transpose(1, 2)


def _scan(
    kernel: Callable[..., tuple[Tensor, Tensor]],
    layout: PackedLayout,
    query: Tensor,  # (1, S, heads, D)
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Run the delta rule on each level of the tree as one batch, from the final states of the level above.

    A token whose `g` and `beta` are 0 leaves the state as it is, so zeros can pad the shorter stretches.
    """
    batches, kept = layout.remember(("scan", query.device), lambda: _plan_scan(layout, query.device))
    tokens = torch.cat([batch.tokens.flatten() for batch in batches])
    sizes = [batch.tokens.numel() for batch in batches]
    padded = (torch.cat([x[0], torch.zeros_like(x[0, :1])]) for x in (query, key, value, g, beta))
    parts = [x.index_select(0, tokens).split(sizes) for x in padded]
    states: list[list[Tensor]] = [[] for _ in layout.levels]
    outputs = []
    for batch, *inputs in zip(batches, *parts, strict=True):
        q, k, v, decay, strength = (x.unflatten(0, batch.tokens.shape) for x in inputs)
        initial = torch.cat(states[batch.level - 1]).index_select(0, batch.parents) if batch.level else None
        carried = {"initial_state": initial, "output_final_state": batch.level + 1 < len(states)}
        output, state = kernel(q, k, v, g=decay, beta=strength, **kwargs | carried)
        states[batch.level].append(state)
        outputs.append(output.flatten(0, 1))
    return torch.cat(outputs).index_select(0, kept)[None], None


class _ScanBatch(NamedTuple):
    """Stretches of one level, which the kernel takes as a batch."""

    level: int
    tokens: Tensor  # (stretches, longest) places in the row, with the row's size for padding
    parents: Tensor  # (stretches,) places among the final states of the level above


def _plan_scan(layout: PackedLayout, device: torch.device) -> tuple[list[_ScanBatch], Tensor]:
    """Group the stretches into batches for the delta rule. Also return each token's place among their outputs."""
    batches = []
    all_tokens = []
    places: dict[int | None, int] = {None: 0}
    for level, members in enumerate(layout.levels):
        spans = {index: np.arange(*layout.stretches[index][:2]) for index in members}
        waiting = sorted(members, key=lambda index: -len(spans[index]))
        places |= {index: place for place, index in enumerate(waiting)}
        while waiting:  # once, unless one long stretch among many short ones would take too much padding
            longest = len(spans[waiting[0]])
            taken = waiting[: _MOST_PADDED * layout.size // longest]
            waiting = waiting[len(taken) :]
            tokens = [
                np.pad(spans[each], (0, longest - len(spans[each])), constant_values=layout.size) for each in taken
            ]
            parents = torch.tensor([places[layout.stretches[each].parent] for each in taken], device=device)
            batches.append(_ScanBatch(level, torch.from_numpy(np.stack(tokens)).to(device), parents))
            all_tokens += tokens
    return batches, torch.from_numpy(np.concatenate(all_tokens).argsort()[: layout.size]).to(device)
