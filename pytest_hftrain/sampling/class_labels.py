"""The classes of a split: their names, and how often each occurs."""

import re
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from pytest_hftrain.compat import huggingface
from pytest_hftrain.data.arrow import Stored
from pytest_hftrain.data.examples import sample
from pytest_hftrain.data.splits import Split, train_split, usable_splits
from pytest_hftrain.data.survey import every_chunk, source_of
from pytest_hftrain.setup.under_test import Setup, probe
from pytest_hftrain.step import trace
from pytest_hftrain.tasks.task import IGNORE, MultiLabel

# In fewer rows, any text column can go one to one with the label by chance.
_FEWEST_ROWS = 8


def class_names(setup: Setup, split: Split) -> list[str]:
    """Return the names that the split's own ClassLabel gives its target column."""
    features = getattr(split.given, "features", None)
    targets = trace.task(setup).targets or "labels"
    for column in (targets, "label") if hasattr(features, "get") else ():
        feature = features.get(column)  # type: ignore[union-attr]
        if names := getattr(getattr(feature, "feature", feature), "names", None):
            return list(names)
    return []


def model_class_names(setup: Setup) -> list[str]:
    """Return the model's `id2label` in order, unless it holds the placeholders."""
    return names_in(huggingface.configured(setup.training.model, "id2label"))


def names_in(id2label: Mapping[Any, Any] | None) -> list[str]:
    """Return the names of an `id2label` in order, unless they are the placeholders."""
    named = id2label or {}
    names = [str(named[key]) for key in sorted(named, key=int)]
    return [] if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


def numbered_by_a_set(setup: Setup) -> str:
    """Return the line that numbers the classes by a set of their names, if the program has one."""
    if not sys.flags.hash_randomization:
        return ""
    program = "\n".join(setup.sandbox.sources.texts())
    for name, length in setup.sandbox.origins.names.items():
        own = rf"(?:\w+\.)?{re.escape(name)}\b"
        made = rf"(?m)^\s*({own} *=(?!.*sort).*?\b(enumerate|list)\((?:list\()?set\(.*)"
        line = re.search(made, program) if length == trace.task(setup).classes else None
        if line and not re.search(rf"sorted\({own}|\b{own}\.sort\(", program):
            numbers = rf"enumerate\({own}|\b{own}\.index\(|names={own}"
            if line[2] == "enumerate" or re.search(numbers, program):
                return line[1].strip()
    return ""


@probe("counting the classes")
def class_counts(setup: Setup, split: Split, column: str) -> Counter[int]:
    counts: Counter[int] = Counter()
    for chunk in every_chunk(setup, split, [column]):
        if column in chunk.columns:
            values = chunk.columns[column].values
            classes, times = np.unique(values[np.isfinite(values)], return_counts=True)
            counts.update(dict(zip(map(int, classes), times.tolist(), strict=True)))
    return counts


def target_counts(setup: Setup, split: Split) -> Counter[int] | None:
    """Return how often each class is a target; None where the targets are no classes."""
    task = trace.task(setup)
    if isinstance(task, MultiLabel) or task.one_class_per_row:
        found = sample(setup, split).examples
        if found and np.atleast_1d(found[0].columns.get(task.targets, 0))[0].size > 1:
            return _hot_counts(setup, split)
    elif (not task.per_token or task.predicts_tokens) and not task.one_class_per_pixel:
        return None
    counts = class_counts(setup, split, task.targets)
    return Counter({label: n for label, n in counts.items() if label not in (IGNORE, task.ignore)})


@probe("counting the classes")
def _hot_counts(setup: Setup, split: Split) -> Counter[int]:
    """Return how often each class occurs, in targets with one value for each class."""
    task = trace.task(setup)
    counts: Counter[int] = Counter()
    for chunk in every_chunk(setup, split, [task.targets]):
        found = chunk.columns.get(task.targets)
        size, classes = len(found.values) if found else 0, task.classes or 1
        if found and size >= len(found) * classes and not size % classes:  # a row may be a batch
            rows = found.values.reshape(-1, classes)
            counts.update(
                (rows.argmax(1) if task.picks_class else np.nonzero(rows > 0.5)[1]).tolist()
            )
    return counts


@probe("reading the names of the classes")
def names_by_id(setup: Setup, split: Split) -> dict[int, str]:
    """Return what each id that reaches the model is called in the split's own columns."""
    task, stored = trace.task(setup), Stored.of(split.given)
    names = class_names(setup, split)
    source = source_of(setup, split, task.targets) if stored and names else None
    if names and (not stored or (source and source.is_exact)):  # else they are renumbered
        return dict(enumerate(names))
    found = [
        e
        for e in sample(setup, split).examples
        if e.columns.get(task.targets, np.zeros(0)).size == 1
    ]
    if not stored or len(found) < _FEWEST_ROWS or not task.one_class_per_row:
        return {}
    table = stored.take([example.row for example in found])
    ids = [int(example.columns[task.targets].flat[0]) for example in found]
    for column in stored.text:
        pairs = set(zip(ids, table.column(column).to_pylist(), strict=True))
        if len(pairs) == len(set(ids)) == len({name for _, name in pairs}) <= len(found) / 2:
            return {label: str(name) for label, name in pairs}
    return {}


def used_classes(setup: Setup, column: str) -> set[int]:
    return {label for split in usable_splits(setup) for label in class_counts(setup, split, column)}


def type_mismatch(setup: Setup) -> tuple[str, str] | None:
    """Explain a loss that raises because the labels have the wrong type or shape for the head."""
    task = trace.task(setup)
    found = sample(setup, train_split(setup)).examples
    labels = found[0].columns.get(task.targets or "labels") if found else None
    outputs = huggingface.configured(setup.training.model, "num_labels")
    if labels is None or task.per_token or task.predicts_tokens or not outputs:
        return None
    if not trace.trace(setup).has_scores:  # it raises without the labels too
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
