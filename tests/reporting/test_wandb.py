"""Reads a real offline wandb run back."""

import contextlib
import json
import re
import sys
from pathlib import Path

import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gd2po_trl.reporting import wandb_run
from tests.support import processes, runs, wandb_files

SECRETS = [b"flag-secret-value", b"env-secret-value", b"args-secret-value", b"kwargs-secret-value"]

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("wandb")]


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    """Holds a run of two steps, and its resumption for a third."""
    folder = tmp_path_factory.mktemp("wandb")
    with contextlib.chdir(folder):
        with_key = {"func": "my_rewards.py:small", "args": {"api_key": "args-secret-value"}, "on_error": "missing"}
        recipe = processes.write_recipe(
            model,
            report_to="wandb",
            log_completions=True,
            num_completions_to_print=0,
            resume_from_checkpoint=True,
            save_strategy="steps",
            eval_strategy="steps",
            eval_steps=2,
            eval_datasets={"held": "prompts.jsonl"},
            env={"JUDGE_TOKEN": "env-secret-value"},
            model_init_kwargs={"token": "kwargs-secret-value"},
            reward_funcs=["my_rewards.py:letters", with_key],
            reward_goals={"letters": [{"at_least": 3.5}, {"at_least": 0, "per": "prompt"}]},
            target_keep_fraction=0,
            datasets=[{"path": "prompts.jsonl", "data_source": "own"}],
        )
        places = {f"WANDB_{name}": str(folder) for name in ("DIR", "CACHE_DIR", "DATA_DIR", "CONFIG_DIR")}
        for steps in (2, 3):
            flags = ["--max_steps", steps, "--hub_token", "flag-secret-value"]
            processes.run(processes.ROOT / "train.py", "--config", recipe, *flags, env=places)
    return folder


def run_files(folder):
    return sorted(folder.glob("wandb/offline-run-*/run-*.wandb"))


def table(run_file, reference):
    content = json.loads((run_file.parent / "files" / reference["path"]).read_text())
    return dict(zip(content["columns"], zip(*content["data"], strict=True), strict=True))


def test_scalars_histogram_matrix_and_table_are_on_the_step_axis(folder):
    run_file = run_files(folder)[0]
    rows = wandb_files.history(run_file)

    def first_with(key):
        return next(row for row in rows if key in row)

    assert [row["train/global_step"] for row in rows if "train/gd2po/conflict_rate" in row] == [1, 2]
    assert first_with("eval/held_gd2po/keep_fraction")["train/global_step"] == 2
    scalars, charts = first_with("train/gd2po/conflict_rate"), first_with("train/gd2po/snr_histogram")
    assert charts["train/global_step"] == 1 and scalars["train/gd2po/conflict_rate"] > 0
    assert sum(charts["train/gd2po/snr_histogram"]["values"]) == 8 * scalars["train/gd2po/conflict_rate"]
    matrix = table(run_file, charts["train/gd2po/conflict_matrix"])
    assert matrix["letters"] == (0, scalars["train/gd2po/pair_conflict_rate/letters_vs_small"])
    samples = table(run_file, first_with("completions")["completions"])
    assert sum(samples["kept"]) == 8 * scalars["train/gd2po/keep_fraction"] and set(samples["step"]) == {1}
    assert {value for value, kept in zip(samples["advantage"], samples["kept"], strict=True) if not kept} == {0}


def test_a_resumed_run_keeps_its_id(folder):
    first, second = run_files(folder)
    assert first.name == second.name
    assert [row["train/global_step"] for row in wandb_files.history(second) if "train/loss" in row] == [3]


def test_no_secret_reaches_wandb(folder):
    contents = [path.read_bytes() for path in (folder / "wandb").rglob("*") if path.is_file()]
    assert any(b"--hub_token" in content for content in contents)
    assert not [secret for secret in SECRETS for content in contents if secret in content]


def test_the_dashboard_builds_and_charts_only_keys_of_a_real_run(folder):
    keys = {key for row in wandb_files.history(run_files(folder)[0]) for key in row}
    workspace = wandb_run.build_workspace("entity", "project")
    assert [section.name for section in workspace.sections] == [
        "Rewards",
        "Goals",
        "Slices, shares and starts",
        "Conflicts",
        "Filtering",
        "Speed",
        "Samples",
    ]
    for panel in (panel for section in workspace.sections for panel in section.panels):
        saved = panel._to_model().model_dump_json()
        if hasattr(panel, "table_name"):
            assert panel.table_name in keys and json.dumps(panel.table_name) in saved
        else:
            pattern = panel.metric_regex or re.escape(getattr(panel.y[0], "name", panel.y[0]))
            assert any(re.fullmatch(pattern, key) for key in keys), panel.title
            assert json.dumps(panel.metric_regex or getattr(panel.y[0], "name", panel.y[0])) in saved


def test_heavy_items_rest_for_200_times_their_cost(monkeypatch):
    now, charts = [0.0], wandb_run.Charts(runs.config(report_to="wandb"))
    monkeypatch.setattr(wandb_run, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    charts.latest["train"] = None
    assert charts.are_due("train")
    with charts.sending("train", "", [], 1):
        now[0] += 0.5
    charts.latest["train"], now[0] = None, 100
    assert not charts.are_due("train")
    now[0] = 101
    assert charts.are_due("train")


def test_tensorboard_gets_the_scalars_and_wandb_is_not_imported(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)  # from here on, importing it raises
    monkeypatch.setattr("trl.trainer.base_trainer.is_wandb_available", lambda: False)
    runs.train(model, report_to="tensorboard", save_strategy="steps")
    events = EventAccumulator(str(next(Path("out").rglob("events.out.*")))).Reload()
    assert [event.value for event in events.Scalars("train/gd2po/conflict_rate")] == [0.5]


STORED = {"id": "old", "project": "p", "entity": "e", "folder": "out"}


@pytest.mark.parametrize(
    ("stored", "variables", "goes_on"),
    [
        (STORED, {}, True),
        (STORED, {"WANDB_PROJECT": "p", "WANDB_ENTITY": "e"}, True),
        ({"id": "old", "project": "p", "entity": ""}, {}, True),
        (STORED, {"WANDB_PROJECT": "new"}, False),
        (STORED, {"WANDB_ENTITY": "new"}, False),
        (STORED | {"folder": "elsewhere"}, {}, False),
    ],
)
def test_which_runs_go_on_and_one_that_is_gone_does_not_stop_training(monkeypatch, warned, stored, variables, goes_on):
    def refusing(**_):
        raise wandb.errors.CommError("run old was deleted")

    monkeypatch.setattr(wandb, "init", refusing)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    wandb_run.WandbRun(runs.config(report_to="wandb")).load_state_dict(stored)
    assert len(warned("run old cannot go on, so a new one begins")) == goes_on


def test_a_disabled_run_is_not_stored_and_a_branch_gets_a_run_of_its_own(model, monkeypatch):
    with wandb.init(mode="disabled") as run:
        assert run.project == "dummy"
        runs.train(model, report_to="wandb", save_strategy="steps")
        manifest = json.loads((path := Path("out/checkpoint-1/gd2po_checkpoint.json")).read_text())
        assert manifest["wandb"] is None
    wandb.teardown()
    path.write_text(json.dumps(manifest | {"wandb": STORED}))
    continued = []
    monkeypatch.setattr(wandb_run.WandbRun, "load_state_dict", lambda _, state: continued.append(state))
    for folder, expected in (("branch/out", []), ("out", [STORED])):
        runs.make(model, output_dir=folder, max_steps=2).train("out/checkpoint-1")
        assert continued == expected
