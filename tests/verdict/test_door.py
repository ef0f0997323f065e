"""A PASS goes to the Hub only with its very files, and opens the gate only on the run's own question."""

import json
import random
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from gd2po_trl import GD2POTrainer
from gd2po_trl.commands.main import main
from gd2po_trl.common.messages import UserError
from gd2po_trl.rewards import Reward
from gd2po_trl.runs.hashes import hash_model
from gd2po_trl.shipping import hub as door
from gd2po_trl.shipping.gate import Gate
from tests.support import processes, tiny, wandb_files
from tests.support.verdicts import HELD_OUT, MISSES, PASSES, as_in_a_new_process, card, make, read, write_recipe

pytestmark = pytest.mark.slow

TRAIN = ("train", "--config", "recipe.yaml")
VERIFY = ("verify", "--config", "recipe.yaml", "--model", "out", "--output_dir", "v")
PUSH = ("merge", "out", "--output_dir", "merged", "--push_to_hub")
GATED = {"use_peft": True, "require_goals": True}


def edit(path, old, new):
    text = Path(path).read_text(encoding="utf-8")
    assert old in text
    Path(path).write_text(text.replace(old, new, 1), encoding="utf-8")


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(read(path) | changes))


def change_one_weight(path, rng):
    tensors = load_file(path)
    weights = tensors[rng.choice(sorted(tensors))].view(-1)
    weights[rng.randrange(len(weights))] += 0.5
    save_file({name: each.clone() for name, each in tensors.items()}, path, {"format": "pt"})


def add_rows(path, *rows):
    Path(path).write_text(Path(path).read_text() + "".join(json.dumps(row) + "\n" for row in rows))


SAVED = "out/gd2po_recipe.yaml"
CHANGES = {
    "a weight of the adapter": lambda rng: change_one_weight("out/adapter_model.safetensors", rng),
    "a weight of the base": lambda rng: change_one_weight("base/model.safetensors", rng),
    "lora_alpha": lambda rng: edit_json("out/adapter_config.json", lora_alpha=rng.randrange(1, 30)),
    "the base's config": lambda rng: edit_json("base/config.json", rms_norm_eps=rng.random()),
    "the base's sampling": lambda rng: edit_json("base/generation_config.json", no_repeat_ngram_size=rng.randint(1, 5)),
    "the template": lambda _: edit("out/chat_template.jinja", "assistant", "helper"),
    "the temperature": lambda rng: edit(SAVED, "max_steps:", f"temperature: {rng.uniform(0.1, 0.9):.2f}\nmax_steps:"),
    "the token limit": lambda _: edit(SAVED, "max_completion_length: 3", "max_completion_length: 2"),
    "a level": lambda rng: edit(SAVED, "at_least: 0.7", f"at_least: {rng.uniform(0.71, 0.99):.2f}"),
    "a row": lambda rng: edit("held.jsonl", f'out {rng.randrange(1, 40)}"', 'out anew"'),
    "more rows": lambda rng: add_rows("held.jsonl", *({"prompt": f"new {n}"} for n in range(rng.randint(1, 30)))),
    "the grader": lambda rng: edit("my_rewards.py", 'endswith("0")', f'endswith("{rng.randint(1, 9)}")'),
    "the grader's helper": lambda rng: edit("limits.py", "1", str(rng.randint(2, 9))),
    "the grader's args": lambda rng: edit(SAVED, "weight: 1", f"weight: {rng.randint(2, 9)}"),
}
HARMLESS = {
    "moving the folder": lambda: Path("out").rename("moved"),
    "editing the card": lambda: edit("out/README.md", "## Training", "Ours.\n\n## Training"),
    "a comment in the grader": lambda: edit("my_rewards.py", "# nine in ten", "# most"),
    "rotating a key in the grader": lambda: edit("my_rewards.py", "a1" * 16, "b2" * 16),
    "shuffling the rows": lambda: Path("held.jsonl").write_text(
        "".join(Path("held.jsonl").read_text().splitlines(True)[::-1])
    ),
}


