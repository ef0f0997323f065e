"""The GD²PO section of a model card."""

import html
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gd2po_trl.advantages.options import ESTIMATOR_FIELDS
from gd2po_trl.goals.language import Goal, parse_goals
from gd2po_trl.recipe.files import SAVED_RECIPE
from gd2po_trl.reporting.history import STANDING_HEADER, StandingRow, reasons_for_misses
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.shared_config import SharedConfig

PAPER = {
    "title": "GD²PO: Mitigating Multi-Reward Conflicts via Group-Dynamic reward-Decoupled Policy Optimization",
    "id": "2606.16771",
    "citation": (
        "@article{liu2026gd2po,\n"
        "    title  = {{GD$^2$PO: Mitigating Multi-Reward Conflicts via Group-Dynamic reward-Decoupled Policy "
        "Optimization}},\n"
        "    author = {Liu and others},\n"
        "    year   = 2026,\n"
        "    eprint = {arXiv:2606.16771},\n"
        "}"
    ),
}
_TRLS_NEXT_HEADING = "### Framework versions"
_FINAL_METRIC = re.compile(r"(^|_)(rewards/.+/mean|gd2po/(conflict_rate|keep_fraction))$")


def add_method_section(
    card: Path,
    args: SharedConfig,
    history: list[dict[str, Any]],
    origins: Mapping[str, Origin],
    weights: list[float],
    standings: Sequence[StandingRow],
) -> None:
    """Add the rewards, goals, filter settings and final metrics to the card that TRL has written."""
    described = zip(origins, origins.values(), weights, strict=True)
    goals = parse_goals(args.reward_goals)
    results = [standing.cells() for standing in standings]
    settings = (*ESTIMATOR_FIELDS, "multi_objective_aggregation", "num_generations", "loss_type", "beta")
    final = {
        name: (value, entry["step"])
        for entry in history
        for name, value in entry.items()
        if _FINAL_METRIC.search(name) and value is not None
    }
    parts = [
        "### Rewards",
        _table(
            ["Reward", "Source", "Weight"],
            [(name, origin, _weight(goals.get(name), w)) for name, origin, w in described],
        ),
        *(["### Goals", _table([name.capitalize() for name in STANDING_HEADER], results)] if results else []),
        *map(_as_text, reasons_for_misses(standings)),
        "### Conflict filter",
        f"The whole configuration is in `{SAVED_RECIPE}`.",
        _table(["Setting", "Value"], [(name, getattr(args, name)) for name in settings if hasattr(args, name)]),
    ]
    if final:
        rows = [(name, f"{value:.4g}", step) for name, (value, step) in final.items()]
        parts += ["### Final metrics", _table(["Metric", "Value", "Step"], rows)]
    before, heading, after = card.read_text(encoding="utf-8").partition(_TRLS_NEXT_HEADING)
    card.write_text(before + "\n\n".join([*parts, heading]) + after, encoding="utf-8")


def escape_title(card: Path, model_name: str) -> None:
    """Make text of the model's name in the title of the card that TRL has written. It may be any folder's name."""
    name = re.sub(r"~|(?<![^\W_])_|_(?![^\W_])|#$", r"\\\g<0>", _as_text(model_name))  # inside a word, _ is no markup
    text = card.read_text(encoding="utf-8")
    card.write_text(text.replace(f"\n# Model Card for {model_name}", f"\n# Model Card for {name}", 1), encoding="utf-8")


def _weight(goal: Goal | None, weight: float) -> str:
    if goal is None:
        return f"{weight:g}"
    schedule = ", ".join(f"{value:g} at step {step}" for step, value in goal.schedule.items())
    conditions = [f"{name} > 0" if least is None else f"{name} ≥ {least:g}" for name, least in goal.only_if.items()]
    size = "set by its bound" if goal.bounds else schedule or f"{weight:g}"
    return f"{size}, only if {' and '.join(conditions)}" if conditions else size


def _table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [header, ["---"] * len(header), *([_as_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _as_text(cell: object) -> str:
    return re.sub(r"([|\[\]*`\\])", r"\\\1", html.escape(" ".join(str(cell).split()), quote=False))
