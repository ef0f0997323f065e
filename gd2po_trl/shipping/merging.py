"""For `gd2po merge`: a stored adapter with what its run has left beside it, and the folder of the merged model."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.utils import cached_file

from gd2po_trl.common.files import DamagedFile, write_json, writing
from gd2po_trl.common.messages import UserError, logger
from gd2po_trl.common.pretrained import hub_options, loading
from gd2po_trl.evaluation.limits import CONFIDENCE
from gd2po_trl.evaluation.verdict import Verdict, read_verdict, write_verdict
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.recipe.files import SAVED_RECIPE
from gd2po_trl.runs import layout
from gd2po_trl.runs.migrations import read_current
from gd2po_trl.runs.policy import ModelIdentity, Policy, Unmergeable, check_base, merge
from gd2po_trl.runs.stored_settings import read_recipe_settings, read_settings, stored_goals

_BESIDE_AN_ADAPTER = (SAVED_RECIPE, layout.MODEL_CARD, layout.VERDICT)


@dataclass(frozen=True)
class StoredAdapter:
    policy: Policy
    run: Path  # the folder with the run's recipe: the adapter's own, or the one around it
    settings: dict[str, Any]  # of that run; empty for an adapter from elsewhere

    @property
    def card(self) -> Path | None:
        """The run's card, unless this is a checkpoint: that card's results are of another step."""
        path = self.run / layout.MODEL_CARD
        return path if path.is_file() and not layout.is_checkpoint(self.policy.folder.resolve()) else None

    def find_verdict(self, given: str | None) -> tuple[Verdict | None, str | None]:
        """The verdict in the `given` file or folder, or else the run's own, and the digest of the base that it had.

        It must be about this very adapter, or about the merged model that its run has saved.
        """
        path = Path(given or self.run)
        path = path / layout.VERDICT if path.is_dir() else path
        if not path.is_file():
            if given:
                raise UserError(f"There is no {path}. --verdict takes the output_dir of gd2po verify.")
            return None, None
        verdict, model = read_verdict(path)
        notes = []
        if given and (own := self._own_verdict[0]) and own.verdict != verdict.verdict:
            notes.append(f"The run's own verdict was {own.verdict.upper()}, and this one was made afterwards.")
        if model.weights == self.policy.weights:
            notes.append("It was measured on the adapter, before the merge.")
        elif self.policy.folder.name == layout.ADAPTER and model.weights == (layout.weights_digest(self.run) or ""):
            _, model = self._own_verdict
        elif given:
            raise UserError(f"{path} is about other weights than those of {self.policy.name}. Verify that adapter.")
        else:
            logger.info(f"{path} is about other weights, so it is left out.")
            return None, None
        return verdict.with_notes(notes), model.base_weights

    @cached_property
    def _own_verdict(self) -> tuple[Verdict | None, ModelIdentity]:
        """The run's own verdict, and the model that it is about, which may have other weights."""
        with suppress(DamagedFile):
            return read_verdict(self.run / layout.VERDICT)
        return None, ModelIdentity()

    def why_no_push(self, verdict: Verdict | None) -> str | None:
        """The reason for which the run's `require_goals` forbids a push, if it does."""
        if not self.settings.get("require_goals"):
            return None
        own, _ = self._own_verdict
        sets = list(own.means if own else self.settings.get("eval_datasets") or ())
        if verdict is None:
            lack = "these weights have no verdict. Run gd2po verify, and give its output_dir as --verdict"
        elif not verdict.passed:
            lack = f"the verdict is {verdict.verdict.upper()}"
        elif verdict.confidence < CONFIDENCE or not verdict.covers(parse_goals(stored_goals(self.settings))):
            lack = f"the verdict is not on all of the run's bounds, or has under {CONFIDENCE:.0%} confidence"
        elif len(sets) > 1 and not verdict.means.keys() >= set(sets):  # a lone set may give way to a larger one
            lack = f"the verdict is not on all of the run's evaluation sets: {', '.join(sets)}"
        else:
            return None
        return f"The adapter was trained with require_goals, and {lack}."

    def merged(self) -> PreTrainedModel:
        policy = self.policy
        try:
            check_base(policy.base, policy.config)
            return merge(policy.load(for_merging=True))
        except Unmergeable as reason:
            raise UserError(f"The adapter {policy.name!r} cannot be merged, since {reason}.") from reason.__cause__


def read_adapter(name: str, base: str | None, options: dict[str, Any]) -> StoredAdapter:
    """Find the adapter `name`. `base` replaces the one that it names, and `options` those of its run's loading."""
    folder = _local_folder(name) if Path(name).is_dir() else _downloaded(name, options)
    is_inside_a_run = folder.resolve().name == layout.ADAPTER or layout.is_checkpoint(folder.resolve())
    run = folder.resolve().parent if is_inside_a_run else folder
    settings = read_settings(folder, folder) | read_recipe_settings(run)  # a copied checkpoint has only its own
    loaded_with = {"dtype": settings.get("dtype"), "revision": settings.get("model_revision")}
    loaded_with |= settings.get("model_init_kwargs") or {}
    # Only these two: a file from elsewhere must not switch on trust_remote_code.
    as_trained = {"dtype": str(loaded_with["dtype"] or "auto").removeprefix("torch.")}
    if loaded_with["revision"] and not base:
        as_trained["revision"] = loaded_with["revision"]
    policy = Policy(str(folder) if Path(name).is_dir() else name, as_trained | options, base=base)
    return StoredAdapter(policy, run, settings)


def _local_folder(name: str) -> Path:
    folder = Path(name)
    for place in (folder, folder / layout.ADAPTER):
        if (place / layout.ADAPTER_CONFIG).is_file():
            return place
    if any(not path.name.startswith("adapter") for path in layout.weight_files(folder)):
        raise UserError(f"{name} holds no adapter, but a whole model, which needs no merging.")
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


def holds_merge_of(folder: Path, adapter: StoredAdapter) -> bool:
    """Whether `folder` holds this adapter's merge, or the beginning of it, and no model that came later."""
    if layout.list_checkpoints(folder) or layout.matching(folder, [layout.SETTINGS, layout.TRAINING_ARGS]):
        return False
    with suppress(DamagedFile):
        mark = read_current(folder / layout.MERGED)
        weights = layout.weights_digest(folder)
        return mark.get("adapter", "") == adapter.policy.weights and weights in (None, mark.get("weights", weights))
    return False


def write_merged(folder: Path, model: PreTrainedModel, adapter: StoredAdapter, verdict: Verdict | None) -> list[Path]:
    """Write the model with its tokenizer, recipe and verdict, and return those files."""
    with writing(folder):
        write_json(folder / layout.MERGED, {"adapter": adapter.policy.weights})
        for path in layout.matching(folder, [*layout.WEIGHTS, layout.VERDICT]):
            path.unlink()  # of the earlier merge, which may have had other shards or another verdict
        model.save_pretrained(folder)
        mark = {"adapter": adapter.policy.weights, "weights": layout.weights_digest(folder)}
        write_json(folder / layout.MERGED, mark)
        adapter.policy.processor.save_pretrained(folder)
        if (adapter.run / SAVED_RECIPE).is_file():
            shutil.copyfile(adapter.run / SAVED_RECIPE, folder / SAVED_RECIPE)
        if verdict:
            write_verdict(folder, verdict, adapter.policy.identity)
    names = {*layout.MODEL_CONFIGS, SAVED_RECIPE, layout.VERDICT, *layout.tokenizer_files(adapter.policy.processor)}
    return [*layout.weight_files(folder), *(folder / name for name in sorted(names) if (folder / name).is_file())]
