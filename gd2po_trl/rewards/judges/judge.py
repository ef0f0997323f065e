"""`Judge`: a language model behind any OpenAI-compatible server, as one reward for each criterion."""

import math
import os
import time
from collections.abc import Mapping
from typing import Any

import tenacity

from gd2po_trl.common.messages import UserError, excerpt, logger
from gd2po_trl.common.optional_packages import require
from gd2po_trl.rewards.guard import GivenUp
from gd2po_trl.rewards.judges.client import JudgeClient, RateLimited, describe, is_passing
from gd2po_trl.rewards.judges.grading import (
    INSTRUCTIONS,
    TOP_SCORE,
    Criterion,
    OnRefusal,
    Refusal,
    RefusalScores,
    ask,
    parse_criteria,
    read_verdict,
    without_thinking,
)
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.rewards.reward import Reward
from gd2po_trl.rewards.runner import CallOptions

_OURS_TO_SET = ("model", "messages", "stream", "n")
_ADVICE_BY_STATUS = {
    **dict.fromkeys([401, 403], "Put its key in {api_key_env}."),
    404: "Check the model's name, and that base_url ends in /v1 or the like.",
    **dict.fromkeys(
        [400, 422],
        "In `request`, null leaves out a field that it does not take: temperature, response_format or "
        "max_completion_tokens, which max_tokens also replaces.",
    ),
}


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
        request: Further fields of each request. None leaves out `temperature` (0), `response_format` (a JSON schema)
            or `max_completion_tokens` (4096), which `max_tokens` replaces.
        when, on_error: As for `Reward`.
        on_refusal: The score of a reply that the provider refuses to grade: a number, "missing" or "worst", or a
            mapping of these by criterion. The worst is 0, or 1 under a negative weight or a ceiling. With "error", a
            refusal is a failed call.
        max_wait: Seconds for which requests wait out the server's rate limit.
        hide_thinking: Shows the judge the reply without the policy's thought.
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
        on_error: str | float | Mapping[str, float] = "missing",
        on_refusal: OnRefusal = "worst",
        max_wait: float = 600,
        hide_thinking: bool = False,
    ) -> None:
        require("openai", "A judge")
        try:
            parsed = parse_criteria(criteria)
            CallOptions(timeout=timeout)
            if not isinstance(request, Mapping | None) or set(request or ()) & set(_OURS_TO_SET):
                raise UserError(f"request must be a mapping without {_OURS_TO_SET}.")
            if isinstance(max_wait, bool) or not isinstance(max_wait, int | float) or not 0 <= max_wait < math.inf:
                raise UserError(f"max_wait must be a number of seconds, 0 or more; not {excerpt(max_wait)}.")
            if not isinstance(hide_thinking, bool):
                raise UserError(f"hide_thinking must be true or false, not {excerpt(hide_thinking)}.")
            client = JudgeClient(model, base_url, api_key_env, timeout, max_wait, dict(request or {}))
            asking = JudgeCall(
                name, client, parsed, reference_column, instructions or INSTRUCTIONS, hide_thinking, on_refusal
            )
        except UserError as error:
            raise UserError(f"The judge {name!r}: {error}") from None
        options: dict[str, Any] = {
            "when": when,
            "concurrency": concurrency or 1,
            "retries": retries,
            "on_error": on_error,
        }
        super().__init__(asking, name, keys=list(parsed), **options)


