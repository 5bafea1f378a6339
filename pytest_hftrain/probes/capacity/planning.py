"""Works out the plan of the real job: its steps, tokens, checkpoints and time."""

import contextlib
import dataclasses
import math

import torch

from pytest_hftrain.core.finding import CannotJudge, Raised
from pytest_hftrain.core.plan import Plan
from pytest_hftrain.data.splits import all_splits, train_split
from pytest_hftrain.probes.capacity import forecast, real_size
from pytest_hftrain.probes.export import timeline
from pytest_hftrain.sampling import largest_batch, sequences, small_batches
from pytest_hftrain.setup.under_test import Setup, probe
from pytest_hftrain.step import trace
from pytest_hftrain.step.live import LiveStep, inside_training
from pytest_hftrain.step.updates import inner_optimizer
from pytest_hftrain.tasks.task import Task
from pytest_hftrain.util.tensors import tensors_in


def as_far_as_known(setup: Setup) -> Plan:
    """Return the plan, with its time where that is asked for and can be forecast."""
    found = plan(setup)
    if setup.settings.gpu:
        with contextlib.suppress(CannotJudge):
            found = timed(setup)
    setup.gaps.clear()  # the checks report them, and here such a figure is None
    return found


def timed(setup: Setup) -> Plan:
    found, step = plan(setup), forecast.step_seconds(setup)
    low, high = (seconds * found.steps / 3600 for seconds in (step.least, step.most))
    gpu_hours = low * found.processes, high * found.processes
    return dataclasses.replace(
        found, gpu=setup.settings.gpu, hours=(low, high), gpu_hours=gpu_hours
    )


@probe("working out the plan of the run")
def plan(setup: Setup) -> Plan:
    training, layout, train = setup.training, setup.sandbox.layout, train_split(setup)
    processes = (layout.processes if layout.is_counted else 1) * setup.sandbox.gpus.replicas
    checkpoints = disk = None
    if setup.is_loop:
        all_splits(setup)  # which follows the loop
        training = setup.training
        if not training.planned_rates or not timeline.of_loop(setup).is_counted:
            raise CannotJudge("The loop was cut short here, and its length is not known.")
        steps = math.ceil(training.planned_steps / processes)
    else:
        steps, checkpoints, each = inside_training(
            setup, small_batches.first_batch(setup), lambda live: _at_the_start(setup, live)
        )
        disk = each and each * checkpoints
    arguments, task = training.arguments, trace.task(setup)
    each_pass = arguments.train_batch_size if task.generates_batches else train.batch_size
    batch = each_pass * arguments.gradient_accumulation_steps * processes
    rows: float = steps * batch
    if train.is_whole and len(train) and not train.drops_last:  # an epoch's last update is short
        epochs, rest = divmod(steps, math.ceil(len(train) / batch))
        rows = epochs * len(train) + rest * batch
    sample = sequences.sampled(setup, train) if task.tokens else []
    per_row = rows / (len({one.row for one in sample}) or 1)
    tokens = round(per_row * sum(_length(one, task) for one in sample))
    supervised = round(per_row * sum(int(one.supervised.sum()) for one in sample))
    has_targets = task.per_token or task.writes_text or task.answers
    return Plan(
        steps,
        processes,
        batch,
        tokens if sample else None,
        supervised if sample and has_targets else None,
        checkpoints,
        disk,
        setup.sandbox.replacements.is_sample and arguments.max_steps <= 0,
    )


def _length(one: sequences.Tokens, task: Task) -> int:
    """Return a row's tokens. Without a mask, what follows its last target is padding."""
    if task.mask or not task.writes_text or not task.per_token or not one.supervised.any():
        return int(one.real.sum())
    return int(one.supervised.nonzero()[0][-1]) + 1


def _at_the_start(setup: Setup, live: LiveStep) -> tuple[int, int, int | None]:
    training = live.training
    saves = training.planned_checkpoints if training.arguments.save_strategy != "no" else 0
    each = setup.attempt(lambda: _checkpoint_bytes(setup, live)) if saves else 0
    return training.planned_steps, saves, None if isinstance(each, Raised) else each


def _checkpoint_bytes(setup: Setup, live: LiveStep) -> int:
    weights = list(real_size.counts(live.model, setup.sandbox.stand_ins))
    trained = [(like, count) for like, count in weights if like.requires_grad]
    saved = trained if getattr(live.model, "peft_config", None) else weights
    total = sum(count * like.element_size() for like, count in saved)
    if live.training.arguments.save_only_model:
        return total
    largest_batch.give_gradients(live)
    live.step_optimizer()
    state = tensors_in(inner_optimizer(live.training.optimizer).state.values())
    own = sum(p.numel() for p in live.model.parameters() if p.requires_grad)
    per_value = sum(tensor.nbytes for tensor in state) / (own or 1)
    # Both libraries save the trained weights once more, in a form of their own.
    per_value += torch.float32.itemsize * bool(setup.sandbox.layout.library)
    return total + round(per_value * sum(count for _, count in trained))
