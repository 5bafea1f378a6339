"""Fixtures for the user's own checks. Nothing here imports more than pytest until one is used."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_hftrain.plugin.lab import Lab

LAB: pytest.StashKey[Lab] = pytest.StashKey()


@pytest.fixture(scope="session")
def _hftrain_setup(request: pytest.FixtureRequest) -> str:
    if not hasattr(request, "param"):
        pytest.skip("No setup is named: pass --hftrain=mymodule:make_trainer.")
    name: str = request.param
    return name


@pytest.fixture
def hftrain_trainer(request: pytest.FixtureRequest, _hftrain_setup: str) -> Iterator[Any]:
    """The setup's Trainer as its factory built it, whatever earlier tests did to it."""
    lab = request.config.stash[LAB]
    # Asked of the worker first, as a factory that aborts or hangs would take pytest with it.
    built = lab.verdict(request.node, _hftrain_setup, "trainer_builds")
    if not built.finding.measured:  # which says what was built
        pytest.skip("Blocked by trainer_builds.")
    bench = lab.in_process(_hftrain_setup).bench
    # The test's own `tmp_path` lies there, and other fixtures expect to find what it wrote.
    bench.sandbox.allow(str(request.getfixturevalue("tmp_path_factory").getbasetemp()))
    with bench.sandbox.entered():
        with warnings.catch_warnings():
            warnings.simplefilter("default")
            bench.trainer  # noqa: B018 (pytest's filters are for the test, not for the build)
        with bench.borrowed(replace_iterators=True) as trainer:
            trainer.args.output_dir = bench.sandbox.new_folder()
            yield trainer


@pytest.fixture
def hftrain_model(hftrain_trainer: Any) -> Any:
    """The trainer's model."""
    return hftrain_trainer.model


@pytest.fixture
def hftrain_batch(hftrain_trainer: Any) -> Any:
    """The first batch of the trainer's own training loader, on the trainer's device."""
    from pytest_hftrain.setup import internals

    with warnings.catch_warnings():
        warnings.simplefilter("default")  # torch warns of pinned memory wherever it has no GPU
        batch = next(iter(hftrain_trainer.get_train_dataloader()))
    return internals.prepare_inputs(hftrain_trainer, batch)
