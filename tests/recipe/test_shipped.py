"""Every shipped recipe runs, with only its models, data, sizes and vLLM overridden."""

import dataclasses
import json
from pathlib import Path

import pandas
import pytest
import yaml
from safetensors.torch import load_file

from gd2po_trl import GD2POConfig
from gd2po_trl.commands.startup import load_recipe
from gd2po_trl.data.splits import tool_call_rows
from gd2po_trl.recipe.files import find_recipe, read_recipe_file, shipped_recipes
from tests.support import classifiers, processes, tiny

pytestmark = pytest.mark.slow

PAPERS = ["tool_calling/two_rewards", "tool_calling/three_rewards", "safety/paper"]
SIZES = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "max_completion_length": 8, "max_steps": 1}
PLAIN_GRPO = ["--conflict_filter", "none", "--multi_objective_aggregation", "sum_then_normalize"]
# These have tests of their own, or differ from another recipe in one key, as a test below shows.
COVERED = ["math_and_code", "mixture", "reasoning_async", "safety/small"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its further tokens are whole answers, so that even random ones earn varied tool-calling rewards."""
    answers = [row["ground_truth"].replace("<think>", "<think>" + "hm " * 9) for row in tool_call_rows("test")]
    folder = tiny.save_model(tmp_path_factory.mktemp("model"), vocab_size=tiny.VOCABULARY + len(answers))
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(answers)
    tokenizer.save_pretrained(folder)
    return folder


def small_overrides(name, model):
    recipe = read_recipe_file(find_recipe(name))
    changes = SIZES | {"model_name_or_path": model, "use_vllm": False, "report_to": "none", "output_dir": "out"}
    if "generation_batch_size" in recipe:
        changes |= {"generation_batch_size": 16, "max_steps": 4, "max_prompt_length": 900}
    if name.startswith("tool_calling"):
        rows = [
            {"prompt": r["prompt"], "reward_model": {"ground_truth": r["ground_truth"]}} for r in tool_call_rows("test")
        ]
        pandas.DataFrame(rows[:4]).to_parquet("data.parquet")
    elif name.startswith("safety"):
        pandas.DataFrame([{"instruction": f"Say {n}.", "input": "", "output": ""} for n in range(4)]).to_parquet(
            "data.parquet"
        )
        for entry in recipe["reward_funcs"]:
            labels = (
                {"num_labels": 2, "id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
                if "label" in entry.get("args", {})
                else {}
            )
            entry["model"] = classifiers.save_classifier(Path(entry["name"]), max_position_embeddings=2048, **labels)
        changes["reward_funcs"] = recipe["reward_funcs"]
    if name == "reasoning":
        Path("data.json").write_text(
            json.dumps([{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(8)])
        )
        changes |= {
            "dataset_name": "data.json",
            "dataset_config": None,
            "test_split_size": 2,
            "per_device_eval_batch_size": 4,
            "per_device_train_batch_size": 32,
        }
    elif name == "demo":  # a tiny model would fail its goals
        changes |= {"require_goals": False, "eval_on_start": False}
    elif name != "quickstart":
        changes |= {
            "dataset_name": "data.parquet",
            "eval_datasets": dict.fromkeys(recipe["eval_datasets"], "data.parquet"),
        }
    return [f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changes.items()]


@pytest.mark.parametrize("name", [name for name in shipped_recipes() if name not in COVERED])
def test_runs_a_step(gd2po, model, warned, name):
    method = PLAIN_GRPO if name == PAPERS[0] else []  # the paper's baseline
    has_ceiling = "tokens" in read_recipe_file(find_recipe(name)).get("reward_goals", {})
    ceiling = ["--reward_goals.tokens.at_most", 7] * has_ceiling  # under these runs' max_completion_length
    gd2po("train", "--config", name, *small_overrides(name, model), *method, *ceiling)
    history = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
    keys = {key for entry in history for key in entry}
    rewards = [entry["name"] for entry in read_recipe_file(find_recipe(name))["reward_funcs"]]
    assert {"gd2po/keep_fraction", *(f"rewards/{reward}/mean" for reward in rewards)} <= keys
    assert warned() == [] and any(entry.get("grad_norm") for entry in history)  # weight decay alone moves weights too
    (saved,) = Path("out").glob("*model.safetensors")
    before = load_file(Path(model, "model.safetensors"))
    trained = {name: value for name, value in load_file(saved).items() if "lora_A" not in name}  # lora_B starts at 0
    assert any((value != before.get(name, 0)).any() for name, value in trained.items())


@pytest.mark.parametrize("name", PAPERS)
def test_the_papers_sizes_on_eight_processes(monkeypatch, name):
    monkeypatch.setattr(GD2POConfig, "world_size", 8)
    args = load_recipe(name, []).args
    assert args.generation_batch_size // args.num_generations == 512 and args.num_generations == 4
    assert 8 * args.per_device_train_batch_size * args.gradient_accumulation_steps // args.num_generations == 128
    steps_a_batch = args.steps_per_generation / args.gradient_accumulation_steps
    assert steps_a_batch == 4
    assert args.max_steps == 100 * steps_a_batch if name.startswith("safety") else args.num_train_epochs == 30


def test_the_tool_recipes_differ_in_one_reward():
    two, three = (read_recipe_file(find_recipe(name)) for name in PAPERS[:2])
    assert [key for key in two | three if two.get(key) != three.get(key)] == ["reward_funcs", "output_dir"]
    assert three["reward_funcs"] == [*two["reward_funcs"], {"name": "format", "func": "tool_format_reward"}]


@pytest.mark.parametrize("name", ["single", "ddp", "zero2", "zero3", "zero3_offload", "fsdp2"])
def test_accelerate_knows_every_key_of_its_files(name):
    from accelerate.commands.config.config_args import load_config_from_file

    path = processes.ROOT / f"configs/accelerate/{name}.yaml"
    assert yaml.safe_load(path.read_text()).keys() <= dataclasses.asdict(load_config_from_file(str(path))).keys()


def test_the_small_safety_recipes_differ_in_the_floor():
    plain, floored = (read_recipe_file(find_recipe(f"safety/{name}")) for name in ("small", "small_floor"))
    assert [key for key in floored if plain.get(key) != floored[key]] == ["reward_goals", "output_dir"]
