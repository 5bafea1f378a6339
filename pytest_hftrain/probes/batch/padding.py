"""Finds the padding in batches, and whether it is attended or supervised."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from pytest_hftrain.core.finding import CannotJudge, Raised
from pytest_hftrain.data import examples
from pytest_hftrain.data.examples import Example
from pytest_hftrain.data.ragged import Array
from pytest_hftrain.data.splits import Split, train_split
from pytest_hftrain.probes.batch import collation, preservation
from pytest_hftrain.probes.batch.collation import Search
from pytest_hftrain.sampling import small_batches, tokenizing
from pytest_hftrain.sampling.sequences import Tokens, sequences_of
from pytest_hftrain.setup.under_test import Setup, probe
from pytest_hftrain.step import trace
from pytest_hftrain.step.index_guard import KernelGuard
from pytest_hftrain.step.live import LiveStep, inside_training
from pytest_hftrain.tasks.task import IGNORE
from pytest_hftrain.util.batches import columns_of, replaced
from pytest_hftrain.util.seeds import seeded

Fault = Literal["supervised", "attended", "hidden"]


@dataclass(frozen=True)
class Misuse:
    """The places in one sequence where padding is supervised or attended, or text is hidden."""

    index: int
    """Which of the batch's sequences it is."""
    places: Array
    of: int
    on_the_left: bool = False


@probe("looking for the id that pads")
def pad_ids(setup: Setup, split: Split) -> set[int]:
    """Return the ids that were seen to pad: where the mask is off, or added by the collator."""
    task, mixed = trace.task(setup), examples.mixed_rows(setup, split)
    ordered = examples.by_size(setup, split)
    if not ordered or task.tokens not in ordered[0].columns:
        return set()
    shortest = next(sequences_of(ordered[0], task))
    found = shortest.ids[~shortest.real]
    if mixed is not None and len(mixed.columns[task.tokens]) == 2 * len(
        ordered[0].columns[task.tokens]
    ):
        padded = next(sequences_of(mixed, task)).ids
        extra = len(padded) - len(shortest.ids)
        for own, added in (
            (padded[: len(shortest.ids)], padded[len(shortest.ids) :]),
            (padded[extra:], padded[:extra]),
        ):
            if extra > 0 and np.mean(own == shortest.ids) > 0.5:
                found = added
                break
    return {int(found[0])} if len(set(found.tolist())) == 1 else set()


def _edge_runs(values: Array, pads: set[int], shared: set[int]) -> Array:
    """Flag the runs of a pad id at either end. If it also ends or starts texts, one is real."""
    flags = np.zeros(len(values), bool)
    for pad in pads:
        other = np.flatnonzero(values != pad)
        if len(other):
            real = pad in shared
            flags[: max(other[0] - real, 0)] = True
            flags[other[-1] + 1 + real :] = True
    return flags


def _pads(setup: Setup, split: Split) -> tuple[set[int], set[int]]:
    """Return the ids that pad, and those that start or end a text."""
    tokenizer = tokenizing.tokenizer(setup)
    stated = {getattr(tokenizer, "pad_token_id", trace.trace(setup).pad_id)}
    shared = {*tokenizing.stop_ids(setup), getattr(tokenizer, "bos_token_id", None)}
    return {i for i in pad_ids(setup, split) | stated if i is not None}, {
        i for i in shared if i is not None
    }


def padding_of(setup: Setup, split: Split, batch: Example, index: int) -> Array:
    """Flag the padding of one sequence, whatever its mask says."""
    tokens = list(sequences_of(batch, trace.task(setup)))[index]
    flags: Array = _edge_runs(tokens.ids, *_pads(setup, split)) | ~tokens.real
    return flags


def _misuse(setup: Setup, split: Split, fault: Fault, rows: list[int]) -> Misuse | None:
    task, batch = trace.task(setup), preservation.collated(setup, split, rows)
    if batch is None:
        return None
    pads, shared = _pads(setup, split)
    for index, tokens in enumerate(
        sequences_of(batch, task) if task.tokens in batch.columns else ()
    ):
        places, of = _places(
            fault, tokens, _edge_runs(tokens.ids, pads, shared), task.per_token, pads
        )
        if len(places):
            return Misuse(index, places, of, bool(places[0] == 0))
    if fault == "supervised" and task.predicts_tokens and not task.per_token:
        for index, labels in enumerate(np.atleast_2d(batch.columns.get(task.targets, []))):
            counted = (labels != IGNORE) & (labels != task.ignore)
            fillers = pads | shared if task.writes_text else pads  # CTC has no start or stop
            places = np.flatnonzero(_edge_runs(labels, fillers, shared) & counted)
            if len(places) and places[0] > 0:
                return Misuse(index, places, int(counted.sum()))
    return None


