"""Run folders with chosen numbers, in the files that a trainer writes."""

import json
from pathlib import Path
from statistics import fmean

from gd2po_trl.commands.main import main


def run(name, seed=1, prompts=None, sets=("eval",), state=None, settings=None, **scores):
    """Each of `scores` is a reward's values, one a prompt, or one number for all of eight prompts."""
    scores = {key: values if isinstance(values, list) else [values] * 8 for key, values in scores.items()}
    folder = Path(name)
    (folder / "held_out").mkdir(parents=True)
    means = {f"rewards/{key}/mean": fmean(v for v in values if v is not None) for key, values in scores.items()}
    spent = {"gd2po/generated_tokens": 100, "gd2po/update_tokens": 30, "step_time": 2}
    log = [{"step": step, "num_tokens": 200 * step, **spent, **means} for step in (5, 10)]
    for prefix in sets:
        log.append({"step": 10, f"{prefix}_runtime": 1, **{f"{prefix}_{key}": mean for key, mean in means.items()}})
        digests = prompts or [f"{prefix}{index}" for index in range(len(next(iter(scores.values()))))]
        ranges = {key: (0, 1) for key, values in scores.items() if all(0 <= (value or 0) <= 1 for value in values)}
        stored = {"prompts": digests, "rewards": scores, "ranges": ranges}
        (folder / f"held_out/{prefix}_00010.json").write_text(json.dumps(stored))
    content = {"global_step": 10, "max_steps": 10, "log_history": log} | (state or {})
    (folder / "trainer_state.json").write_text(json.dumps(content, sort_keys=True))
    given = {"seed": seed, "output_dir": name, "rewards": [f"{key}: f" for key in scores], **(settings or {})}
    (folder / "gd2po_settings.json").write_text(json.dumps({"format_version": 1, "settings": given}))
    return name


def compare(*words):
    assert main(["compare", *map(str, words), "--output_dir", "report"]) == 0
    return json.loads(Path("report/summary.json").read_text())


def said(summary):
    return " ".join([*summary["findings"], *summary["notes"]])


def gap(summary, reward, index=0):
    (of_set,) = summary["differences"][index]["rewards"].values()
    return of_set[reward]
