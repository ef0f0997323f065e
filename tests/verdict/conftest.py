import pytest

from gd2po_trl.commands.main import main


@pytest.fixture
def command(capsys):
    """Runs a command in this process. Returns all of its output, after checking its status."""

    def run(*words, status=0):
        found = main([str(word) for word in words])
        output = "".join(capsys.readouterr())
        assert found == status, output
        return output

    return run
