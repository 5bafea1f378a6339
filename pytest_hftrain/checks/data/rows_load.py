from __future__ import annotations

from pytest_hftrain.checks import check
from pytest_hftrain.core.finding import Finding, Quote, failed, passed
from pytest_hftrain.core.words import counted
from pytest_hftrain.data import examples, splits, survey
from pytest_hftrain.probes.data import row_loading
from pytest_hftrain.setup.under_test import Setup


@check(explained_by=["inputs_reach_model"])
def rows_load(setup: Setup) -> Finding:
    """Every row loads, after column pruning and lazy transforms.

    A row that only a transform, a `__getitem__` or a tokenizing collator touches raises when the
    shuffle reaches it, hours in, and the error does not say which row it was. The finding names the
    row and how it differs from those that load. It also fails on a split without rows.

    - processor(image)  # one picture is grey
    + processor(image.convert("RGB"))
    """
    evidence = {}
    for split in splits.all_splits(setup):
        if split.raised:
            place = f"at row {len(split)}" if split.is_stream else "before its first row"
            return failed(
                f"The {split.name} data raises {split.raised.kind} {place}.", raised=split.raised
            )
        if not len(split) or (split.is_training and splits.yields_no_batch(split)):
            return _empty(setup, split.name, len(split), split.batch_size)
        if row_loading.understates_its_length(setup, split):
            return failed(
                f"__len__ says that the {split.name} data has {counted(len(split), 'row')}, but"
                " later rows load too, and are never used.",
                fix="return the number of examples; len() of a tokenizer's output counts its keys",
            )
        reading = row_loading.load(setup, split)
        # Where the collator takes no row at all, the fault is in the collator.
        if reading.failures and (reading.examples or not reading.failures[0].in_collator):
            return _unloadable(setup, reading)
        evidence[split.name] = split.coverage(reading.examined)
        if reading.is_scanned:
            evidence[split.name] = (
                f"{split.coverage(len(split))} are stored numbers with none missing;"
                f" {reading.examined:,} were collated"
            )
    return passed("The rows load.", evidence)


def _empty(setup: Setup, name: str, rows: int, batch_size: int) -> Finding:
    if rows:
        return failed(
            f"The {name} data has {counted(rows, 'row')}, fewer than one batch of {batch_size}, and"
            " short batches are dropped.",
            fix="TrainingArguments(dataloader_drop_last=False), or a smaller batch",
        )
    if emptied := [before for before, after in setup.sandbox.dropped_data.dropped if not after]:
        limit = getattr(setup.training.arguments, "max_length", None)
        return failed(
            f"The {name} data has no rows: the trainer dropped all {emptied[0]:,} by itself, as it"
            f" does those that do not fit max_length={limit}.",
            fix="raise max_length, counting what the chat template adds",
        )
    return failed(
        f"The {name} data has no rows.",
        fix="look at the filter, the split or the length limit that made it",
    )


def _unloadable(setup: Setup, reading: examples.Reading) -> Finding:
    first, split = reading.failures[0], reading.split
    rows = [failure.row for failure in reading.failures]
    where = "in the collator" if first.in_collator else "when it is loaded"
    headline = f"Row {first.row} of the {split.name} data raises {first.raised.kind} {where}"
    oddity = row_loading.oddity(setup, reading)
    evidence = {split.name: str(survey.Hits(split, reading.examined, len(rows), rows))}
    if oddity and oddity.value:
        evidence["value"] = Quote(oddity.value)
    return failed(
        f"{headline}: {oddity.text}." if oddity else f"{headline}.",
        evidence,
        fix=oddity.fix if oddity else "",
        raised=first.raised,
        rows={split.name: rows[:8]},
    )
