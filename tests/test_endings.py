"""A signal, a hang and a full disk give a clear message, and leave no process and no scratch."""

import os
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs signals")
PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--hftrain=job:make"]
JOB = """
import re, subprocess, sys
def make():
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    open("started", "w").close()
    re.match("(a+)+b", "a" * 99)  # holds the interpreter's lock, so no thread or handler runs
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.fixture
def start(project, tmp_path):
    """Start pytest on the job. Afterwards, all that it started and made must go."""
    project.write("job.py", JOB)

    def is_of_the_run(process):
        return (process.info["environ"] or {}).get("OF_THE_RUN") == str(tmp_path)

    yield lambda *flags: subprocess.Popen(
        [*PYTEST, *flags],
        cwd=project.path,
        env=os.environ | {"TMPDIR": str(tmp_path), "OF_THE_RUN": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),  # noqa: PLW1509
    )
    wait_until(lambda: not any(map(is_of_the_run, psutil.process_iter(["environ"]))))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGKILL"])
@pytest.mark.parametrize("moment", ["scratch is made", "the program is stuck"])
def test_a_signal_at_any_moment(start, project, tmp_path, ending, moment):
    run = start()
    awaited = "hftrain-*" if moment == "scratch is made" else f"*/fs/_{project.path}/started"
    wait_until(lambda: any(tmp_path.glob(awaited)))
    run.send_signal(getattr(signal, ending))
    output = run.communicate(timeout=60)[0]
    assert run.returncode != 0
    assert ending == "SIGKILL" or "KeyboardInterrupt" in output


def test_a_hang_in_native_code(start):
    output = start("--hftrain-timeout=2").communicate(timeout=60)[0]
    assert "Timed out after 2 s while running the factory" in output
    assert "job.py:6 in make" in output


@pytest.mark.parametrize(
    "work",
    [
        "assert len(open('rows.csv').read()) == 3_000_000",
        "open('big', 'wb').write(bytes(9_000_000))",
        "os.system('head -c 9000000 /dev/zero > big'); assert os.path.getsize('big') == 9_000_000",
    ],
)
def test_a_full_disk_is_no_verdict(project, tmp_path, work):
    if subprocess.run("unshare -Urm true", shell=True, check=False).returncode:
        pytest.skip("needs a user namespace, for a small disk")
    project.write("job.py", f"import os\ndef make(): {work}")
    project.write("rows.csv", "x" * 3_000_000 if "rows" in work else "")
    script = f'mount -t tmpfs -o size=2m none "$TMPDIR" && {shlex.join(PYTEST)}; ls "$TMPDIR"'
    done = subprocess.run(
        ["unshare", "-Urm", "sh", "-c", script],
        cwd=project.path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "1 failed" in done.stdout.splitlines()[-1], done.stdout + done.stderr
    assert "no verdict" in done.stdout
    assert "A disk is full" in done.stdout or "No space left" in done.stdout
    assert "report this" not in done.stdout
