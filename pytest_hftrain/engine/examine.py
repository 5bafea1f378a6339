"""Runs one check on the bench, and turns whatever happens into a finding."""

from __future__ import annotations

import contextlib
import dataclasses
import time
import traceback

from pytest_hftrain.core import scratch
from pytest_hftrain.core.finding import (
    CannotJudge,
    DoesNotApply,
    Finding,
    NoVerdict,
    Outcome,
    errored,
    failed,
    is_out_of_memory,
    skipped,
    unexamined,
)
from pytest_hftrain.engine import limits
from pytest_hftrain.engine.catalog import REQUESTS
from pytest_hftrain.setup.bench import USER_ERRORS, Bench, DeviceFault, Poisoned
from pytest_hftrain.setup.obstacles import OWN_FAULT


def examine(bench: Bench, name: str) -> Finding:
    bench.device_fault, bench.deadline = None, time.monotonic() + bench.settings.timeout
    finding, bench.gaps = None, []
    with contextlib.suppress(Poisoned):
        finding = _judge(bench, name)
    if bench.device_fault:  # whatever was raised while unwinding from it is only its echo
        finding = _device_fault(bench.device_fault)
    assert finding
    if full := scratch.why_full(bench.sandbox.scratch):  # a file may have been cut short
        finding = errored(full)
    finding = dataclasses.replace(finding, unread=list(bench.unread))
    return finding if bench.settings.quote_rows else finding.without_quotes()


def _judge(bench: Bench, name: str) -> Finding:
    try:
        with bench.sandbox.entered():
            check = REQUESTS[name]
            if reason := limits.why_meaningless(bench, check):
                return unexamined(reason)
            finding = check.judge(bench)
            if bench.gaps and finding.outcome in (Outcome.PASSED, Outcome.SKIPPED):
                raise bench.gaps[0]
            finding = limits.without_false_blame(bench, finding)
            finding = limits.with_replaced_columns(bench, check, finding)
            return limits.without_false_comfort(bench, check, finding)
    except DoesNotApply as reason:
        return skipped(reason.reason)
    except CannotJudge as gap:
        if gap.blocked_by:
            return Finding(Outcome.BLOCKED, gap.reason, blocked_by=gap.blocked_by)
        return unexamined(gap.reason)
    except NoVerdict as ending:
        return errored(ending.obstacle, ending.raised, ending.output)
    except USER_ERRORS as error:
        if is_out_of_memory(error):
            return unexamined(bench.lack_of_memory().reason)
        raised = bench.sandbox.raised(error)
        return errored(raised.obstacle or OWN_FAULT, raised, traceback.format_exc())


def _device_fault(fault: DeviceFault) -> Finding:
    return failed(
        f"A kernel failed on the GPU while {fault.doing}.",
        fix="run the same check with CUDA_VISIBLE_DEVICES=-1 for an error that names the value",
        raised=fault.raised,
    )
