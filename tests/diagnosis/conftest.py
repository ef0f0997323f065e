import json
from pathlib import Path

import pytest


@pytest.fixture
def diagnose(gd2po):
    def run(source, *flags, content=None, fails=False):
        if content is not None:
            Path(source).write_bytes(content if isinstance(content, bytes) else content.encode())
        output = gd2po("diagnose", source, *flags, "--output_dir", "report", fails=fails)
        return output if fails else json.loads(Path("report/summary.json").read_text()) | {"printed": output}

    return run
