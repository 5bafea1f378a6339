"""Projects the growth of live tensors over the planned run."""

from __future__ import annotations

import itertools
import time
from dataclasses import dataclass
from typing import Any

from pytest_hftrain.core.finding import CannotJudge, Raised
from pytest_hftrain.probes import examples, rehearsal, trace
from pytest_hftrain.probes.batches import volume
from pytest_hftrain.probes.director import EVENTS_STEP, STEPS, Director, stage
from pytest_hftrain.probes.memory import Memory, MemoryWatch
from pytest_hftrain.probes.splits import train_split
from pytest_hftrain.setup.bench import Bench, probe

_MOST_STEPS, _MOST_SECONDS, _MOST_BYTES = 120, 10, 1_500_000_000
# Below this a step keeps a few numbers, whose size does not follow the batch's.
_SCALARS = 64


@dataclass(frozen=True)
class Growth:
    per_step: float
    """Bytes, scaled to the configured batch."""
    steps: int
    """Over how many steps it adds up."""
    watched: int
    holder: str = ""
    levels_off: bool = False

    @property
    def total(self) -> float:
        return self.per_step * self.steps


@probe("watching memory from step to step")
def growth(bench: Bench) -> Growth:
    run = rehearsal.rehearse(bench)
    counts = run.memory.after_step[:EVENTS_STEP]
    if len(counts) < EVENTS_STEP:
        run.require_reached("its third step")
        raise CannotJudge(f"The whole run has {run.planned} steps, too few for a trend.")
    first = Growth(per_real_step(bench, run, counts, _SCALARS), run.planned, len(counts))
    if first.total <= bench.settings.memory_growth_mb * 1e6:
        return first
    # Buffers that are emptied at each log or epoch, or that keep the latest few, level off.
    memory, period = _long_run(bench, run)
    counts = memory.after_step
    if len(counts) <= EVENTS_STEP:
        return first
    rises = [later - earlier for earlier, later in itertools.pairwise(counts)]
    limits = [run.planned, memory.holder_bound or run.planned]
    limits += [period] if "log" in memory.freed_by else []
    limits += [run.steps_per_epoch] if "epoch" in memory.freed_by else []
    if "log" not in memory.freed_by and min(rises) <= 0:
        levelled = (
            max(counts[len(counts) // 2 :]) <= max(counts[: len(counts) // 2 + 1]) or rises[-1] == 0
        )
        limits += [counts.index(max(counts)) + 1] if levelled else []
    steps = min(limits)
    return Growth(first.per_step, steps, len(counts), memory.holder, steps < run.planned)


def per_real_step(bench: Bench, run: rehearsal.Rehearsal, counts: list[int], scalars: int) -> float:
    """Scale the least rise between the counts to the configured batch."""
    rise = max(min(later - earlier for earlier, later in itertools.pairwise(counts)), 0)
    if not run.updates:
        return rise
    split, update = train_split(bench), run.updates[0]
    micro_batches = bench.trainer.args.gradient_accumulation_steps / len(update)
    if rise <= scalars * len(update):
        return float(rise * micro_batches)
    tokens = trace.task(bench).tokens
    widths = [
        e.columns[tokens].size
        for e in examples.sample(bench, split).examples
        if tokens in e.columns
    ]
    usual = (
        sum(widths) / len(widths) * split.batch_size / volume(update[0])
        if widths
        else split.batch_size / run.row_count
    )
    return float(rise * micro_batches * max(usual, 1))


def _long_run(bench: Bench, run: rehearsal.Rehearsal) -> tuple[Memory, int]:
    """Repeat one update. Return the counts, and the steps between two logs of the real run."""
    deadline = time.monotonic() + _MOST_SECONDS
    with bench.borrowed() as trainer:
        watch = MemoryWatch(trainer, find_holder=True)

        def enough(step: int) -> bool:
            counts = watch.facts.after_step
            costly = time.monotonic() > deadline or counts[-1] - counts[0] > _MOST_BYTES
            return step >= _MOST_STEPS or (costly and step >= STEPS)

        director = Director(bench, enough)
        stage(bench, trainer, run.updates[:1], [watch, director])
        if isinstance(raised := bench.attempt(trainer.train), Raised):
            bench.gap(raised)
        state: Any = trainer.state
        by_steps = trainer.args.logging_strategy == "steps"
        return watch.facts, int(state.logging_steps if by_steps else run.steps_per_epoch)
