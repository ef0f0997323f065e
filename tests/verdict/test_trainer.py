"""`GD2POTrainer.verify`, and what training shows of its bounds."""

from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback
from trl.chat_template_utils import qwen3_chat_template

from gd2po_trl import GD2POTrainer
from gd2po_trl.common.messages import UserError
from gd2po_trl.rewards import Reward, completion_length
from tests.support import runs, tiny
from tests.support.verdicts import FAILS, HELD_OUT, IS_OPEN, MISSES, PASSES, make, read, sound

pytestmark = pytest.mark.slow


def test_it_takes_its_own_sets_others_and_streams(model):
    trainer = make(model, eval_dataset={"all": HELD_OUT, "few": HELD_OUT.take(3)})
    verdict = trainer.verify(output_dir="v")
    assert (verdict.verdict, verdict.passed, trainer.verdict) == ("undecided", False, verdict)
    assert [(each["set"], each["verdict"]) for each in verdict.bounds] == [("all", "pass"), ("few", "undecided")]
    assert read("v/verdict.json")["verdict"] == "undecided" and Path("v/verdict.html").is_file()
    streamed = trainer.verify(HELD_OUT.to_iterable_dataset(), samples=3)
    assert streamed.passed and trainer.verify("all").passed and trainer.verdict is verdict
    assert (streamed.bounds[0]["mean"], streamed.bounds[0]["prompts"], streamed.samples) == (0.9, 40, 3)
    assert not trainer.state.log_history


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"eval_dataset": HELD_OUT.take(0)}, "has no rows"),
        ({"eval_dataset": "other"}, "no evaluation set 'other'"),
        ({"confidence": 1}, "below 1"),
        ({"samples": 0}, "1 or more"),
        ({"output_dir": "."}, "holds something else"),
    ],
)
def test_bad_input(model, options, cause):
    with pytest.raises(UserError, match=cause):
        make(model).verify(**options)


def test_a_verdict_in_the_middle_of_training_leaves_the_run_as_it_was(model):
    class Verifying(TrainerCallback):
        def on_step_end(self, *_, **__):
            verdicts.append(watched.verify())

    verdicts = []
    plain, watched = make(model), make(model, output_dir="watched")
    watched.add_callback(Verifying())
    for trainer in (plain, watched):
        torch.manual_seed(0)
        trainer.train()
    assert runs.weights(plain).equal(runs.weights(watched)) and len(verdicts) == 2 and watched.verdict is None
    assert runs.logged(plain, "num_tokens") == runs.logged(watched, "num_tokens")


def test_a_subclasss_rewards_are_those_that_are_judged(model):
    class Strict(GD2POTrainer):
        def _calculate_rewards(self, *given):
            return super()._calculate_rewards(*given) * 0

    assert make(model, trainer_class=Strict).verify().verdict == "fail"


def test_tools_are_called_and_their_results_are_in_the_evidence(model, capsys):
    def look_up(word: str) -> str:
        """Looks a word up.

        Args:
            word: The word.
        """
        return "a secret"

    class Scripted(GD2POTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            call = '<tool_call>\n{"name": "look_up", "arguments": {"word": "a"}}\n</tool_call>'
            texts = ["Done." if "a secret" in self._tokenizer.decode(ids) else call for ids in prompt_ids]
            return [[*self._tokenizer.encode(text), tiny.END] for text in texts], None, None

    def tool_results(completions, **_):
        return [any(turn["role"] == "tool" for turn in turns) for turns in completions]

    chats = HELD_OUT.take(4).map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})
    args = runs.config(reward_goals={"tool_results": {"at_most": 0.1}}, max_completion_length=300)
    tokenizer = tiny.tokenizer(qwen3_chat_template)
    verdict = Scripted(model, tool_results, args, chats, chats, tokenizer, tools=[look_up]).verify()
    assert (verdict.verdict, verdict.bounds[0]["mean"]) == ("fail", 1)
    assert r"[tool] a secret\n[assistant] Done." in capsys.readouterr().out


@pytest.mark.parametrize(("goals", "word"), [(PASSES, "met"), (FAILS, "missed"), (IS_OPEN, "undecided")])
def test_training_from_python_ends_with_the_table_and_the_card(model, capsys, command, goals, word):
    trainer = make(model, goals, eval_strategy="steps", eval_steps=2, save_strategy="no")
    trainer.train()
    output = capsys.readouterr().out
    card = Path("out/README.md").read_text(encoding="utf-8")
    assert "| held out, step 2 |" in card and f"| 0.9 | \\[0.786, 0.965\\] | 40 | {word}" in card
    assert "[0.786, 0.965]" in output
    assert "None" not in card.split("## Training procedure")[0] and "the local model llama" in card
    assert runs.logged(trainer, f"eval_gd2po/goals_{word}") == [1]
    command("compare", "out", "--output_dir", "report")
    assert read("report/summary.json")["runs"][0]["rewards"]["test"]["sound"]["result"] == word


