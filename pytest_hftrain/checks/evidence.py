"""Evidence that several checks give in the same words."""

from __future__ import annotations

from collections.abc import Iterable

from pytest_hftrain.core.finding import Finding, Outcome
from pytest_hftrain.data import survey
from pytest_hftrain.probes.data import ranges
from pytest_hftrain.sampling import quoting
from pytest_hftrain.setup.under_test import Setup

NO_GRAD_FN = '"element 0 of tensors does not require grad and does not have a grad_fn"'
DEVICE_ASSERT = '"CUDA error: device-side assert triggered"'


def covered(scanned: Iterable[survey.Hits]) -> dict[str, str]:
    """Say for each split how many rows were examined: the fewest, where scans differ."""
    fewest: dict[str, survey.Hits] = {}
    for hits in scanned:
        fewest[hits.split.name] = min(
            fewest.get(hits.split.name, hits), hits, key=lambda h: h.examined
        )
    return {name: hits.coverage for name, hits in fewest.items()}


def offenders(setup: Setup, scan: ranges.Scan) -> dict[str, str]:
    """Return the rows that break a rule, and a quote of the first, as evidence."""
    if scan.padded:
        split, rows, _ = scan.padded
        return {split.name: f"the padding, when rows {rows[0]} and {rows[1]} share a batch"}
    first = scan.broken[0]
    quoted = quoting.quote(setup, first.split, first.rows[0])
    return {hits.split.name: str(hits) for hits in scan.broken} | quoted


def worst(findings: Iterable[Finding | None]) -> Finding | None:
    """Return the first failure, or else the first warning."""
    return min(
        filter(None, findings), key=lambda one: one.outcome is not Outcome.FAILED, default=None
    )


def collator_name(setup: Setup) -> str:
    collator = setup.training.collator
    name: str = getattr(collator, "__name__", type(collator).__name__)
    return name if "collat" in name.lower() else f"the collator {name}"


def counts(scan: ranges.Scan) -> dict[str, dict[str, object]]:
    """Return each split's count of offending rows, in the form that `measured` has."""
    return {
        hits.split.name: {"examined": hits.examined, "count": hits.count, "first": hits.rows}
        for hits in scan.hits
    }
