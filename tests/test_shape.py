"""The rules that keep the package's layers apart, and the idle plugin free."""

import ast
import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest

import pytest_hftrain
from pytest_hftrain.engine.catalog import CHECKS, STAGES

PACKAGE = Path(pytest_hftrain.__file__).parent
LAYERS = [
    "plugin", "reports", "runner", "engine", "checks", "probes", "rehearsal", "sampling", "step",
    "data", "tasks", "setup", "training", "target", "sandbox", "util", "compat", "core",
]  # fmt: skip
OF_PYTHON = {
    "_abc", "_actions", "_builtin_open", "_current_frames", "_exit", "_getframe", "_io",
    "_raw_input", "_tunnel_host", "_winapi",
}  # fmt: skip
NO_NAMES = {"_pytest", "_hftrain_caught", "_auto", "_loss", "_steps", "_strategy", "_utils"}
NO_NAMES |= {"_token", "_token_", "_token_id"}
"""Our own, or the ends of names that are put together."""
HEAVY = {"torch", "transformers", "datasets", "peft", "accelerate", "numpy", "pyarrow"}


def nodes(layer):
    for file in (PACKAGE / layer).rglob("*.py"):
        yield from ast.walk(ast.parse(file.read_text("utf-8")))


def imports(layer):
    for node in nodes(layer):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def between(first, last):
    return LAYERS[LAYERS.index(first) : LAYERS.index(last) + 1]


def strings(layer):
    return {n.value for n in nodes(layer) if isinstance(n, ast.Constant) and type(n.value) is str}


def test_each_folder_is_a_layer_or_in_one_and_is_small():
    assert {file.parent.name for file in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
    assert max(len(list(file.parent.glob("*.py"))) for file in PACKAGE.rglob("__init__.py")) <= 20


@pytest.mark.parametrize("layer", between("engine", "tasks"))
def test_checks_and_probes_do_not_know_the_trainer(layer):
    names = {getattr(node, "attr", None) or getattr(node, "id", "") for node in nodes(layer)}
    names |= {part for name in imports(layer) for part in name.split(".")}
    assert {name for name in names if "trainer" in name.lower()} <= {"trainer_pt_utils"}
    # The user's own object may be searched and named, and nothing is asked of it.
    owners = (node.value for node in nodes(layer) if isinstance(node, ast.Attribute))
    assert not [owner for owner in owners if ast.unparse(owner).endswith("training.source")]


def test_one_place_starts_a_run():
    calls = [node.func for node in nodes("") if isinstance(node, ast.Call)]
    assert [ast.unparse(call) for call in calls].count("trainer.train") == 1


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if layer != "compat"])
def test_private_names_of_other_libraries_are_in_compat(layer):
    ours = {
        getattr(node, "name", None) or getattr(node, "attr", None) or node.id
        for node in nodes(layer)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        or (isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store))
    }
    paths = [*imports(layer), *(node.attr for node in nodes(layer) if type(node) is ast.Attribute)]
    paths += [text for text in strings(layer) if re.fullmatch(r"[\w.:]+", text)]
    used = {part for path in paths for part in re.split("[.:]", path) if re.match("_[a-z]", part)}
    assert used - ours - OF_PYTHON - NO_NAMES == set()


def test_only_checks_name_checks():
    """The catalog orders them, and the page draws what three of them have measured."""
    for layer in set(LAYERS) - {"checks"}:
        charted = {"overfits_one_batch", "schedule_fits_run", "fits_memory_budget"}
        allowed = {"reports": charted}.get(layer, set())
        assert strings(layer) & CHECKS.keys() == allowed


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_down_the_layers(layer):
    names = [name.split(".") for name in imports(layer)]
    assert {parts[1] for parts in names if parts[0] == "pytest_hftrain"} <= set(
        LAYERS[LAYERS.index(layer) :]
    )
    tops = {parts[0] for parts in names}
    assert layer == "plugin" or not tops & {"pytest", "_pytest"}
    assert layer in between("probes", "compat") or not tops & HEAVY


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


def test_pytest_does_not_compile_the_checks_again(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "import sys\n"
        "def pytest_collection():\n"
        "    print(type(sys.modules['pytest_hftrain.engine.catalog'].__loader__))"
    )
    run = [sys.executable, "-m", "pytest", "--hftrain=job:make", "--collect-only"]
    assert "SourceFileLoader" in subprocess.check_output(run, cwd=tmp_path, text=True)
