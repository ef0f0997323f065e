import io
import re
from pathlib import Path

import pytest
from peft import AutoPeftModelForCausalLM

from gd2po_trl.commands.main import main
from tests.support import processes

pytestmark = pytest.mark.slow


@pytest.mark.draws_curves
def test_it_trains_prints_little_and_saves_an_adapter(gd2po, model, caplog):
    recipe = processes.write_recipe(
        model,
        use_peft=True,
        lora_dropout=0,
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=9,
        test_split_size=2,
        bf16=None,
        reward_funcs=["my_rewards.letters", {"name": "[bold]x\x1b", "func": "my_rewards.py:small"}],
    )
    output = gd2po("train", "--config", recipe, "--max_steps", 3)
    assert caplog.text.count("Estimator: GD²PO-SNR") == 1  # although the recipe names none
    assert (
        len(re.findall(r"step \d/3  letters +[\d.]+  \[bold\]x\\x1b +-[\d.]+  conflict +\d+%  kept +\d+%", output)) == 3
    )
    assert re.search(r"before \(step 0\) +after \(step 3\).*\n.*\n +letters .*\n +\[bold\]x\\x1b ", output)
    assert "grad_norm" not in output and Path("out/curves.png").read_bytes().startswith(b"\x89PNG")
    adapter = AutoPeftModelForCausalLM.from_pretrained("out")
    assert any(p.any() for name, p in adapter.named_parameters() if "lora_B" in name)


def test_help_imports_no_torch():
    script = "import sys\nfrom gd2po_trl.commands.main import main\n"
    script += "try: main(['--help'])\nfinally: print('torch' in sys.modules)"
    output = processes.run("-c", script)
    assert "diagnose" in output and output.strip().endswith("False")


def test_train_help_lists_keys_and_recipes(gd2po):
    output = gd2po("train", "--help")
    assert "--conflict_filter (default: snr)" in output and "tool_calling/two_rewards" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config", "quickstar"], "Did you mean 'quickstart'"),
        (["--model_name_or_path", "./nowhere"], "Cannot load the model './nowhere'"),
        (["--reward_weights", "1"], "2 rewards and 1 weights"),
        (["--reward_funcs", "my_rewards.py:words"], "Reward 'words' returned 'many' at step 1"),
        (["--per_device_train_batch_size", "64"], "lower generation_batch_size"),
        (["--use_peft", "--lora_target_modules", "nothing"], "nothing"),
        (["--use_vllm"], "vLLM is not installed"),
        (["--load_in_4bit"], "Run: pip install bitsandbytes"),
        (["--output_dir", "recipe.yaml/out"], "Cannot write to output_dir"),
        (["--resume_from_checkpoint", "gone"], "Cannot resume from gone"),
        (["--eval_strategy", "steps"], "no data to evaluate on"),
    ],
)
def test_a_mistake_ends_in_one_plain_message(gd2po, model, monkeypatch, flags, message):
    monkeypatch.setattr("gd2po_trl.common.optional_packages.find_spec", lambda name: None)
    recipe = processes.write_recipe(model, "\ndef words(completions, **_):\n    return ['many'] * len(completions)\n")
    error = gd2po("train", "--config", recipe, *flags, fails=True)
    assert re.search(f"gd2po: error: .*{message}", error) and "Traceback" not in error


def test_an_error_in_the_users_reward_shows_its_traceback(gd2po, model):
    recipe = processes.write_recipe(
        model, "\ndef broken(**_):\n    return {}['lost']\n", reward_funcs=["my_rewards.py:broken"]
    )
    error = gd2po("train", "--config", recipe, fails=True)
    assert "return {}['lost']" in error and error.endswith("Reward 'broken' raised KeyError at step 1: 'lost'\n")


def test_an_ascii_log_does_not_end_the_run(model, monkeypatch):
    monkeypatch.setattr("sys.stdout", log := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(["train", "--config", processes.write_recipe(model, reward_goals={"letters": {"at_least": 99}})]) == 0
    log.flush()
    assert rb"(\u2265 99, running 3," in log.buffer.getvalue()
