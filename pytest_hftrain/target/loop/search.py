"""Watches a program until its first backward pass inside a loop, which is its training."""

from __future__ import annotations

import ast
import functools
import re
import time
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_hftrain.core.finding import Frame, NoVerdict, Raised
from pytest_hftrain.core.frames import is_users
from pytest_hftrain.sandbox.obstacles import CANNOT_FOLLOW
from pytest_hftrain.sandbox.sandbox import Sandbox
from pytest_hftrain.target.evaluation_cap import is_evaluating
from pytest_hftrain.target.loop.body import Body, Source, Statement
from pytest_hftrain.target.loop.events import Events, Listener, Pass, Stack, site, stack
from pytest_hftrain.util.batches import copied
from pytest_hftrain.util.object_graph import reachable
from pytest_hftrain.util.shortcuts import Repeats, on_few_rows
from pytest_hftrain.util.tensors import fingerprint

_SECONDS_UNFOLLOWED, _LONGEST_STEP = 15, 5
_SECONDS_FOR_EARLY_SCORES = 10
_COUNTS = re.compile(r"range\(|cycle|islice|count\(|infinite|forever")
_TRIAL_STEPS = 30
"""Beside a Trainer, a loop of fewer steps only tries the model out."""


@dataclass
class Start:
    """What the first step of a loop showed. A rewind leaves it alone."""

    events: Events
    body: Body
    at: tuple[Frame, ...]
    batch: Any
    sites: set[Any]
    """The lines that call a model as part of the step."""
    source: Source
    loops: list[tuple[str, Statement]]
    """All that the step lies in, as that of the epochs, each with its file."""
    is_fed: bool
    """Whether the step takes its batch from a DataLoader."""
    raised: Raised | None = None
    """What that step raised, which has ended the program."""

    @property
    def may_break(self) -> bool:
        """Whether the training can end before its epochs and batches do."""
        nodes = (node for _, loop in self.loops for node in ast.walk(loop))
        return any(isinstance(node, ast.Break | ast.Return | ast.While) for node in nodes)

    @property
    def ends_with_its_loader(self) -> bool:
        """Whether a shorter pass makes the loop shorter. One that counts its steps just goes on."""
        loop = self.body.statement
        is_plain = isinstance(loop, ast.For) and not _COUNTS.search(ast.unparse(loop.iter))
        return self.is_fed and (is_plain or not is_users(self.body.file))


class Loop:
    """A program's training loop: its variables, and its parts under the names of a Trainer's."""

    def __init__(self, start: Start, model: Any, others: list[Any], loader: Any) -> None:
        self.variables = start.body.variables
        self.start, self.model, self.other_models, self.train_loader = start, model, others, loader
        self.optimizers, self.schedulers = start.events.optimizers, start.events.schedulers
        self.scalers = start.events.made(torch.amp.GradScaler)
        self.optimizer = self.optimizers[-1]
        self.train_dataset = getattr(loader, "dataset", None)
        self.data_collator = getattr(loader, "collate_fn", None)

    def get_train_dataloader(self) -> Any:
        return self.train_loader


@dataclass
class _Moment:
    stack: Stack = field(default_factory=stack)
    subject: Any = None
    """The pass that gave a batch, or the model that was called."""
    batch: Any = None
    has_grad: bool = field(default_factory=torch.is_grad_enabled)


