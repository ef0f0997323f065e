"""Sends requests to a judge or a served model. A process's requests to one server wait out its rate limit together."""

import asyncio
import email.utils
import math
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from gd2po_trl.common.credentials import remember_secrets
from gd2po_trl.common.messages import UserError, excerpt, logger
from gd2po_trl.common.pretrained import clean_token
from gd2po_trl.rewards.failures import GivenUp
from gd2po_trl.rewards.judges.grading import Refusal

MAX_COMPLETION_TOKENS = 4096
RETRIES = 3
MAX_WAIT = 600  # seconds
_SECONDS_TO_CONNECT = 5
_CAPS = {"max_tokens", "max_completion_tokens"}
_SHORTEST_PAUSE = 0.5  # seconds
_LONGEST_BACKOFF = 20.0
_A_MINUTES_LIMIT = 70.0  # the seconds after which a limit by the minute has lifted
_FILTERED = re.compile(
    r"content[_ ]?(management )?(filter|policy)|policy_?violation|(bio|cyber)_policy|invalid_prompt|prohibited_content"
    r"|data_?inspection_?failed|content exists risk|was flagged|(?<!case.)(?<!in)sensitive|敏感|guardrail|censorship"
    r"|safety_check|violates .{0,30}(guidelines|polic)|inappropriate content|high risk",
    re.IGNORECASE,
)
_NEVER_A_REFUSAL = (401, 402, 404, 429)  # these are about the key, the account or the model
_QUOTA_USED_UP = re.compile(
    r"insufficient[ _](quota|balance)|credit[ _]balance|per[ _-]?(day|month)|daily|monthly|spend(ing)?[ _](limit|cap)"
    r"|budget",
    re.IGNORECASE,
)
_ALIBABA = re.compile(r"aliyun|alibabacloud|Allocated quota")  # where `insufficient_quota` is a minute's tokens
_NEVER_FITS = "Request too large"  # OpenAI's 429 for one request with more tokens than a minute allows
CHECK_SERVER = "Check base_url, and that the server is up."
# For a server that turns away its first request, by the status.
_ADVICE = {
    **dict.fromkeys([401, 403], "Put its key in {api_key_env}."),
    404: "Check the model's name, and that base_url ends in /v1 or the like.",
}


class Unavailable(UserError):
    """A server is slow, busy or broken for now."""


class RateLimited(Unavailable, GivenUp):
    """A server's rate limit lasts longer than the judge may wait."""


@dataclass
class Pause:
    """A server's rate-limit pause, during which it is sent no requests. Times are on the monotonic clock."""

    until: float = -math.inf
    busy_since: float | None = None  # the first rate limit since the server last answered
    cause: str = ""

    def extend(self, now: float, retry_after: float, max_wait: float, cause: str) -> None:
        """Pause for as long as the server asks, and longer the longer it has been busy."""
        is_stale = now > self.until + _LONGEST_BACKOFF
        # A limit that has outlasted `max_wait` is not waited for again until the server has answered.
        if self.busy_since is None or (is_stale and self.until <= self.busy_since + max_wait):
            self.busy_since = now
        backoff = min(max((now - self.busy_since) / 2, _SHORTEST_PAUSE), _LONGEST_BACKOFF)
        self.until = max(self.until, now + max(retry_after, backoff))
        self.cause = cause

    def seconds_left(self, now: float, call_start: float, max_wait: float) -> float:
        """How long a call has to wait. The limit also counts from `busy_since`, so that queued calls share it."""
        if self.until <= now:
            return 0
        if self.until > min(call_start, now if self.busy_since is None else self.busy_since) + max_wait:
            raise RateLimited(f"its server's rate limit outlasts max_wait = {max_wait:g} s. {self.cause}")
        return self.until - now


_PAUSES: WeakValueDictionary[str, Pause] = WeakValueDictionary()  # by base URL, while some judge uses it


