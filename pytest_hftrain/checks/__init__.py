"""Small functions that judge facts. Each one's docstring is its entry in docs/checks.md."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_hftrain.core.finding import Finding
from pytest_hftrain.core.settings import Settings
from pytest_hftrain.setup.bench import Bench

RANGES = ("ids_below_vocab", "lengths_below_positions", "labels_in_range")
"""Whatever runs the model without the guard needs these."""
FED = ("inputs_reach_model", "rows_load")
"""Whatever reads the data needs these."""
DATA = (
    "tokenizer_matches_model",
    "values_sane",
    "columns_aligned",
    "label_names_agree",
    "text_survives_encoding",
    "rows_have_targets",
    "splits_disjoint",
    "collator_preserves_rows",
    "padding_masked",
    "targets_aligned",
)
"""Faults of the data that raise nothing by themselves, and show again in the loss."""


@dataclass(frozen=True)
class Check:
    name: str
    stage: str
    judge: Callable[[Any], Finding]
    needs: Sequence[str]
    """It does not run if one of these failed."""
    explained_by: Sequence[str]
    """It runs, and is blocked if it fails and so does one of these."""

    asked_by: str = ""
    """The setting without which it skips, and nothing is built for it."""
    is_core: bool = False
    """Whether the summary says so even where it does not apply."""
    is_review: bool = False
    """Whether it is given a `Desk` in pytest's process, and not the bench in the worker."""

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.judge) or ""


@dataclass(frozen=True)
class Desk:
    """Where findings are reviewed: outside the sandbox, with no trainer at hand."""

    settings: Settings
    finding: Callable[[str], Finding]
    selected: Callable[[], list[Check]]


def check(
    needs: Sequence[str] = ("trainer_builds",),
    explained_by: Sequence[str] = (),
    asked_by: str = "",
    core: bool = False,
) -> Callable[[Callable[[Bench], Finding]], Check]:
    """Make a check of a function. Its stage is the package that it is in."""

    def decorate(judge: Callable[[Bench], Finding]) -> Check:
        return Check(
            judge.__name__,
            judge.__module__.split(".")[-2],
            judge,
            needs,
            explained_by,
            asked_by,
            core,
        )

    return decorate


def review(
    needs: Sequence[str], explained_by: Sequence[str] = (), asked_by: str = ""
) -> Callable[[Callable[[Desk], Finding]], Check]:
    """Make a check of a function that judges what the worker has answered."""

    def decorate(judge: Any) -> Check:
        return dataclasses.replace(check(needs, explained_by, asked_by)(judge), is_review=True)

    return decorate
