"""Runs one check on the bench, and turns whatever happens into a finding."""

from __future__ import annotations

import traceback

from pytest_hftrain.core.finding import CannotJudge, Finding, Outcome, Quote, skipped
from pytest_hftrain.engine.catalog import REQUESTS
from pytest_hftrain.setup.bench import USER_ERRORS, Bench


def examine(bench: Bench, name: str) -> Finding:
    try:
        with bench.sandbox.entered():
            finding = REQUESTS[name].judge(bench)
    except CannotJudge as obstacle:
        finding = skipped(obstacle.reason)
        if obstacle.blocked_by:
            finding = Finding(Outcome.BLOCKED, obstacle.reason, blocked_by=obstacle.blocked_by)
    except USER_ERRORS as error:
        finding = Finding(
            Outcome.ERRORED,
            "pytest-hftrain itself failed, so there is no verdict on the setup.",
            {"raised": Quote(bench.sandbox.raised(error))},
            fix="please report this, with the traceback",
            output=traceback.format_exc(),
        )
    return finding if bench.settings.quote_rows else finding.without_quotes()
