"""Rows of numbers in one flat array, so that a rule over every row is one NumPy call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Ragged:
    """Rows of numbers, of unequal length."""

    values: Array
    offsets: Array
    """Row `i` is `values[offsets[i] : offsets[i + 1]]`."""
    widths: Array
    """Each row's longest sequence. A row holds several where it is a pair or a set of choices."""

    @classmethod
    def of(cls, rows: Sequence[Array]) -> Ragged:
        offsets = np.cumsum([0, *(row.size for row in rows)])
        widths = np.array([row.shape[-1] if row.ndim else 1 for row in rows])
        return cls(
            np.concatenate([row.ravel() for row in rows if row.size] or [np.zeros(0, np.int64)]),
            offsets,
            widths,
        )

    def __len__(self) -> int:
        return len(self.widths)

    def row(self, index: int) -> Array:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def count(self, flags: Array) -> Array:
        """Return how many of each row's values are flagged."""
        counts = np.zeros(len(self), np.int64)
        filled = np.flatnonzero(np.diff(self.offsets))
        if len(filled):
            counts[filled] = np.add.reduceat(flags.view(np.uint8), self.offsets[filled], dtype=int)
        return counts

    def any(self, flags: Array) -> Array:
        return self.count(flags) > 0 if flags.any() else np.zeros(len(self), bool)

    def outside(self, limit: float, allowed: int | None = None) -> Array:
        """Flag the rows with a value that is neither from 0 to below `limit`, nor `allowed`."""
        values = self.values
        if values.dtype.kind == "i" and values.dtype.itemsize >= 4 and len(values):
            # Read as unsigned, negative numbers are huge: one pass tests both ends.
            unsigned = values.view(values.dtype.str.replace("i", "u"))
            if allowed is None and unsigned.max() < limit:
                return np.zeros(len(self), bool)
            flags = unsigned >= limit
        else:
            wide = values.astype(np.float64)
            flags = (wide < 0) | (wide >= limit)
        if allowed is not None and flags.any():
            flags &= values != allowed
        return self.any(flags)


@dataclass(frozen=True)
class Chunk:
    """Some rows of a split, column by column."""

    rows: Array
    """The rows' numbers in their split, in any order."""
    columns: Mapping[str, Ragged]
