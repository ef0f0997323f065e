"""`RewardModel` against direct calls of the same model, one input at a time."""

import logging

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from gd2po_trl.common.messages import UserError
from gd2po_trl.rewards import RewardModel
from tests.support import classifiers, tiny

pytestmark = pytest.mark.slow

RANKER, SENTIMENT = "cross-encoder/ms-marco-MiniLM-L6-v2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPTS = ["What is the capital of France?", "Hi", "How many legs has a spider? Tell me all about it.", "Why?"]
REPLIES = ["Paris is the capital of France.", "I hate this awful day.", "Eight {prompt}.", ""]
DIALOGUE = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]


def chat(prompt, reply):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


@torch.no_grad()
def at_last_token(backbone, head, ids):
    return float(backbone(torch.tensor([ids])).last_hidden_state[0, -1] @ head[0])


def real_model(name):
    try:
        return AutoTokenizer.from_pretrained(name), AutoModelForSequenceClassification.from_pretrained(
            name
        ).requires_grad_(False)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


def test_a_real_cross_encoder_gets_a_text_pair(caplog):
    tokenizer, model = real_model(RANKER)
    expected = [
        float(model(**tokenizer([p], [r], return_tensors="pt")).logits) for p, r in zip(PROMPTS, REPLIES, strict=True)
    ]
    with caplog.at_level(logging.INFO, "gd2po_trl"):
        assert RewardModel(RANKER, batch_size=3)(PROMPTS, REPLIES) == pytest.approx(expected, abs=1e-3)
    assert expected[0] > 7 and "reads a text pair" in caplog.text


def test_a_real_classifier_gives_the_chosen_label():
    tokenizer, model = real_model(SENTIMENT)
    logits = torch.cat([model(**tokenizer(reply, return_tensors="pt")).logits for reply in REPLIES])
    positive = RewardModel(SENTIMENT, template="{completion}", label="positive")(PROMPTS, REPLIES)
    assert positive == pytest.approx(logits.softmax(1)[:, 1].tolist(), abs=1e-4) and positive[1] < 0.01
    negative = RewardModel(SENTIMENT, template="{completion}", label=0, output="logit")(PROMPTS, REPLIES)
    assert negative == pytest.approx(logits[:, 0].tolist(), abs=1e-3)
    with pytest.raises(UserError, match=r"label must be one of \['NEGATIVE', 'POSITIVE'\]"):
        RewardModel(SENTIMENT)


@pytest.mark.parametrize("pad_token", ["<pad>", "<|im_end|>", None])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_score_depends_on_neither_batch_nor_padding(tmp_path, pad_token, batch_size):
    tokenizer = tiny.tokenizer(pad_token=pad_token)
    folder = classifiers.save_classifier(tmp_path, tokenizer, pad_token_id=tokenizer.pad_token_id)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    inputs = [
        tokenizer.apply_chat_template(chat(*pair), return_dict=False) for pair in zip(PROMPTS, REPLIES, strict=True)
    ]
    expected = [at_last_token(model.model, model.score.weight, ids) for ids in inputs]
    reward = RewardModel(folder, batch_size=batch_size, offload=True)
    assert reward(PROMPTS, REPLIES) == pytest.approx(expected, abs=1e-4)
    assert reward.model.device.type == "cpu"


def test_the_papers_score_head_and_its_cut(tmp_path, warned):
    backbone, head = classifiers.save_in_the_papers_layout(tmp_path)
    reply, metrics = [{"role": "assistant", "content": "d"}], []
    whole = tiny.tokenizer().apply_chat_template(DIALOGUE + reply, return_dict=False)
    assert RewardModel(tmp_path)([DIALOGUE], [reply]) == pytest.approx([at_last_token(backbone, head, whole)], abs=1e-4)
    cutting = RewardModel(tmp_path, name="short", max_length=30)
    for _ in range(2):
        scores = cutting([DIALOGUE, DIALOGUE[:1]], [reply] * 2, log_metric=lambda *metric: metrics.append(metric))
    assert scores[0] == pytest.approx(at_last_token(backbone, head, whole[:30]), abs=1e-4)
    assert metrics == [("rewards/short/truncated", 1)] * 2 and len(warned("1 of 2 inputs were cut")) == 1


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (["{transcript}", "{completion}"], "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:{prompt}"),
        ('{"q": "{prompt}"} {completion}', '{"q": "Human: a\n\nAssistant: b\n\nHuman: c"} {prompt}'),
        (None, "Human: a\n\nAssistant: b\n\nHuman: c\n\n{prompt}"),
    ],
)
def test_templates_on_a_multi_turn_prompt(tmp_path, template, text):
    folder = classifiers.save_classifier(tmp_path, tiny.tokenizer(chat_template=None))
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    expected = at_last_token(model.model, model.score.weight, tiny.tokenizer().encode(text))
    assert RewardModel(folder, template=template)([DIALOGUE], ["{prompt}"]) == pytest.approx([expected], abs=1e-4)


def test_dtype(tmp_path):
    folder = classifiers.save_classifier(tmp_path)
    half, full = (RewardModel(folder, dtype=dtype)(PROMPTS, REPLIES) for dtype in ("bfloat16", "auto"))
    assert half != full and half == pytest.approx(full, abs=0.2)


def test_a_head_that_would_be_random_is_an_error(model):
    with pytest.raises(UserError, match=r"no trained weights for score\.weight"):
        RewardModel(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_format": "glued"}, "input_format must be one of"),
        ({"input_format": "template"}, "needs a template"),
        ({"template": "{promt} {completion}"}, "Did you mean 'prompt'"),
        ({"template": "{prompt}"}, "no {completion}"),
        ({"max_length": 5000}, "from 1 to the model's 1024"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"label": 3}, "label must be one of"),
    ],
)
def test_mistakes(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        RewardModel(classifiers.save_classifier(tmp_path), **options)
