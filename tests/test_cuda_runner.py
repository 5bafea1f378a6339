"""What the usual CUDA runner brings. Each case runs imitated, and for real under `tox -e gpu`."""

import os

import fake_gpu
import kit
import pytest
import torch
import transformers as tf
from harness import alarms, finding, findings, having, running, sandboxed
from setups import ranges, tasks

from pytest_hftrain.engine.catalog import CHECKS, STAGES
from pytest_hftrain.rehearsal import rehearsal
from pytest_hftrain.step import gpu_memory

VISIBLE = "CUDA_VISIBLE_DEVICES"
SCRIPT = """
import kit
kit.classifier(kit.encoded_reviews(64), num_train_epochs=1, warmup_steps=2).train()
"""


@pytest.fixture(params=[fake_gpu.Imitated, pytest.param(fake_gpu.Real, marks=pytest.mark.gpu)])
def machine(request, monkeypatch):
    return request.param(monkeypatch)


def test_with_two_gpus_a_label_out_of_range_is_still_named(machine):
    machine.have_two()
    assert list(alarms(findings(ranges.head_too_small))) == ["labels_in_range"]


def test_the_programs_own_data_parallel_runs_on_one(machine):
    machine.have_two()

    def loss(trainer, model, inputs):
        outputs = torch.nn.DataParallel(model)(**inputs)
        return outputs.loss.mean(), outputs

    found = finding(lambda: kit.classifier(kind=kit.with_loss(loss)), "loss_has_grad_fn")
    assert found.outcome == "passed", found.message


@pytest.mark.parametrize(
    ("line", "steps"),
    [
        ("python train.py", 8),
        (f"{VISIBLE}=0 python train.py", 16),
        ("torchrun --nproc_per_node 4 train.py", 4),
    ],
)
def test_the_run_is_planned_for_the_real_number_of_devices(machine, project, line, steps):
    machine.have_two()
    project.write("train.py", SCRIPT)
    if isinstance(machine, fake_gpu.Imitated):
        project.write("pyproject.toml", "[tool.hftrain]\nin_process = true")
    _, setups = project.check(f"--hftrain={line}", "-k", "schedule_fits_run")
    found = setups.popitem()[1]["schedule_fits_run"]
    assert found["outcome"] == "passed"
    assert f" of {steps}, and ends" in found["message"]


@pytest.mark.parametrize(
    ("given", "picked", "seen"),
    [("2,3", "3", "3"), ("2,3", "0", "2"), ("2,3", "4,5,6", "2,3"), ("-1", "0", "-1")],
)
def test_a_program_cannot_take_a_gpu_that_it_was_not_given(
    tmp_path, monkeypatch, given, picked, seen
):
    monkeypatch.setenv(VISIBLE, given)
    with sandboxed(tmp_path):
        os.environ[VISIBLE] = picked
        assert os.environ[VISIBLE] == seen


@pytest.mark.parametrize(
    "sharding", [dict(fsdp="full_shard"), dict(deepspeed={"zero_optimization": {"stage": 3}})]
)
def test_a_sharded_setup_builds_without_its_launcher(machine, sharding):
    found = finding(lambda: kit.classifier(**sharding), "loss_has_grad_fn")
    assert found.outcome == "passed", found.message


def test_a_probe_that_runs_out_of_memory_blames_nobody(machine, monkeypatch):
    def make():
        trainer = kit.classifier()
        kind = type(trainer.model)
        monkeypatch.setattr(kind, "from_pretrained", lambda *_, **__: machine.run_out_of_memory())
        return trainer

    found = findings(make, STAGES["checkpoint"])
    assert alarms(found) == {}
    assert found["checkpoint_reloads"].is_gap
    assert "Memory ran out" in found["checkpoint_reloads"].headline
    assert found["resume_matches"].outcome == "passed"


def test_a_model_that_never_fits_is_neither_blamed_nor_green(machine):
    def make():
        trainer = kit.classifier()
        trainer.model.classifier.register_forward_hook(lambda *_: machine.run_out_of_memory())
        return trainer

    found = findings(make, [*STAGES["data"], *STAGES["model"], *STAGES["training"]])
    assert list(alarms(found)) == list(having(found, "errored")) == ["loss_has_grad_fn"]
    assert "--hftrain-shrink" in found["loss_has_grad_fn"].message


def adapted():
    return kit.language_model(net=tasks.lora(kit.model("llama", "CausalLM"), task_type="CAUSAL_LM"))


@pytest.mark.parametrize("factory", [adapted, kit.language_model])
def test_no_second_copy_of_the_weights_is_run(machine, factory):
    places = set()

    def note(module, args, output):
        if type(module).__name__ in ("LlamaAttention", "LlamaSdpaAttention"):
            weight = module.q_proj.weight
            places.add((module.layer_idx, weight.device, weight.data_ptr()))

    with torch.nn.modules.module.register_module_forward_hook(note):
        found = findings(factory, ["overfits_one_batch", "checkpoint_reloads"])
    assert {one.outcome for one in found.values()} == {"passed"}
    assert len(places) == 2


