"""No error in a plot, a print or the card costs a model."""

import errno
import io
import re
import shlex
from pathlib import Path

import pytest
from rich.console import Console
from safetensors.torch import load_file

from gd2po_trl.commands.main import main
from gd2po_trl.common.messages import warn_on_error
from gd2po_trl.reporting.model_card import mend_names
from tests.support import processes, runs


def fail(*_, **__):
    raise KeyError("broken")


@pytest.fixture
def _broken_plot_and_card(monkeypatch):
    monkeypatch.setattr("gd2po_trl.shipping.shipper.plot_curves", fail)
    monkeypatch.setattr("trl.trainer.base_trainer.generate_model_card", fail)


@pytest.mark.slow
@pytest.mark.usefixtures("_broken_plot_and_card")
def test_from_python(model, warned):
    trainer = runs.make(model, save_strategy="steps")
    trainer.train()
    Path("out/README.md").write_text("of an earlier step")
    trainer.create_model_card()
    assert Path("out/checkpoint-1/model.safetensors").is_file() and not Path("out/README.md").exists()
    assert len(warned("card is missing or incomplete: KeyError")) == 3 and warned("out is incomplete: KeyError")


@pytest.mark.slow
@pytest.mark.usefixtures("_broken_plot_and_card")
def test_from_a_recipe_whose_log_is_on_a_full_disk(model, monkeypatch, warned):
    class Full(io.StringIO):
        def write(self, text):
            if re.search("step|Goals|Saved", text, re.IGNORECASE):  # and not what transformers prints
                raise OSError(errno.ENOSPC, "No space left on device")

    recipe = processes.write_recipe(model, reward_goals={"letters": {"at_least": 99}}, log_completions=True)
    monkeypatch.setattr("sys.stdout", Full())
    assert main(["train", "--config", recipe]) == 0
    assert Path("out/model.safetensors").is_file() and Path("out/gd2po_finished.json").is_file()
    assert all(map(warned, ["step's line was not", "completions were not", "results were not", "model is saved"]))


@pytest.mark.slow
def test_a_recipe_saves_before_it_plots(gd2po, model, monkeypatch):
    was_saved = []
    monkeypatch.setattr(
        "gd2po_trl.shipping.shipper.plot_curves",
        lambda *_, **__: was_saved.append(Path("out/model.safetensors").is_file()),
    )
    gd2po("train", "--config", processes.write_recipe(model))
    assert was_saved == [True]


def test_a_closed_pipe_does_not_end_the_process_but_a_request_to_stop_does(monkeypatch, warned):
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    with open("log", "w") as log:  # rich redirects standard output before it exits
        monkeypatch.setattr("sys.stdout", log)
        with warn_on_error("Not printed"):
            Console(file=Closed()).print("a table")
    assert warned("pipe is closed")
    with pytest.raises(SystemExit), warn_on_error("Not printed"):
        raise SystemExit(143)


@pytest.mark.parametrize(
    ("name", "title"),
    [
        ("Qwen2.5_tool-calls", "Qwen2.5_tool-calls"),
        ("<img src=x>[a](b)", r"&lt;img src=x&gt;\[a\](b)"),
        ("_a_ ~~b~~\n# *c*", r"\_a\_ \~\~b\~\~ # \*c\*"),
    ],
)
def test_the_cards_title_is_text(name, title):
    (card := Path("README.md")).write_text(f"---\n---\n\n# Model Card for {name}\n\nText")
    mend_names(card, name, "org/base")
    assert card.read_text() == f"---\n---\n\n# Model Card for {title}\n\nText"


@pytest.mark.slow
def test_the_advice_on_an_adapters_optimizer_can_be_followed(gd2po, model, warned):
    recipe = processes.write_recipe(model, use_peft=True, save_strategy="steps", output_dir="<b>my out")
    gd2po("train", "--config", recipe)
    assert "\n# Model Card for &lt;b&gt;my out\n" in Path("<b>my out/README.md").read_text()
    changed = ["train", "--config", recipe, "--weight_decay", 0.5]
    gd2po(*changed, "--resume_from_checkpoint", "true")
    (advice,) = warned("weight_decay = 0.5 is not used")
    merge, start = map(shlex.split, re.search(r"by adding (.*), and start a new run with (.*)\. In", advice).groups())
    gd2po(*changed, *merge)
    adapters = (
        load_file(f"{folder}/adapter_model.safetensors") for folder in ("<b>my out/checkpoint-2", "merged/adapter")
    )
    assert all(a.equal(b) for a, b in zip(*(each.values() for each in adapters), strict=True))
    gd2po(*changed, *start)
    assert "weight_decay: 0.5" in Path("<b>my out/gd2po_recipe.yaml").read_text()
