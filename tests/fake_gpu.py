"""A stand-in for a GPU's memory."""

import contextlib

from pytest_hftrain.probes import cards
from pytest_hftrain.probes.tally import Tally


class StandIn(Tally):
    name, capacity = "card", 10**9

    def __torch_dispatch__(self, *args, **kwargs):
        result = super().__torch_dispatch__(*args, **kwargs)
        if self.live > self.capacity:
            raise RuntimeError("CUDA out of memory")
        return result

    def reset_peak(self):
        self.peak = self.live


class Reading:
    name = "card"

    def __init__(self, tally):
        self.allocated, self.peak = lambda: tally.live, lambda: tally.peak
        self.room, self.reset = lambda: tally.capacity, tally.reset_peak


def install(monkeypatch):
    """Return a function that sets its capacity."""

    @contextlib.contextmanager
    def watched(trainer):
        with StandIn() as tally:
            tally.count(trainer.model.parameters())
            yield [Reading(tally)]

    monkeypatch.setattr(cards, "why_missing", lambda: "")
    monkeypatch.setattr(cards, "require_in_use", lambda trainer: None)
    monkeypatch.setattr(cards, "watched", watched)
    return lambda capacity: monkeypatch.setattr(StandIn, "capacity", capacity)