@pytest.fixture(scope="module")
def passed(model, tmp_path_factory):
    """A folder with all that a gated run has read and written."""
    with pytest.MonkeyPatch.context() as patch, as_in_a_new_process():
        patch.chdir(folder := tmp_path_factory.mktemp("passed"))
        funcs = [{"func": "my_rewards.py:weighted", "args": {"weight": 1}}, "my_rewards.py:sound"]
        write_recipe(shutil.copytree(model, "base"), **GATED, reward_funcs=funcs)
        more = f'KEY = "sk-{"a1" * 16}"\ndef weighted(weight, **kwargs):\n    return letters(**kwargs)\n'
        more += "def unused():\n    from limits import LIMIT\n"
        Path("my_rewards.py").write_text(Path("my_rewards.py").read_text() + more)
        Path("limits.py").write_text("LIMIT = 1\n")
        assert main(list(TRAIN)) == 0
    return folder


@pytest.mark.parametrize("seed", range(2 * len(CHANGES)))
def test_after_any_change_nothing_goes_up_with_that_pass(passed, hub, command, seed):
    shutil.copytree(passed, ".", dirs_exist_ok=True)
    name = list(CHANGES)[seed % len(CHANGES)]
    CHANGES[name](random.Random(seed))
    output = command(*PUSH, status=None)
    assert "Verifying the merged model itself" in output or "now ask another question" in output, name
    if files := hub.repos.get("user/merged"):
        verdict = json.loads(files["verdict.json"])
        assert (verdict["verdict"], verdict["earlier_verdicts"]) == ("pass", 1)
        assert verdict["key"]["model"]["files"] == hash_model(Path("merged"))
        assert name in ("a weight of the adapter", "lora_alpha", "a level", "more rows", "the template")


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_change_costs_no_new_verdict(passed, hub, command, name):
    shutil.copytree(passed, ".", dirs_exist_ok=True)
    HARMLESS[name]()
    output = command("merge", "out" if Path("out").exists() else "moved", *PUSH[2:])
    assert "Verifying" not in output and "not at hand" not in output
    assert json.loads(hub.repos["user/merged"]["verdict.json"])["earlier_verdicts"] == 0


def test_rotating_a_key_in_a_rewards_args_costs_no_new_verdict(hub, command, model):
    def funcs(key):
        return [{"func": "my_rewards.py:small", "args": {"api_key": key}}, "my_rewards.py:sound"]

    write_recipe(model, **GATED, reward_funcs=funcs("first-secret-value"))
    command(*TRAIN)
    write_recipe(model, **GATED, reward_funcs=funcs("other-secret-value"))
    assert "Verifying" not in command(*PUSH, "--config", "recipe.yaml")
    assert not [path for _, path, content in hub.uploads if b"secret-value" in content] and hub.uploads


@pytest.mark.parametrize(
    "file", ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json", "new"]
)
def test_the_door_hashes_the_files_that_it_is_about_to_upload(passed, hub, command, file):
    shutil.copytree(passed, ".", dirs_exist_ok=True)
    command(*PUSH[:-1])
    with Path("merged", "added_tokens.json" if file == "new" else file).open("ab") as opened:
        opened.write(b" ")
    files = door.model_files(Path("merged"), tiny.tokenizer(), False) | door.files_about(Path("merged"))
    with pytest.raises(UserError, match="changed after the verdict"):
        door.Door().push(files, Path("merged"), Gate(), door.Destination("user/merged", None, None), "")
    assert not hub.uploads


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        (["--limit", 30], "it lacks 10 of the 40 rows"),
        (["--max_completion_length", 2], "its max_new_tokens is 2 and not 3"),
        (["--seed", 1], "its seed is 1 and not 42"),
        (["--confidence", 0.9], "its confidence is 0.9"),
        (["--reward_goals.sound.at_least", 0.5], "does not judge sound ≥ 0.7"),
        (["--reward_weights", 0, 1], "maximizes other rewards, such as weighted"),
        (
            ["--reward_funcs", "[{func: 'my_rewards.py:weighted', args: {weight: 1}}, 'lax.py:sound']"],
            "sound differs in code",
        ),
        (["--model_name_or_path", "other"], "its start is another model"),
    ],
)
def test_a_pass_on_another_question_does_not_open_the_gate(passed, hub, command, flags, difference):
    shutil.copytree(passed, ".", dirs_exist_ok=True)
    Path("lax.py").write_text("def sound(prompts, **kwargs):\n    return [True] * len(prompts)\n")
    tiny.save_model(Path("other"), initializer_range=0.21)
    command(*VERIFY, *flags)
    assert difference in command(*PUSH, "--verdict", "v", status=1) and not hub.uploads


