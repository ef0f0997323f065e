"""The data preparation and the grader of math_and_code.yaml. The grader is no sandbox."""

import re
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_SECONDS = 5  # a program that takes longer is wrong. The recipe's own timeout is for a grader that hangs


def from_mbpp(row: dict[str, Any]) -> dict[str, Any]:
    """The first test tells the model what to call its function."""
    return {
        "prompt": f"{row['text']}\nIt must pass this test: {row['test_list'][0]}",
        "checks": "\n".join([row["test_setup_code"], *row["test_list"]]),
    }


def passes(completions: list[Any], checks: list[str], **kwargs: Any) -> list[float]:
    return [float(_passes(turns[-1]["content"], tests)) for turns, tests in zip(completions, checks, strict=True)]


def _passes(reply: str, tests: str) -> bool:
    if not (blocks := re.findall(r"```python\n(.*?)```", reply, re.DOTALL)):
        return False
    mark = secrets.token_hex()  # so that exiting before the tests is no pass
    with tempfile.TemporaryDirectory() as folder:
        try:
            subprocess.run(
                [sys.executable, "-I", "-"],
                input=f"{blocks[-1]}\n{tests}\nopen({f'{folder}/{mark}'!r}, 'w')".encode(errors="replace"),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=folder,
                env={},  # without your keys
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return False
        return Path(folder, mark).exists()