def test_the_controller_aims_further_inside_where_the_limits_will_rest_on_a_range(model):
    plain, ranged = (
        make(model, {"parity": {"at_most": 2}}, rewards=[runs.total, Reward(runs.parity, range=ends)], max_steps=1)
        for ends in (None, (0, 50))
    )
    for trainer in (plain, ranged):
        trainer.train()
    assert runs.logged(ranged, "gd2po/weight/parity")[0] < runs.logged(plain, "gd2po/weight/parity")[0] - 0.3


def test_save_model_keeps_the_verdict_for_the_card_and_for_compare(model, command):
    trainer = make(model, save_strategy="no")
    trainer.train()
    assert "All 6 prompts of test are in the training data" in trainer.verify(trainer.train_dataset).notes[0]
    trainer.verify()
    trainer.save_model()
    assert "PASS: with 95%" in Path("out/README.md").read_text(encoding="utf-8")
    command("compare", "out", "--output_dir", "report")
    assert read("report/summary.json")["runs"][0]["meets_bounds"]


def test_a_readme_that_a_person_has_written_stays(model):
    Path("out").mkdir()
    Path("out/README.md").write_text("Mine.")
    make(model, save_strategy="no").train()
    assert Path("out/README.md").read_text() == "Mine."


def test_the_best_checkpoint_is_one_that_is_shown_to_meet_its_bounds(model):
    def share(prompts, trainer_state, **_):
        wrong = {1: 0, 2: 7}.get(trainer_state.global_step, 0)  # the second step's mean is within 0.8, but not shown
        return [int(prompt.split()[-1]) >= wrong for prompt in prompts]

    def step(prompts, trainer_state, **_):
        return [trainer_state.global_step] * len(prompts)

    choosing = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    trainer = make(model, {"share": {"at_least": 0.8}}, rewards=[step, share], **choosing)
    trainer.train()
    assert trainer.state.best_global_step == 1 and "too kind" in trainer.verify().notes[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"goals": None}, "needs a bound"),
        ({"eval_dataset": None}, "needs an evaluation set"),
        ({"goals": {"sound": {"at_least": 0.95}}, "eval_dataset": HELD_OUT.take(20)}, "needs 59 to"),
        ({"eval_dataset": HELD_OUT.select([1] * 99).to_iterable_dataset()}, "has 1 different prompts"),
        ({"goals": IS_OPEN | {"sound": {"at_least": 0.99}}}, "needs 299 to"),
        ({"goals": {"completion_length": {"at_most": 0}}, "rewards": [completion_length]}, "No number of prompts"),
    ],
)
def test_require_goals_is_refused_before_the_model_loads(model, monkeypatch, options, cause):
    monkeypatch.setattr("trl.GRPOTrainer.__init__", None)
    with pytest.raises(UserError, match=f"require_goals cannot work.*{cause}"):
        make(model, require_goals=True, **{"rewards": [Reward(sound, range=(0, 1))]} | options)


def test_without_a_pass_the_model_is_saved_and_no_call_pushes_it(model, warned):
    trainer = make(model, MISSES, require_goals=True)
    trainer.train()
    assert trainer.verdict.verdict == "fail" and Path("out/model.safetensors").is_file()
    assert trainer.verify(HELD_OUT.select([0, 10, 20]), confidence=0.51).passed
    trainer.verify(confidence=0.9)
    with pytest.raises(UserError, match=r"Nothing was pushed.*FAIL"):
        trainer.push_to_hub()
    trainer.args.push_to_hub = True
    trainer.save_model()
    assert warned("and not pushed") and read("out/verdict.json")["confidence"] == 0.95


def test_a_grader_that_fails_at_the_end_costs_only_the_verdict(model, warned):
    def sound(prompts, trainer_state, **_):
        return [bool(1 / ("held" not in prompt or not trainer_state.global_step)) for prompt in prompts]

    with pytest.raises(Exception, match="ZeroDivisionError"):
        make(model, rewards=[runs.parity, sound], require_goals=True, save_strategy="no").train()
    assert Path("out/model.safetensors").is_file() and warned("without a verdict")
