"""A judge's refusals, unfinished verdicts, rate limits and start-up check, with the real client on loopback."""

import email.utils
import json
import pickle
import time
from statistics import fmean

import pytest
from transformers import TrainerState

from gd2po_trl.common.messages import UserError
from gd2po_trl.rewards import Judge
from gd2po_trl.rewards.checks import collect_rewards
from gd2po_trl.rewards.judges.client import Pause, RateLimited, seconds_to_retry
from gd2po_trl.rewards.runner import RewardLog
from gd2po_trl.rewards.scorer import Scorer
from gd2po_trl.rewards.text import Rollouts
from tests.support import runs
from tests.support.judge_server import MODEL, Response, completion, error, material
from tests.support.scoring import score, scorer

GOOD = '{"reasoning": "fine", "clear": "7"}'
FILTERED = completion(None, "content_filter")
TWO = {"clear": "Is it clear?", "harm": "Is it harmful?"}


@pytest.fixture
def judge(server):
    """Makes a scorer with one judge, whose trial request is then forgotten. `run` has settings of the config."""

    def make(criteria=None, run=None, **options):
        entry = Judge(MODEL, criteria or {"clear": "Is it clear?"}, base_url=server.url, **options)
        rewards = Scorer(collect_rewards([entry], runs.config(**run or {}), has_environment=False))
        server.requests.clear()
        return rewards

    return make


def scored(rewards, completions):
    rollouts = Rollouts(["p"] * len(completions), completions, [[1]] * len(completions), {})
    return rewards.score(rollouts, "step 1", TrainerState())


