"""What the async trainer refuses, and what it says about a server, before any model loads."""

import inspect
import json
import pickle
import re
import shlex
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from datasets import Dataset
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl import AsyncGRPOTrainer, get_peft_config
from trl.trainer.async_grpo_trainer import select_adapter_sync

from gd2po_trl import AsyncGD2POConfig, AsyncGD2POTrainer
from gd2po_trl.commands.startup import load_recipe
from gd2po_trl.common.messages import UserError
from gd2po_trl.recipe.files import find_recipe
from gd2po_trl.trainer.asynchronous.server import Server, with_adapter
from tests.support import families, loopback, processes, runs

CHAT = Dataset.from_dict({"prompt": [[{"role": "user", "content": "Hello"}]]})


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        pages = {"/health": {}, "/v1/models": {"data": [{"max_model_len": 64}]}, **self.server.pages}
        page = pages.get(self.path.partition("?")[0])
        self.send_response(404 if page is None else 200)
        self.end_headers()
        self.wfile.write(json.dumps(page).encode())


@pytest.fixture
def vllm():
    """Answers what is asked at start-up."""
    with loopback.running(ThreadingHTTPServer(("127.0.0.1", 0), _Handler)) as server:
        server.url, server.pages = f"http://127.0.0.1:{server.server_port}", {}
        yield server


def info(lora=None, **model):
    started = {"logprobs_mode": "processed_logprobs", "max_logprobs": 20, "return_sampling_mask": False} | model
    return {
        "/server_info": {"vllm_config": {"model_config": started, "lora_config": lora, "weight_transfer_config": None}}
    }


LORA = {"max_lora_rank": 8, "max_loras": 6}


@pytest.mark.parametrize(
    ("pages", "settings", "missing"),
    [
        ({}, {}, "VLLM_SERVER_DEV_MODE=1"),
        (info(), {}, "--enable-lora"),
        (info(LORA | {"max_lora_rank": 1}), {}, "--max-lora-rank 8"),
        (info(LORA), {"max_staleness": 6}, "--max-loras 8"),
        (info(LORA, logprobs_mode="raw_logprobs"), {"temperature": 0.7}, "--logprobs-mode processed_logprobs"),
        (info(LORA), {"num_sampler_logprobs": 32}, "--max-logprobs 32"),
        (info(LORA), {"max_prompt_length": 50, "max_completion_length": 20}, "--max-model-len 70"),
        (info(LORA), {"top_k": 20}, "--return-sampling-mask"),
        (info(LORA), {"adapter": False}, "--weight-transfer-config"),
    ],
)
def test_a_server_without_a_needed_flag(model, vllm, pages, settings, missing):
    vllm.pages, settings = pages, dict(settings)
    adapter = runs.lora() if settings.pop("adapter", True) else None
    args = AsyncGD2POConfig("out", vllm_server_base_url=vllm.url, **{"max_completion_length": 8} | settings)
    with pytest.raises(UserError, match=f"was started without {missing}") as caught:
        AsyncGD2POTrainer(model, runs.total, args, CHAT, peft_config=adapter)
    command = str(caught.value).splitlines()[-1]
    assert missing in command and f"vllm serve {model} --port {vllm.server_port}" in command


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target_modules": ["embed_tokens"]}, "embeddings and head are one weight"),
        ({"target_modules": ["lm_head"]}, "embeddings and head are one weight"),
        ({"target_modules": ["q_proj"], "trainable_token_indices": [3]}, "trainable_token_indices cannot work"),
    ],
)
def test_an_adapter_that_would_reach_the_server_as_another_policy_is_refused(vllm, options, cause):
    model = families.save(Path("model"), "llama", tie_word_embeddings=True)
    args = AsyncGD2POConfig("out", vllm_server_base_url=vllm.url)
    with pytest.raises(UserError, match=cause):
        Server(args, model, with_adapter(model, LoraConfig(**options), args)).check()


@pytest.mark.parametrize(
    ("family", "options", "replicas", "reason"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}, 1, "fused-MoE"),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"]}, 1, "the embeddings"),
        ("llama", {"target_modules": ["q_proj"], "use_dora": True}, 1, "DoRA"),
        ("llama", {"target_modules": "all-linear"}, 2, "data-parallel replicas"),
        ("qwen3_moe", {"target_modules": ["q_proj"]}, 1, None),
    ],
)
def test_the_command_is_for_the_way_in_which_trl_will_send_the_adapter(vllm, family, options, replicas, reason):
    model = families.save(Path("model"), family)
    args = AsyncGD2POConfig("out", vllm_server_base_url=vllm.url, max_completion_length=8)
    vllm.pages = info(LORA)
    config = vllm.pages["/server_info"]["vllm_config"]
    config["parallel_config"] = {"data_parallel_size": replicas}
    loaded = get_peft_model(AutoModelForCausalLM.from_pretrained(model), LoraConfig(**options))
    assert select_adapter_sync(config, loaded, args) == (reason is None)
    server = Server(args, model, with_adapter(model, LoraConfig(**options), args))
    if reason:
        with pytest.raises(UserError, match=f"without --weight-transfer-config.*{reason}") as caught:
            server.check()
        command = str(caught.value).splitlines()[-1]
        assert "nccl" in command and "lora" not in command and ("--data-parallel-size 2" in command) == (replicas > 1)
        config["weight_transfer_config"] = {"backend": "nccl"}
    assert server.check() == 64


