"""A model that has lost its main skill does not pass, whatever bounds it meets."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from transformers import AutoModelForCausalLM

from gd2po_trl.evaluation.falls import find_falls
from gd2po_trl.goals.language import parse_goals
from tests.support import runs
from tests.support.scores import FAILED, scores_of, verdict_on
from tests.support.verdicts import HELD_OUT, card, make, read, sound, write_recipe

BEFORE, SILENT = [1] * 30 + [0] * 70, [0] * 100


def falls(after, before, direction=1, goal=None, ends=(0, 1)):
    goals = parse_goals({"x": goal} if goal else {})
    return find_falls(goals, {"x": direction}, {"test": scores_of(after, ends, before)}, 0.95)


def test_a_fall_fails_in_the_direction_of_its_weight_with_or_without_a_range():
    assert [each.verdict for each in falls(SILENT, BEFORE) + falls(SILENT, BEFORE, ends=None)] == ["fail", "fail"]
    assert falls(BEFORE, SILENT, -1)[0].floor.startswith("{at_most: start + ")
    assert not falls(BEFORE, SILENT) and not falls(SILENT, BEFORE, -1) and not falls(BEFORE[::-1], BEFORE)


def test_the_floor_that_is_named_accepts_the_fall_and_a_ceiling_does_not():
    floor = yaml.safe_load(falls(SILENT, BEFORE)[0].floor)
    assert verdict_on(floor, SILENT, start=BEFORE).passed and not falls(SILENT, BEFORE, goal=[{}, floor])
    assert falls(SILENT, BEFORE, goal=[{}, {"at_most": 0.9}])


def test_without_a_range_the_floor_stays_within_the_values_that_were_seen():
    assert falls(SILENT, [1] * 100, ends=None)[0].floor == "{at_least: start - 0.99}"


def test_a_fall_beside_a_rise_is_a_trade():
    fallen, risen = scores_of(SILENT, start=BEFORE), scores_of(BEFORE, start=SILENT)

    def joined(first, second):
        tables = {
            name: np.concatenate([getattr(first, name), getattr(second, name)], 2) for name in ("values", "failed")
        }
        return replace(first, ranges={"x": (0, 1), "y": (0, 1)}, **tables)

    sets = {"test": replace(joined(fallen, risen), start=joined(fallen.start, risen.start))}
    assert not find_falls({}, {"x": 1, "y": 1}, sets, 0.95) and find_falls({}, {"x": 1}, sets, 0.95)


@pytest.mark.parametrize("nothing", [None, FAILED])
def test_a_reward_that_no_longer_has_values_is_undecided(nothing):
    assert [each.verdict for each in falls([nothing] * 100, BEFORE)] == ["undecided"]


@pytest.mark.parametrize(("chance", "prompts", "samples"), [(0.5, 100, 1), (0.03, 30, 8), (0.9, 20, 1)])
def test_an_unchanged_model_seldom_falls(chance, prompts, samples):
    rng = np.random.default_rng(0)
    draws = ([(rng.random((prompts, count)) < chance).tolist() for count in (1, samples)] for _ in range(300))
    assert np.mean([bool(falls(after, before)) for after, before in draws]) <= 0.03


SKILL = """
def skill(prompts, trainer_state, **kwargs):
    open("calls", "a").write(f"{trainer_state.global_step} " * sum("held" in prompt for prompt in prompts))
    return [trainer_state.global_step == 0 and prompt[-1] in "123" for prompt in prompts]
