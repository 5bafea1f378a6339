"""Costly work that is done once, on first need, and returns plain facts.

The modules import torch. Checks reach them as `probes.NAME`, which imports each on first use, so
that collecting the checks costs nothing.
"""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_hftrain.probes import (  # noqa: F401
        adapters,
        alignment,
        batches,
        collation,
        cuts,
        duplicates,
        encoding,
        evaluation,
        examples,
        gradients,
        guard,
        identity,
        independence,
        inputs,
        labels,
        leaks,
        live,
        loader,
        loading,
        memory,
        overfit,
        padding,
        picks,
        preservation,
        quoting,
        ragged,
        ranges,
        rehearsal,
        repairs,
        sequences,
        showing,
        splits,
        stored,
        survey,
        targets,
        text,
        trace,
        values,
        vocabulary,
        wiring,
    )
else:

    def __getattr__(name: str) -> ModuleType:
        if name.startswith("_"):
            raise AttributeError(name)
        return importlib.import_module(f"{__name__}.{name}")
