"""`Judge`: a language model behind any OpenAI-compatible server, as one reward for each criterion."""

import asyncio
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from gd2po_trl.credentials import remember_secrets
from gd2po_trl.messages import UserError, excerpt, logger
from gd2po_trl.pretrained import clean_token
from gd2po_trl.rewards.judge_prompts import INSTRUCTIONS, TOP_SCORE, Criterion, ask, parse_criteria, read_verdict
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.rewards.reward import Reward
from gd2po_trl.rewards.runner import CallOptions, GivenUp

_LONGEST_PAUSE = 120  # seconds that a server may ask the client to wait between tries
_OURS_TO_SET = ("model", "messages", "stream", "n")


class Judge(Reward):
    """A language model as a judge. One request for each rollout yields the rewards `NAME_CRITERION`, from 0 to 1.

    Args:
        model: As the server names it.
        criteria: By name, a question, or `{"column": "rubric"}` to take each row's question from the data.
        base_url: Such as "http://localhost:8000/v1". By default `OPENAI_BASE_URL`, or else OpenAI's own.
        concurrency: Requests at once, from each process.
        timeout: Seconds for a request.
        retries: Further tries after an error of the server, and after an answer that cannot be read.
        reference_column: Shown to the judge as a correct answer.
        instructions: In place of ours on how to grade. The criteria and the form of the answer are added.
        api_key_env: The variable of the environment that holds the key.
        request: Further fields of each request, such as `max_tokens`. None leaves out `temperature` (0) or
            `response_format` (a JSON schema).
        when, on_error: As for `Reward`.
    """

    def __init__(
        self,
        model: str,
        criteria: Mapping[str, str | Mapping[str, str]],
        *,
        name: str = "judge",
        base_url: str | None = None,
        concurrency: int = 32,
        timeout: float = 120,
        retries: int = 3,
        reference_column: str | None = None,
        instructions: str | None = None,
        api_key_env: str = "OPENAI_API_KEY",
        request: Mapping[str, Any] | None = None,
        when: Mapping[str, Any] | None = None,
        on_error: str = "missing",
    ) -> None:
        if find_spec("openai") is None:
            raise UserError("A judge needs the openai package: install the judge extra.")
        try:
            parsed = parse_criteria(criteria)
            CallOptions(timeout=timeout)
            if not isinstance(request, Mapping | None) or set(request or ()) & set(_OURS_TO_SET):
                raise UserError(f"request must be a mapping without {_OURS_TO_SET}.")
        except UserError as error:
            raise UserError(f"The judge {name!r}: {error}") from None
        server = _Server(model, base_url, api_key_env, timeout, retries, dict(request or {}))
        asking = JudgeCall(name, server, parsed, reference_column, instructions or INSTRUCTIONS)
        options: dict[str, Any] = {
            "when": when,
            "concurrency": concurrency or 1,
            "retries": retries,
            "on_error": on_error,
        }
        super().__init__(asking, name, keys=list(parsed), **options)


@dataclass
class _Server:
    model: str
    base_url: str | None
    api_key_env: str
    timeout: float
    retries: int
    request: dict[str, Any]
    _clients: dict[asyncio.AbstractEventLoop, Any] = field(default_factory=dict)  # a client is bound to its loop

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_clients": {}}  # and so without the key

    async def complete(self, fields: dict[str, Any]) -> Any:
        """Request a chat completion. The client retries what is worth it, and waits as `Retry-After` says."""
        loop = asyncio.get_running_loop()
        if loop not in self._clients:
            self._clients[loop] = self._client()
        given = {
            name: value for name, value in {"temperature": 0, **fields, **self.request}.items() if value is not None
        }
        # The client's own timeout is for each read, and a server could dribble for ever.
        async with asyncio.timeout(self.timeout + self.retries * (self.timeout + _LONGEST_PAUSE)):
            create = self._clients[loop].chat.completions.create
            return await create(model=self.model, messages=given.pop("messages"), extra_body=given)

    async def disconnect(self) -> None:
        if client := self._clients.pop(asyncio.get_running_loop(), None):
            await client.close()

    def _client(self) -> Any:
        from openai import AsyncOpenAI

        key = clean_token(os.environ.get(self.api_key_env), self.api_key_env)
        remember_secrets(key, "api_key")
        # The client insists on a key, and a local server often has none.
        return AsyncOpenAI(
            api_key=key or "none", base_url=self.base_url, timeout=self.timeout, max_retries=self.retries
        )


