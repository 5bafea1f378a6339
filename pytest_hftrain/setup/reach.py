"""Walks the objects that can be reached from a trainer."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import threading
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from pytest_hftrain.core.frames import is_users

_PLAIN = frozenset({str, bytes, int, float, bool, complex, type(None)})
_NOT_STATE = (type, types.ModuleType, logging.Logger, threading.Thread, io.IOBase)
_FOREIGN = ("pytest_hftrain", "_pytest", "pyarrow", "pandas", "tqdm", "enum", "multiprocessing")
# A container with more entries than this holds data, not state.
_MOST_ENTRIES = 2000


def reachable(root: object, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each object once, nearest first, with the expression that reaches it."""
    seen = {id(root): root}
    waiting = deque([(name, root)])
    while waiting:
        path, value = waiting.popleft()
        yield path, value
        for step, child in _children(path, value):
            if type(child) in _PLAIN or id(child) in seen or isinstance(child, _NOT_STATE):
                continue
            if not str(type(child).__module__).startswith(_FOREIGN):
                seen[id(child)] = child
                waiting.append((step, child))


def own_attributes(value: Any) -> dict[str, Any] | None:
    """Return an object's `__dict__` without waking any `__getattr__`."""
    if isinstance(value, torch.Tensor | types.FunctionType | types.MethodType):
        return None
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return attributes if isinstance(attributes, dict) else None


def _children(path: str, value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, types.MethodType):
        yield path, value.__self__
        yield path, value.__func__
    elif isinstance(value, functools.partial):
        yield from ((path, part) for part in (value.func, value.args, value.keywords))
    elif isinstance(value, types.FunctionType):
        if is_users(value.__code__.co_filename):
            yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    elif isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # a variable that was never assigned
            yield path, value.cell_contents
    elif isinstance(value, dict):
        if len(value) <= _MOST_ENTRIES:
            for key, child in list(dict.items(value)):
                yield f"{path}[{key!r}]" if type(key) in _PLAIN else f"{path}[...]", child
    elif isinstance(value, list | tuple | deque) and len(value) <= _MOST_ENTRIES:
        yield from ((f"{path}[{index}]", child) for index, child in enumerate(list(value)))
    for name, child in list((own_attributes(value) or {}).items()):
        yield f"{path}.{name}", child
