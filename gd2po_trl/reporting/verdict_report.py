"""Shows a verdict with its evidence, the worst completions of each bound: in the terminal, and as a page."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes

from gd2po_trl.common.files import digest
from gd2po_trl.common.messages import UserError, logger, printable, warn_on_error
from gd2po_trl.config import SharedConfig
from gd2po_trl.evaluation.falls import find_falls
from gd2po_trl.evaluation.folder import Evaluation
from gd2po_trl.evaluation.key import describe_goals
from gd2po_trl.evaluation.scores import Scores
from gd2po_trl.evaluation.verdict import NOT_HELD_OUT, BoundResult, Verdict, by_bound, judge, write_verdict
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.slices import MOST_SLICES
from gd2po_trl.reporting.bounds import Explain, advice_on, describe_sampling, name_of, remarks, statement, verdict_table
from gd2po_trl.reporting.pages import BLUE, GREY, ORANGE, Chart, label, shade_misses, write_page
from gd2po_trl.reporting.text_tables import print_table, shortened
from gd2po_trl.runs.layout import VERDICT, VERDICT_PAGE
from gd2po_trl.runs.output_folder import withdraw_verdict
from gd2po_trl.runs.verdict_record import add_verdict, verdicts_after

_ON_THE_PAGE = 10  # completions for each bound
_SLICES_ON_THE_PAGE = 6  # of each bound, with a chart and completions. The table has all
_IN_THE_TERMINAL = {"pass": 1, "undecided": 3, "fail": 3}
_TERMINAL_CHARACTERS = 100
_SINCE = "Since this verdict, the run has had more on these prompts:"
_COLOURS = {"pass": BLUE, "fail": ORANGE, "undecided": GREY}


class Example(NamedTuple):
    """A completion that speaks against a bound."""

    value: str
    row: int  # of its set, from 1
    prompt: str
    completion: str


@dataclass(frozen=True)
class VerdictReport:
    """A verdict, with the scores and the texts that show its evidence."""

    verdict: Verdict
    sets: Mapping[str, Scores]
    chosen: Mapping[str, Sequence[int]]  # by set, the index of each row that was sampled

    @classmethod
    def of(
        cls,
        args: SharedConfig,
        evaluation: Evaluation,
        confidence: float,
        run: Path | None,
        notes: Iterable[str] = (),
        explain: Explain | None = None,
    ) -> "VerdictReport":
        """Judge freshly sampled sets, and count the verdict among those of the `run` that has made the model.

        `notes` are caveats, and `explain` gives the reason for a miss.
        """
        goals, sets, seen = parse_goals(args.reward_goals), evaluation.sets, evaluation.seen
        first = next(iter(sets.values()))
        start = first.start.key if first.start else None
        of_goals = describe_goals(args, list(first.ranges), confidence, seen.slices_by_column(goals), start)
        verdict = judge(goals, sets, confidence, seen.slices)
        is_trained_on = {name: scores.rows[0].identity in seen.prompts for name, scores in sets.items()}
        verdict = replace(
            verdict,
            results=[each.doubted(NOT_HELD_OUT if is_trained_on[each.set] else None) for each in verdict.results],
            decoding=describe_sampling(evaluation.key.decoding),
            samples=first.values.shape[1],
            cut_off={name: scores.cut_off for name, scores in sets.items()},
            falls=find_falls(goals, of_goals["maximized"], sets, confidence),
            trained_on=evaluation.trained_on,
            key=evaluation.key._replace(goals=of_goals),
        )
        advice = advice_on(verdict.results, evaluation.rewards, explain)
        verdict = verdict.with_notes([*_rows_left_out(evaluation, is_trained_on), *notes, *advice])
        return cls(_counted(verdict, sets, run) if run else verdict, sets, evaluation.chosen)

    def _worst(self, result: BoundResult) -> list[Example]:
        """The completions beyond the level, then those whose call has failed, then the others; each the worst first."""
        if result.level is None:
            return []
        scores = self.sets[result.set]
        goal = Goal.of_levels(result.within) if result.within else result.target
        ranked = []
        for row, samples in enumerate(scores.rollouts):
            is_in_slice = result.slice is None or scores.slices[result.per or ""][row] == result.slice
            for each in samples if is_in_slice else ():
                if result.reward in each.failed:
                    ranked.append(((1, 0.0), "the call failed", row, each))
                elif (value := each.rewards[result.reward]) is not None:
                    ranked.append(((2 * (goal.gap(value) > 0), goal.gap(value)), goal.show(value), row, each))
        ranked.sort(key=lambda item: item[0], reverse=True)
        if ranked and ranked[0][0] == ranked[-1][0] <= (0, 0):  # all have one value, which is within the bound
            return []
        return [
            Example(value, self.chosen[result.set][row] + 1, shortened(each.prompt), shortened(each.completion))
            for _, value, row, each in ranked[:_ON_THE_PAGE]
        ]

    @warn_on_error("The verdict was not printed")
    def print(self) -> None:
        """Print the worst completions, the table, and last the verdict itself."""
        verdict = self.verdict
        for result, *_ in by_bound(verdict.results):
            if examples := self._worst(result)[: _IN_THE_TERMINAL[result.verdict]]:
                print(f"\nThe worst for {_on_one_line(name_of(verdict, result))}:")
            for example in examples:
                print(f"  {example.value}, in row {example.row}")
                print(f"    prompt:     {_on_one_line(shortened(example.prompt, _TERMINAL_CHARACTERS))}")
                print(f"    completion: {_on_one_line(shortened(example.completion, 2 * _TERMINAL_CHARACTERS))}")
        print_table("Verdict", *verdict_table(verdict))
        for line in (*remarks(verdict), statement(verdict)):
            print(_on_one_line(line), flush=True)

    def about(self, model: Mapping[str, Any]) -> "VerdictReport":
        """This report, for the files with the `Policy.description` `model`."""
        return replace(self, verdict=replace(self.verdict, key=self.verdict.key._replace(model=model)))

    def write(self, folder: Path) -> None:
        """Write verdict.json, and the page of evidence."""
        verdict = self.verdict
        write_verdict(folder, verdict)
        shown = (result for slices in by_bound(verdict.results) for result in slices[:_SLICES_ON_THE_PAGE])
        bounds = [(name_of(verdict, result), result) for result in shown]
        with warn_on_error("The page with the verdict's evidence was not written"):
            write_page(
                folder / VERDICT_PAGE,
                "reporting/verdict.html",
                verdict=verdict,
                statement=statement(verdict),
                remarks=remarks(verdict),
                table=verdict_table(verdict, MOST_SLICES),
                charts=[Chart(name, partial(_draw_interval, each), each.verdict.upper(), 1.3) for name, each in bounds],
                evidence=[(name, each, self._worst(each)) for name, each in bounds],
            )


def _rows_left_out(evaluation: Evaluation, is_trained_on: Mapping[str, bool]) -> Iterator[str]:
    for name, count in evaluation.trained_on.items():
        if overlong := evaluation.overlong.get(name):
            yield f"{overlong:,} rows of {name} are left out, since they are over max_prompt_length."
        if is_trained_on[name]:
            yield f"All {count:,} prompts of {name} are in the training data."
        elif count:
            yield f"{count:,} prompts of {name} are left out, since they are in the training data."


def _counted(verdict: Verdict, sets: Mapping[str, Scores], run: Path) -> Verdict:
    """Record `verdict` with its run, and add how many that has had before: each was a chance of a false PASS."""
    prompts = {row.identity for scores in sets.values() for row in scores.rows}
    name = digest([verdict.key, verdict.bounds, verdict.means])
    earlier = add_verdict(run, name, verdict.verdict, prompts)
    how_many = f"{len(earlier)} verdict{'s' * (len(earlier) > 1)}" if earlier else "no verdict"
    note = f"This run has had {how_many} before on these prompts{f': {_tally(earlier)}' * bool(earlier)}."
    return replace(verdict.with_notes([note]), earlier_verdicts=len(earlier), name=name)


def with_later_verdicts(verdict: Verdict, run: Path | None) -> Verdict:
    """For a verdict that is about to ship: name those that its run has had since, so that it hides no FAIL."""
    if not (run and (later := verdicts_after(run, verdict.name))):
        return verdict
    note = f"{_SINCE} {_tally(later)}."
    if set(later) != {"pass"}:
        logger.warning(note)
    return replace(verdict, notes=[*(each for each in verdict.notes if not each.startswith(_SINCE)), note])


def _tally(outcomes: Iterable[str]) -> str:
    return ", ".join(f"{count} {outcome.upper()}" for outcome, count in Counter(outcomes).items())


def _on_one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n")


def _draw_interval(result: BoundResult, axes: Axes) -> None:
    colour = _COLOURS[result.verdict]
    interval = result.interval or ()
    axes.plot(interval, [0] * len(interval), "|-", color=colour, linewidth=2.5, markersize=14)
    if result.mean is not None:
        axes.plot(result.mean, 0, "o", color=colour, markersize=8)
    axes.margins(x=0.15)
    shade_misses(axes, "x", result.target.bounds)
    axes.set(yticks=[], xlabel="share of the completions" if result.within else label(result.reward))
    axes.spines["left"].set_visible(False)


def clear_for_a_verdict(folder: Path) -> None:
    """Delete an earlier verdict, and refuse a folder that holds anything else."""
    found = sorted(path.name for path in folder.glob("[!.]*") if path.name not in (VERDICT, VERDICT_PAGE))
    if found or folder.is_file():
        raise UserError(
            f"{folder} holds something else, such as {(found or [folder.name])[0]}. Choose another output_dir."
        )
    withdraw_verdict(folder)
