"""Several setups share the import of the libraries, and nothing else."""

import json
import sys
from textwrap import dedent

import psutil
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")

PROLOGUE = """
import json, os, subprocess, sys
was_preloaded = "transformers.trainer" in sys.modules
def tell(**facts):
    sys.exit(json.dumps(dict(facts, was_preloaded=was_preloaded)))
"""
PROGRAMS = {
    "vandal": """
        import torch
        torch.nn.Linear = None
        os.environ["LEFT_BEHIND"] = "yes"
        open("written.txt", "w").close()
        if not (orphan := os.fork()):
            os.setsid()
            if daemon := os.fork():
                open("daemon", "w").write(str(daemon))
                os._exit(0)
            import threading; threading.Event().wait()
        os.waitpid(orphan, 0)
        tell(daemon=int(open("daemon").read()))
    """,
    "crash": "os.abort()",
    "witness": """
        import torch
        refused = subprocess.run(["touch", os.environ["OUTSIDE"]]).returncode != 0
        tell(
            is_whole=torch.nn.Linear is not None,
            left=[os.environ.get("LEFT_BEHIND"), os.path.exists("written.txt")],
            refused=refused,
        )
    """,
    "offline": """
        os.environ["HF_HUB_OFFLINE"] = "1"
        from huggingface_hub import constants
        tell(is_offline=constants.HF_HUB_OFFLINE)
    """,
    "threads": "tell()",
    "shadow/run": "import dill; tell(own=getattr(dill, 'OWN', False))",
}


def test_forked_workers_are_isolated_and_a_program_that_needs_its_own_imports_gets_them(project):
    from pytest_hftrain.core import confinement

    lines = [f"[tool.hftrain]\nenv.OUTSIDE = '{project.path / 'outside'}'"]
    for name, source in PROGRAMS.items():
        project.write(f"{name}.py", PROLOGUE + dedent(source))
        lines.append(f"setups.{name.partition('/')[0]}.target = '{name}.py'")
    project.write("shadow/dill.py", "OWN = True")
    project.write("pyproject.toml", "\n".join([*lines, "setups.threads.env.MKL_NUM_THREADS = '3'"]))
    _, setups = project.check("-k", "trainer_builds")
    said = {name: checks["trainer_builds"]["message"] for name, checks in setups.items()}
    assert "aborted (SIGABRT)" in said.pop("crash")
    told = {
        name: json.JSONDecoder().raw_decode(text[text.index('{"') :])[0]
        for name, text in said.items()
    }
    daemon = told["vandal"].pop("daemon")
    assert not psutil.pid_exists(daemon) or psutil.Process(daemon).status() == "zombie"
    assert told == {
        "vandal": {"was_preloaded": True},
        "witness": {
            "is_whole": True,
            "left": [None, False],
            "refused": confinement.is_offered(),
            "was_preloaded": True,
        },
        "offline": {"is_offline": True, "was_preloaded": False},
        "threads": {"was_preloaded": False},
        "shadow": {"own": True, "was_preloaded": False},
    }
    assert not [
        child for child in psutil.Process().children() if "fork_server" in str(child.cmdline())
    ]


@pytest.mark.slow
def test_a_forked_worker_gives_the_verdicts_of_a_fresh_one(example):
    _, together = example.check("-m", "hftrain")
    name = next(iter(together))
    _, alone = example.check(f"--hftrain={name}")
    assert len(together) > 1

    def verdicts(checks):
        return {check: (found["outcome"], found["message"]) for check, found in checks.items()}

    assert verdicts(together[name]) == verdicts(alone[name])
