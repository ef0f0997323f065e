"""Lets a package offer names without importing them, so that `gd2po --help` needs no torch and the maths no TRL."""

import importlib
from collections.abc import Callable
from typing import Any


def on_first_use(package: str, **modules: str) -> Callable[[str], Any]:
    """A `__getattr__` for `package`, which imports each name from the given module, relative to `package`."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(modules[name], package), name)

    return find
