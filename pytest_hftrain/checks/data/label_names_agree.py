from __future__ import annotations

from collections.abc import Mapping

from pytest_hftrain.checks import FED, check
from pytest_hftrain.checks.evidence import worst
from pytest_hftrain.core.finding import Finding, failed, passed, skipped, warned
from pytest_hftrain.core.words import counted, listed, percent
from pytest_hftrain.data import splits
from pytest_hftrain.sampling import class_labels, sequences
from pytest_hftrain.setup.under_test import Setup
from pytest_hftrain.step import trace

# So few rows can all have one target by chance.
_FEW_TRAINING_ROWS, _FEW_EVALUATION_ROWS = 3, 16
# A head of more classes may be the checkpoint's own, which was kept for a task of two.
_OWN_CLASSES = 16
# Shares of evaluation rows with a class that is never trained: rare classes explain the first.
_UNSEEN_WARNS, _UNSEEN_FAILS, _ROWS_TO_FAIL = 0.05, 0.5, 10


@check(
    needs=FED,
    explained_by=[
        "labels_in_range",
        "columns_aligned",
        "values_sane",
        "rows_have_targets",
        "media_hold_targets",
    ],
)
def label_names_agree(setup: Setup) -> Finding:
    """The splits and `id2label` mean the same by each id, and more than one class occurs.

    Classes that are numbered for each split by itself make a good model score badly, and an
    `id2label` in another order makes the saved model give wrong names. Names come from a
    `ClassLabel`, or from a text column that goes one to one with the label. Ids that follow the
    order of a `set` get a warning, unless the model keeps their names and there is one process.

    - id2label = dict(enumerate(sorted(features["label"].names)))
    + id2label = dict(enumerate(features["label"].names))
    """
    task = trace.task(setup)
    train, *others = splits.usable_splits(setup)
    counts = class_labels.target_counts(setup, train)
    if counts is None:
        return _constant_target(setup, train) or skipped(
            f"The targets are no classes in {task.name}."
        )
    names = class_labels.names_by_id(setup, train)
    findings = [
        _differ("train", names, split.name, class_labels.names_by_id(setup, split))
        for split in others
    ]
    findings.append(
        _differ("train", names, "id2label", dict(enumerate(class_labels.model_class_names(setup))))
    )
    # The start of a stream may be sorted, which is the loader's fault.
    if (
        len(counts) < (2 if task.picks_class or task.one_class_per_pixel else 1)
        and train.is_whole
        and len(train) > _FEW_TRAINING_ROWS
    ):
        only = listed(names.get(label, label) for label in counts)
        findings.append(
            failed(
                f"Every training target is the same class, {only}, so there is nothing to learn."
                if counts
                else "No training row has any class.",
                {"train": train.coverage(len(train))},
                fix=(
                    "shuffle before taking a part of the data, and look at the step that turns"
                    " names into ids"
                ),
            )
        )
    findings += [_unused(setup, counts, train), _by_a_set(setup)]
    findings += [
        _unseen(setup, counts, split)
        for split in others
        if train.is_whole and task.one_class_per_row
    ]
    return worst(findings) or passed(
        f"The training data has {counted(len(counts), 'class', 'classes')}, and nothing names them"
        " differently.",
        counts={
            str(names.get(label, label)): count for label, count in sorted(counts.most_common(100))
        },
    )


def _by_a_set(setup: Setup) -> Finding | None:
    is_kept = class_labels.model_class_names(setup) and setup.sandbox.processes == 1
    if is_kept or not (line := class_labels.numbered_by_a_set(setup)):
        return None
    return warned(
        "The classes are numbered in the order of a set of texts, which differs in each process."
        " Another rank, a resumed run or a script that predicts gives them other ids.",
        {"line": line},
        fix="number sorted(set(...)), and give the model id2label",
    )


def _differ(
    one: str, own: Mapping[int, str], other: str, theirs: Mapping[int, str]
) -> Finding | None:
    """Return a finding if one name has two ids. Different words for a class are no fault."""
    ids = {name.lower(): label for label, name in own.items()}
    moved = [
        (name, ids[name.lower()], label)
        for label, name in theirs.items()
        if ids.get(name.lower(), label) != label
    ]
    if not moved or len(ids) < len(own):
        return None
    name, here, there = moved[0]
    return failed(
        f"The class ids differ between {one} and {other}: {name!r} is {here} in one and {there} in"
        " the other.",
        {
            title: listed((f"{k}={v}" for k, v in sorted(names.items())), 8)
            for title, names in ((one, own), (other, theirs))
        },
        fix="make id2label from the training data's own names, in their order"
        if other == "id2label"
        else (
            "make one mapping of names to ids, such as one ClassLabel, and use it for every split"
        ),
    )


def _unused(setup: Setup, counts: Mapping[int, int], train: splits.Split) -> Finding | None:
    """Return a finding if masks hold only 0 and 1, and a few more classes are named for them."""
    names = class_labels.model_class_names(setup)
    if not trace.task(setup).one_class_per_pixel or set(counts) != {0, 1} or len(names) < 3:
        return None
    return failed(
        f"The masks hold only 0 and 1, and the classes {listed(names[2:])} never occur.",
        {"train": train.coverage(len(train))},
        fix="keep the masks' class ids as whole numbers: a picture's transform divides them by 255",
        mild=len(names) > _OWN_CLASSES,
    )


def _unseen(setup: Setup, trained: Mapping[int, int], split: splits.Split) -> Finding | None:
    counts: Mapping[int, int] = class_labels.target_counts(setup, split) or {}
    unseen = sorted(counts.keys() - trained.keys())
    share = sum(counts[label] for label in unseen) / max(sum(counts.values()), 1)
    fix = "shuffle before splitting, or split with stratify_by_column"
    if share > _UNSEEN_WARNS:
        return failed(
            f"{percent(share)} of the {split.name} rows have a class that never occurs in training:"
            f" {listed(unseen)}.",
            fix=fix,
            mild=share < _UNSEEN_FAILS or sum(counts.values()) < _ROWS_TO_FAIL,
        )
    if (
        len(counts) == 1 < len(trained)
        and split.is_whole
        and len(split) >= _FEW_EVALUATION_ROWS
        and split.key is None
    ):
        return warned(
            f"Every {split.name} row has the same class, so its metrics say little.", fix=fix
        )
    return None


def _constant_target(setup: Setup, train: splits.Split) -> Finding | None:
    task = trace.task(setup)
    if task.answers and not task.compares_pairs:
        ratings = class_labels.class_counts(setup, train, "label")
        if len(ratings) == 1 and len(train) > _FEW_TRAINING_ROWS:
            return warned(
                f"Every training answer has the label {bool(*ratings)}, so the loss has none of the"
                " other kind to set them against.",
                fix="give it both desirable and undesirable answers",
            )
    if task.measure != "explained variance":
        return None
    values = {tuple(tokens.labels.tolist()) for tokens in sequences.sampled(setup, train)}
    if len(values) > 1 or len(train) <= _FEW_TRAINING_ROWS:
        return None
    return failed(
        f"Every training target that was examined is {listed(values.pop())}, so there is nothing to"
        " learn.",
        fix="look at the step that scales or casts the targets",
    )
