import json
import multiprocessing
import re
import traceback
from pathlib import Path

import pytest
import torch

from gd2po_trl import AsyncGD2POConfig, GD2POConfig
from gd2po_trl.commands.startup import load_recipe
from gd2po_trl.common.credentials import redact, redact_command_line, remember_secrets
from gd2po_trl.common.messages import UserError
from gd2po_trl.common.pretrained import load_config
from gd2po_trl.recipe.files import SAVED_RECIPE, save_recipe
from gd2po_trl.trainer.preflight import resolve_config
from tests.support import processes

SECRET = "s3cretValue"


def test_what_is_named_like_a_credential():
    hidden = dict.fromkeys(
        ["HF_TOKEN", "apiKey", "X-Api-Key", "Authorization", "db_password", "AWS_SECRET_ACCESS_KEY"], "x"
    )
    shown = {
        "max_tokens": 5,
        "eos_token": "</s>",
        "stop_token_ids": [1],
        "keys": ["a"],
        "tokenizer": "t",
        "author": "a",
    }
    assert redact({"nested": [hidden | shown]}) == {"nested": [dict.fromkeys(hidden, "<redacted>") | shown]}
    assert redact("https://me:pw@host/a.csv?token=t&x=1") == "https://<redacted>@host/a.csv?<redacted>"
    words = ["--hub_token", "t", "--hub_token=t", "--reward_funcs", "{args: {api_key: k}}", "--seed", "1"]
    assert redact_command_line(words) == [
        "--hub_token",
        "<redacted>",
        "--hub_token=<redacted>",
        "--reward_funcs",
        "<redacted>",
        "--seed",
        "1",
    ]


@pytest.mark.parametrize(
    "args",
    [
        {"url": f"https://host/v1?password={SECRET}"},
        {"url": f"https://host/v1?anything={SECRET}"},
        {"url": f"https://host/v1#{SECRET}"},
        {"url": f"https://me:a/{SECRET}@host/v1"},
        {"url": f"postgres://me:a@{SECRET}@host/db"},
        {"url": f"https://me:1/a?{SECRET}#b@host"},
        {"url": f"https://{SECRET}@host/v1"},
        {"url": f"https://u:p@host/?mail=a@b&x={SECRET}"},
        {"headers": [f"Authorization: Bearer {SECRET}"]},
        {"headers": [f"X-Api-Key: {SECRET}"]},
        {"headers": [["Authorization", SECRET]]},
        {"command": ["judge", "--api-key", SECRET]},
        {"command": f"curl -H 'Cookie: {SECRET}' host"},
        {"connection": f"host=a;password={SECRET};user=b"},
        {"judge_key": SECRET},
        {"headers": [{"name": "Authorization", "value": SECRET}]},
        {"command": f"judge --api-key {SECRET}"},
        {"JUDGE_KEY_2": SECRET},
        {"login": f"sk-proj-{SECRET}0123456789"},
        {"whatever": f"{SECRET}0a1b2c3d4e5f6a7b8c9d"},
        {"options": json.dumps({"api_key": SECRET})},
    ],
    ids=str,
)
def test_a_credential_in_any_form_is_taken_out(args):
    assert SECRET not in repr(redact({"reward_funcs": [{"func": "f", "args": args}]}))
    assert SECRET not in repr(redact_command_line(["--reward_funcs", json.dumps([{"func": "f", "args": args}])]))


def test_ordinary_values_stay():
    args = {"answer_key": "gold", "pass_k": 8, "end_token": "</think>", "reasoning_token": "<r>", "sort_key": "name"}
    args |= {
        "key_column": "id",
        "token_limit": 5000,
        "api_key_env": "OPENAI_API_KEY",
        "revision": "0a1b" * 10,
        "url": "http://localhost:8000/v1",
    }
    args |= {"model": "Qwen/Qwen2.5-7B-SafeRLHF-RM", "data": "hf://datasets/org/name@main/a.csv", "keys": ["key", "a"]}
    args |= {"rubric": "Answer key: see the table. The bearer of news should pass.", "words": ["token", "word"]}
    assert redact({"args": args}) == {"args": args}


