"""Runs the first steps as if the model were on a GPU, and finds the tensor that stays behind."""

from __future__ import annotations

import linecache
import re
import traceback
from dataclasses import dataclass
from typing import Any

from pytest_hftrain.core.finding import Frame
from pytest_hftrain.core.frames import is_users
from pytest_hftrain.probes import rehearsal, rollouts
from pytest_hftrain.probes.director import Director, stage
from pytest_hftrain.probes.evaluation import EvaluationWatch
from pytest_hftrain.setup import internals
from pytest_hftrain.setup.bench import Bench, probe
from pytest_hftrain.setup.patches import Patches
from pytest_hftrain.setup.placement import Host, Misplaced
from pytest_hftrain.setup.reach import reachable

# A branch that only a GPU takes may be the one that moves the tensor.
_MOVES_IF_CUDA = re.compile(
    r"""\.cuda\(|\.to\(\s*f?["']cuda|\.is_cuda|device\.type\s*[!=]=|set_default_(device|tensor)"""
)


@dataclass(frozen=True)
class Stray:
    kind: str
    """As `Misplaced` has it: "mixed", "indexed", "numpy" or "lengths"."""
    operation: str
    shape: tuple[int, ...]
    frames: tuple[Frame, ...]
    made_at: Frame | None
    held_by: str
    """The expression that reaches it from the trainer, if it is kept anywhere."""
    is_weight: bool
    may_be_moved: bool


@probe("following each tensor's device")
def stray(bench: Bench) -> Stray | None:
    run = rehearsal.rehearse(bench)
    plan = None if run.raised or run.evaluation_needs_all_rows else run.plan
    with bench.borrowed() as trainer, Patches() as patches:
        assert bench.building.placement
        mode = bench.building.placement.on_a_card([trainer.args.device, trainer.accelerator.device])
        director = Director(bench, lambda step: step >= 2, plan is not None, events_step=2)
        stage(bench, trainer, [update[:1] for update in run.updates], [director])
        if plan:
            EvaluationWatch(trainer, patches, plan)
        if not run.updates:
            rollouts.watch_rewards(trainer, patches)
        mode.mark_model(trainer.model, "card")
        patches.enter_context(internals.uncompiled())

        def train_and_evaluate() -> None:
            with mode:
                trainer.train()
                if plan and trainer.args.eval_strategy == "no":
                    trainer.evaluate()

        try:
            raised = bench.attempt(train_and_evaluate)
        except Misplaced as fault:
            return _describe(bench, trainer, fault)
        if raised:
            run.require_reached("its second step")
            raise bench.gap(raised)
    return None


def _describe(bench: Bench, trainer: Any, fault: Misplaced) -> Stray:
    stack = traceback.extract_tb(fault.__traceback__)
    origin = fault.place if isinstance(fault.place, Host) else Host()
    made = [traceback.FrameSummary(origin.file, origin.line, origin.function)] * bool(origin.file)
    files = {frame.filename for frame in (*stack, *made) if is_users(frame.filename)}
    storage = fault.stray.untyped_storage()
    holders = [
        (path, value)
        for root, name in ((trainer.model, "model"), (trainer, "trainer"))
        for path, value in reachable(root, name)
        if hasattr(type(value), "untyped_storage") and value.untyped_storage() is storage
    ]
    return Stray(
        fault.kind,
        fault.operation.strip("_"),
        tuple(fault.stray.shape),
        bench.sandbox.frames(stack),
        next(iter(bench.sandbox.frames(made)), None),
        holders[0][0] if holders else "",
        bool(holders) and type(holders[0][1]).__name__ == "Parameter",
        any(_has_branch_for_cuda(file) for file in files),
    )


def _has_branch_for_cuda(file: str) -> bool:
    source = "".join(linecache.getlines(file))
    return bool(_MOVES_IF_CUDA.search(source) and re.search(r"\bif\b.*(cuda|device|gpu)", source))