def test_another_system_prompt_does_not_open_the_gate(hub, command, model):
    write_recipe(model, **GATED, chat_prompts=True, system_prompt="Be kind.")
    edit("my_rewards.py", "prompt.ends", "prompt[-1]['content'].ends")
    command(*TRAIN)
    command(*VERIFY, "--system_prompt", "Be brief.")
    assert "another system prompt" in command(*PUSH, "--verdict", "v", status=1) and not hub.uploads


def test_more_prompts_samples_bounds_and_confidence_do(passed, hub, command):
    shutil.copytree(passed, ".", dirs_exist_ok=True)
    shutil.copy("held.jsonl", "more.jsonl")
    add_rows("more.jsonl", *({"prompt": f"new {n}1", "note": "x"} for n in range(30)))
    stricter = ("--reward_goals.sound", "[{at_least: 0.75}, {at_least: 1, share: 0.5}]", "--confidence", 0.99)
    command(*VERIFY, "--eval_datasets", "{larger: more.jsonl}", "--samples", 2, *stricter)
    assert (
        "Verifying" not in command(*PUSH, "--verdict", "v")
        and b"99% confidence" in hub.repos["user/merged"]["README.md"]
    )


@pytest.mark.parametrize("name", ["a weight of the adapter", "a weight of the base", "lora_alpha"])
def test_stored_completions_and_verdicts_of_other_files_are_refused(passed, command, name):
    shutil.copytree(passed, ".", dirs_exist_ok=True)
    command(*VERIFY)
    CHANGES[name](random.Random(0))
    assert "is about other weights or files" in command(*PUSH[:-1], "--verdict", "v", status=1)
    assert "it differs in: model (" in command(*VERIFY, status=1) and not Path("v/verdict.json").exists()


def test_stored_completions_of_a_quantized_model_are_refused(passed, command):
    shutil.copytree(passed, ".", dirs_exist_ok=True)
    command(*VERIFY)
    stored = read("v/generation.json")
    stored["model"]["loading"]["quantization_config"] = {"load_in_4bit": True}
    Path("v/generation.json").write_text(json.dumps(stored))
    assert "model (quantization_config)" in command(*VERIFY, "--load_in_4bit", "false", status=1)


def test_a_finished_run_is_verified_anew_when_its_evaluation_file_has_grown(hub, command, model):
    write_recipe(model, require_goals=True, resume_from_checkpoint=True, save_strategy="steps")
    command(*TRAIN)
    weights = Path("out/model.safetensors").read_bytes()
    assert "nothing left to do" in command(*TRAIN)
    add_rows("held.jsonl", *({"prompt": f"bad {n}0"} for n in range(60)))
    assert "it lacks 60 of the 100 rows" in command(*TRAIN, status=3)
    verdict = read("out/verdict.json")
    assert verdict["bounds"][0]["prompts"] == 100 and verdict["before"] and "1 verdict before" in card("out")
    add_rows("held.jsonl", {"prompt": "one more"})
    shutil.rmtree("out/checkpoint-2")
    assert "no checkpoint to go on from" in command(*TRAIN, status=1)
    assert Path("out/model.safetensors").read_bytes() == weights


def test_a_recipe_that_is_given_can_ask_for_the_gate(hub, command, model):
    write_recipe(model, MISSES, use_peft=True)
    command(*TRAIN)
    command(*PUSH, "--config", "recipe.yaml", "--require_goals", status=3)
    assert not hub.uploads and card("merged").index("FAIL: with") < card("merged").index("### Conflict filter")


def test_a_pass_that_ships_names_a_later_fail(passed, hub, command):
    shutil.copytree(passed, ".", dirs_exist_ok=True)
    shutil.copy("held.jsonl", "hard.jsonl")
    add_rows("hard.jsonl", *({"prompt": f"hard {n}0"} for n in range(60)))
    command(*VERIFY, "--eval_datasets", "{held: hard.jsonl}", status=3)
    note = "Since this verdict, the run has had more on these prompts: 1 FAIL."
    assert note in command(*PUSH) and note in hub.repos["user/merged"]["README.md"].decode()


