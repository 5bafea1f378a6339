"""Joins a batch that has columns for each side of its pairs into the sequences that the model gets.

TRL's CPO and ORPO collate so, as does the DPO of older releases. The trainer joins the sides inside
its loss, so the joined columns can be read, and changing them would change nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from pytest_hftrain.tasks.task import IGNORE, Columns

TOKENS, MASK, ANSWERS = "pair_input_ids", "pair_attention_mask", "pair_completion_mask"
_SIDES = ("chosen", "rejected")


def with_pairs(columns: Columns) -> dict[str, torch.Tensor]:
    """Return the columns, and with them every chosen sequence and then every rejected one."""

    def each(name: str, texts: Sequence[str] = _SIDES) -> list[Any]:
        return [columns.get(f"{text}_{name}") for text in texts]

    def rows(name: str, texts: Sequence[str] = _SIDES) -> list[torch.Tensor]:
        pieces = zip(each(name, texts), each("attention_mask", texts), strict=True)
        return [row[real != 0] for both in pieces for row, real in zip(*both, strict=True)]

    holds_prompt = all(labels is not None for labels in each("labels"))
    texts = _SIDES if holds_prompt else ("prompt", *_SIDES)
    names = ("input_ids", "attention_mask", "labels")[: 3 if holds_prompt else 2]
    shapes: list[set[Any]] = [
        {getattr(each(name, [text])[0], "shape", ()) for name in names} for text in texts
    ]
    is_regular = all(len(own) == 1 and len(min(own)) == 2 for own in shapes)
    if not is_regular or len({min(own)[0] for own in shapes}) > 1:
        return dict(columns)
    ids = rows("input_ids")
    if holds_prompt:
        answers = [labels != IGNORE for labels in rows("labels")]
    else:
        prompts = rows("input_ids", ["prompt"]) * 2
        ids = [torch.cat(both) for both in zip(prompts, ids, strict=True)]
        starts = map(len, prompts)
        answers = [row.new_ones(len(row)).cumsum(0) > n for row, n in zip(ids, starts, strict=True)]
    joined = {TOKENS: ids, MASK: list(map(torch.ones_like, ids)), ANSWERS: answers}
    return {**columns, **{n: pad_sequence(one, True).long() for n, one in joined.items()}}


def is_given(index: torch.Tensor, columns: Columns) -> bool:
    """Return whether these ids, which the model looked up, are the joined sequences."""
    if TOKENS not in columns or index.shape != columns[TOKENS].shape:
        return False
    return bool((index.cpu() == columns[TOKENS].cpu())[columns[MASK].bool().cpu()].all())
