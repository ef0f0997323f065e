"""Makes a saved model one that loads: whole, and with nothing stale beside it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch.distributed.fsdp import StateDictType

from gd2po_trl.common.messages import UserError
from gd2po_trl.common.scoped import replaced
from gd2po_trl.config import SharedConfig
from gd2po_trl.runs import layout, output_folder


class TrainedModel(NamedTuple):
    """The model that a trainer trains, and how it is distributed."""

    model: Any  # without the wrappers of accelerate and torch.compile
    wrapped: Any  # with them
    processor: Any
    uses_deepspeed: bool
    fsdp_plugin: Any  # accelerate's, or None without FSDP

    @property
    def is_sharded(self) -> bool:
        return self.uses_deepspeed or self.fsdp_plugin is not None


@contextmanager
def saving_whole_model(args: SharedConfig, trained: TrainedModel, folder: Path) -> Iterator[None]:
    """Around transformers' `save_model`: gather sharded weights, and check that some were written."""
    if args.should_save:
        is_adapter = hasattr(trained.model, "peft_config")
        output_folder.clear_other_kind(folder, trained.model.config.name_or_path, is_adapter)
    with output_folder.writing(folder), ExitStack() as stack:
        # Sharded saving suits checkpoints. For the model itself, transformers would write no weights and say nothing.
        if trained.fsdp_plugin is not None:
            stack.enter_context(replaced(trained.fsdp_plugin, state_dict_type=StateDictType.FULL_STATE_DICT))
        elif hasattr(trained.wrapped, "zero_gather_16bit_weights_on_model_save"):
            stack.enter_context(replaced(trained.wrapped, zero_gather_16bit_weights_on_model_save=lambda: True))
        yield
    if args.should_save and not layout.weight_files(folder) and not any(folder.glob("*/adapter_model.*")):
        raise UserError(f"No weights were written to {folder}: this distributed set-up cannot gather them.")
