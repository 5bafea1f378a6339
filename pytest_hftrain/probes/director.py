"""Stages a short run of the user's `train()`: when it logs, evaluates, saves and stops."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from transformers import TrainerCallback

from pytest_hftrain.probes import scripting
from pytest_hftrain.probes.splits import train_split
from pytest_hftrain.probes.updates import limit_loss_scale
from pytest_hftrain.setup import internals
from pytest_hftrain.setup.bench import Bench, reseed

STEPS = 5
EVENTS_STEP = 3
"""The step after which the run logs, evaluates and saves."""

Updates = Sequence[Sequence[Any]]


class Director(TrainerCallback):  # type: ignore[misc]
    """Comes last among the callbacks. It brings forward only what the real run would do."""

    def __init__(
        self,
        bench: Bench,
        enough: Callable[[int], bool],
        evaluates: bool = False,
        saves: bool = False,
        events_step: int = EVENTS_STEP,
    ) -> None:
        self._events_step = events_step
        self._bench, self._enough = bench, enough
        self._evaluates, self._saves = evaluates, saves
        self.started = False
        self.step_seconds = self._began = 0.0

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.started, self._began = True, time.monotonic()
        self._bench.progress(f"training, step {state.global_step + 1}")
        reseed(state.global_step)  # so that runs can be compared, whatever came between the steps

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.step_seconds = time.monotonic() - self._began
        events = state.global_step == min(self._events_step, state.max_steps)
        control.should_training_stop |= self._enough(state.global_step)
        logs = args.logging_strategy == "epoch" or (
            args.logging_strategy == "steps" and state.logging_steps <= state.max_steps
        )
        control.should_log |= events and logs
        control.should_evaluate = events and self._evaluates and args.eval_strategy != "no"
        control.should_save = events and self._saves and args.save_strategy != "no"
        if control.should_evaluate or control.should_save:
            self._bench.progress("evaluating" if control.should_evaluate else "saving a checkpoint")

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_save:
            self._bench.progress("saving a checkpoint")

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_evaluate = control.should_save = False


class _SettledScale(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, scale: float) -> None:
        self._trainer, self._scale = trainer, scale

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        limit_loss_scale(self._trainer, self._scale)  # a resumed run has loaded its own by now


def stage(
    bench: Bench,
    trainer: Any,
    updates: Updates,
    callbacks: Sequence[Any],
    loss_scale: float = math.inf,
) -> None:
    """Without `updates`, the trainer's own loader stays in place.

    A loss scaler starts at `loss_scale` at most: a short run has no steps to spare for its search.
    """
    scripting.prepare(bench, trainer)
    if updates:
        scripting.script(bench, trainer, train_split(bench), updates)
    else:
        internals.shorten_rollouts(trainer)
    trainer.callback_handler.callbacks += [_SettledScale(trainer, loss_scale), *callbacks]
