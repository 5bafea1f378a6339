"""The libraries and hardware of this run, found without importing any of them."""

from __future__ import annotations

import platform
import subprocess
from importlib import metadata
from typing import Any

_LIBRARIES = (
    "pytest-hftrain", "torch", "transformers", "accelerate", "peft", "datasets", "tokenizers",
    "trl", "bitsandbytes",
)  # fmt: skip


def library_versions() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {name: installed.version for name, installed in found.items() if installed}


def describe() -> dict[str, Any]:
    cards = _cards()
    return {
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "libraries": library_versions(),
        "gpus": [name for name, _ in cards],
        "driver": cards[0][1] if cards else None,
    }


def _cards() -> list[tuple[str, str]]:
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.rpartition(", ")[::2] for line in lines.stdout.splitlines()]
