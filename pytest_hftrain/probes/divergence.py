"""Takes a few steps with the user's own optimizer at the peak of its schedule."""

from __future__ import annotations

import math

import torch

from pytest_hftrain.core.finding import Raised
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
        trainer, losses = live.trainer, []
        live.silence_noise()
        for group, peak in zip(trainer.optimizer.param_groups, peaks, strict=False):
            group["lr"] = peak
        trainer.accelerator.sync_gradients = True
        for _ in range(_STEPS):
            losses.append(live.update([batch])[0].loss.detach().float().mean().item())
            if not math.isfinite(losses[-1]):
                break
            trainer.accelerator.clip_grad_norm_(
                live.model.parameters(), trainer.args.max_grad_norm or torch.inf
            )
            trainer.optimizer.step()
            live.model.zero_grad()
        return losses

    found = inside_training(bench, batch, run)
    return [] if isinstance(found, Raised) else found
