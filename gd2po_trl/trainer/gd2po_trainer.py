"""`GD2POTrainer`: its set-up, and the path of one generation batch from prompts to advantages."""

import asyncio
import copy
import math
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from peft import PeftConfig
from torch import Tensor
from transformers import BitsAndBytesConfig, PreTrainedModel, TrainerCallback

from gd2po_trl.advantages.estimator import AdvantageResult
from gd2po_trl.common.messages import UserError, announce, excerpt, logger
from gd2po_trl.common.processes import on_main_process
from gd2po_trl.common.scoped import replaced
from gd2po_trl.config import GD2POConfig, completion_budget, is_plain_grpo
from gd2po_trl.data.preprocessing import Data, Row, count_prompts, rows_of
from gd2po_trl.data.tokens import Processor, PromptLimit
from gd2po_trl.evaluation.folder import Evaluation, is_sampled_alike
from gd2po_trl.evaluation.held_out import Seen, is_selected
from gd2po_trl.evaluation.key import Key, describe_goals, describe_graders, describe_prompts
from gd2po_trl.evaluation.limits import CONFIDENCE
from gd2po_trl.evaluation.sampling import TrainerBackend, label_of_set, sample
from gd2po_trl.evaluation.scores import RowId, Scores
from gd2po_trl.evaluation.verdict import Verdict, check_request
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.landing import ASSUMED_PROMPTS, Landing, Probe
from gd2po_trl.goals.language import parse_goals, steering_goals
from gd2po_trl.goals.main_skill import COLLAPSE
from gd2po_trl.goals.slices import SliceReader
from gd2po_trl.packing.batches import Batch
from gd2po_trl.pipeline.advantage_pipeline import AdvantagePipeline
from gd2po_trl.pipeline.prompts import DrawnRow, choose_start_rows, draw_rows, read_probe
from gd2po_trl.reporting.bounds import CHOSE_THE_CHECKPOINT, START_IS_UNKNOWN
from gd2po_trl.reporting.verdict_report import VerdictReport, clear_for_a_verdict
from gd2po_trl.rewards.checks import TRAINING_DATA, checked_weights, collect_rewards, names_of
from gd2po_trl.rewards.environments import environment_rewards
from gd2po_trl.rewards.ranges import check_can_be_missed, may_return_bool, range_of
from gd2po_trl.rewards.reward import Reward
from gd2po_trl.rewards.scorer import ScoredBatch, Scorer, distinct_names
from gd2po_trl.rewards.text import ReplyDecoder, RewardFunc
from gd2po_trl.runs.output_folder import is_at
from gd2po_trl.runs.policy import Policy
from gd2po_trl.runs.verdict_record import read_trained_on, run_of
from gd2po_trl.shipping.gate import check_a_pass_is_possible, check_levels_at_start, named_sets
from gd2po_trl.shipping.hub import check_hub_access
from gd2po_trl.trainer import preflight
from gd2po_trl.trainer.adapters.grpo import GRPOAdapter
from gd2po_trl.trainer.interpolation import discard_weights, drop_momentum, has_weights, keep_weights, move_back
from gd2po_trl.trainer.stopping import sigterm

Result = TypeVar("Result")


