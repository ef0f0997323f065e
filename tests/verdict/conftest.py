import pytest

from gd2po_trl.commands.main import main
from tests.support import hub_server
from tests.support.verdicts import as_in_a_new_process


@pytest.fixture
def command(capsys):
    """Runs a command in this process. Returns all of its output, after checking its status."""

    def run(*words, status=0):
        with as_in_a_new_process():
            found = main([str(word) for word in words])
        output = "".join(capsys.readouterr())
        assert status in (found, None), output
        return output

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in Hub. This process uploads to it, and one that is started with its `env` also downloads from it."""
    with hub_server.serve() as server:
        server.env = server.client_environment(tmp_path / "home") | {"HF_TOKEN": hub_server.WRITE_TOKEN}
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # a client that keeps its endpoint
        monkeypatch.setenv("HF_TOKEN", hub_server.WRITE_TOKEN)
        yield server
