"""Puts a trainer back as it was built, in place.

Restoring the weights alone leaves counters, hooks and optimizer state behind, and a deep copy keeps
bound methods that run the original. So the contents of every container and object that the trainer
reaches are recorded, and written back into the same objects. That takes in the closures, class
attributes and globals of the user's own functions.
"""

import contextlib
import random
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from pytest_hftrain.compat import huggingface, pytorch
from pytest_hftrain.util.object_graph import Binding, own_attributes, reachable

_LARGEST_ARRAY = 1_000_000


class Snapshot:
    def __init__(self, trainer: Any) -> None:
        self._steps: list[Callable[[], object]] = []
        self._unsaved: list[tuple[torch.Tensor, bytes]] = []
        self._singletons: list[tuple[dict[str, Any], list[tuple[str, Any]]]] = []
        self.holds_iterator = False
        """Whether the trainer reaches a running iterator, which nothing can put back."""
        for _, value in reachable(trainer, "trainer"):
            self._record(value)

    def restore(self) -> bool:
        """Put everything back, and return False if a tensor too large to keep has changed."""
        for step in self._steps:
            step()
        return all(_checksum(tensor) == before for tensor, before in self._unsaved)

    def restore_singletons(self) -> None:
        """Repair accelerate's shared state, which any other TrainingArguments resets."""
        for attributes, items in self._singletons:
            _refill_dict(attributes, items)

    def _record(self, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._record_tensor(value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= _LARGEST_ARRAY:
                self._later(np.copyto, value, value.copy())
        elif isinstance(value, random.SystemRandom):
            return
        elif isinstance(value, random.Random):
            self._later(value.setstate, value.getstate())
        elif isinstance(value, np.random.RandomState | torch.Generator):
            self._later(value.set_state, value.get_state())
        elif isinstance(value, np.random.Generator):
            self._later(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif isinstance(value, types.CellType):
            with contextlib.suppress(ValueError):  # a variable that was never assigned
                self._later(setattr, value, "cell_contents", value.cell_contents)
        elif isinstance(value, Binding):
            self._later(value.set, value.get())
        elif isinstance(value, dict):
            self._later(_refill_dict, value, list(_dict_type(value).items(value)))
        elif isinstance(value, list | set | deque):
            self._later(_refill, value, list(value))
        elif isinstance(value, Iterator):
            self.holds_iterator = True
        if (attributes := own_attributes(value)) is not None:
            self._later(_refill_dict, attributes, list(attributes.items()))
            if hasattr(type(value), huggingface.SINGLETON_STATE):
                self._singletons.append((attributes, list(attributes.items())))

    def _record_tensor(self, tensor: torch.Tensor) -> None:
        if tensor.is_meta or not tensor.is_leaf or torch.nn.parameter.is_lazy(tensor):
            return
        if attributes := vars(tensor):  # an 8-bit weight hands its scales over at its first use
            self._later(_refill_dict, attributes, list(attributes.items()))
        storage = tensor.data
        small = tensor.numel() * tensor.element_size() <= _LARGEST_ARRAY
        # Frozen weights can be most of the memory there is, so they are watched and not copied.
        kept = tensor.requires_grad or (small and storage.is_contiguous())
        values = storage.to("cpu", copy=True) if kept else None
        if not kept:
            self._unsaved.append((tensor, _checksum(tensor)))
        hooks = {name: dict(getattr(tensor, name) or {}) for name in pytorch.TENSOR_HOOKS}
        self._later(_restore_tensor, tensor, storage, values, tensor.requires_grad, hooks)

    def _later(self, function: Callable[..., object], *args: Any) -> None:
        self._steps.append(lambda: function(*args))


@contextlib.contextmanager
def restored(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Let frozen weights, which a snapshot only watches, be changed in place for a while."""
    copies = [(tensor.data, tensor.data.to("cpu", copy=True)) for tensor in tensors]
    try:
        yield
    finally:
        for storage, values in copies:
            storage.copy_(values)


def _restore_tensor(
    tensor: torch.Tensor,
    storage: torch.Tensor,
    values: torch.Tensor | None,
    requires_grad: bool,
    hooks: dict[str, dict[Any, Any]],
) -> None:
    if not tensor.is_leaf:  # a running total that a loss was added to
        tensor.detach_()
    tensor.grad = None
    tensor.data = storage
    if values is not None:
        storage.copy_(values)
    tensor.requires_grad_(requires_grad)
    for name, before in hooks.items():
        if (now := getattr(tensor, name)) is not None:
            _refill_dict(now, list(before.items()))


def _checksum(tensor: torch.Tensor) -> bytes:
    """Sum the tensor's bytes as integers: exact, and one pass at memory speed."""
    if tensor.layout != torch.strided or tensor.is_quantized:
        return b""
    raw = tensor.data.as_subclass(torch.Tensor).contiguous().reshape(-1).view(torch.uint8)
    whole = len(raw) // 8 * 8 if raw.storage_offset() % 8 == 0 else 0
    sums = torch.stack([raw[:whole].view(torch.int64).sum(), raw[whole:].sum()])
    return bytes(sums.cpu().numpy().tobytes())


def _dict_type(container: dict[Any, Any]) -> Any:
    """Return the base class to refill a dict with: ModelOutput forbids `clear` and `update`."""
    return OrderedDict if isinstance(container, OrderedDict) else dict


def _refill_dict(container: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    kind = _dict_type(container)
    if len(container) != len(items) or any(
        now[0] is not then[0] or now[1] is not then[1]
        for now, then in zip(kind.items(container), items, strict=True)
    ):
        kind.clear(container)
        for key, value in items:
            kind.__setitem__(container, key, value)


def _refill(container: Any, items: list[Any]) -> None:
    if len(container) != len(items) or any(
        now is not then for now, then in zip(container, items, strict=True)
    ):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
