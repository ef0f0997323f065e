"""The `gd2po` command: parses, hands over, and turns a user's mistake into one plain message."""

import argparse
import importlib
import io
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from gd2po_trl.advantages.options import DEFAULTS
from gd2po_trl.common.credentials import redact_command_line, redact_text
from gd2po_trl.common.messages import RewardError, UserError, is_main_process, logger, printable
from gd2po_trl.common.optional_packages import install_advice

_RECIPE_HELP = "a YAML file, or the name of a shipped recipe such as quickstart"
_VERIFY_HELP = "judge a model by a recipe's bounds; exits with 0 for PASS, 3 for FAIL and 4 for UNDECIDED"
_MERGE_HELP = "merge an adapter into its base, and give the merged model its own verdict and card"
_BATCH_HELP = "completions decoded at once; default: 8 to 128, by their length"
_DTYPES = ["auto", "float32", "bfloat16", "float16"]
_OVERRIDES = (
    "Any further --key value overrides that key of the recipe. --reward_goals.REWARD and --reward_goals.REWARD.KEY "
    "change one goal alone, and null removes it."
)


def build_parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gd2po", description="Train language models on several rewards with GD²PO.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        group: argparse._SubParsersAction, name: str, module: str, text: str, **options: Any
    ) -> argparse.ArgumentParser:
        command = group.add_parser(name, help=text, description=text, allow_abbrev=False, **options)
        command.set_defaults(module=module, parser=command)
        return command

    train = add(commands, "train", "train", "train a model from a recipe", add_help=False, epilog=_OVERRIDES)
    train.add_argument("-h", "--help", action="store_true", help="show this help and the recipe's keys")
    train.add_argument("--config", help=_RECIPE_HELP)

    evaluations = commands.add_parser("eval", help="evaluate a model").add_subparsers(required=True, metavar="TASK")
    api_bank = add(evaluations, "api-bank", "eval_api_bank", "score tool calls on API-Bank")
    api_bank.add_argument("--data", required=True, help="the folder with level-{1,2,3}-api_processed.json")
    source = api_bank.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", help="a model, adapter or checkpoint")
    source.add_argument("--completions", help='JSON Lines of {"level", "index", "completion"}')
    api_bank.add_argument("--limit", type=_count, help="only the first rows of each level")
    api_bank.add_argument("--max_new_tokens", type=_count, help="default: what the 4,096-token context leaves")
    api_bank.add_argument("--dtype", default="auto", choices=_DTYPES)
    api_bank.add_argument("--trust_remote_code", action="store_true")
    rewards = add(
        evaluations, "rewards", "eval_rewards", "each reward's mean on a recipe's evaluation sets", epilog=_OVERRIDES
    )
    verify = add(commands, "verify", "verify", _VERIFY_HELP, epilog=_OVERRIDES)
    verify.add_argument("--confidence", type=float, default=0.95, help="of the verdict (default: 0.95)")
    for command, without_samples in ((rewards, "greedy"), (verify, "1")):
        command.add_argument("--config", required=True, help=_RECIPE_HELP)
        command.add_argument("--model", help="a model, adapter or checkpoint; default: the recipe's model")
        served = command.add_argument_group("a served model")
        served.add_argument("--base_url", help="of an OpenAI-compatible server, whose name for the model is --model")
        served.add_argument("--api_key_env", default="OPENAI_API_KEY", help="holds its key (default: %(default)s)")
        served.add_argument("--concurrency", type=_count, default=32, help="requests at once (default: %(default)s)")
        served.add_argument("--timeout", type=_count, default=600, help="seconds a request (default: %(default)s)")
        command.add_argument("--limit", type=_count, help="only the first rows of each set")
        command.add_argument("--unique_prompts", action="store_true", help="leave out the repeats of a prompt")
        about_samples = f"sample K completions a prompt, as training does; default: {without_samples}"
        command.add_argument("--samples", type=_count, metavar="K", help=about_samples)
    for command in (api_bank, rewards, verify):
        command.add_argument("--output_dir", required=True)
        command.add_argument("--batch_size", type=_count, help=_BATCH_HELP)
        command.add_argument("--use_vllm", action="store_true", help="decode with vLLM")

    merge = add(commands, "merge", "merge", _MERGE_HELP, epilog=_OVERRIDES)
    merge.add_argument("adapter", metavar="ADAPTER", help="a run's folder, a checkpoint or a Hub id")
    merge.add_argument("--output_dir", required=True)
    merge.add_argument("--verdict", metavar="FOLDER", help="the output_dir of gd2po verify; default: the run's own")
    merge.add_argument("--config", help="the recipe by which to verify the merged model; default: the verdict's own")
    merge.add_argument("--batch_size", type=_count, help=_BATCH_HELP)
    merge.add_argument("--base", help="the base model, where it is not where the adapter says")
    merge.add_argument("--dtype", choices=_DTYPES, help="default: as in training, or else the base's")
    merge.add_argument("--trust_remote_code", action="store_true")
    for flag in ("--push_to_hub", "--hub_private_repo"):
        merge.add_argument(flag, nargs="?", const=True, type=_switch, metavar="true|false")
    merge.add_argument("--hub_model_id", help="default: the name of output_dir")
    merge.add_argument("--hub_revision", help="the branch to push to")
    merge.add_argument("--hub_token", help="default: that of hf auth login, or HF_TOKEN")

    diagnose = add(commands, "diagnose", "diagnose", "report whether and how rewards conflict", epilog=_OVERRIDES)
    if any(word.startswith("--config") for word in argv) and argv[1:] and argv[1].startswith("-"):
        diagnose.set_defaults(path=None)  # or it would take the value of an override
    else:
        diagnose.add_argument("path", nargs="?", help="a run's folder, or a table with one rollout a row")
    diagnose.add_argument("--config", help=f"sample rollouts instead: {_RECIPE_HELP}")
    diagnose.add_argument("--output_dir", required=True)
    diagnose.add_argument("--rewards", nargs="+", metavar="COLUMN", help="default: the other numeric columns")
    diagnose.add_argument("--group_by", nargs="+", metavar="COLUMN", help="default: group or prompt, with step")
    diagnose.add_argument("--reward_weights", nargs="+", type=float, metavar="W", help="default: the run's, or 1 each")
    diagnose.add_argument("--reward_goals", metavar="YAML", help="default: the run's or the recipe's")
    diagnose.add_argument("--snr_threshold", type=float, help=f"default: the run's, or {DEFAULTS.snr_threshold}")
    diagnose.add_argument("--decimal", choices=[".", ","], help="the table's decimal mark, where it is unclear")
    diagnose.add_argument("--num_prompts", type=_count, default=64, help="prompts to sample for (default: 64)")

    compare = add(commands, "compare", "compare", "compare runs or evaluations, and name the best")
    compare.add_argument("runs", nargs="+", metavar="RUN", help="folders; the others are measured against the first")
    compare.add_argument("--output_dir", required=True)
    compare.add_argument("--reward_goals", metavar="YAML", help="what to choose by; default: the runs' own goals")
    compare.add_argument(
        "--tolerance", type=float, default=0.0, help="a bound counts as met within this share of its level (default: 0)"
    )

    dashboard = add(commands, "dashboard", "dashboard", "save a wandb workspace with GD²PO's charts")
    dashboard.add_argument("--entity", required=True)
    dashboard.add_argument("--project", required=True)
    dashboard.add_argument("--name", default="GD2PO", help="the workspace's name")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand in `argv`, and return the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    options, overrides = build_parser(argv).parse_known_args(argv)
    if overrides and options.module != "train" and not getattr(options, "config", None):
        hint = ". Keys of a recipe need --config" * hasattr(options, "config")
        options.parser.error(f"unrecognized arguments: {' '.join(redact_command_line(overrides))}{hint}")
    options.overrides = overrides
    if isinstance(sys.stdout, io.TextIOWrapper):  # a log file in a narrow encoding must not end a run at its first ≥
        sys.stdout.reconfigure(errors="backslashreplace")
    level = logger.level
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        return importlib.import_module(f"gd2po_trl.commands.{options.module}").run(options) or 0
    except UserError as error:
        return _fail(str(error))
    except RewardError as error:
        if advice := install_advice(error.__cause__):
            return _fail(f"{error}\n{advice}")
        if error.__cause__ is not None:
            print(printable(redact_text("".join(traceback.format_exception(error.__cause__)))), file=sys.stderr)
        return _fail(str(error))
    except ImportError as error:
        if advice := install_advice(error):
            return _fail(advice)
        raise
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _fail(message: str) -> int:
    process = "" if is_main_process() else f" (process {os.environ['RANK']})"
    print(printable(redact_text(f"gd2po: error{process}: {message}")), file=sys.stderr)
    return 1


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(version("gd2po-trl"))
        parser.exit()


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}")
    return text.lower() == "true"


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, not {text!r}")
    return int(text)
