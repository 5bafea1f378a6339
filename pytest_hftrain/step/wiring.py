"""Works out which column of a batch feeds which embedding table and which loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pytest_hftrain.step.index_guard import ClassLoss, DistanceLoss, Lookup
from pytest_hftrain.tasks import sides
from pytest_hftrain.tasks.task import IGNORE, Columns

# Positions mostly rise by one, and start at an offset or after a learned prompt of up to this size.
_MOSTLY_RISING, _LARGEST_OFFSET = 0.7, 200
# The share of a row's ids that must be found in a lookup, where placeholders replace the rest.
_SAME_IDS = 0.8


@dataclass(frozen=True)
class Table:
    """An embedding table, and the column that is looked up in it."""

    name: str
    rows: int
    column: str | None
    is_shifted: bool = False
    """Whether the model makes the ids itself, from targets moved one place to the right."""
    stray: int | None = None
    """An id out of range that the model put in itself, such as a decoder's start token."""


@dataclass(frozen=True)
class Positions:
    """A table of positions, and the column whose length it limits."""

    name: str
    rows: int
    reserved: int
    """Rows that no token of the data gets: an offset, or the positions of a learned prompt."""
    column: str

    @property
    def limit(self) -> int:
        return self.rows - self.reserved


@dataclass(frozen=True)
class Head:
    """A column of targets, and the number of classes that the loss has for it."""

    column: str
    classes: int
    ignore: int


def tables(
    model: Any, batch: Columns, lookups: Sequence[Lookup]
) -> tuple[list[Table], list[Positions]]:
    names = {id(p): n.removesuffix(".weight") for n, p in model.named_parameters()}
    whole = {n: t for n, t in batch.items() if not t.is_floating_point() and t.dtype != torch.bool}
    found: dict[tuple[str, str | None], Table] = {}
    counting: list[tuple[Lookup, str, str | None]] = []
    latest: Table | None = None
    for lookup in lookups:
        name, index = names.get(id(lookup.table), "an embedding table"), lookup.index
        column = _feeding(index, whole)
        if _counts_up(index) and (column is None or "position" in column):
            counting.append((lookup, name, latest.column if latest else None))
            latest = None
            continue
        shifted = None if column else _shifted_from(index, whole)
        made = index[..., :1] if shifted else index[:0]
        strays = made[(made < 0) | (made >= len(lookup.table))].tolist()
        table = Table(name, len(lookup.table), column or shifted, bool(shifted), *strays[:1])
        if table.column:
            found.setdefault((name, table.column), table)
            latest = table if latest is None or table.rows > latest.rows else latest
    widest = max(found.values(), key=lambda table: table.rows, default=None)
    positions = []
    for lookup, name, before in counting:
        column = before or (widest.column if widest else None)
        rows, used = len(lookup.table), int(lookup.index.max()) + 1
        if column is None:
            continue
        width = batch[column].shape[-1]
        if used == rows and lookup.index.shape[-1] != width:
            continue  # read whole whatever the text: audio frames, image patches, a prompt
        steps = (lookup.index.diff(dim=-1) == 1).sum(-1).max().item() + 1
        length = min(width, int(steps)) if lookup.index.shape[-1] == width else width
        if used >= length:
            positions.append(Positions(name, rows, used - length, column))
    return list(found.values()), list(dict.fromkeys(positions))


def decoder_start(batch: Columns, lookups: Sequence[Lookup]) -> int | None:
    """Return the first id of the lookup that is the labels moved one place to the right."""
    labels = {name: values for name, values in batch.items() if name == "labels"}
    shifted = (lookup.index for lookup in lookups if _shifted_from(lookup.index, labels))
    return next((int(index[0, 0]) for index in shifted), None)


def heads(batch: Columns, losses: Sequence[ClassLoss]) -> list[Head]:
    found = []
    for loss in losses:
        wanted = _supervised(loss.targets, loss.ignore)
        matches = [
            name
            for name, values in batch.items()
            if _same_storage(values, loss.targets)
            or any(
                len(wanted) and torch.equal(_supervised(part, loss.ignore), wanted)
                for part in ([values, values[..., 1:]] if values.ndim > 1 else [values])
            )
        ]
        matches.sort(key=lambda n: (not _same_storage(batch[n], loss.targets), "label" not in n))
        found += [Head(name, loss.classes, loss.ignore) for name in matches[:1]]
    return list(dict.fromkeys(found))


def regressed(batch: Columns, losses: Sequence[DistanceLoss]) -> dict[str, str]:
    """Return each column that a loss takes the distance to, with what bounds the predictions."""
    return {
        name: loss.source
        for loss in losses
        for name, values in batch.items()
        if 0 < values.numel() == loss.targets.numel()  # a picture without boxes equals anything
        and torch.equal(
            values.flatten().float().cpu(), loss.targets.detach().flatten().float().cpu()
        )
    }


def _supervised(values: torch.Tensor, ignore: int) -> torch.Tensor:
    return values[(values != ignore) & (values != IGNORE)].long().cpu()


def _same_storage(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _counts_up(index: torch.Tensor) -> bool:
    """Return whether an index holds positions, which rise by one but at padding and restarts."""
    if index.ndim == 0 or index.shape[-1] < 2 or index.ndim > 3:
        return False
    rises = (index.diff(dim=-1) == 1).sum(-1).max()
    moves = (index.diff(dim=-1) != 0).sum(-1).max()
    return bool(
        rises >= 1 and rises >= _MOSTLY_RISING * (moves - 1) and index.min() <= _LARGEST_OFFSET
    )


def _feeding(index: torch.Tensor, batch: Columns) -> str | None:
    if sides.is_given(index, batch):
        return sides.TOKENS
    names = [name for name in batch if name != sides.TOKENS]
    names.sort(key=lambda name: ("label" in name, "mask" in name))
    for name in names:
        if _same_storage(index, batch[name]):
            return name
    for name in names if index.ndim == 2 else ():  # XLNet puts the batch second
        if index.shape == batch[name].shape[::-1] and torch.equal(
            index.T.cpu().long(), batch[name].cpu().long()
        ):
            return name
    flat = index.flatten().long().cpu()
    for name in names:
        values = batch[name]
        first = values.reshape(-1, values.shape[-1])[0].long().cpu() if values.ndim > 1 else None
        if first is None or len(first.unique()) < 3 or len(first) > len(flat) or "label" in name:
            continue
        # Copied, joined to other columns, or with image placeholders written over.
        if (flat.unfold(0, len(first), 1) == first).float().mean(1).max() >= _SAME_IDS:
            return name
    return None


def _shifted_from(index: torch.Tensor, batch: Columns) -> str | None:
    for name, values in batch.items():
        if values.shape == index.shape and values.ndim == 2:
            real = values[:, :-1] >= 0
            if real.any() and torch.equal(index[:, 1:][real], values[:, :-1][real].to(index.dtype)):
                return name
    return None
