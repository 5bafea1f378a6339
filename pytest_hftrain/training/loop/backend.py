"""The `Training` of a loop. Its step is the loop's own body, up to the backward pass."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from transformers.feature_extraction_utils import FeatureExtractionMixin
from transformers.image_processing_base import ImageProcessingMixin

from pytest_hftrain.core.finding import Raised
from pytest_hftrain.sandbox.sandbox import Sandbox
from pytest_hftrain.target.loop.search import Loop
from pytest_hftrain.training.interface import Hook, Phase, Run, Step, Training
from pytest_hftrain.training.loop.columns import Columns, Prompts
from pytest_hftrain.training.loop.optimizers import Optimizers
from pytest_hftrain.training.loop.step import Leave, Stepper
from pytest_hftrain.util.batches import columns_of, copied, mapped
from pytest_hftrain.util.object_graph import reachable
from pytest_hftrain.util.seeds import reseed

_PROCESSORS = (
    ProcessorMixin,
    ImageProcessingMixin,
    FeatureExtractionMixin,
    PreTrainedTokenizerBase,
)
_MOST_BATCHES, _SECONDS = 64, 2
_MEANT_FOR_A_GPU = re.compile("cuda|accelerat|lightning")
_ASKS_FOR_THE_CPU = re.compile(r"""accelerator ?= ?["']cpu|\bcpu ?= ?True""")


@dataclasses.dataclass
class LoopArguments:
    """What a loop was seen to do, under the names of the Trainer's settings."""

    device: Any
    train_batch_size: int
    learning_rate: float
    dataloader_num_workers: int
    use_cpu: bool
    gradient_checkpointing: bool
    gradient_accumulation_steps: int = 1
    max_grad_norm: float = 0.0
    bf16: bool = False
    fp16: bool = False
    output_dir: str = ""
    world_size: int = 1
    max_steps: int = -1
    num_train_epochs: float = 1
    eval_strategy: str = "own"
    save_strategy: str = "own"
    auto_find_batch_size: bool = False
    batch_eval_metrics: bool = False
    eval_accumulation_steps: int | None = None
    eval_do_concat_batches: bool = True
    prediction_loss_only: bool = False
    metric_for_best_model: Any = None
    greater_is_better: bool | None = None
    save_only_model: bool = False
    resume_from_checkpoint: str | None = None


