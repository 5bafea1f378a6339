"""Projects what the evaluation of a few rows gathered onto the whole split."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_hftrain.probes import evaluation, examples, rehearsal, sequences, trace
from pytest_hftrain.probes.splits import Split
from pytest_hftrain.setup.bench import Bench

_DEFAULT_NEW_TOKENS = 20


@dataclass(frozen=True)
class Hoard:
    split: Split
    byte_count: float
    shape: tuple[int, ...]
    """Of the largest array."""
    is_tuple: bool
    """Whether the model gives further outputs after its scores."""


def _arrays(gathered: Any) -> list[Any]:
    if isinstance(gathered, tuple | list):
        return [array for part in gathered for array in _arrays(part)]
    return [gathered] if isinstance(gathered, np.ndarray) and gathered.ndim else []


def hoards(bench: Bench) -> list[Hoard]:
    seen, task = rehearsal.rehearse(bench).evaluation, trace.task(bench)
    if seen is None or bench.trainer.args.batch_eval_metrics:
        return []
    found = []
    for split, call in zip(evaluation.evaluation_splits(bench), seen.calls, strict=False):
        # Batches are padded to the longest row of all as they are joined.
        longest = {
            seen.widths[name]: max(
                e.shapes[name][-1]
                for e in examples.sample(bench, split).examples
                if name in e.shapes
            )
            for name in (task.targets, task.tokens)
            if name in seen.widths
        }
        sized = []
        for array in _arrays(getattr(call.prediction, "predictions", None)):
            inner = [
                longest.get(size, size)
                if axis < array.ndim - 2 or (array.ndim == 2 and task.per_token)
                else size
                for axis, size in enumerate(array.shape[1:])
            ]
            shape = (round(len(split) * len(array) / max(call.rows, 1)), *inner)
            sized.append((float(np.prod(shape, dtype=float)) * array.itemsize, shape))
        if sized:
            is_tuple = isinstance(call.prediction.predictions, tuple)
            found.append(Hoard(split, sum(size for size, _ in sized), max(sized)[1], is_tuple))
    return found


@dataclass(frozen=True)
class Allowance:
    split: Split
    tokens: int
    setting: str
    longer: list[int]
    examined: int
    longest: int


def allowances(bench: Bench) -> list[Allowance]:
    """Compare how much generation may write with the lengths of the references."""
    trainer, task = bench.trainer, trace.task(bench)
    if (
        not getattr(trainer.args, "predict_with_generate", False)
        or not trainer.compute_metrics
        or task.per_token
    ):
        return []
    config = getattr(trainer.model, "generation_config", None)
    stated = {
        "generation_config.max_new_tokens": getattr(config, "max_new_tokens", None),
        "generation_max_length": trainer.args.generation_max_length,
        "generation_config.max_length": getattr(config, "max_length", None),
        "the default max_length": _DEFAULT_NEW_TOKENS,
    }
    setting, tokens = next((name, value) for name, value in stated.items() if value)
    found = []
    for split in evaluation.evaluation_splits(bench):
        rows = sequences.sampled(bench, split)
        longer = [t.row for t in rows if len(t.targets) > tokens]
        found.append(
            Allowance(split, tokens, setting, longer, len(rows), max(len(t.targets) for t in rows))
        )
    return found
