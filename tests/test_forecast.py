"""The forecast of memory and time, and the plan."""

import json
import os
import re

import kit
import pytest
import transformers as tf
from harness import finding, findings
from setups import preferences, rewards

from pytest_hftrain.core import gpus
from pytest_hftrain.probes.capacity.byte_counter import ByteCounter

MEMORY, TIME, GIB = "fits_memory_budget", "fits_time_budget", 2**30
slow = pytest.mark.slow


def medium(rows_in_a_batch=8, layers=1, **arguments):
    config = kit.FAMILIES["llama"][1] | dict(
        hidden_size=256,
        intermediate_size=1024,
        max_position_embeddings=256,
        num_hidden_layers=layers,
    )
    rows = [
        dict(input_ids=[9 + n] * 255 + [kit.EOS], labels=[9 + n] * 255 + [kit.EOS])
        for n in range(16)
    ]
    net = tf.AutoModelForCausalLM.from_config(tf.LlamaConfig(**config))
    return kit.language_model(
        rows,
        net=net,
        per_device_train_batch_size=rows_in_a_batch,
        max_steps=2,
        save_strategy="no",
        **arguments,
    )


def test_the_forecast_is_near_a_real_run_and_names_a_change_that_fits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = medium()
    with ByteCounter() as real:
        real.count(trainer.model.parameters())
        trainer.train()
    budget = f"{real.peak * 0.7 / 2**20:.0f}MiB"
    found = finding(
        None, "fits_memory_budget", target="test_forecast:medium", memory=budget, shrink=True
    )
    assert found.outcome == "failed", found.message
    assert found.measured["peak_bytes"] == pytest.approx(real.peak, rel=0.05)
    assert found.fix.startswith("per_device_train_batch_size=4, gradient_accumulation_steps=2")
    assert {"weights", "optimizer state", "activations"} <= found.measured["breakdown"][
        "train"
    ].keys()


def deep():
    return medium(1, layers=8, optim="sgd", **json.loads(os.environ.get("FIX", "{}")))


@pytest.mark.slow
def test_the_checkpointing_that_a_forecast_advises_fits(monkeypatch):
    def forecast(budget):
        return finding(None, "fits_memory_budget", target="test_forecast:deep", memory=budget)

    budget = f"{forecast('1GiB').measured['peak_bytes'] * 0.9 / 2**20:.0f}MiB"
    name = re.match(r"(\w+_checkpointing)=True", forecast(budget).fix)[1]
    monkeypatch.setenv("FIX", json.dumps({name: True}))
    assert forecast(budget).outcome != "failed"


def test_a_size_needs_its_unit(project):
    project.run("--hftrain=a:b", "--hftrain-memory=24").stderr.fnmatch_lines(['*such as "24GiB"*'])


EIGHT_B = dict(
    hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32,
    num_key_value_heads=8, max_position_embeddings=512, vocab_size=32000,
)  # fmt: skip
WEIGHTS = 7_241_732_096
PROGRAM = """
import kit, peft, transformers as tf
net = tf.AutoModelForCausalLM.from_pretrained("model", torch_dtype="bfloat16")
{adapt}
ids = [[9 + n] * 511 + [kit.EOS] for n in range(64)]
rows = [dict(input_ids=row, labels=[-100] * 128 + row[128:]) for row in ids]
kit.language_model(rows, net=net, bf16=True, max_steps=1000, **{arguments}).train()
"""
LORA = "net = peft.get_peft_model(net, peft.LoraConfig(r=8, target_modules=['q_proj']))"


@pytest.fixture
def job(project):
    tf.LlamaConfig(**kit.FAMILIES["llama"][1] | EIGHT_B).save_pretrained(project.path / "model")

    def write(adapt="", **arguments):
        project.write("train.py", PROGRAM.format(adapt=adapt, arguments=arguments))
        target = "torchrun --nproc_per_node 8 train.py"
        return dict(target=target, cwd=str(project.path), shrink=True)

    return write


def test_a_sharded_job_gets_its_memory_its_time_and_layouts_that_fit(job):
    given = job(fsdp="full_shard auto_wrap")
    found = findings(None, [MEMORY, TIME], **given, memory="8GiB", gpu="H100", hours=0.01)
    memory, time = found[MEMORY], found[TIME]
    assert (memory.outcome, time.outcome) == ("failed", "failed")
    assert memory.measured["breakdown"]["train"]["optimizer state"] == pytest.approx(WEIGHTS, 1e-3)
    assert 2 * WEIGHTS < memory.measured["peak_bytes"] < memory.measured["device_bytes"] < 32 * GIB
    assert re.search(r"with offloading on 8 GPUs.*; or FSDP\d on \d\d+ GPUs", memory.fix)
    arithmetic = 6 * WEIGHTS * 4 * 512 / 990e12
    assert arithmetic < time.measured["seconds_per_step"] < 5 * arithmetic
    assert re.search("1,000 steps would take .* minutes on 8 x H100", time.headline)


