from __future__ import annotations

import math
import re

from pytest_hftrain.checks import DATA, check
from pytest_hftrain.checks.evaluation import metric_names
from pytest_hftrain.checks.loop import evaluation_rules
from pytest_hftrain.core.finding import Finding, failed, passed, skipped, unexamined
from pytest_hftrain.core.words import listed, percent
from pytest_hftrain.probes.evaluation import metrics
from pytest_hftrain.rehearsal import evaluation, schedule
from pytest_hftrain.setup.under_test import Setup


@check(
    needs=["evaluation_runs"],
    explained_by=[*DATA, "evaluation_repeatable"],
    for_a_loop=evaluation_rules.plateau_direction,
    leaves_open="scores that the program computes by hand",
)
def metrics_reward_targets(setup: Setup) -> Finding:
    """Perfect predictions score best, and the watched metric points the right way.

    `compute_metrics` is given perfect predictions and wrong ones, in the form that the evaluation
    gathered. Each metric whose name gives its direction must rank the first above the second; the
    others are listed as not judged. An accuracy must be full and an error zero for the first.
    `greater_is_better` must agree with what the watched metric really does, or the run ends by
    loading its worst checkpoint. A probability threshold must not be applied to logits.

    - TrainingArguments(metric_for_best_model="wer")
    + TrainingArguments(metric_for_best_model="wer", greater_is_better=False)
    """
    if not evaluation.evaluation_splits(setup):
        return skipped("The trainer has no eval_dataset.")
    trials = metrics.trial(setup)
    if direction := _direction(setup, trials):
        return direction
    findings = [_implausible(trial) for trial in trials]
    if trials and all(findings):
        assert findings[0]
        return findings[0]
    if trials:
        return _ranked(setup, trials[findings.index(None)])
    if setup.training.compute_metrics is not None:
        return unexamined(
            "Perfect predictions cannot be made in the form that compute_metrics takes."
        )
    if (setup.training.arguments.metric_for_best_model or "").endswith("loss"):
        return passed("The best checkpoint is the one with the lowest loss.")
    return skipped("The trainer has no compute_metrics.")


def _ranked(setup: Setup, trial: metrics.Trial) -> Finding:
    """Pass on the metrics that were seen to rank perfect predictions first."""
    watched = _watched(setup, trial)
    judged = {
        name: value
        for name, value in trial.perfect.items()
        if trial.reads_labels
        and abs(value - trial.wrong.get(name, value)) > 0
        and (metric_names.direction(name) or name == watched)
    }
    others = [name for name in trial.perfect if name not in judged]
    if not judged:
        return unexamined(
            f"Not judged: {listed(others, 6) or 'no number is returned'}. No name says which way"
            " is better, or perfect and wrong predictions score alike."
        )
    return passed(
        f"Perfect predictions score {listed((f'{k} {v:.3g}' for k, v in judged.items()), 6)}."
        + (f" Not judged: {listed(others, 6)}." if others else ""),
        perfect=trial.perfect,
        not_judged=others,
    )


def _watched(setup: Setup, trial: metrics.Trial) -> str | None:
    """Return the metric by which the best checkpoint is chosen."""
    watched = f"_{setup.training.arguments.metric_for_best_model or ''}"
    names = [name for name in trial.perfect if watched.endswith(f"_{name.removeprefix('eval_')}")]
    return max(names, key=len, default=None)


def _direction(setup: Setup, trials: list[metrics.Trial]) -> Finding | None:
    arguments = setup.training.arguments
    watched = arguments.metric_for_best_model or ""
    evidence, rises = {}, None
    for trial in trials[:1]:
        name = _watched(setup, trial)
        if (
            name
            and trial.reads_labels
            and trial.perfect[name] != trial.wrong.get(name, trial.perfect[name])
            and math.isfinite(trial.perfect[name] + trial.wrong[name])
        ):
            rises = trial.perfect[name] > trial.wrong[name]
            evidence = {
                "perfect predictions": f"{trial.perfect[name]:.4g}",
                "wrong predictions": f"{trial.wrong[name]:.4g}",
            }
    if rises is None and re.search(r"(^|_)loss$", watched):
        rises = False
    if rises is None:
        return None
    better = "higher" if rises else "lower"
    if rises != bool(arguments.greater_is_better):
        return failed(
            f"The best checkpoint is chosen by {watched!r} with"
            f" greater_is_better={arguments.greater_is_better}, but {better} is better for it: the"
            " run keeps its worst model.",
            evidence,
            fix=f"TrainingArguments(greater_is_better={rises})",
        )
    mode = schedule.schedule(setup).mode
    if mode and rises != (mode == "max"):
        return failed(
            f"The scheduler watches {watched!r} in mode {mode!r}, but {better} is better for it:"
            " the rate is cut while the model improves.",
            evidence,
            fix=f"lr_scheduler_kwargs={{'mode': {'max' if rises else 'min'!r}}}",
        )
    return None


def _implausible(trial: metrics.Trial) -> Finding | None:
    for name, value in trial.perfect.items():
        wrong = trial.wrong.get(name, math.nan)
        evidence = {
            "perfect predictions": f"{name} = {value:.4g}",
            "wrong predictions": f"{name} = {wrong:.4g}",
        }
        if metric_names.is_share(name) and value == wrong and value in (1, 100):
            return failed(
                f"The metric {name} is perfect for wrong predictions too, so it says nothing of the"
                " model.",
                evidence,
                fix="compare the predictions with the labels, not one of them with itself",
            )
        if not trial.reads_labels:
            continue
        is_full = any(math.isclose(value, full, rel_tol=1e-4) for full in (1, 100))
        if (
            (metric_names.gives_full_marks(name) and not is_full)
            or (metric_names.is_distance(name) and value > max(1e-3 * abs(wrong), 1e-6))
            or (metric_names.is_share(name) and value == wrong == 0 and trial.has_every_class)
        ):
            return failed(
                f"Perfect predictions get {name} = {value:.4g}, so compute_metrics does not compare"
                " each prediction with its own label.",
                evidence,
                fix=(
                    "give both the same shape, so that they do not broadcast; leave out the labels"
                    " that are -100; for a causal model compare predictions[:, :-1] with"
                    " labels[:, 1:]"
                ),
            )
        sign = metric_names.direction(name)
        if sign * (wrong - value) > 0 and not math.isclose(
            value, wrong, rel_tol=1e-4, abs_tol=1e-6
        ):
            return failed(
                f"The metric {name} is better for wrong predictions than for perfect ones, though"
                f" {'higher' if sign > 0 else 'lower'} should be better.",
                evidence,
                fix=(
                    "look for argmin in place of argmax, a comparison or a sign that is turned"
                    " round, and classes in another order than the labels'"
                ),
            )
    return _on_logits(trial.threshold)


def _on_logits(threshold: float | None) -> Finding | None:
    """Return a finding if a threshold that was meant for probabilities is applied to logits.

    A threshold that is round as a logit, and not as a probability, was meant as the latter.
    """
    if threshold is None or not 0.05 < threshold < 0.95:
        return None
    probability = 1 / (1 + math.exp(-threshold))
    if (
        abs(threshold * 20 - round(threshold * 20)) > 0.01
        or abs(probability * 100 - round(probability * 100)) < 0.01
    ):
        return None
    return failed(
        f"compute_metrics applies its threshold of {threshold:.2g} to raw logits, so a label counts"
        f" as predicted only above {percent(probability)} probability.",
        fix="take the sigmoid of the logits first, or compare them with 0",
    )
