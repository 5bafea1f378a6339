from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pytest_hftrain import probes
from pytest_hftrain.checks import check
from pytest_hftrain.core.finding import (
    Finding,
    failed,
    passed,
    unexamined,
)
from pytest_hftrain.core.words import binary_size, counted, listed
from pytest_hftrain.setup import internals
from pytest_hftrain.setup.bench import Bench

if TYPE_CHECKING:
    from pytest_hftrain.probes.forecast import Forecast
    from pytest_hftrain.probes.remedies import Change

_LEFT_OUT = "the CUDA context and workspaces (about 1 GiB), fragmentation, and generation"
_SAVERS = ("use_liger_kernel", "use_liger_loss", "activation_offloading", "use_kernels")


@check(needs=["gradients_reach_params"], explained_by=["evaluation_fits"], asked_by="memory")
def fits_memory_budget(bench: Bench) -> Finding:
    """The forecast peak of the real, full-size model fits the memory of one device.

    The longest rows go through the trainer's own step and evaluation on tensors that have a size
    and no content, so nothing is allocated. Where they do not fit, a smaller batch, checkpointing,
    shorter rows and an 8-bit optimizer are forecast in turn. A sharded setup skips.
    """
    if sharding := probes.forecast.sharding(bench):
        return unexamined(f"The model is sharded by {sharding}, and that layout is not forecast.")
    found = probes.forecast.forecast(bench)
    peaks = {name: sum(parts.values()) for name, parts in found.facts.parts.items()}
    split = max(peaks, key=lambda name: peaks[name])
    measured: dict[str, Any] = {
        "peak_bytes": peaks[split],
        "budget_bytes": found.brief.budget,
        "breakdown": found.facts.parts,
    }
    evidence = {name: _breakdown(parts) for name, parts in found.facts.parts.items()}
    if not bench.sandbox.stand_ins.were_made and (real := probes.headroom.measured_peak(bench)):
        evidence["measured here"], measured["measured_peak_bytes"] = binary_size(real), real
    budget = bench.settings.memory
    if not found.facts.tried:
        return passed(
            f"The forecast peak is {binary_size(peaks[split])}, of {budget}.",
            evidence | {"leaves out": _LEFT_OUT},
            **measured,
        )
    configured = bench.sandbox.substitutes.configured
    if savers := [
        name for name in _SAVERS if name in configured or getattr(bench.trainer.args, name, None)
    ]:
        return unexamined(
            f"Without {listed(savers)} the peak is {binary_size(peaks[split])}; what that saves"
            " cannot be forecast here."
        )
    split, tried = next(iter(found.facts.tried.items()))
    trials = (f"{_short(change, split)}: {binary_size(peak)}" for change, peak in tried)
    evidence |= {"forecast with": "; ".join(trials)} if tried else {}
    evidence |= (
        {"assumes": "one device, though device_map may spread it over several"}
        if isinstance(configured.get("device_map"), str) and "cuda" not in configured["device_map"]
        else {}
    )
    rows = counted(len(found.brief.rows[split]), f"longest {split} row")
    return failed(
        f"The {rows} would take {binary_size(peaks[split])}, and the device has {budget}.",
        evidence | {"leaves out": _LEFT_OUT},
        fix="; ".join(dict.fromkeys(_fix(bench, found, name) for name in found.facts.tried)),
        seen_as='"CUDA out of memory"',
        **measured,
    )


def _breakdown(parts: dict[str, int]) -> str:
    ordered = sorted(parts.items(), key=lambda part: -part[1])
    return f"{binary_size(sum(parts.values()))}: " + ", ".join(
        f"{name} {binary_size(count)}" for name, count in ordered if count
    )


def _short(change: Change, split: str) -> str:
    parts = {
        f"batch size {change.rows}"
        + " with accumulated gradients" * (split == "train"): change.rows,
        "checkpointing": change.checkpointing,
        f"length {change.length}": change.length,
        "8-bit optimizer": change.small_optimizer,
    }
    return " + ".join(words for words, is_made in parts.items() if is_made)


def _fix(bench: Bench, found: Forecast, split: str) -> str:
    tried = found.facts.tried[split]
    if not tried or tried[-1][1] > found.brief.budget:
        return (
            "no such change is enough: use a larger device or shard the model, or quantize it and"
            " train an adapter"
        )
    change, peak = tried[-1]
    steps = (
        bench.trainer.args.gradient_accumulation_steps
        * len(found.brief.rows[split])
        // (change.rows or 1)
    )
    batch = f"per_device_train_batch_size={change.rows}, gradient_accumulation_steps={steps}"
    parts = {
        batch if split == "train" else f"per_device_eval_batch_size={change.rows}": change.rows,
        f"{internals.checkpointing_argument(bench.trainer.args)}=True": change.checkpointing,
        f"max_length={change.length}": change.length,
        'optim="adamw_8bit"': change.small_optimizer,
    }
    return (
        ", ".join(words for words, is_made in parts.items() if is_made) + f" ({binary_size(peak)})"
    )
