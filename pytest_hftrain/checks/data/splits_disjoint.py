from __future__ import annotations

from pytest_hftrain.checks import FED, check, conditions
from pytest_hftrain.checks.evidence import worst
from pytest_hftrain.checks.loop import evaluation_rules
from pytest_hftrain.core.finding import Finding, failed, passed, skipped
from pytest_hftrain.core.words import among, counted, percent
from pytest_hftrain.data import splits
from pytest_hftrain.probes.data import duplicates, encoding, evaluators
from pytest_hftrain.sampling import quoting
from pytest_hftrain.setup.under_test import Setup, partly
from pytest_hftrain.step import trace

# Public data sets often share a few per cent of their rows, and label a few twice.
_LEAK, _ROWS_TO_FAIL, _USUAL_CONFLICTS = 0.1, 3, 0.02
# Where the best possible accuracy is above this, the conflicts are noise that a model can bear.
_BEARABLE_ACCURACY = 0.7


@check(
    needs=FED,
    explained_by=["text_survives_encoding", "values_sane", "rows_have_targets", "padding_masked"],
    requires=[conditions.separate_splits],
    proves="the splits that were seen share no row",
    proved_by="compared",
)
def splits_disjoint(setup: Setup) -> Finding:
    """Evaluation rows are not training rows, and equal inputs have equal labels.

    An evaluation on training rows measures memory, and hides overfitting. It fails from a tenth of
    the evaluation's rows; fewer, as many public data sets have, is a warning. So is a training
    sample kept as one evaluation set among several. The pairs and triplets of a
    sentence-transformers evaluator count as an evaluation set.

    - Trainer(train_dataset=rows, eval_dataset=parts["test"])
    + Trainer(train_dataset=parts["train"], eval_dataset=parts["test"])
    """
    train, *others = splits.usable_splits(setup)
    conflicts = duplicates.conflicts(setup)
    if conflicts is None:
        return skipped("The batches hold no inputs to compare.")
    overlaps = {split: found for split in others if (found := duplicates.overlap(setup, split))}
    has_clean_one = any(found.share < _LEAK for found in overlaps.values())
    findings = [_conflicting(setup, train, conflicts)]
    findings += [_leak(setup, split, found, has_clean_one) for split, found in overlaps.items()]
    findings += [evaluation_rules.rows_without_a_loader(setup)] if setup.is_loop else []
    findings += map(_in_an_evaluator, partly(evaluators.leaks, setup) or ())
    evidence = {"train": train.coverage(conflicts.examined)}
    evidence |= {split.name: split.coverage(found.examined) for split, found in overlaps.items()}
    apart = "No evaluation row is a training row. " if overlaps else ""
    return worst(findings) or passed(
        f"{apart}Training has {counted(conflicts.distinct, 'distinct input')}.",
        evidence,
        compared=len(overlaps),
    )


def _leak(
    setup: Setup, split: splits.Split, found: duplicates.Overlap, has_clean_one: bool
) -> Finding | None:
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
        mild=found.share < _LEAK
        or has_clean_one
        or (found.count < _ROWS_TO_FAIL and found.share < 1),
        share=found.share,
    )


def _in_an_evaluator(leak: evaluators.Leak) -> Finding:
    return failed(
        f"{leak.count:,} of the {counted(leak.of, 'row')} that the {leak.evaluator} scores are also"
        " in the training data, so its metrics are inflated by the leak.",
        fix="remove duplicates, split, and give the evaluator the held-out part alone",
        mild=leak.count < max(_LEAK * leak.of, _ROWS_TO_FAIL),
    )


def _conflicting(setup: Setup, train: splits.Split, found: duplicates.Conflicts) -> Finding | None:
    all_alike = found.distinct == 1 and found.examined > _ROWS_TO_FAIL
    if not all_alike and found.count <= _USUAL_CONFLICTS * found.examined:
        return None
    first = found.pair[0] if found.pair else 0
    evidence = {
        "train": f"{counted(found.distinct, 'distinct input')} in {counted(found.examined, 'row')}"
    }
    evidence |= {"for example": f"rows {found.pair[0]} and {found.pair[1]}"} if found.pair else {}
    cut = encoding.truncation(setup, train) if trace.task(setup).tokens else None
    return failed(
        "Every training row has the identical input."
        if all_alike
        else (
            f"{percent(found.count / found.examined)} of the training rows have an input that"
            " is identical to one with another label, so no model can be right on more than"
            f" {percent(found.best_accuracy)}."
        ),
        evidence | quoting.quote(setup, train, first),
        fix=f"truncation to {cut.limit} tokens cuts off what tells them apart: raise max_length"
        if cut
        else (
            "check that the right column is encoded for each row; settle or drop conflicting labels"
        ),
        mild=not all_alike and found.best_accuracy > _BEARABLE_ACCURACY,
    )
