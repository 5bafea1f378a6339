"""What could not be examined is never a pass: each probe is made to raise in turn."""

import collections
import functools
import re
from pathlib import Path

import kit
import pytest
import test_sharding
import torch
import transformers as tf
from harness import FAULTY, finding, running
from setups import tasks

import pytest_hftrain
from pytest_hftrain.core.finding import CannotJudge
from pytest_hftrain.engine.catalog import REQUESTS, STAGES
from pytest_hftrain.probes.sharding import sharded_run
from pytest_hftrain.rehearsal import rehearsal
from pytest_hftrain.setup.under_test import Setup
from pytest_hftrain.util.batches import cropped

DECLARED = {
    f"{file.stem}.{name}"
    for file in Path(pytest_hftrain.__file__).parent.rglob("*.py")
    for name in re.findall(r"^@probe\(.*\)\ndef (\w+)", file.read_text("utf-8"), re.M)
}
# The probes that a sound setup does not need, and a faulty one that does.
FOR_FAULTS = {
    "accumulation.ignores_scale": "loss_function_ignores_the_count",
    "clips.recordings": "clips_declared_at_another_rate",
    "clips.too_short_to_spell": "clips_declared_at_another_rate",
    "rewards.rollouts": "dot_stops_at_the_newline",
    "rewards.studies": "dot_stops_at_the_newline",
    "serving.first_token": "seq2seq_targets_without_a_stop_token",
    "graph_breaks.backward_blowup": "square_root_at_zero",
    "graph_breaks.blowup": "logarithm_of_logits",
    "graph_breaks.cut_before": "forward_under_no_grad",
    "examples._by_row": "seq2seq_targets_without_a_stop_token",
    "independence.reads_pad_id": "decoder_classifier_looks_for_another_pad_id",
    "class_labels._hot_counts": "tuned_threshold_on_logits",
    "loader_order.repeats_for_each_worker": "stream_ignores_its_workers",
    "loader_order.shares_randomness": "workers_copy_one_generator",
    "objective.zero_factors": "loss_times_zero",
    "ranges.beyond_reach": "similarities_up_to_five",
    "ranges.raises": "dropout_layer_made_in_the_forward_pass",
    "metric_inputs.what_metrics_expected": "metric_given_logits",
    "resuming.repeated": "counter_in_a_closure",
    "empty_targets.identical_pairs": "half_of_the_pairs_alike",
    "padding.scored_by_the_loss": "joined_pairs_are_rewarded_the_wrong_way_round",
    "values.not_finite": "tuned_threshold_on_logits",
    "values.processor_settings": "pixels_divided_twice",
}
FOR_RANKS = {"rank_launch.own_epoch", "rank_launch.reference"}
FOR_A_GPU = {"allocation.growth", "headroom.fits", "precision.comparison", "precision.steps"}
FOR_SHARDING = {"sharded_run.contradiction", "sharded_run.first_rank", "sharded_run.real_ranks"}
# It only adds a line of evidence to the forecast.
OPTIONAL = {"step_time._seconds"}
STARTS_PROCESSES = {"rank_launch.launch", "forecast.forecast"}
# For these, what the model raises is the fact. One check reports it, and blocks the others.
REPORTED_BY = dict.fromkeys(["trace.trace", "rehearsal.rehearse"], "loss_has_grad_fn")
# The ranks are launched without this one's gradients, which a single check compares with.
REPORTED_BY["rank_launch.reference"] = "ranks_match_one_process"


class Sabotage:
    """Notes which probes each check needs, and has one of them fail."""

    def __init__(self, patch, left_out=STARTS_PROCESSES):
        self.needs, self.stack = collections.defaultdict(set), []
        self.victim, self.error, self.struck = None, None, set()
        original = Setup.fact

        def fact(setup, work, doing, args):
            name = f"{work.__module__.rpartition('.')[2]}.{work.__name__}"

            @functools.wraps(work)
            def sabotaged(*given):
                if self.error:
                    self.strike()
                if name in left_out:
                    raise CannotJudge("Left out.")
                return work(*given)

            self.needs[self.stack[-1]].add(name)
            self.stack.append(name)
            try:
                return original(setup, sabotaged, doing, args)
            finally:
                self.stack.pop()

        patch.setattr(Setup, "fact", fact)

    def strike(self, *_):
        if self.stack[-1:] == [self.victim]:
            self.struck.add((self.victim, self.error))
            raise self.error or ValueError("from the model")

    def reaches(self, name, probe):
        inner = self.needs[name] - {name}
        return name == probe or any(self.reaches(one, probe) for one in inner)

    def passes(self, runner, check):
        self.stack = [check]
        return runner.examine(check).outcome == "passed"

    def wrong_passes(self, setup, checks, probes, **settings):
        """Return the passes without a probe that raised our error, gave up, or met the model's."""
        self.victim, self.needs, wrong = None, collections.defaultdict(set), []
        hook = torch.nn.modules.module.register_module_forward_pre_hook(self.strike)
        with hook, running(setup, **settings) as (_, runner), runner.setup.sandbox.entered():
            for check in checks:
                self.passes(runner, check)
            facts = runner.setup._facts
            for probe in sorted(probes & set().union(*self.needs.values())):
                needy = [check for check in checks if self.reaches(check, probe)]
                spared = {
                    key: fact
                    for key, fact in facts.items()
                    if not self.reaches(".".join(key[0].split(".")[-2:]), probe)
                }
                for error in (TypeError("a slip"), CannotJudge("No way."), None):
                    runner.setup._facts, self.victim, self.error = dict(spared), probe, error
                    asked = [REPORTED_BY[probe]] if probe in REPORTED_BY and not error else needy
                    passed = [check for check in asked if self.passes(runner, check)]
                    if (probe, error) in self.struck:
                        wrong += [(probe, error, check) for check in passed]
        return wrong

    @property
    def victims(self):
        return {probe for probe, _ in self.struck}