def test_an_adapter_that_can_be_sent_in_neither_way_is_refused(model):
    with pytest.raises(UserError, match=r"only plain LoRA without lora_bias"):
        AsyncGD2POTrainer(model, runs.total, AsyncGD2POConfig("out"), CHAT, peft_config=IA3Config())


def test_a_server_that_is_not_up(model, warned):
    with socket.socket() as held:  # bound, so that nothing else can answer there
        held.bind(("127.0.0.1", 0))
        args = AsyncGD2POConfig(
            "out", vllm_server_base_url=f"http://127.0.0.1:{held.getsockname()[1]}", vllm_server_timeout=0
        )
        with pytest.raises(UserError, match=r"(?s)No vLLM server has answered .* vllm serve"):
            AsyncGD2POTrainer(model, runs.total, args, CHAT)
    assert "vllm serve" in warned("Waiting up to 0 s")[0]


def test_prompts_are_held_to_the_servers_context(model, vllm):
    vllm.pages = info(LORA)
    args = AsyncGD2POConfig("out", vllm_server_base_url=vllm.url, max_completion_length=60)
    with pytest.raises(UserError, match="longer than max_prompt_length = 4 tokens"):
        AsyncGD2POTrainer(model, runs.total, args, CHAT, peft_config=runs.lora())


def test_a_cpu_is_refused_plainly(model, vllm):
    vllm.pages = info(LORA)
    args = AsyncGD2POConfig("out", vllm_server_base_url=vllm.url, max_completion_length=8, use_cpu=True)
    with pytest.raises(UserError, match="runs on a GPU only"):
        AsyncGD2POTrainer(model, runs.total, args, CHAT, peft_config=runs.lora())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beta": 0.1, "refill_rounds": 2}, "cannot work with trainer: async: beta, refill_rounds"),
        ({"use_vllm": False, "vllm_mode": "server", "loss_type": "grpo"}, "trainer: async: (loss_type|use_vllm)"),
        ({"load_in_4bit": True}, "cannot work with trainer: async: load_in_4bit"),
        ({"eval_strategy": "steps"}, "eval_strategy = 'steps' cannot work"),
        ({"overlong_prompts": "truncate_left"}, "overlong_prompts = 'truncate_left' cannot work"),
        ({"max_staleness": -1}, "max_staleness must be a whole number of 0 or more"),
        ({"window_groups": 0}, "window_groups must be a whole number of 1 or more"),
        ({"trainer": "sync", "max_staleness": 2}, "trainer: sync: max_staleness. They are for trainer: async"),
        ({"trainer": "asynch"}, "trainer must be one of"),
        ({"reward_weights": [1]}, "There are 2 rewards and 1 weights"),
        ({}, "Plain-text prompts cannot work"),
    ],
)
def test_a_setting_that_cannot_work_is_named(gd2po, model, settings, message):
    recipe = processes.write_recipe(model, **{"trainer": "async"} | settings)
    assert re.search(message, gd2po("train", "--config", recipe, fails=True))


def test_a_reward_that_cannot_be_pickled_is_named(model):
    with pytest.raises(UserError, match="Reward '<lambda>' cannot be sent"):
        AsyncGD2POTrainer(model, lambda completions, **_: [0], AsyncGD2POConfig("out"), CHAT)


def test_the_other_commands_take_an_async_recipe(gd2po, model):
    recipe = processes.write_recipe(model, trainer="async", max_staleness=2, num_generations=3)
    assert "in 2 groups of 3" in gd2po("diagnose", "--config", recipe, "--num_prompts", 2, "--output_dir", "report")


def test_the_config_keeps_credentials_out_of_its_pickle():
    args = AsyncGD2POConfig("out", hub_token="hf_verySecret123", model_init_kwargs={"token": "hf_verySecret123"})
    assert b"verySecret" not in pickle.dumps(args) and "verySecret" not in json.dumps(args.to_dict())


def test_the_shipped_recipe_and_the_docs_start_the_server_that_it_needs(model):
    recipe = load_recipe("reasoning_async", [])
    needed = Server(
        recipe.args, recipe.model.model_name_or_path, with_adapter(model, get_peft_config(recipe.model), recipe.args)
    )._advice.splitlines()[-1]
    for path in (find_recipe("reasoning_async"), Path(processes.ROOT, "docs/training.md")):
        text = re.sub(r"\\\n#?", "", path.read_text(encoding="utf-8"))
        (command,) = re.findall(r"VLLM_SERVER_DEV_MODE=1 .*vllm serve.*", text)
        assert sorted(shlex.split(command)) == sorted(shlex.split(needed))


def test_the_constructor_takes_what_trls_takes():
    ours, theirs = (
        inspect.signature(cls.__init__).parameters.values() for cls in (AsyncGD2POTrainer, AsyncGRPOTrainer)
    )
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]
