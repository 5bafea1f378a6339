from __future__ import annotations

from pytest_hftrain.checks import FED, check
from pytest_hftrain.checks.evidence import DEVICE_ASSERT, counts, covered, offenders
from pytest_hftrain.core.finding import Finding, failed, passed, skipped
from pytest_hftrain.probes.data import lengths
from pytest_hftrain.setup.under_test import Setup


@check(needs=[*FED, "ids_below_vocab"], explained_by=["labels_in_range"])
def lengths_below_positions(setup: Setup) -> Finding:
    """Inputs and decoder targets fit the model's positions, offsets included.

    One row that is too long ends the run when the shuffle reaches it. The limit comes from the real
    table: RoBERTa with 512 positions holds 510 tokens, and a learned prompt takes some too. A
    rotary model has no hard limit, so rows beyond the length in its config are a warning.

    - tokenizer(row["text"])
    + tokenizer(row["text"], truncation=True, max_length=512)
    """
    measured = lengths.lengths(setup)
    if not measured:
        return skipped("The model was not seen to take sequences of tokens.")
    config = getattr(setup.training.model, "config", None)
    is_rotary = any("rope" in key or "rotary" in key for key in getattr(config, "__dict__", ()))
    for column in sorted(measured, key=lambda found: not found.crashes):
        if column.scan and (column.crashes or is_rotary):
            return _too_long(setup, column)
    sentences = [
        f"The longest {found.column} has {found.longest:,} tokens, "
        + (
            f"of {found.limit.tokens:,} that fit."
            if found.limit and not found.scan
            else "and the model takes it."
        )
        for found in measured
    ]
    first = measured[0]
    evidence = covered(hits for found in measured for hits in found.scan.hits)
    limit = first.limit.tokens if first.limit else None
    return passed(
        " ".join(sentences), evidence, longest=first.longest, limit=limit, rows=counts(first.scan)
    )


def _too_long(setup: Setup, found: lengths.Lengths) -> Finding:
    limit = found.limit
    assert limit
    evidence = offenders(setup, found.scan)
    table = limit.table
    if table:
        reserved = f", of which no token gets {table.reserved}" if table.reserved else ""
        evidence["table"] = f"{table.name} has {table.rows:,} rows{reserved}"
    fix = f"tokenize with truncation=True, max_length={limit.tokens}"
    if limit.setting:
        evidence["model"] = f"config.{limit.setting} = {limit.stated}"
        needed = found.longest + (limit.stated or 0) - limit.tokens
        fix += f"; or, for a model trained from scratch, {limit.setting}={needed}"
    holds = "holds" if found.crashes else "was made for"
    return failed(
        f"The model {holds} {limit.tokens:,} tokens, but {found.column} has rows of up to"
        f" {found.longest:,}.",
        evidence,
        fix=fix,
        seen_as=f'{DEVICE_ASSERT}, "The size of tensor a must match"' if found.crashes else "",
        mild=not found.crashes,
        longest=found.longest,
        limit=limit.tokens,
        rows=counts(found.scan),
    )
