"""A file as people really save it reads like the clean one, or gets a message that names the place and the cause."""

import gzip
import json
from pathlib import Path

import pandas
import pytest

from gd2po_trl.common.messages import UserError
from gd2po_trl.data.prompt_formats import PromptOptions
from gd2po_trl.data.splits import Source, load_source

ROWS = [{"prompt": "Café, or tea?", "answer": "007"}, {"prompt": 'Say "hi"\ntwice; please', "answer": "1.50"}]
CSV = 'prompt,answer\n"Café, or tea?",007\n"Say ""hi""\ntwice; please",1.50\n'
SEMICOLONS = 'prompt;answer\nCafé, or tea?;007\n"Say ""hi""\ntwice; please";1.50\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
CHAT = [{"role": "user", "content": "hi"}]


def load(name, content, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(load_source(Source(name), "train", PromptOptions(**options)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", SEMICOLONS),
        ("a.csv", "sep=;\n" + SEMICOLONS),
        ("a.csv", "My prompts, March\n\n" + SEMICOLONS + ";\n\n"),
        ("a.csv", CSV.replace("007\n", "007,\n\n").replace("answer", "answer,")),
        ("a.csv", CSV.replace("007\n", "007\nprompt,answer\n")),
        ("a.csv", CSV.replace("prompt,", "prompt, ").replace('",', '", ')),
        ("a.csv", CSV.encode("cp1252")),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("a.tsv", 'prompt\tanswer\nCafé, or tea?\t007\n"Say ""hi""\ntwice; please"\t1.50'.encode("utf-16")),
        ("a.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n")),
        ("a.json", JSONL),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", json.dumps({"data": ROWS}, indent=2)),
        ("a.parquet", pandas.DataFrame(ROWS).to_parquet()),
    ],
    ids=lambda value: str(value)[:14],
)
def test_reads_like_the_clean_file(name, content):
    assert load(name, content) == ROWS


def test_column_names_in_another_case_and_a_lone_column():
    (row,) = load("a.csv", " Prompt ,Ground Truth\nhi,007\n")
    assert (row["prompt"], row["ground_truth"]) == ("hi", "007")
    assert load("b.csv", "prompt\none, two; three\n") == [{"prompt": "one, two; three"}]


@pytest.mark.parametrize("stored", [json.dumps(CHAT), repr(CHAT)])
def test_messages_stored_as_text(stored):
    assert load("a.csv", pandas.DataFrame({"prompt": [stored]}).to_csv(index=False)) == [{"prompt": CHAT}]


