"""Real vLLM on a CPU. `make test-vllm` has the environment that these tests need."""

import gc
import os
from unittest import mock

import pytest
import torch

from tests.support import tiny

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind", TORCH_COMPILE_DISABLE="1")
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # this build of vLLM has no GPU kernels


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny Llama, with heads as wide as vLLM's CPU attention needs."""
    return tiny.save_model(tmp_path_factory.mktemp("llama"), head_dim=32, tie_word_embeddings=True)


@pytest.fixture(scope="session", autouse=True)
def _collections_pass_over_the_imports():
    """An engine collects garbage several times as it starts and ends, which would be most of a test's time."""
    import vllm.v1.worker.cpu_worker  # noqa: F401

    import gd2po_trl.trainer  # noqa: F401

    gc.freeze()
    with mock.patch("gc.freeze"), mock.patch("gc.unfreeze"):
        yield


@pytest.fixture(autouse=True)
def _engines_start_in_this_process():
    """That spares each engine the import of vLLM. What it and TRL add to the environment ends with the test."""
    with mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
        yield


@pytest.fixture
def engines(monkeypatch):
    """The real engines that the test has started so far. They are shut down after it."""
    from vllm import LLM

    started, start = [], LLM.__init__

    def record(self, *args, **options):
        start(self, *args, **options)
        started.append(self)

    monkeypatch.setattr(LLM, "__init__", record)
    yield started
    for engine in started:
        engine.llm_engine.engine_core.shutdown()


@pytest.fixture
def colocated(engines, monkeypatch):
    """The settings of a trainer with an engine in its process."""

    # The CPU back end repacks a weight and drops the original, into which TRL loads. On a GPU the weight stays.
    def keep_the_weight(layer, remove_weight):
        layer.cpu_linear = torch.nn.functional.linear

    monkeypatch.setattr("vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm", keep_the_weight)
    return {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 128}
