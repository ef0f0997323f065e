"""What a release offered still works, and what it stored still opens. `freeze.py` made `v1/` with that release."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from gd2po_trl import GD2POConfig
from tests.release import surface
from tests.release.freeze import EVALUATIONS

FROZEN = Path(__file__).parent / "v1"


@pytest.fixture(autouse=True)
def _among_the_stored_files(_work_in_a_scratch_folder):
    shutil.copytree(FROZEN, ".", dirs_exist_ok=True)


def read(path):
    return json.loads(Path(path).read_text())


def leaves(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, item in items for name, leaf in leaves(item, f"{path}/{key}").items()}


def assert_holds_all_of(actual, expected, but=()):
    wanted = {name: value for name, value in leaves(read(expected)).items() if not any(part in name for part in but)}
    assert {name: leaves(read(actual)).get(name, "gone") for name in wanted} == pytest.approx(wanted, abs=1e-6)


@pytest.mark.draws_curves
def test_nothing_that_was_offered_is_gone():
    assert sorted(set(Path("surface.txt").read_text().splitlines()) - surface.describe()) == []


@pytest.mark.parametrize("recipe", ["recipe.yaml", "run/gd2po_recipe.yaml"])
def test_a_run_stopped_inside_a_generation_batch_ends_with_the_releases_weights(gd2po, warned, recipe):
    gd2po("train", "--config", recipe)
    expected, stopped = load_file("expected/model.safetensors"), load_file("run/checkpoint-4/model.safetensors")
    torch.testing.assert_close(load_file("run/model.safetensors"), expected, atol=1e-5, rtol=0)  # CPUs round apart
    assert max((expected[name] - stopped[name]).abs().max() for name in expected) > 1e-3
    history = read("run/trainer_state.json")["log_history"]
    assert history[:4] == read(FROZEN / "run/checkpoint-4/trainer_state.json")["log_history"] and warned() == []


def test_the_pickled_settings_load():
    args = torch.load("run/checkpoint-4/training_args.bin", weights_only=False)
    assert type(args) is GD2POConfig and args.to_dict()["reward_weights"] == [1, -0.5, 0.25]


def test_logged_completions_give_the_same_report(gd2po):
    gd2po("diagnose", "run", "--output_dir", "report")
    assert_holds_all_of("report/summary.json", "expected/summary.json", but=["findings"])


@pytest.mark.parametrize("name", EVALUATIONS)
def test_a_stopped_evaluation_goes_on(gd2po, caplog, name):
    folder = Path("evaluations", name)
    stored = (folder / "completions.jsonl").read_text().splitlines()
    gd2po("eval", *EVALUATIONS[name], "--output_dir", folder)
    assert f"{len(stored)} of 6 completions are already in" in caplog.text
    lines = (folder / "completions.jsonl").read_text().splitlines()
    assert sorted(lines) == sorted(Path("expected", name, "completions.jsonl").read_text().splitlines())
    assert_holds_all_of(folder / "metrics.json", f"expected/{name}/metrics.json", but=["interval"])


READERS = {
    "run/gd2po_recipe.yaml": ["train", "--config", "run/gd2po_recipe.yaml"],
    "run/checkpoint-4/gd2po_checkpoint.json": ["train", "--config", "recipe.yaml"],
    "evaluations/rewards/generation.json": ["eval", *EVALUATIONS["rewards"], "--output_dir", "evaluations/rewards"],
}


@pytest.mark.parametrize("file", READERS)
def test_only_a_newer_format_is_refused(gd2po, monkeypatch, file):
    stored = Path(file).read_text()
    Path(file).write_text(stored.replace('version": 1', 'version": 2').replace("version: 1", "version: 2"))
    assert "Upgrade gd2po-trl" in gd2po(*READERS[file], fails=True)
    Path(file).write_text(stored)
    monkeypatch.setattr("gd2po_trl.formats.FORMAT_VERSION", 2)
    gd2po(*READERS[file])


def test_its_runs_and_evaluations_can_be_compared(gd2po):
    gd2po("compare", "run", "--output_dir", "report")
    summary = read("report/summary.json")
    assert list(summary["weights"].values()) == [1, -0.5, 0.25] and summary["runs"][0]["cost"]["generated_tokens"]
    for name, stored in (("rewards", "/sets/held/rewards/odd/mean"), ("api_bank", "/accuracy")):
        gd2po("compare", f"expected/{name}", f"evaluations/{name}", "--output_dir", "report")
        (rewards,) = read("report/summary.json")["runs"][0]["rewards"].values()
        assert next(iter(rewards.values()))["mean"] == leaves(read(f"expected/{name}/metrics.json"))[stored]
