"""`gd2po eval api-bank`: scores a model, or a file of its completions, on API-Bank."""

import argparse
from pathlib import Path
from typing import Any

import torch

from gd2po_trl.commands.startup import cpu_has_fast_bfloat16, hide_bars_in_logs, make_output_dir, tune_for_cpu
from gd2po_trl.common.files import digest
from gd2po_trl.common.messages import logger
from gd2po_trl.common.pretrained import context_length
from gd2po_trl.data.tokens import opening_of_replies, tokenize_prompts
from gd2po_trl.evaluation import api_bank
from gd2po_trl.evaluation.decoding import Decoder, Request
from gd2po_trl.evaluation.folder import describe_origin, write_results
from gd2po_trl.evaluation.sampling import Store
from gd2po_trl.evaluation.scores import Rollout, RowId, Scores
from gd2po_trl.goals.goal import ZERO_TO_ONE
from gd2po_trl.reporting.text_tables import print_table
from gd2po_trl.rewards.text import whole_reply
from gd2po_trl.runs.layout import API_BANK
from gd2po_trl.runs.output_folder import claimed
from gd2po_trl.runs.policy import Policy


def run(options: argparse.Namespace) -> None:
    questions = api_bank.load_questions(Path(options.data))
    wanted = {row: question for row, question in questions.items() if row[1] < (options.limit or len(questions))}
    folder = make_output_dir(options.output_dir)
    with claimed(folder):
        if options.completions:
            completions = api_bank.read_completions(Path(options.completions), wanted, questions)
        else:
            completions = _decode(options, wanted, digest([q.messages for q in questions.values()]), folder)
        _report(options, wanted, completions, folder)


def _report(
    options: argparse.Namespace,
    wanted: dict[api_bank.Place, api_bank.Question],
    completions: dict[api_bank.Place, str],
    folder: Path,
) -> None:
    scores = {row: api_bank.scores(completions[row], question) for row, question in wanted.items()}
    parts = {str(level): [scores[row] for row in wanted if row[0] == level] for level in api_bank.LEVELS}
    parts["all"] = list(scores.values())
    results = {name: api_bank.estimates(scored) for name, scored in parts.items()}

    def entry(part: str) -> dict[str, Any]:
        intervals = {name: estimate.interval for name, estimate in results[part].items()}
        return {**{name: e.mean for name, e in results[part].items()}, "rows": len(parts[part]), "intervals": intervals}

    by_level = {str(level): entry(str(level)) for level in api_bank.LEVELS}
    rows = [RowId.of({"prompt": question.messages}, has_environment=False) for question in wanted.values()]
    rollouts = [[Rollout("", completions[row], dict(scores[row]), failed=[])] for row in wanted]
    table = Scores.of_rollouts(rows, rollouts, {"accuracy": ZERO_TO_ONE, "format": ZERO_TO_ONE, "length": None})
    whole = {"rows": len(rows), "rewards": {name: estimate._asdict() for name, estimate in results["all"].items()}}
    metrics = {**entry("all"), "by_level": by_level, "sets": {API_BANK: whole}, "samples": 1}
    metrics |= {"decoded_as_in_training": True}  # the benchmark is defined as greedy
    metrics |= {"decoding": "greedy", **describe_origin(options.model)} if options.model else {}
    write_results(folder, metrics, {API_BANK: table}, {API_BANK: range(len(rows))})
    print_table(
        "API-Bank, with 95% intervals",
        ["level", "rows", "accuracy", "format", "length"],
        [(name, len(parts[name]), *(estimate.show() for estimate in results[name].values())) for name in parts],
    )


def _decode(
    options: argparse.Namespace, wanted: dict[api_bank.Place, api_bank.Question], data: str, folder: Path
) -> dict[api_bank.Place, str]:
    tune_for_cpu()
    hide_bars_in_logs()
    is_slow_in_half = not torch.accelerator.is_available() and not cpu_has_fast_bfloat16()
    dtype = "float32" if options.dtype == "auto" and is_slow_in_half else options.dtype
    policy = Policy(options.model, {"dtype": dtype, "trust_remote_code": options.trust_remote_code})
    decoder = Decoder(policy, options.batch_size, {} if options.use_vllm else None)
    context = min(api_bank.CONTEXT_TOKENS, context_length(policy.config) or api_bank.CONTEXT_TOKENS)
    prompts = tokenize_prompts(decoder.tokenizer, [question.messages for question in wanted.values()])
    requests = [
        Request({"level": level, "index": index}, ids, min(context - len(ids), options.max_new_tokens or context))
        for (level, index), ids in zip(wanted, prompts, strict=True)
    ]
    if overlong := sum(request.budget < 1 for request in requests):
        logger.warning(f"{overlong} prompts fill the context of {context} tokens. They count as wrong.")
    origin = {"data": data, "max_new_tokens": options.max_new_tokens}
    opening = opening_of_replies(decoder.tokenizer)
    records = decoder.load_or_decode(
        Store(folder, policy), origin, requests, lambda ids: {"completion": whole_reply(decoder.text(ids), opening)}
    )
    return {row: record["completion"] for row, (_, record) in zip(wanted, sorted(records), strict=True)}
