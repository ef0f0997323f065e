"""Lets one process do what all of them depend on."""

from collections.abc import Callable
from typing import TypeVar

from accelerate.utils import gather_object

from gd2po_trl.messages import UserError, is_main_process

Result = TypeVar("Result")


def on_main_process(work: Callable[[], Result]) -> Result:
    """Run `work` on the main process, and share its result or `UserError` with all. Every process must call this."""
    outcome: Result | UserError | None = None
    if is_main_process():
        try:
            outcome = work()
        except UserError as error:
            outcome = error
    if isinstance(shared := gather_object([outcome])[0], UserError):
        raise shared
    return shared
