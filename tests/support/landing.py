"""A run of two steps whose bound one round of landing mends."""

from datasets import Dataset

from tests.support import runs

GOALS = {"cost": {"at_most": 0.2}}
# The prompts that end in 7, 8 or 9 break the bound until step 5, which is the end of the first round.
COST = """
def cost(prompts, trainer_state, **kwargs):
    open("calls", "a").writelines(f"{trainer_state.global_step} {prompt}\\n" for prompt in prompts)
    return [trainer_state.global_step < 5 and prompt[-1] in "789" for prompt in prompts]
"""
exec(COST)


def rows(name, count):
    return Dataset.from_dict({"prompt": [f"{name} {number}" for number in range(count)]})


def make(model, streaming=False, adapter=False, **options):
    data = rows("train", 100)
    extras = {"train_dataset": data.to_iterable_dataset() if streaming else data, "rollout_func": None}
    extras |= {"eval_dataset": rows("held", 100), "peft_config": runs.lora() if adapter else None}
    settings = {"reward_goals": GOALS, "landing_rounds": 3, "max_steps": 2, "lr_scheduler_type": "linear"}
    settings |= {
        "rewards": [runs.total, cost],  # noqa: F821
        "max_completion_length": 3,
        "per_device_eval_batch_size": 100,
        "save_strategy": "steps",
        "save_steps": 1,
    }
    return runs.make(model, trainer_options=extras, **settings | options)
