"""For `gd2po merge`: a stored adapter with what its run has left beside it, and the folder of the merged model."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers.utils import cached_file

from gd2po_trl.common.files import DamagedFile, write_json, write_text
from gd2po_trl.common.messages import UserError
from gd2po_trl.common.pretrained import loading
from gd2po_trl.evaluation.key import Key, describe_decoding
from gd2po_trl.evaluation.verdict import Verdict, read_verdict
from gd2po_trl.evaluation.with_transformers import Sampling
from gd2po_trl.recipe.files import SAVED_RECIPE
from gd2po_trl.runs import hashes, layout, migrations
from gd2po_trl.runs.output_folder import withdraw_verdict
from gd2po_trl.runs.policy import Policy, Unmergeable, check_base, config_changes
from gd2po_trl.runs.stored_settings import read_recipe_settings, read_settings
from gd2po_trl.shipping.folder import merge_and_report, write_whole_model

_PROBE = "A merge is exact where 2 + 2 = 4, and where the logits of this sentence stay as they were."
_FLOAT32_ROUNDING = 1e-4  # of the largest logit, after all layers


class Source:
    """What `gd2po merge` starts from: an adapter, or if it `takes_whole` a whole model, and what its run has stored.

    `base` replaces the one that the adapter names, and `options` those with which its run has loaded that.
    """

    def __init__(self, name: str, base: str | None, options: dict[str, Any], takes_whole: bool) -> None:
        is_local = Path(name).is_dir()
        folder = _local_folder(name, takes_whole) if is_local else _downloaded(name, options.get("token"))
        self.is_checkpoint = layout.is_checkpoint(folder.resolve())
        self.is_in_adapter_folder = folder.resolve().name == layout.ADAPTER  # where `merge_adapter` keeps it
        self.run = folder.resolve().parent if self.is_checkpoint or self.is_in_adapter_folder else folder
        # A copied checkpoint has only its own settings, and a model from elsewhere none.
        self.settings = read_settings(folder, folder) | read_recipe_settings(self.run)
        recorded, own_verdict = _recorded_question(self.run), stored_verdict(self.run)
        # What the run has asked. On the Hub, only its verdict tells that.
        self.question = own_verdict.key if own_verdict and not recorded.decoding else recorded

        # TRL loads a model in float32 unless it is told otherwise.
        loaded_with = {"dtype": self.settings.get("dtype", "float32" if "temperature" in self.settings else None)}
        loaded_with |= {"revision": self.settings.get("model_revision")}
        loaded_with |= {**(self.settings.get("model_init_kwargs") or {}), **recorded.model.get("loading", {})}
        # Only these and the config's settings: a file from elsewhere must not switch on trust_remote_code.
        as_trained = {"dtype": str(loaded_with["dtype"] or "auto").removeprefix("torch.")}
        if loaded_with["revision"] and not base:
            as_trained["revision"] = loaded_with["revision"]
        self.named = Policy(str(folder) if is_local else name, as_trained | options, base=base)
        if self.named.adapter:
            self.named.options |= config_changes(self.named.config, loaded_with)
        self.policy = self.named  # what is shipped. That may become the merge which the run itself has saved

    @property
    def decoding(self) -> Mapping[str, Any]:
        """That part of the run's `Key`. It is empty for a model from elsewhere."""
        if self.question.decoding or "temperature" not in self.settings:
            return self.question.decoding
        defaults = {"use_vllm": False, "vllm_structured_outputs_regex": None, "seed": 0, "max_completion_length": None}
        args: Any = SimpleNamespace(**defaults | self.settings | {"bf16": False, "fp16": False})
        policy, sampling = self.policy, Sampling.of_training(args, is_random=True)
        return describe_decoding(args, sampling, policy.generation_config, policy.tokenizer, is_chat=True)

    def is_merged_in(self, folder: Path) -> bool:
        """Whether `folder` holds a merge of these weights, or the beginning of it, and no model that came later."""
        if layout.list_checkpoints(folder) or layout.matching(folder, [layout.SETTINGS, layout.TRAINING_ARGS]):
            return False
        with suppress(DamagedFile):
            if not (mark := migrations.read_current(folder / layout.MERGED)):
                return False
            if migrations.is_of_format_1(folder / layout.MERGED):
                return migrations.is_merge_of(mark, self.named.folder, folder)
            weights = _weights_in(folder)
            return mark.get("adapter") == self._mark["adapter"] and weights in (None, mark.get("weights", weights))
        return False

    @property
    def _mark(self) -> dict[str, Any]:
        weights = hashes.weights_digest(self.named.description["files"])
        return {"adapter": weights, "source": str(self.named.folder.resolve())}

    def write_merged(self, folder: Path, decoding: Mapping[str, Any], checks_logits: bool) -> tuple[Policy, bool]:
        """Write the whole model with the run's recipe.

        Returns the model as it loads with no arguments, and with `checks_logits` whether the merge has kept those.
        """
        policy = self.policy
        try:
            check_base(policy.base, policy.config)
            model = policy.load(for_merging=True)
            expected = _logits(model, policy) if checks_logits else None
            if policy.adapter:
                model = merge_and_report(model)
        except Unmergeable as reason:
            raise UserError(f"The adapter {policy.name!r} cannot be merged, since {reason}.") from reason.__cause__
        write_json(folder / layout.MERGED, self._mark)
        withdraw_verdict(folder)
        write_whole_model(folder, model, policy.processor, decoding, policy.base_folder)
        del model
        write_json(folder / layout.MERGED, self._mark | {"weights": _weights_in(folder)})
        if (recipe := self.run / SAVED_RECIPE).is_file():
            write_text(folder / SAVED_RECIPE, recipe.read_text(encoding="utf-8"))
        merged = Policy.as_shipped(folder, policy.options)
        if expected is None:
            return merged, False
        error = (_logits(merged.load(for_merging=True), policy) - expected).abs().max()
        return merged, bool(error <= _FLOAT32_ROUNDING * expected.abs().max())


