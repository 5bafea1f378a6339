"""Judges the weights of one saved model against those of its training."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pytest_hftrain.checks.export.doubts import doubt
from pytest_hftrain.core.finding import Finding, failed
from pytest_hftrain.core.words import counted, listed
from pytest_hftrain.probes.export import exports, timeline
from pytest_hftrain.setup.under_test import Setup

_MEANT_AS_THE_START = re.compile(
    r"(\b|_)(base|orig|init|ref|teacher|pre_?trained|backbone|untrained|before|frozen)", re.I
)
TWICE = 1.6
"""A model that holds more of its training's change than this holds it twice."""
_SAME_SCALE = 0.05
"""Two shares of an adapter that differ by less are one, but for rounding."""
# Outputs that differ by a smaller share are the same, in 32 bits and in 16.
_SAME, _SAME_IN_HALF = 1e-3, 5e-2


def faults(setup: Setup, found: timeline.Timeline, export: exports.Export) -> Iterator[Finding]:
    own, match, name = export.trained, export.match, export.name
    assert own
    others = [one for one in found.exports if one is not export and one.holds_training]
    is_alone = own is found.trainings[-1] and not (others or found.other_files or found.checkpoints)
    # An adapter for a model that was merged in memory, which is saved whole as well.
    is_a_part = export.is_adapter and any(
        one.trained is own and not one.is_adapter for one in others
    )
    file = {"file": export.weight_file} if export.files else {}

    def fault(headline: str, fix: str, mild: bool = False, **evidence: str) -> Finding:
        return failed(headline, file | evidence, fix=fix, at=export.at, mild=mild)

    if export.raised and not doubt(setup, timeline.Timeline(), export.raised):
        yield failed(
            f"The saved model, {name}, does not load: {export.way} raises {export.raised.kind}.",
            {"files": listed(export.files, 8), "written at": listed(export.at[-1:]) or "unknown"},
            fix="save the weights and their own config together, with save_pretrained",
            raised=export.raised,
        )
    elif export.is_adapter and match.is_untrained and export.saved and export.saved.trained:
        yield fault(
            f"The adapter in {name} has no trained weights, so it loads as the base model.",
            "after merge_and_unload(), save the model that it returns: the wrapper is left empty",
        )
    elif match.is_untrained and not (export.saved and export.saved.trained):
        is_early = export.save and not export.save.seen and not export.is_pushed
        if not _is_the_start(setup, found, export) and not (is_early and others):
            what = "the weights from before the last training" if own.continues else ""
            yield fault(
                f"The saved model, {name}, holds {what or 'the untrained base weights'}:"
                f" {'it is saved before training' if is_early else 'training is not in it'}.",
                "after train(), save trainer.model; to merge, load the trained adapter with"
                " PeftModel.from_pretrained, as get_peft_model makes a new, empty one",
            )
    elif lost := match.lost or export.unloaded:
        fix = "save the model that was trained, so that from_pretrained builds the same one"
        if not export.is_adapter and any(".base_model." in name for name in export.unused):
            fix = "a part of the model is wrapped by PEFT: merge_and_unload() it before saving"
        elif export.is_adapter or any(one.is_adapted for one in own.after.values()):
            fix = "name those modules in the adapter's modules_to_save: it saves nothing else"
        elif export.unused:
            fix = (
                "the file's weights have other names than the class expects: save the model itself,"
                " and not a compiled or wrapped one"
            )
        state = "as they were before training" if lost == match.untrained else "newly initialized"
        yield fault(
            f"The saved model, {name}, loses {counted(len(lost), 'trained weight')}, which load"
            f" {state}.",
            fix,
            lost=listed(lost, 3),
            mild=False,
            **({"unused": listed(export.unused, 2)} if export.unused else {}),
        )
    elif match.strength > TWICE:
        yield fault(
            f"The saved model, {name}, holds what was learned {match.strength:.1f} times: the"
            " adapter is applied twice.",
            "load the adapter onto a fresh base model, and not onto one that it is merged into",
        )
    elif _is_misscaled(export):
        yield fault(
            f"The saved model, {name}, holds {match.strength:.2f} times what the adapter learned:"
            " it is merged with the wrong scaling.",
            "merge with merge_and_unload(); the scale is lora_alpha / r, or lora_alpha / sqrt(r)"
            " with use_rslora",
        )
    elif (other := match.foreign + match.rebased) and _was_loaded_anew(export) and not is_a_part:
        yield fault(
            f"The saved model, {name}, has another base than training had: it differs in"
            f" {counted(len(other), 'frozen weight')}.",
            "load the adapter onto the base that it was trained on; save with it any weights that"
            " were added or changed before training, as with modules_to_save",
            mild=not found.is_program or (export.is_adapter and bool(others)),
            differ=listed(other, 3),
        )
    elif (apart := export.outputs_differ or 0) > (_SAME_IN_HALF if own.is_half else _SAME):
        yield fault(
            f"The saved model, {name}, has the trained weights, and its outputs differ by"
            f" {apart:.1%}.",
            "make each change to the model in its config or its class, so that it is loaded too",
            mild=bool(export.changed_keys) or not found.is_program,
            **({"config.json": listed(export.changed_keys)} if export.changed_keys else {}),
        )
    elif match.absent and own.task.is_known and not own.task.predicts_tokens and is_alone:
        yield fault(
            f"The saved model, {name}, lacks the trained head, and nothing else holds it.",
            "save the whole model, or the head's state beside it",
            mild=True,
            absent=listed(match.absent, 3),
        )


def _is_the_start(setup: Setup, found: timeline.Timeline, export: exports.Export) -> bool:
    """Return whether an untrained model is saved on purpose, as what training starts from."""
    sources = [load.source for one in found.trainings for load in one.loads]
    sources += [one.base for one in found.exports if one.base]
    is_loaded = exports.original(setup, export.path) in [
        exports.original(setup, s) for s in sources
    ]
    is_kept = found.checkpoints or any(one.holds_training for one in found.exports)
    return is_loaded or bool(is_kept and _MEANT_AS_THE_START.match(export.path.name))


def _is_misscaled(export: exports.Export) -> bool:
    """Return whether it holds the very share of an adapter that a wrong formula gives."""
    assert export.trained
    is_by_hand = not (export.save and export.save.is_folder)
    return any(
        abs(export.match.strength / share - 1) < _SAME_SCALE < abs(share - 1)
        for share in export.trained.wrong_scales
        if is_by_hand or share != 1 / 2  # people also blend an adapter in by half
    )


def _was_loaded_anew(export: exports.Export) -> bool:
    """Return whether its frozen weights came from a load. Else the program has edited them."""
    return export.is_adapter or bool(
        export.save and export.save.seen and export.save.seen.is_reloaded
    )
