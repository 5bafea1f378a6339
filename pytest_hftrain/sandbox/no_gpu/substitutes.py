"""Replaces the settings that need a launcher or, where there is none, a GPU."""

import functools
import re
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

from pytest_hftrain.compat import huggingface, trainer_names
from pytest_hftrain.core.launch.layout import DEEPSPEED
from pytest_hftrain.sandbox.no_gpu.sharding import Sharding
from pytest_hftrain.util.patches import Patches

_PRECISION = ("bf16", "fp16")
_HALVES = (*_PRECISION, "bf16_full_eval", "fp16_full_eval")
_TURNED_OFF = (
    *_HALVES, "tf32", "use_liger_kernel", "use_liger_loss", "activation_offloading", "use_vllm",
    "use_mps_device",
)  # fmt: skip
_INSTEAD_OF_PRECISION = "is replaced by float32 or, around 16-bit weights, by the CPU's autocast"
_PLACING = ("device_map", "max_memory", "tp_plan", "use_kernels", "use_flash_attention_2")
_PLACES_NOTHING = re.compile(r"None|False|cpu|\{'': (device\(type=)?'cpu'\)?\}")
_GPU_ATTENTION = ("flash", "flex", "kernels-")


@functools.cache
def lacks_gpu() -> bool:
    import torch

    others = (getattr(torch, name, None) for name in ("xpu", "npu", "hpu", "mlu", "musa"))
    return not torch.cuda.is_available() and not any(
        getattr(backend, "is_available", bool)() for backend in others
    )


def _needs_a_gpu(optim: str) -> bool:
    """Return whether it is an AdamW of a bitsandbytes that has no optimizers for a CPU yet."""
    if not re.fullmatch(r"(paged_)?adamw(_bnb)?_(8|32)bit", optim):
        return False
    installed = (one.version.split(".")[:2] for one in metadata.distributions(name="bitsandbytes"))
    return any(tuple(map(int, release)) < (0, 50) for release in installed)


class Substitutes:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self.configured: dict[str, Any] = {}
        """What was replaced, with the value that the setup gave it."""
        self.sharding = Sharding(note)
        self.is_for_a_forecast = False
        self.precision = ""
        """What the launch line asks for."""

    def install(self, patches: Patches) -> None:
        for name in ("from_pretrained", huggingface.FROM_CONFIG, "__init__"):
            patches.at(f"transformers.modeling_utils:PreTrainedModel.{name}", self._load)
        patches.at("transformers.training_args:TrainingArguments.__post_init__", self._arguments)
        patches.at("transformers.trainer:Trainer.__init__", self._trainer)
        # On some CPUs, some releases repack 4-bit weights at the first evaluation, for good.
        patches.when_imported(
            "bitsandbytes.nn.modules",
            lambda module: patches.around(module, "has_avx512bf16", lambda _: False, optional=True),
        )

    def _replace(self, name: str, value: Any, instead: str = "is turned off") -> None:
        self.configured[name] = value
        self._note(f"no GPU: {name}={value!r} {instead}")

    def _turn_off(self, arguments: Any) -> dict[str, bool]:
        """Return the precision flags that were on."""
        own = vars(arguments)
        self.sharding.take_out(arguments)
        if not lacks_gpu() or own.get("use_cpu"):
            return {}
        kept = _HALVES if self.sharding.is_real else ()  # the library casts by them
        flags = {name: True for name in _PRECISION if own.get(name) and name not in kept}
        if len(flags) > 1:
            raise ValueError("At most one of fp16 and bf16 can be True.")
        for name in _TURNED_OFF:
            if own.get(name) and name not in kept:
                self._replace(
                    name, True, _INSTEAD_OF_PRECISION if name in flags else "is turned off"
                )
                own[name] = False
        if own.get("ddp_backend") == "nccl":
            self._replace("ddp_backend", "nccl")
            own["ddp_backend"] = None
        optim = str(getattr(own.get("optim"), "value", own.get("optim")))
        if "apex" in optim or (_needs_a_gpu(optim) and not self.is_for_a_forecast):
            self._replace("optim", optim, "is replaced by adamw_torch")
            own["optim"] = "adamw_torch"
        return flags

    def _arguments(self, original: Callable[..., None], arguments: Any) -> None:
        is_exported = self.sharding.is_real and self.sharding.launch.sharding
        if self.precision and not (arguments.bf16 or arguments.fp16 or is_exported):
            setattr(arguments, self.precision, True)
        flags = self._turn_off(arguments)
        original(arguments)
        vars(arguments).update(flags)  # the program may choose its dtype by them

    def _trainer(
        self, original: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        given = trainer_names.arguments_among(*args, *kwargs.values())
        flags = self._turn_off(given[0]) if given else {}
        original(trainer, *args, **kwargs)
        if self.sharding.is_real:
            return
        halves = [
            p for p in trainer.model.parameters() if p.is_floating_point() and p.element_size() == 2
        ]
        # A CPU's autocast raises on tensors of the other 16-bit type, where a GPU's does not.
        own = halves and ("bf16" if "bfloat" in str(halves[0].dtype) else "fp16")
        # DeepSpeed updates a float32 copy of what trains, and so does FSDP in mixed precision.
        if own and (self.sharding.library == DEEPSPEED or (self.sharding and flags)):
            flags = flags or {own: True}
            for parameter in (p for p in halves if p.requires_grad):
                parameter.data = parameter.data.float()
        if self.is_for_a_forecast and self.sharding.library == DEEPSPEED:
            return  # it casts the weights, and uses no autocast
        # Code around 16-bit weights counts on autocast. Without any, float32 is faster and finer.
        if flags and not trainer.accelerator.native_amp and (halves or self.is_for_a_forecast):
            trainer_names.use_autocast(trainer, own or next(iter(flags)))

    def _load(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        configs = [v for v in (*args[1:], *kwargs.values()) if hasattr(type(v), "to_diff_dict")]
        kernels = [str(kwargs.get("attn_implementation")), *map(huggingface.attention_of, configs)]
        wanted = next((k for k in kernels if any(part in k for part in _GPU_ATTENTION)), None)
        if wanted and lacks_gpu():
            self._replace("attn_implementation", wanted, "is replaced by the default kernel")
            kwargs.pop("attn_implementation", None)
            for config in (config for config in configs if hasattr(config, "model_type")):
                huggingface.use_attention(config, None)
        for name in _PLACING:
            if not _PLACES_NOTHING.fullmatch(str(kwargs.get(name))) and lacks_gpu():
                self._replace(name, kwargs.pop(name), "is left out")
                if name == "device_map" and self.sharding.is_real:  # which ZeRO-3 refuses
                    kwargs[name] = {"": "cpu"}
        return original(*args, **kwargs)

    @property
    def spreads_the_model(self) -> bool:
        places = self.configured.get("device_map")
        return "tp_plan" in self.configured or (
            isinstance(places, Mapping) and len(set(map(str, places.values()))) > 1
        )
