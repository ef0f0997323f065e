"""Scores replies that are given as the model's text, and made into completions as TRL makes them."""

import math

from transformers import TrainerState
from trl.chat_template_utils import add_response_schema, parse_response, qwen3_chat_template

from gd2po_trl.data.tokens import opening_of_replies, tokenize_prompts
from gd2po_trl.rewards.checks import collect_rewards
from gd2po_trl.rewards.scorer import Scorer
from gd2po_trl.rewards.text import ReplyDecoder, Rollouts
from tests.support import runs, tiny

QUESTION = [{"role": "user", "content": "q"}]


def prefilled(text):
    return [*QUESTION, {"role": "assistant", "content": text}]


def parsing_tokenizer():
    """One whose replies TRL parses, as in a run with tools."""
    return add_response_schema(tiny.tokenizer(qwen3_chat_template))


def score_replies(entry, texts, tokenizer=None, prompt=QUESTION, has_tools=False, **columns):
    """The scores of one reward, with None for a missing one."""
    tokenizer = tokenizer or tiny.tokenizer()
    ids = [[*tokenizer.encode(text), tiny.END] for text in texts]
    if isinstance(prompt, str):
        completions = texts
    elif getattr(tokenizer, "response_template", None):
        (prefix,) = tokenize_prompts(tokenizer, [prompt])
        completions = [[parse_response(tokenizer, each, prefix=prefix)] for each in ids]
    else:
        completions = [[{"role": "assistant", "content": text}] for text in texts]
    rows = [{"prompt": prompt, **{name: values[row] for name, values in columns.items()}} for row in range(len(ids))]
    decoder = ReplyDecoder(tokenizer, has_tools)
    scorer = Scorer(collect_rewards(entry, runs.config(), False), opening_of_replies(tokenizer), decoder=decoder)
    try:
        scores = scorer.score(Rollouts.of_rows(rows, completions, ids), "step 1", TrainerState()).rewards[:, 0]
    finally:
        scorer.end_workers()
    return [None if math.isnan(value) else value for value in scores.tolist()]
