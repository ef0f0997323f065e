"""The folder that `gd2po merge` writes."""

import shutil
from contextlib import suppress
from pathlib import Path

from transformers import PreTrainedModel

from gd2po_trl.common.files import DamagedFile, read_stamped, write_json
from gd2po_trl.goals.verdict import Verdict
from gd2po_trl.recipe.files import SAVED_RECIPE
from gd2po_trl.runs import layout, output_folder
from gd2po_trl.runs.stored_adapter import StoredAdapter
from gd2po_trl.runs.verdict_file import write_verdict


def holds_merge_of(folder: Path, adapter: StoredAdapter) -> bool:
    """Whether `folder` holds this adapter's merge, or the beginning of it, and no model that came later."""
    if layout.list_checkpoints(folder) or layout.matching(folder, [layout.SETTINGS, layout.TRAINING_ARGS]):
        return False
    with suppress(DamagedFile):
        mark = read_stamped(folder / layout.MERGED)
        weights = layout.weights_digest(folder)
        return mark.get("adapter", "") == adapter.policy.weights and weights in (None, mark.get("weights", weights))
    return False


def write(folder: Path, model: PreTrainedModel, adapter: StoredAdapter, verdict: Verdict | None) -> list[Path]:
    """Write the model with its tokenizer, recipe and verdict, and return those files."""
    with output_folder.writing(folder):
        write_json(folder / layout.MERGED, {"adapter": adapter.policy.weights}, atomic=True)
        for path in layout.matching(folder, [*layout.WEIGHTS, layout.VERDICT]):
            path.unlink()  # of the earlier merge, which may have had other shards or another verdict
        model.save_pretrained(folder)
        mark = {"adapter": adapter.policy.weights, "weights": layout.weights_digest(folder)}
        write_json(folder / layout.MERGED, mark, atomic=True)
        adapter.policy.processor.save_pretrained(folder)
        if (adapter.run / SAVED_RECIPE).is_file():
            shutil.copyfile(adapter.run / SAVED_RECIPE, folder / SAVED_RECIPE)
        if verdict:
            write_verdict(folder, verdict, adapter.policy.identity)
    names = {*layout.MODEL_CONFIGS, SAVED_RECIPE, layout.VERDICT, *layout.tokenizer_files(adapter.policy.processor)}
    return [*layout.weight_files(folder), *(folder / name for name in sorted(names) if (folder / name).is_file())]
