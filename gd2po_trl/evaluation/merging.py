"""Merges an adapter into its base, for vLLM.

vLLM's own LoRA takes only some adapters, and only in half precision. Merged weights are also what it gets in training.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from safetensors import SafetensorError
from torch import nn
from transformers import GenerationConfig

from gd2po_trl.evaluation.policy import Policy
from gd2po_trl.messages import UserError, first_line, logger, safe_cause

_LOADED_UNQUANTIZED = ("fp8", "mxfp4")  # by TRL


@contextmanager
def merged_folder(policy: Policy) -> Iterator[str]:
    """A temporary folder with a whole model that computes what the adapter on its base does."""
    with tempfile.TemporaryDirectory(prefix="gd2po-merged-") as folder:
        logger.info(f"Merging the adapter into its base for vLLM, in {folder}.")
        _save_merged(policy, folder)
        yield folder


def _save_merged(policy: Policy, folder: str) -> None:
    def refusal(reason: str) -> UserError:
        return UserError(
            f"vLLM needs the adapter {policy.name!r} merged into its base, but {reason.rstrip('.')}. "
            "Decode without use_vllm."
        )

    quantization = getattr(policy.config, "quantization_config", None)
    if quantization and quantization.get("quant_method") not in _LOADED_UNQUANTIZED:
        raise refusal(f"{policy.base!r} is stored quantized, which would round the adapter away")
    adapted = policy.load(for_merging=True)
    if not isinstance(adapted.base_model, BaseTuner):
        raise refusal(f"{adapted.active_peft_config.peft_type.value} is no change of weights")
    _unshare_adapted_weights(adapted)
    try:
        model = adapted.merge_and_unload()
    except (ValueError, RuntimeError) as error:
        raise refusal(f"PEFT cannot do that: {first_line(error)}") from safe_cause(error)
    model.generation_config = GenerationConfig()  # each request has its own, and transformers will not save some
    try:
        model.save_pretrained(folder)
        policy.tokenizer.save_pretrained(folder)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot write the merged model to {folder}: {first_line(error)}. TMPDIR chooses another place."
        ) from safe_cause(error)


def _unshare_adapted_weights(adapted: PeftModel) -> None:
    """Merged into a weight that two layers share, the adapter of one would change both."""
    model = adapted.get_base_model()
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    parts = [layer.get_base_layer() for layer in ends if isinstance(layer, BaseTunerLayer)]
    if getattr(adapted.active_peft_config, "layer_replication", None):
        parts += [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for module in nn.ModuleList(parts).modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(weight.detach().clone(), requires_grad=False))
