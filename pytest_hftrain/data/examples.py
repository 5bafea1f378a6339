"""Sends rows through the user's own loading and collator, one at a time, within a budget."""

import functools
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash

from pytest_hftrain.core.finding import CannotJudge, Raised
from pytest_hftrain.data.arrow import Stored
from pytest_hftrain.data.ragged import Array, Chunk, Ragged
from pytest_hftrain.data.splits import Recording, Split
from pytest_hftrain.setup.under_test import Setup, probe
from pytest_hftrain.tasks.sides import with_pairs
from pytest_hftrain.util.batches import columns_of

_SAMPLE_ROWS, _SAMPLE_SECONDS, _SAMPLE_VALUES = 1000, 2.0, 8_000_000
_FEWEST_ROWS = 16
_CHUNK_ROWS = 256
_MOST_FAILURES = 50
_LARGEST_KEPT = 4096
_MEDIA = ("pixel_values", "input_values", "input_features")
# A chunk has two more kinds of column, with these in front of the name.
DIGEST, LOADED = "hash of ", "length of "


@dataclass(frozen=True)
class Example:
    """One row as the model gets it when it is alone in its batch."""

    row: int
    columns: Mapping[str, Array]
    """Images and audio are reduced to their least and greatest value, deviation and contrast."""
    shapes: Mapping[str, tuple[int, ...]]
    digests: Mapping[str, bytes]
    """A hash of each column that was reduced."""
    loaded: Mapping[str, Array]
    """The row's lists of whole numbers before the collator saw them."""

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())


@dataclass(frozen=True)
class RowFailure:
    """A row that raises as it is loaded or collated."""

    row: int
    in_collator: bool
    raised: Raised


@dataclass
class Reading:
    """What came of a pass over some rows."""

    split: Split
    examples: list[Example] = field(default_factory=list)
    """The first that were read. `chunks` has them all."""
    failures: list[RowFailure] = field(default_factory=list)
    examined: int = 0
    is_scanned: bool = False
    """Whether the rows that were not examined are plain numbers, of which none is missing."""
    _spool: Recording = field(default_factory=Recording)

    @property
    def is_complete(self) -> bool:
        return self.examined >= len(self.split)

    def chunks(self) -> Iterator[Chunk]:
        return (self._spool[index] for index in range(len(self._spool)))

    def keep(self, examples: Sequence[Example]) -> None:
        if examples:
            self._spool.append(chunk_of(examples))


def chunk_of(examples: Sequence[Example]) -> Chunk:
    names = dict.fromkeys(name for example in examples for name in example.columns)
    empty = np.zeros(0, np.int64)
    columns = {n: Ragged.of([e.columns.get(n, empty) for e in examples]) for n in names}
    for name in {name for example in examples for name in example.digests}:
        digests = [np.frombuffer(e.digests.get(name, b""), np.int32) for e in examples]
        columns[DIGEST + name] = Ragged.of(digests)
    for name in {name for example in examples for name in example.loaded}:
        widths = np.array([len(example.loaded.get(name, ())) for example in examples])
        columns[LOADED + name] = Ragged(empty, np.zeros(len(examples) + 1, np.int64), widths)
    return Chunk(np.array([example.row for example in examples]), columns)


@probe("reading a sample of rows")
def sample(setup: Setup, split: Split) -> Reading:
    """Read a small split whole; of a larger one, the oddest rows and others from all over it."""
    return read(setup, split, _order(setup, split), _SAMPLE_ROWS, _SAMPLE_SECONDS)


def sampled(setup: Setup, split: Split) -> list[Example]:
    """Return the rows of the sample that got through the collator."""
    return sample(setup, split).examples


@probe("reading rows")
def sweep(setup: Setup, split: Split) -> Reading:
    """Read as many rows as the settings allow."""
    if (first := sample(setup, split)).is_complete:
        return first
    rows, seconds = setup.settings.scan_rows, setup.settings.scan_seconds
    if not isinstance(rows, int) or split.is_stream:  # a stream was read within the budget
        return read(setup, split, _order(setup, split), math.inf, math.inf)
    reading = read(setup, split, _order(setup, split), max(rows, first.examined), seconds)
    if not reading.is_complete and not reading.failures:
        setup.unread.append(f"{reading.examined:,} of {len(split):,} {split.name} rows")
    return reading


@probe("looking for the shortest and the longest rows")
def _odd_rows(setup: Setup, split: Split) -> list[int]:
    stored = Stored.of(split.rows)
    return stored.odd_rows() if stored else []


def _order(setup: Setup, split: Split) -> Iterator[int]:
    """Yield every row's number once, so that any first part of them is spread over the split."""
    count = len(split)
    first = dict.fromkeys([0, count - 1, *_odd_rows(setup, split)] if count else [])
    stride = next(s for s in itertools.count(int(count * 0.618)) if math.gcd(s, count) == 1)
    rest = (index * stride % count for index in range(count))
    return itertools.chain(first, (number for number in rest if number not in first))


