"""Whatever a grader does, that is one failed call, and the next call works."""

import asyncio
import dataclasses
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import numpy
import psutil
import pytest
import torch
from transformers import TrainerState

from gd2po_trl.commands.startup import load_recipe
from gd2po_trl.common.messages import RewardError
from gd2po_trl.recipe.settings import load_rewards
from gd2po_trl.rewards import Reward
from gd2po_trl.rewards.failures import PATIENCE, Raised
from gd2po_trl.rewards.text import Rollouts
from tests.support.scoring import score, scorer
from tests.support.survivors import survivors

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]


class NotAnException(BaseException):
    pass


class TwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError

    __repr__ = __str__


class Empty(Exception):
    def __len__(self):
        return 0


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    reason: str


class ExitsWhenUnpickled:
    def __reduce__(self):
        return sys.exit, (0,)

    def __str__(self):
        return "a trap"


class ExitsWhenRead:
    def __float__(self):
        sys.exit(0)


def throw(error):
    raise error


def refused(**_):
    httpx.Response(503, request=httpx.Request("GET", "http://127.0.0.1")).raise_for_status()


def crashes_beside_a_fork(**_):
    multiprocessing.get_context("fork").Process(target=time.sleep, args=[600]).start()
    os._exit(0)


# Each is a grader, with the cause that the warning gives.
ANYWHERE = {
    "StopIteration": (lambda **_: next(iter([])), "StopIteration"),
    "StopAsyncIteration": (lambda **_: throw(StopAsyncIteration()), "StopAsyncIteration"),
    "exit": (lambda **_: sys.exit(0), "it exited, with status 0"),
    "KeyboardInterrupt": (lambda **_: throw(KeyboardInterrupt()), "KeyboardInterrupt"),
    "GeneratorExit": (lambda **_: throw(GeneratorExit()), "GeneratorExit"),
    "CancelledError": (lambda **_: throw(asyncio.CancelledError()), "was cancelled"),
    "BaseException": (lambda **_: throw(NotAnException("odd")), "NotAnException: odd"),
    "group": (lambda **_: throw(BaseExceptionGroup("both", [SystemExit(), KeyError()])), "both"),
    "own TimeoutError": (lambda **_: throw(TimeoutError("mine")), "TimeoutError: mine"),
    "own EOFError": (lambda **_: throw(EOFError("mine")), "EOFError: mine"),
    "two arguments": (lambda **_: throw(TwoArguments("a", "b")), "TwoArguments: a b"),
    "httpx": (refused, "HTTPStatusError: Server error '503"),
    "error with a lock": (lambda **_: throw(ValueError(threading.Lock())), "ValueError: <unlocked"),
    "error that exits": (lambda **_: throw(ValueError(ExitsWhenUnpickled())), "ValueError: a trap"),
    "unprintable": (lambda **_: throw(Unprintable()), "Unprintable"),
    "falsy": (lambda **_: throw(Empty("none")), "Empty: none"),
    "frozen": (lambda **_: throw(Frozen("cold")), "Frozen: cold"),
    "half a surrogate pair": (lambda **_: throw(ValueError("\ud83d")), r"ValueError: \ud83d"),
    "result with a lock": (lambda **_: [threading.Lock()], "it returned <unlocked"),
    "result that exits when unpickled": (lambda **_: [ExitsWhenUnpickled()], "it returned <"),
    "result that exits when read": (lambda **_: [ExitsWhenRead()], "it exited"),
    "endless result": (lambda **_: itertools.count(), "it returned over 1 values"),
    "metric of text": (lambda log_metric, **_: log_metric("m", "high") or [1], "could not convert"),
}
ONLY_IN_A_WORKER = {
    "os._exit(0)": (lambda **_: os._exit(0), "died, with status 0"),
    "SIGKILL": (lambda **_: signal.raise_signal(signal.SIGKILL), "died, with status -9"),
    "SIGTERM": (lambda **_: signal.raise_signal(signal.SIGTERM), "died, with status -15"),
    "exec": (lambda **_: os.execvp("sleep", ["sleep", "600"]), "died"),
    "closes all files": (lambda **_: os.closerange(3, 4096), "died"),
    "crashes beside a fork": (crashes_beside_a_fork, "died, with status 0"),
    "kills its host": (lambda **_: os.kill(os.getppid(), signal.SIGKILL) or time.sleep(600), "died, with status -9"),
}


