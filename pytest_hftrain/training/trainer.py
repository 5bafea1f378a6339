"""The backend of the `Training` interface for the Trainer of transformers, and its subclasses."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import json
import math
import operator
import os
import re
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from transformers.trainer_utils import IntervalStrategy, get_last_checkpoint

from pytest_hftrain.compat import distributed, trainer_names
from pytest_hftrain.core.finding import Raised
from pytest_hftrain.core.frames import is_users
from pytest_hftrain.sandbox.isolation import side_effects
from pytest_hftrain.sandbox.sandbox import Sandbox
from pytest_hftrain.target.evaluation_cap import cap_evaluation
from pytest_hftrain.training.fast_forward import FastForward
from pytest_hftrain.training.interface import (
    Call,
    Hook,
    Observer,
    Phase,
    Reward,
    Run,
    Step,
    Training,
    Updates,
)
from pytest_hftrain.training.trainer_run import RealLoader, RunControl, feed
from pytest_hftrain.util.object_graph import plain_state
from pytest_hftrain.util.patches import Patches

_COUNTS_PROCESSES = re.compile("world_size|num_processes", re.I)
_LONGEST_ROLLOUT = 48
_METHODS: dict[Hook, str] = {
    "step": "training_step",
    "loss": "compute_loss",
    "prediction": "prediction_step",
    "evaluation": "evaluate",
    "evaluation loader": "get_eval_dataloader",
    "save": "save_model",
    "rewards": trainer_names.REWARD_METHOD,
}


def _attribute(path: str) -> Any:
    """Return a property that reads an attribute of the trainer."""
    return property(operator.attrgetter(f"source.{path}"))


def _derived(read: Callable[[Any], Any]) -> Any:
    """Return a property that is worked out from the trainer."""
    return property(lambda training: read(training.source))


def _models(trainer: Any) -> dict[str, torch.nn.Module]:
    attributes = {"model": trainer.model, **vars(trainer)}.items()
    found = {id(v): (n, v) for n, v in reversed(attributes) if isinstance(v, torch.nn.Module)}
    return {name: model for name, model in reversed(found.values()) if name != "model_wrapped"}


def _sharding(trainer: Any) -> str:
    return (
        "FSDP" if trainer.is_fsdp_enabled else "DeepSpeed" if trainer.is_deepspeed_enabled else ""
    )


def _overrides(trainer: Any, *names: str) -> bool:
    methods = filter(None, (getattr(type(trainer), name, None) for name in names))
    return any(is_users(inspect.unwrap(method).__code__.co_filename) for method in methods)


def _own_callbacks(trainer: Any) -> list[Any]:
    callbacks = trainer.callback_handler.callbacks
    return [c for c in callbacks if not type(c).__module__.startswith("transformers.")]


def _planned_checkpoints(trainer: Any) -> int:
    state, saves = trainer.state, min(trainer.state.num_train_epochs, trainer.state.max_steps)
    if trainer.args.save_strategy == "steps" and state.save_steps:
        saves = math.ceil(state.max_steps / state.save_steps)
    return int(min(saves, trainer.args.save_total_limit or saves))


def _rewards(trainer: Any) -> list[Reward]:
    """Return TRL's reward functions. Those that need a tool's results or an environment are not."""

    def score(function: Any, prompts: Any, completions: Any, ids: Any, columns: Any) -> Any:
        given = dict(prompts=prompts, completions=completions, completion_ids=ids, **columns)
        given |= dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None)
        found = function(**given, trainer_state=trainer.state)
        return asyncio.run(found) if inspect.iscoroutine(found) else found

    if getattr(trainer, "tools", None) or not hasattr(trainer, "reward_func_names"):
        return []
    found = zip(
        trainer.reward_func_names, trainer.reward_weights, trainer.reward_funcs, strict=False
    )
    return [
        Reward(name, float(weight), function, functools.partial(score, function))
        for name, weight, function in found
        if not isinstance(function, torch.nn.Module)
    ]


def _reward_models(trainer: Any) -> list[tuple[Any, Any]]:
    parts = (
        getattr(trainer, name, None) or () for name in ("reward_funcs", "reward_processing_classes")
    )
    return [pair for pair in zip(*parts, strict=False) if isinstance(pair[0], torch.nn.Module)]


class TrainerTraining(Training):
    """The training of a Trainer. It outlives `source`, which is set anew after each build."""

    name = "trainer"
    arguments = _attribute("args")
    model = _attribute("model")
    models = _derived(_models)
    reference = _derived(lambda t: getattr(t, "ref_model", None))
    devices = _derived(lambda t: [t.args.device, t.accelerator.device])
    sharding = _derived(_sharding)
    computes_in_16_bits = _derived(
        lambda t: (
            t.accelerator.mixed_precision != "no"
            or any(p.element_size() == 2 for p in t.model.parameters())
        )
    )
    syncs_each_batch = _derived(
        lambda t: t.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
    )
    rollout_period = _derived(
        lambda t: getattr(t.args, "steps_per_generation", 1) * getattr(t.args, "num_iterations", 1)
    )
    has_started = _derived(lambda t: t.optimizer is not None)
    train_data = _attribute("train_dataset")
    eval_data = _attribute("eval_dataset")
    collator = _attribute("data_collator")
    processor = _derived(lambda t: vars(t).get("processing_class", vars(t).get("tokenizer")))
    label_names = _attribute("label_names")
    compute_metrics = _attribute("compute_metrics")
    reduce_scores = _attribute("preprocess_logits_for_metrics")
    optimizer = _attribute("optimizer")
    scheduler = _attribute("lr_scheduler")
    scaler = _derived(lambda t: getattr(t.accelerator, "scaler", None))
    loss_function = _derived(lambda t: getattr(t, "compute_loss_func", None))
    rewards = _derived(_rewards)
    reward_models = _derived(_reward_models)
    rollout_config = _derived(lambda t: getattr(t, "generation_config", None))
    counts_tokens = _derived(lambda _: trainer_names.counts_tokens())
    makes_model_anew = _derived(lambda t: t.model_init is not None)
    has_own_loss = _derived(lambda t: _overrides(t, "compute_loss"))
    has_own_save = _derived(lambda t: _overrides(t, *trainer_names.SAVE_METHODS))
    own_callbacks = _derived(lambda t: [type(one).__name__ for one in _own_callbacks(t)])
    wrapped_model = _attribute("model_wrapped")
    steps_taken = _attribute("state.global_step")
    epochs_taken = _attribute("state.epoch")
    planned_steps = _attribute("state.max_steps")
    planned_epochs = _attribute("state.num_train_epochs")
    planned_checkpoints = _derived(_planned_checkpoints)
    log_period = _derived(
        lambda t: t.state.logging_steps if t.args.logging_strategy == "steps" else None
    )
    logs = _attribute("state.log_history")
    loads_best_at_end = _derived(
        lambda t: t.args.load_best_model_at_end and t.state.best_model_checkpoint
    )

    def __init__(self, sandbox: Sandbox, announce: Callable[[str], None]) -> None:
        self._sandbox, self._announce = sandbox, announce
        self._loader: RealLoader | None = None

    def run_steps(self, run: Run) -> None:
        trainer = self.source
        trainer.args.output_dir = run.folder or self._sandbox.new_folder()
        trainer.args.eval_on_start = False
        if run.until:
            trainer.callback_handler.callbacks += [RunControl(self, run, self._announce)]
        self._train(run.updates, ((str(run.resume_from),) if run.resume_from else (), {}))
        if run.evaluates and trainer.args.eval_strategy == "no":
            self._announce("evaluating")
            with self._contained():
                trainer.evaluate()

    def fast_forward(self, updates: Updates, observers: Sequence[Observer], call: Call) -> Any:
        trainer, handler = self.source, self.source.callback_handler
        control = FastForward(observers, self._announce)
        with Patches() as patches:
            # The program goes on with this trainer, so what a short run changes is put back.
            patches.keep(trainer, "get_train_dataloader")
            patches.keep(handler, "call_event")
            patches.callback(self.set_accumulation, trainer.args.gradient_accumulation_steps)
            patches.callback(handler.remove_callback, control)
            handler.callbacks.insert(0, control)
            cap_evaluation(trainer, patches, self._sandbox.note)
            result = self._train(updates, call)
        control.fill_in(trainer.args, trainer.state)
        return result

    def forget_rollouts(self) -> None:
        trainer_names.forget_rollouts(self.source)

    def skip_events(self) -> None:
        arguments = self.source.args
        arguments.eval_strategy = arguments.save_strategy = IntervalStrategy.NO
        arguments.load_best_model_at_end = arguments.eval_on_start = False

    def match_deepspeed_config(self, config: Any, processes: int, steps: int) -> None:
        configured = self._sandbox.substitutes.configured
        arguments = types.SimpleNamespace(
            **vars(self.source.args) | {"fp16": False, "bf16": False} | configured,
            world_size=processes,
            get_warmup_steps=self.source.args.get_warmup_steps,
        )
        distributed.match_deepspeed_config(config, arguments, self.model, steps)

    def step_of(self, checkpoint: Any) -> int:
        if checkpoint is True and os.path.isdir(folder := self.source.args.output_dir):
            checkpoint = get_last_checkpoint(folder)
        state = Path(str(checkpoint), "trainer_state.json")
        return int(json.loads(state.read_bytes())["global_step"]) if state.is_file() else 0

    def _train(self, updates: Updates, call: Call) -> Any:
        trainer = self.source
        trainer.args.auto_find_batch_size = False
        if updates:
            assert self._loader, "the batches came from it"
            feed(trainer, updates, self._loader, self._sharers())
            self.set_accumulation(len(updates[0]))
        elif (getattr(trainer, "max_completion_length", 0) or math.inf) > _LONGEST_ROLLOUT:
            trainer.max_completion_length = _LONGEST_ROLLOUT
            trainer.mask_truncated_completions = False  # our cut would mask every answer
            if (config := getattr(trainer, "generation_config", None)) is not None:
                config.max_new_tokens = _LONGEST_ROLLOUT
        with self._contained():
            return trainer.train(*call[0], **call[1])

    @contextlib.contextmanager
    def _contained(self) -> Iterator[None]:
        """Keep callbacks and saves from acting on the world. Steps and metrics still may."""
        with side_effects.stopped(), Patches() as patches:
            for name in ("training_step", "evaluation_loop"):
                patches.around(self.source, name, side_effects.allowed)
            yield

    def _sharers(self) -> int:
        """Return how many processes or GPUs would share an epoch, beyond those that really run."""
        if self.arguments.world_size > 1:
            return 1
        layout, replicas = self._sandbox.layout, self._sandbox.gpus.replicas
        processes = layout.processes if layout.is_counted else 1
        if processes * replicas > 1 and self.scheduler is not None:
            # A program that sizes its own schedule by a count has seen the one that holds here.
            source = "\n".join(self._sandbox.sources.texts())
            if "device_count" in source:
                return max(torch.cuda.device_count(), 1)
            if _COUNTS_PROCESSES.search(source):
                return replicas
        return processes * replicas

    def intercept_step(self, work: Callable[[Step], None]) -> Step:
        trainer, original = self.source, self.source.training_step

        def step(wrapped: Any, batches: Sequence[Any]) -> Callable[[Any], Any]:
            extra = trainer_names.step_arguments(trainer, batches)
            return lambda batch: original(wrapped, batch, *extra)

        trainer.training_step = lambda model, *_, **__: work(functools.partial(step, model))
        return lambda batches: step(trainer.model, batches)

    def around(self, patches: Any, hook: Hook, wrapper: Callable[..., Any]) -> None:
        if hook == "metrics":
            if self.compute_metrics is not None:
                patches.set(
                    self.source, "compute_metrics", functools.partial(wrapper, self.compute_metrics)
                )
        else:  # only the trainers that generate their batches have rewards
            patches.around(self.source, _METHODS[hook], wrapper, optional=hook == "rewards")

    def train_loader(self) -> Any:
        before = dict(vars(self.source))
        loader = self.source.get_train_dataloader()
        left = {
            name: value
            for name, value in vars(self.source).items()
            if before.get(name) is not value
        }
        self._loader = self._loader or RealLoader(loader, left)
        return loader

    def eval_loader(self, data: Any) -> Any:
        # Unpacked, so that a wrong signature counts as the user's error and not as ours.
        return self.source.get_eval_dataloader(*[data])

    def kept_columns(self) -> list[str] | None:
        is_pruned = self.source.args.remove_unused_columns
        return trainer_names.accepted_columns(self.source) if is_pruned else None

    def to_device(self, batch: Any) -> Any:
        return trainer_names.prepare_inputs(self.source, batch)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return self.source.accelerator.autocast()  # type: ignore[no-any-return]

    def clip_gradients(self) -> None:
        accelerator, limit = self.source.accelerator, self.arguments.max_grad_norm or torch.inf
        accelerator.sync_gradients = True
        accelerator.clip_grad_norm_(self.model.parameters(), limit)

    def set_accumulation(self, steps: int) -> None:
        if self.source.accelerator.gradient_accumulation_steps > 1:
            self.source.accelerator.gradient_accumulation_steps = steps
        self.arguments.gradient_accumulation_steps = steps

    def skip_to(self, step: int, per_epoch: int) -> Iterator[Callable[[], Any]]:
        trainer, handler = self.source, self.source.callback_handler
        handler.callbacks = _own_callbacks(trainer)
        trainer.state.global_step, trainer.state.epoch = step, step / per_epoch
        ends_epoch = ["on_epoch_end", "on_epoch_begin"] if step % per_epoch == 0 else []
        for event in ("on_step_end", *ends_epoch, "on_step_begin"):
            tell = side_effects.stopped()(getattr(handler, event))
            yield functools.partial(tell, trainer.args, trainer.state, trainer.control)

    def set_evaluation(self, data: Any, batch_size: int | None) -> None:
        self.source.eval_dataset = data
        if batch_size:
            self.source.args.per_device_eval_batch_size = batch_size

    def evaluate(self) -> None:
        self.source.evaluate()

    def predict(self, batch: Any, loss_only: bool, **generation: Any) -> Any:
        return self.source.prediction_step(self.model, batch, loss_only, **generation)

    def save_model(self) -> Path:
        folder = Path(self.source.args.output_dir, "final")
        with side_effects.stopped():
            self.source.save_model(str(folder))
        return folder

    def load_weights(self, folder: Path) -> None:
        trainer_names.load_weights(self.source, str(folder))

    def user_state(self) -> dict[str, float]:
        numbers = plain_state(self.source, self.name).items()
        return {
            path: n for path, n in numbers if path.rpartition(".")[2] not in trainer_names.COUNTERS
        }

    def phase_of(self, raised: Raised, started: bool) -> Phase:
        if "metric_for_best_model" in raised.text:  # older releases look it up as they save
            return "evaluation"
        for phase, names in trainer_names.PHASES:
            if names.intersection(raised.functions):
                return cast(Phase, phase)
        return "update" if started else "start"

    def misreads_own_files(self, raised: Raised) -> bool:
        return not trainer_names.READS_ITS_OWN_FILES.isdisjoint(raised.functions)