def read(
    setup: Setup,
    split: Split,
    numbers: Iterable[int],
    most_rows: float = math.inf,
    seconds: float = math.inf,
) -> Reading:
    """Collate these rows one by one, until a budget of rows or seconds is spent."""
    reading, pending, kept = Reading(split), [], 0
    deadline = time.monotonic() + seconds
    for number in numbers:
        late = time.monotonic() > deadline and reading.examined >= _FEWEST_ROWS
        if late or reading.examined >= most_rows or len(reading.failures) >= _MOST_FAILURES:
            break
        reading.examined += 1
        found = example(setup, split, number)
        if isinstance(found, RowFailure):
            reading.failures.append(found)
            continue
        pending.append(found)
        if len(reading.examples) < _SAMPLE_ROWS and kept < _SAMPLE_VALUES:
            reading.examples.append(found)
            kept += sum(values.size for values in found.columns.values())
        if len(pending) == _CHUNK_ROWS:
            reading.keep(pending)
            pending = []
            setup.progress(f"reading {split.name} rows, {reading.examined:,} of {len(split):,}")
    reading.keep(pending)
    reading.failures.sort(key=lambda failure: failure.row)
    return reading


def example(setup: Setup, split: Split, number: int) -> Example | RowFailure:
    """Return one row as the model gets it, or what it raises."""
    rows = setup.attempt(functools.partial(split.fetch, [number]))
    if isinstance(rows, Raised):
        return RowFailure(number, False, rows)
    loaded = _whole_numbers(rows[0]) if isinstance(rows, list) and rows else {}
    batch = setup.attempt(functools.partial(split.collate, rows))
    if isinstance(batch, Raised) and split.batch_size > 1:
        # Collators that mix or contrast rows need company.
        crowd = setup.attempt(functools.partial(split.batch, [number] * split.batch_size))
        if not isinstance(crowd, Raised):
            columns = columns_of(crowd).items()
            batch = {n: t[:: split.batch_size] if t.ndim else t for n, t in columns}
    if isinstance(batch, Raised):
        return RowFailure(number, True, batch)
    return example_of(number, batch, loaded)


def example_of(number: int, batch: Any, loaded: Mapping[str, Array] | None = None) -> Example:
    columns, shapes, digests = {}, {}, {}
    for name, tensor in with_pairs(columns_of(batch)).items():
        shapes[name] = tuple(tensor.shape)
        values = _to_numpy(tensor)
        is_media = values.ndim > 3 or values.dtype.kind == "f"
        if (values.size > _LARGEST_KEPT and is_media) or (name in _MEDIA and values.size):
            digests[name] = xxhash.xxh3_64_digest(np.ascontiguousarray(values).data)
            values = _summary(values) if values.dtype.kind == "f" else np.unique(values)
        columns[name] = values
    return Example(number, columns, shapes, digests, loaded or {})


def _to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu()
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    return (tensor.float() if tensor.dtype in (torch.bfloat16, torch.half) else tensor).numpy()


def _summary(values: Array) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):
        channels = values.reshape(
            -1, values.shape[-2] * values.shape[-1] if values.ndim > 3 else values.size
        )
        lows, highs = channels.min(1), channels.max(1)
        return np.array([lows.min(), highs.max(), values.ravel()[::7].std(), (highs - lows).max()])


def _whole_numbers(row: Any) -> dict[str, Array]:
    found = {}
    for name, value in row.items() if isinstance(row, Mapping) else ():
        if isinstance(value, torch.Tensor | np.ndarray):
            if value.ndim == 1 and "int" in str(value.dtype):
                found[name] = np.array(value.tolist(), np.int64)
        elif isinstance(value, list) and set(map(type, value)) <= {int}:
            found[name] = np.array(value)
    return found


def sampled_row(setup: Setup, split: Split, row: int) -> Example:
    return _by_row(setup, split)[row]


@probe("indexing the sample")
def _by_row(setup: Setup, split: Split) -> dict[int, Example]:
    return {found.row: found for found in sampled(setup, split)}


def by_size(setup: Setup, split: Split) -> list[Example]:
    """Return the sample, smallest row first."""
    return sorted(sampled(setup, split), key=lambda found: (found.size, found.row))


@probe("batching the shortest row with the longest")
def mixed_rows(setup: Setup, split: Split) -> Example | None:
    """Return the batch with the most padding, where the split has such batches."""
    examples = by_size(setup, split)
    if split.batch_size < 2 or len(examples) < 2:
        return None
    batch = setup.attempt(lambda: split.batch([examples[0].row, examples[-1].row]))
    if isinstance(batch, Raised):
        setup.gaps.append(CannotJudge("The rows do not batch together.", "batching"))
        return None
    return example_of(examples[0].row, batch)
