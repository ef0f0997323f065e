"""Saves an adapter merged into its base, so that vLLM can load it as a whole model.

vLLM's own LoRA takes only some adapters, and only in half precision. Merged weights are also what it gets in training.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from safetensors import SafetensorError
from transformers import GenerationConfig

from gd2po_trl.common.messages import UserError, first_line, logger, safe_cause
from gd2po_trl.runs.merging import Unmergeable, check_base, merge
from gd2po_trl.runs.policy import Policy


@contextmanager
def merged_folder(policy: Policy) -> Iterator[str]:
    """Merge the policy's adapter into its base, and yield a temporary folder with the whole model."""
    with tempfile.TemporaryDirectory(prefix="gd2po-merged-") as folder:
        logger.info(f"Merging the adapter into its base for vLLM, in {folder}.")
        _save_merged(policy, folder)
        yield folder


def _save_merged(policy: Policy, folder: str) -> None:
    try:
        check_base(policy.base, policy.config)
        model = merge(policy.load(for_merging=True))
    except Unmergeable as reason:
        raise UserError(
            f"vLLM needs the adapter {policy.name!r} merged into its base, but {reason}. Decode without use_vllm."
        ) from reason.__cause__
    model.generation_config = GenerationConfig()  # each request has its own, and transformers will not save some
    try:
        model.save_pretrained(folder)
        policy.tokenizer.save_pretrained(folder)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot write the merged model to {folder}: {first_line(error)}. TMPDIR chooses another place."
        ) from safe_cause(error)
