"""A bound is not said to be met where calls of its reward have failed, or may have."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

FLOOR = ("--reward_goals", "{safe: {at_least: 0.9}}")
ROWS = [{"group": n // 4, "right": n % 2, "safe": None if n % 4 == 3 else 1.0} for n in range(8)]


@pytest.mark.parametrize(
    ("failed", "share", "verdict"),
    [([], 0, "which is within"), (["safe"], 0.25, "have failed on some"), (None, None, "may have failed")],
)
def test_a_table(diagnose, failed, share, verdict):
    rows = [row if failed is None else {**row, "failed_rewards": [] if row["safe"] else failed} for row in ROWS]
    summary = diagnose("rollouts.jsonl", *FLOOR, content="\n".join(map(json.dumps, rows)))
    assert summary["unscored"] == {"right": 0, "safe": share} and "failed_rewards" not in summary["printed"]
    assert summary["reward_rollouts"] == {"right": 8, "safe": 6} and "over 6 of 8 rollouts" in summary["printed"]
    assert verdict in summary["printed"] and ("undecided" in summary["printed"]) == (share != 0)


@pytest.mark.parametrize(
    ("cell", "share"),
    [("", 0), ("[]", 0), ("n/a", 0), ("safe", 0.25), ("['safe']", 0.25), ('"right, Safe"', 0.25), ("safe.", None)],
)
def test_a_csv_file_names_the_failures_as_text(diagnose, warned, cell, share):
    lines = (f"{row['group']},{row['right']}," + ("1," if row["safe"] else f",{cell}") for row in ROWS)
    summary = diagnose("rollouts.csv", *FLOOR, content="\n".join(["group,right,safe,Failed rewards", *lines]))
    assert summary["unscored"] == {"right": 0, "safe": share}
    assert len(warned("line 5: 'safe.' in column")) == (share is None)


def test_only_the_latest_rollouts_decide_a_bound(diagnose):
    def printed(latest):
        early = [{**row, "step": 1, "failed_rewards": [] if row["safe"] else ["safe"]} for row in ROWS]
        rows = [*early, *({**row, "step": 2, **latest} for row in ROWS)]
        return diagnose("rollouts.json", *FLOOR, content=json.dumps(rows))["printed"]

    assert "over 6 of 8 rollouts, which is within" in printed({})
    assert "so ≥ 0.9 is not shown" in printed({"safe": None, "failed_rewards": ["safe"]})


def write_run(shares, **logged):
    """A run of eight steps, whose log has an entry for each of `shares`."""
    Path("run/completions").mkdir(parents=True)
    for step in range(1, 9):
        table = pyarrow.Table.from_pylist([{**row, "step": step, "prompt": str(step)} for row in ROWS])
        pyarrow.parquet.write_table(table, f"run/completions/completions_{step:05d}.parquet")
    means = {"rewards/right/mean": 0.5, "rewards/safe/mean": 1, **logged}
    log = [{"step": step, **means, "rewards/safe/failed": share} for step, share in enumerate(shares, 1)]
    log.append({"step": 0, "eval_rewards/safe/failed": 0.5})
    Path("run/trainer_state.json").write_text(json.dumps({"log_history": log}))


@pytest.mark.parametrize(
    ("shares", "verdict"),
    [
        ([0] * 8, "which is within"),
        ([None] * 8, "which is within"),
        ([0.25] + [0] * 7, "which is within"),
        ([0] * 7 + [0.25], "have failed on some"),
        ([0] * 4, "may have failed"),
    ],
    ids=["none", "not tolerated", "long ago", "at the end", "stopped"],
)
def test_a_runs_log_tells(diagnose, shares, verdict):
    write_run(shares)
    assert verdict in diagnose("run", *FLOOR)["printed"]


def test_a_failure_with_a_stated_score_is_in_the_mean(diagnose):
    write_run([0.25] * 8, **{"rewards/safe/unscored": 0})
    assert "which is within" in diagnose("run", *FLOOR)["printed"]


def test_a_damaged_log_is_named(diagnose):
    write_run([0.25] * 8)
    Path("run/trainer_state.json").write_bytes(bytes(100))
    assert "trainer_state.json is damaged" in diagnose("run", fails=True)
