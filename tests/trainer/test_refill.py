"""Groups without a signal make way for fresh prompts."""

import copy
import json
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from datasets import Dataset
from trl.chat_template_utils import qwen3_chat_template

from gd2po_trl import GD2POTrainer
from gd2po_trl.common.messages import RewardError
from gd2po_trl.goals.controller import GoalController
from gd2po_trl.pipeline.refill import PATIENCE
from tests.support import families, processes, runs, tiny
from tests.support.runs import AGREEING, FLAT, MIXED, OPPOSED

pytestmark = pytest.mark.slow

# Of four, the first round finds two live groups, and the second the rest.
SPARSE = (MIXED, FLAT, OPPOSED, AGREEING, FLAT, AGREEING, MIXED, MIXED)
FINAL = [0, 5, 6, 3]


def one_in_three(completion_ids, prompts, **_):
    text = [prompt if isinstance(prompt, str) else prompt[-1]["content"] for prompt in prompts]
    return [sum(ids) / 100 if int(t.split()[1]) % 3 == 0 else 0 for ids, t in zip(completion_ids, text, strict=True)]


def sampling(model, count=60, streaming=False, extras=None, **options):
    data = Dataset.from_dict({"prompt": [f"prompt {number}" for number in range(count)]})
    given = {"train_dataset": data.to_iterable_dataset() if streaming else data, "rollout_func": None} | (extras or {})
    settings = {"rewards": [one_in_three], "max_completion_length": 4, "shuffle_dataset": True, "refill_rounds": 4}
    return runs.make(model, trainer_options=given, **settings | options)


def test_with_two_prompts_in_three_flat_nearly_all_that_train_are_live(model):
    shares = {}
    for rounds in (0, 4):
        trainer = sampling(model, 600, refill_rounds=rounds, max_steps=6, per_device_train_batch_size=8)
        trainer.train()
        shares[rounds] = torch.tensor(runs.logged(trainer, "gd2po/live_group_fraction")).mean()
    assert shares[0] < 0.5 and shares[4] > 0.95
    assert min(runs.logged(trainer, "gd2po/refill_tokens")) > 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beta": 0.2, "num_iterations": 2, "max_steps": 2, "loss_type": "grpo"},
        {"target_keep_fraction": 0.3, "mask_truncated_completions": True},
    ],
    ids=str,
)
def test_the_update_is_that_of_a_plain_run_on_the_same_groups(model, options):
    rollouts = {"rollout_func": runs.fixed_rollouts(with_tool_mask=True, truncate=True)}
    refilled = runs.train(model, SPARSE, trainer_options=rollouts, refill_rounds=3, **options)
    plain = runs.train(
        model, trainer_options=rollouts | {"train_dataset": runs.dataset(SPARSE).select(FINAL)}, **options
    )
    assert runs.relative_error(torch.cat(refilled.gradients), torch.cat(plain.gradients)) < 1e-5
    assert refilled._logs["prompt"] == plain._logs["prompt"]
    assert runs.logged(refilled, "gd2po/refill_rounds") == [1]
    assert runs.logged(refilled, "gd2po/live_group_fraction") == [1]


def test_no_round_changes_nothing_and_nor_does_one_that_is_not_needed(model):
    def run(**options):
        trainer = sampling(model, 12, rewards=[runs.total], max_steps=5, **options)
        trainer.train()
        return runs.weights(trainer), {key for entry in trainer.state.log_history for key in entry}

    (without, keys), (unneeded, more_keys) = run(refill_rounds=0), run(refill_rounds=2)
    assert torch.equal(without, unneeded) and more_keys - keys == {"gd2po/refill_rounds", "gd2po/refill_tokens"}


def test_metrics_and_the_controller_see_every_sampled_rollout(model, bounds_do_not_wait):
    goals = {"second": {"at_least": 0.45}}
    data = runs.dataset(SPARSE).add_column("data_source", list("aaaaabbb"))
    options = {"reward_goals": goals, "target_keep_fraction": 0, "trainer_options": {"train_dataset": data}}
    refilled = runs.train(model, refill_rounds=1, **options)
    everything = runs.train(model, gradient_accumulation_steps=8, **options)
    ours, theirs = refilled.state.log_history[0], everything.state.log_history[0]
    keys = [key for key in theirs if key.startswith(("reward", "completions/", "sources/", "gd2po/w", "gd2po/goal"))]
    keys += ["frac_reward_zero_std", "num_tokens"]
    assert len(keys) > 20 and {key: ours[key] for key in keys} == pytest.approx({key: theirs[key] for key in keys})
    rewards = torch.tensor([pair for a, b in SPARSE for pair in zip(a, b, strict=True)])
    controller = GoalController(goals, ["first", "second"])
    assert ours["gd2po/weight/second"] == pytest.approx(float(controller.update(rewards, max_steps=1)[1]))
    assert ours["gd2po/refill_tokens"] == sum(len(ids) for ids in sampled_ids(refilled, data["prompt"][4:]))


