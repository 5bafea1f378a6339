"""Watches a run's save, and keeps what the model gave at that moment."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from pytest_hftrain.core.finding import Raised
from pytest_hftrain.core.frames import is_users
from pytest_hftrain.probes import calls, updates
from pytest_hftrain.probes.ragged import Array
from pytest_hftrain.setup.bench import Bench
from pytest_hftrain.setup.reach import plain_state


@dataclass
class Saved:
    folder: Path | None = None
    step: int = 0
    is_checkpoint: bool = True
    """False where the run saves none, and `save_model` was called after it."""
    byte_count: int = 0
    kept: int = 1
    """How many checkpoints the whole run leaves on disk."""
    weights: Mapping[str, Array] = field(default_factory=dict)
    outputs: torch.Tensor | None = None
    outputs_raised: Raised | None = None
    state: Mapping[str, Any] = field(default_factory=dict)
    """The numbers that the user's own objects held."""
    not_loaded_at_end: list[str] = field(default_factory=list)
    """Weights that `load_best_model_at_end` did not put back."""
    unserializable: tuple[str, str] | None = None
    """A key of the log that JSON cannot hold, and the type of its value."""
    scattered: list[str] = field(default_factory=list)
    """Weights that are not contiguous."""


class SaveWatch(TrainerCallback):  # type: ignore[misc]
    def __init__(self, bench: Bench, trainer: Any, noted: calls.Calls) -> None:
        self.facts = Saved()
        self._bench, self._trainer, self._calls = bench, trainer, noted

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._note(Path(args.output_dir, f"checkpoint-{state.global_step}"))
        by_steps = args.save_strategy == "steps" and state.save_steps
        saves = (
            math.ceil(state.max_steps / state.save_steps)
            if by_steps
            else min(state.num_train_epochs, state.max_steps)
        )
        self.facts.kept = min(saves, args.save_total_limit or saves)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint:
            now = updates.excerpts(self._trainer.model)
            self.facts.not_loaded_at_end = updates.differing(self.facts.weights, now)

    def save_at_the_end(self) -> None:
        folder = Path(self._trainer.args.output_dir, "final")
        self.facts.is_checkpoint = False
        self._trainer.save_model(str(folder))
        self._note(folder)

    def _note(self, folder: Path) -> None:
        facts, trainer = self.facts, self._trainer
        facts.folder, facts.step = folder, trainer.state.global_step
        facts.byte_count = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        facts.weights, facts.state = updates.excerpts(trainer.model), plain_state(trainer)
        found = self._bench.attempt(lambda: calls.outputs(trainer, trainer.model, self._calls))
        facts.outputs, facts.outputs_raised = (
            (None, found) if isinstance(found, Raised) else (found, None)
        )

    def explain_failure(self) -> None:
        trainer = self._trainer
        self.facts.scattered = [
            n
            for n, t in trainer.model.state_dict().items()
            if isinstance(t, torch.Tensor) and not t.is_contiguous()
        ]
        for entry in trainer.state.log_history:
            for key, value in entry.items():
                try:
                    json.dumps(value)
                except (TypeError, ValueError):
                    self.facts.unserializable = (
                        key,
                        f"{type(value).__module__}.{type(value).__name__}",
                    )


def saves_in_its_own_way(trainer: Any, method_names: tuple[str, ...]) -> bool:
    methods = (getattr(type(trainer), name, None) for name in method_names)
    return any(is_users(getattr(m, "__wrapped__", m).__code__.co_filename) for m in methods if m)
