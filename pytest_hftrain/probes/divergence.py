"""Takes a few steps with the user's own optimizer at the peak of its schedule."""

from __future__ import annotations

import math

from pytest_hftrain.probes import rehearsal, schedule
from pytest_hftrain.probes.live import Live, inside_training
from pytest_hftrain.setup.bench import Bench, probe

_STEPS = 8
# Eight steps at a lower rate move no weight far enough to diverge.
_LEAST_RATE = 2.5e-4


@probe("stepping at the peak learning rate")
def losses_at_peak(bench: Bench) -> list[float]:
    """Return the losses of one batch over the steps; none where there is nothing to try."""
    peaks, updates = schedule.peaks(bench), rehearsal.rehearse(bench).updates
    if not updates or max(peaks, default=0) < _LEAST_RATE:
        return []
    batch = updates[0][0]

    def run(live: Live) -> list[float]:
        losses = []
        live.silence_noise()
        for _ in range(_STEPS):
            losses.append(live.update([batch])[0].loss.detach().float().mean().item())
            if not math.isfinite(losses[-1]):
                break
            live.step_optimizer(peaks)
        return losses

    return inside_training(bench, batch, run)
