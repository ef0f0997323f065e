"""A trainer that never trains. The commands borrow it to run a recipe's tools and environments as training does."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gd2po_trl.config import GD2POConfig, SharedConfig
from gd2po_trl.data.preprocessing import Data
from gd2po_trl.goals.goal import Range
from gd2po_trl.pipeline.prompts import Row
from gd2po_trl.rewards.scored_set import ScoredRollout
from gd2po_trl.trainer.gd2po_trainer import GD2POTrainer

# The settings on which an episode depends. Those of training, such as DeepSpeed or a push, must not come along.
EPISODE_FIELDS = (
    "max_prompt_length",
    "overlong_prompts",
    "max_completion_length",
    "max_tool_calling_iterations",
    "chat_template_kwargs",
    "vllm_structured_outputs_regex",
)
_OTHER_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "generation_kwargs", "seed", "bf16", "fp16"),
    *("use_cpu", "trust_remote_code", "reward_goals", "reward_weights", "use_vllm", "vllm_model_impl"),
    *("vllm_gpu_memory_utilization", "vllm_max_model_length", "share_prompts"),
)


def config_for_episodes(args: SharedConfig, output_dir: str, batch_size: int, is_random: bool) -> GD2POConfig:
    """A config that samples as `args` does, or greedily, and otherwise has nothing of it."""
    given: dict[str, Any] = {name: getattr(args, name) for name in (*EPISODE_FIELDS, *_OTHER_FIELDS)}
    if not is_random:
        greedy = {"temperature": 0.0} if args.use_vllm else {"do_sample": False}
        given["generation_kwargs"] = {**(args.generation_kwargs or {}), **greedy}
    return GD2POConfig(
        output_dir,
        num_generations=2,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=batch_size,
        max_steps=1,
        vllm_mode="colocate",  # a server's weights would be overwritten
        vllm_importance_sampling_correction=False,
        **given,
    )


class EpisodeRunner(GD2POTrainer):
    """Its `train_dataset` only shows the environments what a row looks like."""

    _announces_estimator = False

    def about_rewards(self) -> tuple[dict[str, Any], Callable[[], dict[str, Range | None]], dict[str, bool]]:
        """The rewards by name, a function that gives their ranges, and the scorer's record of which return `bool`."""
        return self._named_rewards, self._reward_ranges, self._scorer.returns_bool

    def usable(self, dataset: Data, label: str) -> Data:
        return self._checked_set(dataset, label)

    def play(self, rows: Sequence[Row]) -> Iterator[ScoredRollout]:
        """Yield one scored episode for each row."""
        return self._roll_out(rows, samples=1)
