import os
import random
from pathlib import Path

import pytest

from gd2po_trl.commands.startup import load_recipe
from gd2po_trl.common.messages import UserError
from gd2po_trl.recipe.files import SAVED_RECIPE, parse_yaml, read_recipe_file, save_recipe

WORDS = [
    "1e-4",
    "123e456",
    "007",
    "1:30",
    "2026-01-02",
    "0x1f",
    "0o7",
    "1_000",
    "1.",
    ".5",
    ".inf",
    ".nan",
    "-",
    "~",
    "null",
    "no",
    "On",
    "y",
    "true",
    "<<",
    "=",
    "",
    " ",
    "\n",
    "\r\n",
    "\t",
    "#",
    " #",
    ": ",
    "? ",
    "- ",
    "---",
    "...",
    "[",
    "}",
    ",",
    "&a",
    "*a",
    "!x",
    "|",
    ">",
    "'",
    '"',
    "\\",
    "%",
    "@",
    "`",
    "é",
    "\x85",
    "\u2028",
    "\ufeff",
    "\x00",
    "\x1b",
    "😀",
    "some words " * 12,
]
NUMBERS = [0, -7, 10**30, 0.1, 1e-7, 1e22, -2.5e-300, 3.0, float("inf"), -float("inf"), True, False, None]


def random_text(rng):
    return "".join(rng.choices(WORDS, k=rng.choice([1, 1, 2, 5])))


def random_value(rng, depth=0):
    kind = rng.randrange(4 if depth < 3 else 2)
    if kind < 2:
        return rng.choice(NUMBERS) if kind else random_text(rng)
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return items if kind == 2 else {rng.choice([random_text(rng), rng.randrange(300)]): item for item in items}


@pytest.mark.parametrize("seed", range(4))
def test_every_recipe_survives_saving(seed):
    rng = random.Random(seed)
    values = {f"setting_{number}": random_value(rng) for number in range(60)}
    save_recipe(values, Path())
    assert repr(read_recipe_file(Path(SAVED_RECIPE))) == repr(values)  # so 1, 1.0 and True stay apart


def test_names_that_look_like_numbers_come_back_as_given():
    flags = ["--model_name_or_path", "m", "--run_name", "1e-4", "--model_revision", "123e456", "--output_dir", "1.10"]
    save_recipe(load_recipe(None, flags).values, Path())
    Path("typed.yaml").write_text("model_name_or_path: m\nrun_name: 1e-4\nmodel_revision: 123e456\noutput_dir: 1.10")
    for file in (SAVED_RECIPE, "typed.yaml"):
        recipe = load_recipe(file, [])
        assert (recipe.args.run_name, recipe.model.model_revision, recipe.args.output_dir) == (
            "1e-4",
            "123e456",
            "1.10",
        )


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[yes, Off, y, ~, 1_000, +1., 1e-1, -.inf]", [True, False, "y", None, 1000, 1.0, 0.1, -float("inf")]),
        ("[007, 0x1f, 0o7, 1:30, 2026-01-02, .nan]", ["007", "0x1f", "0o7", "1:30", "2026-01-02", ".nan"]),
        ("{f: a.py:b, url: http://h:80/x}", {"f": "a.py:b", "url": "http://h:80/x"}),
        ("- &a {x: 1, y: 1}\n- {<<: *a, y: 2}", [{"x": 1, "y": 1}, {"x": 1, "y": 2}]),
        ("- &a {x: 1, y: 1}\n- &b {x: 2}\n- {<<: [*b, *a]}", [{"x": 1, "y": 1}, {"x": 2}, {"x": 2, "y": 1}]),
        ("%YAML 1.1\n---\n[007, 1e3]", ["007", 1000]),
    ],
)
def test_plain_words(text, value):
    assert parse_yaml(text, "text") == value


def test_numbers_keep_their_spelling_wherever_a_recipe_takes_text(monkeypatch):
    monkeypatch.setenv("SOME_VERSION", "")
    text = "model_name_or_path: m\nrun_name: 2025_01_02\nmax_steps: 1_000\nenv: {SOME_VERSION: 1.10}\n"
    Path("r.yaml").write_text(text + "reward_funcs: [{name: 1.10, func: f, args: {x: 1.10}}]")
    recipe = load_recipe("r.yaml", [])
    assert (recipe.args.run_name, repr(recipe.args.max_steps), os.environ["SOME_VERSION"]) == (
        "2025_01_02",
        "1000",
        "1.10",
    )
    assert (recipe.rewards.reward_funcs[0].name, recipe.rewards.reward_funcs[0].args) == ("1.10", {"x": 1.1})


@pytest.mark.parametrize("text", ["# pasted\na:\xa0b\nc: d", "a:\n\tb: c"])
def test_a_space_that_only_looks_like_one_is_named(text):
    with pytest.raises(UserError, match="Line 2 has a tab or a no-break space"):
        parse_yaml(text, "r.yaml")
