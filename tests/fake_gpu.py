"""A stand-in for a GPU's memory, and a CUDA machine that is imitated or real."""

import contextlib

import pytest
import torch

from pytest_hftrain.compat import trainer_names
from pytest_hftrain.core import environment
from pytest_hftrain.probes.capacity.byte_counter import ByteCounter
from pytest_hftrain.sandbox.no_gpu import cuda_calls, substitutes
from pytest_hftrain.step import gpu_memory


class StandIn(ByteCounter):
    name, capacity = "card", 10**9

    def __torch_dispatch__(self, *args, **kwargs):
        result = super().__torch_dispatch__(*args, **kwargs)
        if self.live > self.capacity:
            raise RuntimeError("CUDA out of memory")
        return result

    def reset_peak(self):
        self.peak = self.live


class Reading:
    name = "card"

    def __init__(self, counter):
        self.allocated, self.peak = lambda: counter.live, lambda: counter.peak
        self.room, self.reset = lambda: counter.capacity, counter.reset_peak


def install(monkeypatch):
    """Return a function that sets its capacity."""

    @contextlib.contextmanager
    def watched(trainer):
        with StandIn() as counter:
            counter.count(trainer.model.parameters())
            yield [Reading(counter)]

    monkeypatch.setattr(gpu_memory, "why_missing", lambda: "")
    monkeypatch.setattr(gpu_memory, "require_in_use", lambda trainer: None)
    monkeypatch.setattr(gpu_memory, "watched", watched)
    return lambda capacity: monkeypatch.setattr(StandIn, "capacity", capacity)


class Real:
    """The machine as it is."""

    def __init__(self, monkeypatch):
        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")

    def have_two(self):
        if torch.cuda.device_count() != 2:
            pytest.skip("needs two visible GPUs")

    def have_paged_memory(self):
        return pytest.importorskip("bitsandbytes").functional

    def run_out_of_memory(self):
        torch.empty(2**42, dtype=torch.uint8, device="cuda")

    def in_fp16(self, factory, **keywords):
        return factory(fp16=True, **keywords)


class Imitated:
    """A CPU that answers the libraries as a CUDA machine does, where they ask."""

    def __init__(self, monkeypatch):
        if torch.cuda.is_available():
            pytest.skip("needs a machine without CUDA")
        self._patch = monkeypatch.setattr
        for module in (substitutes, cuda_calls):
            self._patch(module, "lacks_gpu", lambda: False)

    def have_two(self):
        """TrainingArguments takes `n_gpu` from this count, and the Trainer wraps above one."""

        def wrap(wrapper, module):
            torch.nn.Module.__init__(wrapper)
            wrapper.module, wrapper.device_ids = module, [0, 1]

        def forward(wrapper, *args, **kwargs):
            if len(wrapper.device_ids) > 1:
                raise RuntimeError("NCCL deadlocks under CUDA_LAUNCH_BLOCKING")
            return wrapper.module(*args, **kwargs)

        self._patch(torch.cuda, "device_count", lambda: 2)
        self._patch(environment, "gpus", lambda: [("Stand-in", "1.0")] * 2)
        self._patch(torch.nn.DataParallel, "__init__", wrap)
        self._patch(torch.nn.DataParallel, "forward", forward)

    def have_paged_memory(self):
        """Return the module of bitsandbytes that allocates it."""
        library = pytest.importorskip("bitsandbytes")

        def paged(*shape, dtype, device):
            buffer = torch.empty(shape, dtype=dtype)
            buffer.is_paged, buffer.page_deviceid = True, None
            return buffer

        self._patch(library.optim.optimizer, "_PAGED_DEVICE_TYPES", {"cpu"})
        self._patch(library.functional, "get_paged", paged)
        self._patch(library.functional, "prefetch_tensor", lambda *_, **__: None)
        self._patch(library.functional, "fill", torch.Tensor.fill_)
        return library.functional

    def run_out_of_memory(self):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 4096.00 GiB.")

    def in_fp16(self, factory, **keywords):
        """Accelerate makes its GradScaler with torch's defaults, and only on a GPU."""
        trainer = factory(**keywords)
        trainer_names.use_autocast(trainer, "fp16")
        assert trainer.accelerator.scaler.get_scale() == 65536
        return trainer