def test_a_saved_run_has_no_secret(gd2po, model):
    args = {"url": f"http://me:a/{SECRET}@host?x={SECRET}", "h": [f"Authorization: Bearer {SECRET}"], "x": "odd"}
    entries = ["my_rewards.py:letters", {"func": "my_rewards.py:small", "args": args}]
    gd2po("train", "--config", processes.write_recipe(model, reward_funcs=entries, save_strategy="steps"))
    saved = {path.name: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    assert not [name for name, content in saved.items() if SECRET.encode() in content]
    assert [name for name, content in saved.items() if b"odd" in content and name.startswith(("README", "gd2po"))] == [
        "gd2po_recipe.yaml"
    ]


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (f"JUDGE={SECRET}\nOTHER=1\n", []),
        (f"JUDGE={SECRET}: x\n", []),
        (f"hub_token: [{SECRET}]", []),
        (f"hub_token: *{SECRET}", []),
        (f"hub_token: a\nhub_token: {SECRET}", []),
        ("", ["--model_name_or_path", f"https://me:{SECRET}@127.0.0.1:9/model"]),
        ("", ["--dataset_name", f"http://me:{SECRET}@127.0.0.1:9/a.unknown?x={SECRET}"]),
        ("", ["--model_init_kwargs", json.dumps({"token": f"a\n{SECRET}"})]),
    ],
)
def test_an_error_shows_no_secret(gd2po, model, text, flags):
    recipe = processes.write_recipe(model)
    if text:
        Path(recipe).write_text(text)
    assert SECRET not in gd2po("train", "--config", recipe, *flags, fails=True)


def test_neither_does_its_traceback_in_python():
    name = f"https://me:{SECRET}@127.0.0.1:9/model"
    with pytest.raises(UserError) as caught:
        load_config(name)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_rewards_own_error_shows_no_key_of_its_args(gd2po, model):
    source = "\ndef refused(api_key, **_):\n    raise RuntimeError(f'401 for {api_key}')\n"
    entries = [{"func": "my_rewards.py:refused", "args": {"api_key": "an0ther-0pen-sesame"}}]
    error = gd2po("train", "--config", processes.write_recipe(model, source, reward_funcs=entries), fails=True)
    assert error.count("401 for <redacted>") == 2 and "sesame" not in error


@pytest.mark.parametrize(
    "text",
    [
        "models/hf_Qwen3-8B-Instruct-2507",
        "hf_DeepSeek-R1-Distill-Qwen-1.5B",
        "hf_Meta_Llama_3_8B_Instruct",
        "org/sk-Llama-3-8B-Instruct-v2",
        "Answer in key=value pairs, as `key=value`, key1=value1, KEY=VALUE or key=<value>.",
        "Write sorted(xs, key=len) or max(xs, key=lambda x: x[1]), with primary_key=True and api_key=YOUR_API_KEY",
        "End with PASS=1 or pass=no",
        "{% if key=='type' %}",
        'Reply with {"pass": true, "key": "value"}',
        "Pass: the answer is right. Fail: it is not.",
        "https://huggingface.co/datasets/a/b/resolve/main/c.csv?download=true",
    ],
)
def test_ordinary_text_stays(text):
    recipe = {"system_prompt": text, "reward_funcs": [{"args": {"rubric": text}}]}
    assert redact(recipe) == recipe


def test_the_users_own_names_stay():
    criteria = {"secrets": "It keeps them to itself."}
    recipe = {"eval_datasets": {"auth": "data/logging_in.csv"}, "args": {"key": "answer", "criteria": criteria}}
    remember_secrets(recipe)
    assert redact(recipe) == recipe


