"""Follows a loop through all its steps. A few are real; no update changes a weight."""

from __future__ import annotations

import collections
import functools
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_hftrain.probes.loop import scores
from pytest_hftrain.probes.loop.folds import Folds, FoldWatch
from pytest_hftrain.probes.loop.gradients import Account, At, GradientAccount
from pytest_hftrain.probes.loop.graphs import GraphWatch, Leftovers
from pytest_hftrain.probes.loop.keeping import Keeps, KeepWatch
from pytest_hftrain.probes.loop.losses import Losses, LossWatch
from pytest_hftrain.probes.loop.modes import Evaluation, Modes, ModeWatch
from pytest_hftrain.probes.loop.pacing import Pacing
from pytest_hftrain.probes.loop.rates import Course, RateWatch
from pytest_hftrain.probes.loop.replay import Replay
from pytest_hftrain.rehearsal.watch_state import Change, changes, state_of
from pytest_hftrain.sandbox.isolation import side_effects
from pytest_hftrain.sandbox.isolation.side_effects import Halted
from pytest_hftrain.setup.under_test import Setup
from pytest_hftrain.target.loop.body import is_within
from pytest_hftrain.target.loop.events import Listener, Pass, site
from pytest_hftrain.target.loop.search import Loop
from pytest_hftrain.training.loop.optimizers import parameters_of
from pytest_hftrain.util.batches import columns_of, copied
from pytest_hftrain.util.patches import Patches
from pytest_hftrain.util.shortcuts import on_few_rows

_SECONDS_FOR_ALL_STEPS, _MOST_SECONDS = 5, 12
"""Beside the real steps. After the first, passes are cut; after the second, a loop is ended."""
_MOST_CUT_PASSES = 50
_SAVING = {"save", "save_pretrained", "save_file", "save_state", "save_checkpoint", "state_dict"}


@dataclass
class Record:
    """What a loop did."""

    gradients: Account = field(default_factory=Account)
    courses: list[Course] = field(default_factory=list)
    leftovers: Leftovers = field(default_factory=Leftovers)
    losses: Losses = field(default_factory=Losses)
    keeps: Keeps = field(default_factory=Keeps)
    modes: Modes = field(default_factory=Modes)
    folds: Folds = field(default_factory=Folds)
    scoring: list[Evaluation] = field(default_factory=list)
    """The evaluations of its first model, once that had been trained."""
    changes: list[Change] = field(default_factory=list)
    """The settings that an evaluation left otherwise than the first step had them."""
    idle_batches: int = 0
    """Those that went through a step's forward pass, and reached no backward pass."""
    updates: int = 0
    """Those that were taken. Optimizers that step together make one."""
    accumulated: int = 1
    """How many batches most updates had."""
    sizes: collections.Counter[int] = field(default_factory=collections.Counter)
    """For each count of batches, the updates that had it."""
    divisors: set[float] = field(default_factory=set)
    """What the loss of a batch was divided by, in any backward pass."""
    updates_in_a_pass: int = 0
    loss_weight: float | None = None
    """How many times the mean of their losses one update's backward passes added up to."""
    rounds: int = 0
    """How often it evaluated between updates, or after the last."""
    unscripted: set[int] = field(default_factory=set)
    """The rounds whose scores could not be chosen."""
    cut_passes: int = 0
    is_whole: bool = True
    """Whether every update was taken, or at least counted."""
    may_break: bool = False
    is_approximate: bool = False
    has_same_order: bool = False
    """Whether a sampler that shuffles gave every pass in the same order."""
    stale_in_workers: str = ""
    """An attribute of a data set that changed between passes, unknown to its persistent workers."""
    optimized: set[str] = field(default_factory=set)
    """The weights of its first model that any optimizer has."""
    left_out: list[str] = field(default_factory=list)
    """Weights that were unfrozen on the way, and that no optimizer has."""
    stopped_in: str = ""
    """Where it raised or was ended: "step", "evaluation" or "save". Empty after the training."""
    was_replaying: bool = False

    @property
    def is_counted(self) -> bool:
        """Whether the real run is known to take as many updates as were taken or carried on."""
        return self.is_whole and not (self.cut_passes and self.may_break)

    @property
    def is_scripted(self) -> bool:
        return self.rounds > 0 and not self.unscripted & {1, scores.WORST}


