"""Adds a manifest to transformers' checkpoints: whether one is complete, the run's settings, and our parts' state."""

import copy
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model, wait_for_everyone

from gd2po_trl.common.files import Stateful, writing
from gd2po_trl.common.messages import UserError, logger
from gd2po_trl.common.processes import on_main_process
from gd2po_trl.common.scoped import replaced
from gd2po_trl.config import SharedConfig
from gd2po_trl.reporting.wandb_run import WandbRun
from gd2po_trl.runs import checkpoints, output_folder
from gd2po_trl.shipping.saving import TrainedModel
from gd2po_trl.trainer.checkpoints.run_settings import Resumed, check_same_kind_of_model, reconcile


def resolve_resume(args: SharedConfig, request: str | bool | None) -> str | None:
    """The checkpoint that `resume_from_checkpoint` stands for, or None to start afresh."""
    found = checkpoints.resolve_checkpoint(request, args.output_dir, args.world_size)
    if found is None and args.merge_adapter and str(request).lower() == "true":
        on_main_process(lambda: output_folder.check_no_adapter_is_trained_again(Path(args.output_dir)))
    return found


def find_checkpoint(args: SharedConfig, request: str | bool | None, trained: TrainedModel) -> str | None:
    """The checkpoint to start from, once it is known to fit the model and `output_dir` holds no other run."""
    found = resolve_resume(args, request)
    folder = None if found is None else Path(found)
    model = trained.model
    if folder is not None:
        check_same_kind_of_model(model, folder)
        if checkpoints.is_model_only(folder) and trained.is_sharded:
            raise UserError(f"Cannot resume from {folder}: DeepSpeed and FSDP need more than save_only_model saves.")
    source = model.config.name_or_path
    on_main_process(lambda: output_folder.make_room(Path(args.output_dir), folder, source, is_peft_model(model)))
    return found


class Checkpointer:
    """Saves and restores the state of each of `parts` under its key in the manifest, and the wandb run's id."""

    def __init__(self, args: SharedConfig, parts: Mapping[str, Stateful]) -> None:
        self._args = args
        self._parts = dict(parts)
        self._wandb = WandbRun(args)
        self._initial_states = self.copy_states()
        self.settings: dict[str, Any] = {}  # as the run has started with them
        self.saved_step: int | None = None  # of this run's latest checkpoint
        self.is_saving = False

    def copy_states(self) -> dict[str, Any]:
        return copy.deepcopy({name: part.state_dict() for name, part in self._parts.items()})

    def load_states(self, states: Mapping[str, Any]) -> None:
        for name, part in self._parts.items():
            if states.get(name) is not None:
                part.load_state_dict(copy.deepcopy(states[name]))

    @contextmanager
    def writing(self, folder: Path, step: int) -> Iterator[dict[str, Any]]:
        """Mark `folder` as unfinished while the block writes it. The block may add to the manifest that it gets."""
        should_save = self._args.should_save
        manifest: dict[str, Any] = {}
        try:
            with writing(folder), replaced(self, is_saving=True):
                if should_save:
                    checkpoints.mark_unfinished(folder)
                wait_for_everyone()
                yield manifest
                wait_for_everyone()
                if should_save:
                    manifest |= {"settings": self.settings, "wandb": self._wandb.state_dict(), **self.copy_states()}
                    checkpoints.mark_complete(folder, manifest)
        except UserError:
            if should_save:  # it is of no use, and takes the room that the user now has to find
                shutil.rmtree(folder, ignore_errors=True)
            raise
        self.saved_step = step

    def start(
        self, checkpoint: str | None, step: int, describe: Callable[[], dict[str, Any]], has_own_optimizer: bool
    ) -> Resumed | None:
        """Begin a run, afresh or from the `checkpoint` of `step`. `describe` gives the run's present settings."""
        self.load_states(self._initial_states)  # for a second call of `train`
        self.saved_step = resumed = None
        if checkpoint is not None:
            logger.info(f"Resuming from {Path(checkpoint)}.")
            resumed = reconcile(self._args, Path(checkpoint), describe(), has_own_optimizer)
            # In another folder, a run branches off, and the charts of the one that it comes from must stay as they are.
            if resumed.folder.resolve().parent == Path(self._args.output_dir).resolve():
                self.saved_step = step
                if resumed.manifest.get("wandb") is not None:
                    self._wandb.load_state_dict(resumed.manifest["wandb"])
            self.load_states(resumed.manifest)
        # Now, so that what a callback changes in the course of a run counts as no difference.
        self.settings = describe()
        return resumed
