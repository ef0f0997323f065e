"""For `gd2po merge`: a stored adapter with what its run has left beside it, and the folder of the merged model."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers.utils import cached_file

from gd2po_trl.common.files import DamagedFile, write_json, write_text
from gd2po_trl.common.messages import UserError
from gd2po_trl.common.pretrained import hub_options, loading
from gd2po_trl.evaluation.key import Key, describe_decoding
from gd2po_trl.evaluation.verdict import Verdict, read_verdict
from gd2po_trl.evaluation.with_transformers import Sampling
from gd2po_trl.recipe.files import SAVED_RECIPE
from gd2po_trl.runs import hashes, layout, migrations
from gd2po_trl.runs.output_folder import withdraw_verdict
from gd2po_trl.runs.policy import Policy, Unmergeable, check_base, config_changes, merge
from gd2po_trl.runs.stored_settings import read_recipe_settings, read_settings
from gd2po_trl.shipping.folder import report_what_is_kept, write_whole_model

_BESIDE_AN_ADAPTER = (SAVED_RECIPE, layout.MODEL_CARD, layout.VERDICT)
_PROBE = "A merge is exact where 2 + 2 = 4, and where the logits of this sentence stay as they were."
_FLOAT32_ROUNDING = 1e-4  # of the largest logit, after all layers


@dataclass(frozen=True)
class Source:
    """What `gd2po merge` starts from: an adapter, or a whole model that a verdict is about."""

    policy: Policy
    run: Path  # the folder with the run's recipe: the model's own, or the one around it
    settings: dict[str, Any]  # of that run; empty for a model from elsewhere

    @property
    def card(self) -> Path | None:
        """The run's card, unless this is a checkpoint: that card's results are of another step."""
        path = self.run / layout.MODEL_CARD
        return path if path.is_file() and not self.is_checkpoint else None

    @property
    def is_checkpoint(self) -> bool:
        return layout.is_checkpoint(self.policy.folder.resolve())

    @cached_property
    def own_verdict(self) -> Verdict | None:
        """The run's own verdict, which may be about other weights."""
        with suppress(DamagedFile):
            return read_verdict(self.run / layout.VERDICT)
        return None

    @cached_property
    def question(self) -> Key:
        """What the run has asked: as it has recorded that, or as its verdict has, which goes to the Hub with it."""
        recorded = _recorded_question(self.run)
        return recorded if recorded.decoding or not self.own_verdict else self.own_verdict.key

    @property
    def decoding(self) -> Mapping[str, Any]:
        """That part of the run's `Key`. It is empty for a model from elsewhere."""
        if self.question.decoding or "temperature" not in self.settings:
            return self.question.decoding
        defaults = {"use_vllm": False, "vllm_structured_outputs_regex": None, "seed": 0, "max_completion_length": None}
        args: Any = SimpleNamespace(**defaults | self.settings | {"bf16": False, "fp16": False})
        policy, sampling = self.policy, Sampling.of_training(args, is_random=True)
        return describe_decoding(args, sampling, policy.generation_config, policy.tokenizer, is_chat=True)

    def has_files_of(self, verdict: Verdict) -> bool:
        described = self.policy.description
        return all(verdict.key.model.get(part) == described.get(part) for part in ("files", "base"))

    def whole(self) -> "Source":
        """The whole model that the run has saved, in place of the adapter beside it."""
        options = {"dtype": "auto", "trust_remote_code": self.policy.options.get("trust_remote_code", False)}
        return Source(Policy(str(self.run), options), self.run, self.settings)


def _recorded_question(run: Path) -> Key:
    try:
        key = Key(**migrations.read_current(run / layout.QUESTION).get("key", {}))
        if key.is_whole:
            return key
    except (TypeError, AttributeError):
        pass
    raise DamagedFile(f"{run / layout.QUESTION} is damaged. Without it, the run's recipe says what it has asked.")


