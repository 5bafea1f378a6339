"""What could not be examined is never a pass: each probe is made to raise in turn."""

import collections
import functools
import re
from pathlib import Path

import kit
import pytest
import torch
from harness import running
from setups import tasks

import pytest_hftrain
from pytest_hftrain.core.finding import CannotJudge
from pytest_hftrain.engine.catalog import REQUESTS
from pytest_hftrain.setup.bench import Bench

DECLARED = {
    f"{file.stem}.{name}"
    for file in Path(pytest_hftrain.__file__).parent.rglob("*.py")
    for name in re.findall(r"^@probe\(.*\)\ndef (\w+)", file.read_text("utf-8"), re.M)
}
# These start processes. They are made to raise too, but what they give is not waited for.
COSTLY = {"ranks.flight", "forecast.forecast"}


def adapter_with_accumulation():
    return kit.language_model(
        net=tasks.lora(),
        evaluation=kit.answers(8, 1),
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
    )


SETUPS = [tasks.sequence_classification, adapter_with_accumulation]


class Sabotage:
    """Notes which probes each check needs, and has one of them fail."""

    def __init__(self, patch):
        self.needs, self.stack = collections.defaultdict(set), []
        self.victim, self.error, self.has_struck = None, None, False
        original = Bench.fact

        def fact(bench, work, doing, args):
            name = f"{work.__module__.rpartition('.')[2]}.{work.__name__}"

            @functools.wraps(work)
            def sabotaged(*given):
                if name in COSTLY and name != self.victim:
                    raise CannotJudge("Left out.")
                self.strike(unless=self.error is None)
                return work(*given)

            self.needs[self.stack[-1]].add(name)
            self.stack.append(name)
            try:
                return original(bench, sabotaged, doing, args)
            finally:
                self.stack.pop()

        patch.setattr(Bench, "fact", fact)

    def strike(self, *_, unless=False):
        if self.stack and self.stack[-1] == self.victim and not unless:
            self.has_struck = True
            raise self.error or ValueError("from the model")

    def reaches(self, name, probe):
        return name == probe or any(
            self.reaches(inner, probe) for inner in self.needs[name] - {name}
        )

    def examine(self, runner, check):
        self.stack = [check]
        return runner.examine(check)


@pytest.mark.parametrize("setup", SETUPS)
def test_no_check_passes_without_a_probe_that_it_needs(setup, monkeypatch):
    sabotage, wrong, struck = Sabotage(monkeypatch), [], set()
    names = [name for name, check in REQUESTS.items() if not check.is_review]
    hook = torch.nn.modules.module.register_module_forward_pre_hook(sabotage.strike)
    with (
        hook,
        running(setup, ranks=2, memory="1GiB") as (_, runner),
        runner.bench.sandbox.entered(),
    ):
        for name in names:
            sabotage.examine(runner, name)
        facts = runner.bench._facts
        for probe in sorted(set().union(*sabotage.needs.values())):
            needy = [name for name in names if sabotage.reaches(name, probe)]
            spared = {k: v for k, v in facts.items() if not sabotage.reaches(k[0], probe)}
            for error in (
                TypeError("a slip"),
                CannotJudge("No way."),
                *[None] * (probe not in COSTLY),
            ):
                runner.bench._facts = dict(spared)
                sabotage.victim, sabotage.error, sabotage.has_struck = probe, error, False
                found = {name: sabotage.examine(runner, name).outcome for name in needy}
                if sabotage.has_struck:
                    struck.add(probe)
                    wrong += [(probe, error, name) for name in needy if found[name] == "passed"]
    print("MISSING", sorted(DECLARED - struck))
    print(*wrong, sep="\n")
    assert wrong == []
