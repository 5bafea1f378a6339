import pytest

from pytest_hftrain.core.project import Project
from pytest_hftrain.core.words import percent
from pytest_hftrain.engine.catalog import CHECKS


def test_flags_override_a_setup_which_overrides_the_table(tmp_path):
    (tmp_path / "sub").mkdir()
    own = dict(target="a:b", timeout=2, cwd="sub", env=dict(B="own"))
    table = dict(timeout=1, overfit_steps=7, env=dict(A="all", B="all"), setups=dict(sft=own))
    project = Project(table, tmp_path, CHECKS)
    (sft,) = project.setups([], {}, tmp_path)
    assert (sft.name, sft.timeout, sft.overfit_steps) == ("sft", 2, 7)
    assert (sft.env, sft.cwd) == (dict(A="all", B="own"), str(tmp_path / "sub"))
    flagged, other = project.setups(["sft", "c:d", "sft"], dict(timeout=3), tmp_path)
    assert (flagged.timeout, other.timeout, other.target, other.overfit_steps) == (3, 3, "c:d", 7)


@pytest.mark.parametrize(
    ("toml", "flags", "error"),
    [
        ("timeuot = 5", [], "*no setting 'timeuot'. Did you mean 'timeout'?"),
        ("timeout = '5'", [], "*timeout in*must be a number above 0, not '5'."),
        ("env = {'A=B' = 'c'}", [], "*env in*Look at 'A'."),
        pytest.param(f"env.A = '{'a' * 200_000}'", [], "*env in*Look at 'A'.", id="long value"),
        ("target = 'a:b'\nwritable = ['pyproject.toml']", [], "*takes folders*is a file."),
        ("strict = 1", [], "*must be true or false*"),
        ("overfit_accuracy = 95", [], "*at most 1, not 95."),
        ("accept = {label_in_range = 'x'}", [], "*Did you mean 'labels_in_range'?"),
        ("accept = ['labels_in_range']", [], "*gives a reason for each check*"),
        ("accept = {labels_in_range = ''}", [], "*gives a reason for each check*"),
        ("require = ['overfit_one_batch']", [], "*Did you mean 'overfits_one_batch'?"),
        ("setups.sft.timeout = 5", [], "*needs a target*"),
        ("setups.sft = {target = 'a:b', json = 'r'}", [], "*'json' is for the whole run*"),
        (
            "setups.sft.target = 'a:b'",
            ["--hftrain=stf"],
            "*no setup named 'stf'. Did you mean 'sft'?",
        ),
        ("target = 'a:b'\ncwd = 'nowhere'", [], "*is not a folder*nowhere"),
        ("target = ", [], "*pyproject.toml*line 2*"),
        (
            "",
            ["--hftrain=a:b", "--hftrain-timeout=0"],
            "*--hftrain-timeout must be a number above 0*",
        ),
        ("", ["--hftrain="], "*needs a target*"),
        ("", ["--hftrain-strict"], "*no setup to check*"),
        ("", ["--hftrain=a:b", "--hftrain-json=."], "*Cannot write the report*"),
    ],
)
def test_a_wrong_setting_is_a_usage_error(project, toml, flags, error):
    project.write("pyproject.toml", f"[tool.hftrain]\n{toml}\n")
    (project.path / "pytest.ini").touch()
    result = project.run(*flags)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([error])


def test_help_survives_wrong_settings(project):
    project.write("pyproject.toml", "[tool.hftrain]\ntimeuot = 5\n")
    result = project.run("--help")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*--hftrain=TARGET*"])


def test_a_huge_time_limit_is_none(project):
    assert "went on" in project.ending("", settings="timeout = 99999999999")["message"]


def test_a_share_is_never_rounded_to_none_or_all():
    assert list(map(percent, (0, 3 / 988, 0.25, 0.9999, 1))) == [
        "0%",
        "0.3%",
        "25%",
        "99.99%",
        "100%",
    ]
