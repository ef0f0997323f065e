"""Loads a model, an adapter or a checkpoint as the trainer would, describes it for a verdict, and merges an adapter."""

import json
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.error import NoMatchingPeftModuleError
from torch import nn
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_cached_module_file
from transformers.utils import CONFIG_NAME, cached_file, find_adapter_config_file
from trl.trainer.utils import create_model_from_path

from gd2po_trl.common.credentials import redact
from gd2po_trl.common.files import DamagedFile, digest, read_json
from gd2po_trl.common.messages import UserError, first_line, safe_cause
from gd2po_trl.common.pretrained import hub_options, load_config, load_processor, load_tokenizer, loading
from gd2po_trl.runs import hashes
from gd2po_trl.runs.checkpoints import find_damage
from gd2po_trl.runs.layout import ADAPTER_CONFIG, SHARD_INDEX, list_checkpoints, model_files, weight_files

_PLACEMENT = ("device_map", "quantization_config")  # with these, transformers chooses the device
_LOADED_UNQUANTIZED = ("fp8", "mxfp4")  # by TRL
# The keys of a config that say where a model is from or how it is stored, or that a trainer sets as it goes.
_NO_SETTING = re.compile(
    r"_.*|.*_token_id|(torch_)?dtype|use_cache|vocab_size|architectures|auto_map|quantization_config|"
    r"name_or_path|transformers_version"
)
# These change the base at the start, in a way that loading the adapter cannot repeat.
_UNREPEATABLE_STARTS = ("pissa_niter", "corda", "astra", "lora_ga")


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

        if Path(name).is_dir():
            _check_files(Path(name))
        self.name = name
        self.label = name  # in an evaluation's files
        self._hub_options = _place(options_for(name))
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
        self._own_template = self.tokenizer.chat_template

    @classmethod
    def as_shipped(cls, folder: Path, options: Mapping[str, Any]) -> "Policy":
        """The whole model in `folder` as it loads with no arguments. Of `options`, only trust_remote_code counts."""
        return cls(str(folder), {"dtype": "auto", "trust_remote_code": options.get("trust_remote_code", False)})

    @cached_property
    def processor(self) -> Any:
        """The processor of a model that reads images, and otherwise the tokenizer. It pads on the left."""
        source, options = self._tokenizer_source
        processor = load_processor(source, truncation_side="left", padding_side="left", **options)
        tokenizer = getattr(processor, "tokenizer", processor)
        processor.chat_template = tokenizer.chat_template = self.tokenizer.chat_template
        return processor

    @cached_property
    def folder(self) -> Path:
        """The folder of its files, which for a model on the Hub is its commit's in the cache."""
        config = ADAPTER_CONFIG if self.adapter else CONFIG_NAME
        with loading("model", self.name):
            return Path(cached_file(self.name, config, **self._hub_options)).parent

    @cached_property
    def generation_config(self) -> GenerationConfig:
        """The model's own defaults for decoding. An adapter has its base's."""
        with suppress(OSError):  # a model need not have the file
            return GenerationConfig.from_pretrained(self.base, **_place(self.options))
        return GenerationConfig.from_model_config(self.config)

    @cached_property
    def base_folder(self) -> Path:
        """The folder of the whole model or of an adapter's base, with all of its files downloaded."""
        where = _place(self.options)
        fetch = partial(cached_file, self.base, _raise_exceptions_for_missing_entries=False, **where)
        with loading("model", self.base):
            folder = Path(fetch(CONFIG_NAME)).parent
            fetch("generation_config.json")
            names = ("model.safetensors", SHARD_INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
            if (found := next(filter(None, map(fetch, names)), "")).endswith(".json"):
                for shard in set((read_json(Path(found)) or {}).get("weight_map", {}).values()):
                    fetch(shard)
            for entry in (getattr(self.config, "auto_map", None) or {}).values():
                if isinstance(entry, str) and "--" not in entry:  # or it is in another repository
                    get_cached_module_file(self.base, f"{Path(entry).stem}.py", **where)
        return folder

    @cached_property
    def base_hashes(self) -> dict[str, str]:
        """The hashes of the whole model or of an adapter's base, without the tokenizer."""
        folder = self.base_folder
        needs_tokenizer = self.adapter and self._tokenizer_source[0] == self.base
        files = hashes.whole_model_files(folder) + (hashes.tokenizer_files(folder) if needs_tokenizer else [])
        return hashes.hash_files(folder, files)

    @cached_property
    def description(self) -> dict[str, Any]:
        """The model's part of a `Key`: the hashes of its `files` and of an adapter's `base`, and its `loading`."""
        if not self.adapter:
            files = self.base_hashes | hashes.hash_files(self.folder, hashes.tokenizer_files(self.folder))
            return {"files": files, "loading": self.loading}
        if not weight_files(self.folder):
            with loading("adapter", self.name):
                load_peft_weights(self.name, "cpu", **self._hub_options)  # downloads them
        return {"files": hashes.hash_model(self.folder), "base": self.base_hashes, "loading": self.loading}

    @property
    def loading(self) -> dict[str, Any]:
        """`describe_loading`, with a chat template that has been put in place of the model's own."""
        is_own = self.tokenizer.chat_template == self._own_template
        template = {} if is_own else {"chat_template": digest(self.tokenizer.chat_template)}
        return describe_loading(self.config, self.options) | template

    def load(self, for_merging: bool = False) -> PreTrainedModel | PeftModel:
        """Load the weights, in evaluation mode. `for_merging` leaves the model on the CPU, and unquantized."""
        if self.adapter and (obstacle := why_it_cannot_be_loaded(self.adapter)):
            raise UserError(f"The adapter {self.name!r} cannot be loaded, since {obstacle}.")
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
        # With added tokens, an adapter brings the whole table of embeddings.
        table = next(name for name, layer in model.named_modules() if layer is model.get_input_embeddings())
        for name, weight in load_peft_weights(self.name, "cpu", **self._hub_options).items():
            is_table = re.search(rf"\b{re.escape(table)}(\.\w+)*\.weight$", name) and "lora_" not in name
            if is_table and len(weight) != len(model.get_input_embeddings().weight):
                model.resize_token_embeddings(len(weight), mean_resizing=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            try:
                return PeftModel.from_pretrained(model, self.name, torch_device=device, **self._hub_options)
            except (UserWarning, NoMatchingPeftModuleError):
                return None


def _place(options: dict[str, Any]) -> dict[str, Any]:
    """Those options of `from_pretrained` that say where the files are."""
    return {key: value for key, value in hub_options(options, False).items() if key != "trust_remote_code"}


def describe_loading(stored: PreTrainedConfig, options: Mapping[str, Any]) -> dict[str, Any]:
    """The dtype, and each other option of `from_pretrained` that gives another model than the files by themselves."""
    dtype = options.get("dtype", "float32")
    dtype = (stored.dtype or "float32") if dtype in ("auto", None) else dtype
    found = {"dtype": str(dtype).removeprefix("torch."), **config_changes(stored, options)}
    if quantization := options.get("quantization_config"):
        stated = quantization if isinstance(quantization, dict) else quantization.to_dict()
        found["quantization_config"] = {key: value for key, value in stated.items() if not key.startswith("_")}
    return redact(json.loads(json.dumps(found, default=str)))


def config_changes(stored: PreTrainedConfig, options: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a `stored` config that `options` change. They are those of `from_pretrained`, or a config's."""
    given = options.get("config")
    changes: dict[str, Any] = {}
    for key, value in {**(given.to_dict() if isinstance(given, PreTrainedConfig) else {}), **options}.items():
        if _NO_SETTING.fullmatch(key) or not hasattr(stored, key):
            continue
        if isinstance(own := getattr(stored, key), PreTrainedConfig):
            changes |= {key: inner} if isinstance(value, dict) and (inner := config_changes(own, value)) else {}
        elif json.dumps(own, default=str) != json.dumps(value, default=str) and own != value:
            changes[key] = value
    return changes


def why_it_cannot_be_loaded(adapter: PeftConfig) -> str | None:
    """The reason, as a clause, for which an adapter would not be the same again after it has been saved."""
    if not (start := str(getattr(adapter, "init_lora_weights", ""))).startswith(_UNREPEATABLE_STARTS):
        return None
    return f"init_lora_weights {start!r} changes its base in a way that loading cannot repeat, as it can for 'pissa'"


def _check_files(folder: Path) -> None:
    """Refuse an unfinished run, and damaged files, for which a tokenizer would silently give way to its base's."""
    if not any(folder.glob("*config.json")) and (saved := list_checkpoints(folder)):
        raise UserError(f"{folder} holds no saved model. Its newest checkpoint is {saved[0]}.")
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


class Merged(NamedTuple):
    model: PreTrainedModel
    kept: float  # the share of the adapter's update that rounding to the model's dtype has left


def merge(adapted: PeftModel) -> Merged:
    """Merge an adapter into its base. `adapted` cannot be used afterwards."""
    check_adapter(adapted)
    _unshare_adapted_weights(adapted)
    sums = torch.zeros(2, dtype=torch.float64)
    for layer in adapted.modules():
        if isinstance(layer, BaseTunerLayer):
            vars(layer)["merge"] = partial(_merge_in_float32, layer, layer.merge, sums)
    try:
        model = adapted.merge_and_unload()
    except (ValueError, RuntimeError, NotImplementedError) as error:
        raise Unmergeable(f"PEFT cannot do that: {first_line(error).rstrip('.')}") from safe_cause(error)
    return Merged(model, float(sums[0] / sums[1]) if sums[1] else 1.0)


def _merge_in_float32(layer: Any, merge_layer: Callable[..., None], sums: torch.Tensor, **options: Any) -> None:
    """Merge one layer, and round only once. `sums` gets the rounded update · the true one, and the true one squared."""
    before = {name: weight.data for name, weight in layer.get_base_layer().named_parameters()}
    for weight in layer.parameters():
        weight.data = weight.data.to(torch.float32, copy=True) if weight.is_floating_point() else weight.data
    merge_layer(**options)
    for name, weight in layer.get_base_layer().named_parameters():
        update = (weight.data - before[name]).flatten()
        weight.data = weight.data.to(before[name].dtype)
        sums += torch.stack([(weight.data.float() - before[name]).flatten() @ update, update @ update])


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
