"""`verify` and `eval rewards` through an OpenAI-compatible server."""

import json
import shutil
import threading
from pathlib import Path

import pytest

from gd2po_trl.runs.policy import Policy
from tests.support import judge_server, verdicts
from tests.support.judge_server import MODEL, Response, completion, error

SAYS_YES = """
def says_yes(completions, completion_ids, **kwargs):
    open("seen", "a").writelines(f"{(each, ids)!r}\\n" for each, ids in zip(completions, completion_ids))
    return ["yes" in str(each) for each in completions]
"""
GOALS = {"says_yes": {"at_least": 0.8}}


def write_recipe(model, goals=GOALS, **changes):
    settings = {"reward_funcs": ["my_rewards.py:says_yes", "completion_length"], "max_completion_length": 30}
    goals = goals | {"completion_length": {"weight": 0}}
    verdicts.write_recipe(model, goals, **{"system_prompt": "Agree.", **settings, **changes})
    with Path("my_rewards.py").open("a") as file:
        file.write(SAYS_YES)


@pytest.fixture
def verify(command, server, monkeypatch):
    """Runs the command against a server that says yes."""
    monkeypatch.setattr("tenacity.wait_exponential.__call__", lambda *_: 0)
    server.answer = lambda request: "yes"

    def run(*words, name=("verify",), status=0):
        served = ("--base_url", server.url, "--model", MODEL, "--output_dir", "served")
        return command(*name, "--config", "recipe.yaml", *served, *words, status=status)

    return run


def asked(server, key=None):
    """The requests but for the trials, or those of them that came with one API key."""
    return [each for each in (server.requests_by_key[key] if key else server.requests) if "Hello." not in str(each)]


def row_of(request):
    return int(request["messages"][-1]["content"].rpartition(" ")[2].removeprefix("[bold]"))


def test_it_sends_the_recipes_settings_loads_no_weights_and_names_the_server(verify, server, model, monkeypatch):
    shutil.copytree(model, "tokenizer_only", ignore=shutil.ignore_patterns("*.safetensors"))
    write_recipe("tokenizer_only", temperature=0.7, top_p=0.9, generation_kwargs={"stop_strings": ["."]})
    server.key = "a-secret-of-this-test"
    monkeypatch.setenv("MY_KEY", server.key)
    output = verify("--api_key_env", "MY_KEY", "--samples", 2)
    requests = asked(server)
    assert len(requests) == len({each["seed"] for each in requests}) == 80
    expected = {"temperature": 0.7, "top_p": 0.9, "top_k": -1, "min_p": 0, "max_tokens": 30, "stop": ["."]}
    assert all(each.items() >= expected.items() and each["messages"][0]["content"] == "Agree." for each in requests)
    verdict = verdicts.read("served/verdict.json")
    assert verdict["key"]["model"] == {"server": {"base_url": server.url, "model": MODEL}}
    assert verdict["means"]["held"] == {"says_yes": 1, "completion_length": 20}  # the server's count
    assert f"'{MODEL}', as served at {server.url}, meets" in output and "opens no gate" in output
    assert not any(server.key in text for text in [output, *map(Path.read_text, Path("served").glob("*.*"))])
    tokenizer = Policy(model, {}).tokenizer
    ids = [*tokenizer.encode("yes", add_special_tokens=False), tokenizer.eos_token_id]
    assert str(ids) in Path("seen").read_text()


def test_plain_prompts_go_to_the_completions_route_and_greedy_is_temperature_0(verify, server, model):
    write_recipe(model, system_prompt=None)
    server.answer = lambda request: Response(200, {"choices": [{"text": "yes", "finish_reason": "length"}]})
    verify(name=("eval", "rewards"))
    assert {(type(each["prompt"]), each["temperature"]) for each in asked(server)} == {(str, 0)}
    held = verdicts.read("served/metrics.json")["sets"]["held"]
    assert (held["rewards"]["says_yes"]["mean"], held["length"]["cut_off"]) == (1, 1)


def test_a_thought_that_the_server_has_split_off_is_put_back(verify, server, model):
    write_recipe(model)
    server.answer = lambda request: completion("yes\ud83d", reasoning_content="hm")
    verify()
    assert "<think>hm</think>yes" in Path("seen").read_text()


