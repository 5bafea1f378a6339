from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from pytest_hftrain.checks import BUILD, check
from pytest_hftrain.checks.evidence import worst
from pytest_hftrain.checks.export import NEEDS
from pytest_hftrain.core.finding import Finding, Outcome, failed, passed, skipped, unexamined
from pytest_hftrain.core.words import counted, listed
from pytest_hftrain.probes.export import later_trainings, timeline
from pytest_hftrain.setup.under_test import OUT_OF_TIME, Setup

# These judge the program, and have spoken at its first training.
_OF_THE_PROGRAM = (BUILD, "settings_consumed")
_LEAKED = 0.5
"""Folds that share a model leak most of their rows. Fewer may be duplicates in the data."""


@check(needs=NEEDS, explained_by=["splits_disjoint"], follows_the_program=True)
def later_trainings_pass(setup: Setup) -> Finding:
    """Each later training of a program passes the checks that its first one gets.

    A training is distinct if another line starts it, or it has another kind of trainer, model,
    collator or optimizer, or trains other weights. Up to three such get the checks that need no
    flag, in two minutes together. Folds and trials that repeat one are fast-forwarded, and must not
    be scored on rows that their model has been trained on.

    - model = load(); [Trainer(model, args, **fold).train() for fold in folds]
    + [Trainer(load(), args, **fold).train() for fold in folds]
    """
    found = timeline.of_program(setup)
    if found.loop and (folds := found.loop.folds).leaked:
        return failed(
            "The folds share one model: it is scored on rows that an earlier fold has trained it"
            " on, so the score is too good.",
            {"seen": f"at least {counted(folds.leaked, 'such row')}"},
            fix="load a fresh model, and make its optimizer, inside the loop over the folds",
            at=folds.at,
        )
    if not found.later:
        return skipped("The program trains once, as far as it was followed.")
    faults = (one for n, later in enumerate(found.later, 2) for one in _faults(setup, n, later))
    if fault := worst(faults):
        return fault
    distinct = [later for later in found.later if not later.is_repeat]
    for later in distinct:
        if later.is_loop:
            return unexamined(
                f"A later loop, at {later.at[-1]}, gets only what its timeline shows."
            )
        if later.findings is None:
            return unexamined(f"Only {later_trainings.MOST_CHECKED} later trainings are checked.")
        for name, one in later.findings.items():
            if one.headline == OUT_OF_TIME or one.outcome is Outcome.ERRORED:
                return unexamined(f"At {later.at[-1]}, {name} has no verdict. {one.headline}")
    gaps = {
        name
        for later in distinct
        for name, one in (later.findings or {}).items()
        if one.is_gap or one.outcome is Outcome.BLOCKED
    }
    return passed(
        f"Of {counted(len(found.later), 'later training')}, {len(distinct)} failed no check, and"
        f" {len(found.later) - len(distinct)} repeated an earlier one.",
        {"not covered": listed(sorted(gaps), 6)} if gaps else {},
    )


def _faults(setup: Setup, number: int, later: later_trainings.Later) -> Iterator[Finding]:
    leaked, scored = later.leaked
    if leaked > _LEAKED * scored:
        yield failed(
            f"Training {number} goes on with the model of the fold before, which was trained on"
            f" {leaked:,} of the {scored:,} rows that it is now scored on. Its score is too good.",
            fix="load a fresh model for each fold, inside the loop or with model_init",
            at=later.at,
        )
    if later.resumes_at >= later.steps > 0:
        yield failed(
            f"Training {number} resumes another run at step {later.resumes_at:,}, and has only"
            f" {counted(later.steps, 'step')} itself. It ends at once, and learns nothing.",
            fix="load that checkpoint with from_pretrained, and leave out resume_from_checkpoint",
            at=later.at,
        )
    for name, one in (later.findings or {}).items():
        is_new = name not in _OF_THE_PROGRAM or (name == BUILD and one.outcome is Outcome.FAILED)
        if one.outcome in (Outcome.FAILED, Outcome.WARNED) and is_new:
            yield dataclasses.replace(
                one,
                headline=f"In training {number}: {one.headline}",
                evidence={**one.evidence, "training": f"{later.at[-1]}, by {name}"},
                frames=one.frames or later.at,
            )
