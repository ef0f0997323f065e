"""Saves a trainer's model so that it loads: whole, with nothing stale beside it, and merged for `merge_adapter`."""

import copy
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import is_peft_model, release_memory
from peft import PeftModel
from torch import Tensor, nn
from torch.distributed.fsdp import StateDictType
from transformers import PreTrainedConfig

from gd2po_trl.common.files import digest, writing
from gd2po_trl.common.messages import UserError, first_line, logger
from gd2po_trl.common.pretrained import hub_options, load_config, unsharded
from gd2po_trl.common.processes import on_main_process
from gd2po_trl.common.scoped import replaced
from gd2po_trl.config import SharedConfig
from gd2po_trl.runs import hashes, layout, output_folder
from gd2po_trl.runs.policy import (
    Policy,
    Unmergeable,
    check_adapter,
    check_base,
    config_changes,
    why_it_cannot_be_loaded,
)
from gd2po_trl.shipping.folder import merge_and_report, write_whole_model
from gd2po_trl.shipping.gate import requires_goals

_FOR_WEIGHTS = 0.8  # of the free memory. Decoding needs the rest


class TrainedModel(NamedTuple):
    """The model that a trainer trains, and how it is distributed."""

    model: Any  # without the wrappers of accelerate and torch.compile
    wrapped: Any  # with them
    processor: Any
    uses_deepspeed: bool
    fsdp_plugin: Any  # accelerate's, or None without FSDP
    was_named: bool  # whether the trainer has loaded it, and was not given an object that may differ from its files
    is_merging: bool  # whether the final model is to be an adapter merged into its base

    @classmethod
    def of(cls, trainer: Any) -> "TrainedModel":
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        return cls(
            model=model,
            wrapped=trainer.model_wrapped,
            processor=trainer.processing_class,
            uses_deepspeed=trainer.is_deepspeed_enabled,
            fsdp_plugin=trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None,
            was_named=trainer.model_was_named,
            is_merging=trainer.args.merge_adapter and is_peft_model(model),
        )

    @property
    def is_sharded(self) -> bool:
        return self.uses_deepspeed or self.fsdp_plugin is not None

    @property
    def ships_as_adapter(self) -> bool:
        return is_peft_model(self.model) and not self.is_merging

    @property
    def base(self) -> str:
        return self.model.config.name_or_path

    def loading_options(self, args: SharedConfig) -> dict[str, Any]:
        """The options with which `from_pretrained` gives the base as it is in this trainer."""
        options = {key: value for key, value in (args.model_init_kwargs or {}).items() if key != "device_map"}
        own_class = type(self.model.get_base_model() if is_peft_model(self.model) else self.model)
        is_trusted = args.trust_remote_code or own_class.__module__.startswith("transformers_modules")  # it is running
        options = {"trust_remote_code": is_trusted, **options, "dtype": self.model.get_input_embeddings().weight.dtype}
        stored = self.stored_config(options)
        if getattr(self.model, "is_quantized", False) and not hasattr(stored, "quantization_config"):
            options["quantization_config"] = self.model.config.quantization_config
        return options if self.was_named else config_changes(stored, self.model.config.to_dict()) | options

    def stored_config(self, options: dict[str, Any]) -> PreTrainedConfig:
        """The config in the base's files, or the model's own where it has none."""
        with suppress(UserError):
            return load_config(self.base, **hub_options(options, False) | {"local_files_only": True})
        return self.model.config

    def stored_base(self, args: SharedConfig) -> Policy | None:
        """The model in the files from which this one was loaded, if there are any."""
        with suppress(UserError):
            policy = Policy(self.base, self.loading_options(args) | {"local_files_only": True}, revision_of=self.base)
            return policy if hashes.whole_model_files(policy.base_folder) else None
        return None

    def fingerprint(self) -> str:
        """A hash of all that shapes the output of the model in memory. Every process must call this."""
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        others = [self.model.config.to_dict(), tokenizer.chat_template, len(tokenizer)]
        return hashes.hash_tensors(hashes.whole_tensors(self.model)) + digest(others)

    def is_loaded_by(self, saved: Policy) -> bool:
        """Whether a `saved` adapter and the files of its base give this model. Every process must call this."""
        stored: dict[str, Tensor] = {}

        def load() -> None:
            with unsharded():
                stored.update(hashes.whole_tensors(saved.load(for_merging=True)))

        on_main_process(load)
        is_quantized = getattr(self.model, "is_quantized", False)
        is_same = True
        for name, tensor in hashes.whole_tensors(self.model):
            other = stored.pop(name, None)
            if other is not None and not (is_quantized and (tensor.shape != other.shape or tensor.element_size() == 1)):
                is_same &= tensor.equal(other.to(tensor.dtype))
        return on_main_process(lambda: is_same and not stored)


