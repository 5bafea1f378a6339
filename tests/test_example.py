"""The example project, run as its README says."""

import pytest
from huggingface_hub.constants import HF_HOME


def alarms(checks):
    return [
        name
        for name, check in checks.items()
        if check["outcome"] in ("failed", "errored", "warned")
    ]


def test_it_passes_offline(example, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result, setups = example.check("-rp", fresh=True)
    assert result.ret == 0
    assert {name: alarms(checks) for name, checks in setups.items()} == {
        "classifier": [],
        "chat": [],
    }
    result.stdout.fnmatch_lines(["PASSED *test_the_loss_is_on_the_answers_alone?chat?"])
    assert not (example.path / "tokenizer.json").exists()


@pytest.mark.slow
def test_each_broken_variant_gets_its_finding(example):
    expected = {
        "broken:head_too_small": ["labels_in_range"],
        "broken:collator_without_padding": ["collator_pads"],
        "broken:misspelt_lora_target": ["adapter_wired"],
        "broken:stop_token_masked": ["stop_token_trained"],
    }
    example.write("pyproject.toml", "[tool.hftrain]\nin_process = true")
    _, setups = example.check(*(f"--hftrain={target}" for target in expected))
    assert {name: alarms(checks) for name, checks in setups.items()} == expected


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("target", ["classifier:on_distilbert", "chat:on_smollm"])
def test_it_passes_on_pretrained_models(example, monkeypatch, target):
    monkeypatch.setenv("HF_HOME", HF_HOME)  # pytester moves the home folder
    result, setups = example.check(f"--hftrain={target}")
    assert (result.ret, alarms(setups[target])) == (0, [])
    overfit = setups[target]["overfits_one_batch"]["measured"]
    assert overfit["accuracy"] >= 0.95
    assert not overfit["control"]
    assert len(example.report["setups"][0]["model"]["revision"]) == 40
