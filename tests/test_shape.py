"""The rules that keep the package's layers apart, and the idle plugin free."""

import ast
import itertools
import subprocess
import sys
from pathlib import Path

import pytest

import pytest_hftrain
from pytest_hftrain.engine.catalog import CHECKS, STAGES

PACKAGE = Path(pytest_hftrain.__file__).parent
LAYERS = ["plugin", "reports", "runner", "engine", "checks", "probes", "tasks", "setup", "core"]
HEAVY = {"torch", "transformers", "datasets", "peft", "accelerate", "numpy", "pyarrow"}


def imports(layer):
    for file in (PACKAGE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_down_the_layers(layer):
    names = [name.split(".") for name in imports(layer)]
    assert {parts[1] for parts in names if parts[0] == "pytest_hftrain"} <= set(
        LAYERS[LAYERS.index(layer) :]
    )
    tops = {parts[0] for parts in names}
    assert layer == "plugin" or not tops & {"pytest", "_pytest"}
    assert layer in ("probes", "tasks", "setup") or not tops & HEAVY


def test_no_name_is_part_of_another():
    assert [(a, b) for a, b in itertools.permutations(CHECKS, 2) if a in b] == []


def test_the_catalog_is_whole_and_its_graph_has_no_cycle():
    import graphlib

    graph = {name: {*check.needs, *check.explained_by} for name, check in CHECKS.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(CHECKS)
    assert all(CHECKS[name].stage == stage for stage, names in STAGES.items() for name in names)


@pytest.mark.smoke
@pytest.mark.parametrize("flags", [[], ["--help"], ["--hftrain=job:make", "--collect-only"]])
def test_nothing_heavy_is_imported_before_a_check_runs(flags, tmp_path):
    (tmp_path / "test_it.py").write_text("def test_it(): pass")
    program = f"import pytest, sys; code = pytest.main({flags}); print(int(code), *sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    code, *modules = done.stdout.splitlines()[-1].split()
    assert code == "0"
    assert not HEAVY.intersection(modules)
    if not flags:
        assert "hftrain:" not in done.stdout
        assert "pytest_hftrain.core" not in modules
