"""Runs the worst batch on the cards, and where it does not fit, finds the largest that does."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_hftrain.core.finding import CannotJudge, Raised, is_out_of_memory
from pytest_hftrain.probes import cards, evaluation, picks, trace, worst
from pytest_hftrain.probes.live import Live, attempt_in_training
from pytest_hftrain.probes.splits import Split, train_split
from pytest_hftrain.setup.bench import Bench, probe


@dataclass(frozen=True)
class Use:
    card: str
    peak: int
    room: int


@dataclass(frozen=True)
class Fit:
    split: Split
    rows: list[int]
    largest: int
    """The most of these rows that fit; 0 where not even one does."""
    uses: list[Use]
    """Of that many rows."""
    raised: Raised | None = None
    """What they raised, other than running out of memory."""


@probe("running the worst batch")
def fits(bench: Bench) -> list[Fit]:
    return [_fit(bench, s) for s in (train_split(bench), *evaluation.evaluation_splits(bench))]


def _fit(bench: Bench, split: Split) -> Fit:
    rows = worst.rows(bench, split)
    uses: list[Use] = []
    passes = min(bench.trainer.args.gradient_accumulation_steps, 2)
    small = picks.first_batch(bench)

    def measure(given: Any, live: Live) -> bool:
        """Return whether the batch fits. Here alone, running out of memory is a fact."""
        with cards.watched(live.trainer) as found:
            try:
                live.bare_update(small)
                worst.allocate_optimizer_state(live)
                gc.collect()
                for card in found:
                    card.reset()
                if split.is_training:
                    worst.backward(live, given, passes)
                    live.step_optimizer()
                else:
                    worst.predict(live, given)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    return False
                raise
            uses[:] = [Use(card.name, card.peak(), card.room()) for card in found]
        return True

    def attempt(count: int) -> bool | Raised:
        given = worst.batch(bench, split, rows[:count])
        bench.progress(f"running the {count} longest {split.name} rows")
        return attempt_in_training(bench, small, functools.partial(measure, given))

    if outcome := attempt(len(rows)):
        return Fit(split, rows, len(rows), uses, outcome if isinstance(outcome, Raised) else None)
    largest = _bisect(len(rows), attempt) if trace.trace(bench).may_shrink else 0
    return Fit(split, rows, largest, uses)


def _bisect(too_many: int, attempt: Callable[[int], bool | Raised]) -> int:
    enough = 0
    while too_many - enough > 1:
        middle = (enough + too_many) // 2
        enough, too_many = (middle, too_many) if attempt(middle) is True else (enough, middle)
    return enough


def measured_peak(bench: Bench) -> int | None:
    """Return the peak on the fullest card, where the configured batches ran on any."""
    try:
        cards.require_in_use(bench.trainer)
        found = fits(bench)
    except CannotJudge:
        return None
    if any(fit.raised or fit.largest < len(fit.rows) for fit in found):
        return None
    return max(use.peak for fit in found for use in fit.uses)
