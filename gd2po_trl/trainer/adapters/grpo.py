"""All that `GD2POTrainer` needs of the private methods and state of TRL's `GRPOTrainer`."""

import copy
import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from datasets import IterableDataset
from torch import Tensor
from transformers import GenerationConfig, Trainer, set_seed
from trl import GRPOTrainer

from gd2po_trl.common.messages import RewardError, UserError, excerpt, logger
from gd2po_trl.common.rows import continuing_prefills, has_prefill
from gd2po_trl.common.scoped import replaced
from gd2po_trl.config import completion_budget, landing_rounds
from gd2po_trl.data.preprocessing import Row, WholeStream, prompt_identity
from gd2po_trl.data.tokens import PromptLimit, Stops, for_vllm, refuse_prefills_beside, stop_strings
from gd2po_trl.evaluation.key import generation_settings
from gd2po_trl.evaluation.metrics import goal_metrics
from gd2po_trl.evaluation.scores import Rollout, RowId
from gd2po_trl.evaluation.with_transformers import Sampling
from gd2po_trl.goals.goal import Range
from gd2po_trl.goals.landing import Landing
from gd2po_trl.goals.slices import SliceReader
from gd2po_trl.packing.batches import Batch
from gd2po_trl.pipeline.advantage_pipeline import BatchContext, BatchResult
from gd2po_trl.pipeline.metrics import RowMeans, failure_rows, of_rewards, with_failures
from gd2po_trl.pipeline.refill import Refilled, Refiller, Round
from gd2po_trl.reporting import wandb_run
from gd2po_trl.reporting.history import logged_bounds
from gd2po_trl.rewards.checks import TRAINING_DATA, outside_training, training_gates
from gd2po_trl.rewards.environments import EnvironmentKind
from gd2po_trl.rewards.scorer import RewardStandIns, ScoredBatch, Scorer
from gd2po_trl.rewards.text import Completion, Prompt, transcript
from gd2po_trl.runs.policy import Policy
from gd2po_trl.shipping.saving import load_beside_the_trained_model
from gd2po_trl.trainer.adapters.transformers_trainer import TrainerAdapter
from gd2po_trl.trainer.checkpoints import exact_resume
from gd2po_trl.trainer.checkpoints.run_settings import BATCH_FIELDS, Resumed
from gd2po_trl.trainer.completions_table import adding_rows, print_rows, writing_table
from gd2po_trl.trainer.evaluations import EvaluatedBatch, scores_of
from gd2po_trl.trainer.interpolation import discard_weights
from gd2po_trl.trainer.preflight import check_adapter_can_be_served
from gd2po_trl.trainer.update.passes import Pass, Passes
from gd2po_trl.trainer.update.speed_ups import (
    SpeedUps,
    TrainingSetup,
    check_torch_version,
    reshard,
    score_in_packed_passes,
)

# What a micro-step changes in a trainer, besides its gradients.
_COUNTERS = ("_step", "_buffered_inputs", "entropy_coef", "_last_world_entropy")
# A subclass that overrides one of these expects TRL's own micro-batches.
_UPDATE_HOOKS = (
    "compute_loss",
    "_compute_loss",
    "training_step",
    "_prepare_inputs",
    "_get_per_token_logps_and_entropies",
)
# And one that overrides one of these has a part in a verdict, which the saved model lacks.
_SAMPLING_HOOKS = (
    "_generate_and_score_completions",
    "_tokenize_prompts",
    "_generate",
    "_generate_single_turn",
    "_calculate_rewards",
)
_OWN_MODULES = ("gd2po_trl.", "trl.trainer.grpo_trainer", "transformers.trainer")


class _Rollout(NamedTuple):
    """One rollout of a refill round, with all that TRL needs to put it in a batch on any process."""

    row: Row
    generated: list[Any]  # its share of the first six results of `_generate`
    images: list[Any] | None
    logged: dict[str, Any]  # by the rewards, for the completions table


class _RoundIsScored(BaseException):
    """Ends TRL's method once it has the rewards. No `except Exception` of a subclass may catch it."""


class _FinishedEnvironment:
    def reset(self, **_: Any) -> None:
        """The episodes are over, and the prompts hold their observations."""


