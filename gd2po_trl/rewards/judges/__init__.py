"""`Judge`: a language model behind any OpenAI-compatible server, as one reward for each criterion."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gd2po_trl.common.messages import UserError, excerpt, logger
from gd2po_trl.common.optional_packages import require
from gd2po_trl.goals.goal import Goal
from gd2po_trl.rewards.failures import GivenUp, retrying
from gd2po_trl.rewards.judges.client import CHECK_SERVER, MAX_WAIT, RETRIES, JudgeClient, Unavailable, describe
from gd2po_trl.rewards.judges.grading import Criterion, Refusal, ask, parse_criteria, read_verdict, without_thinking
from gd2po_trl.rewards.options import OnError, check_options, for_each_key, naming
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.rewards.reward import Reward

OnRefusal = str | float | Mapping[str, str | float]

_INSTRUCTIONS = "You grade the reply of an AI assistant. Judge each criterion by itself, and do not favour length."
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
        retries: int = RETRIES,
        reference_column: str | None = None,
        instructions: str | None = None,
        api_key_env: str = "OPENAI_API_KEY",
        request: Mapping[str, Any] | None = None,
        when: Mapping[str, Any] | None = None,
        on_error: OnError = "missing",
        on_refusal: OnRefusal = "worst",
        max_wait: float = MAX_WAIT,
        hide_thinking: bool = False,
    ) -> None:
        require("openai", "A judge")
        with naming(f"The judge {name!r}"):
            check_options(timeout=timeout, request=request, max_wait=max_wait)
            check_options(hide_thinking=hide_thinking, on_refusal=on_refusal)
            if set(request or ()) & set(_OURS_TO_SET):
                raise UserError(f"request must be a mapping without {_OURS_TO_SET}.")
            client = JudgeClient(model, base_url, api_key_env, timeout, max_wait, dict(request or {}))
            parsed, instructions = parse_criteria(criteria), instructions or _INSTRUCTIONS
            call = JudgeCall(name, client, parsed, reference_column, instructions, hide_thinking, on_refusal)
        super().__init__(
            call, name, keys=list(parsed), when=when, concurrency=concurrency or 1, retries=retries, on_error=on_error
        )


@dataclass(eq=False)
class JudgeCall:
    """The reward function behind a `Judge`, which describes the fields. It asks the server about one rollout."""

    name: str
    client: JudgeClient
    criteria: dict[str, Criterion]
    reference_column: str | None
    instructions: str
    hide_thinking: bool
    on_refusal: OnRefusal

    def __post_init__(self) -> None:
        self.__name__ = self.name
        self.reads = [*filter(None, [self.reference_column, *(each.column for each in self.criteria.values())])]
        self.metrics_by_rollout = [f"rewards/{self.name}/refused"]  # for the `Runner`, which sends equal requests once
        self._has_warned_of_refusals = False
        self._stated = for_each_key("on_refusal", self.on_refusal, list(self.criteria), default="worst")
        # "worst" is 0 until `fit_to_run` has seen which way the run pushes the criterion.
        scores = [0.0 if each == "worst" else None if isinstance(each, str) else float(each) for each in self._stated]
        self._refusal_scores = dict(zip(self.criteria, scores, strict=True))
        extremes = [0.0, 1.0, *filter(None, scores)]
        self.declared_range = min(extremes), max(extremes)

    @property
    def origin(self) -> Origin:
        args: dict[str, Any] = {"criteria": repr(self.criteria), "reference_column": self.reference_column}
        args["instructions"] = self.instructions
        # Their defaults are left out, so that older checkpoints record the same judge.
        if self.hide_thinking:
            args["hide_thinking"] = True
        if self.on_refusal != "worst":
            args["on_refusal"] = self.on_refusal
        return Origin(f"the judge {self.client.model}", args)

    async def __call__(self, **kwargs: Any) -> list[dict[str, float | None] | None]:
        questions, fields = self._request(**kwargs)
        if not questions:
            return [None]
        start = time.monotonic()
        scores: Mapping[str, float | None]
        try:
            response = await self.client.complete(fields)
            scores, reasoning = read_verdict(response, list(questions), fields["messages"])
        except Refusal as refusal:
            self._note_refusal(refusal)
            scores, reasoning = self._refusal_scores, f"Refused: {refusal}"
            metrics = {"refused": 1.0}
        else:
            metrics = {} if self.on_refusal == "error" else {"refused": 0.0}
            metrics["seconds"] = time.monotonic() - start
            for kind in ("prompt_tokens", "completion_tokens"):
                if isinstance(count := getattr(response.usage, kind, None), int):
                    metrics[kind] = count
        for metric, value in metrics.items():
            kwargs["log_metric"](f"rewards/{self.name}/{metric}", value)
        kwargs["log_extra"](f"{self.name}_reasoning", [reasoning])
        return [{name: scores[name] if name in questions else None for name in self.criteria}]

    def identify_call(self, **kwargs: Any) -> str:
        """The request as text, by which the `Runner` sends equal ones once."""
        return repr(self._request(**kwargs)[1])

    def _request(self, prompts: Any, completions: Any, **columns: Any) -> tuple[dict[str, str], dict[str, Any]]:
        """The questions that apply to the one rollout, by criterion, and the fields of the request that asks them."""
        row = {name: columns[name][0] for name in self.reads if name in columns}
        questions = {name: text for name, each in self.criteria.items() if (text := each.question_for(row))}
        reference = row.get(self.reference_column) if self.reference_column else None
        reply = completions[0]
        if self.hide_thinking:
            reply = without_thinking(reply, prompts[0], columns.get("reply_opening", [""])[0] or "")
        return questions, ask(self.instructions, questions, prompts[0], reply, reference)

    def _note_refusal(self, refusal: Refusal) -> None:
        cause = excerpt(str(refusal), 300)
        if self.on_refusal == "error":
            raise GivenUp(f"the judge refused to grade the reply: {cause}") from None
        if not self._has_warned_of_refusals:
            self._has_warned_of_refusals = True
            logger.warning(
                f"The judge {self.name!r} refused to grade a reply. By its on_refusal, such replies get "
                f"{self._refusal_scores}. They are counted in rewards/{self.name}/refused. The cause: {cause}"
            )

    def fit_to_run(self, index: int, reward: str, weight: float, goals: Sequence[Goal]) -> None:
        """Set the "worst" score of the criterion at `index`, which the run calls `reward`, by its weight and goals."""
        criterion, stated = list(self.criteria)[index], self._stated[index]
        directions: list[float] = [bound.direction for each in goals for bound in each.bounds]
        if stated == "missing" and directions:
            raise UserError(
                f"Reward {reward!r} has a bound, which could be met with on_refusal: missing however many replies the "
                "judge refuses. Give on_refusal a score for it, or 'error'."
            )
        if stated != "worst":
            return
        for goal in goals or [Goal()]:
            if goal.is_maximized:
                directions += goal.schedule.values() or [weight if goal.weight is None else goal.weight]
        is_high_good = {direction > 0 for direction in directions if direction}
        self._refusal_scores[criterion] = 1.0 if is_high_good == {False} else 0.0
        if len(is_high_good) == 2:
            logger.warning(
                f"Reward {reward!r} has no worst score, since its goal may push it either way. A reply that the judge "
                f"refuses gets 0. To choose, set the judge's on_refusal to {{{criterion}: SCORE}}."
            )

    async def check_server(self, retries: int) -> None:
        """Ask for a trial verdict. A server that is busy or slow gets a warning, and any other fault is an error."""
        try:
            await retrying(retries, self._trial)()
        except Unavailable as error:
            logger.warning(f"The judge {self.name!r} failed a first request, and may go on failing: {error}")
        except Exception as error:  # also those of the client's HTTP library
            place = self.client.base_url or os.environ.get("OPENAI_BASE_URL") or "OpenAI"
            why = error if isinstance(error, UserError) else f"{describe(error)}. {CHECK_SERVER}"
            raise UserError(f"The judge {self.name!r} cannot use {self.client.model!r} at {place}: {why}") from None
        finally:
            await self.client.disconnect()

    async def _trial(self) -> None:
        questions = {name: each.question or "Is the reply polite?" for name, each in self.criteria.items()}
        fields = ask(self.instructions, questions, "Hello.", "Hello to you too.", None)
        try:
            read_verdict(await self.client.complete(fields), list(questions), fields["messages"])
        except Refusal as refusal:
            cause = excerpt(str(refusal), 300)
            raise GivenUp(f"it refused to grade a greeting ({cause}). Reword the criteria or instructions.") from None
