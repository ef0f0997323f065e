"""Everything that the package offers its users, one line for each thing that somebody may rely on."""

import argparse
import contextlib
import dataclasses
import inspect
import json
import shutil
import tempfile
from pathlib import Path

import pyarrow.parquet

import gd2po_trl
import gd2po_trl.advantages
import gd2po_trl.rewards
import gd2po_trl.trainer
from gd2po_trl.commands.main import build_parser, main
from gd2po_trl.config import own_fields
from gd2po_trl.data.source_files import Source
from gd2po_trl.recipe import settings
from gd2po_trl.recipe.files import shipped_recipes


def describe():
    """Call it in a folder with the inputs of `freeze.py`."""
    return {*_python(), *_flags(build_parser([])), *_recipe_keys(), *_outputs()}


def _python():
    named = [(module, name) for module in (gd2po_trl, gd2po_trl.rewards) for name in module.__all__]
    for module, name in [*named, (gd2po_trl.trainer, "GD2POTrainer"), (gd2po_trl.advantages, "compute_advantages")]:
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        yield f"name {path}"
        if name.endswith("GD2POConfig"):  # its defaults are TRL's business, except for our own fields
            ours = own_fields(value)
            yield from (f"default {path}.{field.name} = {field.default!r}" for field in ours)
            continue
        for place, parameter in enumerate(inspect.signature(value).parameters.values()):
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield f"position {path}({parameter.name}) = {place}"
            if parameter.default is not parameter.empty:
                yield f"default {path}({parameter.name}) = {parameter.default!r}"
    result = gd2po_trl.compute_advantages([[0.0], [1.0]], 2)
    yield from (f"result {field.name}" for field in dataclasses.fields(result))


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


def _outputs():
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(shutil.copytree(".", f"{scratch}/work")):
        flags = ["--output_dir", "new", "--max_steps", "3", "--eval_strategy", "steps"]
        assert main(["train", "--config", "recipe.yaml", *flags]) == 0
        assert main(["diagnose", "run", "--output_dir", "new/report"]) == 0
        assert main(["eval", "rewards", "--config", "recipe.yaml", "--output_dir", "new/rewards"]) == 0
        api_bank = ["--data", "api_bank", "--model", "model", "--max_new_tokens", "2", "--output_dir", "new/api_bank"]
        assert main(["eval", "api-bank", *api_bank]) == 0
        yield from (f"file {path.relative_to('new')}" for path in Path("new").rglob("*") if path.is_file())
        history = json.loads(Path("new/trainer_state.json").read_text())["log_history"]
        yield from (f"metric {name}" for entry in history for name in entry)
        columns = pyarrow.parquet.read_schema("new/completions/completions_00001.parquet").names
        yield from (f"column {name}" for name in columns)
        for name in ("report/summary.json", "rewards/metrics.json", "api_bank/metrics.json"):
            yield from _paths(json.loads(Path("new", name).read_text()), f"json {name} ")


def _paths(value, prefix):
    for key, item in value.items() if isinstance(value, dict) else []:
        yield prefix + key
        yield from _paths(item, f"{prefix}{key}.")
