"""Our parts of a model card: how to run the model as it was verified, and the rewards, goals and verdict."""

import html
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import transformers
from huggingface_hub import EvalResult, ModelCard

from gd2po_trl.advantages.options import ESTIMATOR_FIELDS
from gd2po_trl.common.credentials import redact_text
from gd2po_trl.config import SharedConfig
from gd2po_trl.evaluation.key import generation_settings
from gd2po_trl.evaluation.verdict import NOT_HELD_OUT, Verdict
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.recipe.files import SAVED_RECIPE
from gd2po_trl.reporting.bounds import remarks, statement, verdict_table
from gd2po_trl.reporting.history import Results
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
_QUICK_START_HEADING = "## Quick start"
_NOT_FOR_THE_SNIPPET = {
    "seed",
    "is_chat",
    "chat_template",
    "chat_template_kwargs",
    "max_prompt_length",
    "overlong_prompts",
}
_OUR_RESULTS = "held-out mean"  # marks them in the `model-index`
_GOALS_HEADING = "### Goals"
_TRLS_NEXT_HEADING = "### Framework versions"
_MARKUP = re.compile(r"[|\[\]*`\\~]|(?<![^\W_])_|_(?![^\W_])|#$")  # inside a word, _ is no markup
_FINAL_METRIC = re.compile(r"(^|_)(rewards/.+/mean|gd2po/(conflict_rate|keep_fraction))$")


class Usage(NamedTuple):
    """What the card's snippet needs to run a model as its verdict has."""

    name: str  # on the Hub
    decoding: Mapping[str, Any]  # that part of a `Key`
    system_prompt: str | None
    options: Mapping[str, Any]  # for loading it, or an adapter's base
    base: str | None = None  # of an adapter
    base_class: str = ""


def write_quick_start(card: Path, usage: Usage) -> None:
    card.write_text(_with_quick_start(card.read_text(encoding="utf-8"), usage), encoding="utf-8")


def _with_quick_start(text: str, usage: Usage) -> str:
    parts = [_QUICK_START_HEADING]
    if usage.system_prompt:
        quoted = "\n".join(f"    {line}" for line in redact_text(usage.system_prompt).splitlines())
        parts += ["The model needs this system prompt:", quoted]
    parts.append(f"```python\n{_snippet(usage)}\n```")
    needs = {"chat_template_kwargs": "these options of its chat template", "stop_strings": "its tokenizer, to stop"}
    if needed := [text for name, text in needs.items() if name in usage.decoding]:
        parts.append(f"Each call needs {' and '.join(needed)}, as above.")
    if lacking := sorted(usage.decoding.keys() - generation_settings(usage.decoding).keys() - _NOT_FOR_THE_SNIPPET):
        parts.append(f"This snippet lacks these parts of the run: {_as_text(', '.join(lacking))}.")
    earlier = re.search(rf"(?ms)^{_QUICK_START_HEADING}$.*?(?=^## |^### |\Z)", text)
    start, end = earlier.span() if earlier else (len(text), len(text))
    return "\n\n".join([text[:start].rstrip(), *parts, text[end:]])


def _snippet(usage: Usage) -> str:
    def keywords(values: Mapping[str, Any]) -> str:
        return "".join(f", {name}={value!r}" for name, value in values.items() if name.isidentifier())

    name, settings = json.dumps(usage.name), {}
    options = keywords({**usage.options, "device_map": "auto"})
    if usage.base is None:
        imports = ["from transformers import pipeline"]
        loads = [f'generator = pipeline("text-generation", model={name}{options})']
    else:
        loader = usage.base_class if hasattr(transformers, usage.base_class) else "AutoModelForCausalLM"
        base = json.dumps(Path(usage.base).name if Path(usage.base).is_dir() else usage.base)
        imports = ["from peft import PeftModel", f"from transformers import {loader}, pipeline"]
        loads = [
            f"base = {loader}.from_pretrained({base}{options})",
            f'generator = pipeline("text-generation", model=PeftModel.from_pretrained(base, {name}), tokenizer={name})',
        ]
        settings = generation_settings(usage.decoding)  # an adapter's folder cannot hold them
    if template_options := usage.decoding.get("chat_template_kwargs"):
        settings["tokenizer_encode_kwargs"] = template_options
    call = keywords(settings) + ", tokenizer=generator.tokenizer" * ("stop_strings" in usage.decoding)
    system = f'{{"role": "system", "content": {redact_text(usage.system_prompt)!r}}}, ' if usage.system_prompt else ""
    prompt = f'[{system}{{"role": "user", "content": question}}]' if usage.decoding.get("is_chat", True) else "question"
    runs = [f"output = generator({prompt}{call}, return_full_text=False)[0]", 'print(output["generated_text"])']
    return "\n".join([*imports, "", 'question = "Your prompt goes here."', *loads, *runs])


