"""What only some stored files of format 1 have. tests/release opens each release's real folders."""

import json
from pathlib import Path

import numpy as np

from gd2po_trl.evaluation.scores import read_set
from gd2po_trl.runs.migrations import read_current


def stored(name, content):
    (path := Path(name)).parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"format_version": 1, **content}))
    return path


def test_a_disabled_wandb_run_is_no_run_to_go_on_with():
    assert read_current(stored("gd2po_checkpoint.json", {"wandb": {"id": "x", "project": "dummy"}}))["wandb"] is None


def test_a_prompts_failed_calls_keep_their_share_and_their_stated_score():
    # One of four calls has failed and got on_error's 0, and the others' mean is 0.8.
    content = {"prompts": ["a", "b"], "rewards": {"x": [0.6, None]}, "failed": {"x": [[0, 0.25, 0.8], [1, 1, None]]}}
    scores = read_set(stored("held_out/eval_00001.json", content))
    values, failed = scores.of("x")
    np.testing.assert_allclose(values, [[0, 0.8, 0.8, 0.8], [np.nan] * 4], atol=1e-12)
    assert failed.tolist() == [[True, False, False, False]] * 2 and list(scores.averaged) == ["x"]
