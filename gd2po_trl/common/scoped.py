"""Changes to one object that last for a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(target: Any, **values: Any) -> Iterator[None]:
    """Set attributes of `target`, and put back what was there afterwards."""
    before = {name: getattr(target, name) for name in values}
    # A method is found on the class again once the instance's own attribute is gone.
    methods = {name for name, value in before.items() if name not in vars(target) and callable(value)}
    for name, value in values.items():
        setattr(target, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            if name in methods:
                delattr(target, name)
            else:
                setattr(target, name, value)
