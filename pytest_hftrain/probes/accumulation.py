"""Compares gradients that must agree: accumulated and whole, checkpointed and plain."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pytest_hftrain.core.finding import CannotJudge, Raised
from pytest_hftrain.probes import picks, schedule, sequences, trace
from pytest_hftrain.probes.batches import columns_of
from pytest_hftrain.probes.comparing import Effect, compare, distance
from pytest_hftrain.probes.live import Live, inside_training, replaced
from pytest_hftrain.probes.splits import train_split
from pytest_hftrain.probes.updates import excerpt, inner_optimizer, loss_scale
from pytest_hftrain.setup import internals
from pytest_hftrain.setup.bench import Bench, probe
from pytest_hftrain.setup.patches import Patches

# Below these, a gradient that differs does no harm that could be seen.
_HARMLESS_RECOMPUTING, _HARMLESS_WEIGHTING = 0.01, 0.2


def gradient(live: Live, batches: Sequence[Any]) -> torch.Tensor:
    live.finite_update(batches)
    return present_gradient(live)


def present_gradient(live: Live) -> torch.Tensor:
    trained = [p for p in live.model.parameters() if p.requires_grad]
    parts = [excerpt(p).zero_() if p.grad is None else excerpt(p.grad.to_dense()) for p in trained]
    return torch.cat(parts).double() / loss_scale(live.trainer)


def _nonzero_gradient(live: Live, batches: Sequence[Any]) -> torch.Tensor:
    found = gradient(live, batches)
    if not 0 < found.norm() < torch.inf:
        raise CannotJudge("The batch's gradient is zero or not finite, so it cannot be compared.")
    return found


def _rows(batch: Any, rows: Sequence[int]) -> Any:
    return replaced(batch, {name: t[list(rows)] for name, t in columns_of(batch).items() if t.ndim})


def _is_row_wise(bench: Bench, batch: Any, count: int) -> bool:
    shapes = [t.shape[:1] for t in columns_of(batch).values()]
    return (
        isinstance(batch, Mapping) and trace.trace(bench).may_shrink and set(shapes) == {(count,)}
    )


@probe("accumulating the same batch twice")
def scale(bench: Bench) -> float:
    """Return the gradient's norm for two equal micro-batches, over that for one batch of both."""
    count = picks.row_count(bench, 2)
    batch = picks.batch_of(bench, picks.rows(bench, count))
    # Where rows cannot be joined, one copy serves: its mean is that of two.
    whole = (
        _rows(batch, [*range(count)] * 2)
        if trace.task(bench).targets and _is_row_wise(bench, batch, count)
        else batch
    )

    def run(live: Live) -> float:
        live.silence_noise()
        return float(
            gradient(live, [batch, batch]).norm() / _nonzero_gradient(live, [whole]).norm()
        )

    return inside_training(bench, batch, run)


@probe("accumulating unequal batches")
def weighting(bench: Bench) -> Effect | None:
    """Compare a row with few targets and one with many, one by one and together."""
    task, split = trace.task(bench), train_split(bench)
    rows = [
        t
        for t in sequences.sampled(bench, split)
        if t.supervised.any() and len(t.ids) <= 4 * picks.WIDTH
    ]
    if not task.writes_text or len(rows) < 2 or not hasattr(bench.trainer, "get_batch_samples"):
        return None
    rows.sort(key=lambda tokens: len(tokens.targets))
    few, many = rows[len(rows) // 10], rows[-1 - len(rows) // 10]
    if len(many.targets) < 2 * len(few.targets):
        return None
    whole = bench.attempt(lambda: split.batch([few.row, many.row]))
    if isinstance(whole, Raised):
        raise bench.gap(whole)
    if not _is_row_wise(bench, whole, 2):
        return None

    def run(live: Live) -> Effect | None:
        live.silence_noise()
        return compare(
            live,
            lambda: _nonzero_gradient(live, [whole]),
            lambda: gradient(live, [_rows(whole, [0]), _rows(whole, [1])]),
            distance,
            _HARMLESS_WEIGHTING,
        )

    return inside_training(bench, whole, run)


@probe("comparing gradients with and without checkpointing")
def checkpointing(bench: Bench) -> Effect | None:
    """Dropout stays on: recomputing it with other random numbers is one of the faults."""
    batch = picks.first_batch(bench)

    def run(live: Live) -> Effect | None:
        if not (switches := internals.checkpointing_switches(live.model)):
            return None
        recomputed = functools.partial(_nonzero_gradient, live, [batch])
        if distance(recomputed(), recomputed()) > _HARMLESS_RECOMPUTING:
            raise CannotJudge("Two equal steps give different gradients, so none can be compared.")

        def plain() -> torch.Tensor:
            with Patches() as patches:
                for module, flag in switches:
                    patches.item(vars(module), flag, False)
                return recomputed()

        return compare(live, plain, recomputed, distance, _HARMLESS_RECOMPUTING)

    return inside_training(bench, batch, run)


@probe("stepping the optimizer on a gradient and on its multiple")
def ignores_scale(bench: Bench) -> bool:
    """Whether a constant factor on the gradient drops out of the update, as under Adam."""
    batch, rates = picks.first_batch(bench), schedule.peaks(bench)

    def update_size(factor: float, live: Live) -> float:
        trained = [p for p in live.model.parameters() if p.requires_grad]
        before = torch.cat([excerpt(p) for p in trained])
        for parameter in trained:
            parameter.grad = torch.randn_like(parameter) * factor
        for group, rate in zip(live.trainer.optimizer.param_groups, rates, strict=False):
            group["lr"] = max(rate, 1e-2)  # so that 16-bit weights move
        inner_optimizer(live.trainer.optimizer).step()
        return float((torch.cat([excerpt(p) for p in trained]) - before).norm())

    small, large = (
        inside_training(bench, batch, functools.partial(update_size, factor)) for factor in (1, 4)
    )
    return large < 2 * small
