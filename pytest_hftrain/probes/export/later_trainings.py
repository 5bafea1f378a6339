"""Checks the trainings after a program's first, and tells a new one from a repeat."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_hftrain.core.finding import CannotJudge, Finding, Frame
from pytest_hftrain.data import splits
from pytest_hftrain.data.ragged import Array
from pytest_hftrain.probes.data import duplicates
from pytest_hftrain.probes.export import trained, weights
from pytest_hftrain.probes.export.trained import Trained
from pytest_hftrain.sandbox.isolation.side_effects import Halted
from pytest_hftrain.setup.under_test import LaterSetup, Setup

MOST_CHECKED = 3
"""How many later trainings get all the checks."""
_SECONDS_FOR_ALL_CHECKS = 120


@dataclass
class Later:
    """A training after the first."""

    at: tuple[Frame, ...]
    is_repeat: bool
    findings: Mapping[str, Finding] | None = None
    """None where it was not checked."""
    leaked: tuple[int, int] = (0, 0)
    """How many of its evaluation rows the model has been trained on before, and of how many."""
    resumes_at: int = 0
    """The step of the checkpoint from which it is told to resume, if another trainer wrote that."""
    steps: int = 0
    is_loop: bool = False


class LaterTrainings:
    """Is made while the program waits at its first training, and adds each later one to `found`."""

    def __init__(self, first: Setup, found: list[Later]) -> None:
        self._first, self._found = first, found
        self._seconds = min(_SECONDS_FOR_ALL_CHECKS, first.settings.timeout / 3)
        self._began: dict[Any, float] = {}
        self.began = 0.0
        """When the first training of the latest one's kind began."""
        self._note_kind(first)
        self._trained_rows = hashes(first)[0]

    def check(self, setup: LaterSetup, earlier: list[Trained]) -> Trained:
        """Check the training at which the program waits, and prepare it to be fast-forwarded."""
        program, model = self._first.program, setup.training.model
        assert program
        later = Later(program.at, self._note_kind(setup))
        if not earlier:
            raise Halted("goes on to a Trainer before its loop has made an update")
        if setup.training.source is not earlier[-1].training.source:
            later.resumes_at = setup.training.step_of(program.resumes_from)
        checked = sum(one.findings is not None for one in self._found)
        self._found.append(later)
        if not later.is_repeat and checked < MOST_CHECKED:
            began = time.monotonic()
            setup.deadline = began + self._seconds
            later.findings = self._first.examine_all(setup)
            self._seconds -= time.monotonic() - began
            setup.deadline = self._first.deadline
        try:
            own = trained.prepare(setup, is_rehearsed=later.findings is not None)
            rows, scored = hashes(setup)
        except CannotJudge as gap:
            raise Halted(f"was not followed past a later training. {gap.reason}"[:-1]) from None
        own.is_repeat = later.is_repeat
        is_made_anew = setup.training.makes_model_anew
        if not is_made_anew and earlier[-1].match(weights.of_model(model)).trained:
            if later.at == earlier[-1].at:
                later.leaked = int(np.isin(scored, self._trained_rows).sum()), len(scored)
            rows = np.union1d(rows, self._trained_rows)
        self._trained_rows = rows
        return own

    def _note_kind(self, setup: Setup) -> bool:
        """Note what kind of training the program waits at, and return whether it is a repeat."""
        assert self._first.program
        training = setup.training
        trains = tuple(
            (n, p.shape) for n, p in training.model.named_parameters() if p.requires_grad
        )
        optimizer = None if training.makes_model_anew else training.optimizer  # the last trial's
        kinds = map(type, (training.source, training.model, training.collator, optimizer))
        kind = self._first.program.at, trains, *kinds
        is_repeat = kind in self._began
        self.began = self._began.setdefault(kind, time.time())
        return is_repeat


def hashes(setup: Setup) -> tuple[Array, Array]:
    """Return a hash of each training row's input, and of each evaluation row's."""
    # What a loop evaluates on is only known once it has been followed.
    known = [splits.train_split(setup)] if setup.is_loop else splits.usable_splits(setup)
    found = [(one.is_training, duplicates.as_given_to_the_model(setup, one)) for one in known]
    parts = [
        [one.inputs for trains, one in found if one and trains is side] for side in (True, False)
    ]
    train, evaluation = (np.concatenate([np.array([], np.uint64), *part]) for part in parts)
    return train, evaluation
