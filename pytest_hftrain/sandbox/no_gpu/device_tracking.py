"""Follows, on a CPU, which device each tensor would be on if there were a GPU.

Nothing is faked: the program gets the answers that a CPU gives. Where a move could mean either
device, the tensor is marked as unknown, and is then never blamed.
"""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pytest_hftrain.compat import pytorch
from pytest_hftrain.core.frames import is_users

_PASSING_THROUGH = ("torch.", "copy", "numpy", "sklearn", "scipy", __name__)
_ENCODERS = ("tokenization_", "processing_", "feature_extraction_")
_LITERAL_CPU = re.compile(r"""(\.to\(|device\s*=)\s*(torch\.device\()?["']cpu["']\s*[,)]""")
_FOLLOW_THE_FIRST = {
    "__setitem__", "copy_", "expand_as", "reshape_as", "resize_as_", "view_as", "new_tensor", "new",
    "tensor_split", "is_same_size", "ctc_loss", "lstm", "gru", "rnn_relu", "rnn_tanh",
    *pytorch.MIXING_DEVICES,
}  # fmt: skip
_TAKE_NO_SCALARS = {"cat", "concat", "stack", "hstack", "vstack"}


@dataclass(frozen=True)
class Host:
    """A tensor that stays on the CPU, with the user's line that made it if that was seen."""

    file: str = ""
    line: int = 0
    function: str = ""


Place = Host | Literal["gpu", "unknown"]


class Misplaced(BaseException):
    """What a GPU would have raised. The user's `except Exception` must not hide it."""

    def __init__(self, kind: str, operation: str, stray: torch.Tensor, place: Place) -> None:
        self.kind, self.operation, self.stray, self.place = kind, operation, stray, place


class Placement(TorchFunctionMode):
    """Notes each tensor's device. The one from `on_a_gpu` also raises where they are mixed."""

    def __init__(self) -> None:
        super().__init__()
        self._places: Any = WeakIdKeyDictionary()
        self._devices: dict[int, tuple[torch.device, Place]] = {}
        self._enforces = False

    def on_a_gpu(self, devices: Iterable[torch.device]) -> Placement:
        """Return a copy that enforces devices, for which these very objects stand for the GPU."""
        enforcing = Placement()
        enforcing._places.update(self._places)
        enforcing._devices = {id(device): (device, "gpu") for device in devices}
        enforcing._enforces = True
        return enforcing

    def mark(self, tensors: Iterable[torch.Tensor], place: Place) -> None:
        for storage in filter(_exists, map(_storage, tensors)):
            self._places[storage] = place

    def mark_model(self, model: torch.nn.Module, place: Place) -> None:
        self.mark([*model.parameters(), *model.buffers()], place)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        if isinstance(result, torch.device) and name == "__get__" and self._enforces:
            self._answer_device(args[0], result, sys._getframe(1))
        elif name == pytorch.PARSE_DEVICE and result[0] is not None:  # Module.to makes a device
            known = (self._devices.get(id(value)) for value in (*args, *kwargs.values()))
            for _, place in filter(None, known):
                self._devices[id(result[0])] = result[0], place
        made = list(_tensors([result]))
        if not made and name not in ("numpy", "__array__", "__setitem__"):
            return result
        caller = _caller(sys._getframe(1))
        given = [(t, self._place(t, caller)) for t in _tensors([*args, *kwargs.values()])]
        if (goal := self._goal(name, args, kwargs, given, caller)) is not None:
            return self._move(result, given, goal, caller)
        if self._enforces:
            _enforce(name, given, caller)
        own = {id(_storage(tensor)) for tensor, _ in given}
        self.mark((t for t in made if id(_storage(t)) not in own), _outcome(name, given, caller))
        return result

    def _answer_device(self, tensor: torch.Tensor, device: torch.device, asker: FrameType) -> None:
        place = self._place(tensor, asker)
        self._devices[id(device)] = device, place
        # A program that asks may move the tensor if the answer differs, which here it never does.
        if isinstance(place, Host) and is_users(_caller(asker).f_code.co_filename):
            self.mark([tensor], "unknown")

    def _place(self, tensor: torch.Tensor, caller: FrameType) -> Place:
        if (storage := _storage(tensor)) is None:
            return "unknown"
        if storage not in self._places:  # from_numpy and FloatTensor(...) pass no mode
            is_theirs = tensor.grad_fn is None and is_users(caller.f_code.co_filename)
            self._places[storage] = Host() if is_theirs else "unknown"
        place: Place = self._places[storage]
        return place

    def _goal(
        self, name: str, args: Any, kwargs: Any, given: list[tuple[Any, Place]], caller: FrameType
    ) -> Place | None:
        """Return where a call puts its result, if it names a device."""
        if name == "cpu":
            return host_at(caller)
        if name in ("to", "type_as") and len(given) > 1:
            return given[1][1]
        named = [kwargs.get("device"), *(args[1:2] if name == "to" else ())]
        device = next((d for d in named if isinstance(d, torch.device | str | int)), None)
        if name == "cuda" or (device is not None and not str(device).startswith("cpu")):
            return "gpu"
        if device is None:
            return None
        if id(device) in self._devices:
            return self._devices[id(device)][1]
        file = caller.f_code.co_filename
        says_cpu = is_users(file) and _LITERAL_CPU.search(linecache.getline(file, caller.f_lineno))
        return host_at(caller) if says_cpu else "unknown"

    def _move(
        self, result: Any, given: list[tuple[Any, Place]], goal: Place, caller: FrameType
    ) -> Any:
        if given and isinstance(result, torch.Tensor) and _storage(result) is _storage(given[0][0]):
            if type(given[0][1]) is type(goal) is Host or given[0][1] == goal:
                return result
            if self._enforces and not isinstance(result, torch.nn.Parameter):
                result = result.clone()  # as a real move does, it leaves the original behind
            elif isinstance(goal, Host) and self._enforces:
                result = result.data.clone()
        self.mark(_tensors([result]), goal)
        return result


