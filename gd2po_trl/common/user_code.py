"""Finds a user's function or class, given as `file.py:name` or `package.module.name`."""

import ast
import filecmp
import importlib
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib.machinery import PathFinder
from itertools import accumulate
from pathlib import Path
from typing import Any

from gd2po_trl.common.messages import RewardError, UserError, suggest

_imported: dict[str, Path] = {}  # files and the folders of packages, by the module's name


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
    return bool(source.rpartition(":" if ":" in source else ".")[0]) and not source.endswith(".py")


def find(source: str, folder: Path, what: str) -> Callable[..., Any]:
    """Import the `what`, such as "reward", that `source` names, looking in the working directory and in `folder`."""
    if not is_reference(source):
        raise UserError(f"The {what} {source!r} must be given as file.py:name or package.module.name.")
    location, _, name = source.rpartition(":" if ":" in source else ".")
    try:
        module = (_import_file if location.endswith(".py") else _import_module)(location, folder, what)
    except UserError:
        raise
    except Exception as error:
        raise RewardError(f"Importing {location} raised {type(error).__name__}: {error}") from error
    found = getattr(module, name, None)
    if not callable(found):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise UserError(f"{location} has no function {name!r}.{suggest(name, functions)}")
    return found


def _import_module(name: str, folder: Path, what: str) -> Any:
    if name.startswith("."):
        raise UserError(f"The {what} module {name!r} must be an absolute import path, or a file given as file.py:name.")
    sys.path[:0] = [place for place in (str(Path.cwd()), str(folder.resolve())) if place not in sys.path]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and lacks one of its own imports
        raise UserError(f"There is no module {name!r} to take a {what} from.") from None


def _import_file(file: str, folder: Path, what: str) -> Any:
    path = next((each.resolve() for each in (Path(file).expanduser(), folder / file) if each.is_file()), None)
    if path is None:
        raise UserError(f"There is no {what} file {file}, in the working directory or beside the recipe.")
    # Its folder goes last, for its own imports: a file named like a library must still get the library.
    sys.path[:] = [*(place for place in sys.path if Path(place).resolve() != path.parent), str(path.parent)]
    _check_neighbours(path)
    if (package := _package_of(path)) is None:
        return _import_once(path)
    outside = next(folder for folder in (package, *package.parents) if not (folder / "__init__.py").is_file())
    if outside != package and str(outside) not in sys.path:
        sys.path.append(str(outside))  # a package may also import itself by name
    parts = [part for part in path.with_suffix("").relative_to(package).parts if part != "__init__"]
    return importlib.import_module(".".join([_import_once(package).__name__, *parts]))


def _check_neighbours(path: Path) -> None:
    """Refuse a file whose `import helper` would get the helper.py beside another of the user's files."""
    other_folders = {each if each.is_dir() else each.parent for each in _imported.values()} - {path.parent}
    for name in (parts[0] for level, parts in _imports(path) if not level):
        own, found = _file_of(name, path.parent), _file_of(name)
        is_anothers = any(found == _file_of(name, folder) for folder in other_folders)
        if own and found and is_anothers and not filecmp.cmp(own, found, shallow=False):
            raise UserError(
                f"{path} imports {name!r}, and would get {found} in place of {own}, since Python has one module of "
                f"each name. Import it relatively, as in `from . import {name}`, or rename one of them."
            )


def _package_of(path: Path) -> Path | None:
    """The highest folder that a file's relative imports reach, or theirs in turn. None for a file without any.

    The packages above it are left alone: a scoring file in a checkout of verl should not need all of verl.
    """
    reached = (
        file.parents[level - 1]
        for file in files_imported_by(path)
        for level, _ in _imports(file)
        if 0 < level <= len(file.parents)
    )
    return min(reached, key=lambda folder: len(folder.parts), default=None)


def files_imported_by(path: Path, roots: Collection[Path] = ()) -> list[Path]:
    """A file, and those that its imports reach in turn: its relative ones, and the others within `roots`."""
    files = [path]
    for file in files:  # grows
        for level, parts in _imports(file):
            for folder in file.parents[level - 1 : level] if level else roots:
                modules = list(accumulate(parts, Path.joinpath, initial=folder))[not level :]
                sources = (source for module in modules for source in (module / "__init__.py", Path(f"{module}.py")))
                files += [source for source in sources if source.is_file() and source not in files]
    return files


def _imports(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each import in `file` as its leading dots and its parts, such as (1, ["a", "b"]) for `.a.b`."""
    for node in ast.walk(ast.parse(file.read_bytes(), str(file))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                dotted = f"{getattr(node, 'module', None) or ''}.{alias.name}"
                yield getattr(node, "level", 0), dotted.lstrip(".").split(".")


def _file_of(name: str, folder: Path | None = None) -> Path | None:
    """The file of the module `name` in `folder`, or without a folder, the file that `import name` would give now."""
    if folder is not None:
        spec = PathFinder.find_spec(name, [str(folder)])
    else:
        spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    return Path(spec.origin).resolve() if spec and spec.origin else None


def _import_once(path: Path) -> Any:
    """Import a file, or a folder as a package, under a name that hides no other module."""
    if known := next((name for name in _imported if _imported[name] == path and name in sys.modules), None):
        return sys.modules[known]
    name = path.name.replace(".", "_") if path.is_dir() else path.stem
    if path.is_dir() and list(getattr(sys.modules.get(name), "__path__", ())) == [str(path)]:
        return sys.modules[name]  # imported by name already
    while name in sys.modules or _is_found_elsewhere(name, path):
        name += "_"
    return _import_as(name, path)


def _import_as(name: str, path: Path) -> Any:
    file = path / "__init__.py" if path.is_dir() else path
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        if file.is_file():  # a package need not have one
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]  # or a second try would find half a package
        raise
    _imported[name] = path
    return module


def _is_found_elsewhere(name: str, path: Path) -> bool:
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    return spec is not None and Path(spec.origin or "").resolve() not in (path, path / "__init__.py")
