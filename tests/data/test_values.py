"""Values arrive as they were written, however their file is named."""

import json
import shutil
from pathlib import Path

import pandas
import pytest

from gd2po_trl.common.messages import UserError
from gd2po_trl.data.splits import DataSettings, Source, load_splits
from tests.support import processes


@pytest.fixture(autouse=True)
def _beside_the_files(_work_in_a_scratch_folder):
    shutil.copytree(Path(__file__).parents[1] / "reference/faults", ".", dirs_exist_ok=True)


def column(name, *sources, **settings):
    given = [source if isinstance(source, Source) else Source(source) for source in sources]
    return [row[name] for row in load_splits(DataSettings(datasets=given, **settings), True, False)[0]]


@pytest.mark.parametrize("streaming", [False, True])
def test_numbers(streaming):
    floats, huge = [0.3, 3, 1.1e-07, 123456.789], [2**70, 3]
    assert repr(column("answer", "floats.jsonl", streaming=streaming)) == repr(floats)
    assert repr(column("answer", "bigint.jsonl", "floats.jsonl", streaming=streaming)) == repr(huge + floats)


@pytest.mark.parametrize("streaming", [False, True])
def test_rewards_get_them_too(gd2po, model, streaming):
    seeing = (
        "\ndef seeing(answer, **_):\n    print('saw', sorted(set(map(repr, answer))))\n    return [0] * len(answer)\n"
    )
    rows = [{"prompt": "p", "answer": answer} for answer in (0.3, 2**70, "3", {"x": 0.1})]
    Path("mixed.json").write_text(json.dumps(rows))
    options = {"dataset_name": "mixed.json", "streaming": streaming, "per_device_train_batch_size": 16, "max_steps": 1}
    recipe = processes.write_recipe(model, seeing, reward_funcs=["my_rewards.py:seeing"], **options)
    assert f"saw {sorted(repr(row['answer']) for row in rows)}" in gd2po("train", "--config", recipe)


def test_only_thousands_separators_leave_an_answer():
    assert column("ground_truth", "gsm.jsonl") == ["1200", "(1,2)", "3,5"]
    answers = {"-$1,234,567.50": "-$1234567.50", "(1,200)": "(1,200)", "1,200, 5": "1,200, 5", "0,125": "0,125"}
    Path("more.json").write_text(json.dumps([{"question": "q", "answer": f"#### {answer}"} for answer in answers]))
    assert column("ground_truth", "more.json") == list(answers.values())


def test_every_shard_of_a_folder_is_read():
    assert column("prompt", "shards") == ["a", "b"] and column("prompt", Source("shards", split="train[1:]")) == ["b"]
    Path("shards/train_3.jsonl").write_text('{"prompt": ""}')
    with pytest.raises(UserError, match=r"train_3\.jsonl, row 1: the prompt is empty"):
        column("prompt", "shards")


@pytest.mark.parametrize(
    "source",
    [
        Source("set"),
        Source("set/*.csv"),
        Source(".", data_dir="set"),
        Source("set", data_files="train*"),
        Source("csv", data_files=["set/train-1.csv", "set/train-2.csv"]),
        Source("csv", data_dir="set"),
        Source("csv", data_files={"dev": "set/*.csv"}, split="dev"),
        Source("csv", data_files="set/*.csv"),
    ],
    ids=range(8),
)
def test_every_way_of_naming_files_reads_them_alike(source):
    Path("set").mkdir()
    Path("set/train-1.csv").write_text("prompt;answer\na;007\n")
    Path("set/train-2.csv").write_text("prompt,answer\nb,1.50\n", encoding="utf-16")
    assert column("answer", source) == ["007", "1.50"]


def test_the_same_rows_in_two_formats_count_once(warned):
    pandas.DataFrame({"prompt": ["a"]}).to_parquet("shards/train.parquet")
    assert sorted(column("prompt", "shards")) == ["a", "b"] and len(warned("train.jsonl is not read")) == 1


def test_a_stray_quote_and_a_footer_are_named_with_their_lines(warned):
    assert column("answer", "quotes.tsv") == ["3", "4"] and len(warned("quotes.tsv, line 2: a quote opens")) == 1
    assert column("prompt", "footer.csv") == ["q1", "q2"] and len(warned("footer.csv, line 4: the last row")) == 1
    Path("sound.csv").write_text('prompt,answer\nTotal,1\n"Dear Sir, hello\nbye",2\n')
    assert column("prompt", "sound.csv") == ["Total", "Dear Sir, hello\nbye"] and len(warned()) == 2


def test_verls_layout_after_a_trip_through_pandas():
    turns = [{"role": "system", "content": "s"}, {"role": "user", "content": "q1"}]
    assert [column(name, "verl_via_pandas.csv")[1] for name in ("prompt", "ground_truth", "extra_info")] == [
        turns,
        "007",
        {"index": 1},
    ]
    turns[1]["content"] = 'it\'s "array({1} {2}, dtype=x)"\n' + "long " * 30
    row = {"prompt": turns, "reward_model": {"ground_truth": ["a", "b"]}}
    pandas.DataFrame([row]).to_parquet("verl.parquet")
    pandas.read_parquet("verl.parquet").to_csv("verl.csv", index=False)
    assert (column("prompt", "verl.csv"), column("ground_truth", "verl.csv")) == ([turns], [["a", "b"]])


def test_sharegpt():
    assert column("prompt", "sharegpt.jsonl") == [[{"role": "user", "content": "hi"}]] * 2


@pytest.mark.parametrize("name", ["set [v2]", "set [v2]/*"])
def test_shards_as_spark_leaves_them_in_a_folder_of_any_name(name):
    Path("set [v2]").mkdir()
    for file, content in {"part-0.jsonl": '{"prompt": "a"}', "part-1.jsonl": "", "_SUCCESS": ""}.items():
        Path("set [v2]", file).write_text(content)
    assert column("prompt", name) == ["a"]


def test_a_folder_without_the_split_says_how_splits_are_found():
    with pytest.raises(UserError, match=r"no files of split 'test', only of \['train'\]"):
        column("prompt", Source("shards", split="test"))
