"""Everything that a run found, gathered in one place for the reports."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_hftrain.core.finding import Finding, Outcome, Verdict


@dataclass
class SetupResult:
    name: str
    target: str
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    identity: Mapping[str, Any] = field(default_factory=dict)
    """The trainer, the model with its revision, and the data with its fingerprints."""
    shown: Finding | None = None
    substitutions: list[str] = field(default_factory=list)


@dataclass
class Run:
    environment: Mapping[str, Any]
    setups: dict[str, SetupResult]
    order: Sequence[str]
    is_partial: bool = False

    def verdicts_of(self, setup: SetupResult) -> list[Verdict]:
        return [setup.verdicts[name] for name in self.order if name in setup.verdicts]

    def having(self, *outcomes: Outcome) -> Iterator[Verdict]:
        for setup in self.setups.values():
            yield from (v for v in self.verdicts_of(setup) if v.finding.outcome in outcomes)
