"""GPU-only settings and stand-ins."""

import json
import math

import kit
import pytest
import torch
import transformers as tf
from harness import alarms, findings, running
from setups import tasks

from pytest_hftrain.sandbox.shrink import narrowing

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
MUST_RUN = ["ids_below_vocab", "labels_in_range", "lengths_below_positions", "weights_update"]
SEVENTY_B = dict(
    hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64,
    num_key_value_heads=8, architectures=["LlamaForCausalLM"], torch_dtype="bfloat16",
)  # fmt: skip


@pytest.fixture
def large(tmp_path):
    """Save a config and a tokenizer, and no weights."""

    def save(**changes):
        config = kit.FAMILIES["llama"][1] | SEVENTY_B | changes
        tf.LlamaConfig(**config).save_pretrained(tmp_path)
        kit.tokenizer().save_pretrained(tmp_path)
        return str(tmp_path)

    return save


def qlora(folder):
    import peft

    assert torch.cuda.get_device_capability()[0] >= 8
    net = tf.AutoModelForCausalLM.from_pretrained(
        folder,
        torch_dtype=torch.bfloat16,
        attn_implementation="flash_attention_2",
        device_map={"": 0},
        quantization_config=tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    )
    net = tasks.lora(peft.prepare_model_for_kbit_training(net))
    return kit.language_model(
        net=net,
        evaluation=kit.answers(8, 1),
        bf16=True,
        tf32=True,
        optim="paged_adamw_8bit",
        eval_strategy="epoch",
    )


def assert_passed(found, *names):
    assert alarms(found) == {}
    assert {name: found[name].message for name in names if found[name].outcome != "passed"} == {}


def test_a_70b_qlora_passes_and_a_small_vocabulary_fails(large):
    pytest.importorskip("bitsandbytes")
    folder = large()
    found = findings(lambda: qlora(folder), shrink=True)
    assert_passed(found, *MUST_RUN, "overfits_one_batch", "checkpoint_reloads")
    assert "needs the real weights" in found["weights_loaded"].headline
    large(vocab_size=40)
    assert list(alarms(findings(lambda: qlora(folder), shrink=True))) == ["ids_below_vocab"]


@pytest.mark.smoke
@pytest.mark.slow
def test_gpu_settings_are_substituted_and_listed(project):
    project.write(
        "zero.json", json.dumps({"scheduler": {"type": "WarmupLR"}, "zero_optimization": {}})
    )
    project.write(
        "job.py",
        """
        import kit, torch
        def loss(trainer, model, inputs):
            outputs = model(**inputs)
            return outputs.loss * torch.ones((), device="cuda"), outputs
        def make():
            options = dict(attn_implementation="flash_attention_2", device_map="auto")
            net = kit.model("llama", "CausalLM", torch_dtype=torch.bfloat16, **options).cuda()
            torch.cuda.set_device(0)
            return kit.language_model(
                net=net, kind=kit.with_loss(loss), bf16=True, tf32=True, deepspeed="zero.json",
                use_liger_kernel=True,
            )
        """,
    )
    project.write("pyproject.toml", "[tool.hftrain]\nin_process = true")
    result, setups = project.check(
        "--hftrain=job:make", "-m", "not sharding and not ranks and not checkpoint"
    )
    checks, notes = setups["job:make"], " ".join(project.report["setups"][0]["substitutions"])
    assert (result.ret, checks["weights_update"]["outcome"]) == (0, "passed")
    for word in (
        "bf16",
        "tf32",
        "flash",
        "device_map",
        "DeepSpeed",
        "liger",
        "set_device",
        "moved to",
    ):
        assert word in notes
        result.stdout.fnmatch_lines([f"*replaced*{word}*"])
    schedule = checks["schedule_fits_run"]
    assert (schedule["outcome"], "DeepSpeed" in schedule["message"]) == ("skipped", True)


def test_eight_bit_weights_under_fp16_survive_the_rewind():
    pytest.importorskip("bitsandbytes")

    def make():
        eight = tf.BitsAndBytesConfig(load_in_8bit=True)
        net = kit.model("llama", "CausalLM", quantization_config=eight, torch_dtype=torch.float16)
        return kit.language_model(net=tasks.lora(net), fp16=True)

    found = findings(make, [*MUST_RUN, "loss_has_grad_fn"])
    assert_passed(found, *MUST_RUN)
    assert found["loss_has_grad_fn"].measured["loss"] == pytest.approx(
        math.log(kit.VOCABULARY), rel=0.02
    )


