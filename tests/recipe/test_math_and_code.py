"""The shipped recipe with a judge, a pooled grader, two sources and goals, on two processes."""

import json
from pathlib import Path

import pandas
import pytest

from gd2po_trl.recipe.files import find_recipe, read_recipe_file
from tests.support import processes, tiny
from tests.support.judge_server import MODEL

pytestmark = pytest.mark.slow

PROGRAM = "```python\n{}\n```"
REPLIES = [r"\boxed{2}", r"\boxed{3}", *map(PROGRAM.format, ["def f(): return 1", "def f(): return 0", "exit(0)"])]


def test_it_trains(server):
    model = tiny.save_model(Path("model"), vocab_size=tiny.VOCABULARY + len(REPLIES))
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(REPLIES)
    tokenizer.save_pretrained(model)
    Path("math.json").write_text(json.dumps([{"question": f"{n}: 1 + 1?", "answer": "#### 2"} for n in range(9)]))
    Path("code.json").write_text(
        json.dumps([{"text": f"{n}", "test_list": ["assert f()"], "test_setup_code": ""} for n in range(3)])
    )
    recipe = read_recipe_file(find_recipe("math_and_code"))
    for entry, file in zip(recipe["datasets"], ("math.json", "code.json"), strict=True):
        entry.update(path=file, name=None)
    recipe["reward_funcs"][-1]["judge"], recipe["reward_funcs"][-1]["args"]["base_url"] = MODEL, server.url
    changes = {key: recipe[key] for key in ("datasets", "reward_funcs")} | {
        "model_name_or_path": model,
        "dtype": "float32",
        "bf16": False,
        "use_vllm": False,
        "output_dir": "out",
        "test_split_size": 2,
        "max_steps": 2,
        "max_completion_length": 1,
        "reward_goals.tokens.at_most": 0.9,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 40,
        "gradient_accumulation_steps": 1,
        "per_device_eval_batch_size": 2,
        "generation_kwargs": {"suppress_tokens": list(range(tiny.VOCABULARY))},
    }
    flags = [
        "--config",
        "math_and_code",
        *(f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in changes.items()),
    ]
    output = processes.launch("ddp", processes.ROOT / "train.py", *flags)

    table = pandas.read_parquet("out/completions/completions_00001.parquet")
    replies = table["completion"].map(lambda turns: turns[0]["content"])
    for source, own, other, right in (
        ("math", "correct", "tests", REPLIES[0]),
        ("code", "tests", "correct", REPLIES[2]),
    ):
        rows = table["data_source"] == source
        assert (
            list(table[own][rows]) == list(replies[rows] == right)
            and table[own][rows].any()
            and table[other][rows].isna().all()
        )
    logs = json.loads(Path("out/trainer_state.json").read_text())["log_history"][0]
    assert logs["rewards/tests/failed"] == logs["rewards/rubric_clear/failed"] == 0 < logs["grad_norm"]
    assert logs["gd2po/weight/rubric_honest"] > 0 and logs["sources/code/share"] == pytest.approx(
        (table["data_source"] == "code").mean()
    )
    assert "rubric_honest" in output.partition("Goals")[2] and Path("out/adapter_model.safetensors").is_file()
