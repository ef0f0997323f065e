"""Loads a model, an adapter or a checkpoint as the trainer would, and merges an adapter into its base."""

import warnings
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.error import NoMatchingPeftModuleError
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, cached_file, find_adapter_config_file
from trl.trainer.utils import create_model_from_path

from gd2po_trl.common.files import DamagedFile
from gd2po_trl.common.messages import UserError, first_line, safe_cause
from gd2po_trl.common.pretrained import hub_options, load_config, load_processor, load_tokenizer, loading
from gd2po_trl.runs.checkpoints import find_damage
from gd2po_trl.runs.layout import (
    ADAPTER_CONFIG,
    list_checkpoints,
    model_files,
    weight_files,
    weights_digest,
)

_PLACEMENT = ("device_map", "quantization_config")  # with these, transformers chooses the device
_LOADED_UNQUANTIZED = ("fp8", "mxfp4")  # by TRL


class ModelIdentity(NamedTuple):
    """Which model a verdict is about, as digests of weights. Either is None where there are no such files."""

    weights: str | None = None  # of the whole model, or of the adapter
    base_weights: str | None = None  # of an adapter's base


class Policy:
    """A model, adapter or checkpoint whose tokenizer and config are read at once, and its weights by `load`.

    `options` are for `from_pretrained`. Their revision is that of `revision_of`, by default an adapter's base.
    `base` replaces the one that an adapter names.
    """

    def __init__(
        self, name: str, options: dict[str, Any], revision_of: str | None = None, base: str | None = None
    ) -> None:
        def options_for(model: str) -> dict[str, Any]:
            has_revision = model == revision_of if revision_of else model != name
            return {key: value for key, value in options.items() if key != "revision" or has_revision}

        if Path(name).is_dir() and not any(Path(name).glob("*config.json")) and (saved := list_checkpoints(Path(name))):
            raise UserError(f"{name} holds no saved model. Its newest checkpoint is {saved[0]}.")
        if Path(name).is_dir():
            _check_files(Path(name))
        self.name = name
        self._hub_options = hub_options(options_for(name), False)
        del self._hub_options["trust_remote_code"]
        with loading("model", name):
            is_adapter = find_adapter_config_file(name, **self._hub_options)
            self.adapter = PeftConfig.from_pretrained(name, **self._hub_options) if is_adapter else None
        self.base = (base or self.adapter.base_model_name_or_path or "") if self.adapter else name
        self.options = options_for(self.base)
        try:
            self.config = load_config(self.base, **hub_options(self.options, False))
        except UserError as error:
            if not self.adapter:
                raise
            advice = "If it has moved, gd2po merge takes its new place as --base."
            raise UserError(f"The base of the adapter {name!r} cannot be found. {error}\n{advice}") from None
        self._tokenizer_source = name, hub_options(options_for(name), False)
        try:
            self.tokenizer = load_tokenizer(name, **self._tokenizer_source[1])
        except UserError:  # an adapter need not bring one
            self._tokenizer_source = self.base, hub_options(self.options, False)
            self.tokenizer = load_tokenizer(self.base, **self._tokenizer_source[1])

    @cached_property
    def processor(self) -> Any:
        """The processor of a model that reads images, and otherwise the tokenizer. It pads on the left."""
        source, options = self._tokenizer_source
        processor = load_processor(source, truncation_side="left", padding_side="left", **options)
        processor.chat_template = getattr(processor, "tokenizer", processor).chat_template = (
            self.tokenizer.chat_template
        )
        return processor

    @cached_property
    def folder(self) -> Path:
        """The folder of its files, which for a model on the Hub is its commit's in the cache."""
        with loading("model", self.name):
            return Path(
                cached_file(self.name, ADAPTER_CONFIG if self.adapter else CONFIG_NAME, **self._hub_options)
            ).parent

    @cached_property
    def weights(self) -> str | None:
        """The `weights_digest` of the model or adapter. Of a whole one on the Hub, ask only once it has loaded."""
        if self.adapter and not weight_files(self.folder):
            with loading("adapter", self.name):
                load_peft_weights(self.name, "cpu", **self._hub_options)  # downloads them
        return weights_digest(self.folder)

    @property
    def description(self) -> dict[str, Any]:
        """The model's part of a `Key`. A local one goes by its weights, since a folder may be trained again."""
        name = (Path(self.name).is_dir() and self.weights) or self.name
        # The name of a cached snapshot is its commit.
        commit = {} if Path(self.name).is_dir() else {"commit": self.folder.name}
        return {"model": name, "dtype": str(self.options.get("dtype")), **commit}

    @property
    def identity(self) -> ModelIdentity:
        """What a verdict records of this model. Ask once it has loaded, so that a base on the Hub is in the cache."""
        return ModelIdentity(self.weights, cached_weights_digest(self.base, self.options) if self.adapter else None)

    def load(self, for_merging: bool = False) -> PreTrainedModel | PeftModel:
        """Load the weights, in evaluation mode. `for_merging` leaves the model on the CPU, and unquantized."""
        options = {key: value for key, value in self.options.items() if not (for_merging and key in _PLACEMENT)}
        # TRL trains the class that the config names. An adapter from elsewhere may be for its language model alone.
        for architecture in (None, AutoModelForCausalLM) if self.config.architectures else (AutoModelForCausalLM,):
            with loading("model", self.name):
                model = create_model_from_path(self.base, architecture, **{"device_map": None, **options})
                if self.adapter and (model := self._with_adapter(model, "cpu" if for_merging else None)) is None:
                    continue
            if not for_merging and options.keys().isdisjoint(_PLACEMENT):
                model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
            return model.eval()
        raise UserError(f"The weights of the adapter {self.name!r} do not fit the layers of its base {self.base!r}.")

    def _with_adapter(self, model: PreTrainedModel, device: str | None) -> PeftModel | None:
        """Put the adapter on `model`. None where some of it would stay untrained, of which PEFT only warns."""
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            try:
                return PeftModel.from_pretrained(model, self.name, torch_device=device, **self._hub_options)
            except (UserWarning, NoMatchingPeftModuleError):
                return None


def cached_weights_digest(model: str, options: dict[str, Any]) -> str | None:
    """The `weights_digest` of a whole model in a folder or in the Hub's cache, or None where it is in neither."""
    where = {key: value for key, value in hub_options(options, False).items() if key != "trust_remote_code"}
    try:
        return weights_digest(Path(cached_file(model, CONFIG_NAME, **where | {"local_files_only": True})).parent)
    except (OSError, ValueError):
        return None


def _check_files(folder: Path) -> None:
    """Refuse damaged files, or a tokenizer would give way to its base's without a word."""
    # Another model's folder may hold a .bin that is never loaded, such as a pointer of Git LFS.
    files = [path for path in model_files(folder) if path.suffix in (".safetensors", ".json", ".jinja")]
    if damage := find_damage(folder, [path for path in files if path.parent == folder]):
        raise DamagedFile(f"Cannot load the model in {folder}: {damage}.")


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
