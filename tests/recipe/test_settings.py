import dataclasses
import os
from pathlib import Path

import pytest
import yaml
from trl import DatasetMixtureConfig
from trl.scripts.grpo import GRPOScriptArguments

from gd2po_trl.commands.startup import load_recipe
from gd2po_trl.common.messages import UserError
from gd2po_trl.recipe.files import SAVED_RECIPE, save_recipe
from gd2po_trl.recipe.settings import RewardEntry

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28))


def load(text="", *flags):
    Path("r.yaml").write_text(f"model_name_or_path: m\n{text}", encoding="utf-8")
    return load_recipe("r.yaml", list(flags))


def test_yaml_as_people_write_it():
    recipe = load(
        "reward_weights: [1, 1e-1]\nlearning_rate: 1e-6\nmax_steps: 1e3\neval_strategy: no\nsave_strategy: no\n"
        "run_name: 007\noutput_dir: 2026\nresume_from_checkpoint: true\nscale_rewards: false\nreport_to: none\n"
        "lora_target_modules: all-linear\nreward_funcs: [a, {func: b, args: {x: 1e-1, day: 2026-01-02}}]\nseed: '7'"
    )
    args = recipe.args
    assert (args.reward_weights, args.learning_rate, args.max_steps, args.seed) == ([1, 0.1], 1e-6, 1000, 7)
    assert (args.eval_strategy, args.save_strategy, args.run_name, args.output_dir) == ("no", "no", "007", "2026")
    assert (args.resume_from_checkpoint, args.scale_rewards, args.report_to) == (True, "none", [])
    assert recipe.model.lora_target_modules == "all-linear"
    assert recipe.rewards.reward_funcs == ["a", RewardEntry(func="b", args={"x": 0.1, "day": "2026-01-02"})]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_as_windows_saves_it(encoding):
    text = "model_name_or_path: m\nrun_name: Zoë\nreward_funcs:\n- func: f\n  clip: [-2.5, 10]\n"
    Path("r.yaml").write_text(text + "datasets: [{path: a, fraction: .8}]", encoding=encoding, newline="\r\n")
    recipe = load_recipe("r.yaml", [])
    assert (recipe.args.run_name, recipe.data.datasets[0].fraction) == ("Zoë", 0.8)
    assert recipe.rewards.reward_funcs == [RewardEntry(func="f", clip=[-2.5, 10])]


def test_the_command_line_wins():
    recipe = load(
        "snr_threshold: 0.1\nuse_peft: true\nmax_prompt_length: 9\nreward_weights: [5]\nbf16: true",
        *["--snr-threshold=0.8", "--conflict_filter", "none", "--reward_weights", "1", "-0.5", "--use_peft", "false"],
        *["--no_query_reweighting", "--log_completions", "--max_prompt_length", "none", "--bf16", "False"],
        *["--reward_funcs", "a", "{func: b}", "--eval_datasets", '{"x": "x.csv"}', "--test_split_size", "5"],
    )
    args = recipe.args
    assert (args.snr_threshold, args.conflict_filter, args.reward_weights) == (0.8, "none", [1, -0.5])
    assert (recipe.model.use_peft, args.query_reweighting, args.log_completions, args.bf16) == (
        False,
        False,
        True,
        False,
    )
    assert args.max_prompt_length is None and recipe.rewards.reward_funcs == ["a", RewardEntry(func="b")]
    assert (recipe.data.eval_datasets, recipe.data.test_split_size) == ({"x": "x.csv"}, 5)


def test_every_key_of_trls_own_script_is_valid():
    keys = {f.name: f.default for cls in (GRPOScriptArguments, DatasetMixtureConfig) for f in dataclasses.fields(cls)}
    keys["datasets"] = [{"path": "org/name", "split": "dev", "columns": ["prompt"], "fraction": 0.5}]
    assert load(yaml.safe_dump(keys)).data.datasets[0].split == "dev"


def test_a_saved_recipe_loads_again_and_keeps_credentials_out(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "before")
    recipe = load("env: {JUDGE_KEY: abc}\nhub_token: abc\nreward_funcs: [{func: f}]\nreport_to: [none]", "--seed", "3")
    assert os.environ["JUDGE_KEY"] == "abc"
    save_recipe(recipe.values, Path())
    monkeypatch.setenv("JUDGE_KEY", "from the shell")
    again = load_recipe(SAVED_RECIPE, [])
    assert "abc" not in Path(SAVED_RECIPE).read_text() and os.environ["JUDGE_KEY"] == "from the shell"
    assert (again.args.seed, again.rewards) == (3, recipe.rewards)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("max_prompt_lenght: 5", [], "Unknown key 'max_prompt_lenght' in r.yaml. Did you mean 'max_prompt_length'"),
        ("", ["--snr_treshold", "1"], "on the command line. Did you mean 'snr_threshold'"),
        ("seed: 1\nseed: 2", [], "line 3: the key 'seed' is repeated; it is also on line 2"),
        ("reward_funcs:\n- {func: a, func: b}", [], "the key 'func' is repeated"),
        ("reward_funcs:\n- {function: a}", [], "reward_funcs: unknown key 'function'. Did you mean 'func'"),
        ("datasets:\n- {split: a}", [], "datasets: an entry has no 'path'"),
        ("reward_weights: [1, much]", [], "reward_weights: 'much' does not fit"),
        ("max_steps: 1.5", [], "max_steps must be a whole number, not 1.5"),
        ("max_steps: true", [], "max_steps must be a whole number"),
        ("learning_rate:", [], "learning_rate must be a number, not None"),
        ("use_peft: maybe", [], "use_peft must be true or false"),
        ("snr_threshold: 1.5", [], "from 0 to 1"),
        ("lr_scheduler_type: wavy", [], "wavy is not a valid"),
        ("dtype: float8", [], "dtype must be one of"),
        ("", ["--seed"], "--seed needs a value"),
        ("", ["--seed", "1", "2"], "takes one value"),
        ("", ["stray"], "follows no flag"),
        ("a: [1,\nb: 2", [], "r.yaml, line 3"),
        ("x: !!python/object/apply:os.getcwd []", [], "could not determine a constructor"),
        ("env: [A]", [], "env must be a mapping"),
        ("format_version: 3", [], "format_version 3"),
        ("reward_funcs: [{func: f, args: {api_key: <redacted>}}]", [], "reward_funcs.0.args.api_key was taken out"),
        ("x: " + "[" * 5000, [], "nested more than 32"),
        ("x: &x [*x]", [], "expands to more than"),
        (BOMB, [], "expands to more than"),
        ("#" * 1_000_001, [], "larger than 1,000,000 bytes"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_mistakes(text, flags, message):
    with pytest.raises(UserError, match=message):
        load(text, *flags)
