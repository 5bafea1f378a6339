"""One collector for each setup, and one item for each of its checks."""

from __future__ import annotations

import json
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_hftrain.checks import Check
from pytest_hftrain.core.finding import Outcome, Verdict
from pytest_hftrain.core.words import printable
from pytest_hftrain.engine.catalog import CHECKS
from pytest_hftrain.plugin.coordinator import Coordinator
from pytest_hftrain.reports import text


class CheckFailed(AssertionError):
    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.finding.message)
        self.verdict = verdict


class SetupCollector(pytest.Module):
    """A Module, because users' module-scoped autouse fixtures need one above every item."""

    def __init__(self, *, coordinator: Coordinator, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.coordinator = coordinator

    def _getobj(self) -> types.ModuleType:
        return types.ModuleType(self.name)

    def collect(self) -> Iterator[pytest.Item]:
        for check in CHECKS.values():
            yield CheckItem.from_parent(
                self, name=check.name, check=check, coordinator=self.coordinator, setup=self.name
            )


class CheckItem(pytest.Function):
    """A Function, so that the user's autouse fixtures and hooks treat it as any other test."""

    def __init__(
        self, *, check: Check, coordinator: Coordinator, setup: str, **kwargs: Any
    ) -> None:
        def run() -> None:
            __tracebackhide__ = True
            self._conclude(coordinator.verdict(self, setup, check.name))

        run.__doc__ = check.doc
        super().__init__(callobj=run, **kwargs)
        self._coordinator, self.setup_name = coordinator, setup
        self.is_required_on_a_gpu = check.device == "cuda" and coordinator.setups[setup].require_gpu
        self.add_marker("hftrain")
        self.add_marker(check.stage)

    def _conclude(self, verdict: Verdict) -> None:
        __tracebackhide__ = True
        finding = verdict.finding
        self.user_properties.append(("hftrain_outcome", finding.outcome.value))
        for name, value in finding.to_json()["measured"].items():
            self.user_properties.append((f"hftrain_{name}", json.dumps(value)))
        if finding.outcome in (Outcome.FAILED, Outcome.ERRORED):
            cause = self._coordinator.cause_for_debugger(self.setup_name, finding)
            if cause is not None:
                raise CheckFailed(verdict).with_traceback(cause.__traceback__)
            raise CheckFailed(verdict)
        if finding.outcome is Outcome.ACCEPTED:
            pytest.xfail(printable(finding.evidence["accepted"]))
        if finding.outcome in (Outcome.SKIPPED, Outcome.BLOCKED):
            raise pytest.skip.Exception(printable(finding.headline), _use_item_location=True)
        if finding.outcome is Outcome.WARNED:
            self.user_properties.append(("hftrain_warning", finding.message))

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if not isinstance(excinfo.value, CheckFailed):
            return super().repr_failure(excinfo)
        return text.finding(excinfo.value.verdict, self._coordinator.rerun_flags(self.setup_name))

    def reportinfo(self) -> tuple[Path, int, str]:
        file, line = self._coordinator.locations[self.setup_name] or (self.path, 1)
        return file, line - 1, f"{self.name} ({self.setup_name})"
