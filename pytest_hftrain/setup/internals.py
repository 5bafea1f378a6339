"""The Trainer's private and version-dependent names. No other module knows them."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Sequence
from typing import Any, Literal

Phase = Literal["start", "forward", "backward", "update", "evaluation", "checkpoint"]

_PHASES: tuple[tuple[Phase, set[str]], ...] = (
    ("checkpoint", {"_save_checkpoint", "on_save", "_load_best_model", "save_model"}),
    ("evaluation", {"_evaluate", "evaluate", "predict", "_determine_best_metric"}),
    ("backward", {"backward"}),
    ("forward", {"training_step"}),
)


def phase_of(functions: Collection[str], started: bool) -> Phase:
    """Return the part of `train()` that a stack with these functions was in."""
    for phase, names in _PHASES:
        if names.intersection(functions):
            return phase
    return "update" if started else "start"


def prepare_inputs(trainer: Any, batch: Any) -> Any:
    """Move a batch to the device, and do nothing else."""
    return trainer._prepare_input(batch)


def accepted_columns(trainer: Any) -> list[str]:
    """Return the columns that survive `remove_unused_columns`."""
    trainer._set_signature_columns_if_needed()
    return list(trainer._signature_columns or ())


def step_arguments(trainer: Any, batches: Sequence[Any]) -> tuple[Any, ...]:
    """Return what the loop passes to `training_step` after the batch, for one update."""
    trainer.current_gradient_accumulation_steps = len(batches)
    trainer.args.gradient_accumulation_steps = len(batches)
    if not hasattr(trainer, "get_batch_samples"):  # before 4.46, accelerate divides the loss
        trainer.accelerator.gradient_accumulation_steps = len(batches)
        return ()
    wants_device = "device" in inspect.signature(trainer.get_batch_samples).parameters
    device = [trainer.args.device] if wants_device else []
    return (trainer.get_batch_samples(iter(batches), len(batches), *device)[1],)


def set_accumulation(trainer: Any, steps: int) -> None:
    if trainer.accelerator.gradient_accumulation_steps > 1:
        trainer.accelerator.gradient_accumulation_steps = steps
    trainer.args.gradient_accumulation_steps = steps


def updates_per_epoch(trainer: Any, batch_count: int) -> int:
    import transformers

    whole, rest = divmod(batch_count, trainer.args.gradient_accumulation_steps)
    release = tuple(map(int, transformers.__version__.split(".")[:2]))
    return max(int(whole) + bool(rest and release >= (4, 52)), 1)


def processor_of(trainer: Any) -> Any:
    attributes = vars(trainer)
    return attributes.get("processing_class", attributes.get("tokenizer"))


def checkpoints_activations(arguments: Any) -> bool:
    values = vars(arguments)
    return bool(values.get("activation_checkpointing") or values.get("gradient_checkpointing"))


def index_map(dataset: Any) -> Any:
    """Return the table that `select`, `shuffle` and `filter` put before a Dataset's rows."""
    return dataset._indices
