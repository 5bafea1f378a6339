"""Real ranks in processes of their own. A launch takes seconds, so setups hold several faults."""

import re

import psutil
import pytest
from harness import alarms, findings

from pytest_hftrain.engine.catalog import STAGES
from pytest_hftrain.setup import jobs

RANKS = STAGES["ranks"]


def on_two(name):
    return findings(None, RANKS, target=f"on_ranks:{name}", ranks=2)


def assert_found(found, **patterns):
    assert alarms(found).keys() == patterns.keys(), alarms(found)
    for name, pattern in patterns.items():
        assert found[name].outcome == "failed"
        assert re.search(pattern, found[name].message, re.S), found[name].message


@pytest.mark.smoke
def test_a_sound_setup_passes_all(project):
    result, setups = project.check("--hftrain=on_ranks:sound", "--hftrain-ranks=2", "-m", "ranks")
    assert {n: c["outcome"] for n, c in setups["on_ranks:sound"].items()} == dict.fromkeys(
        RANKS, "passed"
    )
    assert result.ret == 0
    assert list(project.path.iterdir()) == []


def test_an_unused_layer_is_named():
    assert_found(
        on_two("with_a_spare_layer"),
        ranks_finish_steps=r"unused +spare.weight.*unused_parameters=True",
    )


def test_a_trainer_written_for_one_process():
    assert_found(
        on_two("written_for_one_process"),
        ranks_split_rows=r"same rows in the same order",
        ranks_evaluate_once=r"gets 22 rows for an evaluation set of 11",
        ranks_save_once=r"head.pt",
    )


def test_a_loss_that_bypasses_the_wrapper():
    assert_found(
        on_two("bypassing"), replicas_stay_equal=r"bypasses the DistributedDataParallel wrapper"
    )


def test_sharding_and_scaling_by_hand():
    assert_found(
        on_two("sharded_and_scaled_by_hand"),
        ranks_split_rows=r"50% of the rows reach no rank",
        ranks_match_one_process=r"0.5 times that of one process",
    )


@pytest.mark.slow
def test_a_tower_that_a_gather_cuts_off_is_named():
    assert_found(
        on_two("gathering_all_without_gradients"),
        ranks_match_one_process=r"never train.*no gradient +passages.weight.*all_gather",
    )


@pytest.mark.slow
def test_negatives_from_other_ranks_as_constants_only_warn():
    found = on_two("gathering_the_others_without_gradients")
    assert list(alarms(found)) == ["ranks_match_one_process"]
    assert found["ranks_match_one_process"].outcome == "warned"
    assert "the loss is the same" in found["ranks_match_one_process"].headline


@pytest.mark.slow
@pytest.mark.parametrize("name", ["finding_the_spare_layer", "gathering_as_the_fix_says"])
def test_the_fix_works(name):
    found = on_two(name)
    assert alarms(found) == {}
    assert found["ranks_match_one_process"].outcome == "passed"


@pytest.mark.slow
def test_a_rank_that_dies_without_raising():
    assert_found(on_two("dying"), ranks_finish_steps=r"Rank 1 died.*exited with status 3")


@pytest.mark.slow
def test_a_deadlock_gives_each_stack_and_leaves_no_process(monkeypatch):
    monkeypatch.setattr(jobs, "_IDLE_SECONDS", 4)
    found = on_two("deadlocked")
    assert_found(found, ranks_finish_steps=r"deadlock.*rank 0 .*recv.*on_step_end.*rank 1 .*recv")
    command_lines = [
        " ".join(p.info["cmdline"] or ())
        for p in psutil.process_iter(["cmdline", "ppid"])
        if p.info["ppid"] in (1, psutil.Process().pid)
    ]
    assert not [line for line in command_lines if jobs.__name__ in line]


def test_without_the_flag_they_skip_and_build_nothing():
    found = findings(lambda: 1 / 0, RANKS)
    assert {one.headline for one in found.values()} == {"It runs with --hftrain-ranks."}
