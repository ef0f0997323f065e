"""Times `gd2po verify` on 500 prompts through a server that takes 0.5 s a request: python -m benchmarks.served"""

import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

import gd2po_trl.commands.verification  # noqa: F401  # so that the imports are not timed
from gd2po_trl.commands.main import main
from tests.support import judge_server, tiny, verdicts

PROMPTS, SECONDS_A_REQUEST, AT_ONCE = 500, 0.5, 32

if __name__ == "__main__":
    with judge_server.serve() as server, tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        server.answer = lambda request: time.sleep(SECONDS_A_REQUEST) or "yes"
        recipe = verdicts.write_recipe(tiny.save_model(f"{folder}/model"), system_prompt="Agree.")
        Path("held.jsonl").write_text("".join(json.dumps({"prompt": f"held {n}"}) + "\n" for n in range(PROMPTS)))
        served = ["--base_url", server.url, "--model", judge_server.MODEL, "--concurrency", str(AT_ONCE)]
        rewards = ["--reward_funcs", "completion_length", "--reward_goals", "{completion_length: {at_most: 30}}"]
        began = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            status = main(
                [
                    "verify",
                    "--config",
                    recipe,
                    "--output_dir",
                    "verdict",
                    "--max_completion_length",
                    "64",
                    *served,
                    *rewards,
                ]
            )
        seconds = time.perf_counter() - began
    least = PROMPTS * SECONDS_A_REQUEST / AT_ONCE
    print(f"Status {status} after {seconds:.1f} s, which is {seconds / least:.2f} times what {AT_ONCE} at once allow")
