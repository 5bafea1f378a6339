"""Joins a batch that has columns for each side of its pairs into the sequences that the model gets.

TRL's CPO and ORPO collate so, as does the DPO of older releases. The trainer joins the sides inside
its loss, so the joined columns can be read, and changing them would change nothing.
"""

import torch
from torch.nn.utils.rnn import pad_sequence

from pytest_hftrain.tasks.task import IGNORE, Columns

TOKENS, MASK, ANSWERS = "pair_input_ids", "pair_attention_mask", "pair_completion_mask"
_SIDES = ("chosen", "rejected")


def with_pairs(columns: Columns) -> dict[str, torch.Tensor]:
    """Return the columns, and with them every chosen sequence and then every rejected one."""
    holds_prompt = "chosen_labels" in columns and "rejected_labels" in columns
    texts = _SIDES if holds_prompt else ("prompt", *_SIDES)
    pairs = [[columns.get(f"{t}_{n}") for n in ("input_ids", "attention_mask")] for t in texts]
    if any(i is None or m is None or i.ndim != 2 or i.shape != m.shape for i, m in pairs):
        return dict(columns)
    if len({len(columns[f"{text}_input_ids"]) for text in texts}) > 1:  # several rejected for one
        return dict(columns)

    def rows_of(text: str, name: str = "input_ids") -> list[torch.Tensor]:
        masks = columns[f"{text}_attention_mask"].bool()
        return [row[real] for row, real in zip(columns[f"{text}_{name}"], masks, strict=True)]

    ids = [row for side in _SIDES for row in rows_of(side)]
    if not holds_prompt:
        prompts = rows_of("prompt") * 2
        ids = [torch.cat(both) for both in zip(prompts, ids, strict=True)]
        starts = map(len, prompts)
        answers = [row.new_ones(len(row)).cumsum(0) > n for row, n in zip(ids, starts, strict=True)]
    elif all(columns[f"{s}_labels"].shape == columns[f"{s}_input_ids"].shape for s in _SIDES):
        answers = [row != IGNORE for side in _SIDES for row in rows_of(side, "labels")]
    else:
        return dict(columns)
    joined = {TOKENS: ids, MASK: list(map(torch.ones_like, ids)), ANSWERS: answers}
    return {**columns, **{n: pad_sequence(rows, True).long() for n, rows in joined.items()}}


def is_given(index: torch.Tensor, columns: Columns) -> bool:
    """Return whether these ids, which the model looked up, are the joined sequences."""
    if TOKENS not in columns or index.shape != columns[TOKENS].shape:
        return False
    return bool((index.cpu() == columns[TOKENS].cpu())[columns[MASK].bool().cpu()].all())
