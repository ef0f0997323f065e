"""Decodes with a vLLM engine that lives for one call."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from accelerate.utils import release_memory
from pydantic import ValidationError
from safetensors import SafetensorError
from transformers import GenerationConfig

from gd2po_trl.common.messages import UserError, first_line, logger, safe_cause
from gd2po_trl.common.pretrained import context_length
from gd2po_trl.data.tokens import for_vllm
from gd2po_trl.evaluation.with_transformers import Sampling
from gd2po_trl.recipe.settings import Recipe
from gd2po_trl.runs.policy import Policy, Unmergeable, check_base, merge

if TYPE_CHECKING:
    from vllm import LLM, SamplingParams

_PROMPTS_A_CALL = 512  # vLLM batches by itself; this is how often completions reach the disk
_LOWEST_BIAS = -100
_SECONDS_TO_END = 60  # after its own 5, vLLM kills the processes that hold the GPU, and does not wait for them
# Our names and vLLM's.
_RECIPE_KEYS = {
    "vllm_gpu_memory_utilization": "gpu_memory_utilization",
    "vllm_max_model_length": "max_model_len",
    "vllm_model_impl": "model_impl",
    "vllm_tensor_parallel_size": "tensor_parallel_size",
}
_HUB_OPTIONS = {"revision": "revision", "token": "hf_token", "cache_dir": "download_dir"}


def engine_options(recipe: Recipe) -> dict[str, Any]:
    """The options for vLLM's `LLM` that a recipe states. TRL's defaults would leave most of the GPU to a trainer."""
    if recipe.args.vllm_mode == "server":
        logger.warning("vllm_mode is ignored: a server may hold other weights, so this command starts an engine.")
    stated = {theirs: getattr(recipe.args, key) for key, theirs in _RECIPE_KEYS.items() if key in recipe.values}
    return {name: value for name, value in stated.items() if value is not None}


def decode_with_vllm(
    policy: Policy,
    sampling: Sampling,
    stops: list[int],
    prompts: list[list[int]],
    budgets: list[int],
    stated: dict[str, Any],
) -> Iterator[list[int]]:
    """Start a vLLM engine, with the `stated` options, and yield the new tokens of each prompt."""
    params = {budget: _sampling_params(policy, sampling, stops, budget) for budget in set(budgets)}
    # vLLM does not start unless its cache can hold one sequence of this length, by default the model's whole context.
    needed = max(len(ids) + budget for ids, budget in zip(prompts, budgets, strict=True))
    options = {"max_model_len": min(needed, context_length(policy.config) or needed), **stated}
    if 0 < options["max_model_len"] <= (longest := max(map(len, prompts))):
        raise UserError(
            f"A prompt of {longest} tokens leaves no room in vLLM's context of {options['max_model_len']}. "
            "Lower max_prompt_length, or raise vllm_max_model_length."
        )
    # Under autocast, the policy's own dtype is only that of the optimizer's weights.
    options["dtype"] = sampling.autocast or policy.options.get("dtype") or "auto"
    with _engine(policy, options) as engine:
        for start in range(0, len(prompts), _PROMPTS_A_CALL):
            rows = slice(start, start + _PROMPTS_A_CALL)
            inputs = [{"prompt_token_ids": ids} for ids in prompts[rows]]
            with _as_user_error("decode"):
                outputs = engine.generate(inputs, [params[budget] for budget in budgets[rows]], use_tqdm=False)
            yield from (list(output.outputs[0].token_ids) for output in outputs)


def _sampling_params(policy: Policy, sampling: Sampling, stops: list[int], budget: int) -> "SamplingParams":
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    options: dict[str, Any] = {"stop_token_ids": stops, "temperature": 0.0}
    if (image_token := getattr(policy.config, "image_token_id", None)) is not None and sampling.uses_model_defaults:
        options["logit_bias"] = {image_token: _LOWEST_BIAS}
    options |= for_vllm(sampling.options)
    options.pop("eos_token_id", None)  # it is among the stops
    with _as_user_error("take the sampling settings or generation_kwargs", TypeError):
        if isinstance(structure := options.get("structured_outputs"), dict):
            options["structured_outputs"] = StructuredOutputsParams(**structure)
        return SamplingParams(max_tokens=budget, **options)


@contextmanager
def _engine(policy: Policy, options: dict[str, Any]) -> Iterator["LLM"]:
    from vllm import LLM

    # As `vllm serve` does. A fork of a process that has used OpenMP or CUDA hangs or fails.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    if "quantization_config" in policy.options:
        logger.warning("vLLM decodes without the recipe's quantization. To keep that, decode without use_vllm.")
    with ExitStack() as stack:
        if policy.adapter:
            source = {"model": stack.enter_context(merged_folder(policy))}
        else:
            hub = {theirs: policy.options[key] for key, theirs in _HUB_OPTIONS.items() if key in policy.options}
            source = {"model": policy.base, **hub}
        with _as_user_error(f"start with {policy.name!r}", OSError, RuntimeError):
            engine = LLM(
                trust_remote_code=policy.options.get("trust_remote_code", False),
                language_model_only=True,  # the prompts are text, and a merged folder has no image processor
                **source,
                **options,
            )
        stack.callback(release_memory)
        stack.callback(engine.llm_engine.engine_core.shutdown, timeout=_SECONDS_TO_END)
        yield engine


@contextmanager
def _as_user_error(action: str, *also: type[Exception]) -> Iterator[None]:
    from vllm.exceptions import VLLMValidationError

    refusals = (ValueError, VLLMValidationError, *also)
    try:
        yield
    except refusals as error:
        cause = error.errors()[0] if isinstance(error, ValidationError) else None
        reason = " ".join([*map(str, cause["loc"]), cause["msg"]]) if cause else first_line(error)
        raise UserError(f"vLLM cannot {action}: {reason}") from safe_cause(error)


@contextmanager
def merged_folder(policy: Policy) -> Iterator[str]:
    """Merge the policy's adapter into its base, and yield a temporary folder with the whole model.

    vLLM's own LoRA takes only some adapters, and only in half precision. Merged weights are what it gets in training.
    """
    with tempfile.TemporaryDirectory(prefix="gd2po-merged-") as folder:
        logger.info(f"Merging the adapter into its base for vLLM, in {folder}.")
        _save_merged(policy, folder)
        yield folder


def _save_merged(policy: Policy, folder: str) -> None:
    try:
        check_base(policy.base, policy.config)
        model = merge(policy.load(for_merging=True)).model
    except Unmergeable as reason:
        raise UserError(
            f"vLLM needs the adapter {policy.name!r} merged into its base, but {reason}. Decode without use_vllm."
        ) from reason.__cause__
    model.generation_config = GenerationConfig()  # each request has its own, and transformers will not save some
    try:
        model.save_pretrained(folder)
        policy.tokenizer.save_pretrained(folder)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot write the merged model to {folder}: {first_line(error)}. TMPDIR chooses another place."
        ) from safe_cause(error)
