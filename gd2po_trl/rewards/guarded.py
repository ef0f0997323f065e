"""What a trainer's `reward_funcs` holds in place of each reward."""

import asyncio
from typing import Any

from trl.trainer.utils import get_callable_name, is_async_callable

from gd2po_trl.rewards.adapters import Adapter, takes_any_keyword
from gd2po_trl.rewards.exits import exits_as_errors
from gd2po_trl.rewards.guard import BatchGuard
from gd2po_trl.rewards.types import RewardFunc, Scores


class Guarded(Adapter):
    """Stands in for a reward, with its class and attributes. Between batches, a call is just that of the reward."""

    _reward_name: str
    _guard: BatchGuard

    def __init__(self, func: RewardFunc, name: str, guard: BatchGuard) -> None:
        vars(self).update(__wrapped__=func, __name__=get_callable_name(func), _reward_name=name, _guard=guard)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._guard.prompts:
            return self.__wrapped__(*args, **kwargs)
        self._guard.start_async_rewards(kwargs)
        try:
            with exits_as_errors():
                return self._guard.checked(self.__wrapped__(*args, **self._with_opening(kwargs)), self._reward_name)
        except Exception as error:
            return self._guard.hold_back(error, self._reward_name)

    def _with_opening(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        if (
            not self._guard.opening
            or isinstance(self._guard.prompts[0], str)
            or not takes_any_keyword(self.__wrapped__)
        ):
            return kwargs
        return {"reply_opening": [self._guard.opening] * len(self._guard.prompts), **kwargs}

    def is_guarded_by(self, guard: BatchGuard, name: str) -> bool:
        return self._guard is guard and self._reward_name == name

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return self.__wrapped__.__class__

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == (other.__wrapped__ if isinstance(other, Guarded) else other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return guarded, (self.__wrapped__, self._reward_name, self._guard)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)


class AsyncGuarded(Guarded):
    async def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._guard.prompts:
            return await self.__wrapped__(*args, **kwargs)
        self._guard.start_async_rewards(kwargs)
        started = self._guard.take_started(self, kwargs)
        return await (self.run(*args, **kwargs) if started is None else asyncio.wrap_future(started))

    async def run(self, *args: Any, **kwargs: Any) -> Scores:
        try:
            with exits_as_errors(asyncio.current_task()):
                output = await self.__wrapped__(*args, **self._with_opening(kwargs))
                return self._guard.checked(output, self._reward_name)
        except Exception as error:
            return self._guard.hold_back(error, self._reward_name)


def guarded(func: RewardFunc, name: str, guard: BatchGuard) -> Guarded:
    func = func.__wrapped__ if isinstance(func, Guarded) else func
    return (AsyncGuarded if is_async_callable(func) else Guarded)(func, name, guard)
