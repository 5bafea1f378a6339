from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_hftrain.checks import FED, check, conditions
from pytest_hftrain.checks.evidence import worst
from pytest_hftrain.core.finding import Finding, failed, passed, skipped
from pytest_hftrain.core.words import among, counted, percent
from pytest_hftrain.data import splits
from pytest_hftrain.probes.data import duplicates, encoding
from pytest_hftrain.sampling import quoting
from pytest_hftrain.setup.under_test import Setup
from pytest_hftrain.step import trace

if TYPE_CHECKING:
    from pytest_hftrain.data.splits import Split
    from pytest_hftrain.probes.data.duplicates import Conflicts, Overlap


@check(
    needs=FED,
    explained_by=["text_survives_encoding", "values_sane", "rows_have_targets", "padding_masked"],
    requires=[conditions.separate_splits],
)
def splits_disjoint(setup: Setup) -> Finding:
    """Evaluation rows are not training rows, and equal inputs have equal labels.

    An evaluation on training rows measures memory, and hides overfitting. It fails from a tenth of
    the evaluation's rows; fewer, as many public data sets have, is a warning. So is a training
    sample kept as one evaluation set among several.
    """
    train, *others = splits.usable_splits(setup)
    conflicts = duplicates.conflicts(setup)
    if conflicts is None:
        return skipped("The batches hold no inputs to compare.")
    overlaps = {split: found for split in others if (found := duplicates.overlap(setup, split))}
    has_clean_one = any(found.share < 0.1 for found in overlaps.values())
    findings = [_conflicting(setup, train, conflicts)]
    findings += [_leak(setup, split, found, has_clean_one) for split, found in overlaps.items()]
    evidence = {"train": train.coverage(conflicts.examined)}
    evidence |= {split.name: split.coverage(found.examined) for split, found in overlaps.items()}
    apart = "No evaluation row is a training row. " if overlaps else ""
    return worst(findings) or passed(
        f"{apart}Training has {counted(conflicts.distinct, 'distinct input')}.", evidence
    )


def _leak(setup: Setup, split: Split, found: Overlap, has_clean_one: bool) -> Finding | None:
    if not found.count:
        return None
    evidence = {
        split.name: among(found.rows, found.examined, found.count),
        "the first is": f"train row {found.training_row}",
    }
    return failed(
        f"{percent(found.share)} of the {split.name} rows are also in the training data, so its"
        " metrics are inflated by the leak.",
        evidence | quoting.quote(setup, split, found.rows[0]),
        fix="remove duplicates, split, and only then oversample; train on the training part alone",
        mild=found.share < 0.1 or has_clean_one or (found.count < 3 and found.share < 1),
        share=found.share,
    )


def _conflicting(setup: Setup, train: Split, found: Conflicts) -> Finding | None:
    all_alike = found.distinct == 1 and found.examined > 3
    if not all_alike and found.count <= 0.02 * found.examined:
        return None
    first = found.pair[0] if found.pair else 0
    evidence = {
        "train": f"{counted(found.distinct, 'distinct input')} in {counted(found.examined, 'row')}"
    }
    evidence |= {"for example": f"rows {found.pair[0]} and {found.pair[1]}"} if found.pair else {}
    cut = encoding.truncation(setup, train) if trace.task(setup).tokens else None
    return failed(
        (
            "Every training row has the identical input."
            if all_alike
            else (
                f"{percent(found.count / found.examined)} of the training rows have an input that"
                " is identical to one with another label, so no model can be right on more than"
                f" {percent(found.best_accuracy)}."
            )
        ),
        evidence | quoting.quote(setup, train, first),
        fix=(
            f"truncation to {cut.limit} tokens cuts off what tells them apart: raise max_length"
            if cut
            else (
                "check that the right column is encoded for each row; settle or drop conflicting"
                " labels"
            )
        ),
        mild=not all_alike and found.best_accuracy > 0.7,
    )
