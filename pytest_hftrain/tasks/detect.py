"""Tells the task from one real batch and what the model and the loss did with it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pytest_hftrain.tasks import sides
from pytest_hftrain.tasks import task as kinds
from pytest_hftrain.tasks.task import Columns, Task

# An output layer may lack a few rows of the embeddings, such as those of image tokens.
_OF_THE_VOCABULARY = 0.9
_SCORE_NAMES = ("logits", "prediction_logits", "scores", "predictions", "preds")


def scores_of(output: Any) -> torch.Tensor | None:
    """Return what a model's output predicts, or None where it keeps that to itself."""
    if isinstance(output, Mapping):
        if output.get("start_logits") is not None and output.get("end_logits") is not None:
            return torch.stack([output["start_logits"], output["end_logits"]], 1)
        candidates = [output.get(name) for name in _SCORE_NAMES]
    else:
        candidates = list(output) if isinstance(output, tuple | list) else [output]
    tensors = (value for value in candidates if isinstance(value, torch.Tensor))
    return next((value for value in tensors if value.ndim and value.is_floating_point()), None)


@dataclass(frozen=True)
class Observation:
    """What the model and the loss did with one batch."""

    row_count: int
    batch: Columns
    scores: torch.Tensor | None
    tokens: str
    vocabulary: int | None
    declared_classes: int | None
    target_names: Sequence[str]
    """Columns that may hold the targets, likeliest first."""
    loss_functions: Collection[str]
    ignore: int
    has_decoder: bool
    rewarded: torch.Tensor | None
    """For each score vector, the class that the loss pulls up, or -1."""
    is_causal: Callable[[], bool]
    contrasts_rows: bool
    """Whether a loss takes each row's own number for its class."""
    embeds_apart: bool
    """Whether the model was called on several columns of tokens in turn, and scored nothing."""
    may_pair: bool
    """Whether twice the rows are the chosen and then the rejected. A loop has its own order."""


def detect(seen: Observation) -> Task:
    batch, scores = seen.batch, seen.scores
    if not batch:
        return kinds.Rollouts()
    known: dict[str, Any] = {"tokens": seen.tokens, "mask": _mask_of(batch, seen.tokens)}
    if seen.tokens == sides.TOKENS:
        return kinds.Pairs(**known, answers=sides.ANSWERS)
    if {"start_positions", "end_positions"} <= batch.keys() and scores is not None:
        return kinds.Span(**known, targets="start_positions") if scores.ndim == 3 else Task(**known)
    if {"completion_mask", "label"} <= batch.keys():
        return kinds.Ratings(**known, answers="completion_mask")
    if any(name.endswith(".boxes") for name in batch):
        return kinds.Detection(**known)
    name = next((name for name in seen.target_names if name in batch), None)
    inputs = [column for column in batch if "mask" not in column]
    if not seen.tokens and len(inputs) == 1 and batch[inputs[0]].is_floating_point():
        return kinds.Reconstruction(**known)
    if seen.embeds_apart and not seen.contrasts_rows:
        return kinds.Similarity(**known, targets=name or "")
    if name is None:
        paired = (
            seen.may_pair and seen.tokens and batch[seen.tokens].shape[:-1] == (2 * seen.row_count,)
        )
        answers = "completion_mask" if "completion_mask" in batch else ""
        outputs = None  # also where the model pairs the sequences by itself
        if scores is not None and scores.shape[:-1] == (2 * seen.row_count,):
            outputs = scores.shape[-1]
        if paired:
            return kinds.Pairs(**known, answers=answers, classes=outputs)
        return kinds.Contrast(**known) if seen.contrasts_rows else Task(**known)
    targets = batch[name]
    known |= {"targets": name, "ignore": seen.ignore}
    if scores is None or not targets.ndim or len(scores) != len(targets):
        return Task(**known)
    is_along = seen.tokens and scores.shape == targets.shape == batch[seen.tokens].shape
    if is_along and scores.shape[-1] != seen.declared_classes:
        return kinds.TokenFlags(**known)
    if scores.ndim == 4 and targets.ndim == 3 and not targets.is_floating_point():
        return kinds.Segmentation(**known, classes=scores.shape[1])
    if scores.ndim == 3 and targets.ndim == 2 and not targets.is_floating_point():
        return _per_position(seen, scores, targets, {**known, "classes": scores.shape[-1]})
    return _per_row(seen, scores, targets, known) if scores.ndim <= 2 else Task(**known)


