"""The scratch folder of one sandbox."""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
from pathlib import Path


def make_scratch() -> Path:
    return Path(tempfile.mkdtemp(prefix="hftrain-")).resolve()


def remove_scratch(scratch: Path) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    if scratch.exists():  # Windows does not delete the copy of a read-only file
        for folder, _, names in os.walk(scratch):
            for file in (Path(folder, name) for name in names):
                if not file.is_symlink() and file.stat().st_nlink == 1:
                    file.chmod(stat.S_IWRITE)
        shutil.rmtree(scratch, ignore_errors=True)
