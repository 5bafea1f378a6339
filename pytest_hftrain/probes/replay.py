"""One step and a short run on the fixed rows, with all that is random held still.

Each is run again with other seeds and other rounding, which shows how far its figures may move.
"""

from __future__ import annotations

import functools
import inspect
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback

from pytest_hftrain.core.baseline import Layer
from pytest_hftrain.core.finding import CannotJudge, Raised
from pytest_hftrain.core.frames import is_users
from pytest_hftrain.probes import evaluation, fixed, noise, provenance, rehearsal, schedule, trace
from pytest_hftrain.probes.director import Director, stage
from pytest_hftrain.probes.layers import pattern
from pytest_hftrain.probes.live import Live, inside_training
from pytest_hftrain.probes.splits import train_split
from pytest_hftrain.probes.updates import limit_loss_scale, loss_scale
from pytest_hftrain.setup.bench import Bench, probe, reseed
from pytest_hftrain.setup.patches import Patches
from pytest_hftrain.setup.pins import pin
from pytest_hftrain.tasks.task import Rollouts

_STEPS, _EVALUATION_ROWS, _SCHEDULE_POINTS = 5, 8, 5
# A step that overflows is skipped, and could not be compared with a recording made in float32.
_CALM_SCALE = 128.0
_MARGIN = 10
"""How many times the measured noise a figure may move."""

Figures = dict[str, float]


def _update(bench: Bench, number: int, variant: int) -> list[Any]:
    if isinstance(trace.task(bench), Rollouts):
        raise CannotJudge("The trainer generates its own batches.")
    accumulated = min(bench.trainer.args.gradient_accumulation_steps, 2)
    return [
        fixed.short_batch(bench, train_split(bench), number * accumulated + index, variant)
        for index in range(accumulated)
    ]


def _hold_still(bench: Bench, trainer: Any, variant: int) -> None:
    pin(provenance.random_parameters(bench, trainer).values())
    noise.silence(trainer)
    limit_loss_scale(trainer, _CALM_SCALE)
    if variant:
        noise.jitter(trainer.model)


def _spread(runs: Sequence[Figures], name: str) -> float:
    gaps = [abs(run.get(name, math.nan) - runs[0][name]) for run in runs]
    return max(gap for gap in gaps if math.isfinite(gap))


def _layer(runs: Sequence[Figures], floor: Callable[[str, float], float]) -> Layer:
    layer = Layer()
    for name, value in runs[0].items():
        if math.isfinite(value):
            layer.measure(name, value, floor(name, abs(value)) + _MARGIN * _spread(runs, name))
        else:
            layer.exact[name] = str(value)
    return layer


@probe("taking one step on the fixed rows")
def step(bench: Bench) -> Layer:
    runs = []
    for variant in range(3):
        batches = _update(bench, 0, variant)
        work = functools.partial(_step, bench, batches, variant)
        runs.append(inside_training(bench, batches[0], work))
    epsilon, whole = noise.epsilon(bench.trainer), runs[0]["gradient norm"]

    def floor(name: str, size: float) -> float:
        if name == "loss":
            return max(epsilon / 2, 1e-4) * max(size, 0.1)
        return max(4 * epsilon, 1e-3) * max(size, 0.1 * whole if math.isfinite(whole) else 0)

    return _layer(runs, floor)


def _step(bench: Bench, batches: list[Any], variant: int, live: Live) -> Figures:
    _hold_still(bench, live.trainer, variant)
    reseed(variant)
    loss = sum(float(trip.logged.float().mean()) for trip in live.update(batches))
    squares: Figures = defaultdict(float)
    for name, parameter in live.model.named_parameters():
        if parameter.grad is not None:
            norm = _norm(parameter.grad.to_dense()) / loss_scale(live.trainer)
            squares[f"gradient norm of {pattern(name)}"] += norm**2
    squares["gradient norm"] = sum(squares.values())
    return {"loss": loss} | {name: math.sqrt(square) for name, square in squares.items()}


def _norm(tensor: torch.Tensor) -> float:
    """In double precision: a long sum of floats depends on how threads share it."""
    return math.hypot(
        *(float(part.cpu().double().norm()) for part in tensor.flatten().split(1 << 20))
    )


class _Follower(TrainerCallback):  # type: ignore[misc]
    def __init__(self, bench: Bench, trainer: Any, variant: int) -> None:
        self._bench, self._trainer, self._variant = bench, trainer, variant
        self.figures: Figures = defaultdict(float)
        self._before: list[tuple[torch.Tensor, torch.Tensor]] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _hold_still(self._bench, self._trainer, self._variant)
        trained = (p for p in self._trainer.model.parameters() if p.requires_grad)
        self._before = [(p, p.detach().to("cpu", copy=True)) for p in trained]

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        reseed(state.global_step + _STEPS * self._variant)
        rates = [float(group.get("lr") or 0) for group in self._trainer.optimizer.param_groups]
        self.figures[f"step {state.global_step + 1}: learning rate"] = max(rates)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        moves = (_norm(p.detach().cpu().float() - before) for p, before in self._before)
        self.figures[f"step {state.global_step}: distance moved"] = math.hypot(*moves)

    def training_step(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)
        self.figures[f"step {self._trainer.state.global_step + 1}: loss"] += float(
            loss.float().mean()
        )
        return loss


