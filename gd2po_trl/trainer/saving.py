"""Makes a saved model one that loads: whole, and with nothing stale beside it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch.distributed.fsdp import StateDictType
from trl import GRPOTrainer

from gd2po_trl.messages import UserError
from gd2po_trl.runs import checkpoints, output_folder
from gd2po_trl.scoped import replaced


@contextmanager
def saving_whole_model(trainer: GRPOTrainer, folder: Path) -> Iterator[None]:
    model = trainer.accelerator.unwrap_model(trainer.model)
    if trainer.args.should_save:
        output_folder.clear_other_kind(folder, model.config.name_or_path, hasattr(model, "peft_config"))
    with output_folder.writing(folder), ExitStack() as stack:
        # Sharded saving suits checkpoints. For the model itself, transformers would write no weights and say nothing.
        if trainer.is_fsdp_enabled:
            plugin = trainer.accelerator.state.fsdp_plugin
            stack.enter_context(replaced(plugin, state_dict_type=StateDictType.FULL_STATE_DICT))
        elif hasattr(trainer.model_wrapped, "zero_gather_16bit_weights_on_model_save"):
            stack.enter_context(replaced(trainer.model_wrapped, zero_gather_16bit_weights_on_model_save=lambda: True))
        yield
    if trainer.args.should_save and not checkpoints.weight_files(folder) and not any(folder.glob("*/adapter_model.*")):
        raise UserError(f"No weights were written to {folder}: this distributed set-up cannot gather them.")
