"""What only a real GPU can show: `tox -e gpu`."""

import kit
import pytest
import torch
import transformers as tf
from harness import alarms, finding, findings
from setups import ranges, tasks

from pytest_hftrain.engine.catalog import CHECKS, STAGES

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]


def quantized(**options):
    pytest.importorskip("bitsandbytes")
    config = tf.BitsAndBytesConfig(**options)
    net = kit.model("llama", "CausalLM", quantization_config=config, device_map={"": 0})
    return kit.language_model(net=tasks.lora(net, task_type="CAUSAL_LM"), learning_rate=2e-4)


SOUND = {
    "fp16": lambda: kit.classifier(fp16=True),
    "bf16": lambda: kit.classifier(bf16=True),
    "compiled": lambda: kit.classifier(torch_compile=True),
    "4-bit": lambda: quantized(load_in_4bit=True),
    "8-bit": lambda: quantized(load_in_8bit=True),
    "device map": lambda: kit.language_model(
        net=kit.model("llama", "CausalLM", device_map="auto"), bf16=True
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_setup_passes_on_the_card(name):
    found = findings(SOUND[name], CHECKS)
    assert found["trainer_builds"].measured["device"].startswith("cuda")
    assert alarms(found) == {}
    assert {found[check].outcome for check in STAGES["gpu"]} == {"passed"}


def test_a_label_out_of_range_does_not_poison_the_card():
    assert list(alarms(findings(ranges.head_too_small))) == ["labels_in_range"]
    assert alarms(findings(tasks.sequence_classification)) == {}


def test_out_of_memory_gives_a_batch_that_fits():
    def make():
        trainer = kit.classifier(kit.encoded_reviews(64), per_device_train_batch_size=64)
        per_row = torch.cuda.mem_get_info()[0] // 40

        def hog(module, args, logits):
            torch.empty(len(logits) * per_row, dtype=torch.uint8, device=logits.device)

        trainer.model.classifier.register_forward_hook(hog)
        return trainer

    assert 20 < finding(make, "worst_batch_fits").measured["largest_batch"] <= 40


def test_a_real_device_assert_costs_one_finding(project):
    project.write(
        "job.py",
        """
        import kit, torch

        def metrics(prediction):
            torch.zeros(2, device="cuda")[torch.tensor([7], device="cuda")].item()

        def make():
            return kit.classifier(evaluation=kit.encoded_reviews(8, 1), compute_metrics=metrics)
        """,
    )
    _, setups = project.check("--hftrain=job:make")
    outcomes = [check["outcome"] for check in setups["job:make"].values()]
    assert (outcomes.count("failed"), outcomes.count("errored")) == (1, 0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_under_nccl():
    found = findings(None, STAGES["ranks"], target="on_ranks:sound", ranks=2)
    assert {one.outcome for one in found.values()} == {"passed"}
