"""`Reward` in Python: its kinds of function, `when`, pools, timeouts, retries and failures."""

import asyncio
import multiprocessing
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pandas
import psutil
import pytest
from datasets import Dataset

from gd2po_trl.common.messages import RewardError, UserError
from gd2po_trl.rewards import Reward
from tests.support import processes, runs
from tests.support.scoring import score, scorer
from tests.support.survivors import survivors

TEXTS = ["a", "bb", "ccc"]


def size(completions, factor=1, **_):
    return [factor * len(text) for text in completions]


def batched(data_sources, solution_strs, ground_truths, extra_infos):
    assert extra_infos == [None] * len(solution_strs)
    return [{"score": text == truth} for text, truth in zip(solution_strs, ground_truths, strict=True)]


def predicting(predict_str, ground_truth):
    return predict_str == ground_truth, len(predict_str)


async def async_batched(solution_strs, **kwargs):
    return [text == truth for text, truth in zip(solution_strs, kwargs["ground_truths"], strict=True)]


@pytest.mark.parametrize("func", [batched, predicting, async_batched])
@pytest.mark.parametrize("options", [None, {"concurrency": 2}], ids=str)
def test_verls_kinds_of_function(func, options):
    entry = func if options is None else Reward(func, **options)
    assert score(entry, TEXTS, ground_truth=["a", "b", "ccc"]) == {func.__name__: [1, 0, 1]}


@pytest.mark.parametrize("options", [{}, {"concurrency": 2}], ids=str)
@pytest.mark.parametrize(
    "func",
    [
        predicting,
        lambda completions, **_: [(text == "a", len(text)) for text in completions],
        lambda completions, **_: ([text == "a" for text in completions], size(completions)),
        lambda completions, **_: {"size": size(completions), "right": [text == "a" for text in completions]},
        lambda completions, **_: ({"size": len(text), "right": text == "a"} for text in completions),
    ],
    ids=range(5),
)
def test_keys_take_dicts_and_tuples_by_rollout_or_by_column(func, options):
    entry = Reward(func, "j", keys=["right", "size"], **options)
    assert score(entry, TEXTS, ground_truth="aaa") == {"j_right": [1, 0, 0], "j_size": [1, 2, 3]}


def test_args_names_and_pickling():
    Path("mine.py").write_text("def twice(completions, by, **_):\n    return [by] * len(completions)\n")
    entries = [
        Reward(size, "triple", args={"factor": 3}, concurrency=2),
        Reward("mine.py:twice", args={"by": 2}),
        Reward("completion_length"),
    ]
    expected = {"triple": [3, 6, 9], "twice": [2] * 3, "completion_length": [1] * 3}
    assert score(scorer(*entries), TEXTS) == expected == score(scorer(*pickle.loads(pickle.dumps(entries))), TEXTS)


@pytest.mark.parametrize("options", [{}, {"concurrency": 2}], ids=str)
def test_when_leaves_the_other_rows_missing_and_never_shows_them(options):
    def exact(completions, answer, **_):
        return [len(truth) for truth in answer]

    entry = Reward(exact, when={"kind": ["math", "logic"], "level": 2}, **options)
    assert score(entry, TEXTS, kind=["math", "code", "logic"], level=["2", 2, 1], answer=["four", None, None]) == {
        "exact": [4, None, None]
    }
    assert score(entry, TEXTS) == {"exact": [None] * 3}


@pytest.mark.parametrize("is_async", [False, True])
def test_so_many_calls_are_under_way_at_once_and_no_more(is_async):
    barrier, running, most = multiprocessing.Barrier(3), multiprocessing.Value("i"), multiprocessing.Value("i")

    def meet(completions, **_):
        with running.get_lock():
            running.value += 1
            most.value = max(most.value, running.value)
        barrier.wait(60)
        with running.get_lock():
            running.value -= 1
        return [len(completions)]

    async def meet_async(**kwargs):
        return await asyncio.to_thread(meet, **kwargs)

    assert (
        score(Reward(meet_async if is_async else meet, "n", concurrency=3), TEXTS * 3) == {"n": [1] * 9}
        and most.value == 3
    )