class LoopWatch(Listener):
    """`on_update` is given the model of each update, and the weights that it would have moved."""

    def __init__(
        self,
        setup: Setup,
        loop: Loop,
        patches: Patches,
        on_update: Callable[[Any, list[Any]], None],
        has_targets: bool,
        tokenizer: Any,
    ) -> None:
        self._setup, self._loop, self._start = setup, loop, loop.start
        self._on_update, self._has_targets = on_update, has_targets
        self.record = Record(may_break=loop.start.may_break)
        self._lines: dict[Any, At] = {}
        events, sandbox = loop.start.events, setup.sandbox
        patches.set(events, "listener", self)
        self._replay, self._pacing = Replay(), Pacing(self._skip)
        self._gradients = GradientAccount(patches, self._here, self._name_of)
        self._gradients.is_scaling = setup.training.scaler is not None
        self._rates = RateWatch(setup, events, patches, self._here)
        self._graphs = GraphWatch(sandbox.frames)
        self._keeps = KeepWatch(sandbox, loop.start.source, patches, self._here)
        self._modes = ModeWatch(events, patches, self._here)
        self._folds = FoldWatch(self._here)
        self._losses = LossWatch(patches, self._here, setup.training.generates)
        self._sites, self._models = set(loop.start.sites), [loop.model]
        self._loaders = {id(loop.train_loader): loop.train_loader} if loop.start.is_fed else {}
        """Those that were trained on."""
        self._latest: tuple[Any, Any] = (loop.train_loader, None)
        """The loader that gave the last batch while its pass lasts, and that batch."""
        self._unclaimed: list[tuple[Any, Any]] = []
        """The lines and models of the calls that the next backward pass would belong to."""
        self._on_this_batch: list[tuple[Any, Any]] = []
        """Those of the calls since the latest batch that were taken for an evaluation's."""
        self._called = [loop.model]
        self._batch, self._updates_before, self._in_update = 0, 0, set[int]()
        self._forwarded, self._reached = set[int](), set[int]()
        self._sizes: collections.Counter[int] = collections.Counter()
        self._weights: list[float | None] = []
        self._stepped: set[int] = set()
        self._hidden: dict[int, list[tuple[Any, Any, Any]]] = {}
        self._named = dict(loop.model.named_parameters())
        self._frozen = {n: p for n, p in self._named.items() if not p.requires_grad}
        self._is_waiting, self._doing = True, "step"
        self.is_in_a_step = True
        self._began = time.monotonic()
        self._state = functools.partial(state_of, setup.training, tokenizer)
        self._at_first = self._state()
        self._modes.note_training(loop.model, 0)

    def _here(self) -> At:
        if (key := site()) not in self._lines:
            self._lines[key] = self._setup.sandbox.here()
        return self._lines[key]

    def _name_of(self, parameter: Any) -> str:
        named = (pair for model in self._models for pair in model.named_parameters())
        return next((name for name, own in named if own is parameter), "a weight outside the model")

    def next_batch(self, one_pass: Pass) -> Any:
        trains = id(one_pass.loader) in self._loaders
        self._doing = self._doing if one_pass.is_inner else "step" if trains else "evaluation"
        if trains and not one_pass.taken:
            self._end_pass()
        try:
            batch = side_effects.allowed(self._pacing.next_batch, one_pass)  # such as ffmpeg
        except StopIteration:
            if not one_pass.is_inner:
                self._latest, self._is_waiting, self._unclaimed = (None, None), False, []
            raise
        if not one_pass.is_inner:
            self._latest = one_pass.loader, None if trains else copied(batch)
            self._batch, self._is_waiting = self._batch + 1, self._is_waiting or trains
            self._unclaimed, self._on_this_batch = [], []
        return batch

    def _end_pass(self) -> None:
        if self.record.updates > self._updates_before:
            self._updates_before = self.record.updates
            self._rates.end_pass()

    def _skip(self, batches: int | None) -> None:
        self.record.cut_passes += 1
        self._setup.sandbox.note("a long pass of the loop gives its first batches and its last")
        self._rates.skip(None if batches is None else batches // self._accumulated)

    @property
    def _accumulated(self) -> int:
        return self._sizes.most_common(1)[0][0] if self._sizes else 1

    def call(self, run: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        key, (loader, batch), has_grad = site(), self._latest, torch.is_grad_enabled()
        is_elsewhere = loader is not None and id(loader) not in self._loaders
        is_a_step = key in self._sites and (self._is_waiting or not is_elsewhere)
        self.is_in_a_step = is_a_step
        if has_grad:
            self._unclaimed.append((key, model))
            self._note_input(columns_of([args, kwargs]))
            output = self._replay.call(run, model, *args, **kwargs)
        else:
            began = time.monotonic()
            output = on_few_rows(run, model, *args, **kwargs)
            self._replay.real_seconds += (time.monotonic() - began) * is_a_step
        if is_a_step:
            self._note_step(model, args, kwargs, output, has_grad)
            return self._losses.note_call(model, [args, kwargs], output)
        self._doing = "evaluation"
        if is_elsewhere or self._is_waiting:
            self._on_this_batch.append((key, model))
        loader = loader if is_elsewhere or self._is_waiting else None
        self._modes.note_call(key, model, loader, [args, kwargs], self.record.updates)
        if has_grad and not model.training:
            self._graphs.note_evaluation(output, self._batch)
        may_train = has_grad and (model.training or model not in self._models)  # in a later loop
        if not may_train:
            self._folds.note_scoring(model, [args, kwargs])
        output = output if may_train else self._evaluated(model, [args, kwargs], batch, output)
        return self._losses.note_call(model, [args, kwargs], output) if self._is_waiting else output

    def _note_input(self, given: dict[str, torch.Tensor]) -> None:
        """Without a loader, a batch is known by what it holds."""
        first = next((t for t in given.values() if t.ndim and not t.requires_grad), None)
        if self._latest[0] is None and first is not None:
            self._batch = hash(tuple(first.flatten()[:4096].tolist()))

    def _note_step(self, model: Any, args: Any, kwargs: Any, output: Any, has_grad: bool) -> None:
        self._doing = "step"
        if has_grad:
            self._graphs.note_step(output, self.record.updates)
            self._note_reach(output)
            self._folds.note_training(model, [args, kwargs])
            if model is self._loop.model and not self._start.is_fed:
                self._modes.note_trained_rows([args, kwargs])
            own = next((t for t in columns_of([output]).values() if not t.ndim), None)
            if own is not None:
                self._losses.latest = float(own.detach())

    def _note_reach(self, output: Any) -> None:
        """Note the batch, and again when a backward pass comes by: losses may be summed first."""
        if self._latest[0] is None:
            return
        for tensor in (t for t in columns_of([output]).values() if t.grad_fn):
            self._forwarded.add(self._batch)
            tensor.register_hook(lambda _, batch=self._batch: self._reached.add(batch))

    def _begin_round(self) -> int:
        record = self.record
        if record.updates and not self._keeps.evaluation:
            record.rounds += 1
            self._keeps.note_saves()
            self._keeps.evaluation = self._rates.evaluations = record.rounds
        return self._keeps.evaluation

    def _evaluated(self, model: Any, given: Any, batch: Any, output: Any) -> Any:
        is_its_like = any(type(model) is type(one) for one in self._models)
        if not (number := self._begin_round()) or model in self._loop.other_models:
            return output
        can_choose = self._has_targets and is_its_like
        chosen = scores.scripted(model, given, batch, output, number) if can_choose else None
        self.record.unscripted |= {number} if chosen is None else set()
        return output if chosen is None else chosen

    def generate(self, model: Any) -> None:
        self.is_in_a_step = self._is_waiting and self._setup.training.generates
        if not self.is_in_a_step:
            self._modes.note_call(site(), model, None, None, self.record.updates)
            if self._latest[0] is not None and id(self._latest[0]) not in self._loaders:
                self._doing = "evaluation"
                self.record.unscripted.add(self._begin_round())

    def backward(self, run: Callable[[], None], loss: Any, gradient: Any) -> None:
        self._keep_to_the_budget()
        if (
            self._keeps.evaluation
            and not self._in_update
            and len(self._models) == 1 == len(self._loaders)
        ):
            self.record.changes += changes(self._at_first, self._state(), "an evaluation")
        loader = self._latest[0]
        claimed = self._unclaimed if loader is not None else self._unclaimed[-1:]
        if loader is not None and claimed:
            self._loaders.setdefault(id(loader), loader)
            for key, model in self._on_this_batch:  # as a teacher's, which has no graph
                if not self._is_waiting or model is not claimed[-1][1]:
                    self._sites.add(key)
                    self._modes.take_for_training(key, loader, model)
        for key, model in claimed:
            self._sites.add(key)
            self._modes.take_for_training(key, loader, model)
            self._models += [] if model in self._models else [model]
        for model in dict.fromkeys(model for _, model in claimed):
            self._modes.note_training(model, self.record.updates)
        self._called = [model for _, model in claimed] or self._called
        self._pacing.note_training(loader)
        self._unclaimed, self._is_waiting, self._doing = [], False, "step"
        self._in_update.add(self._batch)
        self._stepped.clear()
        self._note_weight(loss)
        replay = functools.partial(self._replay.backward, run, self._called[-1])
        self._gradients.is_cheap = self._replay.is_replaying
        self._gradients.backward(replay, self._start.events.optimizers, self._batch)

    def _note_weight(self, loss: Any) -> None:
        own, scale = self._losses.latest, self._setup.training.loss_scale
        is_known = own and isinstance(loss, torch.Tensor) and not loss.ndim
        self._weights.append(float(loss.detach()) / scale / (own or 1) if is_known else None)
        self._losses.end_step()

    def _keep_to_the_budget(self) -> None:
        seconds = time.monotonic() - self._began - self._replay.real_seconds
        if seconds > _SECONDS_FOR_ALL_STEPS and self._sizes and self._start.ends_with_its_loader:
            self._pacing.most_batches = 2 * self._accumulated + 2
        if seconds > _MOST_SECONDS and not 0 < self.record.cut_passes < _MOST_CUT_PASSES:
            self.record.is_whole = False
            raise Halted(
                f"takes more steps than the {self.record.updates:,} that there is time for"
            )

    def before_update(self, optimizer: Any) -> None:
        record, is_nested = self.record, bool(self._hidden)
        self.after_update(optimizer)
        is_new = bool(self._in_update) or id(optimizer) in self._stepped
        if is_new:
            self._keeps.note_saves()
            record.updates += 1
            self._keeps.update, self._keeps.evaluation = record.updates, 0
            self._sizes[max(len(self._in_update), 1)] += 1
            weights = list(filter(None, self._weights))
            record.divisors.update(round(1 / weight, 2) for weight in weights)
            if len(weights) == len(self._weights) == len(self._in_update) == self._accumulated > 1:
                record.loss_weight = sum(weights)
            self._in_update, self._weights = set(), []
        self._stepped.add(id(optimizer))
        self._gradients.update(optimizer)
        self._rates.update(optimizer, is_new)
        stepped = [p for p in parameters_of(optimizer) if p.grad is not None]
        if stepped and not is_nested:
            own = {id(parameter) for parameter in stepped}
            holds = (m for m in self._called if any(id(p) in own for p in m.parameters()))
            self._on_update(next(holds, None), stepped)
        # One small weight is left to it, so that it has a state to save.
        smallest: Any = min(stepped, key=torch.numel, default=None)
        self._hidden[id(optimizer)] = [
            (p, p.grad, None if p is not smallest else p.detach().clone()) for p in stepped
        ]
        for parameter in (p for p in stepped if p is not smallest):
            parameter.grad = None

    def after_update(self, optimizer: Any) -> None:
        for parameter, gradient, values in self._hidden.pop(id(optimizer), ()):
            parameter.grad = gradient
            if values is not None:
                parameter.data.copy_(values)

    def finish(self, error: BaseException | None) -> Record:
        record, loop = self.record, self._loop
        if self._loaders:
            self._end_pass()
        self._keeps.note_saves()
        record.losses, record.sizes = self._losses.facts, self._sizes
        record.folds = self._folds.facts
        record.stale_in_workers = self._pacing.stale_in_workers
        record.gradients, record.leftovers = self._gradients.finish(), self._graphs.facts
        record.keeps, record.modes = self._keeps.facts, self._modes.finish(self._loaders)
        weight = next(loop.model.parameters())
        late = (one for one in record.modes.evaluations if max(one.updates) and not one.generates)
        record.scoring = [one for one in late if any(p is weight for p in one.model.parameters())]
        record.idle_batches = len(self._forwarded - self._reached)
        record.courses = list(self._rates.courses.values())
        record.accumulated = self._accumulated
        record.is_whole &= self._rates.is_whole
        record.was_replaying = self._replay.is_replaying
        record.is_approximate = self._pacing.has_repeated or record.cut_passes > 0
        first = next((course for course in record.courses if course.rates), None)
        record.updates_in_a_pass = len(first.rates) // first.passes if first and first.passes else 0
        orders = self._pacing.orders[id(loop.train_loader)]
        shuffles = getattr(getattr(loop.train_loader, "sampler", None), "shuffle", False) is True
        record.has_same_order = shuffles and len(orders) > 1 and orders[1:] == orders[:-1]
        held = {id(p) for course in record.courses for p in parameters_of(course.optimizer)}
        record.optimized = {name for name, p in self._named.items() if id(p) in held}
        record.left_out = [
            n
            for n, p in self._frozen.items()
            if p.requires_grad and id(p) not in held and self._replay.has_reached(p)
        ]
        moment = list(traceback.walk_tb(error.__traceback__)) if error else []
        if any(is_within(moment, *one) for one in self._start.loops):
            saves = not _SAVING.isdisjoint(frame.f_code.co_name for frame, _ in moment)
            record.stopped_in, record.is_whole = "save" if saves else self._doing, False
        return record
