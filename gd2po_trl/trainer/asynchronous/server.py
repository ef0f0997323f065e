"""Checks the vLLM server before the model loads, and says how to start one that fits."""

import shlex
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from peft import PeftConfig
from requests import RequestException
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_trainer import round_lora_rank

from gd2po_trl.config import AsyncGD2POConfig
from gd2po_trl.messages import UserError, first_line, logger

_USUAL_MAX_LOGPROBS = 20


@dataclass
class Server:
    """The vLLM server that a run with this config, model and adapter needs."""

    args: AsyncGD2POConfig
    model: str
    adapter: PeftConfig | None

    def check(self) -> int:
        """Wait for the server, refuse one that lacks a flag, and return the length of its context."""
        url = self.args.vllm_server_base_url
        seconds = self.args.vllm_server_timeout
        if urlsplit(url).scheme not in ("http", "https"):
            raise UserError(f"vllm_server_base_url must begin with http:// or https://, not {url!r}.")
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
        needed = (self.args.max_prompt_length or 1) + self.args.max_completion_length
        if missing := self._missing_flags(info) + [f"--max-model-len {needed} or more"] * (length < needed):
            raise self.lacks(" and ".join(missing))
        return length

    def lacks(self, what: str) -> UserError:
        return UserError(
            f"The vLLM server at {self.args.vllm_server_base_url} was started without {what}. {self._advice}"
        )

    @property
    def _rank(self) -> int | None:
        """The `--max-lora-rank` for an adapter that vLLM can load by itself. Otherwise TRL sends merged weights."""
        adapter = self.adapter
        is_plain = getattr(adapter, "peft_type", None) == "LORA"
        if adapter is None or not is_plain or adapter.use_dora or adapter.modules_to_save or adapter.bias != "none":
            return None
        return round_lora_rank(max([adapter.r, *adapter.rank_pattern.values()]))

    @property
    def _is_filtered(self) -> bool:
        return self.args.top_p < 1 or self.args.top_k > 0

    @property
    def _logprobs(self) -> int:
        return self.args.num_sampler_logprobs if self.args.score_centering else 0

    def _missing_flags(self, info: dict[str, Any]) -> list[str]:
        model = info.get("model_config", {})
        lora = info.get("lora_config")
        rank = self._rank
        takes_weights = info.get("weight_transfer_config", True) is not None
        served = model.get("served_model_name") or self.model
        is_served = self.model in ([served] if isinstance(served, str) else served)
        if not is_served and lora and rank:  # an adapter is asked for by its own name, so nothing would fail
            logger.warning(
                f"The vLLM server runs {served!r}, and the adapter is for {self.model!r}. They must be alike."
            )
        is_there = {
            "--logprobs-mode processed_logprobs": model.get("logprobs_mode") in (None, "processed_logprobs")
            or (self.args.temperature == 1 and not self._is_filtered),
            f"--max-logprobs {self._logprobs}": not 0 <= model.get("max_logprobs", -1) < self._logprobs,
            "--return-sampling-mask": model.get("return_sampling_mask", True) or not self._is_filtered,
        }
        if lora and rank:
            loras = self.args.max_staleness + 2
            is_there |= {f"--max-lora-rank {rank}": lora["max_lora_rank"] >= rank}
            is_there |= {f"--max-loras {loras}": lora["max_loras"] >= loras}
        else:
            is_there["--enable-lora" if rank else "--weight-transfer-config"] = takes_weights
            is_there[f"--served-model-name {self.model}"] = is_served
        return [flag for flag, holds in is_there.items() if not holds]

    @property
    def _advice(self) -> str:
        args = self.args
        url = urlsplit(args.vllm_server_base_url)
        variables = ["VLLM_SERVER_DEV_MODE=1"]
        words = ["vllm", "serve", self.model, "--port", url.port or 8000, "--logprobs-mode", "processed_logprobs"]
        if url.hostname in ("localhost", "127.0.0.1"):  # whoever reaches such a server can replace its weights
            words += ["--host", "127.0.0.1"]
        if args.max_prompt_length:
            words += ["--max-model-len", args.max_prompt_length + args.max_completion_length]
        if self._rank:
            variables.append("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
            words += ["--enable-lora", "--max-lora-rank", self._rank, "--max-loras", args.max_staleness + 2]
        else:
            words += ["--weight-transfer-config", '{"backend": "nccl"}']
        if self._logprobs > _USUAL_MAX_LOGPROBS:
            words += ["--max-logprobs", self._logprobs]
        if self._is_filtered:
            words += ["--return-sampling-mask", "--enable-scale-out"]
        return f"Start it, on a GPU of its own, with:\n  {' '.join(variables)} {shlex.join(map(str, words))}"


def _is_up(url: str, seconds: float) -> bool:
    try:
        AsyncVLLMClient(url, seconds).wait_for_server_ready()
    except TimeoutError:
        return False
    return True
