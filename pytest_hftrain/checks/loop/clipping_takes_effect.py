from __future__ import annotations

from pytest_hftrain.checks import check
from pytest_hftrain.core.finding import Finding, failed, passed, skipped, unexamined
from pytest_hftrain.core.words import counted
from pytest_hftrain.probes.export import timeline
from pytest_hftrain.setup.under_test import Setup

_ORDER = "clip after the last backward() and right before step()"
_WHY = {
    "applied": ("it comes after the optimizer step that has applied them", _ORDER),
    "nothing": ("there are none at that point, before backward() or after zero_grad()", _ORDER),
    "early": ("it comes before the last backward pass of each update", _ORDER),
    "no weights": (
        "it is given no parameters, as from a generator that is exhausted",
        "pass model.parameters() anew each time, or keep them in a list",
    ),
}
_FEWEST_CALLS = 2


@check(needs=["gradients_count_once"])
def clipping_takes_effect(setup: Setup) -> Finding:
    """In a loop, what is clipped is what is applied, and a loss scaler's factor is taken out first.

    Each call of `clip_grad_norm_` or `clip_grad_value_` is matched with the update that follows.
    Where there is no GPU, a `GradScaler` is made to work on the CPU.

    - optimizer.step(); clip_grad_norm_(model.parameters(), 1.0)
    + clip_grad_norm_(model.parameters(), 1.0); optimizer.step()
    """
    record = timeline.of_loop(setup)
    seen = record.gradients
    if seen.scaled_updates > seen.updates / 2:
        return failed(
            "The optimizer steps on gradients that the GradScaler has scaled up and never unscaled."
            " They are thousands of times too large, and a step that overflows is not skipped.",
            fix="scaler.step(optimizer); scaler.update(), in place of optimizer.step()",
            at=seen.update_at,
        )
    clips = [clip for clip in seen.clips.values() if clip.calls >= _FEWEST_CALLS]
    for clip in (clip for clip in clips if clip.misses["scaled"] > clip.calls / 2):
        return failed(
            f"The gradients are clipped to {clip.limit:g} while the GradScaler still has them"
            " scaled up. Unscaled afterwards, they are thousands of times too small.",
            fix="call scaler.unscale_(optimizer) before clipping",
            at=clip.at,
        )
    if any(clip.applied for clip in clips):
        return passed(f"What is clipped is applied, in {counted(seen.updates, 'optimizer step')}.")
    for clip in (clip for clip in clips if clip.misses):
        why, fix = _WHY[max(_WHY, key=lambda reason: clip.misses[reason])]
        return failed(
            f"Clipping the gradients to {clip.limit:g} has no effect on any update: {why}.",
            fix=fix,
            at=clip.at,
        )
    if record.stopped_in and seen.updates < _FEWEST_CALLS:
        return unexamined("The loop was not followed far enough to see whether it clips.")
    return skipped("The loop does not clip its gradients.")
