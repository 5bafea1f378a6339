"""A run in which the checks were asked for and never ran does not exit 0."""

import pytest

BROKEN = "def make(): return 1 / 0"
TABLE = "[tool.hftrain]\ntarget = 'job:make'\n"


@pytest.fixture
def job(project):
    project.write("job.py", BROKEN)
    project.write("test_own.py", "import pytest\n@pytest.mark.unit\ndef test_own(): pass")
    return project


@pytest.mark.parametrize(
    "conftest",
    [
        "@pytest.fixture(autouse=True)\ndef no_gpu(): pytest.skip('needs a GPU')",
        "def pytest_collection_modifyitems(items):\n"
        "    for item in items: item.add_marker(pytest.mark.skip('needs a GPU'))",
    ],
)
@pytest.mark.parametrize("flags", [[], ["-n2"]])
def test_a_skip_of_the_projects_fails_the_run(job, conftest, flags):
    job.write("conftest.py", f"import pytest\n{conftest}")
    result = job.run("--hftrain=job:make", *flags, fresh=bool(flags))
    assert result.ret == 1
    result.stdout.fnmatch_lines(["job:make: a hook*skipped * checks*'needs a GPU'*"])


def test_a_project_may_skip_what_is_marked_gpu(job):
    job.write("job.py", "from kit import classifier as make")
    job.write("pyproject.toml", TABLE + "in_process = true")
    job.write(
        "conftest.py",
        "import pytest\ndef pytest_runtest_setup(item):\n"
        "    if item.get_closest_marker('gpu'): pytest.skip()",
    )
    assert job.run("-k", "trainer_builds or precision_agrees").ret == 0


@pytest.mark.parametrize(
    ("addopts", "typed", "status"),
    [("-m unit", [], 1), ("-m 'not hftrain'", [], 0), ("", ["-m", "unit"], 0)],
)
def test_only_a_selection_that_is_meant_leaves_the_checks_out(job, addopts, typed, status):
    options = f'[tool.pytest.ini_options]\nmarkers = ["unit"]\naddopts = "{addopts}"\n'
    job.write("pyproject.toml", options + TABLE)
    result = job.run(*typed)
    assert result.ret == status
    assert ("no check ran, as the selection 'unit' in addopts" in result.stdout.str()) == status


@pytest.mark.parametrize("table", ["tool.pytest-hftrain", "tool.pytest_hftrain", "hftrain"])
def test_a_misnamed_table_is_a_usage_error(job, table):
    job.write("pyproject.toml", TABLE.replace("tool.hftrain", table))
    result = job.run()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert f"Nothing reads [{table}]" in result.stderr.str()


def test_a_quoted_table_is_read(job):
    job.write("pyproject.toml", TABLE.replace("hftrain", '"hftrain"'))
    job.run().stdout.fnmatch_lines(["*ZeroDivisionError*"])


def test_a_table_without_a_target_fails_the_run(job):
    job.write("pyproject.toml", "[tool.hftrain]\nrequire = ['labels_in_range']")
    result = job.run()
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*has no target, so nothing was checked*"])


def test_a_trainer_that_does_not_build_cannot_be_accepted(job):
    job.write("pyproject.toml", TABLE + "accept.trainer_builds = 'later'")
    assert job.run("--hftrain-markdown=../summary.md").ret == 1
    assert "pytest-hftrain: Failed" in (job.path.parent / "summary.md").read_text("utf-8")


def test_checks_behind_an_accepted_one_make_a_pass_in_part(job):
    job.write("job.py", "from setups.ranges import head_too_small as make")
    job.write("pyproject.toml", TABLE + "in_process = true\naccept.labels_in_range = 'later'")
    assert job.run("-k", "labels_in or overfits", "--hftrain-markdown=../summary.md").ret == 0
    assert "Passed in part: 1 check blocked" in (job.path.parent / "summary.md").read_text("utf-8")


def test_a_program_in_pytests_process_cannot_end_it_with_status_0(job):
    job.write("job.py", "import os\ndef make(): os._exit(0)")
    job.write("pyproject.toml", TABLE + "in_process = true")
    assert job.run(fresh=True).ret == 1


def test_another_plugins_time_out_moves_no_verdict_to_the_next_check(job):
    job.write("job.py", "import time\ndef make(): time.sleep(3); return 1 / 0")
    result, setups = job.check("--hftrain=job:make", "--timeout=2", fresh=True)
    assert (result.ret, result.parseoutcomes().keys()) == (1, {"failed", "skipped"})
    assert "ZeroDivisionError" not in result.stdout.str()
    assert setups["job:make"]["labels_in_range"]["blocked_by"] == "trainer_builds"


def test_the_summary_says_what_was_not_covered(job):
    job.write(
        "job.py",
        """
        import kit
        def make(): return kit.classifier(tuple(kit.changed(kit.encoded_reviews(3000), 1, label=1)))
        """,
    )
    job.write("pyproject.toml", TABLE + "in_process = true\nscan_rows = 1100")
    result, _ = job.check("-k", "labels_in_range or evaluation_runs or adapter_wired")
    assert result.ret == 0
    result.stdout.fnmatch_lines(
        ["*not covered*rows: some checks read only 1,1?? of*3,000*", "*evaluation_runs: *no eval*"]
    )
    assert len(job.report["setups"][0]["not_covered"]) == 2


def test_the_projects_warning_filters_are_not_for_the_libraries(job):
    job.write("job.py", "import kit\ndef make(): return kit.classifier(dataloader_pin_memory=True)")
    job.write("test_own.py", "def test_own(hftrain_batch): assert 'labels' in hftrain_batch")
    job.write("pyproject.toml", TABLE + "in_process = true")
    job.run("-W", "error::UserWarning", "-k", "test_own or loss_has").assert_outcomes(passed=2)


def test_a_report_replaces_no_other_file(job):
    settings = job.write("pyproject.toml", TABLE + "json = 'pyproject.toml'")
    job.run().stderr.fnmatch_lines(["*pyproject.toml: that file holds something else*"])
    assert settings.read_text().startswith(TABLE)
