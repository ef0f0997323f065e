"""Everything that the package offers its users, one line for each thing that somebody may rely on."""

import argparse
import dataclasses
import inspect
import json
from pathlib import Path

import pyarrow.parquet

import gd2po_trl
import gd2po_trl.advantages
import gd2po_trl.rewards
import gd2po_trl.trainer
from gd2po_trl.commands.main import build_parser, main
from gd2po_trl.config import own_fields
from gd2po_trl.data.splits import Source
from gd2po_trl.recipe import settings
from gd2po_trl.recipe.files import shipped_recipes


def describe(commands):
    """Call it in a copy of a release's folder, with commands that write into `new/`."""
    return {*_python(), *_flags(build_parser([])), *_recipe_keys(), *_outputs(commands)}


def _python():
    modules = (gd2po_trl, gd2po_trl.rewards, gd2po_trl.advantages)
    named = [(module, name) for module in modules for name in module.__all__]
    for module, name in [*named, (gd2po_trl.trainer, "GD2POTrainer")]:
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        yield f"name {path}"
        if name.endswith("GD2POConfig"):  # its defaults are TRL's business, except for our own fields
            ours = own_fields(value)
            yield from (f"default {path}.{field.name} = {field.default!r}" for field in ours)
            continue
        yield from _parameters(path, value)
        if name.endswith(("Trainer", "GoalController")):
            yield from _methods(path, value)
    result = gd2po_trl.compute_advantages([[0.0], [1.0]], 2)
    yield from (f"result {field.name}" for field in dataclasses.fields(result))


def _parameters(path, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"position {path}({parameter.name}) = {place}"
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            yield f"keyword {path}({parameter.name})"
        if parameter.default is not parameter.empty:
            yield f"default {path}({parameter.name}) = {parameter.default!r}"


def _methods(path, cls):
    """The public methods that we add. Those that only override TRL's are TRL's to promise."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("gd2po_trl.")]
    inherited = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    for name in {name for base in ours for name in vars(base) if not name.startswith("_")} - inherited:
        if inspect.isfunction(method := getattr(cls, name)):
            yield f"method {path}.{name}"
            yield from _parameters(f"{path}.{name}", method)


def _flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _flags(command)
            continue
        for flag in action.option_strings or [action.dest]:
            yield f"flag {parser.prog} {flag}"
            yield from (f"flag {parser.prog} {flag} {choice}" for choice in action.choices or [])


def _recipe_keys():
    yield from (f"recipe {name}" for name in shipped_recipes())
    yield from (f"key {name}" for name in settings._FIELDS)
    for parent, entry in (("reward_funcs", settings.RewardEntry), ("datasets", Source)):
        yield from (f"key {parent}.{field.name}" for field in dataclasses.fields(entry))


def _outputs(commands):
    for command in commands:
        assert main(command.split()) == 0
    for path in Path("new").rglob("*"):
        name = path.relative_to("new").as_posix()
        if path.is_dir() or "checkpoint-" in name:
            continue
        yield f"file {name}"
        if path.name == "trainer_state.json":
            yield from (f"metric {key}" for entry in json.loads(path.read_text())["log_history"] for key in entry)
        elif path.suffix == ".parquet":
            yield from (f"column {column}" for column in pyarrow.parquet.read_schema(path).names)
        elif path.name in ("summary.json", "metrics.json"):
            yield from _paths(json.loads(path.read_text()), f"json {name} ")
        elif path.suffix == ".jsonl":
            yield from _paths([json.loads(line) for line in path.read_text().splitlines()], f"json {name} ")


def _paths(value, prefix):
    """The keys of nested JSON. The items of a list share theirs, and the names under `settings` are mostly TRL's."""
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            if key != "settings":
                yield from _paths(item, f"{prefix}{key}.")