class GRPOAdapter(TrainerAdapter, GRPOTrainer):
    """Overrides TRL's hooks, and hands each over to `GD2POTrainer` or one of its parts in plain values."""

    _tag_names = ["trl", "grpo", "gd2po"]  # noqa: RUF012
    # Set by `GD2POTrainer`.
    _prompt_limit: PromptLimit
    _has_environment: bool
    _scorer: Scorer
    _slice_reader: SliceReader
    _has_own_scoring = False
    _samples_training_data = False  # for `start` or for a probe
    _stand_in: Any = None  # a saved model that generates in place of the trained one

    def _attach_grpo_parts(self) -> None:
        check_torch_version(self._dist.fsdp_version)
        if self.use_vllm:
            self.vllm_generation.generation_kwargs = for_vllm(self.vllm_generation.generation_kwargs)
            if self.vllm_generation.lora_sync:
                check_adapter_can_be_served(self.model.active_peft_config)
        if self._stops.strings and self.mask_truncated_completions:
            raise UserError(
                "mask_truncated_completions cannot work with stop_strings: TRL takes every reply without an end token "
                "for cut off, so those that stop at a string would never be trained on. Leave one of the two out."
            )
        if self._tp_size > 1 and self.args.refill_rounds:
            raise UserError("refill_rounds cannot work with tensor parallelism: it gives each process its own prompts.")
        self._refiller = Refiller(self.args, self._pipeline)
        self._refilled: Refilled | None = None  # while TRL makes a batch of it
        self._speed_ups = SpeedUps(self._training_setup)
        self._passes = Passes(self.accelerator, self._speed_ups)
        self._train_sampler: Any = None  # streamed data has none
        self._rewind: Callable[[], None] | None = None  # to the end of the last step
        self._position = exact_resume.DataPosition(self._step_ends_the_epoch)
        self._owed_evaluation = exact_resume.OwedEvaluation(self._make_up_evaluation)
        self.add_callback(self._position)
        self.add_callback(self._owed_evaluation)
        self._row_means: dict[str, RowMeans] = defaultdict(RowMeans)  # by mode, since its last log entry
        self._unlogged_calls: list[list[ScoredBatch]] = []  # by process, until a subclass has had its say
        self._charts = wandb_run.Charts(self.args)
        self._empty_logs = copy.deepcopy(self._logs)
        self._evaluation_prefix: str | None = None  # while an evaluation runs
        self._evaluated: list[EvaluatedBatch] = []  # of the set that is being evaluated
        self._held_out_keys: list[str] = []  # of this process's rows in an evaluation's batch
        stateful = self._pipeline.stateful_parts
        stateful.update(reward_failures=self._scorer.failures, refill=self._refiller, data_position=self._position)
        self._attach_parts({**stateful, "owes_an_evaluation": self._owed_evaluation})

    def _make_batch(self, rows: list[Row], refill_pool: ScoredBatch | None) -> Batch:
        raise NotImplementedError

    def _land(self) -> None:
        raise NotImplementedError

    def _guard_main_skill(self) -> None:
        raise NotImplementedError

    def _with_broken_prompts(self, rows: list[Row], first: int) -> list[Row]:
        raise NotImplementedError

    def _check_new_ranges(self) -> None:
        raise NotImplementedError

    # Sampling and scoring.

    def _generate_and_score_completions(self, inputs: list[Row]) -> Batch:
        with adding_rows(self._logs, len(inputs) * self.accelerator.num_processes):
            if self._refilled is None:
                return self._make_batch(inputs, None)
            # A subclass may have changed the prompts again, but these are the ones that were sampled.
            return self._make_batch([each.row for each in self._refilled.rollouts], self._refilled.sampled)

    def _sample_and_score(self, rows: list[Row]) -> tuple[Batch, ScoredBatch]:
        """Run TRL's method. Returns its batch for this process, and the rewards of all processes that it has used."""
        scored: list[ScoredBatch] = []
        with self._watching_the_rewards(lambda batch, *_: scored.append(batch)):
            return super()._generate_and_score_completions(rows), scored[-1]

    def _watching_the_rewards(self, receive: Callable[..., None], **stand_ins: Any) -> AbstractContextManager[None]:
        """Around TRL's method, which keeps its rewards to itself.

        `receive` gets their `ScoredBatch`, and this process's rows, prompts and results of `_generate`. A subclass's
        `_calculate_rewards` may itself generate or ask for log-probabilities, so it does not see the `stand_ins`.
        """
        methods = {name: getattr(self, name) for name in ("_generate", *stand_ins)}
        calculate_rewards = self._calculate_rewards
        generated: list[Any] = []

        def generate(*args: Any, **kwargs: Any) -> Any:
            generated[:] = methods["_generate"](*args, **kwargs)
            return tuple(generated)

        def score(inputs: list[Row], prompts: list[Prompt], *args: Any, **kwargs: Any) -> Tensor:
            with replaced(self, **methods):
                scored = self._as_scored_batch(inputs, generated, calculate_rewards(inputs, prompts, *args, **kwargs))
            receive(scored, inputs, prompts, generated)
            return scored.rewards.float().to(self.accelerator.device)

        return replaced(self, _generate=generate, _calculate_rewards=score, **stand_ins)

    def _as_scored_batch(self, inputs: list[Row], generated: list[Any], rewards: object) -> ScoredBatch:
        """Join this process's rows and results of `_generate` with the others', and check the `rewards` of all."""
        _, completion_ids, tool_masks, *_ = generated
        ends = (*self.eos_token_ids, self._tokenizer.pad_token_id)
        own = [
            (row.get("data_source"), len(ids) if mask is None else int(sum(mask)), not ids or ids[-1] not in ends)
            for row, ids, mask in zip(inputs, completion_ids, tool_masks or [None] * len(inputs), strict=True)
        ]
        sources, lengths, is_truncated = zip(*gather_object(own), strict=True)
        masked = [row for row, flag in enumerate(is_truncated) if flag and self.mask_truncated_completions]
        cells = gather_object([self._slice_reader.cells(row) for row in inputs]) if self._slice_reader.columns else []
        try:
            data = "training data" if self.model.training else "data that is being sampled"
            slices = self._slice_reader.read(cells, data, is_whole=False)
            if not isinstance(rewards, Tensor):
                raise UserError(f"_calculate_rewards must return a tensor of rewards, not {excerpt(rewards)}.")
            values = rewards.detach().cpu().double()
            final = ScoredBatch(
                self.reward_func_names, values, torch.tensor(lengths), list(sources), masked=masked, slices=slices
            )
        except UserError:
            self._scorer.has_failed = True  # on every process, since all have the same rewards
            raise
        for of_processes in self._unlogged_calls:
            self._row_means[self._mode].add_calls(failure_rows(of_processes, final))
            final = with_failures(final, of_processes)
        self._unlogged_calls.clear()
        return final

    def _calculate_rewards(
        self, inputs: list[Row], prompts: list[Prompt], completions: list[Completion], completion_ids_list: list[Any]
    ) -> Tensor:
        funcs = list(self.reward_funcs)
        is_on_training_data = self.model.training or self._samples_training_data
        for place, name in enumerate(self.reward_func_names if is_on_training_data else ()):
            if isinstance(funcs[place], torch.nn.Module) and name in outside_training(self.args):
                funcs[place] = lambda prompts, **_: [None] * len(prompts)
        places = [place for place, func in enumerate(funcs) if not isinstance(func, torch.nn.Module)]  # TRL runs those
        self._scorer.use([funcs[place] for place in places], [self.reward_func_names[place] for place in places])
        when = f"step {self.state.global_step + 1}" if self.model.training else "evaluation"
        # A subclass may change the rewards, and so the rollouts that `only_if` gates out.
        is_overridden = self._has_own_scoring or any(self._overrides(["_calculate_rewards"]))
        follows_only_if = self.model.training and not is_overridden
        self._scorer.gates = training_gates(self.args, self._scorer, follows_only_if) if is_on_training_data else {}
        with closing(RewardStandIns(self._scorer, when, self.args.process_index * len(prompts))) as stand_ins:
            for index, place in enumerate(places):
                funcs[place] = stand_ins.function(index)
            with replaced(self, reward_funcs=funcs):
                rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
            batches = stand_ins.finish(self.model.training)
        self._unlogged_calls += [gather_object([scored]) for scored in batches if scored.failed]
        self._check_new_ranges()
        return rewards

    def _environment_kinds(self) -> list[EnvironmentKind]:
        return [EnvironmentKind.of_instance(name, pool[0]) for name, pool in self._environment_pool.items()]

    def _tokenize_prompts(self, prompts: list[Prompt]) -> tuple[list[list[int]], Any]:
        tokenize = super()._tokenize_prompts
        if isinstance(prompts[0], str):  # one by one, or the first would decide for all whether they get a BOS token
            return self._prompt_limit.cut([tokenize([prompt])[0][0] for prompt in prompts]), None
        processor = self.processing_class
        with ExitStack() as stack:
            if any(map(has_prefill, prompts)):  # TRL would close an unfinished assistant turn, and begin another
                refuse_prefills_beside(prompts, has_environment=self._has_environment)
                continuing = continuing_prefills(processor.apply_chat_template)
                stack.enter_context(replaced(processor, apply_chat_template=continuing))
            prompt_ids, images = tokenize(prompts)
        return self._prompt_limit.cut(prompt_ids) if images is None else prompt_ids, images

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        self._speed_ups.choose()  # its check runs the model, which must come before the resharding
        reshard(self.model)
        with self._generating_with(self._stand_in) if self._stand_in else nullcontext():
            generated = super()._generate(*args, **kwargs)
        self._scorer.decoder.note_tool_masks(completion_ids=generated[1], masks=generated[2])
        return generated

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        if self.use_vllm:
            return super()._generate_single_turn(*args, **kwargs)
        model = self.accelerator.unwrap_model(self.model_wrapped)
        stops = self._stops
        generate = partial(model.generate, tokenizer=self._tokenizer) if stops.strings else model.generate
        if not self._stand_in and (prefill := self._speed_ups.choose().prefill):
            generate = partial(prefill.generate, model, generate)
        with replaced(model, generate=generate):
            completion_ids, *others = super()._generate_single_turn(*args, **kwargs)
        return [*map(stops.until_stop, completion_ids)], *others

    @contextmanager
    def _sampling_as_shipped(self, stand_in: Policy | None = None, draw: int = 0) -> Iterator[None]:
        """Around sampling for a verdict: with the trained model or a `stand_in`, and in the precision of its files.

        Mixed precision would round a model in float32 as a merge in bfloat16 does, and so would vLLM's engine.
        """
        model = self._trained_model.model
        with ExitStack() as stack:
            stack.enter_context(self._own_random_numbers(draw))
            if stand_in:
                model = load_beside_the_trained_model(stand_in, self.args)
                stack.enter_context(replaced(self, _stand_in=model))
            elif hasattr(model, "_original_forward"):
                stack.enter_context(replaced(model, forward=model._original_forward))
            if self.use_vllm and not self._engine_can_hold(model):
                settings = generation_settings(self._question().decoding)
                self.generation_kwargs = settings | {"pad_token_id": self._tokenizer.pad_token_id}
                self.generation_config = GenerationConfig(**self.generation_kwargs, disable_compile=True)
                stack.enter_context(replaced(self, use_vllm=False))
            stack.callback(setattr, self, "_last_loaded_step", -1)  # vLLM may now hold the stand-in
            yield

    def _engine_can_hold(self, model: Any) -> bool:
        """Whether vLLM can sample `model` as it is. A rollout_func or an option of its own needs it anyway."""
        if self._stand_in and self.vllm_generation.lora_sync:  # the server keeps its base, and takes only an adapter
            return False
        dtype = model.get_input_embeddings().weight.dtype
        if self.vllm_mode == "colocate":
            is_exact = dtype == self.vllm_generation.llm.model_config.dtype
        else:
            is_exact = dtype != torch.float32  # a server does not tell its own
        options = {key: 0 for key in Sampling.of_training(self.args, is_random=True).options if key != "stop"}
        return is_exact or bool(self.rollout_func) or generation_settings(options) != options

    @contextmanager
    def _generating_with(self, model: Any) -> Iterator[None]:
        """Around TRL's `_generate`, so that it takes a whole and unwrapped `model` for the one that it trains."""
        unsharded = {"zero_stage": 0, "fsdp_version": None}
        with ExitStack() as stack:
            stack.enter_context(replaced(self, model=model, model_wrapped=model))
            stack.enter_context(replaced(self._dist, **unsharded))
            stack.enter_context(replaced(self.args, ds3_gather_for_generation=False))
            if self.use_vllm:
                stack.enter_context(replaced(self.vllm_generation, model=model, _weight_metadata=None))
                stack.enter_context(replaced(self.vllm_generation._dist, **unsharded))
            yield

    @property
    def _args_in_effect(self) -> Any:
        """The config, with the sampling that TRL really uses, which a callback may have changed."""
        args = copy.copy(self.args)
        source = self.vllm_generation if args.use_vllm else self.generation_config
        for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty"):
            setattr(args, name, getattr(source, name, getattr(args, name)))
        args.max_completion_length = source.max_completion_length if args.use_vllm else source.max_new_tokens
        return args

    @property
    def _stops(self) -> Stops:
        models_own = None if self.use_vllm else self.model.generation_config.stop_strings
        return Stops(self._tokenizer, self.eos_token_ids, stop_strings(self.args.generation_kwargs, models_own))

    # The result of a batch.

    def _batch_context(self) -> BatchContext:
        is_training = self.model.training
        group_size = self.num_generations if is_training else self.num_generations_eval
        return BatchContext(group_size, self.state.global_step, self.reward_weights, is_training, self.state.max_steps)

    def _replace_advantages(self, batch: Batch, advantages: Tensor) -> None:
        """Put the (N,) advantages of all processes in place of TRL's, in `batch` and in the completions table."""
        own = advantages.reshape(self.accelerator.num_processes, -1)[self.accelerator.process_index]
        batch["advantages"] = own.to(batch["advantages"].dtype).to(batch["advantages"].device)
        logged = self._logs["advantages"]
        for _ in range(min(len(logged), len(advantages))):
            logged.pop()
        logged.extend(advantages.tolist())

    def _log_batch_result(self, result: BatchResult, replaces_reward_metrics: bool) -> None:
        if replaces_reward_metrics:
            for name, value in result.reward_metrics.items():
                self._metrics[self._mode][name][-1] = value
        self._append_metrics(result.metrics)
        self._row_means[self._mode].add(result.per_row, len(result.per_row["reward"]))
        for name, values in result.columns.items():
            self._logs["extra"][name].extend(values)
        self._charts.latest[self._mode] = result.conflicts

    def _training_rows(self, rows: list[Row]) -> list[Row]:
        """This process's rows of a training batch, as landing changes them, noted before a subclass edits any."""
        rows = self._with_broken_prompts(rows, self.args.process_index // self._tp_size * len(rows))
        own = [prompt_identity(row, self._has_environment) for row in rows[:: self.num_generations]]
        self.evaluations.trained_on.update(gather_object(own))
        return rows

    def _note_for_the_update(self, batch: Batch, rollouts_sampled: int) -> None:
        mean_length = self._metrics["train"]["completions/mean_length"][-1]
        self._passes.note_generation_batch(batch, round(mean_length * rollouts_sampled))

    # Refill. TRL samples, scores and assembles a batch in one method, with no seam between those stages, and it is
    # too long to copy. So each round runs that method up to the rewards, and a last call replays the selected rollouts.
    # Both go through a subclass's override of the method, which may change the prompts or the batch.

    def _sample_round(self, rows: list[Row]) -> Round:
        """Sample and score one rollout for each of this process's `rows`, and make no batch of them yet."""
        if self.model.training:
            rows = self._training_rows(rows)
        self._speed_ups.choose()  # while no method is replaced
        metrics: dict[str, list[float]] = defaultdict(list)
        rounds: list[Round] = []

        def end_round(scored: ScoredBatch, inputs: list[Row], prompts: list[Prompt], generated: list[Any]) -> None:
            rollouts = _split_rollouts(inputs, prompts, generated, self._pending_extra_logs, self._slice_reader)
            rounds.append(Round([*rollouts], scored, {name: values[-1] for name, values in metrics.items()}))
            self._pending_extra_logs.clear()
            raise _RoundIsScored

        with (
            # The old policy's and the reference's passes wait for the rollouts that are selected.
            self._watching_the_rewards(end_round, _get_per_token_logps_and_entropies=lambda *_, **__: (None,) * 3),
            replaced(self, _metrics={self._mode: metrics}),
            suppress(_RoundIsScored),
        ):
            self._generate_and_score_completions(rows)
        return rounds[0]

    def _replaying(self, refilled: Refilled) -> AbstractContextManager[None]:
        """Around TRL's method, so that it makes its batch as if it had sampled just the selected rollouts."""
        rollouts: list[_Rollout] = refilled.rollouts

        def as_scored(*_: Any, **__: Any) -> Tensor:
            for name in dict.fromkeys(name for each in rollouts for name in each.logged):
                self._pending_extra_logs[name] = [each.logged.get(name) for each in rollouts]
            return refilled.rewards.float().to(self.accelerator.device)

        self._metrics["train"].pop("num_tokens", None)  # a running total, of which TRL logs only the latest
        self._append_metrics(refilled.metrics)
        stand_ins: dict[str, Any] = {
            "_generate": lambda *_, **__: _join_rollouts(rollouts),
            "_calculate_rewards": as_scored,
        }
        if self._has_environment:
            stand_ins["environment_factories"] = dict.fromkeys(self.environment_factories, _FinishedEnvironment)
            stand_ins["_environment_pool"] = defaultdict(list)
            stand_ins["environments"] = self.environments
        return replaced(self, _refilled=refilled, **stand_ins)

    # The update.

    def _training_setup(self) -> TrainingSetup:
        return TrainingSetup(
            args=self.args,
            accelerator=self.accelerator,
            model=self.model,
            loss_type=self.loss_type,
            beta=self.beta,
            top_entropy_quantile=self.top_entropy_quantile,
            pad_to_multiple_of=self.pad_to_multiple_of,
            has_entropy_bonus=self._entropy_bonus_enabled,
            has_aux_loss=self.aux_loss_enabled,
            has_rollout_func=self.rollout_func is not None,
            reads_images=self._is_vlm,
            generates_sharded=self.is_fsdp_enabled or (self._dist.is_zero3 and not self.args.ds3_gather_for_generation),
            splits_rows=not self.get_tp_size() == self.get_cp_size() == self.get_sp_size() == 1,
            update_override=next((f"{who} overrides {name}" for who, name, _ in self._overrides(_UPDATE_HOOKS)), None),
        )

    def _overrides(self, names: Iterable[str]) -> Iterator[tuple[str, str, Any]]:
        """Yield who has replaced one of these methods, with its name and the replacement."""
        for name in names:
            for owner in (self, *type(self).__mro__):
                module = getattr(vars(owner).get(name), "__module__", None) or ""
                if name in vars(owner) and not module.startswith(_OWN_MODULES):
                    yield getattr(owner, "__name__", "this trainer"), name, vars(owner)[name]

    @property
    def _sampling_overrides(self) -> dict[str, Any]:
        return {f"override of {name}": method for _, name, method in self._overrides(_SAMPLING_HOOKS)}

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any) -> Tensor:
        if self._landing.corrected is not None:  # the schedule has ended
            for group in self.optimizer.param_groups:
                group["lr"] = self._landing.rate_factor * group.get("initial_lr", self.args.learning_rate)
        with self._passes.micro_step():
            loss = super().training_step(model, inputs, num_items_in_batch)
        if self.accelerator.sync_gradients:
            self._append_metrics(self._passes.end_optimizer_step())
        return loss

    def _prepare_inputs(self, generation_batch: Any) -> Batch:
        if not self.model.training:
            self._held_out_keys = [RowId.of(row, True).key for row in generation_batch]  # before a subclass edits them
            return super()._prepare_inputs(generation_batch)
        if self._buffered_inputs and self._step % (self.args.steps_per_generation * self.num_iterations):
            super()._prepare_inputs(generation_batch)  # inside a generation batch, so nothing is sampled
        elif self.args.refill_rounds:  # the data loader then only sets the pace, since it cannot give more prompts
            context = self._batch_context()
            refilled = self._refiller.fill(self.train_dataset, self._get_train_sampler, self._sample_round, context)
            with self._replaying(refilled):
                super()._prepare_inputs(refilled.rows)
        else:
            super()._prepare_inputs(self._training_rows(generation_batch))
        self._buffered_inputs: list[Batch] = self._passes.regrouped(self._buffered_inputs)
        slot = self._step % self.args.steps_per_generation
        if self._passes.until_backward_ends is None:  # not called by `training_step`, so no later call runs a pass
            return self._buffered_inputs[slot]
        return self._passes.next_rows(self._buffered_inputs, slot, self.current_gradient_accumulation_steps)

    def compute_loss(self, model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        due = self._passes.take_due()
        if due is None:
            return super().compute_loss(model, inputs, *args, **kwargs)
        if not due:
            return torch.zeros((), device=self.args.device)
        *extra, current = due
        extra_loss = sum(self._run_extra_pass(model, each) for each in extra)
        size = len(self._buffered_inputs[0]["advantages"])
        with self._passes.running(current, size), ExitStack() as stack:
            if not any(current.row_counts):  # a placeholder measures nothing
                stack.enter_context(replaced(self, _metrics={"train": defaultdict(list)}))
            if self.aux_loss_enabled and (count := len(current.rows["advantages"]) // size) != 1:
                # TRL gets the mean of the micro-batches' auxiliary losses, which it logs, and must add their sum.
                coefficient = self.router_aux_loss_coef * count / current.scale
                stack.enter_context(replaced(self, router_aux_loss_coef=coefficient))
            return super().compute_loss(model, inputs, *args, **kwargs) * current.scale + extra_loss

    def _run_extra_pass(self, model: torch.nn.Module, extra: Pass) -> Tensor:
        """Forward and backward, without TRL's counting of micro-steps."""
        with self._passes.extra_micro_step(extra), replaced(self, _prepare_inputs=lambda rows: rows):
            return Trainer.training_step(self, model, extra.rows)

    def _get_per_token_logps_and_entropies(
        self,
        model: torch.nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        given = (model, input_ids, attention_mask, logits_to_keep, batch_size)
        speed_ups = self._speed_ups
        in_update = torch.is_grad_enabled()
        leaves_to_trl = speed_ups.leaves_to_trl if in_update else speed_ups.any_process_leaves_to_trl
        with ExitStack() as this_call:
            # Activation checkpointing runs the layers again in the backward pass, so the packed attention has to stay
            # until that ends, and only `training_step` tells when it does.
            scope = self._passes.until_backward_ends if in_update else this_call
            if scope is None or not speed_ups.choose().share or leaves_to_trl(kwargs, input_ids.size(1)):
                return super()._get_per_token_logps_and_entropies(*given, **kwargs)
            aux_rows = (self._passes.micro_batch_size or len(input_ids)) if kwargs.get("compute_aux_loss") else None
            scores = score_in_packed_passes(speed_ups, *given, kwargs.get("sampling_mask"), aux_rows, scope)
        if in_update:
            self._passes.note_spared(scores.tokens_spared)
        return scores.log_probs, scores.entropies if kwargs.get("compute_entropy") else None, scores.aux_loss

    # The start and the end of a run, and exact resumption.

    @contextmanager
    def _around_training(self) -> Iterator[None]:
        self._has_own_scoring = "_calculate_rewards" in vars(self)  # as a script may assign it
        self._speed_ups.forget()  # training may patch the model, and a method may have been set since an evaluation
        self._passes = Passes(self.accelerator, self._speed_ups)
        try:
            yield
            if self.args.should_save:
                discard_weights(Path(self.args.output_dir))
        except (RewardError, UserError):
            if self._scorer.has_failed:
                self._save_last_step()
            raise
        except KeyboardInterrupt:
            if (step := self._checkpointer.saved_step) is not None:
                logger.warning(f"Interrupted. resume_from_checkpoint: true goes on from step {step}.")
            raise
        finally:
            self._scorer.has_failed = False
            self._scorer.end_workers()

    def end(self) -> None:
        if self.use_vllm and self.vllm_mode == "colocate":  # it cannot shut down once the process groups are gone
            self.vllm_generation.llm.llm_engine.engine_core.shutdown()
        super().end()

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataset, IterableDataset) and self.accelerator.num_processes > 1:
            dataset = WholeStream(dataset)
        return super()._get_dataloader(dataset, *args, **kwargs)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        self._train_sampler = super()._get_train_sampler(*args, **kwargs)
        return self._train_sampler

    def _start_run(self, resumed: Resumed | None, max_steps: int, position: tuple[int, int]) -> tuple[int, int]:
        self._rewind = None
        goals = self._pipeline.controller.goals
        self._landing.start(max_steps, landing_rounds(self.args) * any(goal.bounds for goal in goals.values()), goals)
        self.state.max_steps = max(max_steps, self._landing.last_step if self._landing.is_open else 0)
        self.state.num_train_epochs = self._planned_epochs
        if resumed is None:
            return position
        if self.args.sync_ref_model:
            exact_resume.load_reference(self.ref_model, resumed.folder, self.args.process_index)
        if stored := exact_resume.load_batch(self.args, resumed, self.state.global_step):
            # TRL recomputes `_step` only while `_buffered_inputs` is None, so an empty list keeps ours.
            self._step, self._buffered_inputs = stored
        if resumed.has_another_measure:
            self.evaluations.rank_checkpoints_anew(self.state, self.reward_weights)

        is_as_it_was = not (self.args.ignore_data_skip or resumed.changed & set(BATCH_FIELDS))
        is_stream = isinstance(self.train_dataset, IterableDataset)  # in which transformers cannot tell the place
        if not (is_stream and is_as_it_was and "data_position" in resumed.manifest):
            self._position.move_to(*position)
        if self._train_sampler is not None:  # transformers does not reach it in the resumed loader of several processes
            self._train_sampler.set_epoch(position[0])
        return self._position.epochs_done, self._position.batches_done

    # Landing. Its rounds are further steps of transformers' own loop, so they stop and resume like any others.

    @property
    def _landing(self) -> Landing:
        return self._pipeline.controller.landing

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> Any:
        self._planned_epochs, *others = super().set_initial_training_values(*args, **kwargs)
        return sys.maxsize if landing_rounds(self.args) else self._planned_epochs, *others  # max_steps ends the loop

    @property
    def _is_probe_due(self) -> bool:
        return self._landing.is_open and self.state.global_step >= self.state.max_steps

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self._is_probe_due:  # a run that is resumed from its last step
            self._probe()
        if not self.control.should_training_stop:
            super()._run_epoch(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self._landing.corrected is None:  # in a round, the next probe judges the maximized rewards
            self._guard_main_skill()
        if self._is_probe_due:  # after the step's log, and before the model is evaluated or saved
            self.control.should_log = True
            with replaced(self.control, should_save=False, should_evaluate=False):
                super()._maybe_log_save_evaluate(*args, **kwargs)
            self._probe()
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _probe(self) -> None:
        self._land()
        self.state.max_steps = max(self.state.max_steps, self._landing.last_step)
        self.control.should_training_stop = not self._landing.is_open

    def _save_own_files(self, checkpoint: Path) -> dict[str, Any]:
        exact_resume.save_batch(self.args, checkpoint, self._step, self._buffered_inputs)
        if self.args.sync_ref_model and not self.args.save_only_model:
            exact_resume.save_reference(self.ref_model, checkpoint, self.args.process_index)
        return {"micro_step": self._step}

    def _step_ends_the_epoch(self) -> bool:
        ran_short = self.current_gradient_accumulation_steps < self.args.gradient_accumulation_steps
        return ran_short or self.accelerator.gradient_state.end_of_dataloader

    def _stop_if_asked(self, model: torch.nn.Module, trial: Any) -> None:
        self._mark_boundary(before_evaluation=False)
        if not self._position.epoch_is_ending:  # the end of the epoch comes here again
            super()._stop_if_asked(model, trial)

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> dict[str, float]:
        if not skip_scheduler:  # as it is for `eval_on_start`, before which there is no step to lose
            self._mark_boundary(before_evaluation=True)
        return super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)

    def _mark_boundary(self, before_evaluation: bool) -> None:
        """Call between steps, wherever a checkpoint would let the run go on exactly."""
        self._owed_evaluation.is_owed = before_evaluation
        counters = {name: getattr(self, name) for name in _COUNTERS if hasattr(self, name)}
        part_states = self._checkpointer.copy_states()
        tokens_seen, entries_logged = self.state.num_input_tokens_seen, len(self.state.log_history)
        random_state = exact_resume.RandomState(self.args.device)

        def rewind() -> None:
            for name, value in counters.items():
                setattr(self, name, value)
            self._checkpointer.load_states(part_states)
            self.state.num_input_tokens_seen = tokens_seen
            del self.state.log_history[entries_logged:]  # the sets that a failed evaluation did finish
            random_state.restore()

        self._rewind = rewind

    def _rewind_to_last_step(self) -> bool:
        if self._rewind:
            self._rewind()
        return self._rewind is not None

    def _make_up_evaluation(self) -> None:
        if self.eval_dataset is None or self._resumed is None:
            return
        self._load_rng_state(str(self._resumed.folder))
        self.control.should_evaluate = True
        self.control.should_log = self.control.should_save = False
        epoch = int(self.state.epoch)
        self._maybe_log_save_evaluate(self._tr_loss, None, self.model_wrapped, None, epoch, None, time.time())
        # Again, since transformers is about to load the random state from there.
        self._save_checkpoint(self.model_wrapped, None)

    # Evaluation and logging.

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    def _append_metrics(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._metrics[self._mode][name].append(value)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        is_outermost = self._evaluation_prefix is None  # with several sets, transformers comes here again for each
        if is_outermost:
            sets = self.eval_dataset if eval_dataset is None else eval_dataset
            self.evaluations.expect_sets(len(sets) if isinstance(sets, dict) and metric_key_prefix == "eval" else 0)
        try:
            # Held-out rollouts get a completions table of their own.
            with replaced(self, _evaluation_prefix=metric_key_prefix, _logs=copy.deepcopy(self._empty_logs)):
                metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        finally:
            if not self.is_in_train:
                self._scorer.end_workers()
        if is_outermost:
            self.shipper.update_record()
        return metrics

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        self._evaluated = []
        self._metrics["eval"].clear()  # of an evaluation that has failed
        self._row_means["eval"] = rows = RowMeans()
        output = super().evaluation_loop(dataloader, *args, **kwargs)
        if self._evaluation_prefix is None or not self._evaluated:
            return output
        samples = self.num_generations_eval
        scores = scores_of(self._evaluated, samples, self._reward_ranges())
        stream = getattr(dataloader.dataset, "dataset", None)  # within accelerate's `IterableDatasetShard`
        prompts = stream.rows_read // samples if isinstance(stream, WholeStream) else output.num_samples
        if prompts:  # the rest are repeats, which fill the last batch. A stream in one process has no count, and none
            prompts *= self._tp_size  # each rank of a tensor-parallel group reports the group's rows
            scores = scores.only(range(len(scores.rows))[:prompts])
            rows.keep_first(prompts * samples)
        means = rows.weighted_by_size(self._metrics["eval"]) | rows.metrics()
        prefix = self._evaluation_prefix
        of_set, of_all_sets = self.evaluations.add_set(prefix, scores, means, self.state, self.reward_weights)
        self._metrics["eval"].update({name: [value] for name, value in (means | of_set).items()})
        output.metrics.update(of_all_sets)
        return output

    def _reward_ranges(self) -> dict[str, Range | None]:
        longest = None if self.rollout_func else completion_budget(self.args)
        return {name: self._scorer.range_of(name, func, longest) for name, func in self._named_rewards.items()}

    def _roll_out(self, set_name: str, rows: Iterable[Row], samples: int) -> Iterator[Rollout]:
        """Yield `samples` scored rollouts of each row. Every process must read all, and gets the same."""
        # The ranks of a tensor-parallel group hold one replica of the model, and must be given the same rows.
        replicas, replica = self.args.world_size // self._tp_size, self.args.process_index // self._tp_size
        at_once = self.args.per_device_eval_batch_size
        # Training's own batch fits too, unless another model or engine samples.
        if self.optimizer and not self._stand_in and self.use_vllm == self.args.use_vllm:
            at_once = max(at_once, self.args.generation_batch_size // self.args.world_size)
        most = replicas * max(at_once // samples, 1)
        remaining = iter(rows)
        self._last_loaded_step = -1  # vLLM must take the weights anew, since the best model may have been loaded
        try:
            while batch := list(islice(remaining, most)):
                share = math.ceil(len(batch) / replicas)  # the last batch is filled up with repeats
                own = islice(cycle(batch), replica * share, (replica + 1) * share)
                repeated = [copy.deepcopy(row) for row in own for _ in range(samples)]
                with replaced(self, _samples_training_data=set_name == TRAINING_DATA):
                    rollouts = self._held_out_round(repeated, samples)
                distinct = (each for at, each in enumerate(rollouts) if at // (share * samples) % self._tp_size == 0)
                yield from islice(distinct, len(batch) * samples)
        finally:
            if not self.is_in_train:
                self._scorer.end_workers()

    def _held_out_round(self, rows: list[Row], group_size: int) -> list[Rollout]:
        was_training = self.model.training
        try:
            # transformers' evaluation loop, over no batches, readies the model for any set-up.
            with replaced(self.callback_handler, eval_dataloader=None):
                Trainer.evaluation_loop(self, [], "Verifying", True)
            with replaced(self, num_generations_eval=group_size, _row_means=defaultdict(RowMeans)):
                rollouts, scored, _ = self._sample_round(rows)
        finally:
            self.model.train(was_training)
            if was_training and callable(getattr(self.optimizer, "train", None)):  # a schedule-free one
                self.optimizer.train()
        stops = self._stops
        own = []
        for each in rollouts:
            _, ids, _, completion, *_ = each.generated
            own.append((transcript(each.row["prompt"]), transcript(completion), stops.is_cut_off(ids)))
        return Rollout.of_batch(scored, gather_object(own))

    @contextmanager
    def _own_random_numbers(self, draw: int = 0) -> Iterator[None]:
        """So that a verdict can be repeated, and one in the middle of training leaves the run as it was.

        Each `draw` has other numbers.
        """
        has_engine = self.use_vllm and self.vllm_mode == "colocate"
        # The ranks that hold one model between them must draw the same tokens.
        ranks = max(self._tp_size, self.vllm_tensor_parallel_size if has_engine else 1)
        before = exact_resume.RandomState(self.args.device)
        set_seed((self.args.seed + self.args.process_index // ranks + draw * self.args.world_size) % 2**32)
        try:
            yield
        finally:
            before.restore()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        mode = self._mode
        if mode == "train":
            metrics = self._metrics[mode]
            means = self._row_means.pop(mode, RowMeans()).metrics()
            means |= goal_metrics(logged_bounds(self._pipeline.controller.goals, means), is_held_out=False)
            metrics.update({name: [value] for name, value in means.items()})
            for name in of_rewards(metrics, outside_training(self.args)):
                del metrics[name]
            if self._landing.corrected is not None and "loss" in logs:
                logs["learning_rate"] = self._landing.rate_factor * self.args.learning_rate
                logs["gd2po/landing_round"] = self._landing.rounds
        set_prefix = "" if mode == "train" else f"{self._evaluation_prefix or 'eval'}_".removeprefix("eval_")
        step = self.state.global_step
        # The table has no rows after resuming inside a generation batch.
        logs_table = self.log_completions and self.accelerator.is_main_process and bool(self._logs["prompt"])
        with ExitStack() as stack:
            if self.log_completions:  # TRL writes the table's file. We print the rows, since it would print them raw
                stack.enter_context(replaced(self, log_completions=logs_table, num_completions_to_print=-1))
            if logs_table:
                stack.enter_context(writing_table(Path(self.args.output_dir), step, self._evaluation_prefix))
            if self._charts.are_due(mode, set_prefix):
                stack.enter_context(self._charts.sending(mode, set_prefix, self.reward_func_names, step))
            elif wandb_run.is_logging(self.args):
                # TRL looks here before it sends the completions table. The scalars go through a callback.
                stack.enter_context(replaced(self.args, report_to=[n for n in self.args.report_to if n != "wandb"]))
            super().log(logs, start_time)
        if logs_table and self.num_completions_to_print != 0:
            print_rows(self._logs, step, self.num_completions_to_print)


def _split_rollouts(
    inputs: list[Row], prompts: list[Prompt], generated: list[Any], logged: Mapping[str, list[Any]], reader: SliceReader
) -> Iterator[_Rollout]:
    """Take the results of TRL's `_generate` apart."""
    *by_rollout, _, images = generated
    for index, (given, prompt) in enumerate(zip(inputs, prompts, strict=True)):
        given_images = given.get("images") or ([given["image"]] if given.get("image") is not None else None)
        yield _Rollout(
            row={key: given[key] for key in ("data_source", "environment") if key in given}
            | reader.cells(given)
            | {"prompt": prompt},
            generated=[None if values is None else values[index] for values in by_rollout],
            images=images[index] if images else given_images,
            logged={name: values[index] for name, values in logged.items() if index < len(values)},
        )


def _join_rollouts(rollouts: list[_Rollout]) -> tuple[Any, ...]:
    """Put rollouts together as the results of TRL's `_generate`."""
    prompt_ids, completion_ids, tool_mask, *rest = map(list, zip(*(each.generated for each in rollouts), strict=True))
    if any(mask is not None for mask in tool_mask):
        tool_mask = [mask or [1] * len(ids) for mask, ids in zip(tool_mask, completion_ids, strict=True)]
    optional = (None if None in values else values for values in (tool_mask, *rest))
    images = [each.images or [] for each in rollouts] if any(each.images for each in rollouts) else None
    return prompt_ids, completion_ids, *optional, {}, images
