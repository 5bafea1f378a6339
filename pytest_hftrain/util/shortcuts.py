"""Makes a call of a model cheap, while its answer keeps the shape that the program expects."""

import collections
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from pytest_hftrain.compat import pytorch
from pytest_hftrain.util.batches import columns_of, mapped

_FEW_ROWS = 2
_MOST_PRODUCTS = 2e10
"""Weights times tokens: about half a second on a CPU."""
_PATCHES = 200
"""What a picture or a recording counts for, in tokens."""
_MOST_VALUES = 2**27


class _Enough:
    def __init__(self, tokens: int) -> None:
        self._left = tokens

    def __call__(self, input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        self._left -= 1
        return torch.full((len(input_ids),), self._left <= 0, device=input_ids.device)


def stopping_after(tokens: int, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords of `generate`, with a stop after this many new tokens."""
    from transformers import StoppingCriteriaList

    criteria = [*(keywords.get("stopping_criteria") or ()), _Enough(tokens)]
    return {**keywords, "stopping_criteria": StoppingCriteriaList(criteria)}


def on_few_rows(call: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a model on the first rows of a costly batch, and repeat their answers for the rest."""
    given = {name: t for name, t in columns_of([args, kwargs]).items() if t.ndim}
    counts = {len(tensor) for tensor in given.values()}
    if len(counts) != 1 or (rows := counts.pop()) <= _FEW_ROWS:
        return call(model, *args, **kwargs)
    widths = [t[0].numel() for t in given.values() if t.ndim > 1 and not t.is_floating_point()]
    tokens = max(widths, default=_PATCHES if any(t.ndim > 1 for t in given.values()) else 1)
    on_cpu = all(tensor.device.type == "cpu" for tensor in given.values())
    if not on_cpu or rows * tokens * sum(p.numel() for p in model.parameters()) < _MOST_PRODUCTS:
        return call(model, *args, **kwargs)
    few = mapped([args, kwargs], lambda _, tensor: tensor[:_FEW_ROWS] if tensor.ndim else tensor)
    return _resized(call(model, *few[0], **few[1]), [{_FEW_ROWS: rows}])


class Repeats:
    """Makes calls of a model until they have had their time, and then repeats the last answer."""

    def __init__(self, seconds: float, on_repeat: Callable[[], None]) -> None:
        self._budget, self._on_repeat = seconds, on_repeat
        self._seconds: dict[Hashable, float] = collections.defaultdict(float)
        self._last: dict[Hashable, tuple[dict[str, torch.Tensor], Any]] = {}

    def call(self, key: Hashable, run: Callable[[], Any], inputs: Any, generates: bool) -> Any:
        """Return the answer to `inputs`. Calls with one `key` share their time and their answer."""
        given, known = dict(columns_of(inputs)), self._last.get(key)
        if known and (answer := repeated(*known, given, generates)) is not None:
            self._on_repeat()
            return answer
        began = time.monotonic()
        output = run()
        self._seconds[key] += time.monotonic() - began
        if self._seconds[key] > self._budget:
            self._last[key] = given, output
        return output

    def forget(self) -> None:
        self._last.clear()


def repeated(
    before: dict[str, torch.Tensor], output: Any, now: dict[str, torch.Tensor], generates: bool
) -> Any:
    """Return an earlier output at the sizes of these inputs; None where they are ambiguous."""
    if before.keys() != now.keys() or not now:
        return None
    sizes = [
        {(t.shape[axis], now[name].shape[axis]) for name, t in before.items() if t.ndim > axis}
        for axis in (0, 1)
    ]
    if any(len(dict(pairs)) < len(pairs) for pairs in sizes):
        return None
    if generates:
        if not isinstance(output, torch.Tensor) or len(output) not in dict(sizes[0]):
            return None
        output = output[torch.arange(dict(sizes[0])[len(output)]) % len(output)]
        prompt = before.get("input_ids")
        if prompt is None or not torch.equal(output[:1, : prompt.shape[1]], prompt[:1]):
            return output
        return torch.cat([now["input_ids"], output[:, prompt.shape[1] :]], 1)
    # A fused head scores each next token, and so has one place less than the text.
    is_fused = hasattr(output, "log_probs")
    shifted = {old - 1: new - 1 for old, new in sizes[1] if is_fused}
    return _resized(detached(output), [dict(sizes[0]), shifted | dict(sizes[1])])


def detached(output: Any) -> Any:
    return pytorch.tree_map_only(torch.Tensor, torch.Tensor.detach, output)


def _resized(output: Any, tables: list[dict[int, int]]) -> Any:
    """Return `output` with each axis at the size that its table gives for the present one."""

    def resized(value: torch.Tensor) -> torch.Tensor:
        for axis, (table, old) in reversed(list(enumerate(zip(tables, value.shape, strict=False)))):
            if (size := table.get(old, old)) == old:
                continue
            if not axis and value[0].numel() * size > _MOST_VALUES:
                return value[:1].expand(size, *value.shape[1:])
            value = value.index_select(axis, torch.arange(size, device=value.device) % old)
        return value

    return pytorch.tree_map_only(torch.Tensor, resized, output)
