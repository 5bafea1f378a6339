"""Reads each card's allocator from step to step. It also sees what only a graph holds."""

from __future__ import annotations

import gc
from typing import Any

from transformers import TrainerCallback

from pytest_hftrain.core.finding import CannotJudge, Raised
from pytest_hftrain.probes import cards, leaks, rehearsal
from pytest_hftrain.probes.director import Director, stage
from pytest_hftrain.probes.leaks import Growth
from pytest_hftrain.setup.bench import Bench, probe

_STEPS, _SETTLING = 8, 1
# The allocator rounds each tensor up to 512 bytes.
_A_FEW_SCALARS = 8 * 512


class _Readings(TrainerCallback):  # type: ignore[misc]
    def __init__(self, found: list[cards.Card]) -> None:
        self._cards = found
        self.by_card: dict[str, list[int]] = {card.name: [] for card in found}

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        gc.collect()
        for card in self._cards:
            self.by_card[card.name].append(card.allocated())


@probe("reading the allocator from step to step")
def growth(bench: Bench) -> dict[str, Growth]:
    """One update is repeated, so that no batch is longer than another."""
    run, steps = rehearsal.rehearse(bench), leaks.growth(bench).steps
    if not run.updates:
        raise CannotJudge("The trainer generates its own batches, which differ in length.")
    with bench.borrowed() as trainer, cards.watched(trainer) as found:
        readings = _Readings(found)
        director = Director(bench, lambda step: step >= _STEPS)
        stage(bench, trainer, run.updates[:1], [readings, director])
        if isinstance(raised := bench.attempt(trainer.train), Raised) and not run.raised:
            raise bench.gap(raised)
    counts = {name: counts[_SETTLING:] for name, counts in readings.by_card.items()}
    if min(map(len, counts.values())) < 3:
        run.require_reached("its fourth step")
        raise CannotJudge(f"The whole run has {run.planned} steps, too few for a trend.")
    return {
        name: Growth(leaks.per_real_step(bench, run, seen, _A_FEW_SCALARS), steps, len(seen))
        for name, seen in counts.items()
    }
