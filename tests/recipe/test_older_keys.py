"""Keys of other projects' scripts, without a run."""

import logging
from pathlib import Path

import pytest

from gd2po_trl.commands.startup import load_recipe
from gd2po_trl.commands.wiring import build_rewards
from gd2po_trl.common.messages import UserError
from gd2po_trl.data.splits import Source
from gd2po_trl.recipe.older_keys import OLDER_KEYS, REWARD_KEYS
from gd2po_trl.recipe.settings import _FIELDS


def load(text, *flags):
    Path("r.yaml").write_text(f"model_name_or_path: m\n{text}")
    return load_recipe("r.yaml", list(flags))


def test_none_hides_a_key_of_today():
    assert not {*OLDER_KEYS, *REWARD_KEYS} & _FIELDS.keys()


def test_each_is_translated_or_ignored_with_a_notice(caplog):
    caplog.set_level(logging.INFO, "gd2po_trl")
    recipe = load(
        "dataset_id_or_path: org/data\ndataset_configs: [hard]\ndataset_splits: dev\nvllm_max_model_len: 99\n"
        "push_to_hub_token: sesame\nnum_processes: 7\nbenchmarks: [aime24]\ncode_language: cpp",
        *["--vllm_device", "cuda:7"],
    )
    data, args = recipe.data, recipe.args
    assert (data.dataset_name, data.dataset_config, data.dataset_train_split) == ("org/data", "hard", "dev")
    assert (args.vllm_max_model_length, args.hub_token) == (99, "sesame") and "sesame" not in caplog.text
    for key in ("num_processes", "benchmarks", "vllm_device", "code_language"):
        assert f"{key} as nothing, since" in caplog.text and key not in recipe.values


def test_a_mixture():
    data = load("dataset_mixture: {datasets: [{id: a/b, config: c, weight: 1.0}], seed: 0, test_split_size: 0.1}").data
    assert (data.datasets, data.test_split_size) == ([Source("a/b", "c")], 0.1)


def test_the_keys_of_a_reward_reach_it():
    text = "reward_funcs: [get_soft_overlong_punishment]\nmax_completion_len: '10'\nsoft_punish_cache: 8"
    (reward,) = build_rewards(load(text, "--soft_punish_cache", "4"))
    assert reward(completion_ids=[[1] * 6, [1] * 8, [1] * 11], completions=[""] * 3, prompts=[""] * 3) == [0, -0.5, -1]


def test_open_r1s_reward_takes_the_key_and_a_factory_its_parameter():
    values = load("cosine_max_len: 5\nreward_funcs: [cosine, get_cosine_scaled_reward, mine.cosine]").values
    assert values["reward_funcs"] == [
        {"func": "cosine", "args": {"cosine_max_len": 5}},
        {"func": "get_cosine_scaled_reward", "args": {"max_len": 5}},
        "mine.cosine",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dataset_configs: [a, b]", "give each an entry in `datasets`"),
        ("dataset_mixture: [a]", "must have `datasets`"),
        ("dataset_mixture: {datasets: [{id: a, weight: 0.25}]}", r"split: train\[:25%\]"),
        ("max_completion_len: 5", "Did you mean 'max_completion_length'"),
        ("cosine_max_len: 5\nreward_funcs: [{func: cosine, args: {cosine_max_len: 6}}]", "which is 6 there"),
        ("cosine_max_len: long", "cosine_max_len must be a whole number, not 'long'"),
        ("cosine_max_lenght: 5", "Unknown key 'cosine_max_lenght'"),
    ],
)
def test_what_is_unclear_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        load(text)


def test_keys_of_an_older_transformers_full_dump_do_nothing():
    recipe = load("fp16_opt_level: O1\nfp16_backend: auto\npast_index: -1\nray_scope: last\ntpu_num_cores: null")
    assert recipe.values == load("").values
