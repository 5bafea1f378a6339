"""Multiplies 16-bit matrices in float32 on CPUs that lack such instructions.

Torch's own fallback there is up to a hundred times slower. A GPU also sums in float32 and rounds
the result, so the numbers are as they would be.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from pytest_hftrain.compat import pytorch
from pytest_hftrain.compat.pytorch import TorchDispatchMode

aten = torch.ops.aten
_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}


class _InFloat32(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kinds = {tensor.dtype for tensor in args} if func in _PRODUCTS else set()
        if kinds not in ({torch.float16}, {torch.bfloat16}):  # mixed ones must still raise
            return func(*args, **kwargs or {})
        return func(*(tensor.float() for tensor in args), **kwargs or {}).to(kinds.pop())


def where_slow(model: Any, arguments: Any) -> contextlib.AbstractContextManager[Any]:
    kinds = {p.dtype for p in model.parameters()}
    is_slow = any(
        (kind in kinds or getattr(arguments, name)) and not pytorch.cpu_multiplies(name)
        for name, kind in (("bf16", torch.bfloat16), ("fp16", torch.float16))
    )
    on_cpu = arguments.device.type == "cpu"
    return _InFloat32() if is_slow and on_cpu else contextlib.nullcontext()  # type: ignore[no-untyped-call]
