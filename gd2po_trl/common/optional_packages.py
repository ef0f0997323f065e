"""The packages that only some runs need, and the commands that install them."""

import re
from importlib.util import find_spec
from typing import NamedTuple

from gd2po_trl.common.messages import UserError


class _Package(NamedTuple):
    name: str
    pip_arguments: str
    alternative: str | None = None  # another module that serves as well


# By module. Any other is installed under the module's own name.
_PACKAGES = {
    "vllm": _Package("vLLM", "'trl[vllm]'"),
    "deepspeed": _Package("DeepSpeed", "deepspeed ninja"),
    "math_verify": _Package("math-verify", "'trl[math-verify]'"),
    "latex2sympy2_extended": _Package("math-verify", "'trl[math-verify]'"),
    "liger_kernel": _Package("Liger Kernel", "liger-kernel"),
    "bitsandbytes": _Package("bitsandbytes", "bitsandbytes"),
    "kernels": _Package("kernels", "'trl[kernels]'"),
    "flash_attn": _Package("flash-attn", "flash-attn --no-build-isolation", "kernels"),
    "tensorboard": _Package("TensorBoard", "tensorboard", "tensorboardX"),
    "azureml": _Package("Azure ML", "azureml-sdk"),
    "apollo_torch": _Package("APOLLO", "apollo-torch"),
    "optimi": _Package("optimi", "torch-optimi"),
}


def require(module: str, needed_by: str) -> None:
    """Raise a `UserError` with the command that installs `module`, if it is missing."""
    package = _PACKAGES.get(module, _Package(module, module.replace("_", "-")))
    if not any(find_spec(name) for name in (module, package.alternative) if name):
        raise UserError(f"{needed_by} cannot work: {_how_to_install(package)}")


def install_advice(error: BaseException | None) -> str | None:
    """How to install the package whose absence has raised `error`. None for any other error."""
    if not isinstance(error, ImportError):
        return None
    text = " ".join(str(error).split())
    if isinstance(error, ModuleNotFoundError) and error.name in _PACKAGES:
        return _how_to_install(_PACKAGES[error.name])
    if "FlashAttention2" in text:  # transformers has tried the Hub's kernel too, and names no command
        return f"{text}\nSet attn_implementation to sdpa, or run: pip install {_PACKAGES['flash_attn'].pip_arguments}"
    return text if re.search(r"pip3? install", text) else None  # the library's own, which may be on any line


def _how_to_install(package: _Package) -> str:
    return f"{package.name} is not installed. Run: pip install {package.pip_arguments}"
