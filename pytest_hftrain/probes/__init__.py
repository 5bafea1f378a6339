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
        allocation,
        arguments,
        batches,
        calls,
        cards,
        collation,
        comparing,
        cuts,
        director,
        divergence,
        duplicates,
        encoding,
        epoch,
        evaluation,
        examples,
        fixed,
        forecast,
        forecaster,
        gathering,
        gradients,
        guard,
        headroom,
        identity,
        independence,
        inputs,
        labels,
        layers,
        leaks,
        lengths,
        live,
        loader,
        loading,
        memory,
        metrics,
        noise,
        objective,
        overfit,
        padding,
        picks,
        placing,
        precision,
        preservation,
        provenance,
        quoting,
        ragged,
        ranges,
        rank,
        ranks,
        rehearsal,
        reloading,
        remedies,
        repairs,
        repeats,
        replay,
        resuming,
        rollouts,
        satellite,
        saving,
        schedule,
        scripting,
        sequences,
        showing,
        splits,
        stored,
        substitution,
        survey,
        tally,
        targets,
        text,
        trace,
        updates,
        values,
        vocabulary,
        wiring,
        worst,
    )
else:

    def __getattr__(name: str) -> ModuleType:
        if name.startswith("_"):
            raise AttributeError(name)
        return importlib.import_module(f"{__name__}.{name}")