class JudgeCall:
    """The reward function behind a `Judge`: it asks the server about one rollout."""

    def __init__(
        self, name: str, server: _Server, criteria: dict[str, Criterion], reference: str | None, instructions: str
    ) -> None:
        self.__name__ = name
        self._server = server
        self._criteria = criteria
        self._reference = reference
        self._instructions = instructions
        self.reads = [column for column in (reference, *(each.column for each in criteria.values())) if column]
        described = {"criteria": repr(criteria), "reference_column": reference, "instructions": instructions}
        self.origin = Origin(f"the judge {server.model}", described)

    async def __call__(self, **kwargs: Any) -> list[dict[str, float | None] | None]:
        import openai

        questions, fields = self._request(**kwargs)
        if not questions:
            return [None]
        start = time.monotonic()
        try:
            response = await self._server.complete(fields)
        except (openai.OpenAIError, TimeoutError) as error:
            raise GivenUp(_describe(error)) from None
        verdict = read_verdict(response, list(questions))
        kwargs["log_extra"](f"{self.__name__}_reasoning", [verdict.reasoning])
        kwargs["log_metric"](f"rewards/{self.__name__}/seconds", time.monotonic() - start)
        for kind in ("prompt_tokens", "completion_tokens"):
            if isinstance(count := getattr(response.usage, kind, None), int):
                kwargs["log_metric"](f"rewards/{self.__name__}/{kind}", count)
        return [{name: verdict.scores[name] / TOP_SCORE if name in questions else None for name in self._criteria}]

    def identify_call(self, **kwargs: Any) -> str:
        """The request as text, by which the `Runner` sends equal ones once."""
        return repr(self._request(**kwargs)[1])

    def _request(
        self, prompts: list[Any], completions: list[Any], **columns: Any
    ) -> tuple[dict[str, str], dict[str, Any]]:
        row = {name: columns[name][0] for name in self.reads if name in columns}
        questions = {name: text for name, each in self._criteria.items() if (text := each.question_for(row))}
        reference = row.get(self._reference) if self._reference else None
        return questions, ask(self._instructions, questions, prompts[0], completions[0], reference)

    async def check_server(self) -> None:
        """Send a trial request. A wrong address, key or model is an error; a busy server only gets a warning."""
        import openai

        server = self._server
        questions = dict.fromkeys(self._criteria, "Is the reply polite?")
        try:
            response = await server.complete(ask(self._instructions, questions, "Hello.", "Hello to you too.", None))
        except (openai.APITimeoutError, TimeoutError, openai.RateLimitError, openai.InternalServerError) as error:
            logger.warning(
                f"The judge {self.__name__!r} failed a first request, and may go on failing: {_describe(error)}"
            )
            return
        except Exception as error:  # the client's own errors, and those of its HTTP library
            advice = {
                **dict.fromkeys([401, 403], f"Put its key in {server.api_key_env}."),
                404: "Check the model's name, and that base_url ends in /v1 or the like.",
                **dict.fromkeys(
                    [400, 422], "In `request`, null leaves out a field such as temperature or response_format."
                ),
            }.get(getattr(error, "status_code", 0), "Check base_url, and that the server is up.")
            place = server.base_url or os.environ.get("OPENAI_BASE_URL") or "OpenAI"
            raise UserError(
                f"The judge {self.__name__!r} cannot use {server.model!r} at {place} ({_describe(error)}). {advice}"
            ) from None
        finally:
            await server.disconnect()
        if isinstance(response, str) and response.lstrip().startswith("<"):
            raise UserError(f"The judge {self.__name__!r} got a web page from {server.base_url}. Check base_url.")


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {excerpt(str(error) or 'no answer in time', 300)}"
