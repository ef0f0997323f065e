import random

import pytest
from datasets import Dataset

from gd2po_trl.data import tokens
from gd2po_trl.data.tokens import PromptLimit
from tests.support import tiny


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


def prompts(is_chat, count=1500):
    rng = random.Random(0)
    texts = ["".join(rng.choices("ab é😀"[: rng.choice([3, 5])], k=rng.randrange(60))) for _ in range(count)]
    return [[{"role": "user", "content": text}] for text in texts] if is_chat else texts


@pytest.mark.parametrize("is_chat", [False, True])
def test_misfits_are_those_of_tokenizing_each_prompt(is_chat):
    tokenizer, given = tiny.tokenizer(), prompts(is_chat)
    options = {"add_generation_prompt": True, "return_dict": False}
    lengths = [len(tokenizer.apply_chat_template(p, **options) if is_chat else tokenizer.encode(p)) for p in given]
    expected = {row: length for row, length in enumerate(lengths) if not 0 < length <= 70}
    assert PromptLimit(tokenizer, 70).misfits(Dataset.from_dict({"prompt": given}), "data") == expected != {}


def test_the_same_prompts_are_measured_once(monkeypatch, capsys):
    rendered, render = [], tokens.render_prompts
    monkeypatch.setattr(tokens, "render_prompts", lambda t, p: rendered.append(len(p)) or render(t, p))
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)

    def measure(given, tokenizer=None, limit=70):
        rendered.clear()
        return PromptLimit(tokenizer or tiny.tokenizer(), limit).misfits(Dataset.from_dict({"prompt": given}), "data")

    given = prompts(is_chat=True)
    first = measure(given)
    assert rendered == [1000, 500] and "Measuring the data" in capsys.readouterr().err
    assert measure(given) == first and rendered == []
    assert measure(given, limit=71) != first != measure(given[::-1])
    assert measure(given, tiny.tokenizer("{{ messages[0].content }}!")) != first
