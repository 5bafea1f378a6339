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
        accumulation,
        adapters,
        alignment,
        batches,
        calls,
        collation,
        cuts,
        director,
        divergence,
        duplicates,
        encoding,
        evaluation,
        examples,
        gathering,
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
        metrics,
        objective,
        overfit,
        padding,
        picks,
        preservation,
        provenance,
        quoting,
        ragged,
        ranges,
        rehearsal,
        reloading,
        repairs,
        repeats,
        resuming,
        rollouts,
        saving,
        schedule,
        sequences,
        showing,
        splits,
        stored,
        substitution,
        survey,
        targets,
        text,
        trace,
        updates,
        values,
        vocabulary,
        wiring,
    )
else:

    def __getattr__(name: str) -> ModuleType:
        if name.startswith("_"):
            raise AttributeError(name)
        return importlib.import_module(f"{__name__}.{name}")