@contextmanager
def saving_whole_model(args: SharedConfig, trained: TrainedModel, folder: Path) -> Iterator[None]:
    """Around transformers' `save_model`: gather sharded weights, and check that some were written."""
    if args.should_save:
        output_folder.clear_other_kind(folder, trained.base, is_adapter=hasattr(trained.model, "peft_config"))
    with writing(folder), ExitStack() as stack:
        # Sharded saving suits checkpoints. For the model itself, transformers would write no weights and say nothing.
        if trained.fsdp_plugin is not None:
            stack.enter_context(replaced(trained.fsdp_plugin, state_dict_type=StateDictType.FULL_STATE_DICT))
        elif hasattr(trained.wrapped, "zero_gather_16bit_weights_on_model_save"):
            stack.enter_context(replaced(trained.wrapped, zero_gather_16bit_weights_on_model_save=lambda: True))
        yield
    if args.should_save and not layout.weight_files(folder) and not any(folder.glob("*/adapter_model.*")):
        raise UserError(f"No weights were written to {folder}: this distributed set-up cannot gather them.")


def check_merging(args: SharedConfig, trained: TrainedModel) -> None:
    """Refuse an adapter that cannot be merged, before training rather than after it."""
    if not trained.is_merging:
        if args.merge_adapter:
            logger.warning("merge_adapter is ignored: there is no PEFT adapter, so the whole model is saved anyway.")
        elif is_peft_model(trained.model) and (obstacle := why_it_cannot_be_loaded(trained.model.active_peft_config)):
            cause = f"The saved adapter would not give the trained model, since {obstacle}."
            if requires_goals(args):
                raise UserError(f"require_goals cannot work. {cause} Set merge_adapter, or change it.")
            logger.warning(f"{cause} merge_adapter saves the right one.")
        return
    model, base = trained.model, trained.base
    _check_place(base, Path(args.output_dir))
    try:
        check_adapter(model)
        if not _has_whole_weights(trained):
            check_base(base, load_config(base, **hub_options(trained.loading_options(args), False)))
            if obstacle := why_it_cannot_be_loaded(model.active_peft_config):
                raise Unmergeable(obstacle)
    except Unmergeable as reason:
        raise UserError(f"merge_adapter cannot work, since {reason}. Leave it off, to save the adapter.") from None


def save_merged(
    args: SharedConfig, trained: TrainedModel, adapter: Path, folder: Path, decoding: Mapping[str, Any]
) -> None:
    """Save the merged model in `folder`. Call on one process, once the adapter is saved in `adapter`."""
    _check_place(trained.base, folder)
    try:
        if _has_whole_weights(trained):
            model = merge_and_report(_copy_on_cpu(trained.model))  # the base may differ from its files
        else:
            stored = Policy(str(adapter), trained.loading_options(args), revision_of=trained.base)
            with unsharded():
                model = merge_and_report(stored.load(for_merging=True))
        output_folder.clear_other_kind(folder, trained.base, is_adapter=False)
        base = trained.stored_base(args)
        write_whole_model(folder, model, trained.processor, decoding, base.base_folder if base else None)
    except (Unmergeable, ValueError) as error:
        raise UserError(f"The adapter is saved in {adapter}, but merging it failed: {first_line(error)}") from error


def load_beside_the_trained_model(policy: Policy, args: SharedConfig) -> Any:
    """Load `policy` whole on this process. What does not fit on its device stays in the host's memory."""
    placement: dict[str, Any] = {"device_map": None if args.device.type == "cpu" else "auto"}
    if args.device.type != "cpu" and args.world_size > 1:
        release_memory()
        free, _ = torch.accelerator.get_memory_info(args.device)
        placement["max_memory"] = {args.device.index: int(_FOR_WEIGHTS * free), "cpu": sys.maxsize}
    with replaced(policy, options=policy.options | placement), unsharded():
        return policy.load()


def _check_place(base: str, folder: Path) -> None:
    if output_folder.is_at(base, folder):
        raise UserError(f"merge_adapter would overwrite the base model in {folder}. Choose another output_dir.")


def _has_whole_weights(trained: TrainedModel) -> bool:
    return not (trained.is_sharded or getattr(trained.model, "is_quantized", False))


def _copy_on_cpu(model: PeftModel) -> PeftModel:
    """Copy `model` to the CPU, without making a second copy on its device."""
    copies: dict[int, Any] = {}
    for tensor in chain(model.parameters(), model.buffers()):
        on_cpu = tensor.detach().to("cpu", copy=True)
        copies[id(tensor)] = nn.Parameter(on_cpu, requires_grad=False) if isinstance(tensor, nn.Parameter) else on_cpu
    return copy.deepcopy(model, copies)
