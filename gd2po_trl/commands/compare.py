"""`gd2po compare`: prints and writes a comparison of runs and evaluations, and names the best."""

import argparse
from pathlib import Path

from gd2po_trl.commands.startup import make_output_dir
from gd2po_trl.common.messages import UserError
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.recipe.files import parse_yaml


def run(options: argparse.Namespace) -> None:
    if not 0 <= options.tolerance < 1:
        raise UserError(f"--tolerance must be a share from 0 to under 1, such as 0.05; not {options.tolerance}.")
    goals = None if options.reward_goals is None else parse_goals(parse_yaml(options.reward_goals, "--reward_goals"))

    from gd2po_trl.comparison.candidates import read_candidates
    from gd2po_trl.comparison.charts import curve_charts, styles, trade_off_charts
    from gd2po_trl.comparison.choice import Comparison
    from gd2po_trl.comparison.summary import summarize
    from gd2po_trl.comparison.tables import tables
    from gd2po_trl.reporting.pages import write_report
    from gd2po_trl.reporting.text_tables import print_lines, print_table

    comparison = Comparison(read_candidates(options.runs, Path(options.output_dir)), goals, options.tolerance)
    summary = summarize(comparison)
    shown = tables(comparison)
    written = write_report(
        make_output_dir(options.output_dir),
        "comparison/report.html",
        summary,
        tables=shown,
        best=[comparison.best.name, comparison.arm_of(comparison.best).name] if comparison.best else [],
        styles=styles(comparison),
        trade_offs=trade_off_charts(comparison),
        curves=curve_charts(comparison),
    )
    for title, table in shown.items():
        print_table(title, *table)
    print_lines([*(f"Note: {note}" for note in summary["notes"]), *summary["findings"], written])
