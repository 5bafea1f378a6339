"""What the loss rewards: the right answers, each in its own row, or something else."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from pytest_hftrain.data import examples
from pytest_hftrain.data.splits import train_split
from pytest_hftrain.probes.model import weighting
from pytest_hftrain.probes.model.score_override import ScoreOverride
from pytest_hftrain.sampling import small_batches
from pytest_hftrain.setup.under_test import Setup, probe
from pytest_hftrain.step import trace
from pytest_hftrain.step.comparing import rounding
from pytest_hftrain.step.index_guard import last_operation
from pytest_hftrain.step.live import (
    Call,
    LiveStep,
    Pass,
    gradient_excerpt,
    inside_training,
    present_gradient_excerpt,
)
from pytest_hftrain.tasks import sides
from pytest_hftrain.tasks.detect import scores_of
from pytest_hftrain.tasks.task import IGNORE, Columns, MultiLabel, Regression, Span, Task
from pytest_hftrain.util.batches import columns_of, replaced
from pytest_hftrain.util.patches import Patches
from pytest_hftrain.util.seeds import seeded

_WIDTH = 24
_MARGIN = 4.0


@dataclass
class Objective:
    """The loss under right and wrong answers, as far as each could be measured."""

    right: float | None = None
    """The loss where the scores give the batch's own targets."""
    wrong: float | None = None
    """The same scores against targets that are all wrong."""
    shuffled: float | None = None
    """The same scores against the same targets, each moved to its neighbour's place."""
    alignment: float | None = None
    """Where scores cannot be swapped: the cosine between the loss's gradient and our own loss's."""
    start: float | None = None
    """Our own loss, of the model as it is."""
    reference_gap: float | None = None
    """The mean distance, in nats a token, from a reference model that the loss consults."""
    reference_noise: float = 0.0
    bends_the_mean: bool = False


@probe("trying the loss on right and wrong answers")
def objective(setup: Setup) -> Objective:
    task, found = trace.task(setup), Objective()
    batch = small_batches.batch_of(
        setup, small_batches.rows(setup, small_batches.row_count(setup)), _WIDTH
    )
    inside_training(setup, batch, functools.partial(_examine, task, batch, found))
    return found


def _examine(task: Task, batch: Any, found: Objective, live: LiveStep) -> None:
    live.silence_noise()
    references = _note_references(live)
    with seeded():
        first = live.forward(batch)
    _compare_with_reference(task, batch, first, references, live, found)
    if first.scores is not None and task.targets:
        scores = first.scores.detach().float()
        own = _own_loss(task, scores, first.batch)
        found.start = None if own is None else float(own)
        swap = ScoreOverride(live, batch, first, isinstance(task, Span))
        if swap.is_possible:
            _swap_scores(task, batch, first, swap, found)
    if found.right is None or found.right == found.wrong:
        _compare_gradients(task, batch, first, live, found)


def _swap_scores(
    task: Task, batch: Any, first: Pass, swap: ScoreOverride, found: Objective
) -> None:
    """Take the loss of perfect scores against right, wrong and shuffled targets.

    The scores stay and the targets change, so that terms of the loss without targets cancel.
    """
    assert first.scores is not None
    scores = first.scores.detach().float()
    margin = _MARGIN + (task.chance_loss() or 0) * task.picks_class
    perfect = task.perfect(scores, first.batch, margin)
    if perfect is None:
        return
    perfect = as_the_model_gives(perfect, last_operation(first.scores))
    columns = columns_of(batch)

    def loss_with(change: Any) -> float:
        return swap.loss(
            replaced(batch, {name: change(columns[name]) for name in task.target_columns}), perfect
        )

    found.right = swap.loss(batch, perfect)
    if isinstance(task, Regression):  # the loss may rescale the targets, so only far off is wrong
        far = 100 * (1 + float(perfect.abs().max()))
        found.wrong = max(swap.loss(batch, perfect + side * far) for side in (-1, 1))
    else:
        classes = scores.shape[1 if task.one_class_per_pixel else -1]
        found.wrong = loss_with(functools.partial(_spoiled, task, classes))
    if not isinstance(task, Span) and not last_operation(first.scores):
        found.bends_the_mean = weighting.bends_the_mean(task, batch, scores, swap)
    targets = columns[task.targets]
    if not torch.equal(targets, _rolled(task, targets)):
        found.shuffled = loss_with(functools.partial(_rolled, task))


def as_the_model_gives(logits: torch.Tensor, squashing: str) -> torch.Tensor:
    """Return logits after the activation that the model's own scores come out of."""
    squash = {"softmax": F.softmax, "log_softmax": F.log_softmax}.get(squashing)
    return squash(logits, -1) if squash else logits.sigmoid() if squashing == "sigmoid" else logits


def _spoiled(task: Task, classes: int, targets: torch.Tensor) -> torch.Tensor:
    if isinstance(task, MultiLabel):
        return torch.where(targets >= 0, 1 - targets, targets)
    if targets.is_floating_point() and targets.shape[-1] == classes:
        return targets.roll(1, -1)
    return torch.where((targets >= 0) & (targets != task.ignore), (targets + 1) % classes, targets)


def _rolled(task: Task, targets: torch.Tensor) -> torch.Tensor:
    if targets.is_floating_point() or not task.picks_class:
        return targets.roll(1, 0)
    counted = (targets >= 0) & (targets != task.ignore)
    return targets.masked_scatter(counted, targets[counted].roll(1))


