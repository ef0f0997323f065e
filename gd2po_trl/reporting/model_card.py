"""The GD²PO section of a model card."""

import html
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import ModelCard

from gd2po_trl.advantages.options import ESTIMATOR_FIELDS
from gd2po_trl.config import SharedConfig
from gd2po_trl.evaluation.verdict import Verdict
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.recipe.files import SAVED_RECIPE
from gd2po_trl.reporting.bounds import Before, BoundsTable, remarks, statement, verdict_table
from gd2po_trl.reporting.history import Results, means_before_training
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.runs.layout import MODEL_CARD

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
_GOALS_HEADING = "### Goals"
_TRLS_NEXT_HEADING = "### Framework versions"
_FINAL_METRIC = re.compile(r"(^|_)(rewards/.+/mean|gd2po/(conflict_rate|keep_fraction))$")


def add_method_section(
    card: Path,
    args: SharedConfig,
    origins: Mapping[str, Origin],
    weights: list[float],
    results: Results,
    verdict: Verdict | None,
) -> None:
    """Add the rewards, goals, filter settings and final metrics to the card that TRL has written."""
    described = zip(origins, origins.values(), weights, strict=True)
    goals = parse_goals(args.reward_goals)
    settings = (*ESTIMATOR_FIELDS, "multi_objective_aggregation", "num_generations", "loss_type", "beta")
    final = {
        name: (value, entry["step"])
        for entry in results.history
        for name, value in entry.items()
        if _FINAL_METRIC.search(name) and value is not None
    }
    parts = [
        "### Rewards",
        _table(
            ["Reward", "Source", "Weight"],
            [(name, origin, _weight(goals, name, w)) for name, origin, w in described],
        ),
        *(_verdict_section(verdict, means_before_training(results.history)) if verdict else _goals_section(results)),
        "### Conflict filter",
        f"The whole configuration is in `{SAVED_RECIPE}`.",
        _table(["Setting", "Value"], [(name, getattr(args, name)) for name in settings if hasattr(args, name)]),
    ]
    if final:
        rows = [(name, f"{value:.4g}", step) for name, (value, step) in final.items()]
        parts += ["### Final metrics", _table(["Metric", "Value", "Step"], rows)]
    before, heading, after = card.read_text(encoding="utf-8").partition(_TRLS_NEXT_HEADING)
    card.write_text(before + "\n\n".join([*parts, heading]) + after, encoding="utf-8")


def mend_names(card: Path, model_name: str, base: str) -> None:
    """Make text of the name in the title of the card that TRL has written, and fill in where it has put "None"."""
    text = card.read_text(encoding="utf-8")
    text = text.replace(f"\n# Model Card for {model_name}", f"\n# Model Card for {_name_as_text(model_name)}", 1)
    for link in ("[None](https://huggingface.co/None)", "[](https://huggingface.co/)"):
        text = text.replace(link, _local_base(base), 1)
    card.write_text(text.replace('model="None"', f"model={json.dumps(model_name)}", 1), encoding="utf-8")


def is_generated(card: Path) -> bool:
    """Whether a trainer has written this card, and not a person."""
    return b"generated_from_trainer" in card.read_bytes()


def write_card_of_merged(
    folder: Path, source: Path | None, base: str, repo: str | None, verdict: Verdict | None
) -> Path:
    """Write a merged model's card from `source`, if any. Of goals it says only what `verdict` does."""
    name = (repo or folder.absolute().name).split("/")[-1]
    is_local = Path(base).is_dir()
    if source:
        card = ModelCard(source.read_text(encoding="utf-8-sig", errors="replace"), ignore_metadata_errors=True)
    else:
        origin = _local_base(base) if is_local else f"[{_as_text(base)}](https://huggingface.co/{quote(base)})"
        card = ModelCard(f"---\ntags: [gd2po]\n---\n\n# Model Card for \n\nAn adapter, merged into {origin}.\n")
    metadata = {"library_name": "transformers", "model_name": name, "base_model": None if is_local else base}
    tags = [tag for tag in card.data.get("tags") or () if not str(tag).startswith("base_model:adapter:")]
    for key, value in (metadata | {"tags": tags}).items():
        card.data[key] = value
    text = re.sub(r"(?m)^# Model Card for .*", lambda _: f"# Model Card for {_name_as_text(name)}", card.text, count=1)
    text = re.sub(r'(?<=", model=)".*"(?=, device)', lambda _: json.dumps(repo or name), text, count=1)
    earlier = re.search(rf"(?ms)^{_GOALS_HEADING}$.*?(?=^#+ |\Z)", text)
    start, end = earlier.span() if earlier else (len(text), len(text))
    section = "".join(f"{part}\n\n" for part in _verdict_section(verdict, None)) if verdict else ""
    card.text = f"{text[:start].rstrip()}\n\n{section}{text[end:]}"
    card.save(path := folder / MODEL_CARD)
    return path


def _goals_section(results: Results) -> list[str]:
    return [_GOALS_HEADING, _bounds(results.table), *map(_as_paragraph, results.remarks)] if results.bounds else []


def _verdict_section(verdict: Verdict, before: Before | None) -> list[str]:
    table = verdict_table(verdict, before)
    scope = f"{table.caption} The verdict holds for those settings, and for prompts as in the recipe."
    return [
        _GOALS_HEADING,
        _as_text(statement(verdict)),
        _bounds(table),
        *map(_as_paragraph, [scope, *remarks(verdict)]),
    ]


def _bounds(table: BoundsTable) -> str:
    return _table([name.capitalize() for name in table.header], table.rows)


def _local_base(base: str) -> str:
    """Only its folder's name, since the card may be published."""
    return f"the local model {_name_as_text(Path(base).name)}" if base else "a local model"


def _name_as_text(name: str) -> str:
    return re.sub(r"~|(?<![^\W_])_|_(?![^\W_])|#$", r"\\\g<0>", _as_text(name))  # inside a word, _ is no markup


def _as_paragraph(text: str) -> str:
    return re.sub(r"^[#>+-]", r"\\\g<0>", _as_text(text))  # it may begin with a reward's name


def _weight(goals: Mapping[str, Goal], reward: str, weight: float) -> str:
    if (goal := goals.get(reward)) is None:
        return f"{weight:g}"
    schedule = ", ".join(f"{value:g} at step {step}" for step, value in goal.schedule.items())
    conditions = [f"{name} > 0" if least is None else f"{name} ≥ {least:g}" for name, least in goal.only_if.items()]
    size = schedule or f"{weight:g}" if goal.is_maximized else "set by its bound"
    if goal.is_maximized and any(other.bounds and other.reward == reward for other in goals.values()):
        size += ", and what its bound adds"
    return f"{size}, only if {' and '.join(conditions)}" if conditions else size


def _table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [header, ["---"] * len(header), *([_as_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _as_text(cell: object) -> str:
    return re.sub(r"([|\[\]*`\\])", r"\\\1", html.escape(" ".join(str(cell).split()), quote=False))
