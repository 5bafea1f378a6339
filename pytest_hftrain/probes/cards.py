"""The calls into CUDA. Everything that is done with a card is written for any device."""

from __future__ import annotations

import contextlib
import gc
import math
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from pytest_hftrain.core.finding import DoesNotApply


class Card(Protocol):
    name: str

    def allocated(self) -> int:
        """Bytes in live tensors, without what the allocator keeps in reserve."""

    def peak(self) -> int: ...

    def room(self) -> int:
        """The most that this process could allocate."""

    def reset(self) -> None:
        """Forget the peak, and give back what is in reserve."""


class _Cuda:
    def __init__(self, index: int) -> None:
        self._index, self.name = index, f"cuda:{index}"

    def allocated(self) -> int:
        return torch.cuda.memory_allocated(self._index)

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated(self._index)

    def room(self) -> int:
        return torch.cuda.mem_get_info(self._index)[0] + torch.cuda.memory_reserved(self._index)

    def reset(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._index)


def why_missing() -> str:
    if torch.cuda.is_available():
        return ""
    return (
        "torch sees no GPU" if torch.backends.cuda.is_built() else "this torch is built without it"
    )


def count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def require_in_use(trainer: Any) -> None:
    if trainer.args.device.type != "cuda":
        raise DoesNotApply(f"The setup trains on {trainer.args.device}, not on a GPU.")


@contextlib.contextmanager
def watched(trainer: Any) -> Iterator[list[Card]]:
    """Yield the cards that hold the model."""
    holding = {p.device.index for p in trainer.model.parameters() if p.device.type == "cuda"}
    yield [_Cuda(index) for index in sorted(holding)]


def spare_bytes(trainer: Any) -> float:
    """Return what the fullest card still has room for; without one, no limit."""
    with watched(trainer) as found:
        return min((card.room() - card.allocated() for card in found), default=math.inf)


def vacate() -> None:
    gc.collect()
    torch.cuda.empty_cache()
