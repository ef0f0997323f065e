"""An evaluation's folder, where another command or a full disk is in the way."""

import resource
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

from gd2po_trl.evaluation.sampling import Store
from tests.evaluation.adapters import lora, save_adapter
from tests.support.verdicts import FAILS, read, write_recipe

pytestmark = pytest.mark.slow

VERIFY = ("verify", "--config", "recipe.yaml", "--output_dir", "v")


@contextmanager
def room_for(size):
    """No file can grow past `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("words", [VERIFY[:1], ("eval", "rewards")])
def test_a_second_command_is_kept_out_of_the_folder(command, model, words):
    write_recipe(model, FAILS)
    Path("v").mkdir()
    with FileLock("v/.gd2po.lock"):
        assert "is writing to v right now" in command(*words, *VERIFY[1:], status=1)
    assert not list(Path("v").glob("[!.]*"))


def test_a_repeat_judges_the_same_completions_and_refuses_mixed_ones(command, model):
    write_recipe(model, FAILS)
    command(*VERIFY, status=3)
    first = read("v/scores.json")
    command(*VERIFY, status=3)
    assert read("v/scores.json") == first
    lines = (path := Path("v/completions.jsonl")).read_text().splitlines(keepends=True)
    path.write_text("".join(lines) + lines[0].replace('"completion": "', '"completion": "another'))
    assert "a second completion for one row" in command(*VERIFY, status=1)


@pytest.mark.parametrize("size", [20, 1000, 6000], ids=["settings", "completions", "scores"])
def test_verify_names_a_full_disk_and_goes_on_afterwards(command, model, monkeypatch, size):
    write_recipe(model)
    load_or_make = Store.load_or_make

    def filling_the_disk(*given):
        stack.enter_context(room_for(size))
        return load_or_make(*given)

    with ExitStack() as stack, monkeypatch.context() as patch:
        patch.setattr(Store, "load_or_make", filling_the_disk)
        assert "whose disk may be full" in command(*VERIFY, status=1)
    assert "PASS" in command(*VERIFY) and not list(Path("v").glob("*.tmp"))


@pytest.mark.parametrize("size", [20, 5000], ids=["its mark", "weights"])
def test_merge_names_a_full_disk_and_goes_on_afterwards(command, model, size):
    save_adapter(model, lora())
    with room_for(size):
        assert "whose disk may be full" in command("merge", "adapter", "--output_dir", "merged", status=1)
    assert "Saved the merged model" in command("merge", "adapter", "--output_dir", "merged")
