"""Translates the keys of open-r1's and NVlabs' recipes, and of older releases of TRL and transformers."""

from collections.abc import Callable
from typing import Any

from gd2po_trl.common.credentials import redact
from gd2po_trl.common.messages import UserError, excerpt, logger
from gd2po_trl.recipe.values import validated
from gd2po_trl.rewards.builtin.from_trl import EQUIVALENTS

_GDPO = {"conflict_filter": "none", "advantage_normalization": "rollout"}
_GRPO = {"conflict_filter": "none", "multi_objective_aggregation": "sum_then_normalize"}
_RENAMED = {
    "torch_dtype": "dtype",
    "evaluation_strategy": "eval_strategy",
    "hub_model_revision": "hub_revision",
    "wandb_log_unique_prompts": "log_unique_prompts",
    "wandb_run_name": "run_name",
    "vllm_max_model_len": "vllm_max_model_length",
    "vllm_guided_decoding_regex": "vllm_structured_outputs_regex",
    "dataset_id_or_path": "dataset_name",
    "dataset_config_name": "dataset_config",
    "use_liger": "use_liger_kernel",
    "no_cuda": "use_cpu",
    "push_to_hub_token": "hub_token",
}
_VARIABLES = {
    "wandb_project": "WANDB_PROJECT",
    "wandb_entity": "WANDB_ENTITY",
    "wandb_run_group": "WANDB_RUN_GROUP",
    "logging_dir": "TENSORBOARD_LOGGING_DIR",
}
# None of these changes what a model learns.
_IGNORED = {
    "an earlier run is set aside either way": ("overwrite_output_dir",),
    "no benchmark or callback of open-r1's is run": ("benchmarks", "callbacks"),
    "uploads go to hub_revision": ("push_to_hub_revision", "overwrite_hub_revision"),
    "accelerate launch sets that": ("num_processes",),
    "TRL sets vLLM up by itself": ("vllm_device", "vllm_dtype", "vllm_enable_prefix_caching", "vllm_enforce_eager"),
    "the data is prepared in one process": ("dataset_num_proc", "preprocessing_num_workers"),
    "TRL no longer has it": ("use_liger_loss", "gradient_checkpointing_use_reentrant"),
    "TRL's own GRPO script does not read it": ("ignore_bias_buffers",),
    "open-r1's code rewards do not work with this TRL": (
        "code_language",
        "code_provider",
        "code_eval_test_batch_size",
        "code_eval_scoring_mode",
        "parallel_code_exec_per_proc",
        "e2b_router_url",
        "morph_router_url",
        "ioi_provider",
    ),
    "transformers no longer has it": (
        "save_safetensors",
        "group_by_length",
        "include_tokens_per_second",
        "include_inputs_for_metrics",
        "half_precision_backend",
        "jit_mode_eval",
        "use_mps_device",
        "fp16_opt_level",
        "fp16_backend",
        "past_index",
        "ray_scope",
        "tpu_num_cores",
        "tpu_metrics_debug",
    ),
}
_WHY_IGNORED = {key: reason for reason, keys in _IGNORED.items() for key in keys}
_SOURCE_KEYS = {"id": "path", "config": "name"}


def _only(names: Any, key: str) -> Any:
    if isinstance(names, list) and len(names) != 1:
        raise UserError(f"{key} must name one, not {excerpt(names)}. For several, give each an entry in `datasets`.")
    return names[0] if isinstance(names, list) else names


def _from_mixture(mixture: Any) -> dict[str, Any]:
    sources = mixture.get("datasets") if isinstance(mixture, dict) else None
    if not isinstance(sources, list) or not all(isinstance(source, dict) for source in sources):
        raise UserError("dataset_mixture must have `datasets`, a list of mappings with an `id` each.")
    if any(source.get("weight") not in (None, 1) for source in sources):
        raise UserError(
            "A weight in dataset_mixture takes a random part of a source, which cannot be done here. Take its first "
            "rows instead, as with split: train[:25%], or give shares of the mixture with `fraction` in `datasets`."
        )
    datasets = [{_SOURCE_KEYS.get(k, k): v for k, v in source.items() if k != "weight"} for source in sources]
    return {key: value for key, value in mixture.items() if key != "seed"} | {"datasets": datasets}


