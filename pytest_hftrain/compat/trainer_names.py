"""The Trainer's private and version-dependent names."""

import inspect
from collections.abc import Sequence
from typing import Any

from pytest_hftrain.compat.huggingface import release

PHASES: tuple[tuple[str, set[str]], ...] = (
    ("checkpoint", {"_save_checkpoint", "on_save", "_load_best_model", "save_model"}),
    ("evaluation", {"_evaluate", "evaluate", "predict", "_determine_best_metric"}),
    ("backward", {"backward"}),
    ("forward", {"training_step"}),
)
"""The parts of a run, and the methods that belong to each."""
SAVE_METHODS = ("save_model", "_save", "_save_checkpoint")
COUNTERS = (
    "current_flos",
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "current_gradient_accumulation_steps",
    "_initial_num_input_tokens_seen",
)
"""The Trainer's own, which a subclass inherits and a resume may reset."""
READS_ITS_OWN_FILES = {"_load_rng_state", "from_json_file"}
REWARD_METHOD = "_calculate_rewards"


def load_weights(trainer: Any, folder: str) -> None:
    type(trainer)._load_from_checkpoint(trainer, folder)  # a program may switch off its own


def prepare_inputs(trainer: Any, batch: Any) -> Any:
    """Move a batch to the device, and do nothing else."""
    return trainer._prepare_input(batch)


def accepted_columns(trainer: Any) -> list[str]:
    """Return the columns that survive `remove_unused_columns`."""
    trainer._set_signature_columns_if_needed()
    return list(trainer._signature_columns or ())


def counts_tokens() -> bool:
    """Return whether the Trainer counts the targets of an update, as it does from 4.46 on."""
    from transformers import Trainer

    return hasattr(Trainer, "get_batch_samples")  # an old DPOTrainer has a namesake


def step_arguments(trainer: Any, batches: Sequence[Any]) -> tuple[Any, ...]:
    """Return what the loop passes to `training_step` after the batch, for one update."""
    trainer.current_gradient_accumulation_steps = len(batches)
    trainer.args.gradient_accumulation_steps = len(batches)
    if not counts_tokens():  # accelerate divides the loss
        trainer.accelerator.gradient_accumulation_steps = len(batches)
        return ()
    wants_device = "device" in inspect.signature(trainer.get_batch_samples).parameters
    device = [trainer.args.device] if wants_device else []
    return (trainer.get_batch_samples(iter(batches), len(batches), *device)[1],)


def updates_per_epoch(trainer: Any, batch_count: int) -> int:
    whole, rest = divmod(batch_count, trainer.args.gradient_accumulation_steps)
    return max(int(whole) + bool(rest and release() >= (4, 52)), 1)


def use_autocast(trainer: Any, flag: str) -> None:
    """Turn `bf16` or `fp16` on for a trainer that was built without it."""
    import torch

    setattr(trainer.args, flag, True)
    trainer.accelerator.native_amp, trainer.accelerator.state._mixed_precision = True, flag
    if flag == "fp16":
        trainer.accelerator.scaler = torch.amp.GradScaler(trainer.args.device.type)


def arguments_among(*values: Any) -> list[Any]:
    return [value for value in values if hasattr(type(value), "train_batch_size")]


def use_one_gpu(arguments: Any) -> None:
    """Do as the Trainer does for a model that is spread over several."""
    arguments._n_gpu = 1


def is_never_replicated(trainer: Any) -> bool:
    """Return whether the Trainer keeps this model out of DataParallel."""
    return bool(trainer.is_model_parallel or getattr(trainer.model, "is_quantized", False))


def forget_rollouts(trainer: Any) -> None:
    if hasattr(trainer, "_buffered_inputs"):
        trainer._buffered_inputs, trainer._step = None, 0
