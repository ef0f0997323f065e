"""The real Hub client against a stand-in server. One process runs all the commands, and the tests read the results."""

import contextlib
import copy
import io
import pickle
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from transformers import TrainerCallback

from gd2po_trl import GD2POTrainer
from gd2po_trl.commands.startup import load_recipe
from gd2po_trl.runs.checkpoints import defect
from tests.support import hub_server, processes, runs
from tests.support.hub_server import READ_TOKEN, WRITE_TOKEN

STRATEGIES = ["end", "every_save", "checkpoint", "all_checkpoints"]
SECRETS = [WRITE_TOKEN, "env-secret-value", "args-secret-value", "kwargs-secret-value"]
STALE = ["last-checkpoint/global_step1/states.pt", "adapter_config.json", "model-00001-of-00002.safetensors"]
PUBLIC = {"README.md", "gd2po_recipe.yaml", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
LOAD_BACK = """
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer
for loader, name in ((AutoModelForCausalLM, "merged"), (AutoPeftModelForCausalLM, "adapter")):
    pushed, local = (loader.from_pretrained(source).state_dict() for source in (f"user/{name}", name))
    assert pushed.keys() == local.keys() and all(pushed[key].equal(local[key]) for key in local)
    assert AutoTokenizer.from_pretrained(f"user/{name}").chat_template
"""

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hub")]


@pytest.fixture(scope="module")
def pushed(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    with hub_server.serve() as hub, contextlib.chdir(folder):
        with_key = {"name": "<b>|", "func": "my_rewards.py:small", "args": {"api_key": SECRETS[2]}}
        recipe = processes.write_recipe(
            "org/tiny",
            dataset_name="org/prompts",
            push_to_hub=True,
            hub_token=WRITE_TOKEN,
            hub_always_push=True,
            env={"JUDGE_API_KEY": "env-secret-value", "JUDGE_REGION": "north"},
            log_completions=True,
            reward_funcs=["my_rewards.py:letters", with_key],
            reward_weights=[1, 0.25],
            model_init_kwargs={"token": SECRETS[3]},
            num_completions_to_print=0,
            save_strategy="steps",
            save_steps=1,
            save_total_limit=1,
            steps_per_generation=4,
            max_steps=3,
        )
        hub.repos["org/tiny"] = {path.name: path.read_bytes() for path in Path(model).iterdir()}
        hub.repos["datasets/org/prompts"] = {"train.jsonl": Path("prompts.jsonl").read_bytes()}
        hub.repos["user/read_only"] = {}
        hub.repos["user/stale"] = dict.fromkeys([*STALE, "LICENSE"], b"old")
        hub.refuses_commits_to.add("user/full")
        variants = {name: ["--hub_strategy", name] for name in STRATEGIES} | {
            "adapter": ["--use_peft"],
            "merged": ["--use_peft", "--merge_adapter"],
            "full": [],
            "stale": ["--hub_strategy", "checkpoint", "--hub_token", f"{WRITE_TOKEN}\n"],
            "wandb": ["--report_to", "wandb"],
            "broken_token": ["--hub_token", f"{WRITE_TOKEN}\nmore"],
            "no_token": ["--hub_token", "null"],
            "bad_token": ["--hub_token", "hf_wrong"],
            "read_only": ["--hub_token", READ_TOKEN, "--hub_model_id", "user/read_only"],
        }
        for name in variants:
            Path(name).mkdir()
            Path(name, ".env").write_text("stray")
            Path(name, "notes.json").write_text("stray")
        environment = hub.client_environment(folder / "home") | {"WANDB_LOG_MODEL": "end"}
        environment |= {
            f"WANDB_{name}": str(folder / "tracker") for name in ("DIR", "CACHE_DIR", "DATA_DIR", "CONFIG_DIR")
        }
        lists = [["train", "--config", recipe, "--output_dir", name, *flags] for name, flags in variants.items()]
        results = dict(zip(variants, processes.commands(*lists, env=environment), strict=True))
        yield SimpleNamespace(hub=hub, folder=folder, results=results, environment=environment)


def with_unzipped(content):
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return content
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return content + b"".join(map(archive.read, archive.namelist()))


@pytest.mark.parametrize("name", [*STRATEGIES, "adapter", "merged", "wandb"])
def test_a_known_list_of_files_and_no_secret_is_uploaded_or_saved(pushed, name):
    assert pushed.results[name][0] == 0, pushed.results[name][1]
    files = set(pushed.hub.repos[f"user/{name}"])
    model = {"adapter_config.json", "adapter_model.safetensors"}
    model = model if name == "adapter" else {"config.json", "generation_config.json", "model.safetensors"}
    assert {path for path in files if "/" not in path} == PUBLIC | model
    folders = {"checkpoint": {"last-checkpoint"}, "all_checkpoints": {f"checkpoint-{step}" for step in (1, 2, 3)}}
    assert {path.split("/")[0] for path in files if "/" in path} == folders.get(name, set())
    assert not [path for path in files if "rollouts" in path]

    uploaded = [content for repo, _, content in pushed.hub.uploads if repo == f"user/{name}"]
    saved = [path.read_bytes() for path in (pushed.folder / name).rglob("*") if path.is_file()]
    assert not [s for s in [*SECRETS, "private prompt", "stray"] for c in uploaded if s.encode() in with_unzipped(c)]
    assert not [s for s in SECRETS for content in saved if s.encode() in with_unzipped(content)]
    assert not list((pushed.folder / name).glob("_upload*"))


def test_the_card_and_the_recipe(pushed):
    files = pushed.hub.repos["user/end"]
    card = files["README.md"].decode()
    for expected in (
        "GD²PO",
        "arXiv:2606.16771",
        "datasets: org/prompts",
        "| snr_threshold | 0.8 |",
        "| rewards/letters/mean |",
    ):
        assert expected in card
    assert r"| &lt;b&gt;\| | my_rewards.py:small | 0.25 |" in card
    recipe = yaml.safe_load(files["gd2po_recipe.yaml"])
    assert recipe["env"] == {"JUDGE_API_KEY": "<redacted>", "JUDGE_REGION": "north"}
    assert (recipe["format_version"], recipe["hub_strategy"], recipe["conflict_filter"]) == (2, "end", "snr")


def test_what_was_pushed_loads_back(pushed):
    with contextlib.chdir(pushed.folder):
        processes.run("-c", LOAD_BACK, env=pushed.environment)


def test_a_pushed_checkpoint_is_complete(pushed):
    for path, content in pushed.hub.repos["user/checkpoint"].items():
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_bytes(content)
    assert defect(Path("last-checkpoint"), 1) is None
    shutil.move("last-checkpoint/optimizer.pt", "optimizer.pt")
    assert defect(Path("last-checkpoint"), 1) == "optimizer.pt is missing"


@pytest.mark.parametrize(
    ("name", "message"),
    [("no_token", "needs a token"), ("bad_token", "refused"), ("read_only", "refused"), ("broken_token", "line break")],
)
def test_a_missing_or_refused_token_fails_before_the_model_loads(pushed, name, message):
    status, output = pushed.results[name]
    assert status == 1 and message in output and "Loading weights" not in output and WRITE_TOKEN not in output


def test_a_failed_upload_keeps_the_model_and_prints_a_command_that_works(pushed):
    status, output = pushed.results["full"]
    assert status == 1 and "training goes on" in output and (pushed.folder / "full/model.safetensors").is_file()
    command = output.strip().splitlines()[-1].split()
    assert command[:3] == ["hf", "upload", "user/full"]
    pushed.hub.refuses_commits_to.clear()
    with contextlib.chdir(pushed.folder):
        processes.run("-m", "huggingface_hub.cli.hf", *command[1:], env=pushed.environment | {"HF_TOKEN": WRITE_TOKEN})
    assert pushed.hub.repos["user/full"].keys() == pushed.hub.repos["user/end"].keys()


def test_a_trainer_built_in_python_publishes_a_recipe_that_loads(model):
    trainer = runs.make(model, snr_threshold=0.5, reward_weights=[1, 2], hub_token=WRITE_TOKEN)
    trainer.shipper._save_recipe()
    saved = Path("out/gd2po_recipe.yaml")
    assert load_recipe(str(saved), []).args.to_dict() == trainer.args.to_dict() | {"hub_token": "<redacted>"}
    assert WRITE_TOKEN not in saved.read_text() and trainer.args.hub_token == WRITE_TOKEN


def test_the_model_that_wandb_logs_has_no_secret(pushed):
    contents = [with_unzipped(path.read_bytes()) for path in (pushed.folder / "tracker").rglob("*") if path.is_file()]
    assert any(b"training_args/data.pkl" in content for content in contents)
    assert not [secret for secret in SECRETS for content in contents if secret.encode() in content]


def test_what_an_upload_supersedes_is_deleted_and_nothing_else(pushed):
    assert pushed.results["stale"][0] == 0, pushed.results["stale"][1]
    assert pushed.hub.repos["user/stale"].keys() == pushed.hub.repos["user/checkpoint"].keys() | {"LICENSE"}


def test_neither_a_callback_nor_a_copy_of_the_config_can_push(model, monkeypatch):
    monkeypatch.setattr("gd2po_trl.trainer.gd2po_trainer.check_hub_access", lambda *_: None)
    monkeypatch.setattr("transformers.Trainer.init_hf_repo", lambda _: None)
    seen, given = [], {"push_to_hub": True, "hub_token": WRITE_TOKEN, "model_init_kwargs": {"token": SECRETS[3]}}

    class Looking(TrainerCallback):
        def on_train_end(self, args, *_, **__):
            seen.append((args.push_to_hub, args.hub_token))

    assert copy.deepcopy(runs.config(**given)).hub_token == WRITE_TOKEN  # until a trainer has it
    trainer = runs.train(model, trainer_options={"callbacks": [Looking()]}, **given)
    duplicate = copy.deepcopy(trainer.args)
    assert seen == [(False, None)] == [(duplicate.push_to_hub, duplicate.hub_token)]
    assert not [secret for secret in SECRETS if secret.encode() in pickle.dumps([trainer.args, duplicate])]
    second = GD2POTrainer(model, [runs.first], duplicate, runs.dataset(), rollout_func=runs.fixed_rollouts())
    assert {(args.push_to_hub, args.hub_token) for args in (trainer.args, second.args)} == {(True, WRITE_TOKEN)}
