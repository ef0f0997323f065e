import ast
import re
from pathlib import Path

import pytest

from gd2po_trl.runs import layout
from gd2po_trl.runs.stored_settings import read_settings, write_settings

PACKAGE = Path(layout.__file__).parents[1]
MAY_SPELL_THEM = ("runs", "trainer")  # remove "trainer" once it takes every name from runs.layout
FILE_NAMES = re.compile(
    r"checkpoint-|(trainer_state|metrics|generation|gd2po_\w+)\.json|(scores|completions)\.jsonl|"
    r"gd2po_(rollouts|reference)_|training_args\.bin|curves\.png|completions[/_].*parquet|held_out/|earlier_runs"
)


def test_only_runs_spells_the_names_of_a_runs_files():
    spelled = []
    for path in PACKAGE.rglob("*.py"):
        if path.relative_to(PACKAGE).parts[0] in MAY_SPELL_THEM:
            continue
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = (str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
        spelled += [(path.name, text) for text in texts if FILE_NAMES.search(text)]
    assert spelled == []


def test_checkpoints_are_listed_by_step_and_other_folders_are_not(tmp_path):
    for name in ("checkpoint-9", "checkpoint-10", "checkpoint-best", "last-checkpoint"):
        (tmp_path / name).mkdir()
    assert layout.list_checkpoints(tmp_path) == [layout.checkpoint_folder(tmp_path, step) for step in (10, 9)]


@pytest.mark.parametrize(("stored", "step"), [("out/checkpoint-20", 20), ("out\\checkpoint-3", 3), (None, None)])
def test_the_best_step(stored, step):
    assert layout.best_step(stored) == step


def test_the_settings_file_holds_the_type_of_what_json_cannot(tmp_path):
    write_settings(tmp_path, {"seed": 3, "model_init_kwargs": {"config": object()}})
    assert read_settings(tmp_path, tmp_path) == {"seed": 3, "model_init_kwargs": {"config": "object"}}
