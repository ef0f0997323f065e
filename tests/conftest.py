import gc
import logging
import os

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")

import pytest
import torch

if torch.cuda.is_available():  # there, transformers downloads kernels from the Hub for each model that it loads
    os.environ.setdefault("USE_HUB_KERNELS", "NO")

from tests.support import judge_server, processes, tiny

torch.set_num_threads(1)  # tiny models gain nothing from more, and the tests run side by side


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny Llama."""
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def bounds_do_not_wait(monkeypatch):
    """Lift the cap of a run's first steps, which would hide the rest of the controller's rule."""
    monkeypatch.setattr("gd2po_trl.goals.main_skill.MainSkill.readiness", lambda *_: 1.0)


@pytest.fixture(scope="module", autouse=True)
def _spare_the_garbage_collector_the_libraries():
    """Each `train()` runs a full collection, and scanning the imported libraries would be half of a tiny run's time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _curves_only_where_asked_for(request, monkeypatch):
    """Drawing them takes longer than most of these runs."""
    if not request.node.get_closest_marker("draws_curves"):
        monkeypatch.setattr("gd2po_trl.shipping.shipper.plot_curves", lambda *_, **__: None)


@pytest.fixture(autouse=True)
def _no_trainer_process_in_the_fast_tier(request, monkeypatch):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(
            processes, "run", lambda *_, **__: pytest.fail("Mark a test that starts a process as slow.")
        )


@pytest.fixture
def warned(caplog):
    """Returns our warnings so far that hold a given text."""
    return lambda text="": [
        record.getMessage()
        for record in caplog.records
        if record.name == "gd2po_trl" and record.levelno >= logging.WARNING and text in record.getMessage()
    ]


@pytest.fixture
def server():
    """A judge's server."""
    with judge_server.serve() as running:
        yield running


@pytest.fixture
def gd2po(capsys):
    """Runs a command in this process. Returns its output, after checking whether it succeeded."""
    from gd2po_trl.commands.main import main

    def run(*words, fails=False):
        status = main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert status == int(fails), err
        return err if fails else out

    return run
