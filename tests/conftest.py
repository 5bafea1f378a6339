import http.server
import json
import os
import shutil
import sys
import threading
from pathlib import Path
from textwrap import dedent

import pytest

TESTS = Path(__file__).parent


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # the workers share the cores already
        os.environ.setdefault("OMP_NUM_THREADS", "1")


class Project:
    """A user's folder, in which real pytest runs are made."""

    def __init__(self, pytester, cache):
        self.cache = cache
        self.pytester, self.path = pytester, pytester.path / "project"
        self.path.mkdir()
        self.report_file = pytester.path / "report.json"

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(dedent(text), "utf-8")
        return file

    def run(self, *args, fresh=False):
        """Run pytest here or, where the process matters, in a fresh one."""
        os.chdir(self.path)
        args = ("-o", f"cache_dir={self.cache}", *args)
        return (self.pytester.runpytest_subprocess if fresh else self.pytester.runpytest)(*args)

    def ending(self, source, target="src/pkg/train.py", settings=""):
        """Run a program that builds no Trainer in a worker, and return trainer_builds."""
        self.write("src/pkg/train.py", dedent(source) + "\nraise SystemExit('went on')")
        self.write("pyproject.toml", f"[tool.hftrain]\n{settings}")
        _, setups = self.check(f"--hftrain={target}", "-k", "trainer_builds")
        return next(iter(setups.values()))["trainer_builds"]

    def check(self, *args, **options):
        """Run with a report, and return the result and each setup's checks by name."""
        result = self.run(*args, f"--hftrain-json={self.report_file}", **options)
        self.report = json.loads(self.report_file.read_text("utf-8"))
        return result, {
            setup["name"]: {check["name"]: check for check in setup["checks"]}
            for setup in self.report["setups"]
        }


@pytest.fixture
def project(pytester, monkeypatch, tmp_path_factory):
    # pytester forgets the modules that a run imported, and torch cannot be imported twice.
    import kit

    kit.save_checkpoints()

    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", _forget_the_projects_modules)
    return Project(pytester, tmp_path_factory.mktemp("cache"))


def _forget_the_projects_modules(_snapshot):
    for name, module in list(sys.modules.items()):
        if f"{os.sep}project{os.sep}" in (vars(module).get("__file__") or ""):
            del sys.modules[name]


@pytest.fixture
def hub():
    """A stand-in for the Hub that notes every request."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def note(self):
            requests.append(f"{self.command} {self.path}")
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = note

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


@pytest.fixture
def example(project):
    ignore = shutil.ignore_patterns(".*", "__pycache__")
    shutil.copytree(
        TESTS.parent / "example_project", project.path, dirs_exist_ok=True, ignore=ignore
    )
    return project


@pytest.fixture
def card(monkeypatch):
    import fake_gpu

    return fake_gpu.install(monkeypatch)
