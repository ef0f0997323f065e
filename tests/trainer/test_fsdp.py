"""FSDP2's own wrappers, applied by hand as accelerate applies them on GPUs."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.torch_version import TorchVersion
from trl.generation.vllm_generation import VLLMGeneration

from gd2po_trl.common.messages import UserError
from gd2po_trl.trainer.update import speed_ups
from tests.support import runs


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def evaluate_while_syncing(model, mesh):
    """Each generation first reads the weights as TRL does for vLLM. Returns how many it got each time."""
    counts = []

    def rollout(prompts, trainer):
        engine = SimpleNamespace(accelerator=trainer.accelerator, _fix_param_name_to_vllm=lambda name, **_: name)
        counts.append(len(list(VLLMGeneration._iter_fsdp2_params(engine, trainer.model, {}))))
        return runs.fixed_rollouts()(prompts, trainer)

    extras = {"rollout_func": rollout, "eval_dataset": runs.dataset()}
    trainer = runs.make(model, trainer_options=extras, per_device_eval_batch_size=8, use_cpu=True)
    for layer in (*trainer.model.model.layers, trainer.model.model.embed_tokens):
        fully_shard(layer, mesh=mesh)
    fully_shard([trainer.model.model.norm, trainer.model.lm_head], mesh=mesh, reshard_after_forward=False)
    fully_shard(trainer.model, mesh=mesh)
    trainer.evaluate()
    return counts


def test_the_weights_can_be_synced_after_a_pass_without_gradients(model, mesh, warned):
    assert evaluate_while_syncing(model, mesh) == [21, 21] and warned() == []


def test_without_resharding_they_cannot(model, mesh, monkeypatch):
    monkeypatch.setattr("gd2po_trl.trainer.adapters.grpo.reshard", lambda model: None)
    with pytest.raises(AttributeError, match="full_tensor"):
        evaluate_while_syncing(model, mesh)


def test_an_older_torch_is_refused(monkeypatch):
    speed_ups.check_torch_version(fsdp_version=2)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1+cu128"))
    with pytest.raises(UserError, match=r"FSDP2 needs torch 2\.13 or later .* torch 2\.9\.1"):
        speed_ups.check_torch_version(fsdp_version=2)
