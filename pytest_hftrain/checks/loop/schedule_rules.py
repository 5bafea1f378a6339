"""Judges the learning rates that a loop's updates had, and how often it steps its scheduler."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from pytest_hftrain.checks.evidence import worst
from pytest_hftrain.checks.training.schedule_shape import LENGTHS, ends_early, never_peaks
from pytest_hftrain.core.finding import Finding, failed, passed, unexamined
from pytest_hftrain.core.words import counted
from pytest_hftrain.probes.export import timeline
from pytest_hftrain.probes.loop import rates, watch
from pytest_hftrain.setup.under_test import Setup

_FEWEST_UPDATES = 4
# Calls of a scheduler for each update. Between these, it keeps pace with the optimizer.
_SELDOM, _OFTEN = 0.5, 1.5
_WARMING = 0.6
"""A rate that is still rising, below this share of the configured one, has not warmed up."""


def judge(setup: Setup) -> Finding:
    record = timeline.of_loop(setup)
    if not (stepped := [course for course in record.courses if course.rates]):
        return unexamined("The loop was not seen to make an update.")
    findings = [one for course in record.courses for one in _faults(setup, record, course)]
    if finding := worst(findings):
        return finding
    if not _is_planned(setup, record):
        return unexamined(
            "The scheduler keeps pace, and how long the run is could not be seen: it may end"
            " earlier or later than it was followed."
        )
    found = rates.as_schedule(stepped[0])
    if not (peak := max(found.rates)):
        return unexamined("The optimizer chooses its own rates.")
    return passed(
        f"The rate peaks at {peak:.3g} at update {found.rates.index(peak) + 1:,} of"
        f" {found.planned:,}, and ends at {found.rates[-1]:.3g}.",
        peak=peak,
        steps=found.planned,
    )


def _is_planned(setup: Setup, record: watch.Record) -> bool:
    """Return whether the run that was followed is at least as short as the real one."""
    is_shared = setup.sandbox.processes > 1 and not setup.sandbox.gpus.has_launcher
    return record.is_counted and not is_shared


def _faults(setup: Setup, record: watch.Record, course: rates.Course) -> Iterator[Finding | None]:
    updates, calls, name = len(course.rates), course.calls, type(course.scheduler).__name__
    if not updates:
        others = [one for one in record.courses if one.rates and not one.calls]
        if calls and others:
            yield failed(
                "The scheduler drives another optimizer than the one that trains, so the learning"
                " rate never follows it.",
                fix="make the scheduler last, from the optimizer that is stepped",
                at=course.scheduler_at,
            )
        return
    found = rates.as_schedule(course)
    if updates < _FEWEST_UPDATES or not found.base:
        return
    declared = " ".join(f"{key}={value:,}" for key, value in found.declared.items())
    evidence = {"run": f"{counted(updates, 'update')} in {counted(course.passes or 1, 'epoch')}"}
    if course.scheduler:
        evidence["scheduler"] = f"{name} {declared}, stepped {counted(calls, 'time')}"
    at, is_constant = course.scheduler_at or course.at, len(set(found.rates)) == 1
    if course.scheduler and not calls and is_constant:
        if record.is_whole and (course.passes > 1 or not max(found.rates) or declared):
            yield failed(
                "The scheduler is never stepped, so the learning rate stays at"
                f" {found.rates[0]:.3g}.",
                evidence,
                fix="call scheduler.step() after each optimizer.step(), or each epoch",
                at=at,
            )
        return
    length = next((found.declared[key] for key in LENGTHS if key in found.declared), 0)
    is_stopped_early = (record.may_break and record.rounds > 1) or not record.is_whole
    is_stopped_early |= sum(bool(one.rates) for one in record.courses if one.resumed_at) > 0
    if 0 < calls < _SELDOM * updates and not course.verdicts:
        is_rising = found.rates[0] <= found.rates[-1] == max(found.rates) < _WARMING * found.base
        per_pass = max(record.updates_in_a_pass, 2)
        is_in_updates = length >= (per_pass if is_stopped_early else 2 * calls + 2)
        is_in_updates &= not is_stopped_early or "T_max" not in declared or not length % per_pass
        warms_slowly = (
            is_rising and found.declared.get("num_warmup_steps", per_pass) >= per_pass / 4
        )
        if (is_in_updates and length >= 0.75 * updates) or (warms_slowly and not is_stopped_early):
            yield failed(
                f"The scheduler is stepped only {counted(calls, 'time')}, about once an epoch, and"
                " its schedule is counted in steps. The learning rate ends at"
                f" {found.rates[-1]:.3g},"
                f" of the configured {found.base:g}.",
                evidence,
                fix=(
                    "call scheduler.step() after each optimizer.step(); in Lightning, return the"
                    ' scheduler with "interval": "step"'
                ),
                at=at,
            )
            return
    sizing = f"make the schedule for the run's {updates:,} optimizer steps, over all epochs"
    cause = ""
    if calls > _OFTEN * updates:
        cause = f"The scheduler is stepped {calls / updates:.0f} times for each optimizer step. "
        sizing = (
            "under gradient accumulation, step it only with the optimizer and not on every"
            " micro-batch; with Accelerate, pass it to prepare()"
        )
    elif calls > _SELDOM * updates and 0 < (length or found.declared.get("step_size", 0)) < (
        record.updates_in_a_pass or 1
    ):
        cause = (
            "The scheduler is stepped on every batch, and its schedule seems counted in epochs. "
        )
        sizing = "call scheduler.step() once an epoch, or " + sizing
    # The shape is judged by updates, so the lengths are too.
    found.declared = {
        key: round(value * updates / max(calls, 1)) for key, value in found.declared.items()
    }
    shapes: list[Finding | None] = []
    if not max(found.rates):
        shapes.append(failed("The learning rate is 0 throughout the run.", evidence, fix=sizing))
    elif _is_planned(setup, record) or (not record.cut_passes and not record.is_whole):
        if course.raised:
            shapes.append(
                failed("The scheduler raises.", evidence, fix=sizing, raised=course.raised)
            )
        if not is_stopped_early:
            shapes.append(never_peaks(found, evidence))
        early = ends_early(found, evidence, sizing)
        is_too_long = early is not None and "is made for" in early.headline
        shapes.append(None if is_too_long and is_stopped_early else early)
    for one in filter(None, shapes):
        where = {"at": str(at[-1])} if at and not one.frames else {}
        yield dataclasses.replace(
            one,
            headline=cause + one.headline,
            evidence={**one.evidence, **where},
            frames=one.frames or at,
        )
