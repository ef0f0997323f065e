import json
import os
from pathlib import Path

import pytest

from gd2po_trl.evaluation import api_bank
from gd2po_trl.evaluation.decoding import Decoder
from tests.support import tiny

REAL_DATA = Path(os.environ.get("API_BANK", "API-Bank")).absolute()
ANSWER = {"name": "f", "parameters": {"x": "1"}}
SIZES = {1: 4, 2: 1, 3: 3}


def calling(*lines, thought="t"):
    return f"<think>{thought}</think>\n<tool_call>\n" + "\n".join(map(json.dumps, lines)) + "\n</tool_call>"


@pytest.fixture
def data():
    for level, size in SIZES.items():
        rows = [
            {"system": "s", "user": "u" * (level + 3 * n), "answer": [ANSWER] if level % 2 else ANSWER}
            for n in range(size)
        ]
        Path(f"level-{level}-api_processed.json").write_text(json.dumps(rows))
    return "."


def evaluate(gd2po, data, completions, **options):
    lines = (json.dumps({"level": level, "index": index, "completion": text}) for level, index, text in completions)
    Path("given.jsonl").write_text("\n".join(lines))
    output = gd2po("eval", "api-bank", "--data", data, "--completions", "given.jsonl", "--output_dir", "out", **options)
    return output if options else json.loads(Path("out/metrics.json").read_text())


@pytest.mark.parametrize(
    ("completion", "correct", "well_formed"),
    [
        (calling(ANSWER), True, True),
        (calling("junk", {"name": "g", "parameters": {}}, ANSWER) + "<response>r</response>", True, True),
        (calling({"x": "1"}), True, True),
        (calling(ANSWER | {"name": "g"}), False, True),
        (calling(ANSWER | {"parameters": {"x": 1}}), False, True),
        (calling({}) + calling(ANSWER), False, False),
        (calling(ANSWER).partition("\n")[2], True, False),
        ("<response>r</response>" + calling(ANSWER), True, False),
        (calling(ANSWER).removesuffix("</tool_call>"), False, False),
        ("so <think></think> and <response></response>", False, True),
        ("<think>t</think>", False, False),
    ],
)
def test_scoring(completion, correct, well_formed):
    assert (api_bank.is_correct(completion, ANSWER), api_bank.is_well_formed(completion)) == (correct, well_formed)


def test_means_are_over_rows_not_levels(gd2po, data):
    right, wrong = calling(ANSWER, thought="word " * 256), "<think>" + "word " * 99
    metrics = evaluate(gd2po, data, [(lv, n, right if lv == 1 else wrong) for lv in SIZES for n in range(SIZES[lv])])
    assert [metrics[key] for key in ("format_version", "rows", "accuracy", "format", "length")] == [
        2,
        8,
        0.5,
        0.5,
        0.25,
    ]
    assert [level["accuracy"] for level in metrics["by_level"].values()] == [1, 0, 0]
    assert metrics["intervals"]["accuracy"] == pytest.approx([0.2152, 0.7848], abs=1e-4)


def test_missing_repeated_and_unknown_rows_are_named(gd2po, data):
    rows = [(level, index, "") for level in SIZES for index in range(SIZES[level])]
    error = evaluate(gd2po, data, [*rows[1:], rows[4], (3, 3, "")], fails=True)
    assert (
        "1 missing: level 1 index 0. 1 repeated: level 2 index 0. "
        "1 not in the data (index counts from 0): level 3 index 3" in error
    )


@pytest.mark.parametrize(
    ("folder", "rows", "in_level_one"),
    [
        (Path(__file__).parents[1] / "reference/api_bank", 6, 3),
        pytest.param(REAL_DATA, 597, 399, marks=pytest.mark.skipif(not REAL_DATA.is_dir(), reason="set API_BANK")),
    ],
    ids=["made up", "real"],
)
def test_the_answers_score_in_full_and_spoilt_ones_do_not(gd2po, folder, rows, in_level_one):
    answers = {row: question.answer for row, question in api_bank.load_questions(folder).items()}
    metrics = evaluate(gd2po, folder, [(*row, calling(answer)) for row, answer in answers.items()])
    assert (metrics["rows"], metrics["accuracy"], metrics["format"]) == (rows, 1, 1)
    spoil = {1: {}, 2: {"name": "Other"}, 3: {"parameters": {"other": 1}}}
    metrics = evaluate(gd2po, folder, [(*row, calling(answer | spoil[row[0]])) for row, answer in answers.items()])
    assert (metrics["accuracy"], metrics["format"]) == (in_level_one / rows, 1)


def test_a_stopped_run_goes_on_and_another_model_is_refused(gd2po, data, model, tmp_path, monkeypatch):
    def run(folder, *flags, name=model, **options):
        common = ["--data", data, "--model", name, "--max_new_tokens", 6, "--output_dir", folder]
        output = gd2po("eval", "api-bank", *common, *flags, **options)
        return output if options else sorted(Path(folder, "completions.jsonl").read_text().splitlines())

    one_by_one = run("whole", "--batch_size", 1)
    assert len(one_by_one) == 8 and json.loads(one_by_one[0]).keys() == {"level", "index", "completion"}
    assert len(run("stopped", "--limit", 1)) == 3
    with Path("stopped/completions.jsonl").open("a") as file:
        file.write('{"level": 1, "ind')
    asked, decode = [], Decoder.decode
    monkeypatch.setattr(
        Decoder, "decode", lambda self, prompts, *more: asked.append(len(prompts)) or decode(self, prompts, *more)
    )
    assert run("stopped") == one_by_one and asked == [5]
    gd2po("eval", "api-bank", "--data", data, "--completions", "stopped/completions.jsonl", "--output_dir", "again")
    again, whole = (json.loads(Path(name, "metrics.json").read_text()) for name in ("again", "whole"))
    assert again | {"decoding": "greedy", "model": model} == whole
    assert Path("again/scores.jsonl").read_text() == Path("whole/scores.jsonl").read_text()
    assert "differs in: model" in run("stopped", name=tiny.save_model(tmp_path / "other", "qwen3"), fails=True)
