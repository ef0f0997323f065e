"""Runs the scenarios of tests/trainer/test_distributed.py, on one process or under a launcher."""

import contextlib
import gc
import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from transformers import AutoModelForCausalLM

from gd2po_trl.common.processes import on_main_process
from gd2po_trl.rewards import RewardModel
from tests.support import runs
from tests.support.runs import AGREEING, FLAT, MIXED, OPPOSED

# name: groups, micro-batch size, options
SCENARIOS = {
    "group_spans_processes": ((MIXED, AGREEING, MIXED), 2, {}),
    "one_process_all_dropped": ((MIXED, AGREEING, OPPOSED, OPPOSED), 4, {}),
    "unequal_work_lora": ((AGREEING, AGREEING, AGREEING, OPPOSED, MIXED, OPPOSED), 4, {"lora": True}),
    "kl_and_two_iterations": ((MIXED, AGREEING, OPPOSED, MIXED), 4, {"beta": 0.1, "num_iterations": 2}),
    "small_budget": ((MIXED, AGREEING, OPPOSED, OPPOSED), 8, {"token_budget": 20, "loss_type": "grpo"}),
    "refill": (
        (MIXED, FLAT, OPPOSED, FLAT, AGREEING, MIXED),
        2,
        {"refill_rounds": 2, "prompts_a_step": 3, "beta": 0.1},
    ),
    "goals": ((MIXED, AGREEING, MIXED), 2, {"reward_goals": {"second": {"at_most": 0.3, "only_if": "first"}}}),
    "further_goals": (
        (MIXED, FLAT, AGREEING, MIXED),
        2,
        {
            "refill_rounds": 1,
            "prompts_a_step": 3,
            "reward_goals": {
                "first": [{}, {"at_least": "start + 0.1", "per": "prompt"}],
                "second": {"at_most": 0.5, "share": 0.9},
            },
        },
    ),
}


def run_scenario(name, model, folder, processes, **changes):
    groups, size, options = SCENARIOS[name]
    options = dict(options)
    trainer = runs.make(
        model,
        groups,
        trainer_options={"peft_config": runs.lora()} if options.pop("lora", False) else None,
        output_dir=str(folder / name),
        per_device_train_batch_size=size,
        per_device_eval_batch_size=8 // processes,
        max_steps=2,
        gradient_accumulation_steps=4 * options.pop("prompts_a_step", len(groups)) // size // processes,
        **options,
        **changes,
    )
    if hasattr(trainer.model, "peft_config"):
        _set_adapter(trainer.model)
    if trainer.is_deepspeed_enabled:  # as without zero3_save_16bit_model, which only checkpoints may go by
        trainer.accelerator.state.deepspeed_plugin.deepspeed_config["zero_optimization"][
            "stage3_gather_16bit_weights_on_model_save"
        ] = False
    tokens = sum(width for (_, width), in_update in runs.count_passes(trainer) if in_update)
    tokens_by_process = gather_object([tokens])
    trainer.save_model()
    if hasattr(trainer.model, "peft_config"):
        trainer.args.merge_adapter = True
        trainer.save_model(str(folder / "merged"))
    if trainer.is_world_process_zero():
        record = {"advantages": list(trainer._logs["advantages"]), "history": trainer.state.log_history}
        record["tokens_by_process"] = tokens_by_process
        (folder / name / "record.json").write_text(json.dumps(record))
    if name == "goals":
        metrics = trainer.evaluate(runs.dataset(groups))
        trainer.verify(runs.dataset(groups), samples=4, output_dir=folder / "verdict")
        if trainer.is_world_process_zero():
            (folder / "held_out.json").write_text(json.dumps(metrics))


def _set_adapter(model):
    """The same start on every back end: under ZeRO-3, loading the model draws other random numbers."""
    adapter = [p for p in model.parameters() if p.requires_grad]
    gathered = contextlib.nullcontext()
    if any(hasattr(p, "ds_id") for p in adapter):
        import deepspeed

        gathered = deepspeed.zero.GatheredParameters(adapter, modifier_rank=0)
    generator = torch.Generator().manual_seed(0)
    with gathered, torch.no_grad():
        for parameter in adapter:
            parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator))


def run_reward_model(model, classifier, folder):
    """Samples for real, with a reward model that is loaded once the sharding is in force."""
    args = runs.config(output_dir=str(folder / "reward_model"), gradient_accumulation_steps=1)
    policy = AutoModelForCausalLM.from_pretrained(model)
    reward = RewardModel(classifier)
    data = Dataset.from_dict({"prompt": ["one", "two two"]})
    trainer = runs.GD2POTrainer(policy, [reward, lambda completion_ids, **_: [*map(sum, completion_ids)]], args, data)
    trainer.train()
    if trainer.is_world_process_zero():
        scores = {"in_training": list(trainer._logs["rewards"][reward.__name__])}
        texts = {"prompts": list(trainer._logs["prompt"]), "completions": list(trainer._logs["completion"])}
        (folder / "reward_model.json").write_text(json.dumps(scores | texts))


def stream(rows, shards):
    numbers = list(range(rows))
    return Dataset.from_dict({"prompt": [f"p{n}" for n in numbers], "n": numbers}).to_iterable_dataset(shards)


def run_stream(model, shards):
    """The rows of each training batch, and the metrics of seven held-out rows. Groups span the processes."""
    batches = []

    def number(n, **_):
        batches.append(gather_object(n))
        return n

    sizes = {"num_generations": 2, "per_device_train_batch_size": 3, "per_device_eval_batch_size": 3}
    args = runs.config(
        output_dir=f"shards_{shards}", gradient_accumulation_steps=1, max_steps=2, max_completion_length=2, **sizes
    )
    trainer = runs.GD2POTrainer(model, [number], args, stream(24, shards))
    trainer.train()
    return {"batches": list(batches), "held_out": trainer.evaluate(stream(7, shards))}


def outlast_the_timeout():
    """The main process works for longer than a collective may wait. Each process writes what it has got back."""
    torch.distributed.barrier()
    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
    result = on_main_process(lambda: time.sleep(4) or "merged")
    Path(f"waited_{torch.distributed.get_rank()}.txt").write_text(result)


if __name__ == "__main__":
    gc.freeze()  # as in tests/conftest.py
    model, classifier, folder, backend = sys.argv[1:]
    for scenario in SCENARIOS:
        run_scenario(scenario, model, Path(folder), int(os.environ["WORLD_SIZE"]))
    run_reward_model(model, classifier, Path(folder))
    if backend == "ddp":
        streams = {shards: run_stream(model, shards) for shards in (1, 4)}
        on_main_process(lambda: Path("streams.json").write_text(json.dumps(streams)))
        outlast_the_timeout()
    if torch.distributed.is_initialized():  # or gloo's threads may abort the exit
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
