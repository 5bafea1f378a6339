"""Under xdist, has the workers take turns on the GPUs: two setups on one card may not fit."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

from pytest_hftrain.core import environment
from pytest_hftrain.core.settings import Settings


class Turn:
    def __init__(self, config: pytest.Config) -> None:
        shared = hasattr(config, "workerinput")
        self._cards = [str(number) for number in range(len(environment.cards()))] if shared else []
        # xdist gives each worker a folder inside one that is the run's own.
        self._folder = Path(config.option.basetemp or tempfile.gettempdir()).parent
        self._held = contextlib.ExitStack()
        self.is_held = False

    def take(self, settings: Settings) -> None:
        """Wait for every card that the setup can see, always in the same order."""
        visible = {**os.environ, **settings.env}.get(environment.VISIBLE_GPUS)
        named = self._cards if visible is None else environment.named_gpus(visible)
        by_number = all(card.isdigit() for card in named)
        for card in self._cards:
            if card in named or not by_number:
                self._held.enter_context(FileLock(self._folder / f"hftrain-card-{card}.lock"))
                self.is_held = True

    def give_up(self) -> None:
        self._held.close()
        self.is_held = False
