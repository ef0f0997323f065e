"""Reward files with relative imports, and open-r1's names."""

import pickle
import sys
from pathlib import Path

import pytest

from gd2po_trl.common import user_code
from gd2po_trl.common.messages import RewardError, UserError
from gd2po_trl.rewards import Reward
from tests.support.scoring import score, scorer

GRADE = "\ndef grade(completions, **_):\n    return [VALUE] * len(completions)\n"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def forget_modules(folder):
    for name, module in list(sys.modules.items()):
        attributes = getattr(module, "__dict__", {})
        paths = attributes.get("__path__")
        if str(folder) in f"{attributes.get('__file__')} {paths if isinstance(paths, list) else ''}":
            del sys.modules[name]


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(user_code, "_imported", {})
    yield
    forget_modules(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"main.py": "from .sibling import VALUE", "sibling.py": "VALUE = 7"},
        {"my-run.v2/main.py": "from . import sibling\nVALUE = sibling.VALUE", "my-run.v2/sibling.py": "VALUE = 7"},
        {"json/main.py": "import json\nfrom .sibling import VALUE\njson.dumps", "json/sibling.py": "VALUE = 7"},
        {"pack/main.py": "from . import VALUE", "pack/__init__.py": "from pack.a import *", "pack/a.py": "VALUE = 7"},
        {"pack/math/__init__.py": "from .sibling import VALUE", "pack/math/sibling.py": "VALUE = 7"},
        {"top/inner/main.py": "from ..shared import VALUE", "top/shared.py": "VALUE = 7"},
        {
            "pack/inner/main.py": "from .sibling import VALUE",
            "pack/inner/sibling.py": "from .. import VALUE",
            "pack/__init__.py": "VALUE = 7",
        },
        {
            "framework/scores/main.py": "from .sibling import VALUE",
            "framework/scores/sibling.py": "VALUE = 7",
            "framework/scores/__init__.py": "",
            "framework/__init__.py": "import a_package_that_is_not_installed",
        },
        {"pack/main.py": "try:\n    from .a import VALUE\nexcept ImportError:\n    VALUE = 7"},
    ],
    ids=range(9),
)
def test_a_file_with_relative_imports_loads_here_and_where_it_is_unpickled(files, tmp_path):
    main = next(iter(files))
    write(files | {main: files[main] + GRADE})
    assert score(Reward(f"{main}:grade"), ["a"]) == {"grade": [7]}
    pickled = pickle.dumps(user_code.find(f"{main}:grade", Path(), "tool"))
    forget_modules(tmp_path)
    user_code.import_files(user_code.imported_files())
    assert pickle.loads(pickled)(["a"]) == [7]


def test_folders_of_one_name_keep_their_own_siblings():
    for value in (1, 2):
        write({f"{value}/pack/main.py": "from .b import VALUE" + GRADE, f"{value}/pack/b.py": f"VALUE = {value}"})
    assert [score(Reward(f"{value}/pack/main.py:grade"), ["a"])["grade"] for value in (1, 2, 1)] == [[1], [2], [1]]


def test_a_missing_sibling_is_named():
    write({"pack/main.py": "from .lost import VALUE" + GRADE})
    with pytest.raises(RewardError, match=r"pack/main\.py raised ModuleNotFoundError.*'pack\.lost'"):
        Reward("pack/main.py:grade")


def test_a_package_that_has_failed_is_imported_anew():
    write({"pack/main.py": "from . import VALUE" + GRADE, "pack/__init__.py": "VALUE = int(open('value').read())"})
    with pytest.raises(RewardError, match="FileNotFoundError"):
        Reward("pack/main.py:grade")
    write({"value": "7"})
    assert score(Reward("pack/main.py:grade"), ["a"]) == {"grade": [7]}


def test_open_r1s_names_lead_to_the_built_ins_also_where_its_package_is_broken(monkeypatch):
    write({"site/open_r1/__init__.py": "from trl import NoLongerThere"})
    monkeypatch.syspath_prepend(Path("site").resolve())
    assert score(Reward("accuracy"), [r"\boxed{2}", r"\boxed{3}"], solution=["2", "2"]) == {"accuracy_reward": [1, 0]}
    (cosine,) = pickle.loads(pickle.dumps(Reward("cosine", args={"cosine_max_len": 4}))).columns
    replies = {"completions": [r"\boxed{2}", r"\boxed{3}"], "completion_ids": [[5] * 2] * 2, "solution": ["2"] * 2}
    assert cosine(**replies) == pytest.approx([0.75, -0.25])  # halfway between open-r1's defaults
    (overlong,) = Reward("soft_overlong_punishment").columns
    assert overlong(completions=[""] * 2, completion_ids=[[5] * 12288, [5] * 14336]) == [0, -0.5]
    with pytest.raises(UserError, match="Did you mean 'cosine_max_len'"):
        Reward("cosine", args={"cosine_max_length": 5})
    with pytest.raises(UserError, match=r"open-r1's, .* take think_format_reward, which"):
        Reward("format")


@pytest.mark.parametrize("line", ["from helper import VALUE", "def later():\n    import helper\nVALUE = 0"])
def test_a_file_does_not_get_the_neighbour_of_another(line):
    write({"a/main.py": line + GRADE, "a/helper.py": "VALUE = 1", "b/main.py": line + GRADE})
    write({"b/helper.py": "VALUE = 2"})
    Reward("a/main.py:grade")
    with pytest.raises(UserError, match=r"would get \S+a/helper.py in place of \S+b/helper.py"):
        Reward("b/main.py:grade")
    write({"b/main.py": "from .helper import VALUE" + GRADE})
    assert score(Reward("b/main.py:grade"), ["x"]) == {"grade": [2]}


def test_two_folders_may_have_copies_of_one_neighbour():
    for folder in "ab":
        write({f"{folder}/main.py": "from helper import VALUE" + GRADE, f"{folder}/helper.py": "VALUE = 1"})
    assert score(scorer(*(Reward(f"{name}/main.py:grade", name) for name in "ab")), ["x"]) == {"a": [1], "b": [1]}
