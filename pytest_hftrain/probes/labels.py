"""The classes of a split: their names, and how often each occurs."""

from __future__ import annotations

import re
from collections import Counter

import numpy as np

from pytest_hftrain.probes import trace
from pytest_hftrain.probes.examples import sample
from pytest_hftrain.probes.splits import Split, train_split, usable_splits
from pytest_hftrain.probes.survey import every_chunk
from pytest_hftrain.setup.bench import Bench, probe


def class_names(bench: Bench, split: Split) -> list[str]:
    """Return the names that the split's own ClassLabel gives its target column."""
    features = getattr(split.given, "features", None)
    targets = trace.task(bench).targets or "labels"
    for column in (targets, "label") if hasattr(features, "get") else ():
        feature = features.get(column)  # type: ignore[union-attr]
        if names := getattr(getattr(feature, "feature", feature), "names", None):
            return list(names)
    return []


def model_class_names(bench: Bench) -> list[str]:
    """Return the model's `id2label` in order, unless it holds the placeholders."""
    named = getattr(getattr(bench.trainer.model, "config", None), "id2label", None) or {}
    names = [str(named[key]) for key in sorted(named, key=int)]
    return [] if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


@probe("counting the classes")
def class_counts(bench: Bench, split: Split, column: str) -> Counter[int]:
    counts: Counter[int] = Counter()
    for chunk in every_chunk(bench, split, [column]):
        if column in chunk.columns:
            values = chunk.columns[column].values
            classes, times = np.unique(values[np.isfinite(values)], return_counts=True)
            counts.update(dict(zip(map(int, classes), times.tolist(), strict=True)))
    return counts


def used_classes(bench: Bench, column: str) -> set[int]:
    return {label for split in usable_splits(bench) for label in class_counts(bench, split, column)}


def type_mismatch(bench: Bench) -> tuple[str, str] | None:
    """Explain a loss that raises because the labels have the wrong type or shape for the head."""
    task = trace.task(bench)
    found = sample(bench, train_split(bench)).examples
    labels = found[0].columns.get(task.targets or "labels") if found else None
    outputs = getattr(getattr(bench.trainer.model, "config", None), "num_labels", None)
    if labels is None or task.per_token or task.predicts_tokens or not outputs:
        return None
    is_float, count = labels.dtype.kind == "f", labels.size
    if is_float and count == 1 and outputs > 1:
        return (
            f"Each label is one float, and the head has {outputs} outputs, so the loss raises.",
            "for classes, cast the labels to integers; for a regression, num_labels=1",
        )
    if not is_float and count == outputs:
        kind = "multi_label_classification" if outputs > 1 else "regression"
        return (
            (
                f"The labels are integers, one for each of the head's {outputs} outputs, so the"
                " loss raises."
            ),
            (
                f"for problem_type={kind!r}, cast them to float; for one class a row, give its id"
                " and set num_labels"
            ),
        )
    if count > 1 and count != outputs and task.targets and len(labels.shape) == 2:
        return (
            f"A row has {count} labels, and the head has {outputs} outputs, so the loss raises.",
            f"from_pretrained(..., num_labels={count}), if there is one label for each class",
        )
    return None
