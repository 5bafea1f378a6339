"""Every check, in the order in which it is collected."""

from __future__ import annotations

import importlib

from pytest_hftrain.checks import Check

STAGES = {
    "setup": ["trainer_builds"],
    "data": [
        "inputs_reach_model",
        "rows_load",
        "ids_below_vocab",
        "labels_in_range",
        "lengths_below_positions",
        "stop_token_trained",
    ],
    "batch": ["collator_pads"],
    "model": ["params_trainable", "adapter_wired", "loss_has_grad_fn", "gradients_reach_params"],
    "training": ["overfits_one_batch", "memory_stable"],
    "evaluation": ["evaluation_runs"],
}

CHECKS: dict[str, Check] = {
    name: getattr(importlib.import_module(f"pytest_hftrain.checks.{stage}.{name}"), name)
    for stage, names in STAGES.items()
    for name in names
}
