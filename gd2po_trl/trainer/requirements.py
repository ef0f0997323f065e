"""Checks for the optional packages that a run needs, which the libraries would miss only after the model has loaded."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

from transformers import BitsAndBytesConfig

from gd2po_trl.config import AsyncGD2POConfig
from gd2po_trl.optional_packages import require
from gd2po_trl.rewards.from_trl import AccuracyWrapper
from gd2po_trl.shared_config import SharedConfig

_TRACKERS = {
    **{name: name for name in ("tensorboard", "mlflow", "comet_ml", "trackio", "swanlab", "clearml", "neptune")},
    **{name: name for name in ("codecarbon", "dagshub", "dvclive")},
    "azure_ml": "azureml",
    "flyte": "flytekit",
}
# By a pattern of the optimizer's name. The first that fits counts.
_OPTIMIZERS = {
    r"adamw_torch_\dbit": "torchao",
    "galore": "galore_torch",
    "apollo": "apollo_torch",
    "lomo": "lomo_optim",
    "grokadamw": "grokadamw",
    "schedule_free": "schedulefree",
    "stable_adamw": "optimi",
    r"\dbit|bnb|ademamix": "bitsandbytes",
}


def require_for_training(args: SharedConfig, loads_model: bool, is_quantized: bool = False) -> None:
    """Refuse settings whose package is missing. `is_quantized` means by bitsandbytes, as the model loads."""
    if getattr(args, "use_vllm", False):
        require("vllm", "use_vllm")
    if isinstance(args, AsyncGD2POConfig) and args.device.type != "cpu":
        require("kernels", "The async trainer")
    if args.use_liger_kernel:
        require("liger_kernel", "use_liger_kernel")
    for tracker in args.report_to or []:
        if tracker in _TRACKERS:
            require(_TRACKERS[tracker], f"report_to: {tracker}")
    optimizer = str(getattr(args.optim, "value", args.optim))
    if module := next((module for pattern, module in _OPTIMIZERS.items() if re.search(pattern, optimizer)), None):
        require(module, f"optim: {optimizer}")
    if loads_model:
        _require_for_loading(args.model_init_kwargs or {}, is_quantized)


def _require_for_loading(options: dict[str, Any], is_quantized: bool) -> None:
    if is_quantized or isinstance(options.get("quantization_config"), BitsAndBytesConfig):
        require("bitsandbytes", "Loading in 4 or 8 bits")
    attention = options.get("attn_implementation")
    if attention == "flash_attention_2":
        require("flash_attn", f"attn_implementation: {attention}")
    elif isinstance(attention, str) and "/" in attention:  # a kernel on the Hub
        require("kernels", f"attn_implementation: {attention}")
    if options.get("use_kernels"):
        require("kernels", "use_kernels")


def require_for_rewards(rewards: Iterable[Any]) -> None:
    """Refuse TRL's maths rewards without math-verify, which they miss only at their first call."""
    for reward in map(inspect.unwrap, rewards):
        if isinstance(reward, AccuracyWrapper):
            require("math_verify", f"The reward {reward.__name__!r}")
