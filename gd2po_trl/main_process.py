"""Lets one process do what all of them depend on."""

from collections.abc import Callable
from typing import TypeVar

from accelerate.utils import gather_object

from gd2po_trl.messages import UserError, is_main_process

Result = TypeVar("Result")


def on_main_process(work: Callable[[], Result]) -> Result:
    """Call on every process. The others wait for the result, or for the error."""
    outcome: Result | UserError | None = None
    if is_main_process():
        try:
            outcome = work()
        except UserError as error:
            outcome = error
    if isinstance(shared := gather_object([outcome])[0], UserError):
        raise shared
    return shared