def test_offloading_moves_the_state_to_the_host(job):
    config = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    given = job(deepspeed={"zero_optimization": config, "bf16": {"enabled": True}})
    found = findings(None, [MEMORY, TIME], **given, memory="80GiB", gpu="A100", hours=1000)
    assert (found[MEMORY].outcome, found[TIME].outcome) == ("passed", "passed")
    assert "optimizer state" not in found[MEMORY].measured["breakdown"]["train"]
    assert found[MEMORY].measured["host_bytes"] == pytest.approx(16 * WEIGHTS, 0.01)


@slow
@pytest.mark.parametrize("saver", ["use_liger_kernel", "activation_offloading"])
def test_what_saves_memory_on_a_gpu_is_forecast(saver, monkeypatch):
    def passing():
        found = finding(None, MEMORY, target="test_forecast:supervised", memory="80GiB")
        return found.measured["breakdown"]["train"]["activations"]

    if saver == "activation_offloading":
        pytest.importorskip("trl")
    plain = passing()
    monkeypatch.setenv("FIX", json.dumps({saver: True}))
    assert passing() < 0.85 * plain


def supervised():
    options = json.loads(os.environ.get("FIX", "{}"))
    if "activation_offloading" not in options:
        return medium(layers=8, **options)
    built = medium(layers=8)
    return preferences.build("SFT", built.train_dataset.to_list(), built.model, **options)


def rollouts():
    return rewards.learner(max_completion_length=int(os.environ["FIX"]))


def preferring():
    return preferences.build("DPO", preferences.pairs())


@slow
def test_rollouts_and_a_reference_are_forecast(monkeypatch):
    pytest.importorskip("trl")

    def measured(name, length=0):
        monkeypatch.setenv("FIX", str(length))
        found = findings(
            None, [MEMORY, TIME], target=f"test_forecast:{name}", gpu="L4", memory="8GiB"
        )
        assert found[MEMORY].outcome == found[TIME].outcome == "passed", found
        return found[MEMORY].measured | found[TIME].measured

    short, long = measured("rollouts", 32), measured("rollouts", 128)
    assert long["peak_bytes"] > short["peak_bytes"]
    assert long["seconds_per_step"] > 2 * short["seconds_per_step"]
    one = sum(p.nbytes for p in kit.model("llama", "CausalLM").parameters())
    assert measured("preferring")["breakdown"]["train"]["weights"] == pytest.approx(2 * one, 0.01)


@slow
def test_a_budget_inside_the_range_is_a_warning():
    found = finding(None, MEMORY, target="test_forecast:medium", memory="500MiB")
    assert found.measured["peak_bytes"] < 500 * 2**20 < found.measured["device_bytes"]
    assert (found.outcome, "may not fit" in found.headline) == ("warned", True)


def test_a_budget_that_cannot_be_forecast_is_a_warning():
    def make():
        return kit.language_model(net=kit.model("llama", "CausalLM", device_map={"a": 0, "b": 1}))

    for one in findings(make, [MEMORY, TIME], memory="8GiB", gpu="T4", hours=1).values():
        assert (one.outcome, "device map" in one.headline) == ("warned", True)


def test_the_plan_is_of_the_real_job(project, job):
    target = job(LORA, gradient_accumulation_steps=2, save_steps=100, save_total_limit=3)["target"]
    project.write(
        "test_own.py",
        """
        def test_plan(hftrain_plan):
            plan, adapter = hftrain_plan, 32 * 2 * 8 * 4096
            assert (plan.steps, plan.processes, plan.global_batch) == (1000, 8, 64)
            assert (plan.tokens, plan.supervised_tokens) == (64_000 * 512, 64_000 * 384)
            assert 0.99 < plan.checkpoint_bytes / (3 * 12 * adapter) < 1.01
            assert plan.hours is None
        """,
    )
    flags = "--hftrain-shrink", "-k", "test_plan or inputs_reach", "."
    result, _ = project.check(f"--hftrain={target}", *flags)
    result.assert_outcomes(passed=2)
    assert project.report["setups"][0]["plan"]["steps"] == 1000
    result.stdout.fnmatch_lines(["*plan*global batch 64*32.8M tokens, 24.6M supervised; 3 check*"])


def test_a_gpu_is_named_loosely_and_hours_need_one(project):
    assert gpus.named("NVIDIA GeForce RTX 4090").name == "RTX4090"
    assert gpus.named("a100 40gb").gibibytes == 40
    project.run("--hftrain=a:b", "--hftrain-gpu=H1000").stderr.fnmatch_lines(["*one of T4, *H100*"])
    project.run("--hftrain=a:b", "--hftrain-hours=3").stderr.fnmatch_lines(["*add --hftrain-gpu*"])


@slow
def test_on_a_gpu_the_measured_step_stands_beside_the_forecast(card):
    found = finding(None, TIME, target="test_forecast:medium", gpu="T4", memory="15GiB")
    assert found.measured["measured_seconds_per_step"] > 0
    assert "measured here" in found.evidence
