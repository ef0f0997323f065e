"""Builds what a recipe describes: its rewards, its trainer, and the back end that samples its model."""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from transformers import PrinterCallback, ProgressCallback
from trl import get_peft_config, get_quantization_config

from gd2po_trl.common import user_code
from gd2po_trl.common.credentials import redact
from gd2po_trl.common.files import digest
from gd2po_trl.common.messages import UserError, first_line, safe_cause
from gd2po_trl.common.optional_packages import install_advice
from gd2po_trl.common.processes import bars_are_clutter
from gd2po_trl.config import AsyncGD2POConfig, GD2POConfig, SharedConfig
from gd2po_trl.data.preprocessing import Data, is_chat
from gd2po_trl.data.splits import load_splits
from gd2po_trl.evaluation.decoding import DecodingBackend, policy_of, trainer_state_of
from gd2po_trl.evaluation.key import describe_decoding
from gd2po_trl.evaluation.sampling import Backend
from gd2po_trl.evaluation.with_server import ServedPolicy, Server, ServerBackend
from gd2po_trl.evaluation.with_transformers import SMALLEST_BATCH, Sampling
from gd2po_trl.recipe.files import note_redactions
from gd2po_trl.recipe.settings import Recipe, RewardEntry, load_rewards
from gd2po_trl.reporting.terminal import QuietProgressBar, StepLines
from gd2po_trl.rewards.text import RewardFunc
from gd2po_trl.runs.policy import Policy
from gd2po_trl.shipping.gate import requires_goals
from gd2po_trl.trainer import GD2POTrainer
from gd2po_trl.trainer.adapters.transformers_trainer import TrainerAdapter
from gd2po_trl.trainer.preflight import require_for_rewards, require_for_training

# The settings on which an episode depends. Those of training, such as DeepSpeed or a push, must not come along.
_EPISODE_FIELDS = (
    "max_prompt_length",
    "overlong_prompts",
    "max_completion_length",
    "max_tool_calling_iterations",
    "chat_template_kwargs",
    "vllm_structured_outputs_regex",
)
_OTHER_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "generation_kwargs", "seed", "bf16", "fp16"),
    *("use_cpu", "trust_remote_code", "reward_goals", "reward_weights", "use_vllm", "vllm_model_impl"),
    *("vllm_gpu_memory_utilization", "vllm_max_model_length", "share_prompts"),
)


def build_rewards(recipe: Recipe) -> list[RewardFunc]:
    """Import and build the rewards that a recipe names."""
    first = None
    if name := recipe.rewards.reward_model_name_or_path:  # TRL's key, so with the options that TRL gives it
        loading = recipe.model_init_kwargs
        args = recipe.args
        options = {"input_format": "trl", "chat_template_kwargs": args.chat_template_kwargs, "dtype": loading["dtype"]}
        options |= {"token": loading.get("token"), "trust_remote_code": args.trust_remote_code}
        first = RewardEntry(model=name, args=options)
    rewards = load_rewards(recipe.rewards.reward_funcs, first, recipe.folder)
    require_for_rewards(rewards)
    return rewards


def build_trainer(recipe: Recipe, resumes: bool) -> TrainerAdapter:
    """Build the trainer of `gd2po train`, with the recipe's data, rewards and model."""
    args, model = recipe.args, recipe.model
    args.model_init_kwargs = recipe.model_init_kwargs
    # The trainer checks this too, but only once the data and the rewards have loaded.
    require_for_training(args, loads_model=True, is_quantized=model.load_in_4bit or model.load_in_8bit)
    evaluates = args.eval_strategy != "no" or args.eval_on_start or requires_goals(args)
    training, evaluation = load_splits(recipe.data, True, evaluates)
    args.eval_on_start = args.eval_on_start and not resumes  # the first run has measured the start
    given = (model.model_name_or_path, build_rewards(recipe), args, training)
    with _refusals_as_user_errors():
        options = {
            "peft_config": get_peft_config(model),
            "processing_class": policy_of(recipe, None).processor if recipe.agent.chat_template else None,
            **agent_options(recipe),
        }
        if isinstance(args, AsyncGD2POConfig):
            from gd2po_trl.trainer.asynchronous.async_trainer import AsyncGD2POTrainer

            trainer: TrainerAdapter = AsyncGD2POTrainer(*given, **options)
        else:
            # A lone set without a name of the user's keeps TRL's metric names.
            held_out = evaluation if recipe.data.eval_datasets and evaluation else evaluation.get("test")
            trainer = GD2POTrainer(*given, held_out, quantization_config=get_quantization_config(model), **options)
    trainer.recipe, trainer.recipe_folder = recipe.values, recipe.folder
    trainer.shipper.saves_at_the_end = True
    note_redactions(recipe.values)
    trainer.pop_callback(PrinterCallback)
    if trainer.pop_callback(ProgressCallback) and not bars_are_clutter():
        trainer.add_callback(QuietProgressBar)
    trainer.add_callback(StepLines(lambda: trainer.evaluations.latest))
    return trainer


