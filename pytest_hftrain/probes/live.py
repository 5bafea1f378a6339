"""Runs the user's own `train()` on chosen batches, and lends out the step that it has set up."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from pytest_hftrain.core.finding import Raised, is_out_of_memory
from pytest_hftrain.probes import noise
from pytest_hftrain.probes.batches import columns_of, copied
from pytest_hftrain.probes.scripting import prepare, script
from pytest_hftrain.probes.splits import train_split
from pytest_hftrain.probes.updates import limit_loss_scale, loss_scale, may_overflow
from pytest_hftrain.setup import internals
from pytest_hftrain.setup.bench import Bench, seeded
from pytest_hftrain.setup.patches import Patches
from pytest_hftrain.tasks.detect import scores_of

T = TypeVar("T")


class Stop(BaseException):
    """Leaves the user's code from the inside. `except Exception` does not catch it."""


@dataclass
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    with_grad: bool
    output: Any = None


@dataclass
class Pass:
    """One trip through the trainer's step."""

    batch: dict[str, torch.Tensor]
    loss: Any = None
    logged: Any = None
    """What the step returned: its share of the loss that the log would show."""
    calls: list[Call] = field(default_factory=list)

    @property
    def call(self) -> Call | None:
        """The model's call that trains; others are a teacher's or a reference's."""
        return next((call for call in self.calls if call.with_grad), None) or next(
            iter(self.calls), None
        )

    @property
    def scores(self) -> torch.Tensor | None:
        return scores_of(self.call.output) if self.call else None