def read_source(name: str, base: str | None, options: dict[str, Any], takes_whole: bool) -> Source:
    """Find the adapter `name`. `base` replaces the one that it names, and `options` those of its run's loading."""
    folder = _local_folder(name, takes_whole) if Path(name).is_dir() else _downloaded(name, options)
    is_inside_a_run = folder.resolve().name == layout.ADAPTER or layout.is_checkpoint(folder.resolve())
    run = folder.resolve().parent if is_inside_a_run else folder
    settings = read_settings(folder, folder) | read_recipe_settings(run)  # a copied checkpoint has only its own
    # TRL loads a model in float32 unless it is told otherwise.
    loaded_with = {"dtype": settings.get("dtype", "float32" if "temperature" in settings else None)}
    loaded_with |= {"revision": settings.get("model_revision"), **(settings.get("model_init_kwargs") or {})}
    loaded_with |= _recorded_question(run).model.get("loading", {})
    # Only these and the config's settings: a file from elsewhere must not switch on trust_remote_code.
    as_trained = {"dtype": str(loaded_with["dtype"] or "auto").removeprefix("torch.")}
    if loaded_with["revision"] and not base:
        as_trained["revision"] = loaded_with["revision"]
    policy = Policy(str(folder) if Path(name).is_dir() else name, as_trained | options, base=base)
    policy.options |= config_changes(policy.config, loaded_with) if policy.adapter else {}
    return Source(policy, run, settings)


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


def _downloaded(name: str, options: dict[str, Any]) -> Path:
    """Fetch what lies beside an adapter on the Hub, and return its folder in the cache."""
    where = {key: value for key, value in hub_options(options, False).items() if key == "token"}
    with loading("adapter", name):
        config, *_ = [
            cached_file(name, file, _raise_exceptions_for_missing_entries=False, **where)
            for file in (layout.ADAPTER_CONFIG, *_BESIDE_AN_ADAPTER)
        ]
    if config is None:
        raise UserError(f"{name} holds no adapter: it has no {layout.ADAPTER_CONFIG}.")
    return Path(config).parent


def holds_merge_of(folder: Path, source: Source) -> bool:
    """Whether `folder` holds a merge of these weights, or the beginning of it, and no model that came later."""
    if layout.list_checkpoints(folder) or layout.matching(folder, [layout.SETTINGS, layout.TRAINING_ARGS]):
        return False
    with suppress(DamagedFile):
        if not (mark := migrations.read_current(folder / layout.MERGED)):
            return False
        if migrations.is_of_format_1(folder / layout.MERGED):
            return migrations.is_merge_of(mark, source.policy.folder, folder)
        weights = _weights_in(folder)
        is_of_source = mark.get("adapter") == hashes.weights_digest(source.policy.description["files"])
        return is_of_source and weights in (None, mark.get("weights", weights))
    return False


def _weights_in(folder: Path) -> str | None:
    return hashes.weights_digest(hashes.hash_files(folder, layout.weight_files(folder)))


def write_merged(
    folder: Path, source: Source, origin: Source, decoding: Mapping[str, Any], checks_logits: bool
) -> tuple[Policy, bool]:
    """Write the whole model with the run's recipe. `source` is `origin`, or the merge that its run has saved.

    Returns the model as it loads with no arguments, and with `checks_logits` whether it has the logits of `source`.
    """
    policy = source.policy
    try:
        check_base(policy.base, policy.config)
        model = policy.load(for_merging=True)
        expected = _logits(model, policy) if checks_logits else None
        if policy.adapter:
            model, kept = merge(model)
            report_what_is_kept(kept, model)
    except Unmergeable as reason:
        raise UserError(f"The adapter {policy.name!r} cannot be merged, since {reason}.") from reason.__cause__
    mark = {
        "adapter": hashes.weights_digest(origin.policy.description["files"]),
        "source": str(origin.policy.folder.resolve()),
    }
    write_json(folder / layout.MERGED, mark)
    withdraw_verdict(folder)
    write_whole_model(folder, model, policy.processor, decoding, policy.base_folder)
    del model
    write_json(folder / layout.MERGED, mark | {"weights": _weights_in(folder)})
    if (recipe := source.run / SAVED_RECIPE).is_file():
        write_text(folder / SAVED_RECIPE, recipe.read_text(encoding="utf-8"))
    merged = Policy(str(folder), {"dtype": "auto", "trust_remote_code": policy.options.get("trust_remote_code", False)})
    if expected is None:
        return merged, False
    error = (_logits(merged.load(for_merging=True), policy) - expected).abs().max()
    return merged, bool(error <= _FLOAT32_ROUNDING * expected.abs().max())


@torch.no_grad()
def _logits(model: Any, policy: Policy) -> torch.Tensor:
    return model(input_ids=torch.tensor([policy.tokenizer.encode(_PROBE)])).logits.float()
