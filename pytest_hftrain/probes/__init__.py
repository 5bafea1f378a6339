"""Costly work that is done once, on first need, and returns plain facts.

The modules import torch. Checks reach them as `probes.NAME`, which imports each on first use, so
that collecting the checks costs nothing.
"""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_hftrain.probes import (
        adapters as adapters,
        batches as batches,
        collation as collation,
        cuts as cuts,
        evaluation as evaluation,
        examples as examples,
        gradients as gradients,
        guard as guard,
        identity as identity,
        inputs as inputs,
        labels as labels,
        leaks as leaks,
        live as live,
        loading as loading,
        memory as memory,
        overfit as overfit,
        picks as picks,
        ragged as ragged,
        ranges as ranges,
        rehearsal as rehearsal,
        repairs as repairs,
        sequences as sequences,
        splits as splits,
        stored as stored,
        survey as survey,
        text as text,
        trace as trace,
        wiring as wiring,
    )
else:

    def __getattr__(name: str) -> ModuleType:
        if name.startswith("_"):
            raise AttributeError(name)
        return importlib.import_module(f"{__name__}.{name}")
