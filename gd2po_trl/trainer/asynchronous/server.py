"""Checks the vLLM server before the model loads, and says how to start one that fits."""

import copy
import shlex
import warnings
from typing import Any
from urllib.parse import urlsplit

import torch
import transformers
from peft import PeftConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from requests import RequestException
from transformers import AutoModelForCausalLM, PreTrainedModel
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_trainer import round_lora_rank, validate_lora_for_vllm_sync

from gd2po_trl.common.messages import UserError, first_line, logger
from gd2po_trl.common.pretrained import hub_options, load_config, unsharded
from gd2po_trl.config import AsyncGD2POConfig
from gd2po_trl.trainer.preflight import changes_its_base

_USUAL_MAX_LOGPROBS = 20


class Server:
    """The vLLM server that a run with this config and model needs. `adapted` comes from `with_adapter`."""

    def __init__(self, args: AsyncGD2POConfig, model: str, adapted: PeftModel | None) -> None:
        self.args = args
        self.model = model
        self.adapted = adapted
        self._replicas = 1  # of the server that has answered
        # Either vLLM loads an adapter by itself, with this `--max-lora-rank`, or TRL sends merged weights.
        self._rank, self._why_merged = _how_it_is_sent(adapted) if adapted else (None, None)

    def check(self) -> int:
        """Wait for the server, refuse one that lacks a flag, and return the length of its context."""
        url = self.args.vllm_server_base_url
        seconds = self.args.vllm_server_timeout
        if urlsplit(url).scheme not in ("http", "https"):
            raise UserError(f"vllm_server_base_url must begin with http:// or https://, not {url!r}.")
        self._check_can_merge()
        if not _is_up(url, 0):
            logger.warning(f"No vLLM server answers at {url} yet. Waiting up to {seconds:g} s for it. {self._advice}")
            if not _is_up(url, seconds):
                raise UserError(f"No vLLM server has answered at {url} within {seconds:g} s. {self._advice}")
        client = AsyncVLLMClient(url, seconds)
        try:
            info = client.get_server_info()
            length = client.get_max_model_len()
        except RequestException as error:
            if getattr(error.response, "status_code", None) == 404:
                raise self.lacks("VLLM_SERVER_DEV_MODE=1") from None
            raise UserError(f"The server at {url} does not answer as vLLM does: {first_line(error)}") from None
        self._replicas = info.get("parallel_config", {}).get("data_parallel_size", 1)
        if self._rank and self._replicas > 1:  # a loaded adapter would reach only one of them
            self._rank, self._why_merged = None, "the server has several data-parallel replicas"
            self._check_can_merge()
        needed = (self.args.max_prompt_length or 1) + self.args.max_completion_length
        if missing := self._missing_flags(info) + [f"--max-model-len {needed} or more"] * (length < needed):
            raise self.lacks(" and ".join(missing))
        return length

    def _check_can_merge(self) -> None:
        """Refuse an adapter that cannot be sent to the server. TRL does so only once the model has loaded."""
        adapter = self.adapted.active_peft_config if self.adapted else None
        if getattr(adapter, "trainable_token_indices", None):
            raise UserError(
                "trainable_token_indices cannot work with the async trainer: the adapter would be left for vLLM, "
                "which loads only LoRA's own tensors. Use the ordinary trainer."
            )
        if self._why_merged and _adapts_a_tied_weight(self.adapted):
            raise UserError(
                "This adapter cannot work with the async trainer. It would be sent merged, and the model's embeddings "
                "and head are one weight, so merging it into one would change both. Leave them out of target_modules, "
                "or use the ordinary trainer."
            )
        if adapter and self._why_merged and (adapter.peft_type != "LORA" or adapter.lora_bias):
            raise UserError(
                f"This adapter cannot work with the async trainer. vLLM cannot load it by itself ({self._why_merged}), "
                "and only plain LoRA without lora_bias can be sent merged into its base. Use that, or the ordinary "
                "trainer."
            )

    def lacks(self, what: str) -> UserError:
        return UserError(
            f"The vLLM server at {self.args.vllm_server_base_url} was started without {what}. {self._advice}"
        )

    def _flags(self, info: dict[str, Any]) -> dict[str, bool]:
        """The flags that this run wants, each with whether the server that has reported `info` will do as it is."""
        args = self.args
        model = info.get("model_config", {})
        lora = info.get("lora_config")
        takes_weights = info.get("weight_transfer_config", True) is not None
        is_filtered = args.top_p < 1 or args.top_k > 0
        is_processed = model.get("logprobs_mode") in (None, "processed_logprobs")
        flags = {"--logprobs-mode processed_logprobs": is_processed or (args.temperature == 1 and not is_filtered)}
        logprobs = args.num_sampler_logprobs if args.score_centering else 0
        has_too_few = 0 <= model.get("max_logprobs", -1) < logprobs
        if has_too_few or logprobs > _USUAL_MAX_LOGPROBS:
            flags[f"--max-logprobs {logprobs}"] = not has_too_few
        if is_filtered:
            flags |= {"--return-sampling-mask": model.get("return_sampling_mask", True), "--enable-scale-out": True}
        if not (rank := self._rank):
            return flags | {"""--weight-transfer-config '{"backend": "nccl"}'""": takes_weights}
        loras = args.max_staleness + 2
        return flags | {
            "--enable-lora": bool(lora) or takes_weights,
            f"--max-lora-rank {rank}": not lora or lora["max_lora_rank"] >= rank,
            f"--max-loras {loras}": not lora or lora["max_loras"] >= loras,
        }

    def _missing_flags(self, info: dict[str, Any]) -> list[str]:
        missing = [flag for flag, will_do in self._flags(info).items() if not will_do]
        served = info.get("model_config", {}).get("served_model_name") or self.model
        if self.model in ([served] if isinstance(served, str) else served):
            return missing
        if not (info.get("lora_config") and self._rank):
            return [*missing, f"--served-model-name {self.model}"]
        # An adapter is asked for by its own name, so nothing would fail.
        logger.warning(f"The vLLM server runs {served!r}, and the adapter is for {self.model!r}. They must be alike.")
        return missing

    @property
    def _advice(self) -> str:
        """The sentence that ends with the command for a fitting server."""
        args = self.args
        url = urlsplit(args.vllm_server_base_url)
        words = ["VLLM_SERVER_DEV_MODE=1", *["VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"] * bool(self._rank)]
        words += [f"vllm serve {shlex.quote(self.model)} --port {url.port or 8000}", *self._flags({})]
        if url.hostname in ("localhost", "127.0.0.1"):  # whoever reaches such a server can replace its weights
            words.append("--host 127.0.0.1")
        if args.max_prompt_length:
            words.append(f"--max-model-len {args.max_prompt_length + args.max_completion_length}")
        if self._replicas > 1:
            words.append(f"--data-parallel-size {self._replicas}")
        merges = f"The adapter is sent merged: vLLM cannot load it by itself ({self._why_merged}). "
        return f"{merges if self._why_merged else ''}Start it, on a GPU of its own, with:\n  {' '.join(words)}"


