from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING

from pytest_hftrain import probes
from pytest_hftrain.checks import DATA, check
from pytest_hftrain.core.finding import Finding, failed, passed, skipped
from pytest_hftrain.core.words import listed
from pytest_hftrain.setup.bench import Bench

if TYPE_CHECKING:
    from pytest_hftrain.probes.metrics import Trial

# A name only says what to expect of a metric. What it does is measured.
_FULL_MARKS = re.compile(r"(^|[_/ -])(acc|accuracy|exact|em)($|[_/ -](?!std|var|gap|ci|err))", re.I)
_HIGHER = re.compile(
    r"(^|[_/ -])(acc|accuracy|exact|f1|precision|recall)($|[_/ -](?!std|var|gap|ci|err))", re.I
)
_ZERO = re.compile(r"(^|[_/ -])(r?mse|mae|wer|cer)$", re.I)


@check(needs=["evaluation_runs"], explained_by=[*DATA, "evaluation_repeatable"])
def metrics_reward_targets(bench: Bench) -> Finding:
    """Perfect predictions score best, and the watched metric points the right way.

    `compute_metrics` is given perfect predictions and wrong ones, in the form that the evaluation
    gathered. An accuracy must be full and an error zero for the first. `greater_is_better` must
    agree with what the watched metric really does, or the run ends by loading its worst checkpoint.
    A probability threshold must not be applied to logits.
    """
    if not probes.evaluation.evaluation_splits(bench):
        return skipped("The trainer has no eval_dataset.")
    trials = probes.metrics.trial(bench)
    if direction := _direction(bench, trials):
        return direction
    findings = [_implausible(trial) for trial in trials]
    if trials and all(findings):
        assert findings[0]
        return findings[0]
    if trials:
        best = trials[findings.index(None)].perfect
        return passed(
            f"Perfect predictions score {listed((f'{k} {v:.3g}' for k, v in best.items()), 6)}.",
            perfect=best,
        )
    if (bench.trainer.args.metric_for_best_model or "").endswith("loss"):
        return passed("The best checkpoint is the one with the lowest loss.")
    has_metrics = bench.trainer.compute_metrics is not None
    return skipped(
        "Perfect predictions cannot be made in the form that compute_metrics takes."
        if has_metrics
        else "The trainer has no compute_metrics."
    )


def _direction(bench: Bench, trials: list[Trial]) -> Finding | None:
    arguments = bench.trainer.args
    watched = arguments.metric_for_best_model or ""
    evidence, rises = {}, None
    for trial in trials[:1]:
        names = [
            name
            for name in trial.perfect
            if f"_{watched}".endswith(f"_{name.removeprefix('eval_')}")
        ]
        name = max(names, key=len, default=None)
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
    mode = probes.schedule.schedule(bench).mode
    if mode and rises != (mode == "max"):
        return failed(
            f"The scheduler watches {watched!r} in mode {mode!r}, but {better} is better for it:"
            " the rate is cut while the model improves.",
            evidence,
            fix=f"lr_scheduler_kwargs={{'mode': {'max' if rises else 'min'!r}}}",
        )
    return None


def _implausible(trial: Trial) -> Finding | None:
    for name, value in trial.perfect.items():
        wrong = trial.wrong.get(name, math.nan)
        evidence = {
            "perfect predictions": f"{name} = {value:.4g}",
            "wrong predictions": f"{name} = {wrong:.4g}",
        }
        is_plain = not re.search(
            r"\d{1,2}$|class|label|balanced|macro|top|majority|baseline", name.replace("f1", "")
        )
        if _HIGHER.search(name) and is_plain and value == wrong and value in (1, 100):
            return failed(
                f"The metric {name} is perfect for wrong predictions too, so it says nothing of the"
                " model.",
                evidence,
                fix="compare the predictions with the labels, not one of them with itself",
            )
        is_short = _FULL_MARKS.search(name) and not any(
            math.isclose(value, full, rel_tol=1e-4) for full in (1, 100)
        )
        if (
            trial.reads_labels
            and is_plain
            and (is_short or (_ZERO.search(name) and value > 1e-3 * abs(wrong) and value > 1e-6))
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
    return _on_logits(trial.threshold)


def _on_logits(threshold: float | None) -> Finding | None:
    """A threshold that is round as a logit, and not as a probability, was meant as the latter."""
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
        f" as predicted only above {probability:.0%} probability.",
        fix="take the sigmoid of the logits first, or compare them with 0",
    )
