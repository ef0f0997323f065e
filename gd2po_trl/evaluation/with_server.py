"""Samples through an OpenAI-compatible server, with the client that judges use. It loads no weights."""

import asyncio
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gd2po_trl.common.credentials import redact
from gd2po_trl.common.files import digest
from gd2po_trl.common.messages import UserError, excerpt, logger
from gd2po_trl.common.optional_packages import require
from gd2po_trl.common.rows import prefill_of
from gd2po_trl.data.tokens import for_vllm, tokenize_prompts
from gd2po_trl.evaluation.decoding import DecodingBackend, Reply
from gd2po_trl.evaluation.held_out import is_selected
from gd2po_trl.evaluation.key import SERVER, without_gaps
from gd2po_trl.evaluation.sampling import Draw, Record, Row, Store, label_of_set
from gd2po_trl.evaluation.scores import Rollout
from gd2po_trl.rewards.failures import GivenUp, retrying
from gd2po_trl.rewards.judges.client import CHECK_SERVER, MAX_WAIT, RETRIES, JudgeClient, describe
from gd2po_trl.rewards.text import content_text, encodable, transcript
from gd2po_trl.runs.policy import Policy

# Servers have defaults of their own, such as a top_k of 40, so even a setting that is off is sent.
_WITHOUT_EFFECT = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
_HINTS = ("seed", "include_stop_str_in_output")  # which change no token's chance
_WHOLE_REPLIES = (None, "stop", "length", "eos", "eos_token", "stop_sequence", "end_turn")  # by finish_reason
_FAILURES_IN_A_ROW = 64  # beyond those that were under way together. The server then counts as gone