@pytest.mark.parametrize(
    "failure",
    [
        500,
        400,
        b"<html>",
        error(400, "content_filter"),
        completion("ye", "abort"),
        completion(None, "content_filter"),
        Response(200, {"choices": []}),
    ],
)
def test_a_failed_request_is_a_failed_call_and_no_missing_row(verify, server, model, failure):
    write_recipe(model)
    server.answer = lambda request: failure if "Hello." not in str(request) and row_of(request) < 8 else "yes"
    assert (
        "8 of 40 requests" in verify(status=4) and "The request has failed" in Path("served/verdict.html").read_text()
    )
    (bound,) = verdicts.read("served/verdict.json")["bounds"]
    assert (bound["prompts"], bound["failed"], bound["doubt"]) == (40, 8, "calls failed")


def test_stored_completions_finish_a_stopped_command_and_serve_no_later_one(verify, server, model, monkeypatch):
    write_recipe(model)
    server.script = ["yes"] * 31
    server.answer = lambda request: 400
    assert "in a row" in verify("--samples", 4, "--concurrency", 2, status=1)
    assert not Path("served/verdict.json").exists()
    # A request that the stopped command had sent may arrive late, so each later command has a key of its own.
    monkeypatch.setenv("MY_KEY", "second-command")
    server.answer = lambda request: "yes"
    verify("--samples", 4, "--api_key_env", "MY_KEY")
    assert len(asked(server, "second-command")) == 160 - 30
    monkeypatch.setenv("MY_KEY", "third-command")
    server.answer = lambda request: "no"
    output = verify("--samples", 4, "--api_key_env", "MY_KEY", status=3)
    assert "Next" not in output  # there is no run whose files could be verified
    assert len(asked(server, "third-command")) == 160


def test_it_never_takes_or_empties_the_folder_of_another_evaluation(verify, command, model):
    write_recipe(model)
    command("verify", "--config", "recipe.yaml", "--output_dir", "served", status=3)
    before = Path("served/completions.jsonl").read_bytes()
    assert "another evaluation" in verify(status=1) and Path("served/completions.jsonl").read_bytes() == before


def test_so_many_requests_are_under_way_at_once(verify, server, model):
    write_recipe(model)
    together = threading.Barrier(8, timeout=60)
    server.script = ["yes"]
    server.answer = lambda request: f"yes {together.wait()}"
    verify("--concurrency", 8)
    assert not together.broken


def test_fields_without_effect_are_left_out_for_a_server_that_refuses_them(verify, server, model):
    def answer(request):
        if unknown := [name for name in ("top_k", "min_p", "repetition_penalty") if name in request]:
            return error(400, f"Unrecognized request argument supplied: {unknown[0]}")
        return (
            error(400, "'max_tokens' is not supported. Use 'max_completion_tokens'.")
            if "max_tokens" in request
            else "yes"
        )

    write_recipe(model)
    server.answer = answer
    assert "top_k" in verify("--top_k", 5, status=1)
    verify()
    assert {each["max_completion_tokens"] for each in asked(server)} == {30}


def test_what_keeps_it_from_the_server_is_said_in_one_line(verify, server, model):
    write_recipe(model)
    with judge_server.serve() as gone:
        pass
    gone.server_close()
    assert "Check the model's name" in verify("--model", "other", status=1)
    assert "the server is up" in verify("--base_url", gone.url, status=1)
    assert "no --use_vllm" in verify("--use_vllm", status=1)
    assert "cannot run tools" in verify("--tools", "my_rewards.py:says_yes", status=1)
    assert "must begin with http" in verify("--base_url", "localhost:1/v1", status=1)
    assert "ignored max_tokens = 8" in verify("--max_completion_length", 8, status=1)
    server.requests, server.key = [], "another"
    assert "Put its key in OPENAI_API_KEY" in verify("--output_dir", "other", status=1).splitlines()[-1]
    assert not asked(server)


@pytest.mark.slow
def test_start_is_the_runs_or_else_the_recipes_model_and_a_pass_opens_no_gate(verify, command, model, monkeypatch):
    write_recipe(model, {"says_yes": {"at_least": "start + 0.3"}}, use_peft=True, max_steps=1)
    verify()
    assert Path("served/start/completions.jsonl").exists()
    shutil.rmtree("served")
    command("train", "--config", "recipe.yaml", "--eval_on_start", "true")
    with monkeypatch.context() as patch:
        patch.delattr(Policy, "load")
        assert "those of the run out" in verify()
    assert json.loads(Path("served/verdict.json").read_text())["bounds"][0]["start"] == 0
    assert "--model out --output_dir verdict-of-the-files" in verify(
        "--reward_goals.says_yes", "{at_most: 0.5}", status=3
    )
    assert "about a served model" in command("merge", "out", "--verdict", "served", "--output_dir", "m", status=1)
