"""Reads a model's config and tokenizer, with a plain message when that fails."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from accelerate.utils import patch_environment
from transformers import (
    AutoConfig,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.integrations import deepspeed

from gd2po_trl.common.messages import UserError, first_line, safe_cause

_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "trust_remote_code")


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    """Turn a failure to load into a `UserError`: "Cannot load the `what` `name`"."""
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the {what} {name!r}: {first_line(error)}") from safe_cause(error)


def clean_token(token: Any, name: str) -> Any:
    """Strip a Hub token's whitespace, and refuse a malformed one, which an HTTP client would print in its error."""
    if not isinstance(token, str):
        return token
    if not re.fullmatch(r"[!-~]*", token := token.strip()):
        raise UserError(f"{name} has a space, a line break or another character inside it that no token has.")
    return token or None


def hub_options(model_init_kwargs: dict[str, Any] | None, trust_remote_code: bool) -> dict[str, Any]:
    """Pick the options in `model_init_kwargs` that say where a model's files are, and add `trust_remote_code`."""
    given = {name: value for name, value in (model_init_kwargs or {}).items() if name in _HUB_OPTIONS}
    return {"trust_remote_code": trust_remote_code, **given}


def load_config(name: str, **options: Any) -> PreTrainedConfig:
    """Load a model's config, and refuse a folder that holds only an adapter."""
    if Path(name, "adapter_config.json").is_file() and not Path(name, "config.json").is_file():
        raise UserError(
            f"{name} holds an adapter, not a whole model. To start a new run from it, first merge it into its base "
            "with gd2po merge. To go on with its run, repeat its command with --resume_from_checkpoint true. "
            "In Python, pass PeftModel.from_pretrained(base, folder, is_trainable=True)."
        )
    with loading("model", name):
        return AutoConfig.from_pretrained(name, **options)


def load_tokenizer(name: str, **options: Any) -> PreTrainedTokenizerBase:
    with loading("tokenizer of", name):
        return AutoTokenizer.from_pretrained(name, **options)


def load_processor(name: str, **options: Any) -> PreTrainedTokenizerBase | ProcessorMixin:
    """Load the processor of a model that has one, and otherwise its tokenizer."""
    with loading("tokenizer of", name):
        return AutoProcessor.from_pretrained(name, **options)


def context_length(config: PreTrainedConfig) -> int | None:
    """The most tokens that the model takes at once, where its config says."""
    text_config = config.get_text_config()
    length = getattr(text_config, "max_position_embeddings", None)
    rope = getattr(text_config, "rope_parameters", None) or {}
    if length and rope.get("rope_type") in ("yarn", "linear", "dynamic"):  # these stretch the trained length
        return max(length, int(rope.get("original_max_position_embeddings", length) * (rope.get("factor") or 1)))
    return length


def steady_rotary_length(config: PreTrainedConfig) -> int | None:
    """The length past which a dynamic or long RoPE depends on the longest sequence of a pass. None for other kinds."""
    text_config = config.get_text_config()
    given = getattr(text_config, "rope_parameters", None) or {}
    by_layer_type = [each for each in given.values() if isinstance(each, dict)]
    lengths = [
        rope["original_max_position_embeddings"] if kind == "longrope" else text_config.max_position_embeddings
        for rope in (given, *by_layer_type)
        if (kind := rope.get("rope_type", "")) == "longrope" or "dynamic" in kind
    ]
    return min(lengths, default=None)


@contextmanager
def unsharded() -> Iterator[None]:
    """Within the block, load models whole on every process.

    Under ZeRO-3 and FSDP, transformers would shard any model that it loads, and nothing would gather this one.
    """
    with ExitStack() as stack:
        stack.enter_context(patch_environment(fsdp_cpu_ram_efficient_loading="false"))
        if deepspeed.is_deepspeed_zero3_enabled():
            stack.callback(deepspeed.set_hf_deepspeed_config, deepspeed._hf_deepspeed_config_weak_ref())
            deepspeed.unset_hf_deepspeed_config()
        yield