def adapter_with_accumulation():
    options = dict(evaluation=kit.answers(8, 1), gradient_accumulation_steps=2)
    return kit.language_model(kit.answers(64), net=tasks.lora(), **options)


@pytest.mark.slow
def test_the_probes_of_sound_setups(monkeypatch):
    sabotage, checks = Sabotage(monkeypatch), [n for n, c in REQUESTS.items() if not c.is_review]
    probes = DECLARED - FOR_FAULTS.keys() - FOR_RANKS - FOR_A_GPU - FOR_SHARDING - OPTIONAL
    for setup in (tasks.sequence_classification, adapter_with_accumulation):
        assert sabotage.wrong_passes(setup, checks, probes, ranks=2, memory="1GiB") == []
    assert probes <= sabotage.victims


@pytest.mark.parametrize(("probe", "setup"), FOR_FAULTS.items())
def test_a_probe_that_a_fault_needs(probe, setup, monkeypatch):
    (case,) = (case for case in FAULTY if case.factory.__name__ == setup)
    for library in case.needs:
        pytest.importorskip(*library.split(">="))
    sabotage = Sabotage(monkeypatch)
    checks = [*case.checks, *STAGES["data"], *STAGES["meaning"], "padding_masked"]
    assert sabotage.wrong_passes(case.factory, checks, {probe}, **case.settings) == []
    assert sabotage.victims == {probe}


def test_the_probes_of_a_gpu(card, monkeypatch):
    sabotage, setup = Sabotage(monkeypatch), lambda: kit.classifier(bf16=True, use_cpu=True)
    assert sabotage.wrong_passes(setup, STAGES["gpu"], FOR_A_GPU) == []
    assert sabotage.victims == FOR_A_GPU


@pytest.mark.slow
def test_the_probes_of_ranks(monkeypatch):
    sabotage = Sabotage(monkeypatch, left_out=())
    settings = dict(target="on_ranks:sound", ranks=2)
    assert sabotage.wrong_passes(None, STAGES["ranks"], FOR_RANKS, **settings) == []
    assert sabotage.victims == FOR_RANKS


@pytest.mark.slow
def test_the_probes_of_sharding(monkeypatch, tmp_path):
    pytest.importorskip("deepspeed")
    program = test_sharding.PROGRAM.format(
        before="", arguments=test_sharding.zero(2), after=test_sharding.SAVE
    )
    (tmp_path / "train.py").write_text(program)
    settings = dict(target="torchrun --nproc 2 train.py", cwd=str(tmp_path), ranks=2)
    sabotage = Sabotage(monkeypatch, left_out=())
    assert sabotage.wrong_passes(None, STAGES["sharding"], FOR_SHARDING, **settings) == []
    monkeypatch.setattr(sharded_run, "lacks_deepspeed", lambda _: True)
    assert sabotage.wrong_passes(None, STAGES["sharding"], FOR_SHARDING, **settings) == []
    assert sabotage.victims == FOR_SHARDING


def test_a_slip_of_ours_inside_the_users_run_is_an_error(monkeypatch):
    monkeypatch.setattr(rehearsal, "STEPS", None)  # a callback compares it with the step
    found = finding(kit.classifier, "loss_has_grad_fn")
    assert (found.outcome, "pytest-hftrain itself failed" in found.headline) == ("errored", True)


def test_a_patch_whose_target_has_gone_says_so(monkeypatch):
    monkeypatch.delattr(tf.trainer_callback.CallbackHandler, "add_callback")
    with running(kit.classifier) as (_, runner):
        found = runner.examine("trainer_builds")
    assert (found.outcome, "CallbackHandler.add_callback" in found.headline) == ("errored", True)


def test_a_batch_that_there_is_no_time_to_learn_is_a_gap():
    found = finding(tasks.causal_lm, "overfits_one_batch", timeout=0.001)
    assert (found.outcome, found.is_gap) == ("skipped", True)
    assert "Time ran out" in found.headline


@pytest.mark.parametrize("is_stored", [True, False])
def test_an_evaluators_texts_are_compared_only_with_stored_rows(is_stored):
    class PairEvaluator:
        def __init__(self):
            self.questions, self.answers = ["how ?", "which ?"], ["fine", "the lamp"]

        def __call__(self, model):
            return {}

    def make():
        rows = kit.encoded_reviews()
        trainer = kit.classifier(rows if is_stored else tuple(rows))
        trainer.evaluator = PairEvaluator()
        return trainer

    found = finding(make, "splits_disjoint")
    assert (found.outcome == "passed", found.is_gap) == (is_stored, not is_stored), found.message


def test_an_error_in_the_loss_is_not_taken_for_missing_targets():
    def broken():
        kind = kit.with_loss(
            lambda trainer, model, inputs: (model(**inputs), trainer.args.no_such_setting)
        )
        return kit.classifier(tasks.unlabelled_rows(), kind=kind)

    assert finding(broken, "inputs_reach_model").outcome == "passed"
    assert "no_such_setting" in finding(broken, "loss_has_grad_fn").message


def test_each_text_of_a_pair_is_cropped_with_its_own_mask():
    ids = torch.arange(1, 121).view(2, 60)
    sides = {"chosen": ids, "rejected": ids[:, :50]}
    batch = {f"input_ids_{side}": own for side, own in sides.items()}
    batch |= {f"attention_mask_{side}": torch.ones_like(own) for side, own in sides.items()}
    assert {tensor.shape for tensor in cropped(batch, 8).values()} == {(2, 8)}