def _token_log_likelihood(scores: torch.Tensor, batch: Columns, task: Task) -> torch.Tensor:
    width = min(scores.shape[1], batch[task.tokens].shape[1])  # a prompt's scores may be left out
    ids, answers = (batch[name][:, 1 - width :] for name in (task.tokens, task.answers))
    return -F.cross_entropy(scores[:, -width:-1].float().mT, ids, reduction="none") * answers


def _own_loss(task: Task, scores: torch.Tensor, batch: Columns) -> torch.Tensor | None:
    if task.answers or task.compares_pairs:
        merit = (
            _token_log_likelihood(scores, batch, task).sum(1) if task.answers else scores.flatten()
        )
        if task.compares_pairs:
            return (merit.chunk(2)[1] - merit.chunk(2)[0]).mean()
        return -(merit * (batch["label"].float() * 2 - 1)).mean() if "label" in batch else None
    if not task.picks_class:
        return None
    targets = task.aligned(scores, batch)
    targets = targets.masked_fill((targets < 0) | (targets == task.ignore), IGNORE)
    return F.cross_entropy(scores.float().flatten(0, -2), targets.flatten())


def _compare_gradients(
    task: Task, batch: Any, first: Pass, live: LiveStep, found: Objective
) -> None:
    has_own_loss = task.answers or task.compares_pairs or task.picks_class
    if first.call is None or not has_own_loss or (first.scores is not None and task.targets):
        return
    theirs = gradient_excerpt(live, [batch])
    live.model.zero_grad()
    names = {*first.batch, "input_ids", "attention_mask"} - {"labels"}
    inputs = {k: v for k, v in first.call.kwargs.items() if k in names}
    scores = scores_of(live.model(*first.call.args, **inputs))
    own = None if scores is None else _own_loss(task, scores, first.batch)
    if own is None:
        return
    own.backward()
    found.start = float(own.detach()) if task.targets else None
    ours = present_gradient_excerpt(live)
    if theirs.norm() > 0 and ours.norm() > 0:
        found.alignment = float(theirs @ ours / (theirs.norm() * ours.norm()))


def _note_references(live: LiveStep) -> list[Call]:
    outputs: list[Call] = []
    reference = live.training.reference
    if isinstance(reference, torch.nn.Module):
        reference.register_forward_hook(
            lambda _, args, kwargs, output: outputs.append(Call(args, kwargs, False, output)),
            with_kwargs=True,
        )
    return outputs


def _compare_with_reference(
    task: Task, batch: Any, first: Pass, references: list[Call], live: LiveStep, found: Objective
) -> None:
    """Measure how far the policy starts from its reference.

    A reference is another model, or the same one without its adapter, run without gradients.
    """
    if not task.answers or first.call is None:
        return
    ids = first.batch[task.tokens]
    passes = references + [call for call in first.calls if not call.with_grad]
    given = ((c.kwargs.get("input_ids", next(iter(c.args), None)), c.output) for c in passes)
    others = [
        output
        for read, output in given
        if isinstance(read, torch.Tensor)
        and (torch.equal(read, ids) or sides.is_given(read, first.batch))
    ]

    def per_token(output: Any) -> torch.Tensor | None:
        scores = scores_of(output)
        fused = getattr(output, "log_probs", None)
        return fused if scores is None else _token_log_likelihood(scores, first.batch, task)

    policy, reference = per_token(first.call.output), per_token(others[-1]) if others else None
    if policy is None or reference is None:
        return

    def apart(one: Any, other: Any) -> float:
        tokens = first.batch[task.answers].sum().clamp(min=1)
        return float((one.detach() - other.detach()).abs().sum() / tokens)

    def again() -> Any:
        with seeded():
            call = live.forward(batch).call
        return call and per_token(call.output)

    found.reference_gap = apart(policy, reference)
    if found.reference_gap:
        found.reference_noise = rounding(live.model, again, policy, apart)


@probe("trying the settings that are zero")
def zero_factors(setup: Setup) -> list[str]:
    """Return the trainer's own settings of 0 that give a gradient when they are not."""
    batch = small_batches.first_batch(setup)

    def run(live: LiveStep) -> list[str]:
        found = []
        for name, value in list(vars(live.training.source).items()):
            if (
                type(value) in (int, float)
                and value == 0
                and not name.startswith(("_", "current_"))
            ):
                with Patches() as patches, contextlib.suppress(Exception):
                    patches.set(live.training.source, name, 0.5)
                    found += [name] if gradient_excerpt(live, [batch]).any() else []
        return found

    return inside_training(setup, batch, run)


def has_sides(setup: Setup) -> bool:
    """Return whether the loss may be meant to push some rows away, as in unlearning.

    Such rows are a second batch within the batch, or have a sign that the model is not given.
    """
    traced, found = trace.trace(setup), examples.sampled(setup, train_split(setup))
    given = {*(traced.received or found[0].columns), *traced.task.target_columns, "label"}
    for name, first in found[0].columns.items():
        values = (
            {e.columns[name].item() for e in found if name in e.columns}
            if first.size == 1
            else set()
        )
        if name not in given and len(values) == 2 and min(values) <= 0:
            return True
    return len({table.column for table in traced.tables if table.rows == traced.task.classes}) > 1
