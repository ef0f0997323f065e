"""Builds what samples and scores for `verify`, `eval rewards` and `diagnose`."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trl import get_peft_config

from gd2po_trl.commands.wiring import agent_options, build_rewards, refusals_as_user_errors
from gd2po_trl.common import user_code
from gd2po_trl.common.credentials import redact
from gd2po_trl.common.files import digest
from gd2po_trl.data.preprocessing import Data
from gd2po_trl.evaluation.agent_rollouts import AgentRollouts
from gd2po_trl.evaluation.recipe_rollouts import RecipeRollouts
from gd2po_trl.evaluation.sampler import Sampler, policy_of, trainer_state_of
from gd2po_trl.evaluation.sampling_options import Sampling
from gd2po_trl.recipe.settings import Recipe
from gd2po_trl.trainer.episode_runner import EPISODE_FIELDS, EpisodeRunner, config_for_episodes


@contextmanager
def sampler_for(recipe: Recipe, data: Data, model: str | None, batch_size: int, is_random: bool) -> Iterator[Sampler]:
    """The sampler of `model`, or of the recipe's own. An environment may be tried on a row of `data`."""
    rewards = build_rewards(recipe)
    if not (recipe.agent.tools or recipe.agent.environment_factory):
        yield RecipeRollouts(recipe, rewards, model, batch_size, is_random)
        return
    options = agent_options(recipe)
    policy = policy_of(recipe, model)
    sampling = Sampling.of_training(recipe.args, is_random)
    # transformers takes a quantized model only with an adapter, and a new one changes nothing.
    if "quantization_config" in policy.options and not policy.adapter:
        options["peft_config"] = get_peft_config(recipe.model)
    with tempfile.TemporaryDirectory(prefix="gd2po-episodes-") as scratch:
        with refusals_as_user_errors():
            args = config_for_episodes(recipe.args, scratch, batch_size, sampling.is_random)
            runner = EpisodeRunner(policy.load(), rewards, args, data, processing_class=policy.processor, **options)
        runner.state = trainer_state_of(policy, recipe)
        has_environment = bool(recipe.agent.environment_factory)
        try:
            yield AgentRollouts(
                policy,
                sampling,
                *runner.about_rewards(),
                has_environment,
                runner.usable,
                runner.play,
                _what_decides(recipe),
            )
        finally:
            runner.end()


def _what_decides(recipe: Recipe) -> dict[str, Any]:
    """What a stored episode and its rewards depend on, apart from the model, the data and the sampling."""
    paths = sorted(set(user_code.imported_files().values()))
    files = [file for path in paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    keys = ("tools", "environment_factory", "chat_template", "reward_funcs", "reward_model_name_or_path")
    return {
        **{name: digest(redact({name: recipe.values.get(name)})) for name in keys},
        **{name: getattr(recipe.args, name) for name in EPISODE_FIELDS},
        "the code of rewards, tools or environments": digest(
            [file.read_bytes().hex() for file in files if file.is_file()]
        ),
    }
