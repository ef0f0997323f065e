import json
from collections import Counter
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict

from gd2po_trl.common.messages import UserError
from gd2po_trl.data.splits import DataSettings, Source, load_splits, tool_call_rows
from gd2po_trl.rewards import tool_correctness_reward, tool_format_reward
from tests.support import hub_server


def write(name, count, **columns):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps({"prompt": f"{name} {n}", **columns}) + "\n" for n in range(count)))
    return name


def splits(evaluation=True, **settings):
    return load_splits(DataSettings(**settings), True, evaluation)


def test_a_mixture_by_fractions_with_columns_of_differing_types():
    sources = [
        Source(write("a.jsonl", 10, info={"x": 1}), fraction=1),
        Source(write("b.jsonl", 6, info="007", more=1), fraction=3),
    ]
    training, _ = splits(False, datasets=sources)
    assert [(row["info"], row["more"]) for row in training] == [({"x": 1}, None)] * 2 + [("007", 1)] * 6


def test_trls_way_of_naming_files():
    Path("a.txt").write_text("prompt,answer,other\nhi,007,x\n")
    training, _ = splits(False, datasets=[Source("csv", data_files="a.txt", columns=["prompt", "answer"])])
    assert list(training) == [{"prompt": "hi", "answer": "007"}]


def test_held_out_rows_are_apart_and_the_same_every_time():
    (training, sets), (_, again) = (splits(dataset_name=write("a.jsonl", 20), test_split_size=0.25) for _ in range(2))
    assert len(sets["test"]) == 5 and list(sets["test"]) == list(again["test"])
    assert len({*training["prompt"], *sets["test"]["prompt"]}) == 20


def test_named_evaluation_sets_and_their_limits():
    named = {"one": write("b.jsonl", 9), "two": Source(write("c.jsonl", 9), limit=2)}
    _, sets = splits(dataset_name=write("a.jsonl", 4), eval_datasets=named, max_eval_samples=5)
    assert {name: len(data) for name, data in sets.items()} == {"one": 5, "two": 2}


def test_folders():
    write("files/train.jsonl", 3), write("files/test.jsonl", 2)
    DatasetDict(
        {name: Dataset.from_dict({"prompt": ["x"] * n}) for name, n in (("train", 3), ("test", 2))}
    ).save_to_disk("saved")
    for folder in ("files", "saved"):
        training, sets = splits(dataset_name=folder)
        assert (len(training), len(sets["test"])) == (3, 2)


def test_a_url(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")
    with hub_server.serve() as server:
        server.repos["site"] = {"a.csv": b"prompt;answer\nhi;007\n"}
        training, _ = splits(False, dataset_name=f"{server.url}/site/resolve/main/a.csv")
        assert list(training) == [{"prompt": "hi", "answer": "007"}]
        with pytest.raises(UserError, match=r"Cannot download .*b\.csv"):
            splits(False, dataset_name=f"{server.url}/site/resolve/main/b.csv")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "no training data"),
        ({"dataset_name": "missing.csv"}, "There is no file missing.csv"),
        ({"dataset_name": "a.jsonl"}, "no data to evaluate on"),
        ({"dataset_name": "a.jsonl", "test_split_size": 50}, "test_split_size"),
        ({"datasets": [Source("a.jsonl", fraction=1), Source("a.jsonl")]}, "every entry of datasets a fraction"),
        ({"datasets": [Source("a.jsonl", columns=["nope"])]}, "no column 'nope'"),
    ],
)
def test_mistakes(settings, message):
    write("a.jsonl", 4)
    with pytest.raises(UserError, match=message):
        splits(**settings)


def test_the_quickstarts_answers_score_in_full_and_none_is_in_both_splits():
    train, test = ([row["ground_truth"] for row in tool_call_rows(split)] for split in ("train", "test"))
    assert len(test) > 48 and not set(train) & set(test)
    assert set(tool_correctness_reward(test, test)) == {3} and set(tool_format_reward(test, test)) == {1}


@pytest.mark.parametrize("held_out", [None, 300])
def test_a_small_source_is_repeated_and_does_not_shrink_the_main_one(warned, held_out):
    sources = [Source(write("big.jsonl", 3000), fraction=0.8), Source(write("small.jsonl", 10), fraction=0.2)]
    for source in sources:
        source.data_source = source.path
    training, sets = load_splits(DataSettings(datasets=sources, test_split_size=held_out), True, bool(held_out))
    rows = Counter(zip(training["data_source"], training["prompt"], strict=True))
    others = {row for data in sets.values() for row in zip(data["data_source"], data["prompt"], strict=True)}
    assert len(others) == (held_out or 0) and len(rows) + len(others) == 3010 and not others & rows.keys()
    assert {(source, count) for (source, _), count in rows.items()} == {("big.jsonl", 1), ("small.jsonl", 75)}
    assert warned("an epoch has 3,750 prompts: 3,000 from the 3,000 rows of big.jsonl; 750 from the 10 rows")
