"""Forecasts the memory of the real model on the worst batches, in a process of its own."""

from __future__ import annotations

import dataclasses
import pickle
from dataclasses import dataclass

from pytest_hftrain.core.environment import NO_GPU, VISIBLE_GPUS
from pytest_hftrain.core.finding import CannotJudge, Raised
from pytest_hftrain.core.words import bytes_in
from pytest_hftrain.probes import evaluation, gathering, satellite, trace, worst
from pytest_hftrain.probes.batches import columns_of
from pytest_hftrain.probes.forecaster import Facts
from pytest_hftrain.probes.remedies import Brief
from pytest_hftrain.probes.splits import train_split
from pytest_hftrain.setup.bench import Bench, probe


@dataclass(frozen=True)
class Forecast:
    brief: Brief
    facts: Facts


def sharding(bench: Bench) -> str:
    trainer, substitutes = bench.trainer, bench.sandbox.substitutes
    places = set(getattr(trainer.model, "hf_device_map", {}).values())
    if substitutes.spreads_the_model or len(places) > 1:
        return "its device map"
    return (
        substitutes.sharding
        or "FSDP" * trainer.is_fsdp_enabled
        or "DeepSpeed" * trainer.is_deepspeed_enabled
    )


@probe("forecasting the memory of the real model")
def forecast(bench: Bench) -> Forecast:
    brief = _brief(bench)
    flight = satellite.fly(
        bench,
        "pytest_hftrain.probes.forecaster",
        pickle.dumps(brief),
        {VISIBLE_GPUS: NO_GPU},
        settings=dataclasses.replace(bench.settings, shrink=False),
        prepares=True,
    )
    (report,) = flight.reports
    raised = report.facts if isinstance(report.facts, Raised) else report.raised
    if raised or not report.is_done:
        cause = f"raised {raised}" if raised else f"stopped while {report.doing}"
        raise CannotJudge(
            f"The full-size model could not be followed without its values: it {cause}"
        )
    return Forecast(brief, report.facts)


def _brief(bench: Bench) -> Brief:
    arguments, traced, train = bench.trainer.args, trace.trace(bench), train_split(bench)
    rows = {}
    for split in (train, *evaluation.evaluation_splits(bench)):
        rows[split.name] = worst.rows(bench, split)
    tokens = columns_of(worst.batch(bench, train, rows["train"])).get(traced.task.tokens)
    stays_on_the_device = not arguments.eval_accumulation_steps
    return Brief(
        bytes_in(bench.settings.memory),
        rows,
        tokens.shape[-1] if tokens is not None and traced.may_crop else 0,
        traced.may_shrink,
        traced.task.classes or max((table.rows for table in traced.tables), default=None),
        {
            hoard.split.name: hoard.byte_count
            for hoard in gathering.hoards(bench)
            if stays_on_the_device
        },
        max(bench.settings.ranks, bench.sandbox.processes) > 1,
        arguments.gradient_accumulation_steps > 1,
    )