"""


@pytest.mark.slow
@pytest.mark.parametrize("use_peft", [True, False])
def test_a_collapsed_run_fails_and_its_floor_ships_it_without_training(command, hub, model, use_peft):
    funcs = ["my_rewards.py:skill", "my_rewards.py:sound"]
    write_recipe(
        model, reward_funcs=funcs, require_goals=True, push_to_hub=True, use_peft=use_peft, save_strategy="steps"
    )
    Path("my_rewards.py").write_text(Path("my_rewards.py").read_text() + SKILL)
    output = command("train", "--config", "recipe.yaml", status=3)
    assert (
        "training has made skill worse" in output and "skill has gone from 0.3 to 0" in card("out") and not hub.uploads
    )
    assert "Next, train anew and more gently" in output
    assert read("out/verdict.json")["before"] == {"held": {"skill": 0.3, "sound": 0.9}}
    assert "| skill |  | 0.3 | 0 |  |  | FAIL |" in card("out")
    floor = ("--reward_goals.skill", re.search(r"add skill: (\{.*?\})", output)[1])
    verify = ("verify", "--config", "recipe.yaml", "--model", "out", "--output_dir", "v")
    command(*verify, status=3)
    command(*verify, *floor, "--reward_funcs", "[{func: 'my_rewards.py:skill', range: [0, 1]}, my_rewards.py:sound]")
    command("merge", "out", "--verdict", "v", "--output_dir", "merged", "--push_to_hub")
    command("train", "--config", "recipe.yaml", *floor, "--resume_from_checkpoint", "true")
    assert all(json.loads(hub.repos[f"user/{name}"]["verdict.json"])["verdict"] == "pass" for name in ("merged", "out"))
    assert Path("calls").read_text().split().count("0") == 40


@pytest.mark.slow
def test_after_a_small_fall_the_next_step_keeps_the_model(command, model):
    write_recipe(
        model, reward_funcs=["my_rewards.py:skill", "my_rewards.py:sound"], require_goals=True, save_strategy="steps"
    )
    skill = """
def skill(prompts, trainer_state, **_):
    return [("held" in prompt) * (0.9 if trainer_state.global_step else 1) for prompt in prompts]
"""
    Path("my_rewards.py").write_text(Path("my_rewards.py").read_text() + skill)
    advice = command("train", "--config", "recipe.yaml", status=3).partition("Next, add the floor that is named")[2]
    assert "gd2po verify" in advice and "--model out" in advice


@pytest.mark.slow
def test_without_require_goals_the_start_is_sampled_at_the_first_verdict_and_kept(command, model):
    write_recipe(model, reward_funcs=["my_rewards.py:skill", "my_rewards.py:sound"])
    Path("my_rewards.py").write_text(Path("my_rewards.py").read_text() + SKILL)
    command("train", "--config", "recipe.yaml")
    for folder in "vw":
        command("verify", "--config", "recipe.yaml", "--model", "out", "--output_dir", folder, status=3)
    assert Path("calls").read_text().split().count("0") == 40


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["named", "an object", "trained in place"])
def test_from_python_before_is_the_model_before_training(model, kind):
    source = shutil.copytree(model, "out") if kind == "trained in place" else model
    source = AutoModelForCausalLM.from_pretrained(source) if kind == "an object" else source
    trainer = make(source, learning_rate=0.3, save_strategy="no", rewards=[runs.total, sound])
    untrained = trainer.verify().means
    trainer.train()
    verdict = trainer.verify()
    assert verdict.before == untrained != verdict.means
    others = trainer.verify(HELD_OUT.map(lambda row: {"prompt": f"also {row['prompt']}"}))
    assert bool(others.before) == (kind == "named") != any("may go unseen" in note for note in others.notes)


@pytest.mark.slow
def test_a_verdict_with_another_template_keeps_that_to_itself_and_ships_it(command, model):
    write_recipe(model, use_peft=True, chat_prompts=True)
    Path("my_rewards.py").write_text(
        Path("my_rewards.py").read_text().replace("prompt.ends", "prompt[0]['content'].ends")
    )
    command("train", "--config", "recipe.yaml")
    verify = ("verify", "--config", "recipe.yaml", "--model", "out", "--output_dir")
    command(*verify, "other", "--chat_template", template := "{{ messages[0].content }}>", status=None)
    command(*verify, "own", status=None)
    assert Path("own/start/completions.jsonl").is_file()
    command("merge", "out", "--verdict", "other", "--output_dir", "merged")
    assert Path("merged/chat_template.jinja").read_text() == template
