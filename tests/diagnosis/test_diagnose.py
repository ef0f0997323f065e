import json
import statistics
from html.parser import HTMLParser
from pathlib import Path

import pandas
import pytest
from trl import GRPOConfig, GRPOTrainer

from gd2po_trl.diagnosis.rollout_table import read_rollouts
from tests.support import processes, runs

pytestmark = pytest.mark.slow

# The worked example of docs/method.md, and a pair that conflicts: 4 of 10 rollouts do.
ROWS = [
    *(("p", a, b) for a, b in zip(*runs.MIXED, strict=True)),
    *(("q", a, b) for a, b in zip(*runs.AGREEING, strict=True)),
    ("r", 1, -1500.5),
    ("r", 0, 0.25),
]
TABLE = pandas.DataFrame(ROWS, columns=["prompt", "right", "brief"])
CSV = TABLE.to_csv(index=False)
GERMAN = TABLE.to_csv(index=False, sep=";", decimal=",")


def test_the_summary_of_shuffled_uneven_groups(diagnose):
    table = TABLE.assign(advantage=0.5, row_id=range(10), reward=TABLE.right + TABLE.brief, note="text")
    summary = diagnose("a.csv", "--snr_threshold", 0.07, content=table.sample(frac=1, random_state=0).to_csv())
    assert (summary["rewards"], summary["group_size"]) == (["right", "brief"], {"min": 2, "max": 4})
    assert (summary["conflict_rate"], summary["keep_fraction"]) == (0.4, {"hard": 0.6, "snr": 0.7})
    assert summary["keep_by_threshold"]["keep_fraction"][:3] == pytest.approx([1, 0.8, 0.6])
    assert "Not taken as rewards: unnamed_1, advantage, row_id, reward" in summary["printed"]
    assert "No two rewards pull opposite ways clearly more" in summary["printed"] and summary["format_version"] == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", GERMAN),
        ("a.csv", "\ufeffRun 7;;\r\n;;\r\n" + GERMAN.replace("\n", "\r\n").replace("-1500", "−1.500")),
        ("a.csv", CSV.replace("-1500.5", '"(1,500.5)"').replace("0.25", "25%")),
        ("a.csv", TABLE.assign(right=TABLE.right == 1).to_csv(index=False).replace("prompt", "Group")),
        ("a.csv", CSV.replace("\nq,", "\ne\u0301\u00a0x,", 1).replace("\nq,", "\né x,")),
        ("a.csv", TABLE.assign(empty=None).to_csv(index=False)),
        ("a.jsonl", TABLE.to_json(orient="records", lines=True)),
        ("a.parquet", TABLE.assign(prompt=[[{"role": "user", "content": p}] for p in TABLE.prompt]).to_parquet()),
    ],
    ids=range(8),
)
def test_tables_as_they_are_saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    table = read_rollouts([Path(name)], None, None, None)
    assert table.rewards.tolist() == [list(row[1:]) for row in ROWS]
    assert [list(table.groups).index(group) for group in table.groups] == [0] * 4 + [4] * 4 + [8] * 2


def test_empty_cells_steps_and_flags(diagnose):
    content = "step,prompt,a,b,task\n1,p,1,0,x\n1,p,0,1,x\n1,p,,n/a,x\n2,p,1,1,x\n2,p,0,0,x\n3,p,1,1,x\n"
    summary = diagnose("a.csv", content=content)
    assert (summary["groups"], summary["conflict_rate"], summary["trend"]["conflict_rate"]) == (2, 0.5, [1, 0])
    assert (summary["rollouts_without_a_reward"], summary["rollouts_alone_in_their_group"]) == (1, 1)
    assert diagnose("a.csv", "--reward_weights", 1, -1)["trend"]["conflict_rate"] == [0, 1]
    alone = diagnose("a.csv", "--group_by", "task", "--rewards", "b")
    assert alone["groups"] == 1 and "only one reward, b" in alone["printed"]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (CSV.replace("0.8", "#DIV/0!"), [], "a.csv, line 5: '#DIV/0!' in column 'brief' is not a number"),
        (CSV.replace("0.8", "inf"), [], "line 5: 'inf' in column 'brief' is infinite"),
        ("group;a;b\n1;1,234;1\n1;2;0\n", [], "line 2: '1,234' in column 'a' may have a decimal comma"),
        (GERMAN.replace("0,8", "0.8"), [], "line 5: '0.8' in column 'brief' does not have the decimal mark ','"),
        (CSV.replace("p,0,0.8", ",0,0.8"), [], "line 5: '' in column 'prompt' is empty"),
        ("task,a\nx,1\n", [], "no 'group' or 'prompt' column. Its columns: ['task', 'a']"),
        ("prompt,text\np,x\np,y\n", [], "0 numeric columns"),
        ("prompt,a\np,1\nq,2\n", [], "no rollouts can be compared"),
        (CSV, ["--rewards", "rigth"], "Did you mean 'right'"),
        (CSV, ["--reward_weights", 1], "2 rewards and 1 weights"),
        (CSV, ["--config", "quickstart"], "not both"),
    ],
    ids=range(11),
)
def test_mistakes(diagnose, content, flags, message):
    assert message in diagnose("a.csv", *flags, content=content, fails=True)


