"""Finds out, by two short forward passes of the model itself, whether a packed row gives what padded rows give.

A comparison of outputs would not do alone: half precision hides small faults, and a short row hides long windows. So
the packed pass also shows each call of attention to an audit, and holds a branch of NaN, which must reach no other.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from gd2po_trl.common.messages import first_line
from gd2po_trl.common.pretrained import context_length, steady_rotary_length
from gd2po_trl.common.scoped import replaced
from gd2po_trl.packing.attention import MaskRule
from gd2po_trl.packing.forward import packed_inputs, reading_packed_rows
from gd2po_trl.packing.layout import Branch, PackedLayout

_PROMPT, _COMPLETION, _PADDING = 6, 5, 5
_LENGTH = _PROMPT + _COMPLETION
# What layers hand to attention that does not change its result. The window is checked against the mask's.
_HARMLESS_ARGUMENTS = {"position_ids", "cache_position", "sliding_window", "is_causal", "use_cache", "deterministic"}
_HARMLESS_ARGUMENTS |= {"return_dict", "output_router_logits", "output_hidden_states", "logits_to_keep"}
_FEATURES = {"s_aux": "attention sinks", "softcap": "capped attention logits", "position_bias": "a bias by position"}


@dataclass(frozen=True)
class PackingSupport:
    """The result of `check_packing`: whether a model can be packed, and within what limits."""

    problem: str | None = None  # why the model cannot be packed
    free_positions: int = 0  # up to this length, only the distances between positions count
    has_windows: bool = False


def needs_whole_rows(model: torch.nn.Module) -> bool:
    """Whether an adapter (prompt learning, aLoRA) acts on whole sequences. A short trial would not reveal aLoRA."""
    adapters = getattr(model, "peft_config", {}).values()
    return any(each.is_prompt_learning or getattr(each, "alora_invocation_tokens", None) for each in adapters)


def check_packing(model: torch.nn.Module, bare: PreTrainedModel, device: torch.device) -> PackingSupport:
    """Test whether `model` gives the same outputs on a packed row as on padded rows.

    `bare` is `model` without its wrappers. The test leaves the global random state alone.
    """
    audit = _AttentionAudit(bare.config.get_text_config()._attn_implementation or "")
    try:
        # oneDNN's bfloat16 product reads past the end of a row and multiplies that by 0, so NaN would cross rows.
        with without_training(model), replaced(torch.backends.mkldnn, enabled=False):
            longest = steady_rotary_length(bare.config) or context_length(bare.config) or 1024
            return _compare(model, bare, device, longest, audit)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model that knows no packed rows may fail on one in any way
        problem = f"it fails on a packed row ({type(error).__name__}: {first_line(error)[:120]})"
        return PackingSupport([*audit.problems, problem][0], has_windows=audit.has_windows)


@dataclass
class _AttentionAudit:
    """A hook on each attention call, which records the model's features that packed attention lacks."""

    loaded_attention: str
    problems: list[str] = field(default_factory=list)
    queries_and_keys: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # each (S, heads, D)
    has_windows: bool = False

    def __call__(self, module: Any, query: Tensor, key: Tensor, mask: object, others: dict[str, Any]) -> None:
        self.queries_and_keys.append((query[0].transpose(0, 1).float(), key[0].transpose(0, 1).float()))
        for name, value in others.items():
            if name not in _HARMLESS_ARGUMENTS and value is not None and value is not False:
                self.problems.append(f"it has {_FEATURES.get(name, f'attention that takes {name}')}")
        if not isinstance(mask, MaskRule) or not _is_causal_window(mask, query.device):
            self.problems.append("its attention mask is neither causal nor a sliding window")
            return
        self.has_windows |= mask.window is not None
        if others.get("is_causal") is False or not getattr(module, "is_causal", True):
            self.problems.append("its attention is not causal")
        if "flash" in self.loaded_attention and others.get("sliding_window") != mask.window:
            self.problems.append("it gives FlashAttention another sliding window than its mask has")


def _is_causal_window(mask: MaskRule, device: torch.device) -> bool:
    query = 2 * (mask.window or 2**16) + 3  # past the first window, and off the edge of a chunk of its size
    keys = torch.arange(query + 2, device=device)
    zero = keys.new_zeros(())
    expected = (keys <= query) & (keys > query - (mask.window or query + 1))
    return bool((mask.is_visible(zero, zero, zero + query, keys) == expected).all())


