import json
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _charts_only_where_asked_for(request, monkeypatch):
    """Rendering them takes longer than all the rest of a report."""
    if not request.node.get_closest_marker("draws_curves"):
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture
def diagnose(gd2po):
    def run(source, *flags, content=None, fails=False):
        if content is not None:
            Path(source).write_bytes(content if isinstance(content, bytes) else content.encode())
        output = gd2po("diagnose", source, *flags, "--output_dir", "report", fails=fails)
        return output if fails else json.loads(Path("report/summary.json").read_text()) | {"printed": output}

    return run