@pytest.mark.draws_curves
def test_text_stays_text_and_the_page_fetches_nothing(diagnose):
    attack = "</pre><script>alert(1)</script>[bold]\x1b[31m$x^$"
    table = TABLE.assign(prompt=TABLE.prompt + attack, completion=attack).rename(columns={"brief": attack})
    summary = diagnose("a.jsonl", content=table.to_json(orient="records", lines=True))
    assert "[bold]\\x1b[31m" in summary["printed"] and "\x1b" not in summary["printed"]

    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            links.extend(value for name, value in attributes if name in ("src", "href"))

        def handle_data(self, data):
            texts.append(data)

    tags, links, texts = [], [], []
    Page().feed(Path("report/report.html").read_text())
    assert "script" not in tags and texts.count(attack) == tags.count("details") == 4
    assert len(links) == 5 and all(link.startswith("data:image/svg+xml") for link in links)


def test_our_run_folder_gives_the_numbers_that_the_trainer_logged(gd2po, diagnose, model):
    options = {"reward_weights": [1, 0.3], "snr_threshold": 0.5, "steps_per_generation": 2, "max_steps": 6}
    gd2po(
        "train", "--config", processes.write_recipe(model, log_completions=True, num_completions_to_print=0, **options)
    )
    history = [e for e in json.loads(Path("out/trainer_state.json").read_text())["log_history"] if "reward" in e]
    summary = diagnose("out")
    assert summary["rollouts"] == 3 * 16 and "3 files repeat the step before them" in summary["printed"]
    assert summary["trend"]["keep_fraction"] == pytest.approx([entry["gd2po/keep_fraction"] for entry in history])
    assert summary["conflict_rate"] == pytest.approx(
        statistics.fmean(entry["gd2po/conflict_rate"] for entry in history)
    )


def test_a_run_folder_of_plain_trl(diagnose, model):
    def noting(log_extra, **columns):
        log_extra("tokens_used", list(range(16)))
        return runs.second(**columns)

    options = {"config_class": GRPOConfig, "use_cpu": True, "log_completions": True, "save_strategy": "steps"}
    runs.train(model, rewards=[runs.first, noting], trainer_class=GRPOTrainer, num_completions_to_print=0, **options)
    summary = diagnose("out")
    assert (summary["rewards"], summary["conflict_rate"]) == (["first", "noting"], 0.5)
    assert "log_completions" in diagnose(model, fails=True)


def test_sampling_from_a_recipe_trains_nothing(diagnose, model):
    summary = diagnose("--config", processes.write_recipe(model), "--num_prompts", 5, "--num_generations", 2)
    assert (summary["rollouts"], summary["groups"], summary["rewards"]) == (10, 5, ["letters", "small"])
    assert summary["flat_group_fraction"] == 0 and not Path("out").exists()
    assert diagnose("report/rollouts.jsonl")["conflict_rate"] == summary["conflict_rate"]


def test_verls_dumps_and_words_for_true_and_false(diagnose):
    faults = Path(__file__).parents[1] / "reference/faults"
    summary = diagnose(faults / "rollouts_verl.jsonl")
    assert (summary["rewards"], summary["group_by"], summary["groups"]) == (["acc", "format"], ["step", "input"], 2)
    assert read_rollouts([faults / "rollouts_yes_no.csv"], None, None, None).rewards[:, 0].tolist() == [1, 0, 0, 1]
    content = TABLE.assign(verdict=["fine", "poor"] * 5).to_csv(index=False)
    assert "Not taken as rewards: verdict." in diagnose("a.csv", content=content)["printed"]


def test_held_out_rollouts_are_kept_apart_from_training_ones(diagnose, model):
    options = {"log_completions": True, "num_completions_to_print": 0, "save_strategy": "steps", "max_steps": 3}
    options |= {"eval_strategy": "steps", "eval_steps": 1, "gradient_accumulation_steps": 2, "steps_per_generation": 4}
    held_out = {"eval_dataset": {"a/b": runs.dataset([runs.OPPOSED]), "c": runs.dataset([runs.FLAT])}}
    runs.train(model, [runs.AGREEING] * 4, trainer_options=held_out, **options)
    tables = {path.stem: pandas.read_parquet(path) for path in Path("out/completions").iterdir()}
    assert {name: len(table) for name, table in tables.items() if name.endswith("2")} == {
        "completions_00002": 16,
        "eval_a%2Fb_00002": 4,
        "eval_c_00002": 4,
    }
    assert list(tables["eval_c_00002"]["first"]) == [1] * 4 and len(tables) == 9
    summary = diagnose("out")
    assert (summary["rollouts"], summary["conflict_rate"]) == (32, 0)


def test_a_file_that_plain_trl_has_overwritten_with_an_evaluation_is_left_out(diagnose, model):
    options = {"config_class": GRPOConfig, "use_cpu": True, "log_completions": True, "save_strategy": "steps"}
    options |= {"trainer_options": {"eval_dataset": runs.dataset([runs.OPPOSED])}, "eval_strategy": "steps"}
    runs.train(
        model,
        [runs.AGREEING] * 4,
        trainer_class=GRPOTrainer,
        max_steps=2,
        eval_steps=2,
        num_completions_to_print=0,
        **options,
    )
    summary = diagnose("out")
    assert summary["conflict_rate"] == 0 and "1 files hold an evaluation's rollouts" in summary["printed"]