def _compare(
    model: torch.nn.Module, bare: PreTrainedModel, device: torch.device, longest: int, audit: _AttentionAudit
) -> PackingSupport:
    tokens, other = np.split(probe_tokens(bare, _LENGTH + _COMPLETION), [_LENGTH])
    lengths = sorted({longest, *(2**power for power in range(5, longest.bit_length()))})
    layout = PackedLayout(
        [
            Branch(tokens, 0),
            Branch(np.concatenate([tokens[:_PROMPT], other]), _PROMPT),  # gets the NaN
            Branch(tokens, _PROMPT),  # the first again, elsewhere in the row
            Branch(tokens, 0, _PADDING),
            *(Branch(tokens, 0, length - _LENGTH) for length in lengths),
        ],
        device,
    )
    first, poisoned, twin, left_padded, *shifted = layout.paths
    poisoned = poisoned[_PROMPT:]
    layout.audit = audit

    def poison(_module: Any, _args: Any, embeddings: Tensor) -> Tensor:
        if embeddings.shape[:2] != (1, layout.size):
            return embeddings
        return embeddings.index_fill(1, torch.from_numpy(poisoned).to(embeddings.device), torch.nan)

    with reading_packed_rows(bare), bare.get_input_embeddings().register_forward_hook(poison):
        (packed,) = _hidden_states(model, bare, packed_inputs(layout))
    ids = torch.from_numpy(np.stack([np.pad(tokens, sides, "edge") for sides in ((0, _PADDING), (_PADDING, 0))]))
    mask = torch.tensor([[1] * _LENGTH + [0] * _PADDING, [0] * _PADDING + [1] * _LENGTH])
    padded = _hidden_states(model, bare, {"input_ids": ids.to(device), "attention_mask": mask.to(device)})

    tolerance = rounding_tolerance(bare, device)

    def agree(actual: Tensor, expected: Tensor) -> bool:
        return is_only_rounding(errors_by_token(actual, expected), tolerance)

    problems = audit.problems
    completion, twin_completion = first[_PROMPT:], twin[_PROMPT:]
    if packed.isnan().any(1).nonzero().flatten().tolist() != poisoned.tolist():
        problems.append("its tokens meet outside attention, as in a recurrent layer of a kind that is not handled")
    attention_inputs = (states for pair in audit.queries_and_keys for states in pair)
    if not all(agree(states[twin_completion], states[completion]) for states in attention_inputs):
        problems.append("it counts positions by itself")
    if not (
        agree(packed[first], padded[0, :_LENGTH])
        and agree(packed[twin_completion], padded[0, _PROMPT:_LENGTH])
        and agree(packed[left_padded], padded[1, _PADDING:])
    ):
        problems.append("its outputs on a packed row differ from those on padded rows")
    if problems:
        return PackingSupport(problems[0], has_windows=audit.has_windows)

    free_positions = 0
    for length, path in zip(lengths, shifted, strict=True):
        if not agree(packed[path], packed[first]) or _first_scores_differ(audit, path, first):
            break
        free_positions = length
    return PackingSupport(None, free_positions, audit.has_windows)


def _first_scores_differ(audit: _AttentionAudit, path: np.ndarray, other: np.ndarray) -> bool:
    """Whether two paths' attention scores differ in the first layer, where rounding hides a position's effect least."""
    if not audit.queries_and_keys:
        return False
    query, key = audit.queries_and_keys[0]
    key = key.repeat_interleave(query.size(1) // key.size(1), dim=1)
    one, another = ((query[p][:, None] * key[p][None]).sum(-1)[None] for p in (path, other))
    return bool(errors_by_token(one, another) > 0.03)


def _hidden_states(model: torch.nn.Module, bare: PreTrainedModel, inputs: dict[str, Any]) -> Tensor:
    seen = []
    with bare.base_model.register_forward_hook(lambda _module, _args, output: seen.append(output.last_hidden_state)):
        model(**inputs, use_cache=False, logits_to_keep=1)
    return seen[0]


def probe_tokens(model: PreTrainedModel, count: int) -> np.ndarray:
    """Fixed token ids for a trial pass, from the low middle of the vocabulary, which has no special tokens."""
    vocabulary = model.config.get_text_config().vocab_size
    return np.random.default_rng(0).integers(vocabulary // 8, max(vocabulary // 4, 1), count)


def rounding_tolerance(model: PreTrainedModel, device: torch.device) -> float:
    """The relative error of a token's output that rounding alone can cause. A GPU's float32 may be TF32.

    `device` is the one that computes. With offloading, the weights lie on another.
    """
    is_autocast = torch.is_autocast_enabled("cpu") or hasattr(model, "_original_forward")  # accelerate's own
    is_exact = device.type == "cpu" and not is_autocast and model.dtype == torch.float32
    return 2e-3 if is_exact else 0.15


def errors_by_token(actual: Tensor, expected: Tensor) -> Tensor:
    """The relative error of each row of `actual`, with infinity in place of NaN."""
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12)).nan_to_num(torch.inf)


def is_only_rounding(errors: Tensor, tolerance: float) -> bool:
    """Whether tokens' errors are within `tolerance`. In half precision a router may send a few to another expert."""
    return bool((errors.max() if tolerance < 0.01 else errors.median()) <= tolerance)


@contextmanager
def without_training(model: torch.nn.Module) -> Iterator[None]:
    """Turn off gradients and training mode, and restore each module's own mode afterwards."""
    with torch.no_grad(), ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(replaced(module, training=False))
        yield
