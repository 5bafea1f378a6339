"""Tells an error of the setup from one that a substitution, a stand-in or a sample causes."""

import dataclasses
import re

from pytest_hftrain.checks import Check
from pytest_hftrain.core.finding import Finding, Outcome, Quote, is_out_of_memory
from pytest_hftrain.sandbox.no_gpu.substitutes import lacks_gpu
from pytest_hftrain.setup.under_test import Setup

_NEEDS_A_GPU = re.compile(
    "|".join(
        [
            r"deserialize object on a CUDA device",
            r"not compiled with CUDA|from the 'CUDA' backend|dummy base class|ATen_cuda",
            r"No module named '(flash_attn|apex|vllm|transformer_engine)",
            r"\b(GPU|CUDA)( \w+)? (is )?(required|not available|not found)",
            r"\bno (GPU|CUDA|NVIDIA)\b",
            r"(requires?|needs?|find) (an?y? )?(\w+ )?(GPU|CUDA)\b(?! tensor)",
            # Older libraries refuse bitsandbytes on a CPU, and Unsloth leaves names out there.
            r"'frozenset' object has no attribute 'discard'|precision with CPU or disk offload",
            r"cannot import name '\w+' from 'unsloth'",
            r"type torch\.cuda|assert.*cuda\.is_available",
        ]
    ),
    re.I,
)
_INSTALLS_WITHOUT_A_GPU = re.compile(
    r"No module named '(deepspeed|liger_kernel|triton|unsloth|xformers)\b"
)
_OF_ROW_COUNTS = re.compile(
    r"out of range for dataset of size|(test|train)_size=|Unknown split|corresponds to no data"
)
_OF_SHAPES = re.compile(r"shape|size|dimension", re.I)
_FOR_A_LOOP = {
    r"Trainer\(data_collator=": "DataLoader(collate_fn=",
    r"TrainingArguments\(dataloader_": "DataLoader(",
    r"dataloader_(?=drop_last|num_workers)|per_device_(train|eval)_": "",
    r", or give it to the Trainer as \w+|; the Trainer does not shuffle streams": "",
    r"trainer\.save_model\(\)": "save_pretrained or torch.save",
    r"gradient_checkpointing=True": "model.gradient_checkpointing_enable()",
    r'optim="adamw_8bit"': "bitsandbytes.optim.AdamW8bit",
    r"(?<=a trailing space or padding)": "; shift a loss mask along with the targets",
    r"trainer\.args\.device": "device",
    r"and train with bf16=True": "and train under torch.autocast",
    r"trainer\.model|the model that the trainer gets": "the model that trains",
    r"(?<=after )train\(\)": "training",
    r": train\(\) leaves.*|, with warmup_steps": "",
}


def with_replaced_columns(setup: Setup, check: Check, finding: Finding) -> Finding:
    """Add the columns that `replace` gave, so that a file which was misread explains itself."""
    columns = setup.sandbox.replacements.columns
    is_of_the_data = check.stage in ("setup", "data") or "raised" in finding.evidence
    if (
        not columns
        or not is_of_the_data
        or finding.outcome not in (Outcome.FAILED, Outcome.ERRORED)
    ):
        return finding
    given = "; ".join(f"{name} gave the columns {found}" for name, found in columns.items())
    return dataclasses.replace(finding, evidence={**finding.evidence, "replace": Quote(given)})


def without_false_blame(setup: Setup, finding: Finding) -> Finding:
    """Return a failure as `errored` if the real job on its own machine would not raise it."""
    raised = finding.evidence.get("raised")
    if not raised or finding.outcome is not Outcome.FAILED:
        return finding
    stand_ins = setup.sandbox.stand_ins
    line = finding.frames[-1].source if finding.frames else ""
    if _NEEDS_A_GPU.search(f"{raised}\n{line}") and lacks_gpu():
        headline = (
            "This setup cannot run without a GPU, and there is none here, so there is no verdict."
        )
        fix = "check it on a CUDA runner, or take that step only if torch.cuda.is_available()"
    elif (package := _INSTALLS_WITHOUT_A_GPU.search(raised)) and lacks_gpu():
        headline = f"The program imports {package[1]}, which is not here, so there is no verdict."
        fix = f"pip install {package[1].replace('_', '-')}; it installs without a GPU"
    elif is_out_of_memory(raised) and (sharding := setup.sandbox.substitutes.sharding.library):
        headline = f"Without {sharding} the model does not fit here, so there is no verdict."
        fix = "check it with --hftrain-shrink"
    elif (
        raised.startswith("Obstacle:")
        or any(_gist(error)[:40] in _gist(raised) for error in stand_ins.own_errors)
        or (
            _OF_SHAPES.search(raised)
            and stand_ins.real_sizes & set(map(int, re.findall(r"\d+", raised)))
        )
    ):
        headline = (
            "The stand-in of --hftrain-shrink is the obstacle, not your setup: it lacks the real"
            " model's size, so there is no verdict."
        )
        fix = (
            "check without --hftrain-shrink; where your code or a file fixes a width, read it from"
            " model.config"
        )
    elif setup.sandbox.replacements.is_sample and (
        _OF_ROW_COUNTS.search(raised) or re.match(r"KeyError: '(test|val|dev|eval|train)", raised)
    ):
        headline = (
            "The program asks for rows or a split that the sample lacks, so there is no verdict."
        )
        fix = (
            "raise max_rows; or have `replace` name a folder with a file for each split, such as"
            " train.csv and test.csv"
        )
    else:
        return finding
    evidence = {
        label: finding.evidence[label] for label in ("raised", "at") if label in finding.evidence
    }
    return dataclasses.replace(
        finding, outcome=Outcome.ERRORED, headline=headline, evidence=evidence, fix=fix, seen_as=""
    )


def _gist(message: str) -> str:
    """Return a message without its numbers, which differ from batch to batch."""
    return re.sub(r"\d+", "N", " ".join(message.split()))


def in_a_loops_words(setup: Setup, check: Check, finding: Finding) -> Finding:
    """Return a finding whose fix names what a loop has in place of the Trainer's settings."""
    if not finding.fix or not check.needs or not setup.is_loop:
        return finding
    fix = finding.fix
    for pattern, words in _FOR_A_LOOP.items():
        fix = re.sub(pattern, words, fix)
    return dataclasses.replace(finding, fix=fix)