def _how_it_is_sent(adapted: PeftModel) -> tuple[int | None, str | None]:
    """The adapter's rank for vLLM, or else why vLLM cannot load it, as TRL will judge once the model has loaded."""
    try:
        adapter = validate_lora_for_vllm_sync(adapted)
        rank = round_lora_rank(max([adapter.r, *adapter.rank_pattern.values()]))
    except ValueError as reason:
        return None, first_line(reason).partition(". ")[0]
    return (None, "its initialization has changed the base's weights") if changes_its_base(adapter) else (rank, None)


def _adapts_a_tied_weight(model: PeftModel) -> bool:
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return bool(getattr(model.config, "tie_word_embeddings", False)) and any(isinstance(e, LoraLayer) for e in ends)


def with_adapter(
    model: str | PreTrainedModel | PeftModel, config: PeftConfig | None, args: AsyncGD2POConfig
) -> PeftModel | None:
    """Build the adapted model without weights, to see which layers PEFT adapts. None without an adapter."""
    if config is None:
        return model if isinstance(model, PeftModel) else None
    options = hub_options(args.model_init_kwargs or {}, args.trust_remote_code)
    shape = load_config(model, **options) if isinstance(model, str) else copy.deepcopy(model.config)
    with torch.device("meta"), unsharded(), warnings.catch_warnings(action="ignore"):  # the real one warns again
        build = getattr(transformers, (shape.architectures or [""])[0], None)
        empty = (
            build(shape) if build else AutoModelForCausalLM.from_config(shape, trust_remote_code=args.trust_remote_code)
        )
        return get_peft_model(empty, copy.deepcopy(config))


def _is_up(url: str, seconds: float) -> bool:
    try:
        AsyncVLLMClient(url, seconds).wait_for_server_ready()
    except TimeoutError:
        return False
    return True