def test_a_model_that_fills_its_gpu_is_overfitted_from_the_host(machine, monkeypatch):
    monkeypatch.setattr(gpu_memory, "spare_bytes", lambda trainer: 1000)
    kept, step = set(), torch.optim.Adam.step

    def note(optimizer):
        if type(optimizer) is torch.optim.Adam:
            kept.update((p.device.type, p.data_ptr()) for p in optimizer.param_groups[0]["params"])
        return step(optimizer)

    monkeypatch.setattr(torch.optim.Adam, "step", note)
    net = kit.model("bert", "SequenceClassification", num_labels=3)
    assert finding(lambda: kit.classifier(net=net), "overfits_one_batch").outcome == "passed"
    assert {device for device, _ in kept} == {"cpu"}
    assert not kept & {("cpu", parameter.data_ptr()) for parameter in net.parameters()}


def test_a_paged_optimizer_allocates_its_state_once(machine, monkeypatch):
    library, shapes = machine.have_paged_memory(), []
    allocate = library.get_paged
    monkeypatch.setattr(
        library, "get_paged", lambda *shape, **k: shapes.append(shape) or allocate(*shape, **k)
    )

    def make():
        net = kit.model("llama", "CausalLM")
        net.resize_token_embeddings(4000)  # smaller tensors are never paged
        return kit.language_model(net=net, optim="paged_adamw_32bit")

    found = findings(make, ["weights_update", "resume_matches"])
    assert {one.outcome for one in found.values()} == {"passed"}, alarms(found)
    assert shapes == [(4000, 32)] * 4  # two moments for each of two tables


def test_a_parked_program_gives_its_weights_back(machine, project):
    project.write("train.py", SCRIPT)
    with running(None, target="train.py", cwd=str(project.path)) as (_, runner):
        with runner.setup.sandbox.entered():
            weight = runner.setup.training.model.classifier.weight
            storage = weight.data
            runner.setup.discard_training()
        assert weight.device.type == "cpu"
        assert weight.data_ptr() != storage.data_ptr()


def test_fp16_passes_where_the_first_scales_overflow(machine):
    def make():
        keywords = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2)
        net = kit.model("llama", "CausalLM")
        net.lm_head.weight.data *= 20  # which steepens every gradient before it
        return machine.in_fp16(kit.language_model, net=net, **keywords)

    with running(make) as (_, runner), runner.setup.sandbox.entered():
        assert rehearsal.rehearse(runner.setup).loss_scale < 2**15
    names = ["weights_update", "overfits_one_batch", "accumulation_equivalent", "resume_matches"]
    found = findings(make, names)
    assert {name: one.message for name, one in found.items() if one.outcome != "passed"} == {}


def test_a_baseline_from_a_cpu_passes_on_a_gpu(machine, tmp_path, monkeypatch):
    names = [*STAGES["baseline"], "checkpoint_reloads", "weights_update"]
    with monkeypatch.context() as patch:
        patch.setattr("pytest_hftrain.sandbox.no_gpu.substitutes.lacks_gpu", lambda: True)
        patch.setattr(tf.TrainingArguments, "_setup_devices", property(on_the_cpu))
        recorded = findings(kit.classifier, names, baseline=str(tmp_path), record=True)
    assert {one.outcome for one in recorded.values()} == {"passed"}
    if isinstance(machine, fake_gpu.Imitated):
        machine.have_two()
        file = tmp_path / "job.json"
        file.write_text(file.read_text().replace('"cpu"', '"other"'))

    def make():
        trainer = kit.classifier()
        kind = type(trainer.model)
        monkeypatch.setattr(kind, "from_pretrained", lambda *_, **__: machine.run_out_of_memory())
        return trainer

    found = findings(make, names, baseline=str(tmp_path))
    assert list(having(found, "skipped", "failed", "errored", "warned")) == ["checkpoint_reloads"]


def on_the_cpu(arguments, usual=tf.TrainingArguments._setup_devices):
    """Set up devices as on a machine without a GPU, and leave the arguments as they were."""
    arguments.use_cpu = True
    try:
        return usual.__get__(arguments)
    finally:
        arguments.use_cpu = False


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "errored"),
        ("Triton Error [CUDA]: device-side assert triggered", "failed"),
    ],
)
def test_a_library_that_cannot_allocate_is_no_failed_kernel(error, outcome):
    def loss(trainer, model, inputs):
        raise RuntimeError(error)

    found = findings(lambda: kit.classifier(kind=kit.with_loss(loss)), CHECKS)
    assert alarms(found) == having(found, outcome) != {}
    assert {"A kernel failed" in text for text in alarms(found).values()} == {outcome == "failed"}