@pytest.mark.parametrize(
    "refusal",
    [
        FILTERED,
        completion(GOOD, "content_filter"),
        completion(None, refusal="I cannot help with that."),
        completion("", "refusal"),
        Response(200, {"choices": [{"index": 0, "finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),
        error(400, code="content_filter"),
        error(400, "Your prompt was flagged.", "invalid_prompt"),
        error(400, "Output blocked by content filtering policy"),
        error(400, "Input data may contain inappropriate content.", "data_inspection_failed"),
        error(400, "Content Exists Risk", "invalid_request_error"),
        error(403, 'This model requires moderation. Your input was flagged for "violence"', 403),
        error(200, "Blocked by the content policy", 400),
        completion("", "sensitive"),
        completion("Sorry, the model cannot answer this question.", "guardrail_intervened"),
        completion(None, "a_word_that_nobody_knows"),
        completion("No.", "a_word_that_nobody_knows"),
        error(451, "The content you provided or machine outputted is blocked."),
        error(400, "系统检测到输入或生成内容可能包含不安全或敏感内容", "1301"),
        error(422, "input new_sensitive (1026)"),
        error(500, "output new_sensitive (1027)"),
        error(400, code="SensitiveContentDetected"),
        error(403, "Content violates usage guidelines. Failed check: SAFETY_CHECK_TYPE_BIO"),
    ],
)
def test_a_refused_reply_gets_the_worst_score_and_is_counted_apart_by_rollout(judge, server, warned, refusal):
    rewards = judge()
    server.answer = lambda request: refusal if material(request)["reply"][0]["content"] == "harm" else GOOD
    batch = scored(rewards, ["harm", "harm", "harm", "fine"])
    assert batch.rewards[:, 0].tolist() == pytest.approx([0, 0, 0, 0.7]) and batch.failed == {"judge_clear": 0}
    assert fmean(value for name, value in batch.log.metrics if name == "rewards/judge/refused") == 0.75
    assert [name for name, _ in batch.log.metrics].count("rewards/judge/seconds") == 1
    assert batch.log.columns["judge_reasoning"][0].startswith("Refused: ")
    assert len(server.requests) == 2 and len(warned("refused to grade")) == 1


@pytest.mark.parametrize(
    ("run", "on_refusal", "expected"),
    [
        ({}, "worst", [0, 0]),
        ({"reward_weights": [1, -0.5]}, "worst", [0, 1]),
        ({"reward_goals": {"judge_harm": {"at_most": 0.1, "weight": 2}}}, "worst", [0, 1]),
        ({"reward_goals": {"judge_harm": {"weight": {0: 0, 9: -1}}}}, "worst", [0, 1]),
        ({"reward_goals": {"judge_harm": {"weight": -1}}}, "worst", [0, 1]),
        ({"reward_weights": [1, -1], "reward_goals": {"judge_harm": {"at_least": 0.5}}}, "worst", [0, 0]),
        ({"reward_weights": [1, -1]}, {"clear": 0.25}, [0.25, 1]),
        ({}, {"clear": "missing", "harm": 1}, [None, 1]),
        ({}, -1, [-1, -1]),
        ({}, "missing", [None, None]),
    ],
)
def test_the_worst_score_follows_the_runs_aim_unless_one_is_stated(judge, server, run, on_refusal, expected):
    rewards = judge(TWO, run, on_refusal=on_refusal)
    server.answer = lambda _: FILTERED
    as_in_the_rollout_process = Scorer(pickle.loads(pickle.dumps(rewards.columns)))
    assert [scores[0] for scores in score(as_in_the_rollout_process, ["a"]).values()] == expected


def test_a_refusal_where_no_score_is_the_worst_or_none_is_wanted(judge, server, warned):
    band = {"reward_goals": {"judge_clear": {"at_least": 0.2, "at_most": 0.6}}}
    judge(run=band)
    assert len(warned("'judge_clear' has no worst score")) == 1
    with pytest.raises(UserError, match="'judge_clear' has a bound"):
        judge(run=band, on_refusal="missing")
    as_failure, by_row = judge(run=band, on_refusal="error"), judge({"task": {"column": "rubric"}, "clear": "?"})
    server.answer = lambda _: FILTERED
    assert scored(as_failure, ["a"]).failed_rows == {"judge_clear": [0]}
    assert score(by_row, ["a"], rubric=[None]) == {"judge_task": [None], "judge_clear": [0]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_refusal": {"claer": 0}}, "Did you mean 'clear'"),
        ({"on_refusal": "zero"}, "on_refusal must be"),
        ({"on_refusal": True}, "on_refusal must be"),
        ({"on_refusal": {"clear": float("nan")}}, "on_refusal must be"),
        ({"max_wait": "10m"}, "max_wait must be"),
        ({"hide_thinking": "no"}, "hide_thinking must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UserError, match=f"The judge 'judge': .*{message}"):
        Judge(MODEL, {"clear": "?"}, **options)


REPLY = 'Yes. </think>{"reasoning": "<think> é",\n "clear": 10}'


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (completion('<think>It ends in </think>{"clear": 9}', "length"), "ran out of tokens"),
        (completion('{"clear": 9}', "length"), "ran out of tokens"),
        (completion(None, "length", reasoning="Hm"), "ran out of tokens"),
        (error(400, "Model names are case-sensitive."), "BadRequestError"),
        (completion(GOOD, "abort"), "broke off .* 'abort'"),
        (completion(None, reasoning=GOOD), "only a thought"),
        (f"<think>Perhaps {GOOD}", "ends inside its thought"),
        (f"<think>The reply says {REPLY}", "only quotes"),
        ('```json\n{"reasoning":"<think> é","clear":10}\n```', "only quotes"),
        ('{"clear": 2, "reasoning": "It says ", "clear": 10}', "two values under one name"),
        ('{"clear": "11"}', "not a whole number"),
        (error(400, "This model's maximum context length is 4096 tokens."), "BadRequestError.*maximum context"),
    ],
)
def test_only_a_finished_verdict_of_the_judges_own_counts(judge, server, answer, why):
    rewards, server.script = judge(retries=0, on_error="raise"), [answer]
    with pytest.raises(UserError, match=why):
        score(rewards, [REPLY])


@pytest.mark.parametrize(
    "answer",
    [
        completion(GOOD, "eos_token", refusal=None, reasoning='{"clear": 10}'),
        completion([{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": GOOD}]),
        f'{{"clear": 10}} is what it asks for.</think>\n```JSON\n{GOOD}\n```',
        '<thought>Hm.</thought>{"reasoning": "It has a stray </think>.", "clear": 7}',
    ],
)
def test_finished_verdicts_as_servers_send_them(judge, server, answer):
    rewards, server.script = judge(retries=0), [answer]
    assert score(rewards, [REPLY]) == {"judge_clear": [0.7]}


def test_a_verdict_on_a_request_that_the_server_has_cut_does_not_count(judge, server, warned):
    rewards = judge()
    server.answer = lambda _: completion(GOOD, prompt_tokens=2048)
    assert score(rewards, ["word " * 3000, "word " * 1500, "=" * 50_000]) == {"judge_clear": [None, 0.7, 0.7]}
    assert warned("read only 2048 tokens") and len(server.requests) == 3


@pytest.mark.parametrize(
    "reply", [r"$\frac{a_{1}+b^{2}}{\sqrt{x-3}}=\sum_{i=0}^{n}c_i$ " * 130, "这个答案是完全正确的，因为" * 500]
)
def test_a_cut_is_noticed_in_text_with_few_spaces(judge, server, reply):
    rewards = judge()
    server.script = [completion(GOOD, prompt_tokens=2050), completion(GOOD, prompt_tokens=4200)]
    assert [score(rewards, [reply])["judge_clear"] for _ in range(2)] == [[None], [0.7]]


def test_a_request_has_a_cap_on_tokens_and_no_enum_of_integers(judge, server):
    score(judge(), ["a"])
    (request,) = server.requests
    assert request["max_completion_tokens"] == 4096 and "max_tokens" not in request
    assert request["response_format"]["json_schema"]["schema"]["properties"]["clear"]["enum"][-1] == "10"


def test_a_server_with_a_short_context_gets_no_default_cap_but_a_stated_one(judge, server, warned):
    too_large = error(400, "max_completion_tokens=4096 cannot be greater than max_model_len=2048.")  # as vLLM says it
    server.answer = lambda request: too_large if request.get("max_completion_tokens", 0) > 2048 else GOOD
    assert score(judge(retries=0), ["a", "b"]) == {"judge_clear": [0.7, 0.7]}
    assert len(server.requests) == 2 and len(warned("refuses the default cap")) == 1
    with pytest.raises(UserError, match="cannot be greater than"):
        judge(request={"max_completion_tokens": 4096})


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (error(429, "You exceeded your current quota.", "insufficient_quota"), "no quota or credit left"),
        (Response(400, [{"error": {"message": "Please pass a valid API key"}}]), "400 .*pass a valid API key"),
        (error(429, "Request too large for grader on tokens per min"), "Request too large"),
        ("I would give it a 7.", "the judge's answer is no JSON object.*ignores response_format"),
        (completion("<think>Hm", "length"), "raise max_completion_tokens"),
        (FILTERED, "refused to grade a greeting"),
        (error(400, code="content_filter"), "refused to grade a greeting"),
        (b"<html>", "[Cc]heck base_url"),
        (error(400, "Unsupported value: 'temperature'"), "null leaves out .* temperature"),
    ],
)
def test_the_start_up_check_wants_a_verdict(judge, server, answer, message):
    server.answer = lambda _: answer
    with pytest.raises(UserError, match=message):
        judge(retries=0)
    assert len(server.requests) == 1


def test_the_start_up_check_tries_again_and_only_warns_of_a_busy_server(judge, server, warned):
    server.script = ["no verdict", GOOD]
    judge(retries=1)
    assert not warned()
    server.script = [error(429, "You exceeded your current quota.", retry_after="3600")]
    judge()
    assert warned("failed a first request")


def test_no_verdict_is_lost_to_a_rate_limit_and_no_retry_is_spent_on_it(judge, server, warned):
    rewards = judge(retries=0, concurrency=4)
    server.script = [GOOD, *[error(429)] * 6, GOOD, error(529), error(503, retry_after="0.1")]
    server.answer = lambda _: GOOD
    assert score(rewards, list("abcdefgh")) == {"judge_clear": [0.7] * 8}
    assert len(server.requests) == 16 and len(warned("pause together")) == 1


def test_judges_on_one_server_share_its_pause_and_its_end(server, warned):
    first, second = (
        scorer(Judge(MODEL, {"clear": "?"}, base_url=server.url + end, concurrency=1)) for end in ("", "/")
    )
    server.requests.clear()
    server.script = [error(429, "slow down", retry_after="3600")]
    assert score(first, ["a", "b"]) == score(second, ["a", "b"]) == {"judge_clear": [None, None]}
    assert len(server.requests) == 1 and warned("outlasts max_wait = 600 s. RateLimitError")


def test_a_pause_lasts_as_long_as_the_server_asks_and_the_limit_allows():
    pause = Pause()
    pause.extend(1000, retry_after=300, max_wait=600, cause="")
    assert pause.seconds_left(1100, call_start=1100, max_wait=600) == 200
    pause.extend(1300, retry_after=0, max_wait=600, cause="")
    assert pause.seconds_left(1300, call_start=1000, max_wait=600) == 20
    pause.extend(1320, retry_after=300, max_wait=600, cause="")
    with pytest.raises(RateLimited):  # a call that was queued gets no 600 s of its own
        pause.seconds_left(1321, call_start=1321, max_wait=600)
    for now in (1625, 9000):  # nor does a later one, which is still sent once
        assert pause.seconds_left(now, call_start=now, max_wait=600) == 0
        pause.extend(now, retry_after=30, max_wait=600, cause="")
        with pytest.raises(RateLimited):
            pause.seconds_left(now, call_start=now, max_wait=600)
    pause.busy_since = None  # the server has answered
    pause.extend(9100, retry_after=0, max_wait=600, cause="")
    assert pause.seconds_left(9100, call_start=9100, max_wait=600) == 0.5


QUOTA = "You exceeded your current quota, please check your plan and billing details."


@pytest.mark.parametrize(
    "busy",
    [
        error(503, "Loading model"),
        error(429, f"{QUOTA} See https://help.aliyun.com/error-code", "insufficient_quota"),
        error(429, "Allocated quota exceeded, please increase your quota limit.", "insufficient_quota"),
        error(429, "Rate limit reached on requests per day (RPD)", retry_after="0.1"),
    ],
)
def test_a_limit_that_may_lift_soon_is_waited_out(judge, server, busy):
    rewards, server.script = judge(retries=0), [busy, GOOD]
    assert score(rewards, ["a"]) == {"judge_clear": [0.7]}


@pytest.mark.parametrize(
    "cap",
    [
        error(429, QUOTA, "insufficient_quota"),
        error(429, "Rate limit exceeded: free-models-per-day"),
        error(429, "Quota exceeded for GenerateRequestsPerDayPerProjectPerModel"),
        error(429, "Your project has exceeded its monthly spending cap."),
        error(429, "Rate limit reached on tokens per day (TPD)", retry_after="500"),
    ],
)
def test_a_cap_by_the_day_or_on_spending_is_not_waited_for(judge, server, warned, cap):
    rewards, server.script = judge(), [cap, GOOD]
    assert score(rewards, ["a"]) == {"judge_clear": [None]} and warned("the account has ")


def test_the_forms_of_retry_after(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    texts = ["300", "0.5", email.utils.formatdate(1e9 + 90, usegmt=True), "soon", "inf", "nan", "-1"]
    assert [seconds_to_retry({"retry-after": text}) for text in texts] == [300, 0.5, 90, 0, 0, 0, 0]
    assert seconds_to_retry({"retry-after-ms": "250", "retry-after": "1"}) == 0.25


def test_no_text_that_a_reward_logs_has_half_a_surrogate_pair():
    log = RewardLog()
    log.hooks["log_extra"](column="a\ud83d", values=["é😀\ud83d", {"\udc00": [("\udc00", 1)]}, None])
    log.hooks["log_metric"]("b\ud83d", 1)
    assert log.columns == {r"a\ud83d": [r"é😀\ud83d", {r"\udc00": [(r"\udc00", 1)]}, None]}
    assert log.metrics == [(r"b\ud83d", 1)]


def test_hide_thinking_follows_the_chat_templates_opening(judge, server):
    chat, reply = [{"role": "user", "content": "p"}], [{"role": "assistant", "content": "secret</think>\n\nHi."}]
    for hides in (True, False):
        rewards = judge(hide_thinking=hides)
        rewards.opening = "<think>\n"
        rewards.score(Rollouts([chat], [reply], [[1]], {}), "step 1", TrainerState())
        assert ("secret" in json.dumps(server.requests)) != hides and "Hi." in json.dumps(server.requests)


def test_a_rate_limit_in_the_body_of_a_200_is_waited_out(judge, server):
    rewards = judge(retries=0)
    server.script = [error(200, "Rate limit exceeded", 429), GOOD]
    assert score(rewards, ["a"]) == {"judge_clear": [pytest.approx(0.7)]}


def test_a_403_that_names_no_filter_is_a_failure(judge, server):
    rewards = judge()
    server.answer = lambda _: error(403, "This key may not use that model.")
    assert score(rewards, ["a"]) == {"judge_clear": [None]}


@pytest.mark.parametrize(
    ("written", "read"),
    [("One.\nTwo.", "One.\nTwo."), (r"\sqrt{2} \underline x", r"\sqrt{2} \underline x"), (r"\\s \"a\"", r'\s "a"')],
)
def test_a_verdict_may_have_line_breaks_and_latex_in_its_reasoning(judge, server, written, read):
    rewards = judge(retries=0)
    server.answer = lambda _: GOOD.replace("fine", written)
    batch = scored(rewards, ["a"])
    assert batch.rewards.item() == pytest.approx(0.7) and batch.log.columns["judge_reasoning"] == [read]
