"""Finds training rows among the texts that a trainer's evaluator objects score.

sentence-transformers evaluates so, beside or in place of an `eval_dataset`.
"""

from dataclasses import dataclass

from pytest_hftrain.core.finding import CannotJudge
from pytest_hftrain.data.arrow import Stored
from pytest_hftrain.setup.under_test import Setup, probe
from pytest_hftrain.util.object_graph import own_attributes, reachable


@dataclass(frozen=True)
class Leak:
    """How many of an evaluator's pairs or triplets are rows of the training data."""

    evaluator: str
    count: int
    of: int


@probe("comparing the evaluators' texts with the training data")
def leaks(setup: Setup) -> list[Leak]:
    if setup.is_loop:
        return []
    held = (value for _, value in reachable(setup.training.source, ""))
    scored = [(type(one).__name__, _rows_of(one)) for one in held if _is_an_evaluator(one)]
    unseen, data = {row for _, rows in scored for row in rows}, setup.training.train_data
    tables = map(Stored.of, data.values() if isinstance(data, dict) else [data])
    for stored in tables if unseen else ():
        if stored is None:
            raise CannotJudge("The evaluator's texts can only be compared with a stored Dataset.")
        for _, batch in stored.batches(stored.text):
            columns = (column.to_pylist() for column in batch.columns)
            unseen.difference_update(map(frozenset, zip(*columns, strict=True)))
    found = (Leak(name, sum(row not in unseen for row in rows), len(rows)) for name, rows in scored)
    return [leak for leak in found if leak.count]


def _is_an_evaluator(value: object) -> bool:
    return callable(value) and type(value).__name__.endswith("Evaluator")


def _rows_of(evaluator: object) -> list[frozenset[str]]:
    """Return the rows that its longest lists of texts make side by side."""
    lists = [
        value
        for value in (own_attributes(evaluator) or {}).values()
        if isinstance(value, list) and value and isinstance(value[0], str)
    ]
    longest = [texts for texts in lists if len(texts) == max(map(len, lists))]
    return list(map(frozenset, zip(*longest, strict=True))) if len(longest) > 1 else []
