"""Merges an adapter into its base."""

from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from gd2po_trl.common.messages import first_line, safe_cause

_LOADED_UNQUANTIZED = ("fp8", "mxfp4")  # by TRL


class Unmergeable(Exception):
    """An adapter cannot be merged into its base. The message is the reason, as a clause."""


def check_base(name: str, stored: PreTrainedConfig) -> None:
    """Raise `Unmergeable` if the base model is stored quantized."""
    quantization = getattr(stored, "quantization_config", None)
    if quantization and quantization.get("quant_method") not in _LOADED_UNQUANTIZED:
        raise Unmergeable(f"{name!r} is stored quantized, which would round the adapter away")


def check_adapter(adapted: PeftModel) -> None:
    """Raise `Unmergeable` if the adapter's effect cannot be expressed in its base's weights."""
    config: PeftConfig = adapted.active_peft_config
    layers = [layer for layer in adapted.modules() if isinstance(layer, BaseTunerLayer)]
    if not layers:
        raise Unmergeable(f"{config.peft_type.value} is no change of weights")
    if getattr(config, "alora_invocation_tokens", None):
        raise Unmergeable("an activated LoRA acts on some tokens only")
    if getattr(config, "lora_bias", False) and any(
        getattr(each.get_base_layer(), "bias", 0) is None for each in layers
    ):
        raise Unmergeable("lora_bias has added a bias to a layer that has none")


def merge(adapted: PeftModel) -> PreTrainedModel:
    """Merge an adapter into its base, and return the whole model. `adapted` cannot be used afterwards."""
    check_adapter(adapted)
    _unshare_adapted_weights(adapted)
    try:
        return adapted.merge_and_unload()
    except (ValueError, RuntimeError, NotImplementedError) as error:
        raise Unmergeable(f"PEFT cannot do that: {first_line(error).rstrip('.')}") from safe_cause(error)


def _unshare_adapted_weights(adapted: PeftModel) -> None:
    """Copy each adapted weight that two layers share, or merging the adapter of one would change both."""
    model = adapted.get_base_model()
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    parts = [layer.get_base_layer() for layer in ends if isinstance(layer, BaseTunerLayer)]
    if getattr(adapted.active_peft_config, "layer_replication", None):
        parts += [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for module in nn.ModuleList(parts).modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(weight.detach().clone(), requires_grad=False))
