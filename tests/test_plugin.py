"""What a pytest user expects of the items: selection, reruns, reports, fixtures and xdist."""

import subprocess
import sys
import xml.etree.ElementTree as ET

import pytest

from pytest_hftrain.engine.catalog import CHECKS

JOB = """
import kit
from setups import ranges, tasks
sound, broken, mild = kit.classifier, ranges.head_too_small, ranges.rotary_model_beyond_its_config
"""


@pytest.fixture
def job(project):
    """Checked in process, which spares each run the import of torch."""
    project.write("job.py", JOB)
    project.write(
        "pyproject.toml", "[tool.pytest.ini_options]\n[tool.hftrain]\nin_process = true\n"
    )
    return project


def add_settings(project, text):
    with (project.path / "pyproject.toml").open("a") as file:
        file.write(text)


def collected(result):
    return [line for line in result.outlines if "::" in line]


@pytest.mark.smoke
def test_a_broken_setup_end_to_end_in_a_worker(project):
    project.write("job.py", JOB)
    result, setups = project.check("--hftrain=job:broken", "--junitxml=../junit.xml", fresh=True)
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        [
            "hftrain: *torch *transformers *",
            "The classification head has 2 outputs, but the data has label 2.",
            "  train * of 32 rows; first: *",
            "Fix      from_pretrained(..., num_labels=3)",
            "Seen as  *device-side assert*",
            "Rerun    pytest --hftrain=job:broken -k labels_in_range",
            "  train     32 rows, fingerprint *",
        ]
    )
    checks = setups["job:broken"]
    assert list(checks) == list(CHECKS)
    assert checks["loss_has_grad_fn"]["outcome"] == "blocked"
    assert "labels_in_range" in checks["loss_has_grad_fn"]["message"]
    assert "Seen as" not in checks["labels_in_range"]["message"]
    assert checks["trainer_builds"]["seconds"] > 0
    assert project.report["format"] == 1
    assert {"libraries", "gpus", "driver"} <= project.report["environment"].keys()
    cases = ET.parse(project.path.parent / "junit.xml").findall(".//testcase")
    assert [c.get("name") for c in cases if c.find("failure") is not None] == ["labels_in_range"]


def test_items_are_named_and_marked(job):
    flags = ["--hftrain=job:sound", "--hftrain=job.py:broken", "--collect-only", "-q"]
    assert collected(job.run(*flags)) == [
        f"{s}::{c}" for s in ("job:sound", "job.py:broken") for c in CHECKS
    ]
    picked = job.run(
        *flags,
        "-m",
        "hftrain and data",
        "-k",
        "sound and (labels_in or memory)",
        "--strict-markers",
    )
    assert collected(picked) == ["job:sound::labels_in_range"]


@pytest.mark.parametrize(
    ("settings", "args", "own", "checks"),
    [
        ("", ["--hftrain=job:sound"], False, True),
        ("", ["--hftrain", "job:sound", "."], True, True),
        ("", ["-o", "addopts=--hftrain=job:sound"], True, True),
        ("", [], True, False),
        ("target = 'job:sound'", [], True, True),
        ("setups.a.target = 'job:sound'", ["test_own.py"], True, True),
        ("target = 'job:sound'", ["test_own.py::test_own"], True, False),
    ],
)
def test_only_the_typed_flag_replaces_the_suite(job, settings, args, own, checks):
    job.write("test_own.py", "def test_own(): pass")
    add_settings(job, settings)
    names = " ".join(collected(job.run(*args, "--collect-only", "-q")))
    assert ("test_own" in names, "trainer_builds" in names) == (own, checks)


def test_a_deselected_blocker_is_printed_and_fails_the_run(job):
    result, setups = job.check("--hftrain=job:broken", "-k", "overfits_one_batch")
    assert result.ret == 1
    assert result.stdout.str().count("The classification head has 2 outputs") == 1
    outcomes = {name: check["outcome"] for name, check in setups["job:broken"].items()}
    assert outcomes == {"labels_in_range": "failed", "overfits_one_batch": "blocked"}


@pytest.mark.slow
def test_exit_first_and_last_failed(job):
    job.write("test_own.py", "def test_own(): assert 0\ndef test_fine(): pass")
    flags = ["--hftrain=job:broken"]
    stopped, setups = job.check(*flags, "-x")
    assert list(setups["job:broken"])[-1] == "labels_in_range"
    assert (stopped.ret, job.report["partial"]) == (1, True)
    job.run(*flags, "--lf").assert_outcomes(failed=1)
    job.run(*flags, ".")
    job.run(*flags, ".", "--lf").assert_outcomes(failed=2)


def test_warnings_pass_are_listed_and_fail_when_strict(job):
    flags = ["--hftrain=job:mild", "-k", "lengths_below_positions"]
    result = job.run(*flags)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(
        ["*lengths_below_positions (job:mild) warned*", "The model was made for*"]
    )
    job.run(*flags, "--hftrain-strict").assert_outcomes(failed=1)


