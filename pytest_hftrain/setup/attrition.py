"""Notes what is lost while the data is prepared, since the finished rows no longer show it."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from pytest_hftrain.setup.patches import Patches

# Module, class: where fast tokenizers are defined, before and since transformers 5.
_FAST_TOKENIZERS = (
    ("transformers.tokenization_utils_fast", "PreTrainedTokenizerFast"),
    ("transformers.tokenization_utils_tokenizers", "TokenizersBackend"),
)


class Attrition:
    def __init__(self) -> None:
        self.truncated: Counter[int] = Counter()
        """For each length, how many texts a tokenizer cut down to it."""
        self.dropped: list[tuple[int, int]] = []
        """Rows before and after each filter that a trainer applied by itself."""

    def install(self, patches: Patches) -> None:
        def watch(module: Any, owner: str) -> None:
            kind = getattr(module, owner, None)
            if kind is not None and kind.__module__ == module.__name__:
                patches.around(kind, "_convert_encoding", self._encoding)

        for name, owner in _FAST_TOKENIZERS:
            patches.when_imported(name, lambda module, owner=owner: watch(module, owner))  # type: ignore[misc]
        patches.when_imported(
            "datasets.arrow_dataset",
            lambda module: patches.around(module.Dataset, "filter", self._filter),
        )

    def _encoding(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        encoding = args[1] if len(args) > 1 else kwargs["encoding"]
        if not kwargs.get("return_overflowing_tokens") and encoding.overflowing:
            self.truncated[sum(encoding.attention_mask)] += 1
        return original(*args, **kwargs)

    def _filter(self, original: Callable[..., Any], dataset: Any, /, *args: Any, **kw: Any) -> Any:
        kept = original(dataset, *args, **kw)
        caller = sys._getframe(2).f_globals.get("__name__", "")
        if len(kept) < len(dataset) and caller.startswith("trl."):
            self.dropped.append((len(dataset), len(kept)))
        return kept
