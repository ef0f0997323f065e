"""The one writer of a whole model's folder. Loaded with no arguments, that is the model that a verdict is about."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import GenerationConfig, PreTrainedModel

from gd2po_trl.common.files import read_json, write_text, writing
from gd2po_trl.common.messages import logger
from gd2po_trl.evaluation.key import generation_settings
from gd2po_trl.runs import hashes, layout
from gd2po_trl.runs.policy import merge

_UNLOADED_SHARD = "model-rest-of-base.safetensors"
_LITTLE_KEPT = 0.9


def write_decoding(folder: Path, decoding: Mapping[str, Any], own: GenerationConfig, processor: Any) -> None:
    """Make `decoding` the defaults of the whole model in `folder`. Where that is not known, it keeps its `own`."""
    tokenizer = getattr(processor, "tokenizer", processor)
    pad = own.pad_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    others = {"bos_token_id": own.bos_token_id, "pad_token_id": pad, "cache_implementation": own.cache_implementation}
    config = GenerationConfig(**others | generation_settings(decoding)) if decoding else own
    write_text(folder / layout.MODEL_CONFIGS[1], config.to_json_string(ignore_metadata=False))


def write_whole_model(
    folder: Path, model: PreTrainedModel, processor: Any, decoding: Mapping[str, Any], base: Path | None
) -> None:
    """Write a model that was loaded from the folder `base`, with its tokenizer and its `decoding`."""
    own, model.generation_config = model.generation_config, GenerationConfig()  # transformers will not save some
    with writing(folder):
        for path in hashes.shaping_files(folder, is_adapter=False):
            path.unlink(missing_ok=True)  # of an earlier merge, which may have had other shards
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
        if base:
            _keep_unloaded_tensors(folder, base, model)
    write_decoding(folder, decoding, own, processor)


def _keep_unloaded_tensors(folder: Path, base: Path, model: PreTrainedModel) -> None:
    """Copy the tensors that transformers has not loaded, such as a head that vLLM uses to predict several tokens."""
    stored, saved = _files_by_tensor(base), _files_by_tensor(folder)
    unloaded = stored.keys() - saved.keys() - model.state_dict().keys()
    if not unloaded or "quantization_config" in (read_json(base / "config.json") or {}):  # those would be its scales
        return
    if saved.keys() - stored.keys() - {"lm_head.weight"}:  # under other names, it is not known which are missing
        if (count := len(stored) - len(saved)) > 0:
            logger.warning(f"The base has {count:,} more tensors than transformers loads, and those are left out.")
        return
    tensors = {name: safe_open(stored[name], "pt").get_tensor(name) for name in sorted(unloaded)}
    save_file(tensors, folder / _UNLOADED_SHARD, {"format": "pt"})
    if (single := folder / "model.safetensors").is_file():  # which loaders would take alone
        saved = dict.fromkeys(saved, single.rename(folder / "model-00001-of-00001.safetensors"))
    places = {name: path.name for name, path in saved.items()} | dict.fromkeys(tensors, _UNLOADED_SHARD)
    index = (read_json(folder / layout.SHARD_INDEX) or {"metadata": {}}) | {"weight_map": places}
    write_text(folder / layout.SHARD_INDEX, json.dumps(index, indent=2))
    logger.info(f"{len(tensors):,} tensors that transformers does not load, such as {min(tensors)}, are the base's.")


def _files_by_tensor(folder: Path) -> dict[str, Path]:
    files = (path for path in hashes.whole_model_files(folder) if path.suffix == ".safetensors")
    return {name: path for path in files for name in list(safe_open(path, "pt").keys())}


def merge_and_report(adapted: PeftModel) -> PreTrainedModel:
    """Merge an adapter. Say how much of its update that has kept, and what to do where that is little."""
    model, kept = merge(adapted)
    dtype = str(model.dtype).removeprefix("torch.")
    found = f"The merge in {dtype} has kept {kept:.0%} of the adapter's update"
    if kept >= _LITTLE_KEPT:
        logger.info(f"{found}.")
    else:
        logger.warning(
            f"{found}, and rounded the rest away. To keep all of it, ship the adapter itself, or run gd2po merge with "
            "--dtype float32 and serve the model in that dtype."
        )
    return model
