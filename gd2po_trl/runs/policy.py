"""Loads a model, an adapter or a checkpoint as the trainer would."""

import warnings
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from peft.utils.error import NoMatchingPeftModuleError
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils import find_adapter_config_file
from trl.trainer.utils import create_model_from_path

from gd2po_trl.formats import DamagedFile, read_stamped
from gd2po_trl.messages import UserError, logger
from gd2po_trl.pretrained import hub_options, load_config, load_tokenizer, loading
from gd2po_trl.runs.damage import find_damage
from gd2po_trl.runs.layout import BESIDE_WEIGHTS, FINISHED, MANIFEST, list_checkpoints, matching, weight_files

_PLACEMENT = ("device_map", "quantization_config")  # with these, transformers chooses the device


class Policy:
    """A model, adapter or checkpoint whose tokenizer and config are read at once, and its weights by `load`.

    `options` are for `from_pretrained`. Their revision is that of `revision_of`, which may be an adapter's base.
    """

    def __init__(self, name: str, options: dict[str, Any], revision_of: str | None = None) -> None:
        def options_for(model: str) -> dict[str, Any]:
            return {key: value for key, value in options.items() if key != "revision" or model == (revision_of or name)}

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
        self.base = self.adapter.base_model_name_or_path if self.adapter else name
        self.options = options_for(self.base)
        self.config = load_config(self.base, **hub_options(self.options, False))
        try:
            self.tokenizer = load_tokenizer(name, **hub_options(options_for(name), False))
        except UserError:  # an adapter need not bring one
            self.tokenizer = load_tokenizer(self.base, **hub_options(self.options, False))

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


def _check_files(folder: Path) -> None:
    """Refuse damaged files. Weights with zeros would load without a word, and a tokenizer give way to its base's."""
    try:
        record = read_stamped(folder / MANIFEST) or read_stamped(folder / FINISHED)
    except DamagedFile as error:
        logger.warning(f"{error} So the weights beside it are not checked for zeros.")
        record = {}
    # Another model's folder may hold a .bin that is never loaded, such as a pointer of Git LFS.
    files = [p for p in weight_files(folder) if p.suffix == ".safetensors" or p.name in record.get("files", ())]
    files += [path for path in matching(folder, BESIDE_WEIGHTS) if path.suffix in (".json", ".jinja")]
    if damage := find_damage(folder, files, record):
        raise DamagedFile(f"Cannot load the model in {folder}: {damage}.")