class LoopTraining(Training):
    """The training of a loop. What its plan is, and what it evaluates, only its timeline shows."""

    name, is_loop, sharding = "loop", True, ""
    reference = compute_metrics = reduce_scores = loss_function = rollout_config = scheduler = None
    rewards = reward_models = own_callbacks = logs = ()
    counts_tokens = makes_model_anew = loads_best_at_end = False
    has_own_loss = has_own_save = True
    label_names = ("labels",)
    steps_taken, planned_steps, planned_epochs, planned_checkpoints = 0, 5, 1, 0
    epochs_taken = log_period = eval_data = None
    arguments: LoopArguments

    def __init__(self, sandbox: Sandbox, announce: Callable[[str], None]) -> None:
        self._sandbox, self._announce = sandbox, announce
        self._loop: Any = None
        self._columns: Columns | None = None
        self._eval_loaders: dict[int, Any] = {}

    @property
    def source(self) -> Any:
        return self._loop

    @source.setter
    def source(self, loop: Loop | None) -> None:
        self._loop, self._columns = loop, None
        if loop is None:
            return
        self.model, self.wrapped_model = loop.model, loop.model
        self.first_step_raised = loop.start.raised
        others = enumerate(dict.fromkeys(loop.other_models), 2)
        self.models = {"model": loop.model} | {f"model {n}": other for n, other in others}
        self.scaler = next((one for one in loop.scalers if one.is_enabled()), None)
        self.optimizer = Optimizers.of(loop.optimizers, self.scaler)
        self.train_data, self.collator = loop.train_dataset, loop.data_collator
        held = [one for _, one in reachable(loop.variables, "", _is_no_module)]
        found = (one for kind in _PROCESSORS for one in held if isinstance(one, kind))
        self.processor = next(found, None)
        self.devices = [one for one in held if isinstance(one, torch.device)]
        text = "\n".join(self._sandbox.sources.texts())
        is_for_a_gpu = _MEANT_FOR_A_GPU.search(text) and not _ASKS_FOR_THE_CPU.search(text)
        self.arguments = getattr(self, "arguments", None) or LoopArguments(
            next(loop.model.parameters()).device,
            _batch_size(loop.train_loader) or 1,
            max(float(g.get("initial_lr", g.get("lr")) or 0) for g in self.optimizer.param_groups),
            getattr(loop.train_loader, "num_workers", 0),
            not is_for_a_gpu,
            bool(getattr(loop.model, "is_gradient_checkpointing", False)),
        )

    @property
    def columns(self) -> Columns:
        if self._columns is None:
            loop, stepper = self._loop, Stepper(self._loop)
            if loop.train_loader is not None:
                self._columns = Columns(stepper, loop.start.batch, _batch_size(loop.train_loader))
            if self._columns is None or not self._columns.is_fed:
                loop.start.is_fed = False
                self._columns = Columns(stepper, next(iter(stepper.items(1)), None), None)
            self.generates = self._columns.generates
            self.arguments.bf16 = self._columns.precision is torch.bfloat16
            self.arguments.fp16 = self._columns.precision is torch.float16
        return self._columns

    def train_loader(self) -> Any:
        columns = self.columns
        if self._loop.start.is_fed:
            return self._named(self._loop.train_loader)
        deadline, batches = time.monotonic() + _SECONDS, dict[bytes, Any]()
        for item in columns.stepper.items(_MOST_BATCHES):
            batch = columns.named(item)
            key = b"".join(t.float().numpy().tobytes() for t in columns_of(batch).values())
            batches.setdefault(key, batch)
            if time.monotonic() > deadline:
                break
        self._sandbox.note(
            "the loop takes its batches from no DataLoader, so the first that it makes stand for"
            " its rows"
        )
        return DataLoader(list(batches.values()), None, collate_fn=copied)  # type: ignore[arg-type]

    def _named(self, loader: Any) -> Any:
        named = copy.copy(loader)
        named.collate_fn = lambda rows: self.columns.named(loader.collate_fn(rows))
        return named

    def evaluates_on(self, loaders: Sequence[Any]) -> None:
        """Take these for the evaluation sets, as far as their rows are like those of training."""
        for loader in loaders if self._loop.start.is_fed else ():
            with contextlib.suppress(Exception):  # as for test rows without labels
                batch = self.columns.named(self.columns.stepper.first_batch_of(loader))
                if isinstance(batch, Prompts) or batch.keys() - {"labels"}:
                    self._eval_loaders.setdefault(id(loader.dataset), loader)
        sets = [loader.dataset for loader in self._eval_loaders.values()]
        several = {str(number): data for number, data in enumerate(sets, 1)}
        self.eval_data = several if len(sets) > 1 else next(iter(sets), None)

    def is_spent(self) -> bool:
        """Return whether the body has stopped asking its loader, as through a used-up iterator."""

        def leave(*_: Any, **__: Any) -> None:
            raise Leave

        start = self._loop.start
        with contextlib.suppress(Exception):
            return start.is_fed and not self.columns.stepper.run(start.batch, leave).was_fed
        return True

    def eval_loader(self, data: Any) -> Any:
        return self._named(self._eval_loaders[id(data)])

    def run_steps(self, run: Run) -> None:
        self.steps_taken = 0
        if work := vars(self._loop).get("instead_of_a_step"):
            work(self._steps)
        assert run.until
        self.limit_loss_scale(run.loss_scale)
        updates = run.updates or [[Prompts(self._loop.start.batch)]]
        _tell(run, "on_start")
        while not self.steps_taken or not run.until(self.steps_taken):
            self._announce(f"training, step {self.steps_taken + 1}")
            reseed(self.steps_taken)
            if self.planned_rates:
                rates = self.planned_rates[min(self.steps_taken, len(self.planned_rates) - 1)]
                self.optimizer.set_rates(rates)
            _tell(run, "on_step_begin")
            for batch in updates[self.steps_taken % len(updates)]:
                self._step(self.model, self.to_device(copied(batch)))
            self._update()
            self.steps_taken += 1
            _tell(run, "on_step_end")
        _tell(run, "on_end")

    def _steps(self, batches: Sequence[Any]) -> Callable[[Any], Any]:
        return functools.partial(self._step, self.model)

    def _step(self, model: Any, batch: Any) -> Any:
        if "train" in vars(model):  # a probe keeps it out of training mode
            model.train()
        loss = self._loss(model, batch)
        with self.optimizer.held_back():
            torch.autograd.backward(self.scaler.scale(loss) if self.scaler else loss)
        return loss.detach()

    def _loss(self, model: Any, batch: Any) -> Any:
        return self.columns.run(batch).loss

    def _update(self) -> None:
        self.clip_gradients()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.model.zero_grad()

    def intercept_step(self, work: Callable[[Step], None]) -> Step:
        self._loop.instead_of_a_step = work  # there a rewind takes it off
        return self._steps

    def around(self, patches: Any, hook: Hook, wrapper: Callable[..., Any]) -> None:
        if hook in ("step", "loss"):
            patches.around(self, f"_{hook}", wrapper)

    def kept_columns(self) -> None:
        return None

    def to_device(self, batch: Any) -> Any:
        device = next(iter(self.devices), None) if self.arguments.device.type == "cpu" else None
        return mapped(batch, lambda _, tensor: tensor.to(device or self.arguments.device))

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        kind = self.columns.precision
        return (
            torch.autocast(self.arguments.device.type, kind) if kind else contextlib.nullcontext()
        )

    def clip_gradients(self) -> None:
        self.optimizer.unscale()
        if self.arguments.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.arguments.max_grad_norm)

    def predict(self, batch: Any, loss_only: bool, **generation: Any) -> Any:
        outputs = []

        def evaluate(run: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> None:
            with torch.no_grad():
                outputs.append(run(model.eval(), *args, **kwargs))
            raise Leave

        self.columns.run(self.to_device(batch), evaluate)
        return None, outputs, None

    def phase_of(self, raised: Raised, started: bool) -> Phase:
        if "_loss" in raised.functions:
            return "forward"
        return "update" if "_update" in raised.functions else "backward"


def _batch_size(loader: Any) -> int | None:
    """Return the rows of a batch. Under accelerate, only the sampler knows them."""
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None)


def _is_no_module(value: Any) -> bool:
    """Return whether to look into a value: a library's layers hold nothing of the program's."""
    return not type(value).__module__.startswith(("torch.nn", "transformers.models", "peft"))


def _tell(run: Run, event: str) -> None:
    for observer in run.observers:
        getattr(observer, event)()
