"""Builds a recipe's rewards and trainer."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trl import get_peft_config, get_quantization_config

from gd2po_trl.common import user_code
from gd2po_trl.common.messages import UserError, first_line, safe_cause
from gd2po_trl.common.optional_packages import install_advice
from gd2po_trl.common.pretrained import hub_options, load_processor
from gd2po_trl.config import AsyncGD2POConfig
from gd2po_trl.data.preprocessing import Data
from gd2po_trl.recipe.reward_entries import RewardEntry, load_rewards
from gd2po_trl.recipe.settings import Recipe
from gd2po_trl.rewards.text import RewardFunc
from gd2po_trl.trainer import GD2POTrainer
from gd2po_trl.trainer.adapters.transformers_trainer import TrainerAdapter
from gd2po_trl.trainer.preflight import require_for_rewards


def build_rewards(recipe: Recipe) -> list[RewardFunc]:
    """Import and build the rewards that a recipe names."""
    first = None
    if name := recipe.rewards.reward_model_name_or_path:  # TRL's key, so with the options that TRL gives it
        loading = recipe.model_init_kwargs
        args = recipe.args
        options = {"input_format": "trl", "chat_template_kwargs": args.chat_template_kwargs, "dtype": loading["dtype"]}
        options |= {"token": loading.get("token"), "trust_remote_code": args.trust_remote_code}
        first = RewardEntry(model=name, args=options)
    rewards = load_rewards(recipe.rewards.reward_funcs, first, recipe.folder)
    require_for_rewards(rewards)
    return rewards


def build_trainer(recipe: Recipe, training: Data | None, evaluation: dict[str, Data]) -> TrainerAdapter:
    """Build the trainer that a recipe describes, with its model and rewards."""
    rewards = build_rewards(recipe)
    recipe.args.model_init_kwargs = recipe.model_init_kwargs
    # A lone set without a name of the user's keeps TRL's metric names.
    is_named = recipe.data.eval_datasets and evaluation
    with refusals_as_user_errors():
        given = (recipe.model.model_name_or_path, rewards, recipe.args, training)
        options = {
            "peft_config": get_peft_config(recipe.model),
            "processing_class": _with_chat_template(recipe) if recipe.agent.chat_template else None,
            **agent_options(recipe),
        }
        if isinstance(recipe.args, AsyncGD2POConfig):
            from gd2po_trl.trainer.asynchronous.async_trainer import AsyncGD2POTrainer

            return AsyncGD2POTrainer(*given, **options)
        held_out = evaluation if is_named else evaluation.get("test")
        return GD2POTrainer(*given, held_out, quantization_config=get_quantization_config(recipe.model), **options)


def agent_options(recipe: Recipe) -> dict[str, Any]:
    """Import a recipe's tools and environments, as a trainer's keywords."""
    return {
        "tools": [user_code.find(tool, recipe.folder, "tool") for tool in recipe.agent.tools or []] or None,
        "environment_factory": _environments(recipe.agent.environment_factory, recipe.folder),
    }


@contextmanager
def refusals_as_user_errors() -> Iterator[None]:
    """Around building a trainer: these are the errors with which TRL and PEFT refuse a setting."""
    try:
        yield
    except UserError:
        raise
    except (ValueError, OSError, ImportError, NotImplementedError) as error:
        raise UserError(install_advice(error) or first_line(error)) from safe_cause(error)


def _with_chat_template(recipe: Recipe) -> Any:
    where = hub_options(recipe.model_init_kwargs, recipe.args.trust_remote_code)
    processor = load_processor(recipe.model.model_name_or_path, truncation_side="left", padding_side="left", **where)
    processor.chat_template = getattr(processor, "tokenizer", processor).chat_template = recipe.agent.chat_template
    return processor


def _environments(given: str | dict[str, str] | None, folder: Path) -> Any:
    if isinstance(given, dict):
        return {name: user_code.find(source, folder, "environment") for name, source in given.items()}
    return user_code.find(given, folder, "environment") if given else None