def sampled_ids(trainer, prompts):
    return runs.fixed_rollouts()([prompt for prompt in prompts for _ in range(4)], trainer)["completion_ids"]


def test_a_group_whose_signal_is_all_masked_is_not_live(model):
    only_the_truncated_one = ([1, 0, 1, 0], [0, 2, 2, 1.5])  # the rewards conflict on the others
    extras = {"rollout_func": runs.fixed_rollouts(truncate=True)}
    options = {
        "gradient_accumulation_steps": 1,
        "refill_rounds": 1,
        "trainer_options": extras,
        "conflict_filter": "hard",
    }
    for is_masked in (False, True):
        trainer = runs.train(model, [only_the_truncated_one, AGREEING], mask_truncated_completions=is_masked, **options)
        assert runs.logged(trainer, "gd2po/refill_rounds") == [is_masked]


def test_a_second_call_of_train_begins_the_data_again(model):
    trainer = runs.train(model, SPARSE, refill_rounds=1)
    first = list(trainer._logs["prompt"])
    trainer.train()
    assert list(trainer._logs["prompt"]) == first


def test_data_without_any_signal_ends_normally_with_one_warning(model, warned):
    trainer = runs.train(model, [FLAT] * 4, refill_rounds=2, max_steps=PATIENCE + 2)
    assert (
        runs.logged(trainer, "gd2po/refill_rounds") == [2] * (PATIENCE + 2) and not torch.cat(trainer.gradients).any()
    )
    assert len(warned("refill_rounds = 2 has not filled")) == 1


@pytest.mark.parametrize("streaming", [False, True])
def test_no_prompt_returns_before_all_have_had_their_turn(model, streaming):
    seen = []

    def noting(prompts, **kwargs):
        seen.extend(prompts[::4])
        return one_in_three(prompts=prompts, **kwargs)

    sampling(model, 24, streaming, rewards=[noting], max_steps=5).train()
    assert len(seen) > 48 and len(set(seen[:24])) == len(set(seen[24:48])) == 24 and seen[:24] != seen[24:48]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_stopped_run_resumes_exactly(model, streaming):
    """Step 3 lies inside a generation batch, in the second pass over the data."""
    options = {"max_steps": 6, "save_strategy": "steps", "save_steps": 3, "steps_per_generation": 4}
    options |= {"gradient_accumulation_steps": 2, "rewards": [one_in_three, runs.parity], "reward_weights": [1, 0]}
    options |= {"reward_goals": {"one_in_three": {"at_least": 3}}}
    unbroken = sampling(model, 16, streaming, **options)
    unbroken.train()
    shutil.rmtree("out/checkpoint-6")
    resumed = sampling(model, 16, streaming, **options)
    resumed.train(resume_from_checkpoint=True)
    runs.assert_same_weights(runs.weights(resumed), runs.weights(unbroken), torch.cuda.is_available())
    assert runs.logged(resumed, "gd2po/refill_tokens") == runs.logged(unbroken, "gd2po/refill_tokens")


def test_a_reward_that_fails_in_a_later_round_loses_no_prompt(model):
    calls = []

    def flaky(trainer_state, **kwargs):
        calls.append(trainer_state.global_step)
        if calls.count(1) == 2 and "mended" not in calls:
            raise OSError("down")
        return one_in_three(**kwargs)

    with pytest.raises(RewardError, match="down"):
        sampling(model, rewards=[flaky], max_steps=3).train()
    calls.append("mended")
    resumed = sampling(model, rewards=[flaky], max_steps=3)
    resumed.train(resume_from_checkpoint=True)
    unbroken = sampling(model, rewards=[flaky], max_steps=3, output_dir="unbroken")
    unbroken.train()
    runs.assert_same_weights(runs.weights(resumed), runs.weights(unbroken), torch.cuda.is_available())


def test_switching_it_on_in_mid_run_goes_on_in_the_data(model):
    runs.train(model, [AGREEING] * 12, save_strategy="steps", save_steps=1)
    resumed = runs.make(model, [AGREEING] * 12, refill_rounds=1, max_steps=2)
    resumed.train(resume_from_checkpoint=True)
    assert resumed._logs["prompt"][0].startswith("prompt 4")


