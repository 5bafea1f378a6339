"""Watches the model's calls in a run: what it is given, and in which mode."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainerCallback

from pytest_hftrain.probes.batches import columns_of, copied
from pytest_hftrain.setup.bench import seeded
from pytest_hftrain.setup.patches import Patches
from pytest_hftrain.tasks.detect import scores_of

_ABOUT_THE_LOSS = (
    "labels",
    "shift_labels",
    "num_items_in_batch",
    "fused_lm_head",
    "score_ids",
    "support_ids",
)


@dataclass
class Calls:
    inputs: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    """Those of the first call that trains."""
    dropping: dict[int, bool] = field(default_factory=dict)
    """For each step, whether dropout layers were in training mode. Empty where there are none."""


class CallWatch(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, patches: Patches) -> None:
        self.facts = Calls()
        self._trainer, self._patches = trainer, patches

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        hook = self._trainer.model.register_forward_pre_hook(self._note, with_kwargs=True)
        self._patches.callback(hook.remove)

    def _note(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.is_grad_enabled():
            return
        if self.facts.inputs is None and not any(
            t.requires_grad for t in columns_of(kwargs).values()
        ):
            self.facts.inputs = copied(args), copied(kwargs)
        if layers := [m for m in model.modules() if isinstance(m, torch.nn.Dropout) and m.p > 0]:
            self.facts.dropping[self._trainer.state.global_step + 1] = any(
                m.training for m in layers
            )


def outputs(trainer: Any, model: Any, calls: Calls) -> torch.Tensor | None:
    """Return what `model` gives, in evaluation mode, for the inputs that were noted."""
    if calls.inputs is None:
        return None
    args, kwargs = calls.inputs
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad(), seeded(), trainer.accelerator.autocast():
            model.eval()
            try:
                output = model(
                    *copied(args),
                    **{k: copied(v) for k, v in kwargs.items() if k not in _ABOUT_THE_LOSS},
                )
            except (TypeError, ValueError, AttributeError, RuntimeError):  # it needs its targets
                output = model(*copied(args), **copied(kwargs))
    finally:
        for module, mode in modes:
            module.training = mode
    found = scores_of(output)
    if found is None:
        found = next(iter(columns_of(output).values()), None)
    return None if found is None else found.float().cpu()
