"""`merge_adapter`: saves the adapter merged into its base, and leaves the model that trains as it is."""

import copy
from itertools import chain
from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model
from peft import PeftModel
from torch import nn
from trl import GRPOTrainer

from gd2po_trl.messages import UserError, first_line, logger
from gd2po_trl.pretrained import hub_options, load_config, unsharded
from gd2po_trl.runs import output_folder
from gd2po_trl.runs.merging import Unmergeable, check_adapter, check_base, merge
from gd2po_trl.runs.policy import Policy


def is_merging(trainer: GRPOTrainer) -> bool:
    return trainer.args.merge_adapter and is_peft_model(trainer.accelerator.unwrap_model(trainer.model))


def check_merging(trainer: GRPOTrainer) -> None:
    """Before training, rather than after it."""
    if not is_merging(trainer):
        if trainer.args.merge_adapter:
            logger.warning("merge_adapter is ignored: there is no PEFT adapter, so the whole model is saved anyway.")
        return
    model = trainer.accelerator.unwrap_model(trainer.model)
    base = model.config.name_or_path
    _check_place(base, Path(trainer.args.output_dir))
    try:
        check_adapter(model)
        if not _has_whole_weights(trainer, model):
            check_base(base, load_config(base, **hub_options(_loading_options(trainer, model), False)))
    except Unmergeable as reason:
        raise UserError(f"merge_adapter cannot work, since {reason}. Leave it off, to save the adapter.") from None


def save_merged(trainer: GRPOTrainer, adapter: Path, folder: Path) -> None:
    """On one process, once the adapter is saved."""
    live = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    _check_place(live.config.name_or_path, folder)
    try:
        if _has_whole_weights(trainer, live):
            model = merge(_copy_on_cpu(live))  # the base may have been changed since it was loaded
        else:
            stored = Policy(str(adapter), _loading_options(trainer, live), revision_of=live.config.name_or_path)
            with unsharded():
                model = merge(stored.load(for_merging=True))
            model.generation_config = live.generation_config
        output_folder.clear_other_kind(folder, live.config.name_or_path, is_adapter=False)
        with output_folder.writing(folder):
            model.save_pretrained(folder)
            trainer.processing_class.save_pretrained(folder)
    except (Unmergeable, ValueError) as error:
        raise UserError(f"The adapter is saved in {adapter}, but merging it failed: {first_line(error)}") from error


def _check_place(base: str, folder: Path) -> None:
    if output_folder.is_at(base, folder):
        raise UserError(f"merge_adapter would overwrite the base model in {folder}. Choose another output_dir.")


def _has_whole_weights(trainer: GRPOTrainer, model: PeftModel) -> bool:
    return not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or getattr(model, "is_quantized", False))


def _loading_options(trainer: GRPOTrainer, model: PeftModel) -> dict[str, Any]:
    args, dtype = trainer.args, model.get_input_embeddings().weight.dtype
    return {"trust_remote_code": args.trust_remote_code, "dtype": dtype, **(args.model_init_kwargs or {})}


def _copy_on_cpu(model: PeftModel) -> PeftModel:
    """Without a second copy on the device."""
    copies: dict[int, Any] = {}
    for tensor in chain(model.parameters(), model.buffers()):
        on_cpu = tensor.detach().to("cpu", copy=True)
        copies[id(tensor)] = nn.Parameter(on_cpu, requires_grad=False) if isinstance(tensor, nn.Parameter) else on_cpu
    return copy.deepcopy(model, copies)
