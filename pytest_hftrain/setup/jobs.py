"""Builds the setup again in other processes, and has each do one job on it.

This module is also their entry point, so it imports nothing heavy: the user's program comes first.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from pytest_hftrain.core import processes
from pytest_hftrain.core.finding import CannotJudge, Frame, NoVerdict, Raised
from pytest_hftrain.core.settings import Settings
from pytest_hftrain.sandbox.sandbox import Sandbox
from pytest_hftrain.setup.under_test import CudaContextLost, Setup
from pytest_hftrain.util.patches import Patches

_FOLDER = "HFTRAIN_JOB"
_POLL_SECONDS, _STACK_SECONDS = 0.1, 2
_IDLE_SECONDS = 45


@dataclass
class JobReport:
    """What one process has to say. It is written anew whenever it gets further."""

    rank: int
    doing: str = "starting"
    is_built: bool = False
    facts: Any = None
    raised: Raised | None = None
    raised_at: float = 0.0
    ending: NoVerdict | CannotJudge | None = None
    stack: tuple[Frame, ...] = ()
    """Where it was when it had to be stopped."""
    waits_in: str = ""
    """The function of torch that it was in then, if that one waits for other ranks."""
    is_done: bool = False
    status: int | None = None
    """Its exit status, where it ended by itself."""


@dataclass
class JobResult:
    """What came of a job: each process's report, and whether they had to be stopped."""

    reports: list[JobReport]
    was_stopped: bool = False
    was_idle: bool = False
    output: str = ""


@dataclass
class Job:
    """What a job's function is given, beside the setup."""

    folder: Path
    report: JobReport

    def spec(self) -> Any:
        """Return the job's input. It may hold the user's classes, so read it after the build."""
        return pickle.loads((self.folder / "spec").read_bytes())

    def save(self) -> None:
        draft = self.folder / f"draft-{self.report.rank}"
        with _lock(self.folder):
            draft.write_bytes(pickle.dumps(self.report))
            draft.replace(self.folder / f"report-{self.report.rank}")


def run_job(
    setup: Setup,
    job: str,
    spec: bytes,
    environment: Mapping[str, str],
    count: int = 1,
    settings: Settings | None = None,
    prepares: bool = False,
) -> JobResult:
    """Run a job in `count` new processes, and return their reports.

    `job` is a module whose `run(setup, job)` each process calls, once the trainer is built.

    If it `prepares`, its `before_build(setup, patches)` is called first.
    """
    sandbox, folder = setup.sandbox, Path(setup.sandbox.new_folder())
    settings = settings or setup.settings
    order = {
        "job": job,
        "prepares": prepares,
        "settings": vars(settings) | {"env": {**settings.env, **environment}},
        "path": sandbox.outer_path,
    }
    (folder / "order").write_text(json.dumps(order), "utf-8")
    (folder / "spec").write_bytes(spec)
    shared = {**sandbox.outer_environment, **environment, "TMPDIR": str(folder)}
    result, seen = JobResult([]), set[psutil.Process]()
    with (folder / "output").open("ab") as output:
        started = [
            subprocess.Popen(
                processes.command(__name__, settings.cwd, sandbox.outer_path),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=folder,
                env={**shared, **own, _FOLDER: str(folder)},
            )
            for own in (_variables_of_ranks(count) if count > 1 else [{}])
        ]
    try:
        _wait(setup, started, folder, result, seen)
        statuses = [process.poll() for process in started]
    finally:
        for process in started:
            processes.kill([*seen, *processes.descendants(process.pid)])
            process.kill()
            process.wait()
    written = {report.rank: report for report in _reports(folder)}
    for rank, status in enumerate(statuses):
        report = written.get(rank, JobReport(rank))
        if report.ending:
            raise report.ending
        result.reports.append(replace(report, status=status))
    result.output = "\n".join((folder / "output").read_text("utf-8", "replace").splitlines()[-12:])
    return result


