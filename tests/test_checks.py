"""Every check, on real trainers: silent on the sound ones, and one named finding on each fault."""

import collections
import functools
import inspect
import re

import kit
import pytest
import setups
import torch
from harness import FAULTY, SOUND, finding, findings, having

from pytest_hftrain.engine.catalog import CHECKS


def each(cases):
    """The first setup for each check is part of the short run, and the first two of .ci/run."""
    seen, parameters = collections.Counter(), []
    for case in cases:
        before = min((seen[name] for name in case.checks), default=2)
        marks = {0: [pytest.mark.smoke], 1: []}.get(before, [pytest.mark.slow])
        seen.update(case.checks)
        parameters.append(pytest.param(case, id=case.factory.__name__, marks=marks))
    return pytest.mark.parametrize("case", parameters)


def examined(case):
    for library in case.needs:
        pytest.importorskip(*library.split(">="))
    return findings(case.factory, **case.settings)


@each(SOUND)
def test_sound_setup_raises_no_alarm(case):
    found = examined(case)
    alarms = having(found, "failed", "errored", "warned")
    if case.pattern:
        assert found["loss_rewards_targets"].outcome == "warned"
        assert case.pattern in alarms.pop("loss_rewards_targets")
    assert not alarms, "\n".join(f"{name}: {text}" for name, text in alarms.items())
    assert {
        name: found[name].message for name in case.checks if found[name].outcome != "passed"
    } == {}


@each(FAULTY)
def test_fault_gets_one_finding_that_names_it(case):
    found = examined(case)
    (name,) = case.checks
    alarms = having(found, "failed", "errored", "warned")
    assert list(alarms) == [name], "\n".join(f"{name}: {text}" for name, text in alarms.items())
    assert found[name].outcome == case.outcome, found[name].message
    assert re.search(case.pattern, found[name].message, re.S), found[name].message
    assert len(found[name].message) <= 1200


def test_rows_that_are_mixed_at_random_are_not_said_to_be_preserved():
    found = finding(setups.collators.mixup, "collator_preserves_rows")
    assert found.outcome == "skipped"
    assert "at random" in found.message


def test_scores_that_do_not_line_up_with_the_mask_leave_the_padding_unexamined():
    setup = functools.partial(
        setups.preferences.loss_applies_the_head_itself, shows=lambda states: dict(logits=states)
    )
    found = finding(setup, "padding_masked")
    assert found.is_gap
    assert "do not line up" in found.message


def test_every_check_is_seen_to_pass_and_to_fail():
    """Those that need a GPU, a flag, a file or a program are in modules of their own."""
    elsewhere = ("gpu", "export", "loop", "sharding")
    usual = {n for n, c in CHECKS.items() if c.stage not in elsewhere and not c.asked_by}
    assert {name for case in SOUND for name in case.checks} == usual
    assert {case.checks[0] for case in FAULTY} == usual
    sources = {name: inspect.getsource(inspect.getmodule(CHECKS[name].judge)) for name in usual}
    only_warn = {n for n in usual if "warned(" in sources[n] and "failed(" not in sources[n]}
    assert {case.checks[0] for case in FAULTY if case.outcome == "failed"} == usual - only_warn


@pytest.mark.parametrize(
    "name", ["layers_in_a_plain_list", "counter_in_a_closure", "default_collator_on_unequal_rows"]
)
def test_verdicts_are_the_same_in_reverse_order_and_alone(name):
    (factory,) = (case.factory for case in FAULTY if case.factory.__name__ == name)

    def outcomes(names):
        return {n: (one.outcome, one.blocked_by) for n, one in findings(factory, names).items()}

    together = outcomes(CHECKS)
    assert outcomes(reversed(CHECKS)) == together
    for check in ("resume_matches", "overfits_one_batch", "padding_masked"):
        assert outcomes([check]) == {check: together[check]}


@pytest.mark.parametrize("name", ["f1", "rouge1", "pearson", "classification_accuracy", "mae"])
def test_a_metric_of_known_direction_must_rank_perfect_predictions_first(name):
    def judged(is_turned):
        def metrics(prediction):
            share = kit.accuracy(prediction)["accuracy"]
            return {name: 1 - share if is_turned != (name == "mae") else share, "mystery": -share}

        setup = functools.partial(setups.tasks.sequence_classification, compute_metrics=metrics)
        return finding(setup, "metrics_reward_targets")

    assert judged(is_turned=True).outcome == "failed"
    assert (judged(False).outcome, judged(False).measured["not_judged"]) == ("passed", ["mystery"])


def test_rewards_that_tie_on_a_stand_in_are_not_blamed():
    pytest.importorskip("trl", "1.0")
    found = finding(
        setups.preferences.reward_that_nothing_earns, "loss_rewards_targets", shrink=True
    )
    assert (found.outcome, found.is_gap) == ("skipped", True), found.message


COMPARISONS = (
    "accumulation_equivalent",
    "rows_independent",
    "checkpoint_reloads",
    "resume_matches",
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [case for case in FAULTY + SOUND if set(case.checks) & set(COMPARISONS)],
    ids=lambda case: case.factory.__name__,
)
def test_comparisons_give_the_same_verdicts_on_bfloat16_weights(case):
    def in_bfloat16():
        trainer = case.factory()
        has_adapter = hasattr(trainer.model, "peft_config")  # which PEFT keeps in float32
        for name, weight in trainer.model.named_parameters():
            is_adapters = has_adapter and weight.requires_grad and "norm" not in name
            if weight.is_floating_point() and not is_adapters:
                weight.data = weight.data.bfloat16()
        trainer.args.learning_rate = max(trainer.args.learning_rate, 1e-2)  # or it rounds away
        for group in trainer.optimizer.param_groups if trainer.optimizer else ():
            group["lr"] = 0.5
        return trainer

    for library in case.needs:
        pytest.importorskip(*library.split(">="))
    names = set(case.checks) & set(COMPARISONS)
    for found in findings(in_bfloat16, names, **case.settings).values():
        assert found.outcome == (case.outcome if case in FAULTY else "passed"), found.message


def test_an_adapter_in_bfloat16_that_is_loaded_as_float32_reloads():
    def make():
        return kit.language_model(net=setups.tasks.lora(use_dora=True).bfloat16())

    assert finding(make, "checkpoint_reloads").outcome == "passed"


@pytest.mark.parametrize("seed", range(5))
def test_a_small_adapter_learns_its_batch_from_any_start(seed):
    def make():
        torch.manual_seed(seed)
        net = setups.tasks.lora(target_modules=["q_proj", "v_proj"])
        return kit.language_model(kit.answers(seed=seed), net=net, learning_rate=2e-4)

    found = finding(make, "overfits_one_batch")
    assert found.outcome == "passed", found.message
    assert found.measured["steps"] <= 60
