"""Takes a loop for the trainings that exports are compared with, and tells its backend the plan."""

import dataclasses
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset

from pytest_hftrain.probes.export import trained, weights
from pytest_hftrain.probes.export.trained import Trained
from pytest_hftrain.probes.loop.modes import Evaluation
from pytest_hftrain.probes.loop.watch import Record
from pytest_hftrain.setup.under_test import Setup
from pytest_hftrain.target.loop.search import Loop
from pytest_hftrain.training.loop.backend import LoopTraining
from pytest_hftrain.util.tensors import fingerprint


class LoopTrainings:
    """The first update of each model moves its weights, as a fast-forwarded Trainer's does."""

    def __init__(self, setup: Setup, loop: Loop, own: Trained, found: list[Trained]) -> None:
        self._setup, self._loop, self._own, self._found = setup, loop, own, found
        self._firsts: dict[Any, tuple[Trained, int]] = {}
        self._fingerprints: dict[Any, float] = {}
        self._moved: set[tuple[int, int]] = set()

    def note_update(self, model: Any, stepped: list[Any], update: int) -> None:
        if model is None or model in self._loop.other_models:
            return
        if model not in self._firsts or self._was_reset(model):
            self._firsts[model] = self._begin(model), update
        own, first = self._firsts[model]
        if update == first:  # each of several optimizers comes here
            seed = len(self._found) + len(self._moved)
            new = [parameter for parameter in stepped if (first, id(parameter)) not in self._moved]
            trained.move(new, torch.Generator().manual_seed(seed))
            self._moved.update((first, id(parameter)) for parameter in new)
            trained.note_result(self._setup, own, model)
        self._fingerprints[model] = fingerprint(model)

    def _was_reset(self, model: Any) -> bool:
        """Return whether it has been given its first weights again, as for the next fold."""
        own, _ = self._firsts[model]
        has_changed = fingerprint(model) != self._fingerprints[model]
        return has_changed and own.match(weights.of_model(model)).is_untrained

    def _begin(self, model: Any) -> Trained:
        at, found = self._setup.sandbox.here(), self._found
        own = dataclasses.replace(self._own, at=at, before=weights.of_model(model), wrong_scales=[])
        if found:
            own.earlier, own.continues = list(found), bool(found[-1].match(own.before).trained)
            own.is_repeat = not own.continues and at[-1:] == found[0].at[-1:]
        found.append(own)
        return own


def tell_the_plan(training: LoopTraining, loop: Loop, record: Record) -> None:
    courses = {id(course.optimizer): course for course in record.courses}
    tables = [getattr(courses.get(id(one)), "rates", []) for one in training.optimizer.members]
    groups = [len(one.param_groups) for one in training.optimizer.members]
    if tables and all(tables):
        training.planned_rates = [
            [rate for rates, count in zip(step, groups, strict=True) for rate in rates[:count]]
            for step in zip(*tables, strict=False)
        ]
        training.planned_steps = len(training.planned_rates)
    training.arguments.gradient_accumulation_steps = record.accumulated
    clips = [clip.limit for clip in record.gradients.clips.values() if clip.applied]
    training.arguments.max_grad_norm = min(clips, default=0.0)
    training.evaluates_on(_held_out(loop, record))


def _held_out(loop: Loop, record: Record) -> list[Any]:
    """Return the loaders that score the model. Its accuracy on its own rows may be shown beside."""
    scored = [one for one in record.scoring if one.loader is not None]
    if record.folds.rotate:  # the later folds' rows are trained on first
        scored = [one for one in scored if min(one.updates) <= max(scored[0].updates)]
    used = [one.loader for one in record.modes.evaluations] + record.modes.trained_loaders
    made = loop.start.events.made(DataLoader)
    has_unused = any(all(one.dataset is not getattr(u, "dataset", 0) for u in used) for one in made)
    has_unused &= not (record.folds.rotate and record.stopped_in)  # the fold that was cut short
    clean = [one for one in scored if not _is_part_of(one.loader.dataset, loop.train_dataset)]
    most = max((len(one.updates) for one in clean), default=0)

    def is_meant(one: Evaluation) -> bool:
        is_the_same = one.loader is loop.train_loader and not has_unused
        return one not in clean and (is_the_same or 2 * most > len(one.updates))

    return [one.loader for one in scored if not is_meant(one)]


def _is_part_of(data: Any, whole: Any) -> bool:
    return data is whole or (isinstance(data, Subset) and data.dataset is whole)