def _variables_of_ranks(count: int) -> list[dict[str, str]]:
    """Return what torchrun would give each rank. It cannot start itself on Windows."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "GROUP_RANK": "0",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
    }
    if os.name == "nt":  # its builds of torch lack libuv
        shared["USE_LIBUV"] = "0"
    return [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(count)]


def _lock(folder: Path) -> FileLock:
    """Return the lock on the reports: Windows cannot replace a file that is being read."""
    return FileLock(folder / "lock")


def _reports(folder: Path) -> list[JobReport]:
    with _lock(folder):
        return [pickle.loads(file.read_bytes()) for file in sorted(folder.glob("report-*"))]


def _wait(
    setup: Setup,
    started: list[subprocess.Popen[bytes]],
    folder: Path,
    result: JobResult,
    seen: set[psutil.Process],
) -> None:
    """Wait until all have finished or one has failed, or until shortly before the time limit."""
    deadline = setup.deadline - 2 * _STACK_SECONDS
    busy_at, worked = time.monotonic(), 0.0
    while running := [process for process in started if process.poll() is None]:
        if any(process.returncode for process in started):
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            running[0].wait(1)
            continue
        for process in running:
            with contextlib.suppress(psutil.Error):
                seen.update([psutil.Process(process.pid), *processes.descendants(process.pid)])
        reports, now = _reports(folder), time.monotonic()
        setup.progress(f"{reports[0].doing if reports else 'starting'}, in another process")
        if (total := sum(map(_cpu_seconds, seen))) > worked + 0.1 * (now - busy_at):
            busy_at, worked = now, total
        result.was_idle = now - busy_at > 3
        is_stuck = now - busy_at > _IDLE_SECONDS and reports and all(r.is_built for r in reports)
        if now > deadline or (is_stuck and len(reports) > 1):
            result.was_stopped = True
            (folder / "stop").touch()
            time.sleep(_STACK_SECONDS)
            return


def _cpu_seconds(process: psutil.Process) -> float:
    try:
        return float(sum(process.cpu_times()[:2]))
    except psutil.Error:
        return 0.0


def main() -> None:
    folder = Path(os.environ.pop(_FOLDER))
    order = json.loads((folder / "order").read_text("utf-8"))
    job = Job(folder, JobReport(int(os.environ.get("RANK", "0"))))
    report, settings = job.report, Settings(**order["settings"])
    sys.path[:] = order["path"]
    sandbox = Sandbox(settings, folder, owns_process=True)

    sandbox.containment.files.on_new_cache = None  # it has the rights of whoever started it

    def announce(_: list[str], doing: str) -> None:
        report.doing = doing
        job.save()

    setup = Setup(settings, sandbox, announce)

    def work() -> None:
        with Patches() as patches:
            if order["prepares"]:
                importlib.import_module(order["job"]).before_build(setup, patches)
            setup.training  # noqa: B018
            report.is_built = True
            importlib.import_module(order["job"]).run(setup, job)

    threading.Thread(target=_watch_parent, args=(job, sandbox), daemon=True).start()
    with sandbox.entered(), contextlib.suppress(CudaContextLost):
        try:
            report.raised = setup.attempt(work)
        except (NoVerdict, CannotJudge) as ending:
            report.ending = ending
    report.raised = setup.device_fault.raised if setup.device_fault else report.raised
    report.raised_at, report.is_done = time.time(), not (report.raised or report.ending)
    job.save()
    os._exit(0 if report.is_done else 1)  # a broken process group would hang a tidy exit


def _watch_parent(job: Job, sandbox: Sandbox) -> None:
    """Give the main thread's stack when asked, and end with whoever started this process."""
    parent = psutil.Process().parent()
    while not (job.folder / "stop").exists():
        if parent is None or not parent.is_running() or not job.folder.exists():
            os._exit(1)
        time.sleep(_POLL_SECONDS)
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    innermost = Path(stack[-1].filename)
    is_collective = {"distributed", "parallel"}.intersection(innermost.parts)
    job.report.stack = sandbox.frames(stack)
    job.report.waits_in = stack[-1].name if is_collective else ""
    job.save()