def grader_that(misbehave, place):
    """A reward that gives 1, but lets `misbehave` grade the text "bad"."""

    def grade(completions, **keywords):
        return misbehave(**keywords) if completions == ["bad"] else [1]

    async def on_the_loop(**keywords):
        return grade(**keywords)

    async def in_a_task(**keywords):
        return await asyncio.create_task(on_the_loop(**keywords))

    async def in_a_thread(**keywords):
        return await asyncio.to_thread(grade, **keywords)

    func = {"loop": on_the_loop, "task": in_a_task, "thread": in_a_thread}.get(place, grade)
    return Reward(func, "g", on_error="missing", concurrency=1 if place == "worker" else None)


@contextmanager
def batches(*entries):
    """A function that scores one training batch after another, with the same workers."""
    rewards = scorer(*entries)

    def next_batch(*texts):
        rollouts = Rollouts.of_rows([{"prompt": "p"}] * len(texts), texts, [[1]] * len(texts))
        return rewards.score(rollouts, "step 1", TrainerState(), is_training=True)

    try:
        yield next_batch
    finally:
        rewards.end_workers()


@pytest.mark.parametrize(
    ("kind", "place"),
    [
        *itertools.product(ANYWHERE, ["trainer", "worker", "loop"]),
        *itertools.product(["StopIteration", "exit", "KeyboardInterrupt", "GeneratorExit"], ["task", "thread"]),
        *itertools.product(ONLY_IN_A_WORKER, ["worker"]),
    ],
)
def test_one_call_fails_and_the_next_works(warned, kind, place):
    misbehave, cause = (ANYWHERE | ONLY_IN_A_WORKER)[kind]
    with batches(grader_that(misbehave, place)) as batch:
        assert batch("bad").failed_rows == {"g": [0]}
        assert batch("good").rewards.tolist() == [[1]]
    assert len(warned(cause)) == 1, warned()


async def cancels_itself():
    asyncio.current_task().cancel()
    await asyncio.sleep(600)


async def ignores_its_cancellation():
    while not Path("over").exists():
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("misbehave", [cancels_itself, ignores_its_cancellation])
def test_an_async_call_cannot_cancel_or_hold_up_its_batch(misbehave):
    async def grade(completions, **_):
        return await misbehave() if completions == ["bad"] else [1]

    assert score(Reward(grade, concurrency=1, timeout=0.2, on_error="missing"), ["bad", "good"]) == {"grade": [None, 1]}
    Path("over").touch()


def test_a_real_ctrl_c_stops_the_run_and_is_not_retried():
    calls = []

    def grade(**_):
        calls.append(1)
        signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            score(Reward(grade, retries=2, on_error=0), ["a"])
        assert calls == [1] and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)


def test_ctrl_c_ends_a_call_in_a_worker():
    trainer, before = os.getpid(), psutil.Process().children(True)

    def grade(**_):
        os.kill(trainer, signal.SIGINT)
        time.sleep(600)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            score(Reward(grade, concurrency=1, on_error=0), ["a"])
    finally:
        signal.signal(signal.SIGINT, previous)
    assert survivors(before) == []


@pytest.mark.parametrize("options", [{}, {"timeout": 60}], ids=str)
@pytest.mark.parametrize("kind", ["StopIteration", "httpx", "frozen", "KeyboardInterrupt"])
def test_the_error_shows_the_graders_traceback(kind, options):
    def grade(**_):
        return ANYWHERE[kind][0]()

    with pytest.raises(RewardError, match=r"Reward 'grade' raised \w+ at step 1") as caught:
        score(Reward(grade, **options), ["a"])
    assert "return ANYWHERE[kind][0]()" in "".join(traceback.format_exception(caught.value.__cause__))


def test_a_direct_caller_gets_the_rewards_own_exception_as_the_cause():
    with pytest.raises(Raised, match="KeyError: 'lost'") as caught:
        Reward(lambda **_: {}["lost"]).columns[0](completions=["a"])
    assert isinstance(caught.value.__cause__, KeyError)


def test_scores_and_logs_that_do_not_pickle_come_back_as_plain_data():
    class Local(float):
        pass

    def grade(log_extra, log_metric, **_):
        log_extra("note", [{"why": ExitsWhenUnpickled(), "sizes": (numpy.int64(2), torch.tensor([3]))}])
        log_metric("m", torch.ones((), requires_grad=True) * 2)
        log_metric("n", Local(3))
        return [Local(0.5)]

    with batches(Reward(grade, concurrency=1)) as batch:
        scored = batch("a")
    assert scored.rewards.tolist() == [[0.5]] and scored.log.metrics == [("m", 2), ("n", 3)]
    assert scored.log.columns == {"note": [{"why": "a trap", "sizes": [2, [3]]}]}


