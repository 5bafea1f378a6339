"""Targets that are wrong, and factories that end their process. These run in real workers."""

import os

import pytest

posix_only = pytest.mark.skipif(os.name == "nt", reason="needs signals")


@pytest.mark.parametrize(
    ("target", "source", "said"),
    [
        ("jbo:make", "", "There is no module 'jbo'*Did you mean 'job'?"),
        ("jbo.py:make", "", "There is no file *jbo.py. Did you mean 'job.py'?"),
        ("job", "", "'job' names no factory function."),
        ("job:mkae", "def make(): pass", "job has no 'mkae'. Did you mean 'make'?"),
        ("job.py:make", "def make(config, seed=0): pass", "make() needs arguments (config)*"),
        ("job:make", "def make(): pass", "make() returned None, not a transformers Trainer."),
        ("job:make", "make = 3", "job:make is a int, not a function."),
        (
            "job:make",
            "import no_such_library",
            "*imports 'no_such_library', which is not installed.",
        ),
        ("job:make", "def make(:", "*SyntaxError*"),
        ("job:make", "def make():\n    return 1 / 0", "    return 1 / 0"),
        ("job:make", "import sys\ndef make(): sys.exit(0)", "The factory called sys.exit(0)."),
        ("job:make", "def make(): input('token? ')", "The program called input()*"),
        (
            "job:make",
            "import os\ndef make(): os._exit(0)",
            "*exited with status 0 while running the factory.",
        ),
        ("job:make", "def make(): raise ValueError('\\x1b[2J')", "*ValueError: \\x1b*"),
    ],
)
def test_one_clear_finding(project, target, source, said):
    project.write("job.py", source)
    result = project.run(f"--hftrain={target}")
    assert result.ret == 1
    assert result.parseoutcomes().keys() == {"failed", "skipped"}
    assert result.parseoutcomes()["failed"] == 1
    result.stdout.fnmatch_lines([said])
    assert "Traceback" not in result.stdout.str()
    assert "\x1b[2J" not in result.stdout.str()


@posix_only
@pytest.mark.smoke
def test_setups_that_abort_are_killed_or_hang_leave_the_others_their_verdicts(project):
    project.write(
        "job.py",
        """
        import os, time
        def aborts(): os.abort()
        def killed(): os.kill(os.getpid(), 9)
        def hangs():
            time.sleep(600)
        """,
    )
    project.write(
        "pyproject.toml", "[tool.hftrain.setups.slow]\ntarget = 'job:hangs'\ntimeout = 1\n"
    )
    targets = ["job:aborts", "job:killed", "slow", "kit:classifier"]
    _, setups = project.check(
        *(f"--hftrain={target}" for target in targets), "-k", "trainer_builds"
    )
    built = [checks["trainer_builds"] for checks in setups.values()]
    assert [check["outcome"] for check in built] == ["failed", "failed", "errored", "passed"]
    assert "aborted (SIGABRT) while running the factory" in built[0]["message"]
    assert "job.py:3 in aborts" in built[0]["message"]
    assert "killed (SIGKILL)" in built[1]["message"]
    assert "Timed out after 1 s while running the factory" in built[2]["message"]
    assert "job.py:6 in hangs" in built[2]["message"]


@pytest.mark.slow
def test_a_death_in_training_costs_one_finding_and_the_rest_go_on(project):
    project.write(
        "job.py",
        """
        import ctypes, kit, transformers
        class Dies(transformers.TrainerCallback):
            def on_step_end(self, *args, **kwargs): ctypes.CDLL(None)._exit(3)
        def make(): return kit.classifier(callbacks=[Dies()])
        """,
    )
    project.write("conftest.py", "def pytest_collection_modifyitems(items): items.reverse()")
    result, setups = project.check("--hftrain=job:make")
    checks = setups["job:make"]
    assert result.parseoutcomes()["failed"] == 1
    assert "status 3 while training, step 1" in checks["loss_has_grad_fn"]["message"]
    assert checks["memory_stable"]["blocked_by"] == "loss_has_grad_fn"
    assert checks["stop_token_trained"]["outcome"] == "skipped"


def test_a_model_that_cannot_be_downloaded_is_no_verdict_on_the_setup(project):
    project.write(
        "job.py",
        "from transformers import AutoConfig\ndef make(): AutoConfig.from_pretrained('a/b')",
    )
    project.write("pyproject.toml", "[tool.hftrain]\nenv = {HF_HUB_OFFLINE = '1'}\n")
    result, setups = project.check("--hftrain=job:make")
    assert result.ret == 1
    assert setups["job:make"]["trainer_builds"]["outcome"] == "errored"
    assert "A model could not be downloaded" in setups["job:make"]["trainer_builds"]["message"]


def test_a_model_that_the_hub_does_not_have_fails(project, hub, monkeypatch):
    project.write(
        "job.py",
        "from transformers import AutoConfig\ndef make(): AutoConfig.from_pretrained('a/b')",
    )
    monkeypatch.setenv("HF_ENDPOINT", hub[0])
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    built = project.check("--hftrain=job:make")[1]["job:make"]["trainer_builds"]
    assert built["outcome"] == "failed"
    assert "could not be downloaded: the Hub does not have it" in built["message"]