def _mask_of(batch: Columns, tokens: str) -> str:
    if not tokens:
        return ""
    stem = tokens.removesuffix("ids")
    names = (
        stem.removesuffix("input_") + "attention_mask",
        stem + "mask",
        "attention_mask",
        "mask",
    )
    return next((n for n in names if n in batch and batch[n].shape == batch[tokens].shape), "")


def _per_position(
    seen: Observation, scores: torch.Tensor, targets: torch.Tensor, known: dict[str, Any]
) -> Task:
    if "ctc_loss" in seen.loss_functions:
        return kinds.Transcription(**known)
    width = seen.batch[seen.tokens].shape[-1] if seen.tokens else None
    if scores.shape[1] < targets.shape[1] and scores.shape[1] != width:
        return Task(**known)
    if seen.has_decoder:
        return kinds.SequenceToSequence(**known)
    if not seen.vocabulary or scores.shape[-1] < _OF_THE_VOCABULARY * seen.vocabulary:
        return kinds.TokenClassification(**known)
    shift = _shift(seen.rewarded, targets)
    if shift or seen.is_causal():
        read = seen.batch[seen.tokens]
        is_copied = read.shape != targets.shape or any(
            (read.roll(-ahead, 1) == targets).any() for ahead in (0, 1, -1, 2)
        )
        if shift == 0 and not is_copied:
            return kinds.StepRatings(**known)
        is_hidden = (
            read.shape == targets.shape and (read != targets)[targets >= 0].float().mean() > 0.5
        )
        if shift == 1 and is_hidden and not seen.is_causal():  # a decoder that reads both ways
            return kinds.MaskedTokens(**known, shift=1)
        return kinds.NextToken(
            **known, shift=1 if shift is None else max(shift, 0), looks_back=shift == -1
        )
    return kinds.MaskedTokens(**known)


def _shift(rewarded: torch.Tensor | None, targets: torch.Tensor) -> int | None:
    if rewarded is None or rewarded.shape[1] < targets.shape[1]:
        return None
    width = targets.shape[1]
    rewarded = rewarded[:, -width:]
    matches = {
        shift: int(((rewarded.roll(shift, 1) == targets) & (targets >= 0)).sum())
        for shift in (0, 1, 2, -1)
    }
    best, second = sorted(matches, key=lambda shift: -matches[shift])[:2]
    return best if matches[best] > matches[second] else None


def _per_row(
    seen: Observation, scores: torch.Tensor, targets: torch.Tensor, known: dict[str, Any]
) -> Task:
    used = " ".join(seen.loss_functions)
    outputs = scores.shape[-1] if scores.ndim == 2 else 1
    if outputs > 1 and targets.numel() == len(targets):
        # An ordinal head's outputs are thresholds, of which the loss raises none by its label.
        picks_label = seen.rewarded is None or torch.equal(
            seen.rewarded.flatten(), targets.flatten().long()
        )
        is_ordinal = "binary_cross_entropy" in used and not picks_label
        # Several outputs for one quantity are a mean and a spread, or quantiles.
        is_quantity = targets.is_floating_point() and (
            used in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
            or bool(targets.frac().any())
        )
        return (
            Task(**known)
            if is_ordinal or is_quantity
            else kinds.Classification(**known, classes=outputs)
        )
    if targets.numel() != scores.numel():
        return Task(**known)
    if "binary_cross_entropy" in used:
        return kinds.MultiLabel(**known, classes=outputs)
    if "cross_entropy" in used or "kl_div" in used:
        return kinds.Classification(**known, classes=outputs)
    if outputs > 1 and not used and bool(((targets == 0) | (targets == 1)).all()):
        return kinds.MultiLabel(**known, classes=outputs)
    return kinds.Regression(**known, classes=outputs)