def test_what_a_call_leaves_behind_in_its_worker_harms_no_later_call():
    def grade(completions, log_metric, **_):
        log_metric("pid", os.getpid())
        if completions == ["forks"] and not os.fork():
            return [-1]
        return [signal.alarm(600) + 1]  # with the seconds that were left of an earlier alarm

    with batches(Reward(grade, concurrency=1)) as batch:
        first = batch("forks", "a", "b")
        worker = psutil.Process(int(first.log.metrics[0][1]))
        worker.kill()
        while worker.status() != psutil.STATUS_ZOMBIE or worker.num_threads() > 1:
            time.sleep(0.01)
        assert first.rewards.tolist() == [[1]] * 3 and batch("c").rewards.tolist() == [[1]]


def test_many_crashes_cost_no_other_call_and_leak_no_files():
    def grade(completions, **_):
        return [psutil.Process().parent().num_fds()] if completions == ["good"] else os._exit(0)

    scores = score(Reward(grade, concurrency=3, on_error=-1), ["bad", "good"] * 20)["grade"]
    assert scores[::2] == [-1] * 20 and 0 < min(scores[1::2]) > max(scores) - 20


def start_programs():
    """A child, one in its own session, and a daemon without a parent or an environment. Each id names a file."""
    for own_session in (False, True):
        Path(str(subprocess.Popen(["sleep", "600"], start_new_session=own_session).pid)).touch()
    subprocess.run("sleep 600 & touch $!", shell=True, start_new_session=True, env={"PATH": os.defpath}, check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
@pytest.mark.parametrize("ending", ["returns", "crashes", "hangs"])
def test_a_graders_processes_end_with_its_worker(ending):
    def grade(**_):
        start_programs()
        return [1] if ending == "returns" else os._exit(0) if ending == "crashes" else time.sleep(600)

    with closing(_Bystander()) as bystander:
        before = psutil.Process().children(True)
        with batches(Reward(grade, timeout=3 if ending == "hangs" else 60, on_error=0)) as batch:
            batch("a")
            if ending != "returns":
                assert survivors(psutil.Process().children(True)) == []
        assert len(list(Path().glob("[0-9]*"))) == 3 and survivors(before) == [] and bystander.poll() is None


class _Bystander(subprocess.Popen):
    def __init__(self):
        super().__init__(["sleep", "600"])

    def close(self):
        self.kill()
        self.wait()


def two_scores(completions, **_):
    return [{"right": 1 / (text != "bad"), "cost": 2} for text in completions]


@pytest.mark.parametrize(
    ("on_error", "expected"), [(0, [0, 0]), (-1.5, [-1.5, -1.5]), ({"cost": 9, "right": -1}, [-1, 9])], ids=str
)
def test_on_error_scores_a_failed_call_which_is_counted_but_not_missing(warned, on_error, expected):
    entry = Reward(two_scores, keys=["right", "cost"], concurrency=1, on_error=on_error)
    with batches(entry) as batch:
        scored = batch("good", "bad")
    assert scored.rewards.tolist() == [[1, 2], expected]
    assert scored.failed == {"right": 0.5, "cost": 0.5} and scored.failures.tolist() == [[False] * 2, [True] * 2]
    assert warned(f"'cost' failed for 1 of 2 rollouts at step 1, which count as a score of {expected[1]}.")


def test_on_error_leaves_the_rows_outside_when_missing():
    entry = Reward(lambda **_: 1 / 0, "g", when={"kind": "code"}, on_error=-1)
    assert score(entry, ["a", "b"], kind=["code", "math"]) == {"g": [-1, None]}


def test_scored_failures_still_stop_a_run_in_an_outage():
    with batches(Reward(refused, on_error=0)) as batch:
        for _ in range(PATIENCE - 1):
            batch("a")
        with pytest.raises(RewardError, match="failed for over half of its rollouts"):
            batch("a")


def test_a_recipe_states_the_score_of_a_failed_call(model):
    Path("graders.py").write_text("def broken(**_):\n    return 1 / 0\n")
    Path("recipe.yaml").write_text(
        f"model_name_or_path: {model}\ndataset_name: prompts.jsonl\noutput_dir: out\nbf16: false\nreward_funcs:\n"
        "  - {name: zero, func: graders.py:broken, on_error: 0}\n"
        "  - {name: half, func: graders.py:broken, on_error: -0.50}\n"
        "  - {func: graders.py:broken, keys: [a, b], on_error: {a: 1e-1, b: 2}}\n"
    )
    entries = load_recipe("recipe.yaml", []).rewards.reward_funcs
    assert score(scorer(*load_rewards(entries, None, Path())), ["a"]) == {
        "zero": [0],
        "half": [-0.5],
        "a": [0.1],
        "b": [2],
    }
