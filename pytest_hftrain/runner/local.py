"""Runs checks in this process: for `--pdb`, for `in_process`, and for the fixtures."""

from __future__ import annotations

from pathlib import Path

from pytest_hftrain.core.finding import Finding
from pytest_hftrain.core.settings import Settings
from pytest_hftrain.engine.examine import examine
from pytest_hftrain.runner.scratch import make_scratch, remove_scratch
from pytest_hftrain.setup.bench import Announce, Bench
from pytest_hftrain.setup.sandbox import Sandbox


class LocalRunner:
    def __init__(
        self,
        settings: Settings,
        announce: Announce = lambda probes, doing: None,
        keep_errors: bool = False,
    ) -> None:
        self._settings, self._announce, self._keep_errors = settings, announce, keep_errors
        self._bench: Bench | None = None
        self._scratch: Path | None = None
        self.substitutions: list[str] = []

    @property
    def bench(self) -> Bench:
        if self._bench is None:
            self._scratch = make_scratch()
            sandbox = Sandbox(self._settings, self._scratch, owns_process=False)
            sandbox.kept_errors = {} if self._keep_errors else None
            self.substitutions = sandbox.substitutions
            self._bench = Bench(self._settings, sandbox, self._announce)
        return self._bench

    def examine(self, name: str) -> Finding:
        return examine(self.bench, name)

    def close(self) -> None:
        self._bench = None
        if self._scratch:
            remove_scratch(self._scratch)
            self._scratch = None
