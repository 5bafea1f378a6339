"""The first steps of the user's own `train()`, with its late events brought forward."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers import TrainerCallback

from pytest_hftrain.core.finding import CannotJudge, Raised
from pytest_hftrain.probes import evaluation, examples, live, picks, trace
from pytest_hftrain.probes.evaluation import Evaluation, EvaluationWatch
from pytest_hftrain.probes.gradients import Gradients, GradientWatch
from pytest_hftrain.probes.memory import Memory, MemoryWatch
from pytest_hftrain.probes.splits import train_split
from pytest_hftrain.setup import internals
from pytest_hftrain.setup.bench import Bench, probe
from pytest_hftrain.setup.internals import Phase
from pytest_hftrain.setup.patches import Patches
from pytest_hftrain.tasks.task import Rollouts

STEPS = 5
EVENTS_STEP = 3
"""The step after which the run logs and evaluates."""
OWNERS: dict[Phase, str] = {
    "start": "loss_has_grad_fn",
    "forward": "loss_has_grad_fn",
    "backward": "gradients_reach_params",
    "update": "gradients_reach_params",
    "evaluation": "evaluation_runs",
    "checkpoint": "gradients_reach_params",
}
"""The check that reports an exception from each part of the run."""
_WHOLE_EVALUATION_SECONDS, _WHOLE_EVALUATION_VALUES = 30, 250_000_000

Updates = Sequence[Sequence[Any]]


@dataclass
class Rehearsal:
    updates: Updates
    """The batches of each step; none where the trainer's own loader was left in place."""
    row_count: int
    gradients: Gradients = field(default_factory=Gradients)
    memory: Memory = field(default_factory=Memory)
    evaluation: Evaluation | None = None
    evaluation_needs_all_rows: bool = False
    planned: int = 0
    steps_per_epoch: int = 0
    steps: int = 0
    step_seconds: float = 0.0
    raised: Raised | None = None
    phase: Phase = "start"

    def raised_in(self, *phases: Phase) -> Raised | None:
        return self.raised if self.phase in phases else None

    def require_reached(self, what: str) -> None:
        """Called where facts are missing: if the run died, that is another check's finding."""
        if self.raised:
            raise CannotJudge(f"The run raised before {what}.", OWNERS[self.phase])


class Director(TrainerCallback):  # type: ignore[misc]
    """Comes last among the callbacks, and says when the run logs, evaluates, saves and stops."""

    def __init__(self, bench: Bench, enough: Callable[[int], bool], evaluates: bool) -> None:
        self._bench, self._enough, self._evaluates = bench, enough, evaluates
        self.started = False
        self.step_seconds = self._began = 0.0

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.started, self._began = True, time.monotonic()
        self._bench.progress(f"training, step {state.global_step + 1}")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.step_seconds = time.monotonic() - self._began
        events = state.global_step == min(EVENTS_STEP, state.max_steps)
        control.should_log |= events and args.logging_strategy != "no"
        control.should_evaluate = events and self._evaluates
        control.should_save = False
        control.should_training_stop |= self._enough(state.global_step)
        if control.should_evaluate:
            self._bench.progress("evaluating")

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_evaluate = control.should_save = False


def stage(bench: Bench, trainer: Any, updates: Updates, callbacks: Sequence[Any]) -> None:
    live.prepare(bench, trainer)
    if updates:
        live.script(trainer, train_split(bench), updates)
    trainer.callback_handler.callbacks += callbacks


@probe("rehearsing the run")
def rehearse(bench: Bench) -> Rehearsal:
    """Run on few and short rows. What raises there must raise on real ones too, to count."""
    split, count = train_split(bench), picks.row_count(bench)
    updates, small = _updates(bench, count, picks.WIDTH), evaluation.plan(bench)
    run = _run(bench, updates, count, small)
    if run.raised_in("forward", "backward") and updates and not _is_plain(run):
        updates, count = _updates(bench, split.batch_size, None), split.batch_size
        run = _run(bench, updates, count, small)
    if run.raised_in("evaluation") and small and not _covers(bench, run):
        if _can_evaluate_all(bench, run):
            return _run(bench, updates, count, evaluation.plan(bench, whole=True))
        sizes = [str(len(found)) for found in evaluation.evaluation_splits(bench)]
        if run.raised and _counts_on_all_rows(run.raised, sizes):
            run = _run(bench, updates, count, None)
            run.evaluation_needs_all_rows = True
    return run


def _is_plain(run: Rehearsal) -> bool:
    """Whether the fault is in the loss itself, whatever the batch."""
    return bool(run.gradients.odd_loss) or not run.gradients.loss_has_graph


def _covers(bench: Bench, run: Rehearsal) -> bool:
    assert run.evaluation
    whole = {s.name: list(range(len(s))) for s in evaluation.evaluation_splits(bench)}
    return run.evaluation.rows == whole and not run.evaluation.is_cropped


def _counts_on_all_rows(raised: Raised, sizes: list[str]) -> bool:
    return any(size in raised.text for size in sizes) or raised.kind in ("IndexError", "KeyError")


def _can_evaluate_all(bench: Bench, run: Rehearsal) -> bool:
    task = trace.task(bench)
    values = seconds = 0.0
    for split in evaluation.evaluation_splits(bench):
        if not split.is_whole:
            return False
        largest = examples.by_size(bench, split)[-1]
        width = largest.shapes[task.tokens][-1] if task.tokens in largest.shapes else 1
        targets = largest.columns[task.targets].size if task.targets in largest.columns else 1
        values += len(split) * targets * (task.classes or 1)
        seconds += len(split) / run.row_count * max(width / picks.WIDTH, 1) * run.step_seconds / 4
    return values <= _WHOLE_EVALUATION_VALUES and seconds <= _WHOLE_EVALUATION_SECONDS


def _updates(bench: Bench, count: int, width: int | None) -> Updates:
    """Repeat one update up to the events, so that memory is comparable; then vary the rows."""
    if isinstance(trace.task(bench), Rollouts):
        return []
    split = train_split(bench)
    accumulated = range(min(bench.trainer.args.gradient_accumulation_steps, 2))

    def update(rows: int, skip: int) -> list[Any]:
        numbers = (picks.rows(bench, rows, (skip + index) * count) for index in accumulated)
        return [picks.batch_of(bench, chosen, width) for chosen in numbers]

    last = min(split.last_batch_size, count)
    return [*[update(count, 0)] * EVENTS_STEP, update(last, 2), update(count, 4)]


def _run(bench: Bench, updates: Updates, count: int, chosen: evaluation.Plan | None) -> Rehearsal:
    run = Rehearsal(updates, count)
    with bench.borrowed() as trainer, Patches() as patches:
        director = Director(bench, lambda step: step >= STEPS, evaluates=chosen is not None)
        memory = MemoryWatch(trainer)
        stage(bench, trainer, updates, [memory, director])
        run.gradients, run.memory = GradientWatch(trainer, patches).facts, memory.facts
        run.evaluation = EvaluationWatch(trainer, patches, chosen).facts if chosen else None
        outcome = bench.attempt(trainer.train)
        if isinstance(outcome, Raised):
            run.raised, run.phase = outcome, internals.phase_of(outcome.functions, director.started)
        state = trainer.state
        run.planned, run.steps = state.max_steps, state.global_step
        run.steps_per_epoch = round(run.steps / state.epoch) if state.epoch else run.planned
        run.step_seconds = director.step_seconds
    return run
