"""`--hftrain-show`. It is asked for as a check is, and is no item: it has no verdict to give."""

from __future__ import annotations

from pytest_hftrain import probes
from pytest_hftrain.checks import check
from pytest_hftrain.core.finding import Finding, passed
from pytest_hftrain.setup.bench import Bench


@check(needs=["inputs_reach_model"])
def show(bench: Bench) -> Finding:
    return passed("The rows as the model gets them.", splits=probes.showing.show(bench))
