"""After a verdict other than PASS: the one command that is most likely to help."""

import argparse
import json
import shlex
from pathlib import Path
from typing import Any

from gd2po_trl.common.credentials import REDACTED, redact_command_line
from gd2po_trl.common.messages import printable, warn_on_error
from gd2po_trl.evaluation.falls import Fall
from gd2po_trl.evaluation.limits import CONFIDENCE
from gd2po_trl.evaluation.verdict import IN_THE_NOISE, NOISY_START, Verdict
from gd2po_trl.goals.landing import Landing
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.main_skill import MainSkill
from gd2po_trl.recipe.files import NOT_REDACTED
from gd2po_trl.recipe.settings import Recipe
from gd2po_trl.recipe.values import split_flags
from gd2po_trl.runs import checkpoints, layout
from gd2po_trl.runs.stored_settings import saved_recipe
from gd2po_trl.runs.verdict_record import run_of

_NEVER_FROM_THE_RUN = ("reward_funcs", "reward_weights", "output_dir", "resume_from_checkpoint", NOT_REDACTED)


@warn_on_error("The next step was not printed")
def print_next_step(
    verdict: Verdict, recipe: Recipe, options: argparse.Namespace, model: str | None, run: Path | None
) -> None:
    """`options` are those of `gd2po train` or `gd2po verify`, and `run` has trained the `model`, if either is known."""
    if verdict.passed:
        return
    trained_with = _other_settings_of(run, recipe, options.overrides) if run else {}
    settings = vars(recipe.args) | trained_with | {"limit": getattr(options, "limit", None)}
    why, command, *flags = map(str, _next_step(verdict, recipe, model, run, settings))
    is_served = getattr(options, "base_url", None)
    if is_served and command == "verify":
        flags += ["--base_url", options.base_url, "--api_key_env", options.api_key_env]
    elif is_served:
        if not (run or run_of(recipe.args.output_dir)):  # none of our commands can change another's model
            return
        why, command = "see by the model's own files whether the serving is at fault", "verify"
        flags = ["--model", options.model if run else recipe.args.output_dir, "--output_dir", "verdict-of-the-files"]
    if command == "verify":  # the same question, for which the further rows were estimated
        flags += ["--samples", str(verdict.samples)] * (verdict.samples > 1)
        flags += ["--confidence", f"{verdict.confidence:g}"] * (verdict.confidence != CONFIDENCE)
    else:
        written = {key: value if isinstance(value, str) else json.dumps(value) for key, value in trained_with.items()}
        flags = [*(f"--{key}={value}" for key, value in written.items()), *flags]
    config = ["--config", options.config] if options.config else []
    merged = split_flags([*config, *options.overrides, *flags])  # of a flag that is repeated, the last counts
    words = redact_command_line([word for key, values in merged.items() for word in (f"--{key}", *values)])
    print(printable(f"Next, {why}:\n  {shlex.join(['gd2po', command, *words])}"))


def _other_settings_of(run: Path, recipe: Recipe, overrides: list[str]) -> dict[str, Any]:
    """The plain settings that `run` had and `recipe` has not, as from flags. Rewards and goals stay the recipe's."""
    left_out = {*split_flags(overrides), *_NEVER_FROM_THE_RUN}
    return {
        key: value
        for key, value in saved_recipe(run).items()
        if key not in left_out and value != recipe.values.get(key) and _is_plain(value)
    }


def _is_plain(value: object) -> bool:
    parts = value if isinstance(value, list) else [value]
    return not any(isinstance(part, dict) or REDACTED in str(part) for part in parts)


def _is_small(fall: Fall, verdict: Verdict, main_skill: MainSkill) -> bool:
    """Whether a reward is still nearer to its start than to the worst value that training has seen."""
    before, after = (means[fall.set][fall.reward] for means in (verdict.before, verdict.means))
    if (history := main_skill.histories.get(fall.reward)) is None or before is None or after is None:
        return False
    return (before + history.lowest) / 2 < after if after < before else after < (before + history.highest) / 2


def _next_step(
    verdict: Verdict, recipe: Recipe, model: str | None, run: Path | None, settings: dict[str, Any]
) -> list[object]:
    """The reason, the subcommand, and its further flags. `settings` are training's, and the verdict's `limit`."""
    verify = ["verify", *(["--model", model] if model else []), "--output_dir", f"verdict-{verdict.name[:8] or 'new'}"]
    saved = layout.list_checkpoints(run) if run else []
    manifest = (checkpoints.read_manifest(saved[0]) if saved else None) or {}
    landing, main_skill = Landing(), MainSkill()
    landing.load_state_dict(manifest.get("landing", {}))
    main_skill.load_state_dict(manifest.get("main_skill", {}))
    anew = ["train", "--output_dir", f"{run or 'out'}-2"]
    falls = [fall for fall in verdict.falls if fall.verdict == "fail"]
    if main_skill.has_collapsed or not all(_is_small(fall, verdict, main_skill) for fall in falls):
        return ["train anew and more gently", *anew, "--learning_rate", f"{settings['learning_rate'] / 5:g}"]
    unmet = [result for result in verdict.results if result.verdict != "pass"]
    if falls and not unmet:
        return ["add the floor that is named above, if that fall is acceptable, and", *verify]
    if not any((result.gap or 0) > 0 for result in unmet):
        if unmet and all(result.doubt in (IN_THE_NOISE, NOISY_START) and result.more_rows for result in unmet):
            if settings["limit"]:
                return ["verify on all of the rows", *verify]
            rows = 2 * max(result.more_rows or 0 for result in unmet)
            return [f"add {rows:,} rows to the evaluation set (twice the estimate), and", *verify]
        if not unmet or any(result.doubt not in (IN_THE_NOISE, NOISY_START) for result in unmet):
            return ["mend what is named above, and", *verify]
    if not (model or run):
        return ["train the model", "train"]
    goals = parse_goals(recipe.args.reward_goals)
    if not any(goals[result.goal].train for result in unmet):
        return ["make the rewards or the data cover what the model was not trained for, and", *anew]
    steps = landing.planned_steps or settings["max_steps"]
    longer: list[object] = ["--num_train_epochs", f"{2 * settings['num_train_epochs']:g}"]
    if steps > 0:  # landing's own steps count towards max_steps
        longer = ["--max_steps", max(steps, landing.last_step) + steps]
    if not saved:
        return ["train anew for twice as long", *anew, *longer]
    resume = ["train", "--output_dir", run, "--resume_from_checkpoint", "true"]
    if landing.is_hopeless or settings["load_best_model_at_end"] or recipe.agent.trainer != "sync":
        return ["train on for as long again", *resume, *longer]
    return ["correct the bounds by landing", *resume, "--landing_rounds", landing.most_rounds + 3]
