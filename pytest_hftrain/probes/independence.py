"""Whether a row's scores depend on what should not matter to them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from pytest_hftrain.core.finding import Raised
from pytest_hftrain.probes import examples, padding, trace
from pytest_hftrain.probes.batches import columns_of
from pytest_hftrain.probes.guard import KernelGuard
from pytest_hftrain.probes.live import Live, inside_training, replaced
from pytest_hftrain.probes.splits import Split, train_split
from pytest_hftrain.setup.bench import Bench, probe
from pytest_hftrain.tasks.task import Task


@dataclass(frozen=True)
class Effect:
    """How far two readings that should agree differ, as a share of how much the scores vary."""

    change: float
    noise: float

    @property
    def is_real(self) -> bool:
        return self.change > self.noise


def rounding(live: Live) -> float:
    """Return the relative difference that rounding alone can make between two passes."""
    arguments = live.trainer.args
    kinds = {parameter.dtype for parameter in live.model.parameters()}
    if arguments.bf16 or torch.bfloat16 in kinds or torch.int8 in kinds:
        return 0.15
    is_coarse = (
        arguments.fp16
        or torch.float16 in kinds
        or torch.uint8 in kinds
        or arguments.device.type != "cpu"
    )
    return 0.03 if is_coarse else 2e-5


def difference(one: torch.Tensor, other: torch.Tensor) -> float:
    return float((one - other).abs().max() / one.abs().max().clamp(min=1e-12))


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


@probe("running a row with and without its padding")
def padding_effect(bench: Bench, split: Split, rows: tuple[int, ...], index: int) -> Effect | None:
    """Compare sequence `index` of the batch with itself unpadded. None if that cannot be run."""
    task = trace.task(bench)
    count = len(rows) if trace.trace(bench).may_shrink else split.batch_size
    batch = bench.attempt(lambda: split.batch((list(rows) * count)[:count]))
    if (
        not isinstance(batch, Mapping)
        or columns_of(batch)[task.tokens].ndim != 2
        or len(task.target_columns) == 2
    ):
        return None
    kept = torch.from_numpy(~padding.padding_of(bench, split, examples.example_of(0, batch), index))
    if kept.all():
        return None

    def run(live: Live) -> Effect | None:
        live.silence_noise(batch_statistics=True)
        with KernelGuard(forgiving=True):
            padded, bare = live.scores_for(batch), live.scores_for(_without(batch, task, kept))
        if padded is None or bare is None or index >= len(bare):
            return None
        padded, bare = padded[index], bare[index]
        if padded.shape != bare.shape:
            padded, bare = padded[-len(kept) :][kept.to(padded.device)], bare[-int(kept.sum()) :]
        return Effect(difference(bare, padded), rounding(live))

    found = inside_training(bench, batch, run)
    return None if isinstance(found, Raised) else found


@probe("changing the model's pad id")
def reads_pad_id(bench: Bench) -> bool:
    """Whether the scores of a padded batch depend on `config.pad_token_id`."""
    split = train_split(bench)
    ordered = examples.by_size(bench, split)
    batch = bench.attempt(
        lambda: split.batch([ordered[0].row, ordered[-1].row][: split.batch_size])
    )
    pad = min(padding.pad_ids(bench, split))
    if isinstance(batch, Raised) or trace.task(bench).predicts_tokens:
        return False

    def run(live: Live) -> bool:
        live.silence_noise()
        with KernelGuard(forgiving=True):
            before = live.scores_for(batch)
            live.model.config.pad_token_id = pad
            after = live.scores_for(batch)
        return before is not None and after is not None and not torch.equal(before, after)

    return inside_training(bench, batch, run) is True
