"""Runs checks in this process: for `--pdb`, for `in_process`, and for the fixtures."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from typing import NoReturn

from pytest_hftrain.core.finding import Finding
from pytest_hftrain.core.scratch import Scratch
from pytest_hftrain.core.settings import Settings
from pytest_hftrain.engine.examine import examine
from pytest_hftrain.runner import autopsy
from pytest_hftrain.setup.bench import Announce, Bench
from pytest_hftrain.setup.patches import Patches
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
        self._scratch: Scratch | None = None
        self.substitutions: list[str] = []

    @property
    def bench(self) -> Bench:
        if self._bench is None:
            self._scratch = self._scratch or Scratch()
            sandbox = Sandbox(self._settings, self._scratch.path, owns_process=False)
            sandbox.kept_errors = {} if self._keep_errors else None
            self.substitutions = sandbox.substitutions
            self._bench = Bench(self._settings, sandbox, self._announce)
        return self._bench

    def examine(self, name: str) -> Finding:
        try:
            bench = self.bench
        except OSError as error:
            return autopsy.no_start(error)
        own = os.getpid()

        def leave(original: Callable[[int], NoReturn], status: int) -> NoReturn:
            if os.getpid() == own:  # it would end pytest, perhaps with status 0
                raise SystemExit(status)
            original(status)

        with Patches() as patches, warnings.catch_warnings():
            warnings.simplefilter("default")  # pytest's filters are for the user's own tests
            patches.around(os, "_exit", leave)
            return examine(bench, name)

    def close(self) -> None:
        self._bench = None
        if scratch := self._scratch:
            self._scratch = None
            scratch.remove()
