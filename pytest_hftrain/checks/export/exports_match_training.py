from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from pytest_hftrain.checks import check
from pytest_hftrain.checks.evidence import worst
from pytest_hftrain.checks.export import NEEDS, saved_settings, saved_weights
from pytest_hftrain.core.finding import Finding, failed, passed, skipped, unexamined, warned
from pytest_hftrain.core.words import listed
from pytest_hftrain.probes.export import timeline, unreached
from pytest_hftrain.setup.under_test import Setup


@check(
    needs=NEEDS,
    explained_by=[
        "checkpoint_reloads",
        "adapter_wired",
        "weights_loaded",
        "gradients_reach_params",
        "optimizer_covers_params",
        "weights_update",
        "later_trainings_pass",
    ],
    follows_the_program=True,
    proves="what is saved loads as the trained model",
    proved_by="loaded",
)
def exports_match_training(setup: Setup) -> Finding:
    """Each model that the program saves or would push loads as the one that it trained.

    Each is loaded afresh, with `from_pretrained` or as an adapter on the base that it names. Its
    weights, outputs, tokenizer, chat template, stop tokens, label names and processor must be those
    of training. It may be merged, rounded, pruned or averaged. A program that keeps nothing gets a
    warning. For a factory, the folder that `save_model()` writes is loaded.

    - model.merge_and_unload(); model.save_pretrained("merged")
    + model.merge_and_unload().save_pretrained("merged")
    """
    if not setup.runs_a_program and setup.training.has_own_save:
        return skipped("The trainer saves in a way of its own, which checkpoint_reloads judges.")
    found = timeline.follow(setup)
    if not found.trainings:
        return unexamined(f"The program {found.halted or 'raises'} before its training has ended.")
    own = [export for export in found.exports if export.trained]
    rules = (saved_weights.faults, saved_settings.faults)
    faults = [one for export in own for rule in rules for one in rule(setup, found, export)]
    if found.loop and found.loop.rounds and not found.loop.is_scripted:
        # It may have kept its first weights as the best, as no later score was better.
        faults = [one for one in faults if "untrained base" not in one.headline]
    if fault := worst([*faults, *_older_checkpoints(setup, found)]):
        return fault
    loaded = [export.name for export in own if export.holds_training and export.loaded]
    unloaded = [export.name for export in own if export.holds_training and not export.loaded]
    unloaded += [f.name for f in found.other_files if not any(n.endswith(f.name) for n in unloaded)]
    if not found.is_finished:
        so_far = f" So far it has saved the trained model to {listed(loaded)}." if loaded else ""
        return unexamined(f"The program did not reach its end.{so_far}")
    for export in found.exports:
        if export.raised:
            return unexamined(f"{export.name} cannot be loaded here: it raises {export.raised}")
    last = found.trainings[-1]
    is_kept = any(one.holds_training and (one.trained is last or last.is_repeat) for one in own)
    if found.is_program and not (is_kept or found.checkpoints or found.other_files):
        if last.is_repeat or (found.loop and found.loop.folds.rotate):
            return skipped("The program compares folds or trials, and keeps no model.")
        if unreached.saves_on_a_condition(setup.sandbox):
            return unexamined("The program saves on a condition that a few steps did not meet.")
        return warned(
            "The program trains, and keeps nothing: it ends without saving the trained model.",
            {"training": str(last.at[-1])},
            fix="call trainer.save_model() after train()",
        )
    if loaded:
        rest = f" No usual loader reads {listed(unloaded)}." if unloaded else ""
        return passed(f"The trained model loads afresh from {listed(loaded)}.{rest}", loaded=loaded)
    whole = [one.name for one in own if one.holds_training and not (one.files or one.match.absent)]
    if whole:
        return passed(f"All trained weights were given to {listed(whole)}. No loader was tried.")
    if unloaded:
        return unexamined(f"No usual loader reads {listed(unloaded)}.")
    if found.loop:
        return unexamined("Only checkpoints hold the model, and no usual loader is known for them.")
    return skipped("Only the run's own checkpoints hold the model: checkpoint_reloads judges them.")


def _older_checkpoints(setup: Setup, found: timeline.Timeline) -> Iterator[Finding]:
    """Find a checkpoint that was taken for the last because its name sorts last."""
    names = [one.name for one in found.checkpoints if re.fullmatch(r"checkpoint-\d+", one.name)]
    by_name, latest = max(names, default=""), max(names, key=lambda n: (len(n), n), default="")
    code = "\n".join(setup.sandbox.sources.texts())
    read = {part for source in found.sources for part in Path(source).parts}
    is_chosen = by_name in code or "best_model_checkpoint" in code
    if by_name in read and latest not in read and not is_chosen:
        yield failed(
            f"The program takes {by_name}, whose name sorts last. The latest checkpoint is"
            f" {latest}.",
            fix="sort checkpoints by their step as a number, or use get_last_checkpoint()",
        )
