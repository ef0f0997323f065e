"""The name of every file in a run's folder, in its checkpoints and in an evaluation's folder."""

import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from gd2po_trl.recipe.files import SAVED_RECIPE

# In a run's folder.
TRAINER_STATE = "trainer_state.json"
SETTINGS = "gd2po_settings.json"
FINISHED = "gd2po_finished.json"
CURVES = "curves.png"
MODEL_CARD = "README.md"
VERDICT = "verdict.json"  # also in the folder of `gd2po verify`, as is the next
VERDICT_PAGE = "verdict.html"
LOCK = ".gd2po.lock"
EARLIER_RUNS = "earlier_runs"
ADAPTER = "adapter"  # beside a merged model
COMPLETION_TABLES = "completions"
TRAINING_TABLES = "completions_*.parquet"
EVALUATION_TABLES = f"{COMPLETION_TABLES}/eval_*.parquet"
HELD_OUT = "held_out"
QUESTION = "gd2po_question.json"  # what a verdict on the run must be about. Also in the folder of `gd2po verify`
TRAINED_ON = "gd2po_trained_on.json"
VERDICTS = "gd2po_verdicts"  # a folder with a file for each verdict that the run has had
KEPT_WEIGHTS = "gd2po_landing_*.safetensors"  # the trained weights at a step that a run in progress may go back to
RECORDS = (TRAINER_STATE, f"{COMPLETION_TABLES}/{TRAINING_TABLES}", f"{HELD_OUT}/*.json")
ABOUT_THE_MODEL = (SAVED_RECIPE, SETTINGS, MODEL_CARD, CURVES, VERDICT, VERDICT_PAGE)

# Of a saved model, in a run's folder or a checkpoint.
TRAINING_ARGS = "training_args.bin"
ADAPTER_CONFIG = "adapter_config.json"
MODEL_CONFIGS = ("config.json", "generation_config.json")
SHARD_INDEX = "model.safetensors.index.json"
SHARDS = "model-*-of-*.safetensors"
WEIGHTS = (
    "model.safetensors",
    SHARD_INDEX,
    SHARDS,
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_model.bin",
)
TOKENIZER = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "tiktoken.model",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
BESIDE_WEIGHTS = (*MODEL_CONFIGS, ADAPTER_CONFIG, TRAINING_ARGS, *TOKENIZER, "ref", ADAPTER)

# In a checkpoint: our own files, and what transformers, DeepSpeed and FSDP write for a resume.
MANIFEST = "gd2po_checkpoint.json"
START = "gd2po_start.json"  # also in the run's folder
ROLLOUTS = "gd2po_rollouts_*.pt"
SCHEDULER = "scheduler.pt"
DEEPSPEED_WEIGHTS = ("latest", "global_step*/*model_states.pt")
FSDP_WEIGHTS = ("pytorch_model_fsdp.bin", "pytorch_model_fsdp_0/.metadata")
OPTIMIZER = ("optimizer.pt", "optimizer.bin", "optimizer_0/.metadata", "global_step*/*optim_states.pt")
NOT_IN_MODEL_ONLY = ("optimizer*", "optimizer_0/*", SCHEDULER, "rng_state*", "global_step*/*")
RANDOM_STATE = "rng_state.pth"
RANDOM_STATES = "rng_state_*.pth"  # one for each process
_REFERENCE = "gd2po_reference_*.pt"
_TRAINING_STATE = (
    *OPTIMIZER,
    *FSDP_WEIGHTS,
    SCHEDULER,
    RANDOM_STATE,
    RANDOM_STATES,
    _REFERENCE,
    START,
    "scaler.pt",
    "latest",
    "global_step*/*.pt",
    "optimizer_0/*.distcp",
    "pytorch_model_fsdp_0/*.distcp",
    "ref/adapter_model.safetensors",
    "ref/adapter_config.json",
    "default/adapter_model.safetensors",
    "default/adapter_config.json",
    "entropy_ctrl_state.json",
    "rollout_state.json",
)