def stored_verdict(folder: Path) -> Verdict | None:
    """The verdict in `folder`, unless it is missing or damaged. It may be about other weights."""
    with suppress(DamagedFile):
        return read_verdict(folder / layout.VERDICT)
    return None


def _recorded_question(run: Path) -> Key:
    with suppress(TypeError, AttributeError):
        key = Key(**migrations.read_current(run / layout.QUESTION).get("key", {}))
        if key.is_whole:
            return key
    raise DamagedFile(f"{run / layout.QUESTION} is damaged. Without it, the run's recipe says what it has asked.")


def _local_folder(name: str, takes_whole: bool) -> Path:
    folder = Path(name)
    for place in (folder, folder / layout.ADAPTER):
        if (place / layout.ADAPTER_CONFIG).is_file():
            return place
    if any(not path.name.startswith("adapter") for path in layout.weight_files(folder)):
        if takes_whole:
            return folder
        raise UserError(
            f"{name} holds no adapter, but a whole model, which needs no merging. To ship it with a verdict, give "
            "--verdict or --config."
        )
    saved = layout.list_checkpoints(folder)
    newest = f" Its newest checkpoint is {saved[0]}." if saved else ""
    raise UserError(f"{name} holds no adapter: it has no {layout.ADAPTER_CONFIG}.{newest}")


def _downloaded(name: str, token: str | None) -> Path:
    """Fetch what lies beside an adapter on the Hub, and return its folder in the cache."""
    fetch = partial(cached_file, name, token=token, _raise_exceptions_for_missing_entries=False)
    with loading("adapter", name):
        config, *_ = map(fetch, (layout.ADAPTER_CONFIG, SAVED_RECIPE, layout.MODEL_CARD, layout.VERDICT))
    if config is None:
        raise UserError(f"{name} holds no adapter: it has no {layout.ADAPTER_CONFIG}.")
    return Path(config).parent


def _weights_in(folder: Path) -> str | None:
    return hashes.weights_digest(hashes.hash_files(folder, layout.weight_files(folder)))


@torch.no_grad()
def _logits(model: Any, policy: Policy) -> torch.Tensor:
    return model(input_ids=torch.tensor([policy.tokenizer.encode(_PROBE)])).logits.float()