class Search(Listener):
    """Finds the loop. A program whose weights change in any other way is stopped."""

    def __init__(
        self, source: Source, sandbox: Sandbox, park: Callable[[Loop], None], has_trainer: Any
    ) -> None:
        self.events, self._source, self._sandbox = Events(sandbox.here), source, sandbox
        self._park, self._has_trainer = park, has_trainer
        self.events.listener = self
        self._batches: dict[int, _Moment] = {}
        self._calls: dict[Any, _Moment] = {}
        self._weights: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()
        self._passes = self.changes = 0
        note = "in a long evaluation before training, later answers are repeats"
        self._early_scores = Repeats(_SECONDS_FOR_EARLY_SCORES, lambda: sandbox.note(note))
        self._changed_at, self._seconds = time.monotonic(), 0.0

    def next_batch(self, one_pass: Pass) -> Any:
        if one_pass.is_inner or not self.events.optimizers:
            return one_pass.load()
        self._batches.pop(id(one_pass.loader), None)
        moment = self._batches[id(one_pass.loader)] = _Moment(subject=one_pass)
        moment.batch = copied(batch := one_pass.load())
        return batch

    def _score(self, run: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Keep evaluations short. Other calls stay real, as they may make training data."""
        call = functools.partial(run, model, *args, **kwargs)
        if kwargs.get("past_key_values") is not None or not is_evaluating():
            return call()
        return self._early_scores.call(id(model), call, [args, kwargs], False)

    def call(self, run: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._note_weights(model)
        if not torch.is_grad_enabled():
            run = functools.partial(self._score, run)
        if not self.events.optimizers:
            return run(model, *args, **kwargs)
        moment = self._calls[site()] = _Moment(subject=model)
        for frame, _ in moment.stack:
            owner = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
            if isinstance(owner, torch.nn.Module) and self.events.is_a_model(owner):
                moment.subject = owner
        if moment.subject is not model and moment.subject not in self.events.called_forward:
            self.events.called_forward.append(moment.subject)
        cheaply = functools.partial(on_few_rows, run) if moment.has_grad else run
        return cheaply(model, *args, **kwargs)

    def backward(self, run: Callable[[], None], loss: Any, gradient: Any) -> None:
        self._passes += 1
        is_a_trial = self._has_trainer() and self._passes < _TRIAL_STEPS
        if is_a_trial or not self._calls or not (loop := self._loop(stack())):
            run()
            return
        self._park(loop)
        self.events.listener.backward(run, loss, gradient)

    def after_update(self, optimizer: Any) -> None:
        self._note_change()

    def loop_that_raised(self, error: BaseException) -> Loop | None:
        """Return the loop whose first step has raised before its backward pass, if one has."""
        if self._has_trainer() or not self.events.optimizers or not torch.is_grad_enabled():
            return None
        self._calls = {key: call for key, call in self._calls.items() if call.has_grad}
        loop = self._loop(list(traceback.walk_tb(error.__traceback__))[::-1])
        if loop:
            loop.start.raised = self._sandbox.raised(error)
            loop.start.at = loop.start.raised.frames
        return loop

    def _loop(self, now: Stack) -> Loop | None:
        """Return the loop around this moment and a loader's batch, or else a call of a model."""
        batches = [one for one in self._batches.values() if not one.subject.is_over]
        moments = [*batches[::-1], *list(self._calls.values())[::-1]]
        found = ((one, self._source.shared_loop(one.stack, now)) for one in moments)
        moment, body = next(((one, body) for one, body in found if body), (None, None))
        if not moment or not body:
            return None
        own = {key: call for key, call in self._calls.items() if body.holds(call.stack)}
        called = [call.subject for call in sorted(own.values(), key=lambda call: not call.has_grad)]
        held = (value for _, value in reachable(body.variables, ""))
        models = list(dict.fromkeys(called)) or [
            one for one in held if isinstance(one, torch.nn.Module) and self.events.is_a_model(one)
        ]
        if not models:
            return None
        model = max(models, key=functools.partial(self._rank, own))
        for call in self._calls.values():
            if not call.has_grad and not body.holds(call.stack):
                self.events.note_evaluation(call.subject)
        loader = moment.subject.loader if isinstance(moment.subject, Pass) else None
        known = moment.batch, set(own), self._source, self._source.running(now), loader is not None
        start = Start(self.events, body, self._sandbox.here(), *known)
        self._batches, self._calls = {}, {}
        return Loop(start, model, [m for m in called if m is not model], loader)

    def _rank(self, calls: dict[Any, _Moment], model: Any) -> tuple[int, ...]:
        """Rank the models of a step: that which trains comes before a teacher or a reference."""
        groups = (group for one in self.events.optimizers for group in one.param_groups)
        held = {id(p) for group in groups for p in group["params"]}
        has_grad = any(call.has_grad and call.subject is model for call in calls.values())
        trained = sum(p.numel() for p in model.parameters() if id(p) in held)
        return has_grad, trained, sum(p.numel() for p in model.parameters() if p.requires_grad)

    def _note_weights(self, model: Any) -> None:
        if not (total := fingerprint(model)):
            return
        if self._weights.get(model, total) != total:
            self._note_change()
        self._weights[model] = total

    def _note_change(self) -> None:
        now, self.changes = time.monotonic(), self.changes + 1
        self._seconds += min(now - self._changed_at, _LONGEST_STEP) * (self.changes > 1)
        self._changed_at = now
        if self._seconds > _SECONDS_UNFOLLOWED:
            raise NoVerdict(CANNOT_FOLLOW)