@pytest.mark.parametrize("given", [{"criteria": {"api_key": "opensesame"}}, {"token": "test"}, {"PASS": "test"}])
def test_a_weak_secret_under_its_name_does_not(given):
    assert not re.search("sesame|test", repr(redact({"args": given})))


@pytest.mark.parametrize(
    ("form", "secret"),
    [
        ("models/hf_{}", "aBcDeFgHiJkLmNoPqRsTuVwXyZaBcDeFgH"),
        ("hf_oauth_{}", "eyJhbGciOiJFZERTQSJ9"),
        ("hf_{}", "my_secret_for_CI_2024"),
        ("sk-{}", "Team-Blue-Server-2024"),
        ("sk-{}", "8B-x9Kq2Lm4Pz7Rt1Vb"),
        ("key={}", "opensesame"),
        ("key={}", "4711"),
        ("key=value&password={}", "opensesame"),
        ("key=value pass={}", "hunter"),
        ("pass={}", "a#$%^&7"),
        ("X-Api-Key: none\nAuthorization: Basic {}", "opensesame"),
        ("password={}", "test"),
        ("PWD={{{}}}", "opensesame"),
        ("password={}", "!@#$%"),
        ("Authorization: the {}", "opensesame"),
        ("Authorization: none, {}", "opensesame"),
        ("Pass: the word is {}", "opensesame"),
        ("Pass: right. Fail: wrong.\nToken: {}", "opensesame"),
        ('{{"token": "a {}"}}', "4711"),
        ('{{"pass": true, "token": "{}"}}', "opensesame"),
        ('{{"key": "value", "x": "{}"}}', SECRET),
        ("https://host/a.csv?download=true&sig={}", "opensesame"),
        ("https://host/a.csv#{}?download=true", "opensesame"),
        ("https://me:{}@host/a.csv?download=true", "opensesame"),
    ],
)
def test_a_secret_that_resembles_it_does_not(form, secret):
    assert secret not in repr(redact({"args": {"rubric": form.format(secret)}}))
    assert secret not in repr(redact({"args": {"criteria": {"kind": form.format(secret)}}}))


def test_a_recipes_own_mark_is_no_redaction_and_a_real_one_is_never_trained_on(warned):
    Path("r.yaml").write_text("model_name_or_path: m\nsystem_prompt: Write <redacted> for a name.")
    values = load_recipe("r.yaml", []).values
    save_recipe(values, Path())
    assert load_recipe(SAVED_RECIPE, []).values == values
    damaged = {"system_prompt": f"Write <redacted> for password={SECRET}", "env": {"UNSET_TOKEN": SECRET}}
    save_recipe(values | damaged, Path())
    with pytest.raises(UserError, match="system_prompt was taken out"):
        load_recipe(SAVED_RECIPE, [])
    assert warned("env.UNSET_TOKEN was taken out")
    assert load_recipe(SAVED_RECIPE, ["--system_prompt", "a <redacted>"]).data.system_prompt == "a <redacted>"


@pytest.mark.parametrize("kind", [GD2POConfig, AsyncGD2POConfig])
def test_a_child_process_gets_the_whole_config_and_a_file_does_not(kind):
    given = {"vllm_server_base_url": f"http://me:{SECRET}@localhost:1", "chat_template_kwargs": {"key": SECRET}}
    args = kind("out", **given)
    near, far = multiprocessing.Pipe()
    near.send(args)
    received = far.recv()
    assert type(received) is kind and {name: getattr(received, name) for name in given} == given
    torch.save(received, "training_args.bin")
    assert SECRET.encode() not in Path("training_args.bin").read_bytes()
    stored = torch.load("training_args.bin", weights_only=False)
    with pytest.raises(UserError, match="was taken out of this config"):
        resolve_config(stored, "m", kind)
    vars(stored).update(given)
    assert resolve_config(stored, "m", kind) is stored
