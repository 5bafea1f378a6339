"""Runs the user's own `train()` on chosen batches, and lends out the step that it has set up."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch

from pytest_hftrain.compat import huggingface
from pytest_hftrain.core.finding import Raised, is_out_of_memory
from pytest_hftrain.data.splits import train_split
from pytest_hftrain.setup.under_test import Setup
from pytest_hftrain.step import kept_scores, noise
from pytest_hftrain.step.updates import excerpt
from pytest_hftrain.tasks.detect import scores_of
from pytest_hftrain.tasks.sides import with_pairs
from pytest_hftrain.training.interface import Run, Step, Training
from pytest_hftrain.util.batches import columns_of, copied
from pytest_hftrain.util.patches import Patches
from pytest_hftrain.util.seeds import seeded

T = TypeVar("T")
Until = Literal["call", "loss", "gradient"]


class Stop(BaseException):
    """Leaves the user's code from the inside. `except Exception` does not catch it."""


@dataclass
class Call:
    """One call of the model."""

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


class LiveStep:
    """A trainer at the moment of its first step: wrapped, patched and with its callbacks begun."""

    def __init__(self, training: Training, step: Step) -> None:
        self.training, self.model = training, training.model
        self._step = step
        self.last: Pass | None = None
        """The latest pass, also where it raised."""
        self._is_fused = False

    @property
    def last_loss(self) -> float:
        assert self.last
        return float(self.last.logged.float().mean())

    def forward(self, batch: Any) -> Pass:
        """Run the step up to its backward pass."""
        return self.update([batch], "loss")[0]

    def update(self, batches: Sequence[Any], until: Until = "gradient") -> list[Pass]:
        """Accumulate the gradients of one update, as the training loop would."""
        moved = [self.training.to_device(copied(batch)) for batch in batches]
        step = self._step(moved)
        return [self._one_pass(batch, step, until) for batch in moved]

    def finite_update(self, batches: Sequence[Any]) -> list[Pass]:
        """Take one update's gradients afresh, lowering the loss scale while they overflow."""
        while True:
            self.model.zero_grad()
            with seeded():
                passes = self.update(batches)
            if not self.training.may_overflow or not self._has_overflowed(passes):
                return passes
            del passes
            self.training.limit_loss_scale(self.training.loss_scale / 2)

    def _has_overflowed(self, passes: Sequence[Pass]) -> bool:
        gradients = (p.grad.to_dense() for p in self.model.parameters() if p.grad is not None)
        has_loss = all(
            one_pass.loss is not None and one_pass.loss.isfinite().all() for one_pass in passes
        )
        return has_loss and not all(gradient.isfinite().all() for gradient in gradients)

    def bare_update(self, batch: Any) -> None:
        """Run the step unwatched, so that it holds no more memory than in the real run."""
        moved = self.training.to_device(copied(batch))
        self._step([moved])(moved)

    def _one_pass(self, batch: Any, step: Callable[[Any], Any], until: Until) -> Pass:
        self.last = one_pass = Pass(with_pairs(columns_of(batch)))
        open_calls: list[tuple[Call, torch.Tensor | None]] = []

        def entering(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            kwargs, kept = kept_scores.widened(kwargs, one_pass.batch)
            one_pass.calls.append(Call(args, dict(kwargs), torch.is_grad_enabled()))
            if until == "call" and torch.is_grad_enabled():
                raise Stop
            open_calls.append((one_pass.calls[-1], kept))
            return args, kwargs

        def leaving(_: Any, args: Any, output: Any) -> Any:
            call, kept = open_calls.pop()
            call.output = output
            return kept_scores.narrowed(output, kept)

        def compute_loss(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            one_pass.loss = result[0] if isinstance(result, tuple) else result
            return result

        def on_backward(original: Callable[..., Any], loss: Any, /, *args: Any, **kw: Any) -> Any:
            one_pass.loss = loss if one_pass.loss is None else one_pass.loss
            if until != "gradient":
                raise Stop
            return original(loss, *args, **kw)

        with Patches() as patches, contextlib.suppress(Stop):
            before = self.model.register_forward_pre_hook(entering, with_kwargs=True)
            patches.callback(before.remove)
            patches.callback(self.model.register_forward_hook(leaving).remove)
            self.training.around(patches, "loss", compute_loss)
            patches.around(torch.autograd, "backward", on_backward)
            one_pass.logged = step(batch)
        return one_pass

    def step_optimizer(self, rates: Sequence[float] = ()) -> bool:
        """Clip and apply the gradients. Return False where a loss scaler skipped the step."""
        training, scale = self.training, self.training.loss_scale
        for group, rate in zip(training.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        training.clip_gradients()
        training.optimizer.step()
        self.model.zero_grad()
        return training.loss_scale >= scale

    def scores(self, one_pass: Pass, without: Sequence[str] = ("labels",)) -> torch.Tensor | None:
        """Return a pass's scores. Where its loss is fused, the model is asked for them anew."""
        if one_pass.scores is not None or one_pass.call is None:
            return one_pass.scores
        inputs = {
            k: v
            for k, v in one_pass.call.kwargs.items()
            if k in one_pass.batch and k not in without
        }
        try:
            with torch.no_grad():
                return scores_of(self.model(*one_pass.call.args, **inputs))
        except (TypeError, ValueError, AttributeError, RuntimeError, IndexError, KeyError) as error:
            if is_out_of_memory(error):
                raise
            return None  # this model cannot run without its targets

    def scores_for(self, batch: Any) -> torch.Tensor | None:
        with seeded():
            # Of a pass with a fused loss, only the arguments of its call are of use.
            one_pass = self.update([batch], "call" if self._is_fused else "loss")[0]
            self._is_fused = one_pass.scores is None
            scores = self.scores(one_pass)
        return None if scores is None else scores.detach().float()

    def without_checkpointing(self) -> Patches:
        patches = Patches()
        for module, flag in huggingface.checkpointing_switches(self.model):
            patches.item(vars(module), flag, False)
        return patches

    def silence_noise(self, evaluating: bool = False) -> None:
        noise.silence(self.training, evaluating)


def inside_training(setup: Setup, batch: Any, work: Callable[[LiveStep], T]) -> T:
    """Return what `work` finds at the first step of `train()`. What it raises is a gap."""
    found = attempt_in_training(setup, batch, work)
    if isinstance(found, Raised):
        raise setup.gap(found)
    return found


def attempt_in_training(setup: Setup, batch: Any, work: Callable[[LiveStep], T]) -> T | Raised:
    """Call `work` in place of the first step of `train()`, and rewind afterwards.

    Where `train()` raises before any step, which the rehearsal reports, `work` gets the trainer
    as far as it had come. Without a batch, the trainer's own loader stays in place.
    """
    train_split(setup)  # its loader gives the length of an epoch
    outcome: list[T | Raised] = []
    with setup.borrowed() as training:

        def instead(step: Step) -> None:
            with seeded():
                outcome.append(setup.attempt(lambda: work(LiveStep(training, step))))
            raise Stop

        outside_a_run = training.intercept_step(instead)
        with contextlib.suppress(Stop):
            setup.attempt(lambda: training.run_steps(Run([] if batch is None else [[batch]])))
            instead(outside_a_run)
    return outcome[0]


def gradient_excerpt(live: LiveStep, batches: Sequence[Any]) -> torch.Tensor:
    """Take one update's gradient, and return a sample of it: to compare, not to take norms of."""
    live.finite_update(batches)
    return present_gradient_excerpt(live)


def present_gradient_excerpt(live: LiveStep) -> torch.Tensor:
    """Return a sample of each trained weight's unscaled gradient, as one vector."""
    trained = [p for p in live.model.parameters() if p.requires_grad]
    parts = [excerpt(p).zero_() if p.grad is None else excerpt(p.grad.to_dense()) for p in trained]
    return torch.cat(parts).double() / live.training.loss_scale
