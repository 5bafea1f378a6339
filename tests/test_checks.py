"""Every check, on real trainers: silent on the sound ones, and one named finding on each fault."""

import re

import pytest
import setups
from harness import FAULTY, SOUND, finding, findings, having

from pytest_hftrain.engine.catalog import CHECKS


def each(cases):
    """The first setup for each check is part of the short run."""
    seen, parameters = set(), []
    for case in cases:
        marks = [] if seen.issuperset(case.checks) else [pytest.mark.smoke]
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


def test_every_check_is_seen_to_pass_and_to_fail():
    """Those that need a card, a flag or a file are in modules of their own."""
    usual = {name for name, check in CHECKS.items() if check.stage != "gpu" and not check.asked_by}
    assert {name for case in SOUND for name in case.checks} == usual
    assert {case.checks[0] for case in FAULTY if case.outcome == "failed"} == usual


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
