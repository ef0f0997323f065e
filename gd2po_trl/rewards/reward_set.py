"""The rewards of a run. Training, `eval rewards` and `diagnose` all score through one of these."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import trange
from transformers import TrainerState
from trl.trainer.utils import get_callable_name, start_event_loop_in_daemon

from gd2po_trl.rewards.adapters import Origin, layers
from gd2po_trl.rewards.calls import Outcome
from gd2po_trl.rewards.failures import FailureWatch
from gd2po_trl.rewards.guard import BatchGuard
from gd2po_trl.rewards.guarded import AsyncGuarded, Guarded, guarded
from gd2po_trl.rewards.runner import Runner
from gd2po_trl.rewards.types import Prompt, RewardFunc, Rollout, as_columns

TABLE_COLUMNS = ("step", "prompt", "completion", "advantage", "kept", "snr", "group")
_ROLLOUTS_A_CALL = 64


class Scored(NamedTuple):
    rewards: Tensor  # (N, M) of all processes, with NaN for a missing one
    failed: dict[str, float]  # the share of its rollouts, for each reward whose failures count as missing


class RewardSet:
    """Gives each reward a name of its own, and stands between it and whoever calls it."""

    def __init__(self, funcs: Sequence[RewardFunc], names: Sequence[str] | None = None, opening: str = "") -> None:
        """`opening` is what the chat template has written of each reply."""
        self._guard = BatchGuard(opening)
        self.failures = FailureWatch()
        self._own_loop: asyncio.AbstractEventLoop | None = None
        self.has_failed = False
        self.names = distinct_names(names or [get_callable_name(func) for func in funcs])
        self.funcs = list(funcs)
        self.adopt(self.funcs, self.names)

    def adopt(self, funcs: list[RewardFunc], names: list[str]) -> None:
        """Makes these very lists its own, and guards what is new in them: a callback may swap a trainer's reward."""
        self.funcs, self.names = funcs, names
        for index, (func, name) in enumerate(zip(funcs, names, strict=True)):
            is_ours = isinstance(func, Guarded) and func.is_guarded_by(self._guard, name)
            if not is_ours and not isinstance(func, torch.nn.Module):  # TRL runs a bare model itself
                funcs[index] = guarded(func, name, self._guard)

    @property
    def origins(self) -> list[Origin]:
        return [Origin.of(func.__wrapped__ if isinstance(func, Guarded) else func) for func in self.funcs]

    def score_with(
        self,
        call_rewards: Callable[[], Tensor],
        prompts: Sequence[Prompt],
        when: str,
        loop: asyncio.AbstractEventLoop | None,
        first_rollout: int = 0,
        is_training: bool = False,
    ) -> Scored:
        """What `call_rewards` makes of `funcs`. The async ones start on `loop` as soon as it calls any."""
        async_rewards = [func for func in self.funcs if isinstance(func, AsyncGuarded)]
        self.has_failed = False
        self.start_workers()
        with self._guard.watching(prompts, when, first_rollout), self._guard.overlapping(async_rewards, loop):
            rewards = call_rewards()
            self.has_failed = True  # on every process alike, unless this gets to its end
            self._guard.raise_on_every_process(rewards, self.names)
        tallies = {name: runner.tally for name, runner in self._runners() if runner.options.on_error == "missing"}
        failed = self.failures.observe(tallies, when, is_training)
        self.has_failed = False
        return Scored(rewards, failed)

    def score(self, rollouts: Sequence[Rollout], when: str, state: TrainerState | None = None) -> Tensor:
        """(N, M), where there is no trainer to call the rewards. They get the arguments that one would give them."""
        try:
            starts = trange(0, len(rollouts), _ROLLOUTS_A_CALL, desc="Scoring", leave=False)
            parts = [self.score_at_once(rollouts[at : at + _ROLLOUTS_A_CALL], when, state).rewards for at in starts]
        finally:
            self.end_workers()
        return torch.cat(parts).double()

    def start_workers(self) -> None:
        for _, runner in self._runners():
            runner.start_workers()

    def end_workers(self) -> None:
        for _, runner in self._runners():
            runner.close()

    def score_at_once(
        self, rollouts: Sequence[Rollout], when: str, state: TrainerState | None, log: Outcome | None = None
    ) -> Scored:
        """In one call of each reward, whose workers stay. Training passes `log`, which gets what the rewards log."""
        if self._own_loop is None:  # one for all calls, since a reward may keep a client that is bound to it
            _, self._own_loop, is_ready = start_event_loop_in_daemon(name="gd2po-rewards")
            is_ready.wait()
        arguments = {**as_columns(rollouts), "trainer_state": state or TrainerState(), **(log or Outcome()).hooks}

        def finished(output: Any) -> Any:
            assert self._own_loop is not None
            return (
                asyncio.run_coroutine_threadsafe(output, self._own_loop).result()
                if inspect.iscoroutine(output)
                else output
            )

        def call_rewards() -> Tensor:
            outputs = map(finished, [func(**arguments) for func in self.funcs])
            return torch.tensor([[torch.nan if score is None else score for score in output] for output in outputs]).T

        return self.score_with(call_rewards, arguments["prompts"], when, self._own_loop, is_training=log is not None)

    def _runners(self) -> list[tuple[str, Runner]]:
        named = zip(self.names, self.funcs, strict=True)
        return [(name, layer) for name, func in named for layer in layers(func) if type(layer) is Runner]


def distinct_names(names: Sequence[str]) -> list[str]:
    """`names`, with a number after each that is repeated or that the completions table uses itself."""
    counts = Counter([*names, *TABLE_COLUMNS])
    taken = set(counts)
    result = []
    for name in names:
        if counts[name] > 1:
            numbered = (f"{name.strip('<>')}_{number}" for number in range(1, len(taken) + 2))
            name = next(candidate for candidate in numbered if candidate not in taken)
            taken.add(name)
        result.append(name)
    return result