class Live:
    """A trainer at the moment of its first step: wrapped, patched and with its callbacks begun."""

    def __init__(self, trainer: Any, wrapped: Any, step: Callable[..., Any]) -> None:
        self.trainer, self.model = trainer, trainer.model
        self._wrapped, self._step = wrapped, step
        self.last: Pass | None = None
        """The latest pass, also where it raised."""

    @property
    def last_loss(self) -> float:
        assert self.last
        return float(self.last.logged.float().mean())

    def forward(self, batch: Any) -> Pass:
        """Run the step up to its backward pass."""
        return self.update([batch], backward=False)[0]

    def update(self, batches: Sequence[Any], backward: bool = True) -> list[Pass]:
        """Accumulate the gradients of one update, as the training loop would."""
        moved = [internals.prepare_inputs(self.trainer, copied(batch)) for batch in batches]
        extra = internals.step_arguments(self.trainer, moved)
        return [self._one_pass(batch, extra, backward) for batch in moved]

    def finite_update(self, batches: Sequence[Any]) -> list[Pass]:
        """Take one update's gradients afresh, lowering the loss scale while they overflow."""
        while True:
            self.model.zero_grad()
            with seeded():
                trips = self.update(batches)
            if not may_overflow(self.trainer) or not self._has_overflowed(trips):
                return trips
            del trips
            limit_loss_scale(self.trainer, loss_scale(self.trainer) / 2)

    def _has_overflowed(self, trips: Sequence[Pass]) -> bool:
        gradients = (p.grad.to_dense() for p in self.model.parameters() if p.grad is not None)
        has_loss = all(trip.loss is not None and trip.loss.isfinite().all() for trip in trips)
        return has_loss and not all(gradient.isfinite().all() for gradient in gradients)

    def bare_update(self, batch: Any) -> None:
        """Run the step unwatched, so that it holds no more memory than in the real run."""
        moved = internals.prepare_inputs(self.trainer, copied(batch))
        self._step(self._wrapped, moved, *internals.step_arguments(self.trainer, [moved]))

    def _one_pass(self, batch: Any, extra: tuple[Any, ...], backward: bool) -> Pass:
        self.last = trip = Pass(columns_of(batch))
        open_calls: list[Call] = []

        def entering(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            open_calls.append(Call(args, dict(kwargs), torch.is_grad_enabled()))
            trip.calls.append(open_calls[-1])

        def leaving(_: Any, args: Any, output: Any) -> None:
            open_calls.pop().output = output

        def compute_loss(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            trip.loss = result[0] if isinstance(result, tuple) else result
            return result

        def on_backward(original: Callable[..., Any], loss: Any, /, *args: Any, **kw: Any) -> Any:
            trip.loss = loss if trip.loss is None else trip.loss
            if not backward:
                raise Stop
            return original(loss, *args, **kw)

        with Patches() as patches, contextlib.suppress(Stop):
            before = self.model.register_forward_pre_hook(entering, with_kwargs=True)
            patches.callback(before.remove)
            patches.callback(self.model.register_forward_hook(leaving).remove)
            patches.around(self.trainer, "compute_loss", compute_loss)
            patches.around(torch.autograd, "backward", on_backward)
            trip.logged = self._step(self._wrapped, batch, *extra)
        return trip

    def step_optimizer(self, rates: Sequence[float] = ()) -> bool:
        """Clip and apply the gradients. Return False where a loss scaler skipped the step."""
        trainer, scale = self.trainer, loss_scale(self.trainer)
        for group, rate in zip(trainer.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        trainer.accelerator.sync_gradients = True
        limit = trainer.args.max_grad_norm or torch.inf
        trainer.accelerator.clip_grad_norm_(self.model.parameters(), limit)
        trainer.optimizer.step()
        self.model.zero_grad()
        return loss_scale(trainer) >= scale

    def scores(self, trip: Pass, without: Sequence[str] = ("labels",)) -> torch.Tensor | None:
        """Return a pass's scores. Where its loss is fused, the model is asked for them anew."""
        if trip.scores is not None or trip.call is None:
            return trip.scores
        inputs = {k: v for k, v in trip.call.kwargs.items() if k in trip.batch and k not in without}
        try:
            with torch.no_grad():
                return scores_of(self.model(*trip.call.args, **inputs))
        except (TypeError, ValueError, AttributeError, RuntimeError, IndexError, KeyError) as error:
            if is_out_of_memory(error):
                raise
            return None  # this model cannot run without its targets

    def scores_for(self, batch: Any) -> torch.Tensor | None:
        with seeded():
            scores = self.scores(self.forward(batch))
        return None if scores is None else scores.detach().float()

    def silence_noise(self, evaluating: bool = False) -> None:
        noise.silence(self.trainer, evaluating)


def inside_training(bench: Bench, batch: Any, work: Callable[[Live], T]) -> T:
    """Return what `work` finds at the first step of `train()`. What it raises is a gap."""
    found = attempt_in_training(bench, batch, work)
    if isinstance(found, Raised):
        raise bench.gap(found)
    return found


def attempt_in_training(bench: Bench, batch: Any, work: Callable[[Live], T]) -> T | Raised:
    """Call `work` in place of the first step of `train()`, and rewind afterwards.

    Where `train()` raises before any step, which the rehearsal reports, `work` gets the trainer
    as far as it had come. Without a batch, the trainer's own loader stays in place.
    """
    split = train_split(bench)
    outcome: list[T | Raised] = []
    with bench.borrowed() as trainer:
        step = trainer.training_step

        def instead(wrapped: Any, *_: Any, **__: Any) -> None:
            with seeded():
                outcome.append(bench.attempt(lambda: work(Live(trainer, wrapped, step))))
            raise Stop

        prepare(bench, trainer)
        if batch is not None:
            script(bench, trainer, split, [[batch]])
        trainer.training_step = instead
        with contextlib.suppress(Stop):
            bench.attempt(trainer.train)
            instead(trainer.model)
    return outcome[0]


def replaced(batch: Any, changes: Mapping[str, torch.Tensor]) -> Any:
    """Return a copy of `batch` with these columns, by their dotted names."""
    twin = copied(batch)
    for name, values in changes.items():
        holder, (*parents, last) = twin, [name] if name in twin else name.split(".")
        for parent in parents:
            holder = holder[parent if isinstance(holder, Mapping) else int(parent)]
        holder[last if isinstance(holder, Mapping) else int(last)] = values
    return twin