@probe("following a few steps on the fixed rows")
def trajectory(bench: Bench) -> Layer:
    plan = _evaluation_plan(bench)
    with Patches() as patches:  # a baseline holds on a runner with any number of GPUs
        patches.set(bench.sandbox.gpus, "replicas", 1)
        runs = [_follow(bench, plan, variant) for variant in range(2)]
        played = schedule.play(bench)
    epsilon = noise.epsilon(bench.trainer)
    splits = evaluation.evaluation_splits(bench)
    may_flip = epsilon > 1e-4 or any(fixed.random_columns(bench, split) for split in splits)

    def floor(name: str, size: float) -> float:
        if name.endswith("learning rate"):
            return 1e-5 * size
        if name.endswith("moved"):
            return max(8 * epsilon, 5e-3) * size
        if name.endswith("loss"):
            return max(epsilon, 5e-4) * max(size, 0.1)
        # Under coarse rounding a close call goes the other way, and a metric counts it whole.
        return (2.5 / _EVALUATION_ROWS if may_flip else 1e-3) * (100 if size > 5 else max(size, 1))

    layer = _layer(runs, floor)
    layer.exact["planned steps"] = played.planned
    if played.steps and played.steps[-1] >= 0.99 * (played.planned - 1):
        for share in np.linspace(0, 1, _SCHEDULE_POINTS)[1:]:
            rate = played.rates[int(share * (len(played.rates) - 1))]
            layer.measure(
                f"learning rate at {share:.0%} of the run", rate, 1e-5 * max(played.rates)
            )
    return layer


def _evaluation_plan(bench: Bench) -> evaluation.Plan | None:
    run = rehearsal.rehearse(bench)
    if not run.plan or not run.evaluation or run.evaluation.metrics is None:
        return None
    if run.plan.batch_size is None:  # its metrics need every row
        return run.plan
    splits = evaluation.evaluation_splits(bench)
    rows = {
        s.name: [r.example.row for r in fixed.rows(bench, s)[:_EVALUATION_ROWS]] for s in splits
    }
    return evaluation.plan_of(splits, rows, run.plan.batch_size, run.plan.crop)


def _has_own_loss(trainer: Any) -> bool:
    is_overridden = is_users(inspect.unwrap(type(trainer).compute_loss).__code__.co_filename)
    return is_overridden or getattr(trainer, "compute_loss_func", None) is not None


def _per_batch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Releases differ in the count of tokens that they divide the evaluation's loss by."""
    kwargs.pop("num_items_in_batch", None)
    return original(*args, **kwargs)


def _follow(bench: Bench, plan: evaluation.Plan | None, variant: int) -> Figures:
    updates = [_update(bench, number, variant) for number in range(_STEPS)]
    task, mask = trace.task(bench), fixed.mask_id(bench)

    def predict(original: Callable[..., Any], model: Any, inputs: Any, /, *a: Any, **k: Any) -> Any:
        return original(model, fixed.with_own_masks(inputs, task, mask), *a, **k)

    with bench.borrowed() as trainer, Patches() as patches:
        follower = _Follower(bench, trainer, variant)
        stage(bench, trainer, updates, [Director(bench, lambda step: step >= _STEPS), follower])
        patches.around(trainer, "training_step", follower.training_step)
        if isinstance(raised := bench.attempt(trainer.train), Raised):
            raise CannotJudge(f"The run raised {raised.kind} on the fixed rows.", "weights_update")
        if plan is None:
            return dict(follower.figures)
        patches.around(trainer, "prediction_step", predict)
        if not _has_own_loss(trainer):
            patches.around(trainer, "compute_loss", _per_batch)
        seen = evaluation.EvaluationWatch(trainer, patches, plan).facts
        bench.attempt(trainer.evaluate)
    own = tuple(
        name for call in seen.calls if isinstance(call.result, Mapping) for name in call.result
    )
    # What else a trainer logs differs from release to release.
    losses = {
        "eval_loss",
        *(f"eval_{split.key}_loss" for split in evaluation.evaluation_splits(bench)),
    }
    return follower.figures | {
        name: float(value)
        for name, value in (seen.metrics or {}).items()
        if isinstance(value, numbers.Real) and (name.endswith(own) or name in losses)
    }
