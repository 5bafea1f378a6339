"""Steps under the configured precision, and compares them with full precision."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_hftrain.core.finding import CannotJudge, Raised
from pytest_hftrain.probes import accumulation, picks, rehearsal, schedule, updates
from pytest_hftrain.probes.comparing import distance, in_float32
from pytest_hftrain.probes.live import Live, attempt_in_training
from pytest_hftrain.probes.noise import epsilon
from pytest_hftrain.setup.bench import Bench, probe

_WIDTH = 256
# A loss scaler halves its scale at each overflow, from 65,536.
_MOST_STEPS, _ENOUGH_UPDATES = 24, 3
# Here rounding is what is measured, so these say how much of it a sound step has.
_USUAL_UNDER_BF16, _USUAL_OTHERWISE = 0.15, 0.03


def description(trainer: Any) -> list[str]:
    """Name what departs from plain float32."""
    model, arguments = trainer.model, trainer.args
    kinds = {str(p.dtype).removeprefix("torch.") for p in model.parameters()} - {"float32"}
    names = {"uint8": "4-bit", "int8": "8-bit"}
    found = [f"{name}=True" for name in ("fp16", "bf16", "tf32") if getattr(arguments, name, None)]
    found += sorted(f"{names.get(kind, kind)} weights" for kind in kinds)
    return found + ["torch.compile"] * bool(arguments.torch_compile)


@dataclass
class Steps:
    losses: list[float] = field(default_factory=list)
    applied: int = 0
    """The steps that the loss scaler did not skip."""
    changed: int = 0
    not_finite: list[str] = field(default_factory=list)
    raised: Raised | None = None


def _batches(bench: Bench) -> list[Any]:
    if not rehearsal.rehearse(bench).updates:
        raise CannotJudge("The trainer generates its own batches.")
    count = picks.row_count(bench)
    return [picks.batch_of(bench, picks.rows(bench, count, n * count), _WIDTH) for n in range(4)]


@probe("stepping under the configured precision")
def steps(bench: Bench) -> Steps:
    batches, rates, found = _batches(bench), schedule.peaks(bench), Steps()

    def run(live: Live) -> None:
        before = updates.excerpts(live.model)
        while found.applied < _ENOUGH_UPDATES and len(found.losses) < _MOST_STEPS:
            trip = live.update([batches[len(found.losses) % len(batches)]])[0]
            found.losses.append(trip.loss.detach().float().mean().item())
            if not math.isfinite(found.losses[-1]):
                return
            found.applied += live.step_optimizer(rates)
        after = updates.excerpts(live.model)
        found.changed = len(updates.differing(before, after))
        found.not_finite = [name for name, part in after.items() if not math.isfinite(part.sum())]

    found.raised = attempt_in_training(bench, batches[0], run)
    return found


@dataclass(frozen=True)
class Comparison:
    loss: float
    full_loss: float
    gradient_apart: float
    rounding: float


@probe("comparing with full precision")
def comparison(bench: Bench) -> Comparison | Raised:
    batch = _batches(bench)[0]

    def measure(live: Live, given: Any) -> tuple[float, torch.Tensor]:
        gradient = accumulation.gradient(live, [given])
        assert live.last
        return live.last.loss.detach().float().mean().item(), gradient

    def run(live: Live) -> Comparison:
        live.silence_noise()
        is_coarsest = epsilon(live.trainer) >= torch.finfo(torch.bfloat16).eps
        loss, gradient = measure(live, batch)
        with in_float32(live):
            full_loss, full = measure(live, batch)
        usual = _USUAL_UNDER_BF16 if is_coarsest else _USUAL_OTHERWISE
        return Comparison(loss, full_loss, distance(full, gradient), usual)

    return attempt_in_training(bench, batch, run)
