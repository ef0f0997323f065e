"""Lets one process do what all of them depend on."""

import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist
from accelerate.utils import gather_object

from gd2po_trl.messages import UserError, is_main_process

Result = TypeVar("Result")

_LONGEST_WAIT = timedelta(days=1)


def on_main_process(work: Callable[[], Result]) -> Result:
    """Run `work` on the main process, and share its result or `UserError` with all. Every process must call this.

    The others wait at the job's key-value store and not in a collective, which would end after `ddp_timeout`.
    """
    outcome: Result | UserError | None = None
    store = dist.distributed_c10d._get_default_store() if dist.is_initialized() else None
    done = gather_object([f"gd2po/{uuid.uuid4()}"])[0]  # a restarted job may find its old keys
    if is_main_process():
        try:
            outcome = work()
        except UserError as error:
            outcome = error
        finally:
            if store:
                store.set(done, "")
    elif store:
        store.wait([done], _LONGEST_WAIT)
    if isinstance(shared := gather_object([outcome])[0], UserError):
        raise shared
    return shared
