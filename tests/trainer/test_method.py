"""The method inside a real trainer, and TRL's features around it."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet
import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_chat_template

from gd2po_trl import GD2POTrainer, compute_advantages
from tests.support import runs, tiny
from tests.support.runs import AGREEING, FLAT, MIXED, OPPOSED, parity, total

pytestmark = pytest.mark.slow

LOSS_TYPES = ["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"]
# The worked example of docs/method.md.
LENGTHS = [10, 20, 30, 40, 10, 10, 10, 10]
BY_HAND = [0.8241, 0, -0.4580, 0, 2.3272, -0.8788, -0.4492, -0.4492]
WORKED = {"groups": (MIXED, AGREEING), "per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
PLAIN_TRL = {"config_class": GRPOConfig, "use_cpu": not torch.cuda.is_available()}


class HandFedGRPO(GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        return batch | {"advantages": torch.tensor(BY_HAND, device=self.args.device)}


def expected_advantages(trainer, lengths):
    rewards = torch.tensor([list(values) for values in trainer._logs["rewards"].values()]).T
    return compute_advantages(rewards, trainer.num_generations, lengths=lengths).advantages.tolist()


@pytest.mark.parametrize(
    "options",
    [
        *({"loss_type": name} for name in LOSS_TYPES),
        {"beta": 0.5, "max_steps": 2},
        {"num_iterations": 2, "max_steps": 2},
        {"lora": True, "beta": 0.5},
    ],
    ids=str,
)
def test_weights_equal_those_of_grpo_fed_hand_computed_advantages(model, options):
    options = dict(options)
    extras = {
        "rollout_func": runs.fixed_rollouts(LENGTHS),
        "peft_config": runs.lora() if options.pop("lora", 0) else None,
    }
    ours = runs.make(model, trainer_options=extras, conflict_filter="hard", **WORKED, **options)
    start = runs.weights(ours)
    runs.with_gradients(ours)
    theirs = runs.train(model, trainer_class=HandFedGRPO, trainer_options=extras, **WORKED, **PLAIN_TRL, **options)
    assert runs.relative_error(runs.weights(ours) - start, runs.weights(theirs) - start) < 2e-3  # four digits by hand
    assert runs.relative_error(ours.gradients[0], theirs.gradients[0]) < 2e-4


def test_no_filter_with_rollout_normalization_is_trls_gdpo(model):
    groups = torch.rand(4, 2, 4, generator=torch.Generator().manual_seed(0)).tolist()
    common = {"groups": groups, "reward_weights": [1, 0.5], "multi_objective_aggregation": "normalize_then_sum"}
    ours = runs.train(model, conflict_filter="none", advantage_normalization="rollout", **common)
    theirs = runs.train(model, trainer_class=GRPOTrainer, **PLAIN_TRL, **common)
    assert list(ours._logs["advantages"]) == pytest.approx(list(theirs._logs["advantages"]), abs=2e-3)


@pytest.mark.parametrize("scale_rewards", ["group", "none"])
def test_sum_then_normalize_is_plain_grpo(model, scale_rewards):
    common = {"multi_objective_aggregation": "sum_then_normalize", "scale_rewards": scale_rewards}
    ours = runs.train(model, conflict_filter="none", **common)
    theirs = runs.train(model, trainer_class=GRPOTrainer, **PLAIN_TRL, **common)
    assert ours._logs["advantages"] == theirs._logs["advantages"]
    assert runs.relative_error(ours.gradients[0], theirs.gradients[0]) < 1e-4
    assert runs.logged(ours, "gd2po/conflict_rate") == [0.5] and runs.logged(ours, "gd2po/keep_fraction") == [1]


def test_metrics_and_the_completions_table(model):
    groups, extras = (MIXED, AGREEING), {"rollout_func": runs.fixed_rollouts(LENGTHS)}
    extras["eval_dataset"] = {"easy": runs.dataset([AGREEING, FLAT]), "hard": runs.dataset([OPPOSED])}
    options = {"log_completions": True, "num_completions_to_print": 0, "conflict_filter": "hard"}
    trainer = runs.train(model, trainer_options=extras, **WORKED | {"groups": groups}, **options)
    table = pyarrow.parquet.read_table("out/completions/completions_00001.parquet").to_pydict()
    assert table["advantage"] == pytest.approx(BY_HAND, abs=1e-4)
    assert table["kept"] == [value != 0 for value in BY_HAND] and table["group"] == [0] * 4 + [1] * 4
    assert table["snr"] == pytest.approx([1, 0.0616, 1, 0.0822, 1, 1, 1, 1], abs=1e-3)
    step = trainer.state.log_history[0]
    expected = {"conflict_rate": 0.25, "keep_fraction": 0.75, "mean_query_weight": 0.75, "conflict_snr": 0.0719}
    expected |= {"flat_group_fraction": 0, "pair_conflict_rate/first_vs_second": 0.25, "signal_kept/first": 0.7321}
    assert {name: step[f"gd2po/{name}"] for name in expected} == pytest.approx(expected, abs=1e-3)

    metrics = trainer.evaluate()
    assert (metrics["eval_easy_gd2po/conflict_rate"], metrics["eval_hard_gd2po/conflict_rate"]) == (0, 1)
    assert metrics["eval_easy_gd2po/flat_group_fraction"] == metrics["eval_easy_frac_reward_zero_std"] == 0.5
    assert (metrics["eval_easy_rewards/first/mean"], metrics["eval_hard_rewards/first/mean"]) == (0.625, 0.5)


def test_evaluation_with_one_generation(model):
    trainer = runs.make(model, trainer_options={"eval_dataset": runs.dataset()}, num_generations_eval=1)
    metrics = trainer.evaluate()
    assert (metrics["eval_loss"], metrics["eval_gd2po/conflict_rate"], metrics["eval_rewards/first/mean"]) == (0, 0, 1)


def test_tool_results_have_no_mass(model):
    extras = {"rollout_func": runs.fixed_rollouts(LENGTHS, with_tool_mask=True, truncate=True)}
    trainer = runs.train(model, trainer_options=extras, mask_truncated_completions=True, **WORKED)
    assert list(trainer._logs["advantages"]) == pytest.approx(expected_advantages(trainer, [8, 18, 28, 38, 8, 8, 8, 8]))


def test_masking_truncated_completions_changes_no_advantage(model):
    groups = [([1, 0, 0, 0], FLAT[1]), ([1, 1, 1, 0], FLAT[1])]

    def rollout(prompts, trainer):
        ids = [[5, 6, tiny.END if is_right else 7] for right, _ in groups for is_right in right]
        return runs.fixed_rollouts()(prompts, trainer) | {"completion_ids": ids}

    options = {"trainer_options": {"rollout_func": rollout}, "gradient_accumulation_steps": 2}
    trainer = runs.train(model, groups, mask_truncated_completions=True, **options)
    unit = (23 / 24) ** 0.5 / 0.75**0.5  # of 24 tokens, whose advantages are ±0.5 and ±1.5
    expected = [unit * value for value in (1.5, -0.5, -0.5, -0.5, 0.5, 0.5, 0.5, -1.5)]
    assert list(trainer._logs["advantages"]) == pytest.approx(expected, abs=1e-4)


def test_each_step_of_a_generation_batch_gets_whole_groups(model):
    seen = []

    class Watching(GD2POTrainer):
        def _compute_loss(self, model, inputs):
            seen.append((self.state.global_step, len(inputs["prompt_ids"].unique(dim=0)), len(inputs["prompt_ids"])))
            return super()._compute_loss(model, inputs)

    off = {"skip_dropped_rollouts": False, "share_prompts": False}
    trainer = runs.train(
        model, trainer_class=Watching, steps_per_generation=4, gradient_accumulation_steps=1, max_steps=4, **off
    )
    assert seen == [(step, 1, 4) for step in range(4)]
    assert len(runs.logged(trainer, "gd2po/conflict_rate")) == 1


def test_async_rewards_and_missing_values(model):
    async def awaited(**columns):
        return runs.second(**columns)

    groups = [([1, None, 0, 1], [0.5, None, 0.1, None]), AGREEING]
    trainer = runs.train(
        model, rewards=[runs.first, awaited], advantage_normalization="none", **WORKED | {"groups": groups}
    )
    assert list(trainer._logs["advantages"])[:4] == pytest.approx([1.2845, 0, -1.8618, 0.5774], abs=1e-3)
    assert list(trainer._logs["extra"]["kept"])[:4] == [True, False, True, True]


def test_rewards_with_one_name_get_logs_of_their_own(model):
    def constant(completions, value, **_):
        return [value] * len(completions)

    rewards = [
        partial(constant, value=1),
        partial(constant, value=2),
        lambda **c: runs.first(**c),
        lambda **c: [7] * 16,
    ]
    step = runs.train(model, rewards=rewards).state.log_history[0]
    means = {key.split("/")[1]: value for key, value in step.items() if key.endswith("/mean")}
    assert means == {"constant_1": 1, "constant_2": 2, "lambda_1": 7 / 16, "lambda_2": 7}


def test_streaming_data_and_real_sampling(model):
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": "x" * n}] for n in range(1, 9)]})
    extras = {"train_dataset": data.to_iterable_dataset(), "rollout_func": None}
    trainer = runs.train(model, rewards=[parity, total], trainer_options=extras, max_steps=2, max_completion_length=5)
    lengths = torch.cat([batch["completion_mask"].sum(1) for batch in trainer._buffered_inputs])
    assert list(trainer._logs["advantages"]) == pytest.approx(expected_advantages(trainer, lengths), abs=1e-5)
    assert [prompt[0]["content"] for prompt in trainer._logs["prompt"]][::4] == ["x" * n for n in (5, 6, 7, 8)]


def test_an_environment_with_a_tool_and_a_reward(model):
    class Counter:
        def reset(self, **_):
            self.count = 0

        def add(self, amount: int) -> int:
            """Adds to the count.

            Args:
                amount: How much.
            """
            self.count += amount
            return self.count

        def get_reward(self):
            return self.count

    tokenizer, written = tiny.tokenizer(qwen3_chat_template), []

    class Scripted(GD2POTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            call = '<tool_call>\n{{"name": "add", "arguments": {{"amount": {}}}}}\n</tool_call>'
            texts = ["done"] * len(prompt_ids) if written else [call.format(1), call.format(20), "no", "not at all"]
            written.append([[*tokenizer.encode(text), tiny.END] for text in texts])
            return [list(ids) for ids in written[-1]], None, None

    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": "count"}]]})
    extras = {
        "train_dataset": data,
        "rollout_func": None,
        "environment_factory": Counter,
        "processing_class": tokenizer,
    }
    trainer = runs.train(
        model,
        rewards=[total],
        trainer_class=Scripted,
        trainer_options=extras,
        gradient_accumulation_steps=1,
        max_completion_length=200,
        reward_goals={"Counter": {"weight": 1}},
    )
    assert list(trainer._logs["rewards"]["Counter"]) == [1, 20, 0, 0]
    own_tokens = [len(ids) + 5 * (row < 2) for row, ids in enumerate(written[0])]
    assert trainer._buffered_inputs[0]["completion_mask"].sum() > sum(own_tokens)  # the tool's answers
    assert list(trainer._logs["advantages"]) == pytest.approx(expected_advantages(trainer, own_tokens), abs=1e-5)


@pytest.mark.parametrize("with_candidates", [False, True])
def test_trls_vllm_path_with_a_stand_in_engine(model, with_candidates):
    """vLLM gives no candidate tokens on a CPU. Here TRL's own importance correction runs on made-up samples."""

    def generate(prompts, **_):
        completions = [[10 + row, 20 + 3 * row % 7, *[30] * (row % 2), tiny.END] for row in range(len(prompts))]
        logprobs = [[[-1.2 if with_candidates else -5.5]] * len(ids) for ids in completions]
        candidates = [[[token, 100, 101] for token in ids] for ids in completions] if with_candidates else None
        return None, completions, logprobs, None, candidates

    def gradient(**switches):
        options = {"trainer_options": {"rollout_func": None}, "vllm_importance_sampling_mode": "token_truncate"}
        options["reward_weights"] = [1, -1]
        trainer, recorder = runs.make(model, rewards=[parity, total], **options, **switches), runs.Recorder()
        trainer.use_vllm, trainer._last_loaded_step = True, -1
        trainer.vllm_generation = SimpleNamespace(generate=generate, sync_weights=lambda: None, sleep=lambda: None)
        trainer.add_callback(recorder)
        trainer.train()
        (ratio,) = runs.logged(trainer, "sampling/importance_sampling_ratio/mean")
        assert abs(ratio - 1) > 0.01
        assert 0 < runs.logged(trainer, "gd2po/keep_fraction")[0] < 1
        return recorder.gradients[0]

    assert runs.relative_error(gradient(), gradient(skip_dropped_rollouts=False, share_prompts=False)) < 1e-4


def test_an_evaluation_has_a_table_of_its_own_beside_that_of_its_step(model):
    extras = {"eval_dataset": runs.dataset([runs.FLAT])}
    runs.train(model, trainer_options=extras, log_completions=True, eval_strategy="steps", eval_steps=1)
    rows = {path.name: len(pyarrow.parquet.read_table(path)) for path in Path("out/completions").iterdir()}
    assert rows == {"completions_00001.parquet": 16, "eval_00001.parquet": 4}
