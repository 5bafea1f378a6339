"""Whether a row's scores depend on what should not matter to them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pytest_hftrain.core.finding import CannotJudge, Raised
from pytest_hftrain.data import examples
from pytest_hftrain.data.splits import Split, train_split
from pytest_hftrain.probes.batch import padding
from pytest_hftrain.sampling import sequences, small_batches
from pytest_hftrain.setup.under_test import Setup, probe
from pytest_hftrain.step import trace
from pytest_hftrain.step.comparing import Effect, compare, difference
from pytest_hftrain.step.index_guard import KernelGuard
from pytest_hftrain.step.live import LiveStep, inside_training
from pytest_hftrain.tasks.task import NextToken, Task
from pytest_hftrain.util.batches import columns_of, replaced


def _scores(live: LiveStep, batch: Any) -> torch.Tensor:
    if (scores := live.scores_for(batch)) is None:
        raise CannotJudge("The model gives no scores that could be compared.")
    return scores


def _without(batch: Any, task: Task, kept: torch.Tensor) -> Any:
    """Return the batch with only these places of every per-token column."""
    columns = columns_of(batch)
    shape = columns[task.tokens].shape
    along = {
        n: t
        for n, t in columns.items()
        if t.shape == shape and (task.per_token or (n != task.targets and "decoder" not in n))
    }
    return replaced(batch, {name: tensor[..., kept] for name, tensor in along.items()})


def _is_rebuilt(setup: Setup, batch: Any) -> bool:
    """Return whether the loss joins the tokens with others, so that their places are not known."""
    traced, texts = trace.trace(setup), [n for n in columns_of(batch) if "input_ids" in n]
    return len(texts) > 1 and traced.task.tokens not in (traced.received or ())


@probe("running a row with and without its padding")
def padding_effect(setup: Setup, split: Split, rows: tuple[int, ...], index: int) -> Effect | None:
    """Compare sequence `index` of the batch with itself unpadded. None if it has no padding."""
    task = trace.task(setup)
    batch = small_batches.at_a_size_that_runs(setup, split, rows)
    if (
        not isinstance(batch, Mapping)
        or _is_rebuilt(setup, batch)
        or columns_of(batch)[task.tokens].ndim != 2
        or len(task.target_columns) == 2
    ):
        return None
    kept = torch.from_numpy(~padding.padding_of(setup, split, examples.example_of(0, batch), index))
    if kept.all():
        return None

    def apart(bare: torch.Tensor, padded: torch.Tensor) -> float:
        if len(padded) != padded.numel() == bare.numel() == len(columns_of(batch)[task.tokens]):
            # The model has paired the sequences in its own order. This one's score must stay.
            return float((bare - padded).abs().min() / bare.abs().max())
        if index >= min(len(bare), len(padded)):
            raise CannotJudge("The model's scores are not one for each row.")
        padded, bare = padded[index], bare[index]
        if padded.shape != bare.shape:
            padded, bare = padded[-len(kept) :][kept.to(padded.device)], bare[-int(kept.sum()) :]
        return difference(bare, padded)

    def run(live: LiveStep) -> Effect:
        live.silence_noise(evaluating=True)
        bare = functools.partial(_scores, live, _without(batch, task, kept))
        with KernelGuard(forgiving=True):
            return compare(live, bare, lambda: _scores(live, batch), apart)

    return inside_training(setup, batch, run)


@probe("changing the model's pad id")
def reads_pad_id(setup: Setup) -> bool:
    """Return whether the scores of a padded batch depend on `config.pad_token_id`."""
    split = train_split(setup)
    ordered = examples.by_size(setup, split)
    batch = setup.attempt(
        lambda: split.batch([ordered[0].row, ordered[-1].row][: split.batch_size])
    )
    pad = min(padding.pad_ids(setup, split))
    if isinstance(batch, Raised) or trace.task(setup).predicts_tokens:
        return False

    def run(live: LiveStep) -> bool:
        live.silence_noise()
        with KernelGuard(forgiving=True):
            before = live.scores_for(batch)
            live.model.config.pad_token_id = pad
            after = live.scores_for(batch)
        return before is not None and after is not None and not torch.equal(before, after)

    return inside_training(setup, batch, run)


@probe("choosing a row with padding")
def padded_rows(setup: Setup) -> tuple[int, ...] | None:
    """Return a short row, with a batch-mate that is a little longer if that is what pads it."""
    split, task = train_split(setup), trace.task(setup)
    ordered = [e for e in examples.by_size(setup, split) if task.tokens in e.columns]
    ordered = ordered[len(ordered) // 10 :]
    if not ordered:
        return None
    if padding.padding_of(setup, split, ordered[0], 0).any():
        return (ordered[0].row,)
    width = ordered[0].shapes[task.tokens][-1]
    longer = [e for e in ordered if e.shapes[task.tokens][-1] > width]
    mate = next(
        (e for e in longer if e.shapes[task.tokens][-1] >= width + 8),
        longer[-1] if longer else None,
    )
    return (ordered[0].row, mate.row) if mate and split.batch_size > 1 else None


def _effect(
    setup: Setup, batch: Any, changed: Any, part: Callable[[torch.Tensor], torch.Tensor]
) -> Effect | None:
    def run(live: LiveStep) -> Effect | None:
        live.silence_noise(evaluating=True)
        return compare(
            live,
            lambda: part(_scores(live, batch)),
            lambda: part(_scores(live, changed)),
            difference,
        )

    return inside_training(setup, batch, run)


@probe("changing a row's batch-mates")
def mate_effect(setup: Setup) -> Effect | None:
    """Put copies of the last row in place of the others."""
    task, count = trace.task(setup), small_batches.row_count(setup)
    batch = small_batches.batch_of(setup, small_batches.rows(setup, count))
    columns = columns_of(batch)
    if (
        count < 2
        or not task.targets
        or not task.is_known
        or any(t.shape[:1] != (count,) for t in columns.values())
    ):
        return None
    if columns[task.targets].flatten().tolist() == list(range(count)) and task.classes == count:
        return None  # the other rows are the classes
    copies = {name: tensor[-1:].expand_as(tensor).clone() for name, tensor in columns.items()}
    return _effect(setup, batch, replaced(batch, copies), lambda scores: scores[-1])


def _other_tokens(batch: Any, task: Task, places: slice) -> Any:
    ids = columns_of(batch)[task.tokens].clone()
    ids[0, places] = (
        ids[0, places].flip(0)
        if len(ids[0, places].unique()) > 2
        else (ids[0, places] + 1) % max(int(ids.max()), 2)
    )
    return replaced(batch, {task.tokens: ids})


@probe("changing a row's later tokens")
def future_effect(setup: Setup) -> Effect | None:
    """Return how far later tokens change the scores of targets. A prompt may look ahead."""
    task = trace.task(setup)
    if not isinstance(task, NextToken) or not task.tokens:
        return None
    batch = small_batches.batch_of(
        setup, small_batches.rows(setup, small_batches.row_count(setup, 1))
    )
    labels = columns_of(batch)[task.targets][0]
    places = (labels[task.shift :] >= 0).nonzero().flatten()
    if len(places) < 2:
        return None
    earlier = places[: (len(places) + 1) // 2]
    changed = _other_tokens(batch, task, slice(int(earlier[-1]) + 1, int(places[-1]) + 2))
    return _effect(setup, batch, changed, lambda scores: scores[0, -len(labels) :][earlier])


@probe("changing one of two packed examples")
def neighbour_effect(setup: Setup) -> Effect | None:
    """Return how far one packed example changes the scores of the next.

    Examples are packed where positions restart in a row, or a collator joins rows into one.
    """
    task, split = trace.task(setup), train_split(setup)
    if not isinstance(task, NextToken) or not task.tokens:
        return None
    rows = small_batches.rows(setup, min(split.batch_size, 2))
    batch = small_batches.batch_of(setup, rows, None)
    columns = columns_of(batch)
    width = columns[task.tokens].shape[-1]
    starts = (
        (columns["position_ids"][0] == 0).nonzero().flatten().tolist()
        if "position_ids" in columns
        else []
    )
    if len(starts) > 1 and starts[1] > 1:
        boundary = starts[1]
    elif len(columns[task.tokens]) < len(rows) and not sequences.are_blocks(
        sequences.sampled(setup, split)
    ):
        boundary = examples.sampled_row(setup, split, rows[0]).shapes[task.tokens][-1]
    else:
        return None
    real = (
        columns[task.mask][0].bool()
        if task.mask and columns[task.mask].ndim == 2
        else torch.ones(width, dtype=torch.bool)
    )
    real[:boundary] = False
    if not real.any():
        return None
    changed = _other_tokens(batch, task, slice(1, boundary - 1))
    return _effect(setup, batch, changed, lambda scores: scores[0, -width:][real])


def has_own_code(setup: Setup) -> bool:
    """Return whether the user wrote any of the model. Some stock ones mix padding in by design."""
    kinds = {type(module).__module__.partition(".")[0] for module in setup.training.model.modules()}
    return not kinds <= {"torch", "transformers", "peft", "bitsandbytes"}
