"""See `processes.commands`."""

import contextlib
import io
import json
from pathlib import Path

from gd2po_trl.commands.main import main

results = []
for words in json.loads(Path("commands.json").read_text()):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        results.append((main(words), output.getvalue()))
Path("results.json").write_text(json.dumps(results))
