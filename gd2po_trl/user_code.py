"""Finds a user's function or class, given as `file.py:name` or `package.module.name`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gd2po_trl.messages import RewardError, UserError, suggest

_imported: dict[str, Path] = {}  # by the module's name


def imported_files() -> dict[str, Path]:
    """The user's files that have been imported so far, by module name."""
    return dict(_imported)


def import_files(files: Mapping[str, Path]) -> None:
    """Import `files` under their module names, so that a spawned process can unpickle what was defined in them."""
    for name, path in files.items():
        if name not in sys.modules:
            _import_as(name, path)


def is_reference(source: str) -> bool:
    """Whether `source` has the form `file.py:name` or `package.module.name`."""
    return bool(_split(source)[0]) and not source.endswith(".py")


def find(source: str, folder: Path, what: str) -> Callable[..., Any]:
    """Import the function or class that `source` names, looking in the working directory and in `folder`.

    `what` is its kind in error messages, such as "reward".
    """
    if not is_reference(source):
        raise UserError(f"The {what} {source!r} must be given as file.py:name or package.module.name.")
    location, name = _split(source)
    try:
        is_file = location.endswith(".py")
        module = _import_file(_locate(location, folder, what)) if is_file else _import(location, folder, what)
    except UserError:
        raise
    except Exception as error:
        raise RewardError(f"Importing {location} raised {type(error).__name__}: {error}") from error
    found = getattr(module, name, None)
    if not callable(found):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise UserError(f"{location} has no function {name!r}.{suggest(name, functions)}")
    return found


def _split(source: str) -> tuple[str, str]:
    location, _, name = source.rpartition(":" if ":" in source else ".")
    return location, name


def _locate(file: str, folder: Path, what: str) -> Path:
    for path in (Path(file).expanduser(), folder / file):
        if path.is_file():
            return path.resolve()
    raise UserError(f"There is no {what} file {file}, in the working directory or beside the recipe.")


def _import_file(path: Path) -> Any:
    if known := next((name for name in _imported if _imported[name] == path and name in sys.modules), None):
        return sys.modules[known]
    # Its folder goes last, for its own imports: a file named like a library must still get the library.
    sys.path[:] = [*(place for place in sys.path if Path(place).resolve() != path.parent), str(path.parent)]
    name = path.stem
    while name in sys.modules or _is_found_elsewhere(name, path):
        name += "_"
    return _import_as(name, path)


def _import_as(name: str, path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    _imported[name] = path
    return module


def _is_found_elsewhere(name: str, path: Path) -> bool:
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    return spec is not None and Path(spec.origin or "").resolve() != path


def _import(name: str, folder: Path, what: str) -> Any:
    if name.startswith("."):
        raise UserError(f"The {what} module {name!r} must be an absolute import path, or a file given as file.py:name.")
    sys.path[:0] = [place for place in (str(Path.cwd()), str(folder.resolve())) if place not in sys.path]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and lacks one of its own imports
        raise UserError(f"There is no module {name!r} to take a {what} from.") from None
