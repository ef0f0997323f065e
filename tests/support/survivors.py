"""Finds the processes that a test has started and that are still alive."""

from contextlib import suppress
from pathlib import Path

import psutil


def survivors(before):
    """Of the descendants that are not in `before`, and of the processes whose ids name files in the working folder."""
    started = [process for process in psutil.Process().children(True) if process not in before]
    for path in Path().glob("[0-9]*"):
        with suppress(psutil.NoSuchProcess):
            started.append(psutil.Process(int(path.name)))
    for _ in range(100):
        if not (started := [process for process in started if _is_alive(process)]):
            break
        psutil.wait_procs(started, timeout=0.1)
    return started


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
