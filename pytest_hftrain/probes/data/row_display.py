"""A few rows as the model gets them, and figures on the whole, for `--hftrain-show`."""

import functools
from collections import Counter
from typing import Any

import numpy as np

from pytest_hftrain.core.spans import Span
from pytest_hftrain.data import examples
from pytest_hftrain.data.examples import Example
from pytest_hftrain.data.splits import Split, usable_splits
from pytest_hftrain.data.survey import every_chunk
from pytest_hftrain.probes.data import encoding, lengths
from pytest_hftrain.probes.meaning import decoded, pairing, serving
from pytest_hftrain.sampling import class_labels, quoting, sequences
from pytest_hftrain.setup.under_test import Setup, probe
from pytest_hftrain.step import trace
from pytest_hftrain.tasks.sides import with_pairs
from pytest_hftrain.util.batches import columns_of

_BATCHES_FOR_PADDING = 50


@probe("laying out rows to show")
def show(setup: Setup) -> list[dict[str, Any]]:
    return [
        {
            "name": split.name,
            "rows": _rows(setup, split),
            "figures": _figures(setup, split),
            "lengths": _bins(_length_counts(setup, split)),
            "limit": _limit(setup),
            "classes": _classes(setup, split),
        }
        for split in usable_splits(setup)
        if examples.sampled(setup, split)
    ]


def _rows(setup: Setup, split: Split) -> list[dict[str, Any]]:
    """Return the first, the shortest and the longest row, padded as in one batch."""
    if not setup.settings.quote_rows:
        return []
    ordered = examples.by_size(setup, split)
    first = min(ordered, key=lambda found: found.row)
    chosen = {
        e.row: e for e in ([first, ordered[0], ordered[-1]] if split.is_training else [first])
    }
    shown = _batched(setup, split, list(chosen.values()))
    return [{"row": found.row, "lines": _lines(setup, split, found)} for found in shown]


def _lines(setup: Setup, split: Split, found: Example) -> quoting.Lines:
    """Return a row as its source had it, as the model gets it, and as serving would prompt it."""
    lines = [(label or "model", spans) for label, spans in quoting.lines_of(setup, split, found)]
    row = next((row for row in decoded.rows(setup, split) if row.number == found.row), None)
    for match in pairing.history(setup, split, found.row)[:1]:
        if text := pairing.source_text(match.values):
            lines.insert(0, ("source", [Span("input", text)]))
    if row and (prompt := serving.prompt(setup, split, row)):
        lines.append(("served", [Span("input", prompt)]))
    return lines


def _batched(setup: Setup, split: Split, alone: list[Example]) -> list[Example]:
    if split.batch_size == 1:
        return alone
    columns = columns_of(setup.attempt(lambda: split.batch([found.row for found in alone])))
    each = 2 if trace.task(setup).compares_pairs else 1
    if not columns or any(t.shape[:1] != (each * len(alone),) for t in columns.values()):
        return alone  # they do not batch, or are packed into one
    return [
        examples.example_of(found.row, {n: t[index :: len(alone)] for n, t in columns.items()})
        for index, found in enumerate(alone)
    ]


def _figures(setup: Setup, split: Split) -> dict[str, str]:
    task, figures = trace.task(setup), {}
    rows = sequences.sampled(setup, split)
    sampled = split.coverage(len({tokens.row for tokens in rows}))
    if task.tokens:
        figures["length"] = _lengths(setup, split)
        cut = encoding.truncation(setup, split)
        figures["truncated"] = (
            f"{cut.share:.1%} of rows, at {cut.limit:,} tokens" if cut else "none seen"
        )
        figures["padding"] = (
            f"{_padding(setup, split):.1%} of tokens, in batches of {split.batch_size}"
        )
    if task.per_token or (task.compares_pairs and any(t.supervised.any() for t in rows)):
        share = sum(t.supervised.sum() for t in rows) / max(sum(t.real.sum() for t in rows), 1)
        figures["supervised"] = f"{share:.1%} of real tokens"
    if figures:
        figures["shares from"] = sampled
    if counts := class_labels.target_counts(setup, split):
        more = f", and {len(counts) - 20:,} rarer" if len(counts) > 20 else ""
        figures["classes"] = (
            ", ".join(f"{name}: {count:,}" for name, count in _classes(setup, split).items()) + more
        )
    return figures


def _classes(setup: Setup, split: Split) -> dict[str, int]:
    """Return the commonest twenty."""
    counts = class_labels.target_counts(setup, split) or Counter()
    names = class_labels.class_names(setup, split) or class_labels.model_class_names(setup)
    return {
        str(names[k] if 0 <= k < len(names) else k): n for k, n in sorted(counts.most_common(20))
    }


def _bins(counts: Counter[int]) -> list[tuple[int, int, int]]:
    """Return the least and the greatest length of each, and its count of rows."""
    longest = max(counts, default=0)
    width, bins = longest // 40 + 1, Counter[int]()
    for length, count in counts.items():
        bins[max(length - 1, 0) // width] += count
    return [(n * width + 1, max(min((n + 1) * width, longest), 1), bins[n]) for n in sorted(bins)]


def _limit(setup: Setup) -> int | None:
    return next((found.limit.tokens for found in lengths.lengths(setup)[:1] if found.limit), None)


@probe("counting the lengths")
def _length_counts(setup: Setup, split: Split) -> Counter[int]:
    task = trace.task(setup)
    column = task.mask or task.tokens
    counts: Counter[int] = Counter()
    for chunk in every_chunk(setup, split, [column]) if column else ():
        if (values := chunk.columns.get(column)) is not None:
            is_flat = task.mask and np.array_equal(np.diff(values.offsets), values.widths)
            counts.update((values.count(values.values != 0) if is_flat else values.widths).tolist())
    return counts


def _lengths(setup: Setup, split: Split) -> str:
    counts = _length_counts(setup, split)
    if not counts:
        return "unknown"
    seen = sorted(counts)
    reached = np.cumsum([counts[length] for length in seen]) / counts.total()
    marks = {"median": 0.5, "p90": 0.9, "p99": 0.99}
    parts = [f"{name} {seen[np.searchsorted(reached, share)]:,}" for name, share in marks.items()]
    limit = f"limit {most:,}" if (most := _limit(setup)) else "no limit known"
    return (
        f"min {seen[0]:,}, {', '.join(parts)}, max {seen[-1]:,}; {limit};"
        f" {split.coverage(counts.total())}"
    )


def _padding(setup: Setup, split: Split) -> float:
    task = trace.task(setup)
    rows = [found.row for found in examples.sampled(setup, split)]
    in_turn = [
        rows[start : start + split.batch_size] for start in range(0, len(rows), split.batch_size)
    ]
    real = total = 0
    for numbers, _ in zip(
        split.own_batches() or in_turn, range(_BATCHES_FOR_PADDING), strict=False
    ):
        columns = with_pairs(columns_of(setup.attempt(functools.partial(split.batch, numbers))))
        if task.tokens in columns:
            total += columns[task.tokens].numel()
            real += (
                int(columns[task.mask].count_nonzero())
                if task.mask in columns
                else columns[task.tokens].numel()
            )
    return 1 - real / total if total else 0.0
