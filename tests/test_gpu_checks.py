"""`make test-gpu`, at a tiny size on a CPU, so that it works the first time that it meets a GPU."""

import pytest
import torch

from benchmarks import step
from benchmarks.gpu import __main__ as command
from benchmarks.gpu import parts
from benchmarks.gpu.setup import Size
from gd2po_trl.packing import attention
from tests.support import processes, ragged_kernel

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="run make test-gpu itself")]


def test_without_a_gpu_it_says_so_and_fails(capsys):
    assert command.main([]) == 1 and "There is no GPU" in capsys.readouterr().err


def test_every_part_runs_and_the_table_has_its_rows():
    output = processes.run("-m", "benchmarks.gpu", "--tiny")
    results = [line.split("|")[-2].strip() for line in output.splitlines() if line.startswith("| ")][2:]
    assert results[:10] == ["PASS"] * 10 and len(results) == 15 and "no result for a GPU" in output


@pytest.mark.parametrize("is_sampled", [False, True])
def test_the_timed_step_has_other_lengths_than_the_warm_up(monkeypatch, is_sampled):
    size, widths = Size(is_tiny=True), []
    work = size.work(1, 4, 256, (128, 128), is_sampled=is_sampled)

    def note(_module, inputs):
        widths.extend([inputs[0].size(1)] * torch.is_grad_enabled())

    def load(_):
        model, tokenizer = size.small_model("dense")
        model.get_input_embeddings().register_forward_pre_hook(note)
        return model, tokenizer

    monkeypatch.setattr(step, "STEPS", 2)
    step.measure("plain", work, load)
    assert widths == [14 + 6, 16 + 8]


def test_a_part_that_does_not_finish_fails(monkeypatch, capsys):
    monkeypatch.setitem(command.MINUTES, "resume", 0.0001)
    assert command.main(["--tiny", "--parts", "resume"]) == 1 and "ended after" in capsys.readouterr().out


def test_the_gradients_pass_on_the_gpus_path_and_fail_where_it_is_wrong(monkeypatch):
    def first_results():
        rows = parts.gradients(Size(is_tiny=True))
        return [next(rows)[-1] for _ in range(2)]

    with ragged_kernel.standing_in():
        assert first_results() == ["PASS", "PASS"]
        blocks = attention.blocks_of  # the check at start-up has passed by now
        monkeypatch.setattr(attention, "blocks_of", lambda *given: blocks(*given)[:1])
        assert first_results() == ["PASS", "FAIL"]
