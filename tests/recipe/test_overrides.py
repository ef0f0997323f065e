"""Flags that replace a recipe's mapping, or change one of its goals."""

from pathlib import Path

import pytest

from gd2po_trl.commands.startup import load_recipe
from gd2po_trl.common.messages import UserError

TOKENS = {"at_most": 600, "only_if": "right"}
FORMAT = {"at_least": 0.9}


def load(*flags):
    Path("r.yaml").write_text(
        "model_name_or_path: m\nreward_goals: {tokens: {at_most: 600, only_if: right}, RM-1.5: {at_least: 0.9}}\n"
        "chat_template_kwargs: {enable_thinking: false}"
    )
    return load_recipe("r.yaml", list(flags))


@pytest.mark.parametrize(
    ("flags", "goals", "dropped"),
    [
        (
            ["--reward_goals", "{RM-1.5: {at_least: 1}}"],
            {"RM-1.5": {"at_least": 1}},
            "tokens.at_most: 600; tokens.only_if: right",
        ),
        (["--reward_goals", "null"], None, "tokens.at_most: 600; tokens.only_if: right; RM-1.5.at_least: 0.9"),
        (
            ["--reward_goals.tokens", "{weight: 2, only_if: x}"],
            {"tokens": {"weight": 2, "only_if": "x"}, "RM-1.5": FORMAT},
            "tokens.at_most: 600",
        ),
        (["--reward_goals.tokens.at_most", "400"], {"tokens": TOKENS | {"at_most": 400}, "RM-1.5": FORMAT}, None),
        (["--reward-goals.RM-1.5.at-least=-1"], {"tokens": TOKENS, "RM-1.5": {"at_least": -1}}, None),
        (["--reward_goals.new.weight", "0"], {"tokens": TOKENS, "RM-1.5": FORMAT, "new": {"weight": 0}}, None),
        (["--reward_goals.tokens.only_if", "null"], {"tokens": {"at_most": 600}, "RM-1.5": FORMAT}, None),
        (["--reward_goals.RM-1.5", "null"], {"tokens": TOKENS}, None),
        (["--reward_goals.tokens", "null", "--reward_goals.RM-1.5.at_least", "none"], None, None),
    ],
)
def test_goals_from_the_command_line(warned, flags, goals, dropped):
    recipe = load(*flags)
    assert recipe.args.reward_goals == recipe.values["reward_goals"] == goals
    assert len(warned()) == len(warned(f"reward_goals: {dropped}. ")) == bool(dropped)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--reward_goals.token", "null"], "no reward_goals.token to remove. Did you mean 'tokens'"),
        (["--reward_goals.tokens.at_least", "null"], "no reward_goals.tokens.at_least to remove"),
        (["--reward_goals.tokens.max", "4"], "with one of .'at_least', 'at_most'"),
        (["--reward_goals.tokens.at_most", "few"], "at_most must be a finite number"),
        (["--reward_goals.tokens"], "takes one value"),
        (["--reward_goals", "{a: 1}", "--reward_goals.b.weight", "1"], "reward_goals of 'a' must be a mapping"),
        (["--seed.x", "1"], "Unknown key 'seed.x'"),
    ],
)
def test_mistakes(flags, message):
    with pytest.raises(UserError, match=message):
        load(*flags)


def test_any_replaced_mapping_names_what_it_drops(warned):
    assert load("--chat_template_kwargs", "{effort: low}").args.chat_template_kwargs == {"effort": "low"}
    assert warned() == ["--chat_template_kwargs replaces the recipe's whole mapping, and so drops enable_thinking."]


def test_entries_keep_their_numbers_after_a_removal_and_an_alias_is_not_changed():
    Path("r.yaml").write_text("model_name_or_path: m\nreward_goals: {a: [{at_least: 1}, &x {at_most: 9}], b: *x}")
    recipe = load_recipe("r.yaml", ["--reward_goals.a.1", "null", "--reward_goals.a.2.at_most", "5"])
    assert recipe.args.reward_goals == {"a": [{"at_most": 5}], "b": {"at_most": 9}}
