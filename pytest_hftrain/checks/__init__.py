"""Small functions that judge facts. Each one's docstring is its entry in docs/checks.md."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from pytest_hftrain.core.finding import Finding, Outcome, passed
from pytest_hftrain.core.settings import Settings
from pytest_hftrain.setup.under_test import Setup

T = TypeVar("T")
BUILD = "trainer_builds"
"""The check that every other one needs. What it measures says what was built."""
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


Condition = Callable[[Setup], str]
"""Returns why a setup does not meet it; nothing where it does. See `conditions`."""


@dataclass(frozen=True)
class Check:
    """A function that judges one thing, and all that the engine must know to run it."""

    name: str
    stage: str
    judge: Callable[[Any], Finding]
    needs: Sequence[str] = (BUILD,)
    """It does not run if one of these failed."""
    explained_by: Sequence[str] = ()
    """It runs, and is blocked if it fails and so does one of these."""
    asked_by: str = ""
    """The setting without which it skips, and nothing is built for it."""
    device: Literal["", "cpu", "cuda"] = ""
    """The only kind of device on which it has a verdict, if there is one."""
    requires: Sequence[Condition] = ()
    """Unless the setup meets these, it does not run, and the summary lists it as not covered."""
    passes_only_with: Sequence[Condition] = ()
    """It can fail without these, but a pass is then listed as not covered."""
    reports: Sequence[str] = ()
    """The faults that it reports. A check whose probe meets one of them is blocked by this one."""
    core: bool = False
    """Whether the summary says so even where it does not apply."""
    proves: str = ""
    """What a green run's summary says if it has passed. Only the weightiest checks have this."""
    proved_by: str = ""
    """The measurement of a pass that must not be zero or empty for the summary to say that."""
    leaves_open: str = ""
    """What the summary calls unproved if it is idle, and how to have it run."""
    for_a_loop: Callable[[Setup], Finding] | None = None
    """What judges a program without a Trainer, where `judge` cannot."""
    follows_the_program: bool = False
    """Whether it has a program go on past its training. Any other check then needs a new worker."""
    is_review: bool = False
    """Whether it is given `Results` in pytest's process, and not the setup in the worker."""

    def has_proved(self, finding: Finding) -> bool:
        is_shown = not self.proved_by or bool(finding.measured.get(self.proved_by))
        return bool(self.proves) and finding.outcome is Outcome.PASSED and is_shown

    def is_idle(self, finding: Finding) -> bool:
        """Return whether it skipped only as it does not apply, or as nobody asked for it."""
        return finding.outcome is Outcome.SKIPPED and not (finding.is_gap or self.core)

    @property
    def doc(self) -> str:
        """The docstring without its example."""
        return (inspect.getdoc(self.judge) or "").partition("\n\n- ")[0]

    @property
    def example(self) -> list[str]:
        """A mistake and its correction: the docstring's last lines, which begin with - and +."""
        return re.findall(r"(?m)^[-+] (.*)", inspect.getdoc(self.judge) or "")


def check(**declared: Any) -> Callable[[Callable[[Any], Finding]], Check]:
    """Make a `Check` of a function, with these of its fields. Its stage is the folder it is in."""
    return lambda judge: Check(judge.__name__, judge.__module__.split(".")[-2], judge, **declared)


@dataclass(frozen=True)
class Request(Generic[T]):
    """A question to the worker that gives no verdict. Its answer is a dataclass of plain values."""

    name: str
    kind: type[T]
    probe: Callable[[Setup], T]
    needs: Sequence[str] = (BUILD,)

    def as_check(self) -> Check:
        """Return a check whose finding carries the answer, so that it runs as checks do."""

        def judge(setup: Setup) -> Finding:
            return passed("It is answered.", **vars(self.probe(setup)))

        return Check(self.name, "", judge, self.needs)

    def answer(self, finding: Finding) -> T | Finding:
        """Return the answer in such a finding, or else the finding, which says why it has none."""
        return self.kind(**finding.measured) if finding.outcome is Outcome.PASSED else finding


@dataclass(frozen=True)
class Results:
    """What a review is given: the settings, and the findings and answers on the setup."""

    settings: Settings
    finding: Callable[[str], Finding]
    selected: Callable[[], list[Check]]

    def ask(self, request: Request[T]) -> T | Finding:
        return request.answer(self.finding(request.name))