class GD2POTrainer(GRPOAdapter):
    """`GRPOTrainer` with GD²PO's advantages. It takes the same arguments, with a `GD2POConfig` for `args`.

    The advantages come from `compute_advantages`, and the loss is TRL's. A subclass may override that method, or any
    of TRL's hooks.
    """

    _announces_estimator = True

    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: RewardFunc | Reward | str | Sequence[RewardFunc | Reward | str] | None = None,
        args: GD2POConfig | None = None,
        train_dataset: Data | None = None,
        eval_dataset: preflight.EvalData = None,
        processing_class: Processor | None = None,
        reward_processing_classes: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
        tools: list[Callable[..., Any]] | None = None,
        rollout_func: Callable[..., dict[str, Any]] | None = None,
        environment_factory: Any = None,
    ) -> None:
        args = preflight.resolve_config(args, model, GD2POConfig)
        if self._announces_estimator:
            preflight.announce_estimator(args, self.compute_advantages)
        preflight.require_for_training(
            args, isinstance(model, str), isinstance(quantization_config, BitsAndBytesConfig)
        )
        self._has_environment = has_environment = environment_factory is not None
        funcs = collect_rewards(reward_funcs, args, has_environment)
        preflight.require_for_rewards(funcs)
        self._data_checks = preflight.DataChecks(args, funcs, has_environment, rollout_func is not None)
        eval_dataset = self._data_checks.check_columns(train_dataset, eval_dataset)
        self._prompt_limit = PromptLimit.for_model(model, processing_class, args, tools, can_cut=rollout_func is None)
        train_dataset, eval_dataset = self._data_checks.fit_prompts(train_dataset, eval_dataset, self._prompt_limit)
        named = dict(zip(names_of(funcs), funcs, strict=True))
        longest = None if rollout_func else completion_budget(args)
        ranges = {name: range_of(func, longest) for name, func in named.items()}
        goals = parse_goals(args.reward_goals)
        check_can_be_missed(goals, ranges)
        self._given_tools, self._given_environments = tools, environment_factory
        self.model_was_named = isinstance(model, str)
        self._read_data: dict[object, tuple[Any, Any]] = {}
        if args.require_goals:
            known = {name: ends for name, ends in ranges.items() if ends or not may_return_bool(named[name])}
            training = self._once(
                "training", [train_dataset], lambda: Seen.of(train_dataset, goals, named, has_environment)
            )
            check_a_pass_is_possible(args, eval_dataset, named, known, has_environment, training)
        bounded = {goal.reward for goal in goals.values() if goal.bounds}
        self._unknown_ranges = {name for name in bounded if not ranges.get(name)}
        if args.push_to_hub and args.process_index == 0:
            check_hub_access(args)

        count = len(funcs)
        # TRL takes no weights for an environment's rewards.
        with replaced(args, reward_weights=None) if has_environment else nullcontext():
            super().__init__(
                model,
                reward_funcs=funcs,
                args=args,
                train_dataset=train_dataset,
                eval_dataset=eval_dataset,
                processing_class=processing_class,
                reward_processing_classes=reward_processing_classes,
                callbacks=callbacks,
                optimizers=optimizers,
                quantization_config=quantization_config,
                peft_config=peft_config,
                tools=tools,
                rollout_func=rollout_func,
                environment_factory=environment_factory,
            )
        if has_environment:
            self._add_environment_rewards(count)
        self.reward_func_names = distinct_names(self.reward_func_names)
        decoder = ReplyDecoder(getattr(self.processing_class, "tokenizer", self.processing_class), bool(self.tools))
        self._scorer = Scorer([], self._prompt_limit.opening_of_replies, getattr(self, "async_loop", None), decoder)
        self._scorer.is_stopping = sigterm.has_arrived
        self._slice_reader = SliceReader(goals)
        # Looked up at each call, since a script may assign the method to a trainer.
        self._pipeline = AdvantagePipeline(
            args,
            self.reward_func_names,
            lambda *a, **k: self.compute_advantages(*a, **k),
            count_prompts(steering_goals(goals), self._sets_that_steer(goals)),
            self._reward_ranges(),
        )
        self.reward_weights = self._pipeline.controller.with_stated_weights(self.reward_weights)
        self.reward_weights = self._pipeline.maximized_weights(self._batch_context())
        self._attach_grpo_parts()
        self.shipper.verify = self._verify_own_sets

    def _sets_that_steer(self, goals: Mapping[str, Goal]) -> list[Data]:
        """The evaluation sets on which a bound that training pursues is judged. Their sizes set its margin."""
        funcs = [self._named_rewards.get(goal.reward) for goal in goals.values() if goal.bounds and goal.train]
        tables = (data for data in self._own_sets.values() if isinstance(data, Dataset))
        return [data for data in tables if any(is_selected(func, row) for func in funcs for row in rows_of(data))]

    def _add_environment_rewards(self, count: int) -> None:
        """After the first `count` rewards, TRL has put one for each kind of environment. Ours may have several keys."""

        def run(coroutine: Any) -> Any:
            return asyncio.run_coroutine_threadsafe(coroutine, self.async_loop).result()

        kinds = self._environment_kinds()
        added = environment_rewards(kinds, self.reward_func_names[:count], self.args, self.train_dataset, run)
        added.sort(key=lambda column: bool(column.runner.keys))  # `reward_weights` counts single numbers first
        self.reward_weights = checked_weights(self.reward_funcs[:count], self.args, added)
        self.reward_funcs[count:] = added
        self.reward_func_names[count:] = [column.__name__ for column in added]
        self.reward_processing_classes[count:] = [None] * len(added)

    def compute_advantages(
        self, rewards: Tensor, num_generations: int, reward_weights: Tensor, lengths: Tensor
    ) -> AdvantageResult | Tensor:
        """The advantages of one generation batch. Override it to try another estimator; docs/method.md has DARA.

        Every process calls it with the whole batch, on the CPU, and must get the same result. All arguments but the
        first are passed by name.

        Args:
            rewards: (N, M) in float64, in consecutive groups of `num_generations`. NaN is a missing reward. A goal with
                `share`, `per` or `start`, or a second one of a reward, adds a column for each slice of the batch.
                While a bound is missed, its values inside the level are moved towards it.
            reward_weights: (M,) in float64. These two are as `reward_goals` has gated and set them.
            lengths: (N,) tokens that count in the loss, before `mask_truncated_completions` takes any out.

        Returns:
            N advantages, or the result of `gd2po_trl.compute_advantages` where the metrics should tell of a filter.
            A rollout whose advantage is 0 is skipped in the update.

        Example:
            class Clipped(GD2POTrainer):
                def compute_advantages(self, rewards, **batch):
                    return super().compute_advantages(rewards, **batch).advantages.clamp(-2, 2)
        """
        return self._pipeline.configured_advantages(rewards, num_generations, reward_weights, lengths)

    def verify(
        self,
        eval_dataset: preflight.EvalData | str = None,
        *,
        confidence: float = CONFIDENCE,
        samples: int = 1,
        output_dir: str | os.PathLike[str] | None = None,
    ) -> Verdict:
        """Judge the model by the bounds of `reward_goals`, and print the verdict. Every process must call this.

        Args:
            eval_dataset: A set, several by name, or the name of one of the trainer's own. By default, all of its own:
                only then, and with the default confidence or more, does the verdict count for the card and for a push.
            samples: Completions for each prompt, sampled as in training.
            output_dir: Where to write verdict.json, and verdict.html with the worst completions.

        Returns:
            An object with `verdict` ("pass", "fail" or "undecided"), `passed`, and `bounds` as in verdict.json.
        """
        check_request(self._judged_goals, confidence)
        if type(samples) is not int or samples < 1:
            raise UserError(f"samples must be a whole number of 1 or more, not {excerpt(samples)}.")
        if output_dir is not None:
            on_main_process(lambda: clear_for_a_verdict(Path(output_dir)))
        if eval_dataset is None:
            report = self._verify_own_sets(confidence, samples)
            if confidence >= CONFIDENCE and not self.is_in_train:
                self.shipper.set_report(report)
        elif isinstance(eval_dataset, str):
            if eval_dataset not in (own := named_sets(self.eval_dataset)):
                raise UserError(f"There is no evaluation set {eval_dataset!r}. The trainer's: {list(own)}.")
            report = self._verify_own_sets(confidence, samples, only=eval_dataset)
        else:
            given = named_sets(eval_dataset).items()
            sets = {name: self._checked_set(data, f"given set {name!r}") for name, data in given}
            overlong = {name: self._prompt_limit.dropped[f"given set {name!r}"] for name in sets}
            report = self._verify(sets, overlong, confidence, samples)
        if self.is_world_process_zero():
            if output_dir is not None:
                report.write(Path(output_dir))
            report.print()
        return report.verdict

    def _verify_own_sets(
        self, confidence: float, samples: int, stand_in: Policy | None = None, only: str | None = None
    ) -> VerdictReport:
        sets = {name: data for name, data in named_sets(self.eval_dataset).items() if only in (None, name)}
        counts = self._prompt_limit.dropped
        overlong = {name: counts.get(label_of_set(name), counts.get("evaluation data", 0)) for name in sets}
        has_chosen = self.args.load_best_model_at_end and self.state.best_model_checkpoint and not self.is_in_train
        return self._verify(sets, overlong, confidence, samples, stand_in, [CHOSE_THE_CHECKPOINT] * bool(has_chosen))

    def _verify(
        self,
        datasets: Mapping[str, Data],
        overlong: Mapping[str, int],
        confidence: float,
        samples: int,
        stand_in: Policy | None = None,
        notes: Sequence[str] = (),
    ) -> VerdictReport:
        goals = self._judged_goals
        is_trained = self.state.global_step > 0
        run = Path(self.args.output_dir) if is_trained else run_of(self._trained_model.base)
        drawn = self.evaluations.trained_on if is_trained or not run else read_trained_on(run)
        training = self._training_data.with_prompts(drawn) if run else None
        key = Key(prompts=self._prompts(datasets), decoding=self._question().decoding)
        with self._sampling_as_shipped(stand_in):
            backend = self.backend("Verifying")
            evaluation = Evaluation.of(backend, datasets, goals, samples, key, training=training, overlong=overlong)
        evaluation = evaluation.with_start(self._start_of(evaluation, datasets) if is_trained else {})
        notes = [*notes, *self._pipeline.controller.notes]
        if is_trained and not evaluation.has_start:
            notes.append(START_IS_UNKNOWN)
        explain = self._pipeline.bound_watch.explain if is_trained else None
        of_main = run if self.is_world_process_zero() else None
        report = VerdictReport.of(self.args, evaluation, confidence, of_main, notes, explain)
        return replace(report, verdict=gather_object([report.verdict])[0])  # only the main process counts verdicts

    def _start_of(self, evaluation: Evaluation, datasets: Mapping[str, Data]) -> Mapping[str, Scores]:
        """The scores before training: the stored ones, or where those do not fit, new ones of the model's files."""
        key = evaluation.key._replace(prompts={})
        # A checkpoint's scores without a key have been checked against its settings.
        stored = {
            n: each if each.key.decoding else replace(each, key=key) for n, each in self.evaluations.start.items()
        }
        if stored and evaluation.is_covered_by(stored):
            return stored
        if not (self._can_reload_the_start and (policy := self._trained_model.stored_base(self.args))):
            return {name: each for name, each in stored.items() if is_sampled_alike(each.key, key)}
        start = self._sample_start(datasets, policy)
        if datasets == self._own_sets:
            self.evaluations.keep_start(start)
        return start

    @property
    def _can_reload_the_start(self) -> bool:
        return self.model_was_named and not is_at(self._trained_model.base, Path(self.args.output_dir))

    def _sample_start(self, datasets: Mapping[str, Data], stand_in: Policy | None = None) -> dict[str, Scores]:
        goals = self._judged_goals
        samples = self.num_generations_eval if any(goal.needs_start for goal in goals.values()) else 1
        with self._sampling_as_shipped(stand_in):
            sets = sample(self.backend("Measuring start"), datasets, goals, samples)
        stored = stand_in or self._trained_model.stored_base(self.args)
        model = on_main_process(lambda: {"files": stored.base_hashes, "loading": stored.loading} if stored else {})
        key = Key(model, decoding=self._question().decoding, graders=describe_graders(self._named_rewards))
        return {name: replace(scores, key=key) for name, scores in sets.items()}

    def backend(self, activity: str) -> TrainerBackend:
        """This trainer as a way to `sample`. Every process must sample the same rows."""
        return TrainerBackend(
            rewards=self._named_rewards,
            has_environment=self._has_environment,
            ranges=self._reward_ranges,
            usable=self._checked_set,
            play=self._roll_out,
            returns_bool=self._scorer.returns_bool,
            activity=activity,
        )

    @property
    def _judged_goals(self) -> Mapping[str, Goal]:
        return self._pipeline.controller.judged_goals

    @property
    def _own_sets(self) -> dict[str, Data]:
        return named_sets(self.eval_dataset) if self.eval_dataset not in (None, {}) else {}

    @property
    def _can_be_verified(self) -> bool:
        return bool(self._own_sets) and any(goal.bounds for goal in self._judged_goals.values())

    def _question(self) -> Key:
        code = {"tools": self._given_tools, "environment_factory": self._given_environments}
        code |= {"rollout_func": self.rollout_func, **self._sampling_overrides}
        decoding = self._decoding(self._args_in_effect, **code)
        if not self._can_be_verified:
            return Key(decoding=decoding)
        goals = self._judged_goals
        slices = self._training_data.slices_by_column(goals) if self.args.require_goals else {}
        start = next((each.key for each in self.evaluations.start.values()), None)
        of_goals = describe_goals(self.args, self.reward_func_names, CONFIDENCE, slices, start)
        return Key({}, self._prompts(self._own_sets), decoding, describe_graders(self._named_rewards), of_goals)

    @property
    def _training_data(self) -> Seen:
        given = (self._judged_goals, self._named_rewards, self._has_environment)
        return self._once("training", [self.train_dataset], lambda: Seen.of(self.train_dataset, *given))

    def _prompts(self, sets: Mapping[str, Data]) -> dict[str, Any]:
        return self._once(tuple(sets), list(sets.values()), lambda: describe_prompts(sets))

    def _once(self, name: object, datasets: Sequence[Any], read: Callable[[], Result]) -> Result:
        """What `read` gives, which is kept under `name` for as long as that stands for the same `datasets`."""
        if name not in self._read_data or any(map(operator.is_not, self._read_data[name][0], datasets)):
            self._read_data[name] = datasets, read()
        return self._read_data[name][1]

    def _measure_start(self) -> None:
        """On training prompts for the controller, and on each evaluation set for the verdict."""
        goals, starts = self._pipeline.controller.goals, self._pipeline.controller.starts
        is_due = starts.is_due or any(goal.needs_start and not goal.train for goal in self._judged_goals.values())
        if starts.is_due:
            chosen = choose_start_rows(self.train_dataset, goals, self.args.start_prompts, self.args.seed)
            with self._own_random_numbers():
                training = {TRAINING_DATA: [each.row for each in chosen]}
                (scores,) = sample(self.backend("Measuring start"), training, goals, self.num_generations).values()
            drawn_for = [each.drawn_for for each in chosen]
            starts.measure(self.reward_func_names, torch.from_numpy(scores.values), scores.slices, drawn_for)
        if self._can_be_verified and (is_due or self.args.require_goals or not self._can_reload_the_start):
            self.evaluations.keep_start(self._sample_start(self._own_sets))
        for scores in self.evaluations.start.values() if self.args.require_goals else ():
            check_levels_at_start(self._judged_goals, scores)

    def _guard_main_skill(self) -> None:
        """After a step: keep good weights, go back to them after a fall of the maximized rewards, or else stop."""
        controller, landing = self._pipeline.controller, self._landing
        skill, run, step = controller.main_skill, Path(self.args.output_dir), self.state.global_step
        is_lost = skill.has_collapsed if controller.allows_a_fall(self.reward_weights) else skill.has_fallen
        if landing.is_open and skill.is_worth_keeping(step, landing.planned_steps):
            keep_weights(self._trained_model, run, step, self.is_world_process_zero())
            skill.kept_step = step
            on_main_process(lambda: discard_weights(run, needed_at=[step, self._checkpointer.saved_step or 0]))
        elif landing.is_open and is_lost and skill.kept_step and has_weights(run, skill.kept_step):
            move_back(self._trained_model, run, skill.kept_step, kept=0.0)
            drop_momentum(self.optimizer)
            skill.go_back(step)
            self._pipeline.bound_watch.forget_trends()
            logger.warning(skill.went_back)
        elif skill.has_collapsed and not self.control.should_training_stop:
            landing.outcome = COLLAPSE.format(step=step)
            logger.warning(landing.outcome)
            self.control.should_training_stop = self.control.should_log = True
            self.control.should_save |= self.args.save_strategy == "steps"  # as after any run's last step

    def _probe_rows(self, number: int) -> list[DrawnRow]:
        """The training rows of landing's probe with this number."""
        controller = self._pipeline.controller
        count = Landing.probe_size(controller.held_out_prompts.get((None, None), ASSUMED_PROMPTS))
        draw = partial(draw_rows, self.train_dataset, controller.goals, count, self.args.seed + 1 + number, count)
        rows = self._once(("probe", number), [self.train_dataset], draw)
        rows = rows * math.ceil(count / len(rows))
        return rows[::2] + rows[1::2]  # so that each half has its share of every slice

    def _take_probe(self) -> Probe:
        """Sample the rows of landing's next probe, or only half of them where those show a clear miss."""
        controller, landing = self._pipeline.controller, self._landing
        drawn = self._probe_rows(landing.probes)
        halves: list[Scores] = []
        with self._sampling_as_shipped(draw=1 + landing.probes):
            for half in (drawn[: len(drawn) // 2], drawn[len(drawn) // 2 :]):
                rows = {TRAINING_DATA: [each.row for each in half]}
                halves += sample(self.backend("Probing"), rows, controller.goals, 1).values()
                probe = read_probe(controller, drawn, halves, self.reward_weights)
                if landing.clearly_needs_a_round(probe):
                    break
        return probe

    def _land(self) -> None:
        """Probe the model on training prompts, and begin a round of correction or end the landing."""
        landing, run, step = self._landing, Path(self.args.output_dir), self.state.global_step

        def probe_of_share(share: float) -> Probe:
            keep_weights(self._trained_model, run, step, self.is_world_process_zero())
            move_back(self._trained_model, run, landing.first_step, share)
            probe = self._take_probe()
            move_back(self._trained_model, run, step, kept=0.0)
            return probe

        line, kept = landing.advance(self._take_probe(), step, probe_of_share)
        announce(line)
        if kept < 1:
            move_back(self._trained_model, run, landing.first_step, kept)
        if landing.is_open:
            keep_weights(self._trained_model, run, landing.first_step, self.is_world_process_zero())

    def _with_broken_prompts(self, rows: list[Row], first: int) -> list[Row]:
        """In a round of landing, every second group gets a prompt that broke a bound. `first` numbers the first row."""
        landing = self._landing
        if landing.corrected is None:
            return rows
        drawn = self._probe_rows(landing.probes - 1)
        before = self.state.global_step * (self.args.generation_batch_size // self.num_generations)
        groups = (before + (first + index) // self.num_generations for index in range(len(rows)))
        return [
            copy.deepcopy(drawn[landing.broken[group // 2 % len(landing.broken)]].row) if group % 2 else row
            for row, group in zip(rows, groups, strict=True)
        ]

    def _check_new_ranges(self) -> None:
        """Check the bounds of the rewards that have just answered for the first time, which may show a `bool`."""
        if not (self.is_in_train and (new := self._unknown_ranges & self._scorer.returns_bool.keys())):
            return
        ranges = {name: ends for name, ends in self._reward_ranges().items() if name in new}
        self._scorer.has_failed = True  # unless both checks pass. The steps so far are then saved
        check_can_be_missed(self._judged_goals, ranges)
        if self.args.require_goals:
            given = (self._named_rewards, ranges, self._has_environment, self._training_data)
            check_a_pass_is_possible(self.args, self.eval_dataset, *given)
        self._scorer.has_failed = False
        self._unknown_ranges -= new

    def _checked_set(self, dataset: Data, label: str) -> Data:
        """An evaluation set that has come after the constructor, with the same checks."""
        return self._prompt_limit.apply(self._data_checks.checked(dataset, label, self.train_dataset), label)

    def _make_batch(self, rows: list[Row], refill_pool: ScoredBatch | None) -> Batch:
        """One generation batch, from this process's prompts to the rollouts and advantages that the update takes.

        With refill, the rollouts are replayed, and `refill_pool` is all that they were selected from.
        """
        context = self._batch_context()
        self.reward_weights = self._pipeline.maximized_weights(context)  # TRL logs `reward` with these
        batch, scored = self._sample_and_score(rows)
        result = self._pipeline.run(scored, context, refill_pool)
        if not self._keeps_trls_advantages:
            self._replace_advantages(batch, result.advantages)
        self._log_batch_result(result, replaces_reward_metrics=bool(refill_pool) or not self._keeps_trls_advantages)
        if context.is_training:
            self._note_for_the_update(batch, rollouts_sampled=len((refill_pool or scored).rewards))
        else:
            own = [RowId.of(row, self._has_environment) for row in rows]
            if len(self._held_out_keys) == len(rows):
                own = [row._replace(key=key) for row, key in zip(own, self._held_out_keys, strict=True)]
            self._evaluated.append((gather_object(own), scored))
        return batch

    @property
    def _keeps_trls_advantages(self) -> bool:
        """Plain GRPO keeps TRL's own numbers, which differ from ours by their rounding alone."""
        is_overridden = getattr(self.compute_advantages, "__func__", None) is not GD2POTrainer.compute_advantages
        has_goals = any(not goal.is_placeholder for goal in self._pipeline.controller.goals.values())
        return is_plain_grpo(self.args) and not (is_overridden or has_goals)