def add_method_section(
    card: Path,
    args: SharedConfig,
    origins: Mapping[str, Origin],
    weights: list[float],
    results: Results,
    verdict: Verdict | None,
) -> None:
    """Add the rewards, goals, filter settings and final metrics to the card that TRL has written."""
    goals = parse_goals(args.reward_goals)
    rewards = [(name, origins[name], _weight(goals, name, each)) for name, each in zip(origins, weights, strict=True)]
    settings = (*ESTIMATOR_FIELDS, "multi_objective_aggregation", "num_generations", "loss_type", "beta")
    final = {
        name: (value, entry["step"])
        for entry in results.history
        for name, value in entry.items()
        if _FINAL_METRIC.search(name) and value is not None
    }
    parts = [
        "### Rewards",
        _table(["Reward", "Source", "Weight"], rewards),
        *(_verdict_section(verdict) if verdict else _goals_section(results)),
        "### Conflict filter",
        f"The whole configuration is in `{SAVED_RECIPE}`.",
        _table(["Setting", "Value"], [(name, getattr(args, name)) for name in settings if hasattr(args, name)]),
    ]
    if final:
        rows = [(name, f"{value:.4g}", step) for name, (value, step) in final.items()]
        parts += ["### Final metrics", _table(["Metric", "Value", "Step"], rows)]
    before, heading, after = card.read_text(encoding="utf-8").partition(_TRLS_NEXT_HEADING)
    card.write_text(before + "\n\n".join([*parts, heading]) + after, encoding="utf-8")
    if verdict:
        with_results = ModelCard(card.read_text(encoding="utf-8"))
        _index_results(with_results, verdict)
        with_results.save(card)


def _index_results(card: ModelCard, verdict: Verdict | None) -> None:
    """Put the verdict's held-out means into the card's `model-index`, in place of those of any earlier verdict."""
    results = [each for each in card.data.get("eval_results") or () if each.metric_config != _OUR_RESULTS]
    trained_on = {each.set for each in verdict.results if each.doubt == NOT_HELD_OUT} if verdict else ()
    results += [
        EvalResult(
            "text-generation", name, name, reward, float(f"{mean:.4g}"), metric_name=reward, metric_config=_OUR_RESULTS
        )
        for name, means in (verdict.means if verdict else {}).items()
        for reward, mean in means.items()
        if mean is not None and name not in trained_on
    ]
    card.data["eval_results"] = results or None


def mend_names(card: Path, model_name: str, base: str) -> None:
    """Make text of the name in the title of the card that TRL has written, and fill in where it has put "None"."""
    text = card.read_text(encoding="utf-8")
    text = text.replace(f"\n# Model Card for {model_name}", f"\n# Model Card for {_as_text(model_name)}", 1)
    for link in ("[None](https://huggingface.co/None)", "[](https://huggingface.co/)"):
        text = text.replace(link, _local_base(base), 1)
    card.write_text(text, encoding="utf-8")


def is_generated(card: Path) -> bool:
    """Whether a trainer has written this card, and not a person."""
    return b"generated_from_trainer" in card.read_bytes()


def write_card_of_merged(folder: Path, source: Path | None, base: str, usage: Usage, verdict: Verdict | None) -> None:
    """Write a merged model's card from `source`, if any. Of goals it says only what `verdict` does."""
    name = usage.name.split("/")[-1]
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
    text = re.sub(r"(?m)^# Model Card for .*", lambda _: f"# Model Card for {_as_text(name)}", card.text, count=1)
    text = _with_quick_start(text, usage)
    earlier = re.search(rf"(?ms)^{_GOALS_HEADING}$.*?(?=^#+ |\Z)", text)
    later = re.search(rf"(?m)^(?=(### Conflict filter|{_TRLS_NEXT_HEADING})$)", text)
    start, end = place.span() if (place := earlier or later) else (len(text), len(text))
    section = "".join(f"{part}\n\n" for part in _verdict_section(verdict)) if verdict else ""
    card.text = f"{text[:start].rstrip()}\n\n{section}{text[end:]}"
    _index_results(card, verdict)
    card.save(folder / MODEL_CARD)


def _goals_section(results: Results) -> list[str]:
    header, rows, *_ = results.table
    return [_GOALS_HEADING, _table(header, rows), *map(_as_paragraph, results.remarks)] if rows else []


def _verdict_section(verdict: Verdict) -> list[str]:
    table = verdict_table(verdict)
    scope = f"{table.caption} The verdict holds for those settings, and for prompts like the held-out ones."
    paragraphs = map(_as_paragraph, [scope, *remarks(verdict)])
    return [_GOALS_HEADING, _as_text(statement(verdict)), _table(table.header, table.rows), *paragraphs]


def _local_base(base: str) -> str:
    """Only its folder's name, since the card may be published."""
    return f"the local model {_as_text(Path(base).name)}" if base else "a local model"


def _as_paragraph(text: str) -> str:
    return re.sub(r"^[#>+-]", r"\\\g<0>", _as_text(text))  # it may begin with a reward's name


def _weight(goals: Mapping[str, Goal], reward: str, weight: float) -> str:
    if (goal := goals.get(reward)) is None:
        return f"{weight:g}"
    schedule = ", ".join(f"{value:g} at step {step}" for step, value in goal.schedule.items())
    conditions = [f"{name} > 0" if least is None else f"{name} ≥ {least:g}" for name, least in goal.only_if.items()]
    size = schedule or f"{weight:g}" if goal.is_maximized else "set by its bound"
    is_steered = any(other.bounds and other.train and other.reward == reward for other in goals.values())
    if not (goal.is_maximized or is_steered):
        return "none: it is only judged"
    if goal.is_maximized and is_steered:
        size += ", and what its bound adds"
    return f"{size}, only if {' and '.join(conditions)}" if conditions else size


def _table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    titles = [str(name).capitalize() for name in header]
    lines = [titles, ["---"] * len(titles), *([_as_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _as_text(value: object) -> str:
    """`value` on one line, with HTML and Markdown escaped."""
    return _MARKUP.sub(r"\\\g<0>", html.escape(" ".join(str(value).split()), quote=False))
