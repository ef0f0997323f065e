"""Saves a trainer's model so that it loads: whole, with nothing stale beside it, and merged for `merge_adapter`."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from accelerate.utils import is_peft_model
from peft import PeftModel
from torch import nn
from torch.distributed.fsdp import StateDictType

from gd2po_trl.common.files import writing
from gd2po_trl.common.messages import UserError, first_line, logger
from gd2po_trl.common.pretrained import hub_options, load_config, unsharded
from gd2po_trl.common.scoped import replaced
from gd2po_trl.config import SharedConfig
from gd2po_trl.runs import layout, output_folder
from gd2po_trl.runs.policy import Policy, Unmergeable, check_adapter, check_base, merge


class TrainedModel(NamedTuple):
    """The model that a trainer trains, and how it is distributed."""

    model: Any  # without the wrappers of accelerate and torch.compile
    wrapped: Any  # with them
    processor: Any
    uses_deepspeed: bool
    fsdp_plugin: Any  # accelerate's, or None without FSDP

    @classmethod
    def of(cls, trainer: Any) -> "TrainedModel":
        return cls(
            model=trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False),
            wrapped=trainer.model_wrapped,
            processor=trainer.processing_class,
            uses_deepspeed=trainer.is_deepspeed_enabled,
            fsdp_plugin=trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None,
        )

    @property
    def is_sharded(self) -> bool:
        return self.uses_deepspeed or self.fsdp_plugin is not None


@contextmanager
def saving_whole_model(args: SharedConfig, trained: TrainedModel, folder: Path) -> Iterator[None]:
    """Around transformers' `save_model`: gather sharded weights, and check that some were written."""
    if args.should_save:
        is_adapter = hasattr(trained.model, "peft_config")
        output_folder.clear_other_kind(folder, trained.model.config.name_or_path, is_adapter)
    with writing(folder), ExitStack() as stack:
        # Sharded saving suits checkpoints. For the model itself, transformers would write no weights and say nothing.
        if trained.fsdp_plugin is not None:
            stack.enter_context(replaced(trained.fsdp_plugin, state_dict_type=StateDictType.FULL_STATE_DICT))
        elif hasattr(trained.wrapped, "zero_gather_16bit_weights_on_model_save"):
            stack.enter_context(replaced(trained.wrapped, zero_gather_16bit_weights_on_model_save=lambda: True))
        yield
    if args.should_save and not layout.weight_files(folder) and not any(folder.glob("*/adapter_model.*")):
        raise UserError(f"No weights were written to {folder}: this distributed set-up cannot gather them.")


def is_merging(args: SharedConfig, trained: TrainedModel) -> bool:
    """Whether the final model is to be an adapter merged into its base."""
    return args.merge_adapter and is_peft_model(trained.model)


def check_merging(args: SharedConfig, trained: TrainedModel) -> None:
    """Refuse an adapter that cannot be merged, before training rather than after it."""
    if not is_merging(args, trained):
        if args.merge_adapter:
            logger.warning("merge_adapter is ignored: there is no PEFT adapter, so the whole model is saved anyway.")
        return
    model = trained.model
    base = model.config.name_or_path
    _check_place(base, Path(args.output_dir))
    try:
        check_adapter(model)
        if not _has_whole_weights(trained):
            check_base(base, load_config(base, **hub_options(_loading_options(args, model), False)))
    except Unmergeable as reason:
        raise UserError(f"merge_adapter cannot work, since {reason}. Leave it off, to save the adapter.") from None


def save_merged(args: SharedConfig, trained: TrainedModel, adapter: Path, folder: Path) -> None:
    """Save the merged model in `folder`. Call on one process, once the adapter is saved in `adapter`."""
    live = trained.model
    _check_place(live.config.name_or_path, folder)
    try:
        if _has_whole_weights(trained):
            model = merge(_copy_on_cpu(live))  # the base may have been changed since it was loaded
        else:
            stored = Policy(str(adapter), _loading_options(args, live), revision_of=live.config.name_or_path)
            with unsharded():
                model = merge(stored.load(for_merging=True))
            model.generation_config = live.generation_config
        output_folder.clear_other_kind(folder, live.config.name_or_path, is_adapter=False)
        with writing(folder):
            model.save_pretrained(folder)
            trained.processor.save_pretrained(folder)
    except (Unmergeable, ValueError) as error:
        raise UserError(f"The adapter is saved in {adapter}, but merging it failed: {first_line(error)}") from error


def _check_place(base: str, folder: Path) -> None:
    if output_folder.is_at(base, folder):
        raise UserError(f"merge_adapter would overwrite the base model in {folder}. Choose another output_dir.")


def _has_whole_weights(trained: TrainedModel) -> bool:
    return not (trained.is_sharded or getattr(trained.model, "is_quantized", False))


def _loading_options(args: SharedConfig, model: PeftModel) -> dict[str, Any]:
    dtype = model.get_input_embeddings().weight.dtype
    return {"trust_remote_code": args.trust_remote_code, "dtype": dtype, **(args.model_init_kwargs or {})}


def _copy_on_cpu(model: PeftModel) -> PeftModel:
    """Copy `model` to the CPU, without making a second copy on its device."""
    copies: dict[int, Any] = {}
    for tensor in chain(model.parameters(), model.buffers()):
        on_cpu = tensor.detach().to("cpu", copy=True)
        copies[id(tensor)] = nn.Parameter(on_cpu, requires_grad=False) if isinstance(tensor, nn.Parameter) else on_cpu
    return copy.deepcopy(model, copies)