_TRANSLATED: dict[str, Callable[[Any], dict[str, Any]]] = {
    "dataset_prompt_column": lambda column: {"prompt_column": column, "chat_prompts": True},
    # Under 1, transformers takes warmup_steps for a share. At 1 it would mean a single step.
    "warmup_ratio": lambda ratio: {"warmup_steps": 1 - 1e-9 if ratio == 1 else ratio},
    "apply_gdpo": lambda applies: _GDPO if applies else _GRPO,
    "dataset_configs": lambda names: {"dataset_config": _only(names, "dataset_configs")},
    "dataset_splits": lambda names: {"dataset_train_split": _only(names, "dataset_splits")},
    "dataset_mixture": _from_mixture,
    "use_flash_attention_2": lambda uses: {"attn_implementation": "flash_attention_2"} if uses else {},
}
OLDER_KEYS = (*_RENAMED, *_VARIABLES, *_TRANSLATED, *_WHY_IGNORED)


def translate(values: dict[str, Any]) -> dict[str, Any]:
    """Replace the older keys in `values` with today's, and log one notice of the changes."""
    result = {key: value for key, value in values.items() if key not in OLDER_KEYS}
    notes = []
    for key, given in values.items():
        if key in _WHY_IGNORED:
            notes.append(f"{key} as nothing, since {_WHY_IGNORED[key]}")
        elif key in OLDER_KEYS and given is None:
            notes.append(f"{key} as nothing")
        elif key in _VARIABLES:
            if isinstance(environment := result.get("env") or {}, dict):  # anything else gets its own error
                result["env"] = {_VARIABLES[key]: getattr(given, "spelling", given), **environment}
            notes.append(f"{key} as env.{_VARIABLES[key]}")
        elif key in OLDER_KEYS:
            new = {_RENAMED[key]: given} if key in _RENAMED else _TRANSLATED[key](given)
            shown = {name: f"{name}: {value}" for name, value in redact(new).items()}
            for name, value in new.items():
                if result.setdefault(name, value) != value:
                    present = excerpt(redact(result[name], name))
                    raise UserError(f"{key} stands for {shown[name]}, but {name} is {present}. Remove one of them.")
            notes.append(f"{key} as {', '.join(shown.values()) or 'nothing'}")
    if notes:
        logger.info(f"Older keys are read in today's words: {'; '.join(notes)}.")
    return result


# By key of open-r1's script: its reward's name there, the TRL factory of that reward, its parameter, and its default.
REWARD_KEYS = {
    key: (reward, factory, parameter, default)
    for reward, (factory, arguments) in EQUIVALENTS.items()
    for key, (parameter, default) in arguments.items()
}


def with_reward_args(values: dict[str, Any]) -> dict[str, Any]:
    """Move each of the `REWARD_KEYS` in `values` into the `args` of its reward, and log one notice."""
    result = {key: value for key, value in values.items() if key not in REWARD_KEYS}
    given = result.get("reward_funcs")
    entries: list[Any] = list(given) if isinstance(given, list) else [given]
    notes = {}
    for key in (key for key in values if key in REWARD_KEYS and values[key] is not None):
        reward, factory, parameter, default = REWARD_KEYS[key]
        value = validated(key, type(default), getattr(values[key], "number", values[key]))
        for place, entry in enumerate(each if isinstance(each, dict) else {"func": each} for each in entries):
            func, args = str(entry.get("func")), entry.get("args") or {}
            if (func == reward or func.replace(":", ".").rpartition(".")[2] == factory) and isinstance(args, dict):
                name = key if func == reward else parameter
                if args.get(name, value) != value:
                    raise UserError(f"{key} stands for {name} of {func!r}, which is {excerpt(args[name])} there.")
                entries[place] = {**entry, "args": {**args, name: value}}
                result["reward_funcs"] = entries
                notes[key] = f"{key} as {name} of {func}"
        if key == "max_completion_len" and key not in notes and "max_completion_length" not in values:
            raise UserError(f"{key} is for the reward {reward!r}. Did you mean 'max_completion_length'?")
        notes.setdefault(key, f"{key} as nothing, since there is no reward {reward!r}")
    if notes:
        logger.info(f"open-r1's keys are read as rewards' args: {'; '.join(notes.values())}.")
    return result
