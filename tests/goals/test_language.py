"""Lists of entries, `share`, `per` and `start`: how they are read, named and refused."""

import pytest
import torch

from gd2po_trl.common.messages import UserError
from gd2po_trl.goals.controller import GoalController
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.slices import MOST_SLICES, SliceReader, slice_name
from gd2po_trl.recipe.values import apply_flags

GOALS = {
    "correct": [{}, {"at_least": "start - 0.02", "per": "source"}],
    "tokens": [{"at_most": "start * 0.7"}, {"at_most": 1000, "share": 0.99}],
    "harmless": {"at_least": 0.9, "per": "language"},
}


def test_each_entry_gets_a_name_and_only_one_without_a_bound_is_maximized():
    goals = parse_goals(GOALS)
    assert {name: goal.describe() for name, goal in goals.items() if goal.bounds} == {
        "correct.start_per_source": "≥ start - 0.02 per source",
        "tokens.start": "≤ start * 0.7",
        "tokens.share": "≤ 1000 for 99%",
        "harmless.per_language": "≥ 0.9 per language",
    }
    assert GoalController(GOALS, list(GOALS)).maximized_weights(0, torch.tensor([2.0, 1, 1])).tolist() == [2, 0, 0]
    assert list(parse_goals({"a": [{"at_most": 5}, {}, {"at_least": 1}]})) == ["a", "a.mean", "a.mean_2"]
    assert parse_goals({"a": [{"at_most": 5}]}) == parse_goals({"a": {"at_most": 5}})


@pytest.mark.parametrize(
    ("text", "level"),
    [
        ("start", 10),
        ("start - 0.5", 9.5),
        ("start+1", 11),
        (" Start  *  .7 ", 7),
        ("start − 1e-1", 9.9),
        ("start × 2", 20),
    ],
)
def test_the_four_forms_of_a_level(text, level):
    assert parse_goals({"a": {"at_most": text}})["a.start"].given(10).levels == {"at_most": pytest.approx(level)}


def test_a_schedule_may_mix_numbers_and_start():
    goal = parse_goals({"a": {"at_most": {0: "start", 10: "start * 0.5", 20: 3}}})["a.start"]
    assert [goal.given(10).at(step).levels["at_most"] for step in (0, 5, 15, 99)] == [10, 7.5, 4, 3]
    assert goal.needs_start and not goal.is_relative


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        *(
            ({"at_most": 1, "share": share}, "share must be a number above 0")
            for share in (0, 1, 99, "99%", True, None)
        ),
        ([{}, {"share": 0.5}], "entry 2: share needs a bound"),
        ({"per": "source"}, "per needs a bound"),
        ({"at_most": 1, "per": ["a", "b"]}, "an entry of its own"),
        *(
            ({"at_most": level}, "at_most must be a finite number, or one of the forms")
            for level in (
                "0.7 * start",
                "start / 2",
                "start * -1",
                "start * 2 + 1",
                "start - 2%",
                "exit(1)",
                "start" + " " * 999,
            )
        ),
        ({"at_most": "start * 1e99"}, "finite number"),
        ({"at_most": "start * 0"}, "always 0"),
        ([], "list of 0 entries"),
        ([{"at_most": 1}] * 33, "1 to 32"),
        ([None], r"entry 1 must be .* write \{\}"),
        ([{}, {"weight": 2}], "entries 1 and 2 have no bound"),
        ([{"at_least": 5, "per": "x"}, {"at_most": 4}], "contradict each other: at_least 5 is above at_most 4"),
        ([{"at_least": "start"}, {"at_most": "start - 1"}], "at_least start is above at_most start - 1"),
        ([{"at_least": "start"}, {"at_most": "start * 0.7"}], "contradict"),
        ([{"at_least": 5, "share": 0.6}, {"at_most": 4, "share": 0.6}], "contradict"),
        ({"at_least": 5, "at_most": 4, "share": 0.1}, "above at_most"),
    ],
)
def test_a_bad_entry_is_refused_with_its_place(entries, message):
    with pytest.raises(UserError, match=f"reward_goals of 'a'.*{message}"):
        parse_goals({"a": entries})


@pytest.mark.parametrize(
    "entries",
    [
        [{"at_least": 5, "share": 0.4}, {"at_most": 4, "share": 0.5}],
        [{"at_least": 5}, {"at_most": 4, "share": 0.9}],
        [{"at_least": 500}, {"at_most": "start * 0.7"}],
    ],
)
def test_entries_that_some_model_could_meet_are_taken(entries):
    assert sum(len(goal.bounds) for goal in parse_goals({"a": entries}).values()) == 2


def test_the_controller_alone_refuses_what_one_weight_a_reward_cannot_say():
    with pytest.raises(UserError, match="need one of the trainers"):
        GoalController(GOALS, list(GOALS)).update(torch.ones(4, 3))


def test_a_slice_has_one_name_in_every_kind_of_file():
    alike = ([1, 1.0, "1", " 1 "], [True, "TRUE", "true"], ["café au lait", "cafe\u0301\u00a0au  lait\n"])
    assert [len({*map(slice_name, cells)}) for cells in alike] == [1, 1, 1]
    assert {*map(slice_name, [None, "", " ", float("nan"), ["a"], {"a": 1}, "x" * 201])} == {None}


def test_rows_without_a_slice_and_columns_of_ids_are_refused():
    reader = SliceReader(parse_goals({"a": {"at_least": 1, "per": "source"}}))
    assert reader.read([{"Source": "x"}], "data") == {"source": ["x"]}
    with pytest.raises(UserError, match=r"per: 'source', which is no column of the data. Did you mean 'sources'"):
        reader.check_columns(["prompt", "sources"], "data")
    with pytest.raises(UserError, match="Row 2 of the data has no value in the column 'source'"):
        reader.read([{"source": "x"}, {"source": None}], "data")
    with pytest.raises(UserError, match="over 1,000 different values"):
        reader.read(({"source": number} for number in range(MOST_SLICES)), "data")


def edited(**flags):
    given = {f"reward_goals.{name}": [word] for name, word in flags.items()}
    return apply_flags({"reward_goals": GOALS}, given, {})["reward_goals"]


@pytest.mark.parametrize(
    ("flag", "word", "expected"),
    [
        ("tokens.share", "0.9", [{"at_most": "start * 0.7"}, {"at_most": 1000, "share": 0.9}]),
        ("tokens.1.at_most", "start * 0.5", [{"at_most": "start * 0.5"}, {"at_most": 1000, "share": 0.99}]),
        ("tokens.1", "null", [{"at_most": 1000, "share": 0.99}]),
        ("tokens.3", "{}", [*GOALS["tokens"], {}]),
        ("harmless.2.at_least", "0.95", [GOALS["harmless"], {"at_least": 0.95}]),
        ("harmless.per", "null", {"at_least": 0.9}),
    ],
)
def test_a_flag_changes_one_entry(flag, word, expected, warned):
    goals = edited(**{flag: word})
    assert goals == {**GOALS, flag.split(".")[0]: expected} != GOALS
    assert not warned()


def test_a_flag_that_fits_two_entries_is_refused_and_a_dropped_entry_is_named(warned):
    with pytest.raises(UserError, match=r"2 of them with at_most.*--reward_goals\.tokens\.2\.at_most"):
        edited(**{"tokens.at_most": "5"})
    with pytest.raises(UserError, match="count from 1 to 2"):
        edited(**{"tokens.0.at_most": "5"})
    edited(tokens="[{at_most: 5}]")
    assert warned("tokens.at_most: 1000; tokens.share: 0.99")
