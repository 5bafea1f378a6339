"""Shortens the evaluations that a program asks of its trainer, or makes before it trains."""

import functools
import linecache
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

from pytest_hftrain.core.frames import is_users
from pytest_hftrain.util.patches import Patches

_EVALUATION_ROWS = 32
_EVALUATES = re.compile(r"(?<![a-z])evaluat")


def is_evaluating() -> bool:
    """Return whether one of the program's lines that led here speaks of an evaluation."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        source = linecache.getline(code.co_filename, line) if is_users(code.co_filename) else ""
        if source and _EVALUATES.search(f"{code.co_name} {source.partition('(')[0]}"):
            return True
    return False


def cap_evaluation(trainer: Any, patches: Patches, note: Callable[[str], None]) -> None:
    patches.around(trainer, "evaluate", functools.partial(_capped, trainer, note))


def _capped(
    trainer: Any,
    note: Callable[[str], None],
    original: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    from torch.utils.data import Subset

    from pytest_hftrain.compat.tables import Dataset

    was_cut = False

    def loader(whole: Callable[..., Any], eval_dataset: Any = None) -> Any:
        nonlocal was_cut
        data = trainer.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        data = trainer.eval_dataset if data is None else data
        if hasattr(data, "__len__") and len(data) <= _EVALUATION_ROWS:
            return whole(eval_dataset)
        was_cut, rows = True, range(_EVALUATION_ROWS)
        if not hasattr(data, "__len__"):
            return whole(data.take(len(rows)) if hasattr(data, "take") else data)
        return whole(data.select(rows) if isinstance(data, Dataset) else Subset(data, rows))

    try:
        with Patches() as patches:
            patches.around(trainer, "get_eval_dataloader", loader)
            metrics = original(*args, **kwargs)
    except Exception:
        if not was_cut:
            raise
        return original(*args, **kwargs)  # its metrics may need every row
    if was_cut:
        note(f"the program's own evaluations are capped at {_EVALUATION_ROWS} rows")
    return metrics
