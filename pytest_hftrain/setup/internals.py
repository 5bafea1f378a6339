"""The Trainer's private and version-dependent names. No other module knows them."""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pytest_hftrain.core.finding import Raised

Phase = Literal["start", "forward", "backward", "update", "evaluation", "checkpoint"]

_PHASES: tuple[tuple[Phase, set[str]], ...] = (
    ("checkpoint", {"_save_checkpoint", "on_save", "_load_best_model", "save_model"}),
    ("evaluation", {"_evaluate", "evaluate", "predict", "_determine_best_metric"}),
    ("backward", {"backward"}),
    ("forward", {"training_step"}),
)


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
_LONGEST_ROLLOUT = 48
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")


def phase_of(raised: Raised, started: bool) -> Phase:
    """Return the part of `train()` that raised."""
    if "metric_for_best_model" in raised.text:  # older releases look it up as they save
        return "evaluation"
    for phase, names in _PHASES:
        if names.intersection(raised.functions):
            return phase
    return "update" if started else "start"


def shorten_rollouts(trainer: Any) -> None:
    """Cap what a trainer generates for each prompt. Its own cut would then mask every answer."""
    if (getattr(trainer, "max_completion_length", 0) or math.inf) > _LONGEST_ROLLOUT:
        trainer.max_completion_length = _LONGEST_ROLLOUT
        trainer.mask_truncated_completions = False
        if (config := getattr(trainer, "generation_config", None)) is not None:
            config.max_new_tokens = _LONGEST_ROLLOUT


def load_weights(trainer: Any, folder: str) -> None:
    trainer._load_from_checkpoint(folder)


def serve_saved_prompt(model: Any) -> None:
    """Make a PEFT prompt encoder the plain table that `PeftModel.from_pretrained` would build."""
    config = model.active_peft_config
    config.inference_mode = True
    model._setup_prompt_encoder(model.active_adapter)


def loading_options(model: Any, dtype: Any) -> dict[str, Any]:
    """Return what `from_pretrained` needs to compute as `model` does."""
    return {dtype_argument(): dtype, "attn_implementation": model.config._attn_implementation}


def release() -> tuple[int, ...]:
    import transformers

    return tuple(map(int, transformers.__version__.split(".")[:2]))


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
    whole, rest = divmod(batch_count, trainer.args.gradient_accumulation_steps)
    return max(int(whole) + bool(rest and release() >= (4, 52)), 1)


def processor_of(trainer: Any) -> Any:
    attributes = vars(trainer)
    return attributes.get("processing_class", attributes.get("tokenizer"))


def processor_argument() -> str:
    return "processing_class" if release() >= (4, 46) else "tokenizer"


def checkpointing_argument(arguments: Any) -> str:
    return next(name for name in _CHECKPOINTING if name in arguments.__dataclass_fields__)


def gather_with_gradients() -> str:
    """Return the name of this torch's gather through which gradients flow."""
    from torch.distributed import _functional_collectives as functional

    is_new = hasattr(functional, "all_gather_single")
    return (
        f"{functional.__name__}.all_gather_single" if is_new else "torch.distributed.nn.all_gather"
    )


def index_map(dataset: Any) -> Any:
    """Return the table that `select`, `shuffle` and `filter` put before a Dataset's rows."""
    return dataset._indices


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Have compiled models run as plain Python, where this torch can."""
    import torch

    stance = getattr(torch.compiler, "set_stance", None)
    return stance("force_eager") if stance else contextlib.nullcontext()


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Have CUDA multiply float32 numbers at their full precision."""
    import torch

    # Newer releases raise where the old switch is read after the new one was set.
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    is_new = hasattr(cudnn, "conv")
    name, off = ("fp32_precision", "ieee") if is_new else ("allow_tf32", False)
    with contextlib.ExitStack() as undo:
        for owner in (matmul, getattr(cudnn, "conv", cudnn)) if torch.cuda.is_initialized() else ():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, off)
        yield


def attention_of(config: Any) -> str:
    return str(getattr(config, "_attn_implementation", ""))


def use_attention(config: Any, name: str | None) -> None:
    config._attn_implementation = name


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


def forget_mps() -> None:
    """Clear what transformers remembers of Apple's GPU."""
    if module := sys.modules.get("transformers.utils.import_utils"):
        getattr(module.is_torch_mps_available, "cache_clear", bool)()


def build_from_config(kind: Any, config: Any, dtype: Any, **options: Any) -> Any:
    return kind._from_config(config, **{dtype_argument(): dtype}, **options)


def dtype_argument() -> str:
    return "dtype" if release() >= (4, 56) else "torch_dtype"


def dtype_on_loading(config: Any, given: Any) -> Any:
    """Return the dtype that `from_pretrained` gives a checkpoint's weights."""
    import torch

    is_auto = given == "auto" or (given is None and release() >= (5, 0))
    dtype = (getattr(config, dtype_argument(), None) if is_auto else given) or torch.float32
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def name_after(model: Any, source: str) -> None:
    model.name_or_path = model.config._name_or_path = source


def checkpointing_switches(model: Any) -> list[tuple[Any, str]]:
    """Return the modules that recompute their activations, with the attribute that says so."""
    return [
        (m, name) for m in model.modules() for name in _CHECKPOINTING if vars(m).get(name) is True
    ]


def set_checkpointing(model: Any, is_on: bool) -> None:
    name = next(name for name in _CHECKPOINTING if hasattr(model, f"{name}_enable"))
    if is_on:
        getattr(model, f"{name}_enable")({"use_reentrant": False})
    else:
        getattr(model, f"{name}_disable")()


def layer_overrides(config: Any) -> dict[int, dict[str, Any]]:
    """Return the very table of what single layers set otherwise, in releases that have one."""
    return getattr(vars(config).get("_heterogeneity_spec"), "per_layer_overrides", {})
