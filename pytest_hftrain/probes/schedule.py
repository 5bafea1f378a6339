"""Plays the real scheduler, and the user's callbacks, through the whole planned run."""

from __future__ import annotations

import functools
import math
import time
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pytest_hftrain.core.finding import CannotJudge, Raised
from pytest_hftrain.probes import picks
from pytest_hftrain.probes.live import Live, attempt_in_training, inside_training
from pytest_hftrain.probes.updates import inner_optimizer
from pytest_hftrain.setup.bench import Bench, probe

_MOST_STEPS = 20_000
_SECONDS = 5


@dataclass
class Schedule:
    planned: int = 0
    name: str = ""
    steps: list[int] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    """At each of `steps`, the greatest rate of any group."""
    peaks: list[float] = field(default_factory=list)
    """For each group."""
    bases: list[float] = field(default_factory=list)
    """The configured rate of each group."""
    declared: dict[str, int] = field(default_factory=dict)
    """The lengths that the scheduler was made with, by the name of the argument."""
    drives_another_optimizer: bool = False
    follows_a_metric: bool = False
    mode: str | None = None
    """Whether it takes "min" or "max" of that metric for the better."""
    raised: Raised | None = None

    @property
    def base(self) -> float:
        return max(self.bases, default=0.0)


@probe("playing the schedule through the planned run")
def schedule(bench: Bench) -> Schedule:
    return play(bench)


def play(bench: Bench) -> Schedule:
    found = Schedule()
    found.raised = attempt_in_training(
        bench, picks.first_batch(bench), lambda live: _play(live, found)
    )
    return found


def _play(live: Live, found: Schedule) -> None:
    trainer = live.trainer
    scheduler, found.planned = trainer.lr_scheduler, trainer.state.max_steps
    if scheduler is None or trainer.optimizer is None:
        return
    groups = trainer.optimizer.param_groups
    found.name = type(scheduler).__name__
    found.follows_a_metric = "Plateau" in found.name or "Greedy" in found.name
    found.mode = getattr(scheduler, "mode", None) if found.follows_a_metric else None
    driven = inner_optimizer(getattr(scheduler, "optimizer", trainer.optimizer))
    found.drives_another_optimizer = (
        driven.param_groups is not groups and driven is not inner_optimizer(trainer.optimizer)
    )
    if any(group.get("lr") is None or group.get("relative_step") for group in groups):
        return  # the optimizer chooses its own rates
    found.bases = [float(group.get("initial_lr", group["lr"])) for group in groups]
    found.declared = _declared(scheduler)
    # A closed-form schedule can be jumped through. Others are followed as far as time allows.
    stride = math.ceil(found.planned / _MOST_STEPS) if hasattr(scheduler, "lr_lambdas") else 1
    deadline, table = time.monotonic() + _SECONDS, []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of stepping before the optimizer has
            for step in range(0, 1 if found.follows_a_metric else found.planned, stride):
                table.append([float(group["lr"]) for group in groups])
                found.steps.append(step)
                if found.follows_a_metric or time.monotonic() > deadline:
                    break
                if stride > 1:
                    scheduler.last_epoch = step + stride - 1
                scheduler.step()
    finally:
        found.rates, found.peaks = np.max(table, 1).tolist(), np.max(table, 0).tolist()


def _declared(scheduler: Any) -> dict[str, int]:
    keywords = getattr(next(iter(getattr(scheduler, "lr_lambdas", ())), None), "keywords", {})
    names = ("num_training_steps", "num_warmup_steps", "T_max", "total_steps", "step_size")
    stated = {**vars(scheduler), **keywords}
    return {name: int(stated[name]) for name in names if isinstance(stated.get(name), int | float)}


def peaks(bench: Bench) -> list[float]:
    try:
        found = schedule(bench)
    except CannotJudge:
        return []
    # A run over a sample may end within the warm-up. Under the Noam schedule, the base is no rate.
    return found.bases if bench.sandbox.replacements.is_sample and found.base < 0.1 else found.peaks


@dataclass(frozen=True)
class Thaw:
    step: int
    parameters: list[str]
    callback: str


@probe("playing the callbacks through the planned run")
def late_thaw(bench: Bench) -> Thaw | None:
    """Return the parameters that a callback unfreezes later on, and the optimizer never gets."""
    callbacks = bench.trainer.callback_handler.callbacks
    if all(type(callback).__module__.startswith("transformers.") for callback in callbacks):
        return None
    return inside_training(bench, picks.first_batch(bench), lambda live: _advance(bench, live))


def _advance(bench: Bench, live: Live) -> Thaw | None:
    trainer, state = live.trainer, live.trainer.state
    handler = trainer.callback_handler
    handler.callbacks = [
        c for c in handler.callbacks if not type(c).__module__.startswith("transformers.")
    ]

    def left_out() -> dict[str, Any]:
        held = {id(p) for group in trainer.optimizer.param_groups for p in group["params"]}
        return {n: p for n, p in live.model.named_parameters() if id(p) not in held}

    frozen = {name: p for name, p in left_out().items() if not p.requires_grad}
    epochs = state.num_train_epochs if 0 < state.num_train_epochs <= state.max_steps else 1
    per_epoch = math.ceil(state.max_steps / epochs)
    # Each step of a short run; of a long one its start, its round numbers and its epochs' ends.
    round_ = 10 ** max(len(str(state.max_steps)) - 3, 0)
    steps = sorted(
        {
            *range(1, 200),
            *range(round_, state.max_steps, round_),
            *range(per_epoch, state.max_steps, per_epoch),
        }
    )
    deadline = time.monotonic() + _SECONDS
    for step in (step for step in steps if frozen and step < state.max_steps):
        state.global_step, state.epoch = step, step / per_epoch
        ends_epoch = ["on_epoch_end", "on_epoch_begin"] if step % per_epoch == 0 else []
        for event in ("on_step_end", *ends_epoch, "on_step_begin"):
            call = functools.partial(getattr(handler, event), trainer.args, state, trainer.control)
            if isinstance(raised := bench.attempt(call), Raised) and not bench.gaps:
                bench.gap(raised)  # it may count on logs that were never written, so go on
        if any(p.requires_grad for p in frozen.values()):
            if thawed := [n for n, p in left_out().items() if p.requires_grad and n in frozen]:
                return Thaw(step, thawed, ", ".join(type(c).__name__ for c in handler.callbacks))
            frozen = {name: p for name, p in frozen.items() if not p.requires_grad}
        if time.monotonic() > deadline:
            break
    return None
