"""Has `train()` take chosen batches, with its plan of steps left as it was."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from pytest_hftrain.probes.batches import copied
from pytest_hftrain.probes.splits import Split
from pytest_hftrain.setup import internals
from pytest_hftrain.setup.bench import Bench

_COUNTS_PROCESSES = re.compile("world_size|num_processes", re.I)


class _Script(Dataset[Any]):
    """Gives each update its batches, by the trainer's own count of steps."""

    def __init__(self, trainer: Any, updates: Sequence[Sequence[Any]], length: int) -> None:
        self._trainer, self._updates, self._length = trainer, updates, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        batches = self._updates[self._trainer.state.global_step % len(self._updates)]
        return copied(batches[index % len(batches)])


class _EndlessScript(IterableDataset[Any]):
    def __init__(self, script: _Script) -> None:
        self._script = script

    def __iter__(self) -> Iterator[Any]:
        return (self._script[index] for index in itertools.count())


def script(bench: Bench, trainer: Any, split: Split, updates: Sequence[Sequence[Any]]) -> None:
    """Have `train()` take these batches, with the plan of steps and epochs left as it was."""
    accumulation = len(updates[0])
    try:
        length = (
            internals.updates_per_epoch(
                trainer, math.ceil(len(split.loader) / _sharers(bench, trainer))
            )
            * accumulation
        )
    except TypeError:  # a stream without a length
        length = 0
    internals.set_accumulation(trainer, accumulation)
    batches = _Script(trainer, updates, length)
    data = batches if length else _EndlessScript(batches)
    trainer.get_train_dataloader = lambda: DataLoader(data, collate_fn=lambda items: items[0])
    _show_real_loader(trainer, split)


def _show_real_loader(trainer: Any, split: Split) -> None:
    """Only the loop gets the script. Callbacks reach into the real loader, as for its sampler."""
    vars(trainer).update(split.left_on_trainer)
    handler, call_event = trainer.callback_handler, trainer.callback_handler.call_event

    def with_real_loader(*args: Any, **kwargs: Any) -> Any:
        handler.train_dataloader = split.prepared
        return call_event(*args, **kwargs)

    handler.call_event = with_real_loader


def _sharers(bench: Bench, trainer: Any) -> int:
    """Return how many processes or GPUs would share an epoch, beyond those that really run."""
    if trainer.args.world_size > 1:
        return 1
    processes, replicas = bench.sandbox.processes, bench.sandbox.gpus.replicas
    if processes * replicas > 1 and trainer.lr_scheduler is not None:
        # A program that sizes its own schedule by a count has seen the one that holds here.
        source = "\n".join(bench.sandbox.sources.texts())
        if "device_count" in source:
            return max(torch.cuda.device_count(), 1)
        if _COUNTS_PROCESSES.search(source):
            return replicas
    return processes * replicas


def prepare(bench: Bench, trainer: Any) -> None:
    """Give a run an output folder of its own, so that it finds no checkpoint but its own."""
    trainer.args.output_dir = bench.sandbox.new_folder()
    trainer.args.eval_on_start = False
    trainer.args.auto_find_batch_size = False
