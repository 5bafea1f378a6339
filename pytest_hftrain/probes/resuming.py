"""Resumes from the rehearsal's checkpoint, and compares the steps that follow with its own."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback

from pytest_hftrain.core.finding import Raised
from pytest_hftrain.probes import director, rehearsal, rollouts, schedule
from pytest_hftrain.probes.gradients import GradientWatch
from pytest_hftrain.probes.updates import UpdateWatch, differing
from pytest_hftrain.setup import internals
from pytest_hftrain.setup.bench import Bench, probe
from pytest_hftrain.setup.patches import Patches
from pytest_hftrain.setup.reach import plain_state, reachable


@dataclass
class Replay:
    loss_gap: float = 0.0
    """The greatest relative difference between the losses of the same step."""
    weight_gap: float = 0.0
    """The distance between the final weights, as a share of how far they moved after the save."""
    losses: tuple[list[float], list[float]] = ([], [])
    forgotten: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """Numbers in the user's objects: what they were at the save, and what after resuming."""
    unrestored: list[str] = field(default_factory=list)
    """Trained weights that the resumed run did not begin with."""
    recast: tuple[str, str] | None = None
    """The dtype of trained weights in the unbroken run and after resuming, where they differ."""
    rebuilds_layers: bool = False
    """Whether the model made new layers as it ran, which draws random numbers."""
    has_own_generator: bool = False
    raised: Raised | None = None


class _AtFirstStep(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.state: dict[str, Any] = {}
        self.dtypes: dict[str, str] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.state = plain_state(self._trainer)
        named = self._trainer.model.named_parameters()
        self.dtypes = {name: str(p.dtype).removeprefix("torch.") for name, p in named}


@probe("resuming from the checkpoint")
def resumed(bench: Bench) -> Replay:
    return _replay(bench, resume=True)


@probe("repeating the unbroken run")
def repeated(bench: Bench) -> Replay:
    """The control: how far two runs differ that should not differ at all."""
    return _replay(bench, resume=False)


def _replay(bench: Bench, resume: bool) -> Replay:
    run, found, peaks = rehearsal.rehearse(bench), Replay(), schedule.peaks(bench)
    assert run.saved.folder
    with bench.borrowed() as trainer, Patches() as patches:
        kinds = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
        found.has_own_generator = any(
            isinstance(value, kinds) and "dataset" not in path and "collator" not in path
            for path, value in reachable(trainer, "")
        )
        weights, start = UpdateWatch(trainer, patches, peaks), _AtFirstStep(trainer)
        stop = director.Director(
            bench, lambda step: step >= run.steps, evaluates=not resume and run.plan is not None
        )
        director.stage(bench, trainer, run.updates, [weights, start, stop], run.loss_scale)
        if run.plan:
            run.plan.apply(trainer)
        if not run.updates:
            rollouts.watch_rewards(trainer, patches)
        gradients = GradientWatch(trainer, patches).facts
        if resume:
            trainer.args.output_dir = str(run.saved.folder.parent)
        model, layers = trainer.model, set(trainer.model.modules())
        outcome = bench.attempt(lambda: trainer.train(str(run.saved.folder) if resume else None))
        found.rebuilds_layers = not layers.issuperset(model.modules())
    if isinstance(outcome, Raised):
        found.raised = outcome
        return found
    if resume:
        found.unrestored = differing(run.saved.weights, weights.after_step.get(run.saved.step, {}))
    pairs = ((kind, start.dtypes.get(name, kind)) for name, kind in run.weights.dtypes.items())
    found.recast = next((pair for pair in pairs if pair[0] != pair[1]), None)
    later = sum(step > run.saved.step for step in run.gradients.steps)
    found.losses = run.gradients.losses[-later:], gradients.losses[-later:]
    found.loss_gap = max(
        (abs(a - b) / max(abs(a), 1e-6) for a, b in zip(*found.losses, strict=False)), default=1.0
    )
    ends = (
        run.after_step[run.steps],
        weights.after_step.get(run.steps, {}),
        run.after_step[run.saved.step],
    )
    names = [name for name in ends[0] if all(name in end for end in ends)]
    unbroken, other, at_save = (
        np.concatenate([end[name] for name in names] or [np.zeros(1)]) for end in ends
    )
    moved = float(np.linalg.norm(unbroken - at_save))
    found.weight_gap = float(np.linalg.norm(unbroken - other)) / moved if moved else 0.0
    before = run.saved.state
    found.forgotten = {
        path: (value, start.state[path])
        for path, value in before.items()
        if start.state.get(path, value) != value
        and path.rpartition(".")[2] not in internals.COUNTERS
    }
    return found