def test_other_columns_keep_their_values_and_types():
    rows = [
        {"prompt": "a", "answer": "007", "count": 1, "info": {"x": 1}, "huge": 10**18},
        {"prompt": "b", "answer": 7, "count": 2.5, "info": {"y": [None]}, "huge": None},
    ]
    assert json.dumps(load("a.json", json.dumps(rows))) == json.dumps(rows)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no rows"),
        ("a.jsonl", "\n", "no rows"),
        ("a.csv", "prompt,answer\n", r"no rows. Its columns: \['prompt', 'answer'\]"),
        ("a.parquet", pandas.DataFrame({"prompt": []}).to_parquet(), r"no rows. Its columns: \['prompt'\]"),
        (
            "a.csv",
            "promt,answer\nx,y\n",
            r"no 'prompt' column. Its columns: \['promt', 'answer'\]. Did you mean 'promt'",
        ),
        ("a.csv", "prompt,prompt\nx,y\n", "more than one column is named 'prompt'"),
        ("a.csv", "Prompt,PROMPT\nx,y\n", "any of which could be 'prompt'"),
        ("a.csv", CSV + "one, two,3\n", "line 5: 3 cells for the 2 columns"),
        ("a.csv", CSV + "one\n", "line 5: 1 cells"),
        ("a.csv", CSV + '"open,3\nmore,4\n', "line 5: unexpected end of data"),
        ("a.csv", CSV + ",3\n", "line 5: the prompt is empty"),
        ("a.csv", CSV.encode() + b"\x81,3\n", "is not text"),
        ("a.csv", CSV.encode("utf-16")[:-1], "line 2"),
        ("a.csv", b"PK\x03\x04" + bytes(range(256)), "is not text"),
        ("a.jsonl", JSONL + '{"prompt": \n', "line 3: not valid JSON"),
        ("a.jsonl", JSONL + "[" * 100_000, "line 3: JSON nested too deeply"),
        ("a.jsonl", JSONL + "3\n", "line 3: a row must be a JSON object"),
        ("a.jsonl", JSONL + '{"answer": "1"}\n', "line 3: the prompt is empty"),
        ("a.jsonl", JSONL + '{"prompt": 5}\n', "line 3: a prompt must be text or a list of messages"),
        ("a.jsonl", JSONL + json.dumps({"prompt": CHAT}), "line 3: some prompts are plain text"),
        ("a.jsonl", json.dumps({"prompt": [{"content": "x"}]}), "row 1: each message of a prompt needs a 'role'"),
        ("a.jsonl", json.dumps({"prompt": json.dumps(CHAT)[:-1]}), "row 1: the prompt begins like JSON"),
        ("a.parquet", "prompt\n", "as parquet"),
        ("a.xlsx", "prompt\n", "must end in one of"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_named_with_its_row(name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load(name, content)


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (
            {"prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "7"}},
            {},
            {"prompt": CHAT, "ground_truth": "7"},
        ),
        ({"prompt": CHAT, "reward_model": {"style": "model"}}, {}, {"prompt": CHAT}),
        ({"instruction": "Add.", "input": "1 2", "output": "3"}, {}, {"prompt": [user("Add.\n\n1 2")]}),
        ({"instruction": "Sing.", "input": "", "output": "La"}, {}, {"prompt": [user("Sing.")]}),
        (
            {"chosen": "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: d", "rejected": "…"},
            {},
            {"prompt": [user("a"), {"role": "assistant", "content": "b"}, user("c")]},
        ),
        ({"prompt": "hi", "response_0": "a", "response_1": "b"}, {}, {"prompt": CHAT}),
        (
            {"question": "hi", "answer": "so\n#### 1,200"},
            {},
            {"prompt": CHAT, "ground_truth": "1200", "solution": "1200"},
        ),
        ({"messages": [*CHAT, {"role": "assistant", "content": "b"}]}, {}, {"prompt": CHAT}),
        ({"task": "hi", "question": "no"}, {"prompt_column": "task"}, {"prompt": "hi"}),
        ({"prompt": "hi"}, {"chat_prompts": True}, {"prompt": CHAT}),
        (
            {"prompt": "hi"},
            {"system_prompt": "Be brief."},
            {"prompt": [{"role": "system", "content": "Be brief."}, *CHAT]},
        ),
    ],
)
def test_layouts(row, options, expected):
    assert load("a.json", json.dumps([row]), **options) == [row | expected]
    pandas.DataFrame([row]).to_parquet("a.parquet")
    (streamed,) = load_source(Source("a.parquet"), "train", PromptOptions(**options), streaming=True)
    assert {key: value for key, value in streamed.items() if value is not None} == row | expected


@pytest.mark.parametrize(
    "text", ["Ã©Ã¨ stays mojibake", "%$#@!\x1b" * 99, "<meta charset=cp1252> é", "\ufffd 中文", "∑∫√∞≈≠" * 9]
)
def test_utf8_is_utf8_however_it_looks_and_another_encoding_is_named(warned, text):
    assert load("a.jsonl", json.dumps({"prompt": text}, ensure_ascii=False)) == [{"prompt": text}] and warned() == []
    assert load("b.csv", "prompt\nplain\n“é” €".encode("cp1252"))[1] == {"prompt": "“é” €"}
    assert warned() == warned("b.csv is not UTF-8, so it is read as Windows-1252.") != []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_long_file_whose_only_special_character_comes_late(warned, encoding):
    assert load("a.csv", ("prompt\n" + "plain text\n" * 999 + "é").encode(encoding))[-1] == {"prompt": "é"}
    assert len(warned("Windows-1252")) == len(warned()) == (encoding == "cp1252")
