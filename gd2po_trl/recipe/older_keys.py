"""Keys that public recipes still have, from open-r1, NVlabs' GDPO and older releases of TRL."""

from collections.abc import Callable
from typing import Any

from gd2po_trl.messages import UserError, excerpt, logger

_GDPO = {"conflict_filter": "none", "advantage_normalization": "rollout"}
_GRPO = {"conflict_filter": "none", "multi_objective_aggregation": "sum_then_normalize"}
_RENAMED = {
    "torch_dtype": "dtype",
    "evaluation_strategy": "eval_strategy",
    "hub_model_revision": "hub_revision",
    "wandb_log_unique_prompts": "log_unique_prompts",
}
_VARIABLES = {"wandb_project": "WANDB_PROJECT", "wandb_entity": "WANDB_ENTITY", "wandb_run_group": "WANDB_RUN_GROUP"}
_TRANSLATED: dict[str, Callable[[Any], dict[str, Any]]] = {
    "dataset_prompt_column": lambda column: {"prompt_column": column, "chat_prompts": True},
    # Under 1, transformers takes warmup_steps for a share. At 1 it would mean a single step.
    "warmup_ratio": lambda ratio: {"warmup_steps": 1 - 1e-9 if ratio == 1 else ratio},
    "apply_gdpo": lambda applies: _GDPO if applies else _GRPO,
    "overwrite_output_dir": lambda _: {},  # an earlier run is set aside either way
}
OLDER_KEYS = (*_RENAMED, *_VARIABLES, *_TRANSLATED)


def translate(values: dict[str, Any]) -> dict[str, Any]:
    """Replace the older keys in `values` with today's, and log one notice of the changes."""
    result = {key: value for key, value in values.items() if key not in OLDER_KEYS}
    notes = []
    for key in (key for key in values if key in OLDER_KEYS):
        if values[key] is None:
            new = {}
        elif key in _VARIABLES:
            environment = result.get("env") or {}
            if isinstance(environment, dict):  # anything else gets its own error
                result["env"] = {_VARIABLES[key]: getattr(values[key], "spelling", values[key]), **environment}
            notes.append(f"{key} as env.{_VARIABLES[key]}")
            continue
        else:
            new = {_RENAMED[key]: values[key]} if key in _RENAMED else _TRANSLATED[key](values[key])
        for name, value in new.items():
            if result.setdefault(name, value) != value:
                raise UserError(
                    f"{key} stands for {name}: {value}, but {name} is {excerpt(result[name])}. Remove one of them."
                )
        notes.append(f"{key} as {', '.join(f'{name}: {value}' for name, value in new.items()) or 'nothing'}")
    if notes:
        logger.info(f"Older keys are read in today's words: {'; '.join(notes)}.")
    return result