def policy_named(recipe: Recipe, options: argparse.Namespace) -> Policy:
    """The model that the flags of `verify` or `eval rewards` name, as files or behind a server."""
    if not options.base_url:
        return policy_of(recipe, options.model)
    if recipe.agent.tools or recipe.agent.environment_factory:
        raise UserError(
            "--base_url cannot run tools or environments: their turns need the model's own tokens, which a server "
            "does not give. Verify the model's files."
        )
    server = Server(options.base_url, options.model, options.api_key_env, options.concurrency, options.timeout)
    return ServedPolicy(policy_of(recipe, None), server)


@contextmanager
def backend_for(
    recipe: Recipe, policy: Policy, sampling: Sampling, data: Data, batch_size: int | None = None
) -> Iterator[Backend]:
    """The back end that samples `policy` as the recipe says. An environment may be tried on a row of `data`.

    Only a trainer can run TRL's loop of turns, so a recipe with tools or environments borrows one.
    """
    rewards = build_rewards(recipe)
    if not (recipe.agent.tools or recipe.agent.environment_factory):
        kind = ServerBackend if isinstance(policy, ServedPolicy) else DecodingBackend
        yield kind(recipe, policy, rewards, batch_size, sampling)
        return
    options = agent_options(recipe)
    # transformers takes a quantized model only with an adapter, and a new one changes nothing.
    if "quantization_config" in policy.options and not policy.adapter:
        options["peft_config"] = get_peft_config(recipe.model)
    with tempfile.TemporaryDirectory(prefix="gd2po-episodes-") as scratch:
        with _refusals_as_user_errors():
            args = _config_for_episodes(recipe.args, scratch, batch_size or SMALLEST_BATCH, sampling)
            trainer = _EpisodeTrainer(policy.load(), rewards, args, data, processing_class=policy.processor, **options)
        trainer.state = trainer_state_of(policy, recipe)
        origin = _what_episodes_depend_on(recipe) | sampling.recorded
        try:
            yield replace(trainer.backend("Episodes"), origin=origin, seed_after=sampling.seed_after)
        finally:
            trainer.end()


def decoding_of(recipe: Recipe, policy: Policy, sampling: Sampling, data: Data) -> dict[str, Any]:
    """The decoding's part of a `Key`, for `policy` on prompts like those of `data`."""
    given = (recipe.args, sampling, policy.generation_config, policy.tokenizer, is_chat(data))
    return describe_decoding(*given, **agent_options(recipe))


class _EpisodeTrainer(GD2POTrainer):
    """Never trains. Its `train_dataset` only shows the environments what a row looks like."""

    _announces_estimator = False


def _config_for_episodes(args: SharedConfig, output_dir: str, batch_size: int, sampling: Sampling) -> GD2POConfig:
    """A config that samples as `args` does, or greedily, and otherwise has nothing of it."""
    given: dict[str, Any] = {name: getattr(args, name) for name in (*_EPISODE_FIELDS, *_OTHER_FIELDS)}
    given |= {} if sampling.autocast else {"bf16": False, "fp16": False}
    if not sampling.is_random:
        greedy = {"temperature": 0.0} if args.use_vllm else {"do_sample": False}
        given["generation_kwargs"] = {**(args.generation_kwargs or {}), **greedy}
    return GD2POConfig(
        output_dir,
        num_generations=2,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=batch_size,
        max_steps=1,
        vllm_mode="colocate",  # a server's weights would be overwritten
        vllm_importance_sampling_correction=False,
        **given,
    )


def _what_episodes_depend_on(recipe: Recipe) -> dict[str, Any]:
    """What a stored episode and its rewards depend on, apart from the model, the data and the sampling."""
    paths = sorted(set(user_code.imported_files().values()))
    files = [file for path in paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    code = digest([file.read_bytes().hex() for file in files if file.is_file()])
    keys = ("tools", "environment_factory", "chat_template", "reward_funcs", "reward_model_name_or_path")
    return {
        **{name: digest(redact({name: recipe.values.get(name)})) for name in keys},
        **{name: getattr(recipe.args, name) for name in _EPISODE_FIELDS},
        "the code of rewards, tools or environments": code,
    }


def agent_options(recipe: Recipe) -> dict[str, Any]:
    """Import a recipe's tools and environments, as a trainer's keywords."""
    tools = [user_code.find(tool, recipe.folder, "tool") for tool in recipe.agent.tools or []]
    given = recipe.agent.environment_factory
    if isinstance(given, dict):
        environments: Any = {name: user_code.find(each, recipe.folder, "environment") for name, each in given.items()}
    else:
        environments = user_code.find(given, recipe.folder, "environment") if given else None
    return {"tools": tools or None, "environment_factory": environments}


@contextmanager
def _refusals_as_user_errors() -> Iterator[None]:
    """Around building a trainer: these are the errors with which TRL and PEFT refuse a setting."""
    try:
        yield
    except UserError:
        raise
    except (ValueError, OSError, ImportError, NotImplementedError) as error:
        raise UserError(install_advice(error) or first_line(error)) from safe_cause(error)
