"""verl's scoring functions: how they are known, and the text that they get."""

import pytest
from datasets import Dataset
from trl.chat_template_utils import qwen3_chat_template

from gd2po_trl import GD2POTrainer
from gd2po_trl.common.messages import UserError
from gd2po_trl.rewards import Reward
from gd2po_trl.rewards.checks import check_reward_columns
from tests.support import runs, tiny
from tests.support.replies import QUESTION, parsing_tokenizer, score_replies
from tests.support.scoring import score

CALL = '<tool_call>\n{"name":"look",  "arguments": {"word": "é"}}\n</tool_call>'


def same(solution_str, ground_truth):
    return solution_str == ground_truth


@pytest.mark.parametrize("options", [{}, {"concurrency": 2}], ids=str)
def test_the_text_is_what_the_model_wrote(options):
    texts = [f"<think>\na\n</think>\n\nFirst this.\n{CALL}\n{CALL}", "<think>cut off", "  plain\n"]
    assert score_replies(Reward(same, **options), texts, parsing_tokenizer(), ground_truth=texts) == [1, 1, 1]


def look(word: str) -> str:
    """Look a word up.

    Args:
        word: The word.
    """
    return "the tool's result"


@pytest.mark.slow
def test_in_training_the_text_has_the_models_turns_and_no_tool_results(model):
    class Scripted(GD2POTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            replies = ["Done." if "tool's result" in tokenizer.decode(ids) else CALL for ids in prompt_ids]
            return [[*tokenizer.encode(reply), tiny.END] for reply in replies], None, None

    def noting(solution_str, ground_truth):
        seen.append(solution_str)
        return 0

    seen, tokenizer = [], tiny.tokenizer(qwen3_chat_template)
    extras = {"train_dataset": Dataset.from_dict({"prompt": [QUESTION]}), "rollout_func": None}
    extras |= {"tools": [look], "processing_class": tokenizer}
    settings = {"gradient_accumulation_steps": 1, "max_completion_length": 220}
    runs.train(model, rewards=[noting], trainer_class=Scripted, trainer_options=extras, **settings)
    assert seen == [f"{CALL}\nDone."] * 4


@pytest.mark.parametrize(
    "func",
    [
        lambda model_output, ground_truth, timeout_score=0: model_output == ground_truth,
        lambda data_source, llm_solution, ground_truth, extra_info=None: llm_solution == ground_truth,
        lambda response, ground_truth, **kwargs: response == ground_truth,
        lambda completion, test_cases, continuous=False: (completion == test_cases, {}),
        lambda response, answer: response == answer.lower(),
        lambda solution_str, ground_truth, answer: solution_str == ground_truth == answer.lower(),
        lambda predicts, ground_truths: [a == b for a, b in zip(predicts, ground_truths, strict=True)],
        lambda answer, response, ground_truth: response == ground_truth == answer.lower(),
        # TRL's kind, which takes a column called `output`.
        lambda output, ground_truth, **kwargs: [a == b for a, b in zip(output, ground_truth, strict=True)],
    ],
    ids=range(9),
)
def test_the_text_parameter_may_have_another_name(func):
    columns = {"ground_truth": ["a", "c"], "answer": ["A", "C"], "output": ["a", "b"]}
    entry = Reward(func, "r")
    check_reward_columns(entry.columns, runs.config(), Dataset.from_dict(columns), list(columns), "data")
    assert score(entry, ["a", "b"], **columns) == {"r": [1, 0]}
    assert score(func, ["a", "b"], **columns) == {"<lambda>": [1, 0]}


def test_args_are_bound_and_a_builder_stays_a_builder():
    def scaled(model_output, ground_truth, factor):
        return factor * (model_output == ground_truth)

    def build(response, ground_truth):
        return lambda completions, **_: [response + ground_truth] * len(completions)

    assert score(Reward(scaled, args={"factor": 3}), ["a"], ground_truth=["a"]) == {"scaled": [3]}
    assert score(Reward(build, "built", args={"response": 1, "ground_truth": 1}), ["a"]) == {"built": [2]}


@pytest.mark.parametrize(
    ("func", "missing"),
    [
        (lambda completion, test_cases: 0, "test_cases"),
        (lambda response, ground_truth: 0, "ground_truth"),
        (lambda prompt, completion, ground_truth=None: 0, "prompt"),
    ],
)
def test_a_parameter_that_nothing_fills_is_refused_before_training(func, missing):
    with pytest.raises(UserError, match=f"'r' takes '{missing}'"):
        check_reward_columns(
            Reward(func, "r").columns, runs.config(), Dataset.from_dict({"prompt": ["p"]}), ["prompt"], "data"
        )


def test_the_text_is_not_guessed_among_several_parameters():
    with pytest.raises(UserError, match="call the parameter for that text `solution_str`"):
        Reward(lambda question, answer, ground_truth, factor: 0, args={"factor": 1})