def test_fsdp_and_fp16_are_substituted():
    assert_passed(
        findings(lambda: kit.classifier(fsdp="full_shard", fp16=True), MUST_RUN), *MUST_RUN
    )


def test_an_optimizer_that_an_old_bitsandbytes_has_only_for_gpus_is_substituted(
    tmp_path, monkeypatch
):
    (tmp_path / "bitsandbytes-0.44.1.dist-info").mkdir()
    (tmp_path / "bitsandbytes-0.44.1.dist-info/METADATA").write_text("Version: 0.44.1")
    monkeypatch.syspath_prepend(tmp_path)
    with running(lambda: kit.classifier(optim="paged_adamw_8bit")) as (_, runner):
        assert runner.examine("weights_update").outcome == "passed"
        assert "'paged_adamw_8bit' is replaced" in " ".join(runner.setup.sandbox.substitutions)


def test_what_needs_a_gpu_gets_one_message():
    def make():
        has_one = torch.cuda.is_available()
        assert has_one, "a GPU is required"

    def on_its_cpu_backend():
        raise ImportError("cannot import name 'PatchFastRL' from 'unsloth'")

    for factory in (make, lambda: __import__("flash_attn"), on_its_cpu_backend):
        found = findings(factory)
        assert list(alarms(found)) == ["trainer_builds"]
        assert found["trainer_builds"].outcome == "errored"
        assert "cannot run without a GPU" in found["trainer_builds"].headline


def test_a_line_that_insists_on_a_gpu_is_passed():
    def make():
        assert torch.cuda.is_available()
        if not torch.cuda.is_available():
            print("Get a GPU.")
            raise SystemExit(1)
        if not torch.cuda.is_available():
            return kit.classifier()
        raise AssertionError("A choice of device was given a false answer.")

    assert_passed(findings(make, ["weights_update"]), "weights_update")


def test_a_stand_in_keeps_what_checks_rely_on(large):
    folder = large(tie_word_embeddings=True)

    def make():
        width = tf.AutoConfig.from_pretrained(folder).hidden_size
        net = tf.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
        assert net.score.in_features == width <= 256
        return kit.classifier(net=tasks.lora(net, task_type=None))

    with running(make, shrink=True) as (_, runner):
        assert "new score is frozen" in runner.examine("adapter_wired").message
        config = runner.setup.training.model.config
    kept = (config.vocab_size, config.max_position_embeddings, config.num_attention_heads)
    assert (kept, config.num_hidden_layers, config.name_or_path) == (
        (kit.VOCABULARY, 64, 64),
        2,
        folder,
    )


def test_a_program_that_picks_a_late_layer_gets_it(large):
    folder = large(num_hidden_layers=6)

    def make():
        net = tf.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float32)
        list(net.model.children())[1][5].requires_grad_(False)
        return kit.language_model(net=net)

    assert_passed(findings(make, MUST_RUN, shrink=True), *MUST_RUN)


def test_a_fixed_width_blames_the_stand_in(large):
    folder = large()

    def make():
        net = tf.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3).float()
        net.score = torch.nn.Linear(8192, 3)
        return kit.classifier(net=net)

    found = findings(make, shrink=True)
    assert [found[name].outcome for name in alarms(found)] == ["errored"]
    assert "stand-in of --hftrain-shrink is the obstacle" in next(iter(alarms(found).values()))


def test_towers_experts_and_kinds_of_layer_stay():
    config = tf.LlavaConfig(text_config=tf.MixtralConfig(layer_kinds=list("aaab") * 8))
    narrowing.narrow(config, 4, keeps_depth=False)
    text, vision = config.text_config, config.vision_config
    assert (text.num_local_experts, text.num_hidden_layers, text.layer_kinds) == (
        8,
        4,
        list("aaab"),
    )
    assert (text.hidden_size, vision.hidden_size, vision.image_size) == (128, 64, 336)
