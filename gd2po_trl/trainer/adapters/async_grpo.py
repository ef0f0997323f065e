"""All that `AsyncGD2POTrainer` needs of the private methods and state of TRL's async trainer."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from requests import RequestException
from trl import AsyncGRPOTrainer

from gd2po_trl.common.messages import RewardError, UserError, first_line
from gd2po_trl.common.processes import on_main_process
from gd2po_trl.pipeline.advantage_pipeline import Window
from gd2po_trl.trainer.adapters.transformers_trainer import TrainerAdapter
from gd2po_trl.trainer.asynchronous.server import Server
from gd2po_trl.trainer.checkpoints.run_settings import Resumed
from gd2po_trl.trainer.preflight import check_adapter_can_be_served


class AsyncGRPOAdapter(TrainerAdapter, AsyncGRPOTrainer):
    """Tells the rollout process where the run stands, and cleans up after it."""

    _tag_names = ["trl", "async-grpo", "gd2po"]  # noqa: RUF012
    # Set by `AsyncGD2POTrainer`.
    _server: Server
    _window: Window
    _reply_opening: str

    @contextmanager
    def _around_training(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, UserError) as error:
            has_crashed = str(error).startswith("Rollout worker")  # as when the server has died
            # Only the first process hears of it, and saving needs them all.
            if self.args.world_size == 1 and (has_crashed or self.rollout_queue.has_failed):
                self._save_last_step()
            if has_crashed:
                cause = error.__cause__ or error
                raise RewardError(f"The rollout process has failed: {first_line(cause)}") from cause
            raise
        finally:
            with suppress(RequestException):
                for folder in Path(self._lora_dir).glob(f"{self._lora_name}-v*") if self.vllm_client else ():
                    self.vllm_client.unload_lora_adapter(folder.name)

    def _start_run(self, resumed: Resumed | None, max_steps: int, position: tuple[int, int]) -> tuple[int, int]:
        if self._lora_sync:
            check_adapter_can_be_served(self.model.active_peft_config)
        # vLLM refuses a name that it holds, as it does those of a run that was killed.
        self._lora_name = on_main_process(lambda: f"gd2po-{uuid.uuid4().hex[:8]}")
        if self.rollout_worker:
            shutil.rmtree(self._lora_dir, ignore_errors=True)
            self.rollout_worker._loop_kwargs |= {
                "lora_name": self._lora_name if self._lora_sync else None,
                "opening": self._reply_opening,
                "window_state": self._window.state_dict(),
                "first_step": self.state.global_step,
                "first_version": self.model_version + 1,
                "max_steps": max_steps,
            }
        return position

    def _sync_weight(self) -> None:
        try:
            super()._sync_weight()
        except RuntimeError as error:
            if "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in str(error):
                raise self._server.lacks("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1") from None
            raise
        except RequestException as error:
            raise UserError(f"The vLLM server at {self.args.vllm_server_base_url} no longer answers.") from error

    def _stop_while_waiting(self) -> None:
        """Act on SIGTERM while waiting for samples. Only a single process can, since saving needs them all."""
        if self.args.world_size == 1 and self.state.global_step:
            self._stop_if_asked(self.model_wrapped, None)
