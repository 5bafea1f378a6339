"""What each rank does under `--hftrain-ranks`. All do the same, in the same order."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainerCallback

from pytest_hftrain.probes import accumulation, epoch, evaluation, live, noise, rollouts, updates
from pytest_hftrain.probes.batches import cropped, volume
from pytest_hftrain.probes.director import EVENTS_STEP, Director, stage
from pytest_hftrain.probes.ragged import Array
from pytest_hftrain.probes.satellite import Job
from pytest_hftrain.probes.splits import all_splits
from pytest_hftrain.probes.trace import has_decoder
from pytest_hftrain.setup import internals
from pytest_hftrain.setup.bench import Bench
from pytest_hftrain.setup.patches import Patches

_STEPS = EVENTS_STEP + 1
_TOKENS_A_BATCH = 1024


@dataclass(frozen=True)
class Brief:
    may_crop: bool
    evaluation_rows: Mapping[str, list[int]]
    evaluation_batch_size: int | None
    loss_scale: float
    batches: list[Any]
    """One for each rank, to take the gradient of; none where the trainer makes its own."""
    weights: Mapping[str, torch.Tensor]
    """Those that came from no checkpoint, as the single process has them."""


@dataclass
class Facts:
    steps: int = 0
    started: bool = False
    is_sharded: bool = False
    unused: list[str] = field(default_factory=list)
    """Trainable parameters that the last backward pass gave no gradient."""
    wrapper_was_called: bool = False
    weights: Mapping[str, Array] = field(default_factory=dict)
    evaluated: int = 0
    """Rows that went through this rank's prediction step."""
    gathered: list[tuple[int, int]] = field(default_factory=list)
    """For each call of `compute_metrics`: the rows that it got, and those that the set has."""
    saved: bool = False
    written: set[str] = field(default_factory=set)
    ran: bool = False
    epoch: epoch.Epoch | None = None
    gradient: torch.Tensor | None = None
    loss: float = math.nan
    """Of the batch that the gradient was taken of."""


def run(bench: Bench, job: Job) -> None:
    brief: Brief = job.brief()
    job.report.facts = facts = Facts()
    bench.progress("starting to train")
    plan = None
    if brief.evaluation_rows:
        splits = [split for split in all_splits(bench) if split.name in brief.evaluation_rows]
        rows = {s.name: [n for n in brief.evaluation_rows[s.name] if n < len(s)] for s in splits}
        plan = evaluation.plan_of(splits, rows, brief.evaluation_batch_size, brief.may_crop)
    with bench.borrowed() as trainer, Patches() as patches:
        _train(bench, trainer, patches, brief, plan, facts, str(job.folder / "output_dir"))
    facts.ran = True
    bench.progress("following the loader through an epoch")
    with bench.borrowed() as trainer:
        facts.epoch = epoch.follow(trainer)
    if brief.batches and not facts.is_sharded:
        bench.progress("taking a gradient")
        _take_gradient(bench, brief, brief.batches[job.report.rank], facts)
    torch.distributed.barrier()  # a rank that left early would look like a crash to the others


class _Watch(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, facts: Facts) -> None:
        self._trainer, self._facts = trainer, facts

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, facts = self._trainer, self._facts
        facts.started, facts.is_sharded = (
            True,
            trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled,
        )
        trainer.model_wrapped.register_forward_pre_hook(
            lambda *_: setattr(facts, "wrapper_was_called", True)
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._facts.steps = state.global_step
        if not self._facts.is_sharded:
            self._facts.weights = updates.excerpts(self._trainer.model)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._facts.saved = True


def _train(
    bench: Bench,
    trainer: Any,
    patches: Patches,
    brief: Brief,
    plan: evaluation.Plan | None,
    facts: Facts,
    folder: str,
) -> None:
    """The loader and its batch size stay: which weights go unused can depend on them."""

    def step(original: Callable[..., Any], model: Any, batch: Any, /, *args: Any, **kw: Any) -> Any:
        if brief.may_crop and volume(batch) > _TOKENS_A_BATCH:
            width = max(_TOKENS_A_BATCH // trainer.args.train_batch_size, 32)
            batch = cropped(batch, width, has_decoder(trainer.model))
        loss = original(model, batch, *args, **kw)
        named = trainer.model.named_parameters()
        facts.unused = [name for name, p in named if p.requires_grad and p.grad is None]
        return loss

    def note_write(event: str, args: tuple[Any, ...]) -> None:
        replaces = event == "open" and args[2] & os.O_TRUNC
        if replaces and isinstance(args[0], str | os.PathLike) and not facts.ran:
            facts.written.add(os.path.abspath(args[0]).removeprefix(folder + os.sep))

    director = Director(bench, lambda step: step >= _STEPS, evaluates=plan is not None, saves=True)
    stage(bench, trainer, [], [_Watch(trainer, facts), director], brief.loss_scale)
    trainer.args.output_dir = folder
    internals.set_accumulation(trainer, min(trainer.args.gradient_accumulation_steps, 2))
    patches.around(trainer, "training_step", step)
    rollouts.watch_rewards(trainer, patches)
    seen = evaluation.EvaluationWatch(trainer, patches, plan).facts if plan else None
    sys.addaudithook(note_write)
    trainer.train()
    if plan and trainer.args.eval_strategy == "no":
        bench.progress("evaluating")
        trainer.evaluate()
    if seen:
        facts.evaluated, facts.gathered = seen.stepped, [(c.gathered, c.rows) for c in seen.calls]


def _take_gradient(bench: Bench, brief: Brief, batch: Any, facts: Facts) -> None:
    def take(alive: live.Live) -> None:
        alive.silence_noise()
        for name, parameter in noise.parameters_of(alive.trainer).items():
            if name in brief.weights and brief.weights[name].shape == parameter.shape:
                parameter.data = brief.weights[name].to(parameter.device)
        facts.gradient, facts.loss = accumulation.gradient(alive, [batch]), alive.last_loss

    live.attempt_in_training(bench, batch, take)