def test_evaluation_never_refills(model):
    extras = {"eval_dataset": runs.dataset([FLAT] * 2)}
    metrics = runs.make(model, trainer_options=extras, refill_rounds=3).evaluate()
    assert metrics["eval_rewards/first/mean"] == 1 and not [key for key in metrics if "refill" in key]


def test_a_subclass_changes_the_prompts_of_every_round_and_gets_the_final_batch(model):
    class Prefixing(GD2POTrainer):
        def _generate_and_score_completions(self, inputs):
            for row in inputs:
                row["prompt"] = "> " + row["prompt"]
            batch = super()._generate_and_score_completions(inputs)
            batches.append((copy.deepcopy(inputs), "ref_per_token_logps" in batch))
            return batch

    batches = []
    trainer = runs.train(model, SPARSE, trainer_class=Prefixing, refill_rounds=1, beta=0.1)
    ((inputs, is_whole),) = batches
    expected = ["> " + runs.dataset(SPARSE)[index]["prompt"] for index in FINAL for _ in range(4)]
    assert is_whole and [row["prompt"] for row in inputs] == list(trainer._logs["prompt"]) == expected


def test_the_reference_scores_only_the_rollouts_that_are_kept(model):
    trainer, rows = runs.make(model, SPARSE, refill_rounds=1, beta=0.1, **runs.OFF), []
    trainer.ref_model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: rows.append(len(ids[0])))
    trainer.train()
    assert sum(rows) == 16


def test_the_table_holds_the_batch_that_trains_with_what_the_rewards_logged(model):
    def logging(prompts, log_extra, log_metric, **kwargs):
        log_extra("echo", prompts)
        log_metric("asked", 1)
        return runs.first(**kwargs)

    options = {"refill_rounds": 1, "log_completions": True, "num_completions_to_print": 0}
    trainer = runs.train(model, SPARSE, rewards=[logging, runs.second], **options)
    table = pyarrow.parquet.read_table("out/completions/completions_00001.parquet").to_pydict()
    assert table["echo"] == table["prompt"] and table["logging"] == [v for index in FINAL for v in SPARSE[index][0]]
    assert runs.logged(trainer, "asked") == [1]


def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: Any.
    """
    return 2 * number


class Counting:
    resets = 0

    def reset(self, **_):
        Counting.resets += 1
        return " seen"


def test_tools_and_environments(model):
    Counting.resets = 0
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": f"prompt {n}"}] for n in range(30)]})
    extras = {"train_dataset": data, "tools": [double], "environment_factory": Counting}
    extras["processing_class"] = tiny.tokenizer(qwen3_chat_template)
    trainer = sampling(model, extras=extras, shuffle_dataset=False)
    trainer.train()
    assert [prompt[0]["content"] for prompt in trainer._logs["prompt"]][::4] == [
        f"prompt {n} seen" for n in (0, 6, 9, 3)
    ]
    assert Counting.resets == 4 * 12 and runs.logged(trainer, "tools/call_frequency") == [0]


def test_images_stay_with_their_rollouts(tmp_path):
    def by_level(completion_ids, level, **_):
        return [sum(ids) * each for ids, each in zip(completion_ids, level, strict=True)]

    def rollout(prompts, trainer):
        ids = trainer._tokenize_prompts(prompts)[0]
        return {"prompt_ids": ids, "completion_ids": [[5 + n % 4, 2] for n in range(len(ids))], "logprobs": None}

    model, prompt = families.save(tmp_path / "model", "gemma3"), [{"role": "user", "content": "What is it?"}]
    rows = [{"prompt": prompt, "image": image, "level": n % 2} for n, image in enumerate(families.photographs())]

    def gradient(order, **options):
        extras = {"train_dataset": Dataset.from_list(rows).select(order), "rollout_func": rollout}
        return runs.train(
            model, rewards=[by_level], trainer_options=extras, gradient_accumulation_steps=2, **options
        ).gradients[0]

    refilled = gradient(range(4), refill_rounds=1)
    assert runs.relative_error(refilled, gradient([3, 1])) < 1e-4 < runs.relative_error(refilled, gradient([1, 1]))


def test_from_a_recipe(gd2po, model):
    sparse = "\ndef sparse(completion_ids, prompts, **_):\n"
    sparse += "    return [sum(ids) * (int(p[-1]) % 2) for ids, p in zip(completion_ids, prompts)]\n"
    output = gd2po(
        "train",
        "--config",
        processes.write_recipe(model, sparse, reward_funcs=["my_rewards.py:sparse"], refill_rounds=3),
    )
    history = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
    assert [entry["gd2po/live_group_fraction"] for entry in history[:2]] == [1, 1] and "live 100%" in output
