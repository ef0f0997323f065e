"""A missing package gives the command that installs it, before the model loads."""

import sys
from functools import partial

import pytest
import trl.rewards
import trl.trainer.grpo_trainer
from transformers import BitsAndBytesConfig

from gd2po_trl.common.messages import UserError
from gd2po_trl.common.optional_packages import install_advice
from gd2po_trl.rewards import Reward
from tests.support import processes, runs


@pytest.fixture
def _nothing_optional(monkeypatch):
    monkeypatch.setattr("gd2po_trl.common.optional_packages.find_spec", lambda name: None)
    monkeypatch.setattr(trl.trainer.grpo_trainer, "create_model_from_path", lambda *a, **k: pytest.fail("it loaded"))


@pytest.mark.usefixtures("_nothing_optional")
@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({"use_liger_kernel": True}, "liger-kernel"),
        ({"use_vllm": True}, "'trl[vllm]'"),
        ({"deepspeed": {"zero_optimization": {"stage": 2}}}, "deepspeed ninja"),
        ({"optim": "paged_adamw_8bit"}, "bitsandbytes"),
        ({"optim": "adamw_torch_8bit"}, "torchao"),
        ({"optim": "galore_adamw_8bit"}, "galore-torch"),
        ({"trainer_options": {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}}, "bitsandbytes"),
        ({"model_init_kwargs": {"attn_implementation": "flash_attention_2"}}, "flash-attn --no-build-isolation"),
        ({"model_init_kwargs": {"attn_implementation": "kernels-community/flash-attn3"}}, "'trl[kernels]'"),
        ({"report_to": "comet_ml"}, "comet-ml"),
        ({"report_to": ["wandb", "tensorboard"]}, "tensorboard"),
        ({"rewards": [partial(trl.rewards.accuracy_reward)]}, "'trl[math-verify]'"),
        ({"rewards": [Reward(trl.rewards.get_cosine_scaled_reward(9), "cosine")]}, "'trl[math-verify]'"),
    ],
)
def test_from_python(model, options, arguments):
    with pytest.raises(UserError) as caught:
        runs.make(model, **options)
    assert str(caught.value).endswith(f"is not installed. Run: pip install {arguments}")


def test_a_package_that_a_users_reward_imports(gd2po, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    recipe = processes.write_recipe(model, "\nimport math_verify\n")
    error = gd2po("train", "--config", recipe, fails=True)
    assert "pip install 'trl[math-verify]'" in error and "Traceback" not in error


def test_a_librarys_own_advice_is_kept_and_a_broken_import_is_not_taken_for_one():
    assert install_advice(ImportError("\nX needs y.\nRun `pip install y`.")) == "X needs y. Run `pip install y`."
    assert install_advice(ImportError("cannot import name 'a' from 'vllm'", name="vllm")) is None