def _hidden_text(tokens: Tokens, pads: set[int]) -> tuple[Array, int]:
    # A stop token that doubles as padding may go unattended at the end, where nothing follows.
    inner = ~_edge_runs(tokens.ids, pads, set())
    hidden = ~tokens.real & inner
    # Prompt and answer may be padded each by itself, which leaves a run of one id in the middle.
    stand_alone = bool(pads) and hidden.sum() == (np.diff(hidden.astype(int)) == 1).sum()
    is_text = stand_alone or len(np.unique(tokens.ids[~tokens.real])) > 1
    return np.flatnonzero(hidden & is_text), int(inner.sum())


def _places(
    fault: Fault, tokens: Tokens, padding: Array, per_token: bool, pads: set[int]
) -> tuple[Array, int]:
    if fault == "attended":
        return np.flatnonzero(padding & tokens.real), len(tokens.ids)
    if fault == "hidden":
        return _hidden_text(tokens, pads)
    if not per_token or len(tokens.labels) != len(tokens.ids):
        return np.zeros(0, int), 0
    unattended = ~tokens.real & np.isin(tokens.ids, list(pads)) if pads else ~tokens.real
    # The first pad after the text serves as its stop token, in many recipes.
    first_pad = np.flatnonzero(unattended[1:] & tokens.real[:-1])[-1:] + 1
    unattended[first_pad] = False
    return np.flatnonzero((padding | unattended) & tokens.supervised), int(tokens.supervised.sum())


@probe("looking at the padding of batches")
def misused(setup: Setup, split: Split, fault: Fault) -> Search[Misuse]:
    return collation.search(setup, split, functools.partial(_misuse, setup, split, fault), draws=10)


def loss_counts_padding(setup: Setup, split: Split, search: Search[Misuse]) -> bool:
    """Change the labels on the padding: a loss of the user's may mask them by itself."""
    found, column = search.trouble, trace.task(setup).targets
    assert found
    with seeded():
        batch = small_batches.at_a_size_that_runs(setup, split, search.rows)
    labels = columns_of(batch)[column].clone()
    places = found.index, torch.from_numpy(found.places)
    labels[places] = (labels[places] == 0).long()

    def run(live: LiveStep) -> bool:
        live.silence_noise()
        losses = []
        for version in (batch, replaced(batch, {column: labels})):
            with seeded(), KernelGuard(forgiving=True):
                losses.append(live.forward(version).loss.detach().float().mean().item())
        return not math.isclose(losses[0], losses[1], rel_tol=1e-6)

    return inside_training(setup, batch, run)


def side(setup: Setup, rows: tuple[int, ...]) -> Literal["left", "right"]:
    """Return where the first of these training rows is padded."""
    split = train_split(setup)
    batch = preservation.collated(setup, split, list(rows))
    return "left" if batch and padding_of(setup, split, batch, 0)[0] else "right"


@probe("following the loss back to the padding")
def scored_by_the_loss(setup: Setup) -> int:
    """Return on how many places inside the padding the loss depends, where no labels tell."""
    task, split = trace.task(setup), train_split(setup)
    ordered = examples.by_size(setup, split)
    shortest, longer = ordered[0], ordered[len(ordered) // 2 :]
    width = shortest.shapes.get(task.mask, (0,))[-1] + 1
    other = next((one for one in longer if one.shapes.get(task.mask, (0,))[-1] > width), longer[0])
    rows = [shortest.row, other.row][: split.batch_size]
    batch = small_batches.at_a_size_that_runs(setup, split, rows)
    if isinstance(batch, Raised):
        raise setup.gap(batch)

    def run(live: LiveStep) -> int:
        live.silence_noise()
        with _states_before_heads(live.model) as states:
            one_pass = live.forward(batch)
        # A loss that is fused with the head shows no scores, but each comes from one state.
        scores = states[0] if one_pass.scores is None and states else one_pass.scores
        hidden = one_pass.batch[task.mask] == 0
        if scores is None or scores.ndim != hidden.ndim + 1 or not scores.requires_grad:
            return 0  # nothing is scored place by place
        if scores.shape[:-1] != hidden.shape:
            raise CannotJudge(
                f"The loss reads no labels, and its scores do not line up with {task.mask}."
            )
        (slope,) = torch.autograd.grad(one_pass.loss.sum(), scores, allow_unused=True)
        inside = hidden[:, :-1] & hidden[:, 1:]  # the place before a text scores its first token
        return 0 if slope is None else int((slope[:, :-1].abs().amax(-1) > 0)[inside].sum())

    return inside_training(setup, batch, run)


@contextlib.contextmanager
def _states_before_heads(model: torch.nn.Module) -> Iterator[list[torch.Tensor]]:
    """Yield a list of the trained states that the block's language models hand to their heads."""
    states: list[torch.Tensor] = []

    def note(_: object, args: object, output: object) -> None:
        found = getattr(output, "last_hidden_state", None)
        if found is not None and found.requires_grad:
            states.append(found)

    with contextlib.ExitStack() as hooks:
        for part in model.modules():
            head = getattr(part, "get_output_embeddings", lambda: None)()
            body = getattr(part, "base_model", None)
            if head is not None and isinstance(body, torch.nn.Module):
                hooks.enter_context(body.register_forward_hook(note))
        yield states
