"""Full hashes of the files that shape a model's output, and of a model in memory."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.dynamic_module_utils import get_relative_import_files

from gd2po_trl.common.files import read_json
from gd2po_trl.runs import layout

# Each format of a whole model's weights, in the order in which transformers looks for them.
WHOLE_WEIGHTS = (("model*.safetensors", "model.safetensors.index*.json"), ("pytorch_model*.bin", "pytorch_model.*json"))


def whole_model_files(folder: Path) -> list[Path]:
    """The weights, the configs and the own code of the whole model in `folder`, without its tokenizer."""
    weights = next(filter(None, (layout.matching(folder, patterns) for patterns in WHOLE_WEIGHTS)), [])
    return [*weights, *layout.matching(folder, layout.MODEL_CONFIGS), *_own_code(folder, ["config.json"])]


def tokenizer_files(folder: Path) -> list[Path]:
    found = layout.matching(folder, layout.TOKENIZER)
    return [*found, *_own_code(folder, [path.name for path in found if path.name.endswith("_config.json")])]


def shaping_files(folder: Path, is_adapter: bool | None = None) -> list[Path]:
    """Every file that shapes the output of the model in `folder`. Where it has an adapter, loaders take that."""
    if (folder / layout.ADAPTER_CONFIG).is_file() if is_adapter is None else is_adapter:
        return [*layout.matching(folder, [layout.ADAPTER_CONFIG, "adapter_model.*"]), *tokenizer_files(folder)]
    return [*whole_model_files(folder), *tokenizer_files(folder)]


def _own_code(folder: Path, configs: Iterable[str]) -> list[Path]:
    """The modules in `folder` that these configs name for `trust_remote_code`, and those that they import."""
    maps = [(read_json(folder / name) or {}).get("auto_map") or {} for name in configs]
    entries = [entry for each in maps for entry in (each.values() if isinstance(each, dict) else [each])]
    names = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry]) if name]
    modules = [path for name in names if (path := folder / f"{Path(name).stem}.py").is_file()]
    return sorted({*modules, *(Path(used) for path in modules for used in get_relative_import_files(path))})


def hash_files(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    """The SHA-256 of each of `files`, by its path within `folder`."""

    def entry(path: Path) -> tuple[str, str]:
        with path.open("rb") as file:
            return path.relative_to(folder).as_posix(), hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as threads:
        return dict(threads.map(entry, sorted(set(files))))


def hash_model(folder: Path) -> dict[str, str]:
    return hash_files(folder, shaping_files(folder))


def weights_digest(hashes: Mapping[str, str]) -> str | None:
    """One hash of just the weights among the files with these `hashes`. None where there are none."""
    weights = [value for name, value in sorted(hashes.items()) if name.endswith((".safetensors", ".bin"))]
    return hashlib.sha256(" ".join(weights).encode()).hexdigest() if weights else None


def whole_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights of `model` on the CPU, and its adapters' scales. If it is sharded, every process must read."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            with gathered(tensor):
                yield name, whole(tensor)
    for name, layer in model.named_modules():
        if isinstance(scales := vars(layer).get("scaling"), dict):
            in_use = [] if layer.disable_adapters else [scales.get(each, 0) for each in layer.active_adapters]
            yield f"{name}.scaling", torch.tensor(in_use, dtype=torch.float64)


def whole(tensor: Tensor) -> Tensor:
    """A weight on the CPU, with all of FSDP's shards."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def gathered(tensor: Tensor, **options: Any) -> Any:
    """A context within which a weight has all of ZeRO-3's shards."""
    if not hasattr(tensor, "ds_id"):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters([tensor], **options)


def hash_tensors(tensors: Iterable[tuple[str, Tensor]]) -> str:
    content = hashlib.sha256()
    for _, tensor in tensors:
        content.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
    return content.hexdigest()