@pytest.mark.parametrize("method", ["_generate_single_turn", "_calculate_rewards"])
def test_a_pass_says_where_it_needs_a_subclass(model, method):
    subclass = type("Own", (GD2POTrainer,), {method: lambda *given: getattr(GD2POTrainer, method)(*given)})
    make(model, require_goals=True, trainer_class=subclass).train()
    assert f"That holds only with the run's own override of \\{method}." in card("out")  # escaped for Markdown


def lax(prompts, **_):
    return [True] * len(prompts)


def load_other_weights(trainer):
    trainer.model.load_state_dict({name: each * 1.001 for name, each in trainer.model.state_dict().items()})


IN_PYTHON = {
    "load_state_dict": load_other_weights,
    "an adapter's scale": lambda trainer: trainer.model.get_base_model().model.layers[0].mlp.up_proj.scale_layer(2),
    "the template": lambda trainer: setattr(trainer.processing_class, "chat_template", "other"),
    "the temperature": lambda trainer: setattr(trainer.generation_config, "temperature", 0.5),
    "the set": lambda trainer: setattr(trainer, "eval_dataset", HELD_OUT.take(30)),
    "the grader": lambda trainer: trainer.reward_funcs.__setitem__(1, Reward(lax, "sound").columns[0]),
}


@pytest.mark.parametrize("name", IN_PYTHON)
def test_a_change_in_python_voids_the_pass(hub, model, name):
    trainer = make(model, adapter=True, require_goals=True)
    trainer.train()
    IN_PYTHON[name](trainer)
    with pytest.raises(UserError, match="has no verdict yet"):
        trainer.push_to_hub()
    trainer.save_model()
    assert not hub.uploads and not Path("out/verdict.json").exists() and "PASS" not in card("out")
    assert trainer.verify().passed
    if name in ("the temperature", "the set", "the grader"):
        with pytest.raises(UserError, match="another question"):
            trainer.push_to_hub()
    else:
        trainer.push_to_hub()
        assert json.loads(hub.repos["user/out"]["verdict.json"])["key"]["model"]["files"] == hash_model(Path("out"))


def test_of_two_trainers_in_one_folder_the_first_cannot_push_the_seconds_model(hub, model):
    first, second = make(model, require_goals=True), make(model, MISSES, require_goals=True, learning_rate=0.1)
    first.train()
    second.train()
    with pytest.raises(UserError, match=r"model\.safetensors changed after the verdict"):
        first.push_to_hub()
    assert not hub.uploads and read("out/verdict.json")["verdict"] == "fail"


def test_a_base_that_is_replaced_after_the_verdict_stops_the_adapters_push(hub, model):
    trainer = make(shutil.copytree(model, "base"), adapter=True, require_goals=True)
    trainer.train()
    change_one_weight("base/model.safetensors", random.Random(0))
    with pytest.raises(UserError, match=r"the base's model\.safetensors changed"):
        trainer.push_to_hub()


def test_wandb_gets_the_model_only_after_a_pass(model, tmp_path):
    write_recipe(model, require_goals=True, report_to="wandb", save_strategy="steps", save_steps=1)
    logged = {}
    for name, goals, status in (("failed", MISSES, 3), ("passed", PASSES, 0)):
        env = {f"WANDB_{place}": str(tmp_path / name) for place in ("DIR", "CACHE_DIR", "DATA_DIR", "CONFIG_DIR")}
        flags = ("--reward_goals", json.dumps(goals))
        processes.run("-m", "gd2po_trl", *TRAIN, *flags, env=env | {"WANDB_LOG_MODEL": "checkpoint"}, status=status)
        (file,) = Path(name).rglob("run-*.wandb")
        artifacts = (record.artifact for record in wandb_files.records(file) if record.HasField("artifact"))
        logged[name] = [
            {each.path for each in artifact.manifest.contents} for artifact in artifacts if artifact.type == "model"
        ]
    (files,) = logged["passed"]
    assert not logged["failed"] and {"model.safetensors", "verdict.json"} <= files and "verdict.html" not in files
