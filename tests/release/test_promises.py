"""What each release offered still works, and what it stored still opens. `freeze.py` made a folder with each."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from gd2po_trl import GD2POConfig
from gd2po_trl.commands.main import main
from gd2po_trl.evaluation.verdict import read_verdict
from gd2po_trl.runs.hashes import hash_model
from tests.release import surface

pytestmark = pytest.mark.slow

V1 = Path(__file__).parent / "v1"
SECOND = Path(__file__).parent / "36e8b51"
THIRD = Path(__file__).parent / "8cfaecc"

# Without --dtype, api-bank records "float32" or "auto" depending on the CPU, and v1 has recorded "float32".
API_BANK = "api-bank --data api_bank --model model --max_new_tokens 6 --dtype float32"
EVALUATIONS = {"rewards": ["rewards", "--config", "recipe.yaml"], "api_bank": API_BANK.split()}
V1_SURFACE = [
    "train --config recipe.yaml --output_dir new --max_steps 3 --eval_strategy steps",
    "diagnose run --output_dir new/report",
    "eval rewards --config recipe.yaml --output_dir new/rewards",
    f"eval {API_BANK} --output_dir new/api_bank",
]

COMMANDS = json.loads((SECOND / "commands.json").read_text())
THIRD_COMMANDS = json.loads((THIRD / "commands.json").read_text())
RUNS = ["goals", "graders", "refill"]
TIMINGS = ["step_time", "runtime", "second"]
# Sentences may be reworded, and an update may come to need fewer tokens.
NOT_PROMISED = ["findings", "notes", "update_tokens", "tokens_saved"]
# The release said "met" of any mean within its bound, and these sets are too small to show one.
CORRECTED = ["/met", "meets_bounds", "runs_that_meet_bounds"]
# The release's diagnose divided a bounded reward by each group's deviation, and not by one scale as training does.
# That changes the signals' sizes, and so these numbers. Whatever follows from their signs alone is as it was.
RESCALED = re.compile(
    r"/snr_threshold|/conflict_snr|/snr_histogram/\d+|/trend/keep_fraction/\d+"
    r"|/keep_by_threshold/keep_fraction/([1-9]|1\d)"  # but not at a threshold of 0 or 1
    r"|/signal_kept/snr/\w+|/signal_kept/hard/(size_total|size_first)"  # those two have the bounds
)


@pytest.fixture
def _among_the_files_of_v1(_work_in_a_scratch_folder):
    shutil.copytree(V1, ".", dirs_exist_ok=True)


@pytest.fixture
def _among_the_files_of_36e8b51(_work_in_a_scratch_folder, server, monkeypatch):
    shutil.copytree(SECOND, ".", dirs_exist_ok=True)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")


@pytest.fixture
def _among_the_files_of_8cfaecc(_work_in_a_scratch_folder):
    shutil.copytree(THIRD, ".", dirs_exist_ok=True)


of_v1 = pytest.mark.usefixtures("_among_the_files_of_v1")
of_36e8b51 = pytest.mark.usefixtures("_among_the_files_of_36e8b51")
of_8cfaecc = pytest.mark.usefixtures("_among_the_files_of_8cfaecc")


def read(path):
    text = Path(path).read_text()
    return [json.loads(line) for line in text.splitlines()] if Path(path).suffix == ".jsonl" else json.loads(text)


def leaves(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, item in items for name, leaf in leaves(item, f"{path}/{key}").items()}


def assert_holds_all_of(actual, expected, but=(), tolerance=1e-6, may_differ=None):
    """Names with a part in `but` are passed over. One that matches `may_differ` must be there, with any value."""
    but = ["format_version", *but]
    wanted = {name: value for name, value in leaves(read(expected)).items() if not any(part in name for part in but)}
    found = leaves(read(actual))
    wanted |= {name: value for name, value in found.items() if may_differ and may_differ.fullmatch(name)}
    pairs = {name: (found.get(name, "gone"), value) for name, value in wanted.items()}
    assert not {
        name: pair for name, pair in pairs.items() if pair[0] != pytest.approx(pair[1], abs=tolerance, nan_ok=True)
    }


def assert_same_weights(actual, expected):
    torch.testing.assert_close(load_file(actual), load_file(expected), atol=1e-5, rtol=0)  # CPUs round apart


def assert_carried_over(stored, later):
    """A few batches after the stop, each bound has its first spread, and an integral that began at the stored one."""
    for old, new in zip(stored, later, strict=True):
        assert new["scale"] == old["scale"] and new["batches"] > 0
        assert new["held"] == pytest.approx(old["held"], abs=0.4)


def no_longer_offered(commands):
    return sorted(set(Path("surface.txt").read_text().splitlines()) - surface.describe(commands))


def subjects(warnings):
    """The names that each warning quotes, since its wording may change."""
    return [re.findall(r"'(\w+)'", warning) for warning in warnings]


@pytest.mark.draws_curves
@of_v1
def test_nothing_that_v1_offered_is_gone():
    assert no_longer_offered(V1_SURFACE) == []


@pytest.mark.parametrize("recipe", ["recipe.yaml", "run/gd2po_recipe.yaml"])
@of_v1
def test_a_run_stopped_inside_a_generation_batch_ends_with_the_releases_weights(gd2po, warned, recipe):
    gd2po("train", "--config", recipe)
    expected, stopped = load_file("expected/model.safetensors"), load_file("run/checkpoint-4/model.safetensors")
    torch.testing.assert_close(load_file("run/model.safetensors"), expected, atol=1e-5, rtol=0)  # CPUs round apart
    assert max((expected[name] - stopped[name]).abs().max() for name in expected) > 1e-3
    history = read("run/trainer_state.json")["log_history"]
    assert history[:4] == read(V1 / "run/checkpoint-4/trainer_state.json")["log_history"] and warned() == []


@of_v1
def test_the_pickled_settings_load():
    args = torch.load("run/checkpoint-4/training_args.bin", weights_only=False)
    assert type(args) is GD2POConfig and args.to_dict()["reward_weights"] == [1, -0.5, 0.25]


@of_v1
def test_logged_completions_give_the_same_report(gd2po):
    gd2po("diagnose", "run", "--output_dir", "report")
    assert_holds_all_of("report/summary.json", "expected/summary.json", but=["findings"])


@pytest.mark.parametrize("name", EVALUATIONS)
@of_v1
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
@of_v1
def test_only_a_newer_format_is_refused(gd2po, file):
    stored = Path(file).read_text()
    Path(file).write_text(stored.replace('version": 1', 'version": 3').replace("version: 1", "version: 3"))
    assert "Upgrade gd2po-trl" in gd2po(*READERS[file], fails=True)
    Path(file).write_text(stored)
    gd2po(*READERS[file])


@of_v1
def test_its_runs_and_evaluations_can_be_compared(gd2po):
    gd2po("compare", "run", "--output_dir", "report")
    summary = read("report/summary.json")
    assert list(summary["weights"].values()) == [1, -0.5, 0.25] and summary["runs"][0]["cost"]["generated_tokens"]
    for name, stored in (("rewards", "/sets/held/rewards/odd/mean"), ("api_bank", "/accuracy")):
        gd2po("compare", f"expected/{name}", f"evaluations/{name}", "--output_dir", "report")
        (rewards,) = read("report/summary.json")["runs"][0]["rewards"].values()
        assert next(iter(rewards.values()))["mean"] == leaves(read(f"expected/{name}/metrics.json"))[stored]


@of_36e8b51
def test_nothing_that_36e8b51_offered_is_gone():
    gone = no_longer_offered(COMMANDS["surface"])
    assert [line for line in gone if not line.endswith("curves.png")] == []  # slow to draw, and v1's test has it


@pytest.mark.parametrize(
    ("name", "recipe"),
    [*((name, f"{name}.yaml") for name in RUNS), ("goals", "stopped/goals/gd2po_recipe.yaml")],
)
@of_36e8b51
def test_a_stopped_run_ends_as_the_releases_unbroken_one(gd2po, warned, name, recipe):
    run, unbroken, weights = Path("stopped", name), Path("finished", name), "adapter_model.safetensors"
    stop = max(run.glob("checkpoint-*"))
    stopped, last = load_file(stop / weights), load_file(f"expected/{name}.safetensors")
    assert max((last[key] - stopped[key]).abs().max() for key in last) > 1e-3
    logged = read(stop / "trainer_state.json")["log_history"]

    controller = read(stop / "gd2po_checkpoint.json")["goals"]

    gd2po("train", "--config", recipe)

    state = read(run / "trainer_state.json")
    assert state["log_history"][: len(logged)] == logged  # with its timings, so it has not started over
    assert subjects(warned()) == subjects(read("expected/warnings.json")[name])
    apart = [*TIMINGS, *NOT_PROMISED, "train_loss", "best_model_checkpoint", "stateful_callbacks"]
    if controller:  # its rule has been corrected, so the later steps log the same metrics with other values
        expected = read(unbroken / "trainer_state.json")["log_history"]
        assert all(old.keys() <= new.keys() for old, new in zip(expected, state["log_history"], strict=True))
        apart.append("log_history")
    else:
        assert_same_weights(run / weights, unbroken / weights)
    assert_holds_all_of(run / "trainer_state.json", unbroken / "trainer_state.json", but=apart, tolerance=1e-4)
    if name == "goals":  # its best step lies before the stop, and outlasts save_total_limit
        assert Path(state["best_model_checkpoint"]) == run / "checkpoint-2"
        assert sorted(path.name for path in run.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-8"]
        assert_carried_over(controller, read(run / "checkpoint-8/gd2po_checkpoint.json")["goals"])
        assert_same_weights(run / weights, unbroken / weights)
        assert {path.name for path in (unbroken / "held_out").iterdir()} <= {
            path.name for path in (run / "held_out").iterdir()
        }


@of_36e8b51
def test_a_graders_failures_before_the_stop_still_count(gd2po, monkeypatch):
    monkeypatch.setenv("OUTAGE", "1")
    error = gd2po("train", "--config", "graders.yaml", fails=True)
    assert "the grader is down" in error
    assert [path.name for path in Path("stopped/graders").glob("checkpoint-*")] == ["checkpoint-8"]  # no further step


@pytest.mark.parametrize("recipe", ["{}.yaml", "finished/{}/gd2po_recipe.yaml"])
@pytest.mark.parametrize("name", RUNS)
@of_36e8b51
def test_a_finished_run_is_left_as_it_is(gd2po, name, recipe):
    run = Path("finished", name)
    stored = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    gd2po("train", "--config", recipe.format(name), "--output_dir", run)
    assert [path for path, content in stored.items() if path.read_bytes() != content] == []


@pytest.mark.parametrize(("folder", "stored"), [("stopped/sampled", 4), ("finished/sampled", 12)])
@of_36e8b51
def test_a_sampled_evaluation_goes_on(gd2po, caplog, folder, stored):
    gd2po(*COMMANDS["evaluation"].split(), "--output_dir", folder)
    assert f"{stored} of 12 completions are already in" in caplog.text
    assert len(read(f"{folder}/completions.jsonl")) == 12
    for file in ("completions.jsonl", "scores.jsonl", "metrics.json"):
        assert_holds_all_of(Path(folder, file), SECOND / "finished/sampled" / file, but=CORRECTED)


@pytest.mark.parametrize("name", COMMANDS["reports"])
@of_36e8b51
def test_compare_and_diagnose_give_the_stored_numbers(gd2po, name):
    gd2po(*COMMANDS["reports"][name].split(), "--output_dir", "report")
    expected = f"expected/{name}/summary.json"
    assert_holds_all_of("report/summary.json", expected, but=["findings", "notes", *CORRECTED], may_differ=RESCALED)
    for now, then in zip(read("report/summary.json").get("runs", ()), read(expected).get("runs", ()), strict=True):
        assert (now["means_within_bounds"], now["meets_bounds"]) == (then["meets_bounds"], False)


@of_8cfaecc
def test_nothing_that_8cfaecc_offered_is_gone():
    gone = no_longer_offered(THIRD_COMMANDS["surface"])
    allowed = r"\.has_bound\b| verdict/start/"  # no page showed the first, and docs/upgrading.md has the second
    assert [line for line in gone if not re.search(rf"curves\.png$|{allowed}", line)] == []


@pytest.mark.parametrize("recipe", ["slices.yaml", "stopped/slices/gd2po_recipe.yaml"])
@of_8cfaecc
def test_a_stopped_run_with_slices_and_start_ends_with_the_releases_weights_and_verdict(gd2po, warned, recipe):
    run, unbroken, weights = Path("stopped/slices"), Path("finished/slices"), "adapter_model.safetensors"
    stopped, last = load_file(run / "checkpoint-4" / weights), load_file(unbroken / weights)
    assert max((last[key] - stopped[key]).abs().max() for key in last) > 1e-3
    gd2po("train", "--config", recipe)
    assert_same_weights(run / weights, unbroken / weights)
    assert_holds_all_of(run / "verdict.json", unbroken / "verdict.json", but=["weights", "notes"])
    assert warned() == ["The settings differ from those of checkpoint-4: target_keep_fraction was 0.75 and is now 1.0."]


@of_8cfaecc
def test_a_finished_run_keeps_its_pass(gd2po):
    stored = Path("finished/slices/verdict.json").read_bytes()
    gd2po("train", "--config", "slices.yaml", "--output_dir", "finished/slices")
    assert Path("finished/slices/verdict.json").read_bytes() == stored


@of_8cfaecc
def test_a_verdicts_completions_are_used_again_for_the_same_verdict(gd2po, caplog):
    gd2po(*THIRD_COMMANDS["verify"].split(), "--output_dir", "finished/verdict")
    assert caplog.text.count("40 of 40 completions are already in") == 2
    for file in ("verdict.json", "scores.jsonl", "metrics.json"):
        assert_holds_all_of(f"finished/verdict/{file}", THIRD / "finished/verdict" / file, but=["notes", "weights"])
    assert not read("finished/verdict/verdict.json")["key"]["model"]  # they may be of other files, so it opens no gate


@pytest.mark.parametrize("folder", ["finished/merged", "another"])
@of_8cfaecc
def test_a_stored_verdict_is_made_anew_on_the_merged_model(gd2po, folder):
    assert "PASS" in gd2po(*THIRD_COMMANDS["merge"].split(), "--verdict", "finished/verdict", "--output_dir", folder)
    assert_same_weights(f"{folder}/model.safetensors", THIRD / "finished/merged/model.safetensors")
    now, then = (read_verdict(Path(place, "verdict.json")) for place in (folder, THIRD / "finished/merged"))
    assert then.passed and {each.stated for each in now.results} == {each.stated for each in then.results}
    assert now.key.model["files"] == hash_model(Path(folder))


@pytest.mark.parametrize("name", THIRD_COMMANDS["reports"])
@of_8cfaecc
def test_compare_gives_the_stored_numbers_for_slices(gd2po, name):
    gd2po(*THIRD_COMMANDS["reports"][name].split(), "--output_dir", "report")
    assert_holds_all_of("report/summary.json", f"expected/{name}/summary.json", but=["findings", "notes"])


@of_8cfaecc
def test_a_pass_that_had_no_range_opens_as_undecided(gd2po, capsys):
    for folder in ("finished/no_range", "finished/no_range_verdict"):
        verdict = read_verdict(Path(folder, "verdict.json"))
        stored = read(Path(folder, "verdict.json"))
        assert [entry["mean"] for entry in verdict.bounds] == [entry["mean"] for entry in stored["bounds"]]
        assert stored["verdict"] == "pass" and {entry["verdict"] for entry in verdict.bounds} == {"undecided"}
        gd2po("compare", folder, "--output_dir", "report")
        assert not read("report/summary.json")["runs"][0]["meets_bounds"]
    assert main(["train", "--config", "no_range.yaml", "--output_dir", "finished/no_range"]) == 4
    assert main(["merge", "finished/no_range", "--output_dir", "merged", "--push_to_hub"]) == 4
    assert "has no range" in Path("merged/README.md").read_text(encoding="utf-8")
    assert "This was stored as PASS" in read_verdict(Path("finished/no_range/verdict.json")).notes[-1]