def test_accept_and_require(job):
    add_settings(job, "accept = {labels_in_range = 'relabelling soon', ids_below_vocab = 'old'}\n")
    result = job.run("--hftrain=job:broken", "-k", "labels_in_range or ids_below or adapter_wired")
    result.assert_outcomes(passed=1, xfailed=1, skipped=1)
    result.stdout.fnmatch_lines_random(
        ["*accepted  labels_in_range: relabelling soon", "*ids_below_vocab no longer fails*"]
    )
    add_settings(job, "require = ['adapter_wired']\n")
    result = job.run("--hftrain=job:sound", "-k", "adapter_wired")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*required, and did not run. The model has no PEFT adapter."])


def test_users_autouse_fixtures_and_patches_apply_in_process(job):
    job.write(
        "conftest.py",
        """
        import kit, pytest
        @pytest.fixture(autouse=True, scope="module")
        def for_each_module(request):
            return request.module
        @pytest.fixture(autouse=True)
        def patched(monkeypatch):
            monkeypatch.setattr(kit, "encoded_reviews", lambda: 1 / 0)
        """,
    )
    result = job.run("--hftrain=job:sound", "-k", "trainer_builds")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*ZeroDivisionError*"])


def test_pdb_opens_in_the_users_frame(project):
    project.write("job.py", "def make():\n    clue = 'found' + 'it'\n    raise ValueError\n")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--hftrain=job:make",
        "--pdb",
        "-p",
        "no:cacheprovider",
    ]

    done = subprocess.run(
        command, cwd=project.path, input="p clue\nc\n", capture_output=True, text=True, check=False
    )
    assert "'foundit'" in done.stdout


def test_long_work_shows_progress(project, monkeypatch):
    monkeypatch.setattr("pytest_hftrain.plugin.coordinator._QUIET_SECONDS", 0.5)
    project.write("job.py", "import time\ndef make(): time.sleep(2)")
    result = project.run("--hftrain=job:make")
    result.stdout.fnmatch_lines(["job:make::trainer_builds: running the factory (* s)*"])


@pytest.mark.smoke
def test_each_test_gets_the_trainer_as_it_was_built(job):
    job.write(
        "test_own.py",
        """
        import pytest, torch, transformers
        seen = {}

        @pytest.mark.parametrize("turn", range(3))
        def test_spoils(hftrain_trainer, hftrain_model, hftrain_batch, turn, request):
            assert hftrain_model is hftrain_trainer.model
            assert hftrain_trainer.state.global_step == 0 and hftrain_trainer.optimizer is None
            assert not hasattr(hftrain_trainer, "mark")
            loss = hftrain_model.eval()(**hftrain_batch).loss.item()
            assert seen.setdefault(type(hftrain_model), loss) == loss
            hftrain_trainer.args.max_steps = 2
            hftrain_trainer.train()
            hftrain_trainer.mark = True
            for weight in hftrain_model.parameters():
                weight.data.add_(1)
            transformers.TrainingArguments("elsewhere", report_to=[])

        @pytest.mark.hftrain("job:tasks.lora_on_a_language_model")
        def test_one_setup(hftrain_model):
            assert hasattr(hftrain_model, "peft_config")
        """,
    )
    flags = ["--hftrain=job:sound", "--hftrain=job:tasks.lora_on_a_language_model"]
    job.run(*flags, "test_own.py", "-k", "test_own").assert_outcomes(passed=7)
    assert sorted(file.name for file in job.path.iterdir() if file.name != "__pycache__") == [
        "job.py",
        "pyproject.toml",
        "test_own.py",
    ]


def test_fixtures_without_a_setup_skip_and_with_a_broken_one_are_blocked(project):
    project.write("test_own.py", "def test_own(hftrain_model): pass")
    result = project.run("-rs")
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines(["*pass --hftrain=*"])
    project.write("job.py", "import os\ndef make(): os._exit(1)")
    result = project.run("--hftrain=job:make", ".", "-k", "test_own")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*exited with status 1*"])


def test_a_marker_that_names_no_setup_is_an_error(job):
    add_settings(job, "setups.sft.target = 'job:sound'")
    job.write(
        "test_own.py",
        "import pytest\n@pytest.mark.hftrain('stf')\ndef test_own(hftrain_model): pass",
    )
    result = job.run("--collect-only")
    assert result.ret != 0
    result.stdout.fnmatch_lines(["*unknown setup, 'stf'. Did you mean 'sft'?"])


@pytest.mark.slow
def test_xdist_builds_each_setup_once_and_the_report_is_whole(project, tmp_path):
    pytest.importorskip("xdist")
    builds = tmp_path / "builds"
    project.write(
        "job.py", f"def a():\n    print('built', file=open({str(builds)!r}, 'a'))\nb = c = a"
    )
    project.write("pyproject.toml", f"[tool.hftrain]\nwritable = ['{tmp_path}']")
    project.write("test_own.py", "def test_own(): assert 0")
    result, setups = project.check(
        "--hftrain=job:a", "--hftrain=job:b", "--hftrain=job:c", "-rs", "-n", "2", fresh=True
    )
    result.assert_outcomes(failed=3, skipped=3 * (len(CHECKS) - 1))
    assert builds.read_text().split() == ["built"] * 3
    assert [list(checks) for checks in setups.values()] == [list(CHECKS)] * 3
