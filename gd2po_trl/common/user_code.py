"""Finds a user's function or class, given as `file.py:name` or `package.module.name`."""

import ast
import filecmp
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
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
    for name in _absolute_imports(path):
        if (own := _module_file(path.parent, name)) is None or (found := _origin_of(name)) is None:
            continue
        is_anothers = any(found == _module_file(folder, name) for folder in other_folders)
        if is_anothers and not filecmp.cmp(own, found, shallow=False):
            raise UserError(
                f"{path} imports {name!r}, and would get {found} in place of {own}, since Python has one module of "
                f"each name. Import it relatively, as in `from . import {name}`, or rename one of them."
            )


def _absolute_imports(file: Path) -> Iterator[str]:
    """The top-level names of the modules that `file` imports absolutely."""
    for node in ast.walk(ast.parse(file.read_bytes(), str(file))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _origin_of(name: str) -> Path | None:
    """The file that `import name` would give now."""
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    return Path(spec.origin).resolve() if spec and spec.origin else None


def _module_file(folder: Path, name: str) -> Path | None:
    return next((file for file in (folder / name / "__init__.py", folder / f"{name}.py") if file.is_file()), None)


def _package_of(path: Path) -> Path | None:
    """The highest folder that a file's relative imports reach, or theirs in turn. None for a file without any.

    The packages above it are left alone: a scoring file in a checkout of verl should not need all of verl.
    """
    folders: list[Path] = []
    files = [path]
    for file in files:  # grows
        for folder, modules in _relative_imports(file):
            folders.append(folder)
            sources = (source for module in modules for source in (module / "__init__.py", Path(f"{module}.py")))
            files += [source for source in sources if source.is_file() and source not in files]
    return min(folders, key=lambda folder: len(folder.parts), default=None)


def _relative_imports(file: Path) -> Iterator[tuple[Path, list[Path]]]:
    """For each relative import in `file`, the folder that it starts from and the modules that it may load."""
    for node in ast.walk(ast.parse(file.read_bytes(), str(file))):
        if isinstance(node, ast.ImportFrom) and 0 < node.level <= len(file.parents):
            folder = file.parents[node.level - 1]
            way = list(accumulate(node.module.split(".") if node.module else [], Path.joinpath, initial=folder))
            yield folder, [*way, *(way[-1] / alias.name for alias in node.names)]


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
    if (file := _source_file(path)).is_file():
        spec = importlib.util.spec_from_file_location(name, file)
    else:
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(path)]
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    assert spec.loader is not None  # a package without __init__.py has just been given one
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]  # or a second try would find half a package
        raise
    _imported[name] = path
    return module


def _source_file(path: Path) -> Path:
    return path / "__init__.py" if path.is_dir() else path


def _is_found_elsewhere(name: str, path: Path) -> bool:
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    return spec is not None and Path(spec.origin or "").resolve() != _source_file(path)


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
