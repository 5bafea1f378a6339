"""Where there is no GPU, answers the program's questions to CUDA and keeps its tensors here."""

import contextlib
import functools
import linecache
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_hftrain.core.frames import is_users
from pytest_hftrain.sandbox.no_gpu.substitutes import lacks_gpu
from pytest_hftrain.util.patches import Patches
from pytest_hftrain.util.user_sources import Sources

_GPU = re.compile(r"cuda|\bmps\b")
_GUARD = re.compile(
    r"\s*assert torch\.cuda\.is_available\(\)"
    r"|( *)if not torch\.cuda\.is_available\(\):( *|(.*\n\1 +(?! ))+?)(raise\b|(sys\.)?exit\()"
)
"""A line that only ends the program where there is no GPU."""
_NAME, _BYTES = "a stand-in for a GPU", 80 * 2**30
_ANSWERS = {
    "get_device_capability": (8, 0),
    "get_device_name": _NAME,
    "get_device_properties": types.SimpleNamespace(
        name=_NAME, major=8, minor=0, total_memory=_BYTES, multi_processor_count=108
    ),
    "is_bf16_supported": True,
    "device_count": 1,
    "mem_get_info": (_BYTES, _BYTES),
    "memory_summary": "",
    **dict.fromkeys(
        (
            "current_device",
            "memory_allocated",
            "max_memory_allocated",
            "memory_reserved",
            "max_memory_reserved",
        ),
        0,
    ),
    **dict.fromkeys(
        (
            "set_device",
            "synchronize",
            "reset_peak_memory_stats",
            "set_per_process_memory_fraction",
            "ipc_collect",
        )
    ),
}


def answer_queries(patches: Patches, note: Callable[[str], None]) -> None:
    """Answer the user's questions to CUDA as a GPU would. Libraries get the truth."""

    def answer(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not is_users(sys._getframe(2).f_code.co_filename) or not lacks_gpu():
            return original(*args, **kwargs)
        result = _ANSWERS[name]
        note(
            f"no GPU: torch.cuda.{name}() "
            + ("does nothing" if result is None else f"answers {result!r}")
        )
        return result

    def load(
        original: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if _GPU.match(str(map_location)) and lacks_gpu():
            note("no GPU: torch.load reads onto the CPU")
            map_location = "cpu"
        return original(f, map_location, *args, **kwargs)

    def accelerator(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_ours = is_users(sys._getframe(2).f_code.co_filename) and lacks_gpu()
        return torch.device("cpu") if is_ours else original(*args, **kwargs)

    def is_available(original: Callable[[], bool]) -> bool:
        caller = sys._getframe(2)
        if is_users(file := caller.f_code.co_filename) and lacks_gpu():
            lines = linecache.getlines(file)[caller.f_lineno - 1 :][:10]
            if _GUARD.match("".join(lines)):
                note("no GPU: a line that would end the program without one is passed")
                return True
        return original()

    patches.around(torch.cuda, "is_available", is_available)
    if hasattr(torch, "accelerator"):
        patches.around(torch.accelerator, "current_accelerator", accelerator)
    patches.around(torch, "load", load)
    for name in _ANSWERS:
        patches.around(torch.cuda, name, functools.partial(answer, name))


class StayOnCpu(TorchFunctionMode):
    """Keeps on the CPU whatever is moved to a GPU that is not there."""

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__()
        self._note = note
        self._is_needed: bool | None = None
        self._is_on = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "cuda" and self._redirects(0):
            return args[0].to("cpu")
        if name == "to" and len(args) > 1 and self._redirects(args[1]):
            args = (args[0], "cpu", *args[2:])
        elif self._redirects(kwargs.get("device")):
            kwargs = {**kwargs, "device": "cpu"}
        return func(*args, **kwargs)

    def _redirects(self, device: Any) -> bool:
        is_gpu = type(device) is int or (
            isinstance(device, str | torch.device) and _GPU.match(str(device))
        )
        if not is_gpu or not lacks_gpu():
            return False
        self._is_needed = True
        self._note("no GPU: what is moved to a GPU stays on the CPU")
        return True

    @contextlib.contextmanager
    def if_needed(self, sources: Sources) -> Iterator[None]:
        """Enter the mode only for code that names CUDA, as it slows every operation."""
        if self._is_needed is None:
            self._is_needed = any(map(_GPU.search, sources.texts())) and lacks_gpu()
        with Patches() as patches:
            if self._is_needed and not self._is_on:
                patches.set(self, "_is_on", True)
                patches.enter_context(self)
            yield
