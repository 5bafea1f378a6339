"""What a substitution or a stand-in makes meaningless, or is itself the cause of."""

from __future__ import annotations

import dataclasses
import re

from pytest_hftrain.checks import Check
from pytest_hftrain.core.finding import Finding, Outcome, Quote, is_out_of_memory, unexamined
from pytest_hftrain.setup.bench import Bench
from pytest_hftrain.setup.substitutes import lacks_gpu

_NEEDS_A_GPU = re.compile(
    "|".join(
        [
            r"deserialize object on a CUDA device",
            r"not compiled with CUDA|from the 'CUDA' backend|dummy base class|ATen_cuda",
            r"No module named '(flash_attn|unsloth|deepspeed|apex|liger_kernel|vllm|triton)",
            r"\b(GPU|CUDA)( \w+)? (is )?(required|not available|not found)",
            r"\bno (GPU|CUDA|NVIDIA)\b|No module named '(xformers|transformer_engine)",
            r"(requires?|needs?|find) (an?y? )?(\w+ )?(GPU|CUDA)\b(?! tensor)",
            r"type torch\.cuda|assert.*cuda\.is_available",
        ]
    ),
    re.I,
)
_NEEDS_ALL_ROWS = (
    "It depends on the full size of the data, and `replace` or `max_rows` gave a sample."
)
_OF_ROW_COUNTS = re.compile(
    r"out of range for dataset of size|(test|train)_size=|Unknown split|corresponds to no data"
)
_OF_SHAPES = re.compile(r"shape|size|dimension", re.I)


def why_meaningless(bench: Bench, check: Check) -> str:
    substitutes = bench.sandbox.substitutes
    if substitutes.sharding and (
        check.stage == "ranks"
        or check.name in ("resume_matches", "worst_batch_fits")
        or (check.name == "schedule_fits_run" and substitutes.sharding_sets_schedule)
    ):
        return f"{substitutes.sharding} decides this, and it is left out here."
    if bench.sandbox.stand_ins.were_made and check.name in ("precision_agrees", "worst_batch_fits"):
        return "It needs the real model: run without --hftrain-shrink."
    replacements = bench.sandbox.replacements
    if (
        replacements.is_sample
        and check.name == "schedule_fits_run"
        and bench.trainer.args.max_steps <= 0
    ):
        return _NEEDS_ALL_ROWS
    if replacements.splits_share_a_file and check.name == "splits_disjoint":
        return "`replace` gives one file for several splits: give a folder with one for each."
    if replacements.has_other_model and check.name in ("fits_memory_budget", "worst_batch_fits"):
        return "It needs the real model, which `replace` has swapped."
    return ""


def without_false_comfort(bench: Bench, check: Check, finding: Finding) -> Finding:
    """What is too large for a sample is so for all the rows, but what fits may not."""
    is_projected = check.name == "evaluation_fits" or (
        check.name in ("memory_stable", "allocation_levels_off")
        and bench.trainer.args.max_steps <= 0
    )
    is_void = (
        is_projected and bench.sandbox.replacements.is_sample and finding.outcome is Outcome.PASSED
    )
    return unexamined(_NEEDS_ALL_ROWS) if is_void else finding


def with_replaced_columns(bench: Bench, check: Check, finding: Finding) -> Finding:
    """Add the columns that `replace` gave, so that a file which was misread explains itself."""
    columns = bench.sandbox.replacements.columns
    is_of_the_data = check.stage in ("setup", "data") or "raised" in finding.evidence
    if (
        not columns
        or not is_of_the_data
        or finding.outcome not in (Outcome.FAILED, Outcome.ERRORED)
    ):
        return finding
    given = "; ".join(f"{name} gave the columns {found}" for name, found in columns.items())
    return dataclasses.replace(finding, evidence={**finding.evidence, "replace": Quote(given)})


def without_false_blame(bench: Bench, finding: Finding) -> Finding:
    """An error that the real model on its own machine would not raise is no verdict."""
    raised = finding.evidence.get("raised")
    if not raised or finding.outcome is not Outcome.FAILED:
        return finding
    stand_ins = bench.sandbox.stand_ins
    line = finding.frames[-1].source if finding.frames else ""
    if _NEEDS_A_GPU.search(f"{raised}\n{line}") and lacks_gpu():
        headline = (
            "This setup cannot run without a GPU, and there is none here, so there is no verdict."
        )
        fix = "check it on a CUDA runner, or take that step only if torch.cuda.is_available()"
    elif is_out_of_memory(raised) and (sharding := bench.sandbox.substitutes.sharding):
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
    elif bench.sandbox.replacements.is_sample and (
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
    """The same fault gives other numbers on another batch."""
    return re.sub(r"\d+", "N", " ".join(message.split()))