class Server:
    """A served model, as the flags of `verify` and `eval rewards` name it."""

    def __init__(self, base_url: str, model: str, api_key_env: str, concurrency: int, timeout: float) -> None:
        require("openai", "--base_url")
        if not base_url.lower().startswith(("http://", "https://")):
            raise UserError("--base_url must begin with http:// or https://, as in http://localhost:8000/v1.")
        advice = "If that is about a setting of the recipe, give one that the server takes, as with --temperature 1."
        self._client = JudgeClient(model, base_url, api_key_env, timeout, MAX_WAIT, {}, advice)
        self.model = model
        self.concurrency = concurrency
        self.description = redact({"base_url": base_url, "model": model})

    def __str__(self) -> str:
        return "{model!r} at {base_url}".format(**self.description)

    def fields_it_takes(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Try one request, and return its `fields` without those that the server refuses and that change nothing."""
        while True:
            try:
                asyncio.run(self._try(fields))
                return fields
            except Exception as error:  # also those of the client's HTTP library
                refused = [name for name in fields if isinstance(error, GivenUp) and name in str(error)]
                if spare := [name for name in refused if name in _HINTS or _WITHOUT_EFFECT.get(name) == fields[name]]:
                    fields = {name: value for name, value in fields.items() if name not in spare}
                elif "max_tokens" in refused and "max_completion_tokens" in str(error):  # its newer name
                    fields = {name.replace("max_tokens", "max_completion_tokens"): fields[name] for name in fields}
                else:
                    why = error if isinstance(error, UserError) else f"{describe(error)}. {CHECK_SERVER}"
                    raise UserError(f"Cannot use {self}: {why}") from None

    async def _try(self, fields: dict[str, Any]) -> None:
        try:
            await retrying(1, self._ask)(fields)
        finally:
            await self._client.disconnect()

    async def _ask(self, fields: dict[str, Any]) -> Record:
        response = await self._client.complete(fields)
        if not getattr(response, "choices", None):
            raise UserError(f"its answer has no completion: {excerpt(response, 200)}. {CHECK_SERVER}")
        choice = response.choices[0]
        message = choice.message.model_dump(warnings=False) if "messages" in fields else {"content": choice.text}
        tokens, limit = getattr(response.usage, "completion_tokens", None), fields.get("max_tokens", math.inf)
        if choice.finish_reason not in _WHOLE_REPLIES:  # what is left of such a reply would meet most ceilings
            raise GivenUp(f"its reply has ended with the finish_reason {excerpt(choice.finish_reason)}.")
        if 1 < limit < (tokens or 0):  # the trial asks for one token, which some servers round up
            raise GivenUp(f"it has ignored max_tokens = {limit}, and written {tokens} tokens.")
        return {
            "completion": encodable(content_text(message.get("content") or message.get("refusal"))),
            "reasoning": encodable(content_text(message.get("reasoning") or message.get("reasoning_content"))),
            "tokens": tokens,
            "is_cut_off": choice.finish_reason == "length",
        }

    def answers(self, requests: Sequence[dict[str, Any]]) -> Iterator[tuple[int, Record]]:
        """Yield each request's index with its record as it comes. That of a failed request has only an "error"."""
        waiting = iter(enumerate(requests))
        finished: asyncio.Queue[tuple[int, Record]] = asyncio.Queue()

        async def work() -> None:
            for index, fields in waiting:
                try:
                    record = await retrying(RETRIES, self._ask)(fields)
                except Exception as error:
                    record = {"error": str(error) if isinstance(error, UserError) else describe(error)}
                finished.put_nowait((index, record))

        with asyncio.Runner() as runner:
            workers = [runner.get_loop().create_task(work()) for _ in range(min(self.concurrency, len(requests)))]
            failures = 0
            try:
                for _ in requests:
                    index, record = runner.run(finished.get())
                    failures = failures + 1 if "error" in record else 0
                    if failures > self.concurrency + _FAILURES_IN_A_ROW:
                        raise UserError(
                            f"{failures} requests in a row to {self} have failed. Repeat the command to go on from "
                            f"here. The last: {record['error']}"
                        )
                    yield index, record
            finally:
                for worker in workers:
                    worker.cancel()
                runner.run(self._client.disconnect())


class ServedPolicy(Policy):
    """A served model. Its tokenizer and config are those of the recipe's `own` model."""

    def __init__(self, own: Policy, server: Server) -> None:
        vars(self).update(vars(own))
        self.server = server
        self.name = server.model
        self.label = "{model} at {base_url}".format(**server.description)
        self.folder = Path()
        self.description = {SERVER: server.description}


class ServerBackend(DecodingBackend):
    """The `Backend` of a served model. A request that fails counts as a failed call of each reward of its row."""

    def roll_out(self, sets: Mapping[str, Sequence[Row]], draws: Sequence[Draw], store: Store) -> list[Rollout]:
        policy = self._decoder.policy
        assert isinstance(policy, ServedPolicy)
        prompts = {name: self._sendable(rows, label_of_set(name)) for name, rows in sets.items()}
        asked = [prompts[draw.set][draw.index] for draw in draws]

        def ask(waiting: list[int], _already_done: int) -> Iterator[tuple[int, Record]]:
            trials = {isinstance(asked[place], str): self._trial(asked[place]) for place in waiting}
            taken = {is_text: policy.server.fields_it_takes(fields) for is_text, fields in trials.items()}
            requests = [self._request(taken[isinstance(asked[at], str)], asked[at], draws[at]) for at in waiting]
            return ((waiting[index], record) for index, record in policy.server.answers(requests))

        fields = ("completion", "reasoning", "tokens", "is_cut_off")
        made = store.load_or_make(self._origin(prompts), [draw.place for draw in draws], fields, ask, "Requests")
        records = {draws[index]: record for index, record in sorted(made)}
        replies = {draw: self._reply(record) for draw, record in records.items() if "error" not in record}
        if errors := [record["error"] for record in records.values() if "error" in record]:
            failure = f"{len(errors):,} of {len(draws):,} requests to {policy.server} have failed"
            if not replies:
                raise UserError(f"{failure}. The first: {errors[0]}")
            logger.warning(f"{failure}, and count as failed calls of their rewards. The first: {errors[0]}")
        scored = self._score(sets, replies.items(), len(replies))
        return [
            scored[draw]._replace(tokens=replies[draw].served_tokens)
            if draw in replies
            else self._failed(sets[draw.set][draw.index], record["error"])
            for draw, record in records.items()
        ]

    def _sendable(self, rows: Sequence[Row], label: str) -> list[Any]:
        """The rows' prompts, unless a server cannot be given them as the recipe's model would be."""
        prompts = [without_gaps(row["prompt"]) for row in rows]
        if any(not isinstance(prompt, str) and prefill_of(prompt) is not None for prompt in prompts):
            raise UserError(f"A prompt of the {label} ends in the model's own turn, which servers need not continue.")
        if {"image", "images"} & set(rows[0]):
            raise UserError(f"The {label} has images, and only text is sent to a server.")
        lengths = map(len, tokenize_prompts(self._decoder.tokenizer, prompts, **self._limit.template_options))
        if self._limit.max_length and max(lengths) > self._limit.max_length:
            raise UserError(f"A server cannot cut the long prompts of the {label}. Give --overlong_prompts drop.")
        return prompts

    def _trial(self, prompt: Any) -> dict[str, Any]:
        """The fields of a request for one token, after a greeting that is of the same kind as `prompt`."""
        sampling, strings = self._decoder.sampling, self._decoder.stops.strings
        fields = {"temperature": 0, **_WITHOUT_EFFECT, "seed": 0, "max_tokens": 1} | for_vllm(sampling.options)
        fields["top_k"] = fields["top_k"] or -1  # which more servers take for none than 0
        fields |= {"stop": strings, "include_stop_str_in_output": True} if strings else {}
        if isinstance(prompt, str):
            return fields | {"prompt": "Hello."}
        template = {"chat_template_kwargs": options} if (options := self._args.chat_template_kwargs) else {}
        return fields | template | {"messages": [{"role": "user", "content": "Hello."}]}

    def _request(self, trial: dict[str, Any], prompt: Any, draw: Draw) -> dict[str, Any]:
        seed = int(digest([self._decoder.sampling.seed, draw]), 16) % 2**31  # its own, or samples would be alike
        own = {"prompt": prompt, "messages": prompt, "seed": seed}
        own |= dict.fromkeys(["max_tokens", "max_completion_tokens"], self._budget)
        return {name: own.get(name, value) for name, value in trial.items()}

    def _reply(self, record: Record) -> Reply:
        """A record as the rewards would have had it from the recipe's model, with its thought and its end token."""
        text, stops = record["completion"], self._decoder.stops
        if thought := record["reasoning"]:
            opening = "" if "<think>" in self._limit.opening_of_replies else "<think>"
            is_closed = text or not record["is_cut_off"]
            text = f"{opening}{thought}</think>{text}" if is_closed else opening + thought
        ids = self._decoder.tokenizer.encode(text, add_special_tokens=False)
        ids += stops.tokens[:1] if not record["is_cut_off"] and stops.is_cut_off(ids) else []
        return Reply(text, ids, record["is_cut_off"], record["tokens"] or min(len(ids), self._budget))

    def _failed(self, row: Row, error: str) -> Rollout:
        failed = [name for name, func in self.rewards.items() if is_selected(func, row)]
        text = f"(The request has failed: {error})"
        return Rollout(transcript(row["prompt"]), text, dict.fromkeys(self.rewards), failed)
