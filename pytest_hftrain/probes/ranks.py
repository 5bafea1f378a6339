"""Runs the setup as several ranks, and the same rows in this one process to compare with."""

from __future__ import annotations

import functools
import math
import pickle
import socket
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_hftrain.core.environment import NO_GPU, VISIBLE_GPUS
from pytest_hftrain.core.finding import CannotJudge, Raised
from pytest_hftrain.probes import (
    accumulation,
    cards,
    epoch,
    evaluation,
    picks,
    provenance,
    rehearsal,
    satellite,
    trace,
    updates,
)
from pytest_hftrain.probes.comparing import distance, rounding
from pytest_hftrain.probes.live import Live, attempt_in_training
from pytest_hftrain.probes.rank import Brief, Facts
from pytest_hftrain.probes.satellite import Flight, Report
from pytest_hftrain.setup import internals
from pytest_hftrain.setup.bench import Bench, probe
from pytest_hftrain.setup.internals import Phase

# What the ranks raise that were only waiting for the one that died.
_ECHOES = ("closed by peer", "reset by peer", "Broken pipe")


@dataclass
class Reference:
    batches: list[Any] = field(default_factory=list)
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    gradients: list[torch.Tensor] = field(default_factory=list)
    """One for each sound way of joining the ranks' rows: averaged, in one batch, accumulated."""
    joined_loss: float = math.nan
    """Of all those rows in one batch."""
    sizes: dict[str, int] = field(default_factory=dict)
    """How many entries of a gradient are each parameter's."""
    rounding: float = 0.0

    def cut_off(self, gradient: torch.Tensor) -> list[str]:
        """Return the parameters that have a gradient in one process, and none in this one."""
        sizes, least = list(self.sizes.values()), 1e-4 * self.gradients[0].norm()
        parts = zip(self.sizes, self.gradients[0].split(sizes), gradient.split(sizes), strict=True)
        return [name for name, alone, ours in parts if alone.norm() > least and not ours.any()]


@probe("taking the gradient of every rank's rows")
def reference(bench: Bench) -> Reference:
    found, ranks = Reference(), bench.settings.ranks
    if not rehearsal.rehearse(bench).updates:
        return found
    count = picks.row_count(bench)
    rows = picks.rows(bench, count * ranks)
    batches = [picks.batch_of(bench, rows[n * count : (n + 1) * count]) for n in range(ranks)]
    joined = [picks.batch_of(bench, rows)] if trace.trace(bench).may_shrink else []

    def run(live: Live) -> None:
        live.silence_noise()
        random = provenance.random_parameters(bench, live.trainer)
        found.weights = {name: p.detach().to("cpu", copy=True) for name, p in random.items()}
        alone = [accumulation.gradient(live, [batch]) for batch in batches]
        again = functools.partial(accumulation.gradient, live, batches[:1])
        found.rounding = rounding(live.model, again, alone[0], distance) if alone[0].any() else 0.0
        found.batches, found.gradients = batches, [torch.stack(alone).mean(0)]
        found.sizes = {name: len(part) for name, part in updates.excerpts(live.model).items()}
        if joined:
            found.gradients.append(accumulation.gradient(live, joined))
            found.joined_loss = live.last_loss
        found.gradients.append(accumulation.gradient(live, batches))

    return Reference() if attempt_in_training(bench, batches[0], run) else found


@probe("following the loader through an epoch")
def own_epoch(bench: Bench) -> epoch.Epoch | Raised:
    with bench.borrowed(replace_iterators=True) as trainer:
        return bench.attempt(lambda: epoch.follow(trainer))


@probe("running the setup under several processes")
def flight(bench: Bench) -> Flight:
    ranks, brief = bench.settings.ranks, _brief(bench)
    environment = {"CUDA_LAUNCH_BLOCKING": "0"}  # a blocking launch would wait for the other ranks
    if cards.count() < ranks or bench.trainer.args.device.type != "cuda":
        loopback = next((n for _, n in socket.if_nameindex() if n in ("lo", "lo0")), "")
        environment |= {"ACCELERATE_USE_CPU": "true", VISIBLE_GPUS: NO_GPU}
        environment |= {"GLOO_SOCKET_IFNAME": loopback} if loopback else {}
        if bench.trainer.args.device.type == "cuda":
            bench.sandbox.note(
                f"the {ranks} ranks run on the CPU, as each would need a GPU of its own"
            )
    else:
        bench.discard_trainer()
        cards.vacate()
    return satellite.fly(bench, "pytest_hftrain.probes.rank", brief, environment, ranks)


def _brief(bench: Bench) -> bytes:
    run, compared = rehearsal.rehearse(bench), reference(bench)
    works = run.plan and run.evaluation and run.evaluation.metrics is not None
    plan = run.plan if works and not run.raised_in("evaluation") else None
    rows = dict(plan.rows) if plan else {}
    for split in evaluation.evaluation_splits(bench) if plan and plan.batch_size else ():
        assert plan and plan.batch_size
        # The ranks' last batches are filled up with repeats only where the rows do not divide.
        even = bench.settings.ranks * plan.batch_size
        uneven = len(split) % (bench.settings.ranks * split.batch_size) > 0 and not split.drops_last
        spare = [row for row in range(min(len(split), 3 * even)) if row not in rows[split.name]]
        count = even * math.ceil(len(rows[split.name]) / even) + uneven
        rows[split.name] = [*rows[split.name], *spare][:count]
    known = trace.trace(bench).may_crop, rows, plan.batch_size if plan else None, run.loss_scale
    try:
        return pickle.dumps(Brief(*known, compared.batches, compared.weights))
    except (pickle.PicklingError, TypeError, AttributeError):  # a batch of a local class
        return pickle.dumps(Brief(*known, [], {}))


def cause(found: Flight) -> Report | None:
    """Return the rank that raised first, and not because another had gone."""
    if any(report.status and not report.raised for report in found.reports):
        return None
    raisers = [report for report in found.reports if report.raised]
    return min(
        raisers,
        key=lambda r: (any(echo in str(r.raised) for echo in _ECHOES), r.raised_at),
        default=None,
    )


def phase(report: Report) -> Phase:
    assert report.raised
    return internals.phase_of(report.raised, bool(report.facts and report.facts.started))


def facts(bench: Bench, what: str) -> list[Facts]:
    """Return every rank's, of a run that went through."""
    found = flight(bench)
    if all(report.is_done for report in found.reports):
        return [report.facts for report in found.reports]
    owners = {"evaluation": "ranks_evaluate_once", "checkpoint": "ranks_save_once"}
    first = cause(found)
    owner = owners.get(phase(first) if first else "", "ranks_finish_steps")
    raise CannotJudge(f"The ranks did not get as far as {what}.", owner)