def _enforce(name: str, given: list[tuple[Any, Place]], caller: FrameType) -> None:
    on_gpu = [tensor for tensor, place in given if place == "gpu"]
    if not on_gpu:
        return
    first, where = given[0]
    if name in ("numpy", "__array__") and is_users(caller.f_code.co_filename):
        raise Misplaced("numpy", name, first, where)
    if name == pytorch.PACK_SEQUENCE and given[-1][1] == "gpu":
        raise Misplaced("lengths", name, *given[-1])
    if name == "__getitem__":
        if isinstance(where, Host) and any(index.ndim for index in on_gpu):
            raise Misplaced("indexed", name, first, where)
    elif name not in _FOLLOW_THE_FIRST:
        is_in_place = name.endswith("_") and (name.startswith("__i") or not name.startswith("__"))
        for tensor, place in given:
            counts = tensor.ndim or name in _TAKE_NO_SCALARS or (is_in_place and tensor is first)
            if isinstance(place, Host) and counts:
                raise Misplaced("mixed", name, tensor, place)


def _outcome(name: str, given: list[tuple[Any, Place]], caller: FrameType) -> Place:
    places = [place for _, place in given]
    if "pack" in name:  # part of a packed sequence is always on the CPU
        return "unknown"
    if not places:
        module = caller.f_globals.get("__name__", "")
        is_theirs = is_users(caller.f_code.co_filename) or any(e in module for e in _ENCODERS)
        return host_at(caller) if is_theirs else "unknown"
    if name == "__getitem__" or name in _FOLLOW_THE_FIRST:
        return places[0]
    return "gpu" if "gpu" in places else "unknown" if "unknown" in places else places[0]


def host_at(frame: FrameType | None) -> Host:
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return Host(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else Host()


def _caller(frame: FrameType) -> FrameType:
    """Return the code that asked for an operation, past torch's own and other modes."""
    while frame.f_back and (
        frame.f_globals.get("__name__", "").startswith(_PASSING_THROUGH)
        or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return frame


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple) and value and type(value[-1]) not in (float, str):
            yield from (part for part in value[:256] if isinstance(part, torch.Tensor))


def _storage(tensor: torch.Tensor) -> Any:
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError, ValueError):  # sparse, lazy or batched
        return None


def _exists(value: object) -> bool:
    return value is not None
