"""The conditions under which the trainer is built: seeded, and with each move to a device noted."""

from __future__ import annotations

import contextlib
import os
import random
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pytest_hftrain.core.frames import users_modules
from pytest_hftrain.util.patches import Patches
from pytest_hftrain.util.user_sources import Sources

if TYPE_CHECKING:
    from pytest_hftrain.sandbox.no_gpu.cuda_calls import StayOnCpu
    from pytest_hftrain.sandbox.no_gpu.device_tracking import Placement


class BuildContext:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._stay: StayOnCpu | None = None
        self.placement: Placement | None = None

    def install(self, patches: Patches) -> None:
        # Each rank has a seed of its own, so that an unseeded shuffle differs as it really would.
        seed = int(os.environ.get("RANK", "0"))
        patches.callback(random.setstate, random.getstate())
        random.seed(seed)

        def on_numpy(module: Any) -> None:
            patches.callback(module.set_state, module.get_state())
            module.seed(seed)

        def on_torch(torch: Any) -> None:
            generator = torch.default_generator
            patches.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
            self._follow_devices(patches, torch)

        patches.when_imported("numpy.random", on_numpy)
        patches.when_imported("torch", on_torch)
        patches.at("transformers.modeling_utils:PreTrainedModel.from_pretrained", self._load)

    def on_the_cpu(self, sources: Sources) -> contextlib.AbstractContextManager[None]:
        return self._stay.if_needed(sources) if self._stay else contextlib.nullcontext()

    def _follow_devices(self, patches: Patches, torch: Any) -> None:
        from pytest_hftrain.sandbox.no_gpu.cuda_calls import StayOnCpu
        from pytest_hftrain.sandbox.no_gpu.device_tracking import Placement

        self._stay = self._stay or StayOnCpu(self._note)
        patches.enter_context(self._stay)  # first, so that the next one sees the device as written
        self.placement = self.placement or Placement()
        for module in users_modules():  # pytest may have imported it, unobserved
            tensors = [value for value in vars(module).values() if type(value) is torch.Tensor]
            self.placement.mark(tensors, "unknown")
        patches.enter_context(self.placement)

    def _load(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        from pytest_hftrain.sandbox.no_gpu.device_tracking import host_at

        loaded = original(*args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        is_placed = kwargs.get("device_map") is not None or getattr(model, "is_quantized", False)
        assert self.placement
        self.placement.mark_model(model, "unknown" if is_placed else host_at(sys._getframe()))
        return loaded