@dataclass
class JudgeClient:
    """The connection to one model on an OpenAI-compatible server. `Judge` describes the fields."""

    model: str
    base_url: str | None
    api_key_env: str
    timeout: float
    max_wait: float
    request: dict[str, Any]
    advice_on_fields: str = (  # for a server that refuses those of its first request
        "In `request`, null leaves out a field that it does not take: temperature, response_format or "
        "max_completion_tokens, which max_tokens also replaces."
    )
    _clients: dict[asyncio.AbstractEventLoop, Any] = field(default_factory=dict)  # a client is bound to its loop
    _pause: Pause | None = None
    _has_answered: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_clients": {}, "_pause": None}  # and so without the key

    async def complete(self, fields: dict[str, Any]) -> Any:
        """Request a completion of `messages` or a `prompt`, again after each rate limit. Others are `UserError`s."""
        import openai

        client = self._client()
        pause = self._pause = _PAUSES.setdefault(str(client.base_url).rstrip("/"), Pause())
        start = time.monotonic()
        while True:
            while seconds := pause.seconds_left(time.monotonic(), start, self.max_wait):
                await asyncio.sleep(seconds)
            cap = {} if (self.request | fields).keys() & _CAPS else {"max_completion_tokens": MAX_COMPLETION_TOKENS}
            merged = {"temperature": 0, **cap, **fields, **self.request}
            body = {name: value for name, value in merged.items() if value is not None}
            route, key = (client.chat.completions, "messages") if "messages" in body else (client.completions, "prompt")
            asked = {key: body.pop(key)}
            try:
                # The client's own timeout is for each read, and a server could dribble for ever.
                async with asyncio.timeout(self.timeout):
                    raw = await route.with_raw_response.create(model=self.model, **asked, extra_body=body)
                response = raw.parse()
                _raise_error_in_body(response, raw.http_response)
            except openai.APIStatusError as error:
                if cap and error.status_code in (400, 422) and "max_completion_tokens" in _server_said(error):
                    self._drop_default_cap(error)
                else:
                    self._pause_or_raise(error, pause)
            except (openai.APITimeoutError, TimeoutError) as error:
                raise Unavailable(describe(error)) from None
            except openai.OpenAIError as error:
                raise UserError(f"{describe(error)}. {CHECK_SERVER}") from None
            else:
                pause.busy_since = None
                self._has_answered = True
                return response

    async def disconnect(self) -> None:
        if client := self._clients.pop(asyncio.get_running_loop(), None):
            await client.close()

    def _drop_default_cap(self, error: Exception) -> None:
        """Stop sending the default token cap to a server that refuses it, as vLLM does with a shorter context."""
        if not self.request.keys() & _CAPS:  # or a request beside this one has done so
            self.request["max_completion_tokens"] = None
            logger.warning(
                f"The server of the judge {self.model!r} refuses the default cap of {MAX_COMPLETION_TOKENS} tokens, so "
                f"none is sent. To set one, put max_tokens in the judge's `request`. {describe(error)}"
            )

    def _pause_or_raise(self, error: Any, pause: Pause) -> None:
        """Extend the server's pause after a rate limit, and raise for any other error status."""
        status, said = error.status_code, _server_said(error)
        if status == 451 or (status not in _NEVER_A_REFUSAL and _FILTERED.search(said)):
            raise Refusal(describe(error)) from None
        retry_after = seconds_to_retry(error.response.headers)
        lifts_soon = 0 < retry_after <= _A_MINUTES_LIMIT or _ALIBABA.search(said)
        if status in (402, 403, 429) and _QUOTA_USED_UP.search(said) and not lifts_soon:
            raise GivenUp(f"the account has no quota or credit left. {describe(error)}") from None
        if _NEVER_FITS in said or (status < 500 and status not in (408, 409, 429)):
            advice = self.advice_on_fields if status in (400, 422) else _ADVICE.get(status, "")
            advice = "" if self._has_answered else advice.format(api_key_env=self.api_key_env)
            raise GivenUp(f"{describe(error)}. {advice}".rstrip()) from None
        if status not in (429, 503, 529):  # 529 is Anthropic's "overloaded"
            raise Unavailable(describe(error)) from None
        if not pause.cause:
            logger.warning(
                f"The server of {self.model!r} is busy or at its rate limit. Requests to it now pause "
                f"together, for up to max_wait = {self.max_wait:g} s. {describe(error)}"
            )
        pause.extend(time.monotonic(), retry_after, self.max_wait, describe(error))

    def _client(self) -> Any:
        from openai import AsyncOpenAI, Timeout

        loop = asyncio.get_running_loop()
        if loop not in self._clients:
            key = clean_token(os.environ.get(self.api_key_env), self.api_key_env)
            remember_secrets(key, "api_key")
            # The client insists on a key, and a local server often has none. Its retries would ignore the pause.
            timeout = Timeout(self.timeout, connect=_SECONDS_TO_CONNECT)
            self._clients[loop] = AsyncOpenAI(
                api_key=key or "none", base_url=self.base_url, timeout=timeout, max_retries=0
            )
        return self._clients[loop]


def _raise_error_in_body(response: Any, http_response: Any) -> None:
    """Raise the error that a gateway has put into the body of a 200, as if its `code` had been the status."""
    import openai

    error = getattr(response, "error", None)
    if isinstance(error, dict) and error.get("code") in range(400, 600) and not getattr(response, "choices", None):
        failure = openai.APIStatusError(str(error), response=http_response, body=error)
        failure.status_code = error["code"]
        raise failure


def seconds_to_retry(headers: Mapping[str, str]) -> float:
    """The wait that a response's headers ask for, in seconds or as a date, or else 0."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0)
    return 0


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {excerpt(_server_said(error) or 'no answer in time', 300)}"


def _server_said(error: Exception) -> str:
    """The status and the whole body of an error. The client's own message may lack the code that names the cause."""
    status = getattr(error, "status_code", None)
    return str(error) if status is None else f"{status} {getattr(error, 'body', None) or ''}"