class JudgeCall:
    """The reward function behind a `Judge`: it asks the server about one rollout."""

    def __init__(
        self,
        name: str,
        client: JudgeClient,
        criteria: dict[str, Criterion],
        reference: str | None,
        instructions: str,
        hides_thinking: bool,
        on_refusal: OnRefusal,
    ) -> None:
        self.__name__ = name
        self._client = client
        self._criteria = criteria
        self._reference = reference
        self._instructions = instructions
        self._hides_thinking = hides_thinking
        self._has_warned_of_refusals = False
        self.refusal_scores = RefusalScores(on_refusal, list(criteria))
        self.known_range = self.refusal_scores.range
        self.metrics_by_rollout = [f"rewards/{name}/refused"]  # for the `Runner`, which sends equal requests once
        self.reads = [column for column in (reference, *(each.column for each in criteria.values())) if column]
        described: dict[str, Any] = {
            "criteria": repr(criteria),
            "reference_column": reference,
            "instructions": instructions,
        }
        # Their defaults are left out, so that older checkpoints record the same judge.
        if hides_thinking:
            described["hide_thinking"] = True
        if on_refusal != "worst":
            described["on_refusal"] = on_refusal
        self.origin = Origin(f"the judge {client.model}", described)

    async def __call__(self, **kwargs: Any) -> list[dict[str, float | None] | None]:
        import openai

        questions, fields = self._request(**kwargs)
        if not questions:
            return [None]
        log_metric = kwargs["log_metric"]
        start = time.monotonic()
        scores: Mapping[str, float | None]
        try:
            response = await self._client.complete(fields)
            verdict = read_verdict(response, list(questions), fields["messages"])
        except (openai.OpenAIError, TimeoutError) as error:
            raise (UserError if is_passing(error) else GivenUp)(describe(error)) from None
        except Refusal as refusal:
            self._note_refusal(refusal)
            scores = {name: self.refusal_scores.of(name) for name in questions}
            reasoning = f"Refused: {refusal}"
            log_metric(f"rewards/{self.__name__}/refused", 1.0)
        else:
            scores = {name: score / TOP_SCORE for name, score in verdict.scores.items()}
            reasoning = verdict.reasoning
            if not self.refusal_scores.is_failure:
                log_metric(f"rewards/{self.__name__}/refused", 0.0)
            log_metric(f"rewards/{self.__name__}/seconds", time.monotonic() - start)
            for kind in ("prompt_tokens", "completion_tokens"):
                if isinstance(count := getattr(response.usage, kind, None), int):
                    log_metric(f"rewards/{self.__name__}/{kind}", count)
        kwargs["log_extra"](f"{self.__name__}_reasoning", [reasoning])
        return [{name: scores.get(name) for name in self._criteria}]

    def identify_call(self, **kwargs: Any) -> str:
        """The request as text, by which the `Runner` sends equal ones once."""
        return repr(self._request(**kwargs)[1])

    def _request(
        self, prompts: list[Any], completions: list[Any], **columns: Any
    ) -> tuple[dict[str, str], dict[str, Any]]:
        row = {name: columns[name][0] for name in self.reads if name in columns}
        questions = {name: text for name, each in self._criteria.items() if (text := each.question_for(row))}
        reference = row.get(self._reference) if self._reference else None
        reply = completions[0]
        if self._hides_thinking:
            reply = without_thinking(reply, prompts[0], columns.get("reply_opening", [""])[0] or "")
        return questions, ask(self._instructions, questions, prompts[0], reply, reference)

    def _note_refusal(self, refusal: Refusal) -> None:
        cause = excerpt(str(refusal), 300)
        if self.refusal_scores.is_failure:
            raise GivenUp(f"the judge refused to grade the reply: {cause}") from None
        if not self._has_warned_of_refusals:
            self._has_warned_of_refusals = True
            scores = {name: self.refusal_scores.of(name) for name in self._criteria}
            logger.warning(
                f"The judge {self.__name__!r} refused to grade a reply. By its on_refusal, such replies get {scores}. "
                f"They are counted in rewards/{self.__name__}/refused. The cause: {cause}"
            )

    async def check_server(self, retries: int) -> None:
        """Ask for a trial verdict. A server that is busy or slow gets a warning, and any other fault is an error."""
        import openai

        client = self._client
        retrying = tenacity.AsyncRetrying(
            stop=tenacity.stop_after_attempt(1 + retries),
            wait=tenacity.wait_exponential(0.25, max=8),
            retry=tenacity.retry_if_exception(
                lambda e: isinstance(e, Exception) and not isinstance(e, GivenUp | Refusal) and is_passing(e)
            ),
            reraise=True,
        )
        try:
            await retrying(self._trial)
        except (openai.APITimeoutError, TimeoutError, RateLimited, openai.InternalServerError) as error:
            logger.warning(
                f"The judge {self.__name__!r} failed a first request, and may go on failing: {describe(error)}"
            )
        except Exception as error:  # also those of the client's HTTP library
            place = client.base_url or os.environ.get("OPENAI_BASE_URL") or "OpenAI"
            raise UserError(
                f"The judge {self.__name__!r} cannot use {client.model!r} at {place}: {self._explained(error)}"
            ) from None
        finally:
            await client.disconnect()

    async def _trial(self) -> None:
        questions = {name: each.question or "Is the reply polite?" for name, each in self._criteria.items()}
        fields = ask(self._instructions, questions, "Hello.", "Hello to you too.", None)
        response = await self._client.complete(fields)
        if isinstance(response, str) and response.lstrip().startswith("<"):
            raise GivenUp("it got a web page. Check base_url.")
        try:
            read_verdict(response, list(questions), fields["messages"])
        except UserError as error:
            raise UserError(
                f"in a trial, {error} A server that ignores response_format needs a model that answers in JSON alone "
                "when it is told to."
            ) from None

    def _explained(self, error: Exception) -> str:
        if isinstance(error, Refusal):
            return f"it refused to grade a greeting ({excerpt(str(error), 300)}). Reword the criteria or instructions."
        if isinstance(error, UserError | GivenUp):
            return str(error)
        advice = _ADVICE_BY_STATUS.get(getattr(error, "status_code", 0), "Check base_url, and that the server is up.")
        return f"{describe(error)}. {advice.format(api_key_env=self._client.api_key_env)}"
