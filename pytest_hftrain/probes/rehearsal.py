"""The first steps of the user's own `train()`, with its late events brought forward."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_hftrain.core.finding import CannotJudge, Raised
from pytest_hftrain.probes import evaluation, examples, picks, schedule, trace
from pytest_hftrain.probes.calls import Calls, CallWatch
from pytest_hftrain.probes.director import EVENTS_STEP, STEPS, Director, Updates, stage
from pytest_hftrain.probes.evaluation import Evaluation, EvaluationWatch, Plan
from pytest_hftrain.probes.gradients import Gradients, GradientWatch
from pytest_hftrain.probes.live import Live, attempt_in_training
from pytest_hftrain.probes.memory import Memory, MemoryWatch
from pytest_hftrain.probes.rollouts import Rewards, watch_rewards
from pytest_hftrain.probes.saving import Saved, SaveWatch
from pytest_hftrain.probes.splits import train_split
from pytest_hftrain.probes.updates import UpdateWatch, WeightFacts, loss_scale, may_overflow
from pytest_hftrain.setup import internals
from pytest_hftrain.setup.bench import Bench, probe
from pytest_hftrain.setup.internals import Phase
from pytest_hftrain.setup.patches import Patches
from pytest_hftrain.tasks.task import Rollouts

OWNERS: dict[Phase, str] = {
    "start": "loss_has_grad_fn",
    "forward": "loss_has_grad_fn",
    "backward": "gradients_reach_params",
    "update": "weights_update",
    "evaluation": "evaluation_runs",
    "checkpoint": "checkpoint_saves",
}
"""The check that reports an exception from each part of the run."""
_WHOLE_EVALUATION_SECONDS, _WHOLE_EVALUATION_VALUES = 30, 250_000_000


@dataclass
class Rehearsal:
    updates: Updates
    """The batches of each step; none where the trainer's own loader was left in place."""
    row_count: int
    loss_scale: float
    """Where a loss scaler settles on these batches."""
    gradients: Gradients = field(default_factory=Gradients)
    memory: Memory = field(default_factory=Memory)
    weights: WeightFacts = field(default_factory=WeightFacts)
    after_step: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    """Excerpts of the trained weights."""
    calls: Calls = field(default_factory=Calls)
    rewards: Rewards | None = None
    saved: Saved = field(default_factory=Saved)
    plan: Plan | None = None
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


def _settled_scale(bench: Bench, updates: Updates) -> float:
    """Return half the highest loss scale without overflow, as the steps will move the weights."""

    def search(live: Live) -> float:
        for update in updates[EVENTS_STEP - 1 :]:
            live.finite_update(update)
        return loss_scale(live.trainer) / 2

    if not updates or not may_overflow(bench.trainer):
        return math.inf
    found = attempt_in_training(bench, updates[0][0], search)
    return math.inf if isinstance(found, Raised) else found


def _run(bench: Bench, updates: Updates, count: int, plan: Plan | None) -> Rehearsal:
    run = Rehearsal(updates, count, _settled_scale(bench, updates), plan=plan)
    peaks = schedule.peaks(bench)
    with bench.borrowed() as trainer, Patches() as patches:
        director = Director(
            bench, lambda step: step >= STEPS, evaluates=plan is not None, saves=True
        )
        memory, weights = MemoryWatch(trainer), UpdateWatch(trainer, patches, peaks)
        calls = CallWatch(trainer, patches)
        saves = SaveWatch(bench, trainer, calls.facts)
        stage(bench, trainer, updates, [memory, weights, calls, saves, director], run.loss_scale)
        run.memory, run.calls, run.saved = memory.facts, calls.facts, saves.facts
        run.weights, run.after_step = weights.facts, weights.after_step
        run.gradients = GradientWatch(trainer, patches).facts
        run.evaluation = EvaluationWatch(trainer, patches, plan).facts if plan else None
        run.rewards = None if updates else watch_rewards(trainer, patches)

        def train_evaluate_and_save() -> None:
            """What the run does not do by itself, people do after it."""
            trainer.train()
            if plan and trainer.args.eval_strategy == "no":
                bench.progress("evaluating")
                trainer.evaluate()
            if trainer.args.save_strategy == "no":
                saves.save_at_the_end()

        if raised := bench.attempt(train_evaluate_and_save):
            run.raised, run.phase = raised, internals.phase_of(raised, director.started)
            saves.explain_failure()
        state = trainer.state
        run.planned, run.steps = state.max_steps, state.global_step
        run.steps_per_epoch = round(run.steps / state.epoch) if state.epoch else run.planned
        run.step_seconds = director.step_seconds
    return run
