"""The satellite that takes steps with the full-size model as ghosts, and counts their bytes."""

from __future__ import annotations

import functools
import gc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

from pytest_hftrain.core.finding import Raised
from pytest_hftrain.probes import noise, worst
from pytest_hftrain.probes.batches import cropped
from pytest_hftrain.probes.live import Live, attempt_in_training
from pytest_hftrain.probes.remedies import Brief, Change, remedies
from pytest_hftrain.probes.satellite import Job
from pytest_hftrain.probes.splits import all_splits
from pytest_hftrain.probes.tally import Tally
from pytest_hftrain.probes.trace import has_decoder
from pytest_hftrain.probes.updates import inner_optimizer
from pytest_hftrain.setup import ghost_models, internals
from pytest_hftrain.setup.bench import Bench
from pytest_hftrain.setup.ghosts import Ghosts
from pytest_hftrain.setup.patches import Patches
from pytest_hftrain.setup.tensors import tensors_in

_GHOSTS = Ghosts()
# Two bytes for each weight in place of eight, and a scale for each block.
_EIGHT_BIT_SHARE = 0.255


@dataclass
class Facts:
    parts: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each split, the bytes at its peak by what they hold."""
    tried: dict[str, list[tuple[Change, int]]] = field(default_factory=dict)
    """For each split that does not fit, changes and their peaks. Any that fits comes last."""


def before_build(bench: Bench, patches: Patches) -> None:
    bench.sandbox.substitutes.is_for_a_forecast = True
    ghost_models.install(patches)
    bench.sandbox.substitutes.install(patches)  # again, so that it sees each load first
    patches.enter_context(_GHOSTS)


def run(bench: Bench, job: Job) -> None:
    brief: Brief = job.brief()
    job.report.facts = facts = Facts()
    splits = {split.name: split for split in all_splits(bench)}

    def forecast(live: Live) -> None:
        with Patches() as patches:
            _as_on_a_gpu(live, patches)
            for name, rows in brief.rows.items():

                def measure(
                    change: Change, name: str = name, rows: list[int] = rows
                ) -> dict[str, int]:
                    bench.progress(f"forecasting the memory of {name} batches")
                    batch = splits[name].batch(rows[: change.rows or None])
                    batch = (
                        cropped(batch, change.length, has_decoder(live.model))
                        if change.length
                        else batch
                    )
                    return _measure(live, brief, name, batch, change)

                cached = functools.cache(measure)
                facts.parts[name] = cached(Change())
                if sum(facts.parts[name].values()) > brief.budget:
                    facts.tried[name] = list(remedies(live, brief, name, cached))

    first = splits["train"].batch(brief.rows["train"])
    if isinstance(raised := attempt_in_training(bench, first, forecast), Raised):
        job.report.facts = raised


def _as_on_a_gpu(live: Live, patches: Patches) -> None:
    def fused(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """With dropout a CPU keeps the whole attention matrix, which CUDA's kernels do not."""
        positional = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
        return original(*positional, **{k: v for k, v in kwargs.items() if k != "dropout_p"})

    patches.around(F, "scaled_dot_product_attention", fused)
    patches.enter_context(internals.uncompiled())
    for group in live.trainer.optimizer.param_groups:
        if group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = True
    if getattr(live.trainer.args, "predict_with_generate", False):
        live.trainer.args.predict_with_generate = False
    _give_gradients(live)
    live.step_optimizer()


def _give_gradients(live: Live) -> None:
    if scaler := getattr(live.trainer.accelerator, "scaler", None):
        scaler.scale(torch.ones(()))
    for parameter in (p for p in live.model.parameters() if p.requires_grad):
        parameter.grad = torch.zeros_like(parameter)


def _weights(trainer: Any) -> Iterator[torch.Tensor]:
    for model in noise.models_of(trainer).values():
        yield from model.buffers()
        for parameter in model.parameters():
            state = getattr(parameter, "quant_state", None)
            owners = (parameter, state, getattr(state, "state2", None))
            yield from tensors_in(
                [parameter, *(getattr(owner, "__dict__", {}) for owner in owners)]
            )


def _measure(live: Live, brief: Brief, split: str, batch: Any, change: Change) -> dict[str, int]:
    trainer, tally = live.trainer, Tally()
    tally.count(_weights(trainer), "weights")
    tally.count(tensors_in(inner_optimizer(trainer.optimizer).state.values()), "optimizer state")
    resident = tally.live
    gc.collect()
    with Patches() as patches, tally:
        patches.set(_GHOSTS, "haunts_everything", True)
        tally.count(tensors_in([dict(batch)] if isinstance(batch, Mapping) else [batch]))
        if change.checkpointing:
            internals.set_checkpointing(live.model, True)
            patches.callback(internals.set_checkpointing, live.model, False)
        if split == "train":
            if brief.accumulates or change.rows:
                _give_gradients(live)
            live.bare_update(batch)
            tally.count(
                (p.grad for p in live.model.parameters() if p.grad is not None), "gradients"
            )
            live.step_optimizer()
        else:
            worst.predict(live, batch)
    parts: Counter[str] = Counter()
    for block in tally.at_peak():
        is_scores = block.width == brief.classes and block.width > 1000
        parts[block.kind or ("logits" if is_scores else "activations")] += block.byte_count
    if brief.has_replicas:
        parts["gradient buckets"] = sum(
            p.numel() * p.element_size() for p in live.model.parameters() if p.requires_grad
        )
    if gathered := int(brief.gathered.get(split, 0)):  # joining a batch on makes a second copy
        parts["gathered predictions"] = max(gathered, 2 * gathered - (tally.peak - resident))
    if change.small_optimizer:
        parts["optimizer state"] = int(parts["optimizer state"] * _EIGHT_BIT_SHARE)
    return dict(parts)
