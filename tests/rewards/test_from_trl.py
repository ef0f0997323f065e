"""TRL's built-in rewards on ordinary data."""

import pickle
from functools import partial

import pytest
import trl.rewards
from datasets import Dataset

from gd2po_trl.common.messages import UserError
from gd2po_trl.rewards import Reward
from gd2po_trl.rewards.builtin.from_trl import readable_gold
from gd2po_trl.rewards.checks import check_reward_columns, collect_rewards
from tests.support import runs, tiny
from tests.support.replies import parsing_tokenizer, prefilled, score_replies
from tests.support.scoring import score

OPENING_TEMPLATE = tiny.CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n")
# A gold answer, a right reply and a wrong one.
ANSWERS = [
    (r"3\sqrt{5}", r"\sqrt{45}", "3"),
    (r"3\sqrt{5}.", r"3\sqrt{5}", "3"),
    (r"The answer is 2 + \sqrt{3} meters.", r"2+\sqrt{3}", "2"),
    (r"2\frac{1}{2}", "2.5", r"\frac{1}{2}"),
    (r"10,\!000", "10000", "10"),
    (r"\$18.90", "18.9", "18"),
    ("x^2+1", "1+x^2", "1"),
    ("2x", "2x", "2"),
    ("(1,2)", "(1,2)", "(2,1)"),
    ("1, 2", "2, 1", "2"),
    ("B", "B", "C"),
    (r"\text{not a number}", r"\text{not a number}", "1"),
    ("\\begin{pmatrix} 1 \\\\\n 2 \\end{pmatrix}", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", "2"),
    ("pi/2", r"\frac{\pi}{2}", "2"),
    ("2 sqrt(3)", r"2\sqrt{3}", "2"),
    ("3√5", r"3\sqrt{5}", "3"),
    ("1 1/2", "1.5", "1"),
    ("½", "0.5", "1"),
    ("2¾", "2.75", "2"),
    ("x² + 1", "1+x^2", "x+1"),
    ("10⁻³", "0.001", "10"),
    (42, "42", "41"),
    (0, "0", "1"),
    (2.5, r"\frac{5}{2}", "2"),
    (1e-05, "0.00001", "1"),
    (["7"], "7", "8"),
    # TRL reads these rightly by itself.
    ("1,000", "1000", "1"),
    ("1 000", "1000", "0"),
    ("$18", "18", "1"),
    ("€5", "5", "1"),
    ("45°", r"45^\circ", "4"),
    ("USD 5", "5", "1"),
    ("7 PM", "7", "1"),
    ("30 km/h", r"30 \text{ km/h}", "1"),
    ("9 cm^2", "9", "81"),
    ("3 + 4 = 7", "7", "3"),
    ("2**3", "8", "2"),
    ("18 dollars", "18", "1"),
    ("It is 18.", "18", "1"),
    ("答案是 18", "18", "1"),
    ("She has 3 + 4 = 7 eggs.\n#### 7", "7", "3"),
    (r"As $1+1=2$, we get $\boxed{4}$.", "4", "2"),
]


def boxed(answer):
    return rf"So \boxed{{{answer}}}"


@pytest.mark.slow  # TRL grades in a process of its own
class TestAccuracy:
    @pytest.mark.parametrize(("gold", "right", "wrong"), ANSWERS, ids=range(len(ANSWERS)))
    def test_the_whole_gold_answer_counts(self, gold, right, wrong):
        assert score_replies(Reward("accuracy_reward"), [boxed(right), boxed(wrong)], solution=[gold] * 2) == [1, 0]

    @pytest.mark.parametrize("prompt", ["plain", prefilled("")])
    @pytest.mark.parametrize(
        ("entry", "expected"),
        [
            (trl.rewards.accuracy_reward, [1, 0, 1, None]),
            (Reward(trl.rewards.accuracy_reward, retries=1), [1, 0, 1, None]),
            (Reward("trl.rewards.accuracy_reward"), [1, 0, 1, None]),
            (Reward("reasoning_accuracy_reward"), [1, 0, 0, None]),
            (partial(trl.rewards.reasoning_accuracy_reward, reasoning_delimiters=["So"]), [1, 0, 1, None]),
            (Reward("get_cosine_scaled_reward", args={"max_len": 1}), [0.5, -0.5, 0.5, None]),
            (trl.rewards.get_cosine_scaled_reward(1), [0.5, -0.5, 0.5, None]),
        ],
    )
    def test_each_way_to_name_each_accuracy_reward(self, entry, expected, prompt):
        texts = ["a</think>" + boxed(r"3\sqrt{5}"), "a</think>" + boxed(3), boxed(4), "a"]
        assert score_replies(entry, texts, prompt=prompt, solution=[r"3\sqrt{5}", r"3\sqrt{5}", 4, None]) == expected

    def test_the_answer_is_in_the_turn_after_the_tools(self):
        turns = [
            {"role": "assistant", "content": boxed(1), "tool_calls": [{"name": "f"}]},
            {"role": "tool", "content": boxed(2)},
            {"role": "assistant", "content": boxed(3)},
        ]
        assert score(Reward("accuracy_reward", "a"), [turns] * 3, solution=[1, 2, 3]) == {"a": [0, 0, 1]}

    @pytest.mark.parametrize("name", ["accuracy_reward", "reasoning_accuracy_reward"])
    def test_a_thought_that_trl_has_parsed(self, name):
        texts = [f"<think>a</think>{boxed(3)}", f"<think>{boxed(3)}"]
        assert score_replies(Reward(name), texts, parsing_tokenizer(), solution=[3, 3]) == [1, 0]

    @pytest.mark.parametrize("tokenizer", [tiny.tokenizer, parsing_tokenizer])
    def test_an_answer_that_the_prompt_has_begun(self, tokenizer):
        prompt = prefilled(r"It is \boxed{")
        assert score_replies(Reward("accuracy_reward"), ["3}", "4}"], tokenizer(), prompt, solution=[3, 3]) == [1, 0]


@pytest.mark.parametrize("gold", [None, "", " ", "n/a", "#N/A", "NULL", "-", float("nan"), ["1", "2"], {"answer": 1}])
def test_a_row_without_a_single_gold_answer(gold):
    assert readable_gold(gold) is None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0, 1, 0]),
        ({"tokenizer": parsing_tokenizer()}, [0, 0, 1, 0]),
        ({"tokenizer": tiny.tokenizer(OPENING_TEMPLATE)}, [1, 0, 1, 0]),
        ({"prompt": "Answer: <think>"}, [1, 0, 1, 0]),
        ({"prompt": "Use <think> tags."}, [0, 0, 1, 0]),
        ({"prompt": prefilled("Step by step.\n<think>Well,")}, [1, 0, 1, 0]),
        ({"prompt": prefilled("Well,"), "tokenizer": tiny.tokenizer(OPENING_TEMPLATE)}, [0, 0, 1, 0]),
    ],
)
def test_a_think_tag_that_was_written_for_the_model_counts(options, expected):
    texts = ["a</think>b", "never closed", "<think>a</think>b", "<think>never closed"]
    assert score_replies(Reward("think_format_reward"), texts, **options) == expected


def test_a_wrapped_reward_keeps_its_name_pickles_and_needs_its_column():
    funcs = pickle.loads(pickle.dumps(collect_rewards(trl.rewards.accuracy_reward, runs.config(), False)))
    with pytest.raises(UserError, match="'accuracy_reward' takes 'solution'"):
        check_reward_columns(funcs, runs.config(), Dataset.from_dict({"prompt": ["p"]}), ["prompt"], "data")