def test_a_timeout_ends_a_loop_and_all_that_it_has_started(warned):
    def grade(completions, **_):
        if "loop" in completions:
            for own_session in (False, True):
                child = subprocess.Popen(
                    [sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=own_session
                )
                Path(str(child.pid)).touch()
            while True:
                pass
        if "crash" in completions:
            os._exit(3)
        return [sys.exit() if "exit" in completions else 1]

    before = psutil.Process().children(True)
    rewards = scorer(Reward(grade, timeout=2, concurrency=4, on_error="missing"))
    assert score(rewards, ["fine", "crash", "exit", "loop"]) == {"grade": [1, None, None, None]}
    assert len(list(Path().glob("[0-9]*"))) == 2 and survivors(before) == []
    assert len(warned("no result within its timeout of 2 s")) == 1 and score(rewards, ["fine"]) == {"grade": [1]}


ORPHANING = """
import os, pathlib
from gd2po_trl.rewards import Reward
from tests.support.scoring import score

TRAINER = os.getpid()

def killing(**_):
    pathlib.Path(str(os.getpid())).touch()
    os.kill(TRAINER, 9)
    while True: pass

score(Reward(killing, concurrency=2), ["a"])
"""


@pytest.mark.slow
def test_workers_end_with_a_trainer_that_is_killed():
    processes.run("-c", ORPHANING, status=-signal.SIGKILL)  # which waits until nothing holds its output open
    assert len(list(Path().glob("[0-9]*"))) == 1 and survivors(psutil.Process().children(True)) == []


def test_an_async_call_times_out_and_raises_by_default():
    async def stuck(completions, **_):
        await asyncio.sleep(600 * (completions == ["bb"]))
        return [1]

    with pytest.raises(RewardError, match=r"'stuck' raised TimeoutError at step 1, for row 1.*timeout of 0.1 s"):
        score(Reward(stuck, timeout=0.1, concurrency=3), TEXTS)


@pytest.mark.parametrize("concurrency", [None, 2])
@pytest.mark.parametrize(("retries", "expected"), [(1, None), (2, 1)])
def test_retries_also_cover_a_result_that_is_no_score(concurrency, retries, expected):
    calls = multiprocessing.Value("i")

    def flaky(completions, **_):
        calls.value += 1
        return [1 / 0 if calls.value == 1 else "high" if calls.value == 2 else 1]

    entry = Reward(flaky, retries=retries, concurrency=concurrency, on_error="missing")
    assert score(entry, ["a"]) == {"flaky": [expected]} and calls.value == 1 + retries


def test_all_kinds_overlap_in_training_and_plain_functions_have_a_main_thread(model):
    barrier = multiprocessing.Barrier(3)

    def plain(completions, **_):
        assert threading.current_thread() is threading.main_thread()
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        barrier.wait(60)
        return [1] * len(completions)

    async def waiting(completions, **_):
        await asyncio.to_thread(barrier.wait, 60)
        return [2] * len(completions)

    before = psutil.Process().children(True)
    trainer = runs.train(model, rewards=[plain, Reward(plain, "pooled", timeout=99), waiting], max_steps=2)
    assert runs.logged(trainer, "reward") == [4, 4] and survivors(before) == []
    assert score(scorer(plain, Reward(plain, "pooled", timeout=99), waiting), ["a"])["waiting"] == [2]


def test_workers_that_are_replaced_in_mid_batch_hold_none_of_a_plain_rewards_pipes():
    opened, replaced = multiprocessing.Event(), multiprocessing.Event()

    def crashing(completions, **_):
        if completions == ["a"]:
            opened.wait(60)
            os._exit(1)
        replaced.set()
        return [1]

    def piping(completions, **_):
        reading, writing = os.pipe()
        opened.set()
        replaced.wait(60)
        os.close(writing)
        has_ended = bool(select.select([reading], [], [], 0)[0])
        os.close(reading)
        return [has_ended] * len(completions)

    rewards = scorer(Reward(crashing, concurrency=1, on_error="missing"), piping)
    assert score(rewards, ["a", "b"]) == {"crashing": [None, 1], "piping": [1, 1]}


def mixture():
    rows = [
        {"prompt": f"p{n}", "data_source": "math" if n % 2 else "code", "answer": 4 if n % 2 else None}
        for n in range(4)
    ]
    return Dataset.from_list(rows)


@pytest.mark.parametrize("streaming", [False, True])
def test_metrics_and_the_table_tell_sources_and_failures_apart(model, streaming):
    def exact(answer, member, log_extra, log_metric, **_):
        log_extra("member", member)
        log_metric("graded", 1)
        return [answer[0] * member[0] / (member[0] != 3)]

    def lenient(completions, answer, **_):
        return [truth and 1 for truth in answer]

    held_out = mixture().filter(lambda row: row["answer"] is None).remove_columns("answer")
    extras = {"train_dataset": mixture().to_iterable_dataset() if streaming else mixture(), "eval_dataset": held_out}
    entry = Reward(exact, when={"data_source": "math"}, concurrency=2, on_error="missing")
    trainer = runs.train(model, rewards=[entry, lenient, size], trainer_options=extras)
    logs = trainer.state.log_history[0]
    names = ("rewards/exact/failed", "rewards/exact/mean", "sources/math/rewards/exact", "sources/code/share", "graded")
    assert [logs[name] for name in names] == [0.25, 4, 4, 0.5, 1] and "sources/code/rewards/exact" not in logs
    extra = trainer._logs["extra"]
    assert list(extra["member"])[:8] == [None] * 4 + [0, 1, 2, None] and list(extra["data_source"])[3:5] == [
        "code",
        "math",
    ]
    assert trainer.evaluate()["eval_sources/code/share"] == 1


def test_a_when_that_cannot_match_is_named(model, warned):
    with pytest.raises(UserError, match=r"`when` on 'data_sorce'.*Did you mean 'data_source'"):
        runs.make(
            model,
            rewards=[Reward(size, when={"data_sorce": "math"})],
            trainer_options={"train_dataset": mixture(), "rollout_func": None},
        )
    runs.make(
        model,
        rewards=[Reward(size, when={"data_source": "maths"})],
        trainer_options={"train_dataset": mixture(), "rollout_func": None},
    )
    assert len(warned("applies to no row")) == len(warned("['code', 'math']")) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurrency": 0}, "concurrency must be a whole number from 1 to 1024"),
        ({"timeout": "5s"}, "timeout must be a number of seconds"),
        ({"retries": -1}, "retries must be"),
        ({"on_error": "zero"}, "'raise' or 'missing'"),
        ({"on_error": True}, "a finite number"),
        ({"on_error": float("nan")}, "a finite number"),
        ({"on_error": 1e300}, "a finite number"),
        ({"on_error": {"a": 0}}, "on_error must be one number"),
        ({"on_error": {"a": "low"}, "keys": ["a"]}, "a finite number"),
        ({"on_error": {"a": 0, "c": 0}, "keys": ["a", "b"]}, r"each of `keys` \(\['a', 'b'\]\), not \['a', 'c'\]"),
        ({"when": "math"}, "when must be a mapping of columns to values"),
        ({"keys": "right"}, "keys must be a list of the names"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(UserError, match=f"The reward 'size': .*{message}"):
        Reward(size, **options)


def test_a_column_that_only_some_batches_log_stays_beside_its_rows(model):
    def noting(prompts, log_extra, **_):
        log_extra("note", prompts)
        return [1] * len(prompts)

    rewards = [size, Reward(noting, when={"data_source": "math"})]
    trainer = runs.make(
        model,
        rewards=rewards,
        trainer_options={"train_dataset": mixture()},
        gradient_accumulation_steps=1,
        max_steps=3,
        log_completions=True,
        num_completions_to_print=0,
    )
    trainer.train()
    notes = [
        set(pandas.read_parquet(f"out/completions/completions_0000{step}.parquet")["note"].fillna(""))
        for step in (2, 3)
    ]
    assert notes == [{"p1"}, {""}]
