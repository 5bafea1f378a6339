"""The pytest entry point. Until a flag or a setting names a setup, it only declares options."""

import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

import pytest

from pytest_hftrain.plugin.fixtures import (  # noqa: F401 (pytest finds them here)
    _hftrain_setup,
    _hftrain_training,
    hftrain_batch,
    hftrain_model,
    hftrain_plan,
    hftrain_trainer,
)


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("hftrain", "checks for a Hugging Face training setup").addoption
    add(
        "--hftrain",
        action="append",
        default=[],
        metavar="TARGET",
        help="check the Trainer of mymodule:make_trainer, of a script, notebook or launch line, "
        "or of a setup named in pyproject.toml; repeat for more setups",
    )
    add(
        "--hftrain-show",
        action="store_true",
        default=None,
        help="print some rows as the model gets them",
    )
    add(
        "--hftrain-shrink",
        action="store_true",
        default=None,
        help="check a narrow stand-in for the model, with no weights downloaded",
    )
    add(
        "--hftrain-memory",
        metavar="SIZE",
        help="the memory that one device has, such as 24GiB; the forecast peak must fit",
    )
    add(
        "--hftrain-gpu",
        metavar="NAME",
        help="the GPU that the run is meant for, such as L40S; forecasts its memory and its time",
    )
    add("--hftrain-hours", type=float, metavar="HOURS", help="the forecast time must fit")
    add("--hftrain-ranks", type=int, metavar="N", help="also check the setup under N processes")
    add(
        "--hftrain-require-gpu",
        action="store_true",
        default=None,
        help="GPU checks fail, not skip, where CUDA is missing",
    )
    add("--hftrain-baseline", metavar="DIR", help="compare with the baselines in DIR")
    add("--hftrain-record", action="store_true", default=None, help="write the baselines instead")
    add("--hftrain-strict", action="store_true", default=None, help="warnings fail")
    add(
        "--hftrain-timeout",
        type=float,
        metavar="SECONDS",
        help="the longest that the factory, or any one check, may take (default: 600)",
    )
    add("--hftrain-json", metavar="FILE", help="write a JSON report")
    add("--hftrain-markdown", metavar="FILE", help="append a summary, fit for $GITHUB_STEP_SUMMARY")
    add("--hftrain-html", metavar="FILE", help="write a self-contained page")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "hftrain(*setups): a pytest-hftrain check, or a test for the named setups only"
    )
    if config.option.help or config.option.version:
        return
    folders = dict.fromkeys([config.invocation_params.dir, config.rootpath])
    pyprojects = [file for folder in folders if _mentions_us(file := folder / "pyproject.toml")]
    if pyprojects or any(
        value for name, value in vars(config.option).items() if name.startswith("hftrain")
    ):
        sys.meta_path.insert(0, finder := _OwnModules())
        config.add_cleanup(lambda: sys.meta_path.remove(finder))
        from pytest_hftrain.plugin.activation import activate

        activate(config, pyprojects)


class _OwnModules:
    """Finds this package's modules before pytest does, which would compile them all again."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith("pytest_hftrain.") else None


def _mentions_us(pyproject: Path) -> bool:
    """Return whether a file may have our table, so that other projects never parse it."""
    text = pyproject.read_bytes() if pyproject.is_file() else b""
    # A table or a key with hf in its name, as a misspelt one has too.
    return bool(re.search(rb"(?im)^[ \t]*(\[[^\]\n]*hf|[\w.\"'-]*hf[\w.\"' -]*=|tool *=)", text))
