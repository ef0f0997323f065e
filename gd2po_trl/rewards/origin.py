"""Where a reward comes from and which code it runs, as checkpoints, verdicts and the model card record it."""

import ast
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from trl.trainer.utils import get_callable_name

from gd2po_trl.common.credentials import redact, redact_text
from gd2po_trl.common.files import digest
from gd2po_trl.common.user_code import files_imported_by

_OUR_PACKAGE = Path(__file__).resolve().parents[1]
# A file may be edited after Python has loaded it, so it is read only once.
_digests_of_modules: WeakKeyDictionary[ModuleType, list[str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Origin:
    """A reward's function, file or model, and the arguments that it was given."""

    source: str
    args: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, func: object) -> "Origin":
        if isinstance(origin := getattr(func, "origin", None), cls):
            return origin
        source = getattr(getattr(func, "config", None), "name_or_path", None) or get_callable_name(func)
        return cls(source, func.keywords if isinstance(func, partial) else {})

    def __str__(self) -> str:
        return redact(self.source)

    @property
    def plain_args(self) -> dict[str, Any]:
        """The arguments that are plain data, without credentials, so that rotating an API key is no change."""
        return {key: value for key, value in redact(dict(self.args), "args").items() if _is_plain(value)}


def _is_plain(value: object) -> bool:
    """Whether `value` is JSON data. Another object's repr may hold an address, which changes from run to run."""
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


def code_digest(func: Any) -> str:
    """A digest of a function or class, its file, and the user's files that this imports.

    Comments, layout and credentials are left out. Our own built-ins go by their names alone.
    """
    func = func.func if isinstance(func, partial) else getattr(func, "__func__", func)
    defined = func if inspect.isroutine(func) or inspect.isclass(func) else type(func)
    module = sys.modules.get(defined.__module__)
    file = Path(getattr(module, "__file__", None) or "")
    parts: list[Any] = [defined.__qualname__]
    if module and file.suffix == ".py" and file.is_file():
        if module not in _digests_of_modules:
            _digests_of_modules[module] = _digests_of_files(file.resolve())
        parts += _digests_of_modules[module]
    if inspect.isfunction(defined) and (len(parts) == 1 or defined.__name__ == "<lambda>"):  # as in a notebook
        code = defined.__code__
        constants = [each for each in code.co_consts if isinstance(each, str | int | float)]
        parts += [] if file.resolve().is_relative_to(_OUR_PACKAGE) else [code.co_code.hex(), code.co_names, constants]
    inner = getattr(func, "__wrapped__", None)  # under a decorator
    return digest([*parts, *([code_digest(inner)] if inner else [])])


def _digests_of_files(file: Path) -> list[str]:
    outside = next(folder for folder in file.parents if not (folder / "__init__.py").is_file())
    is_library = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    files = [file] if is_library else files_imported_by(file, {file.parent, outside})
    sources = (ast.parse(each.read_bytes()) for each in files if not each.is_relative_to(_OUR_PACKAGE))
    return sorted(digest(redact_text(ast.unparse(source))) for source in sources)