# In an evaluation's folder.
METRICS = "metrics.json"
GENERATION = "generation.json"
SCORES = "scores.json"
SCORE_LINES = "scores.jsonl"  # the same for users' scripts, with a line for each completion
COMPLETIONS = "completions.jsonl"
START_EVALUATION = "start"  # a folder: the evaluation of the model before training, beside a verdict

MERGED = "gd2po_merged.json"  # in the folder of `gd2po merge`
API_BANK = "API-Bank"  # the name of that evaluation's one set
UNNAMED_SET = "test"  # what an evaluation set without a name is called

_CHECKPOINT = "checkpoint-"


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / f"{_CHECKPOINT}{step}"


def is_checkpoint(folder: Path) -> bool:
    return bool(re.fullmatch(rf"{_CHECKPOINT}\d+", folder.name))


def step_of(checkpoint: Path) -> int:
    """The step in a checkpoint folder's name."""
    return int(checkpoint.name.removeprefix(_CHECKPOINT))


def best_step(best_model_checkpoint: object) -> int | None:
    """The step in a trainer state's `best_model_checkpoint`, which may be None or a path of another system."""
    match = re.search(rf"{_CHECKPOINT}(\d+)$", str(best_model_checkpoint))
    return int(match[1]) if match else None


def list_checkpoints(run: Path) -> list[Path]:
    """The checkpoint folders of a run, the newest first."""
    found = (path for path in run.glob(f"{_CHECKPOINT}*") if is_checkpoint(path) and path.is_dir())
    return sorted(found, key=step_of, reverse=True)


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """The files and folders in `folder` that match any of the glob patterns, sorted."""
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def weight_files(folder: Path) -> list[Path]:
    return [path for path in matching(folder, WEIGHTS) if path.is_file()]


def model_files(folder: Path) -> list[Path]:
    """The weights, configs and tokenizer of a saved model, and those of the adapter beside a merged one."""
    paths = (path for place in (folder, folder / ADAPTER) for path in matching(place, (*WEIGHTS, *BESIDE_WEIGHTS)))
    return [path for path in paths if path.is_file()]


def training_state_files(checkpoint: Path) -> list[Path]:
    """The files that a resume needs beside the weights: optimizer, scheduler, random state and reference model."""
    return [path for path in matching(checkpoint, _TRAINING_STATE) if path.is_file()]


def rollouts_file(checkpoint: Path, process: int) -> Path:
    """The file with the rollouts that a process had sampled and not yet used up."""
    return checkpoint / ROLLOUTS.replace("*", str(process))


def reference_file(checkpoint: Path, process: int) -> Path:
    """The file with a process's copy of the reference model."""
    return checkpoint / _REFERENCE.replace("*", str(process))


def completions_file(run: Path, step: int, evaluation: str | None = None) -> Path:
    """The completions table of a training step, or of the evaluation whose metrics have the prefix `evaluation`."""
    name = "completions" if evaluation is None else "_".join(filter(None, ["eval", set_name(evaluation)]))
    return run / COMPLETION_TABLES / f"{quote(name, safe='')}_{step:05d}.parquet"


def training_tables(folder: Path) -> list[Path]:
    """The completions tables of training steps that lie in `folder`, the oldest first."""
    return sorted(folder.glob(TRAINING_TABLES), key=lambda path: (len(path.name), path.name))


def has_eval_table(folder: Path, step: int) -> bool:
    """Whether the evaluation at `step` has a completions table of its own in `folder`."""
    return any(folder.glob(f"eval_*{step:05d}.parquet"))


def scores_file(prefix: str, step: int, number: int) -> str:
    """Within a run, the held-out scores of the `number`th evaluation at `step` whose metrics have `prefix`."""
    return f"{HELD_OUT}/{quote(prefix, safe='')}_{step:05d}{f'.{number}' * (number > 1)}.json"


def verdict_scores_file(run: Path, name: str) -> Path:
    """The held-out scores behind the run's verdict, on the set `name`."""
    return run / HELD_OUT / f"verdict_{quote(name, safe='')}.json"


def set_name(prefix: str) -> str:
    """The evaluation set in a prefix of metrics: "gsm8k" in "eval_gsm8k", and "" in "eval"."""
    return prefix.removeprefix("eval").removeprefix("_")
