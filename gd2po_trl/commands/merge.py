"""`gd2po merge`: merges an adapter into its base, and writes the whole model with its card and its verdict."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from gd2po_trl.commands.startup import check_is_free, hide_bars_in_logs, make_output_dir, tune_for_cpu
from gd2po_trl.common.messages import UserError, logger, printable, warn_on_error

if TYPE_CHECKING:
    from gd2po_trl.evaluation.verdict import Verdict
    from gd2po_trl.shipping.merging import StoredAdapter


def run(options: argparse.Namespace) -> int:
    tune_for_cpu()

    from gd2po_trl.evaluation.verdict import EXIT_STATUS
    from gd2po_trl.reporting.bounds import statement
    from gd2po_trl.reporting.model_card import write_card_of_merged
    from gd2po_trl.runs.layout import MODEL_CARD
    from gd2po_trl.shipping import hub, merging
    from gd2po_trl.shipping.merging import read_adapter

    hide_bars_in_logs()
    loading = {
        "dtype": options.dtype,
        "trust_remote_code": options.trust_remote_code or None,
        "token": options.hub_token,
    }
    adapter = read_adapter(options.adapter, options.base, {k: v for k, v in loading.items() if v is not None})
    verdict, verified_base = adapter.find_verdict(options.verdict)
    folder = Path(options.output_dir)
    check_is_free(options.output_dir, is_own=merging.holds_merge_of(folder, adapter))
    obstacle = _why_no_push(options, adapter, verdict)
    repo = None
    if options.push_to_hub and not obstacle:
        name = options.hub_model_id or folder.absolute().name
        repo = hub.check_write_access(name, options.hub_token, _is_private(options, adapter))

    model = adapter.merged()
    if verdict and (verified_base or options.base) and verified_base != adapter.policy.identity.base_weights:
        logger.warning(f"The verdict is left out: it is not known to be on the weights of {adapter.policy.base}.")
        verdict = None
        obstacle = _why_no_push(options, adapter, verdict)
    make_output_dir(options.output_dir)
    files = merging.write_merged(folder, model, adapter, verdict)
    with warn_on_error("The model card is missing or incomplete"):
        earlier = folder / MODEL_CARD  # which the user may have added to
        card = earlier if earlier.is_file() else adapter.card
        files.append(write_card_of_merged(folder, card, adapter.policy.base, repo, verdict))
    print(printable(f"Saved the merged model in {folder}"))
    if verdict:
        print(printable(statement(verdict)))
    else:
        print("It has no verdict. gd2po verify gives one, which --verdict puts in its card.")
    if obstacle and verdict:
        logger.warning(f"Nothing was pushed. {obstacle}")
        return EXIT_STATUS[verdict.verdict]
    if repo:
        hub.upload_model(folder, files, repo, "Merge the adapter", options.hub_token, options.hub_revision)
        print(f"Pushed it to the Hub as {repo}")
    return 0


def _why_no_push(options: argparse.Namespace, adapter: "StoredAdapter", verdict: "Verdict | None") -> str | None:
    """The reason where a FAIL or UNDECIDED forbids the push. Any other reason is an error."""
    obstacle = adapter.why_no_push(verdict) if options.push_to_hub else None
    if obstacle and (verdict is None or verdict.passed):
        raise UserError(f"Nothing was merged or pushed. {obstacle}")
    return obstacle


def _is_private(options: argparse.Namespace, adapter: "StoredAdapter") -> bool | None:
    """What the flag says. Without it, a private run or a private adapter on the Hub stays private."""
    from gd2po_trl.shipping import hub

    if options.hub_private_repo is not None:
        return options.hub_private_repo
    is_on_the_hub = not Path(options.adapter).is_dir()
    is_private = adapter.settings.get("hub_private_repo")
    return True if is_private or (is_on_the_hub and hub.is_private(options.adapter, options.hub_token)) else None
