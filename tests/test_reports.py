"""JUnit, annotations, Markdown and the HTML page, from one run on hostile text."""

import json
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path
from textwrap import dedent
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from pytest_hftrain.core.secrets import redacted
from pytest_hftrain.core.words import printable

MARKUP = "<img src=x onerror=alert(1)><script>document.title=1</script>``` [a](http://x) ##[error]"
SECRETS = ["hf_" + "c" * 32, "correct-horse-battery"]
JOB = f"""
import os, kit, torch

def metrics(prediction):
    raise ValueError({MARKUP!r} + "\\n::error::" + {SECRETS[0]!r} + " " + os.environ["DB_PASSWORD"])

def make():
    names = dict(enumerate(["<b>bad</b>", "fair", "good"]))
    net = kit.model("bert", "SequenceClassification", id2label=names)
    rows = kit.encoded_reviews(64)
    shared = kit.encoded_reviews(24, 1) + rows[:1]
    return kit.classifier(rows, net=net, evaluation=shared, compute_metrics=metrics, bf16=True)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    (folder / "job.py").write_text(JOB)
    (folder / "summary.md").write_text("An earlier step.\n")
    flags = ["--hftrain-markdown=summary.md", "--hftrain-html=page.html", "--hftrain-json=r.json"]
    flags += ["--junitxml=junit.xml", "-o", "junit_family=xunit1", "-n2", "--hftrain-memory=1GiB"]
    env = dict(
        PYTHONPATH=str(Path(__file__).parent),
        DB_PASSWORD=SECRETS[1],
        GITHUB_ACTIONS="true",
        GITHUB_WORKSPACE=str(folder),
    )
    command = [sys.executable, "-m", "pytest", "--hftrain=job:make", *flags]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 1, done.stdout + done.stderr
    return types.SimpleNamespace(
        folder=folder, output=done.stdout, read=lambda name: (folder / name).read_text("utf-8")
    )


def test_no_report_holds_a_secret(run):
    texts = [run.output, *map(run.read, ["summary.md", "page.html", "r.json", "junit.xml"])]
    assert all("***" in text for text in texts)
    assert [secret for secret in SECRETS for text in texts if secret in text] == []


def test_annotations_point_at_the_users_lines(run):
    commands = [line for line in run.output.splitlines() if line.strip().startswith("::")]
    assert [line.partition(" (job")[0] for line in commands] == [
        "::error file=job.py,line=5,title=evaluation_runs",
        "::warning file=job.py,line=7,title=splits_disjoint",
    ]
    assert "##[" not in run.output


def test_junit_has_places_outcomes_warnings_and_measurements(run):
    cases = {
        case.get("name"): case
        for case in ElementTree.fromstring(run.read("junit.xml")).iter("testcase")
    }

    def properties(name):
        return {p.get("name"): p.get("value") for p in cases[name].iter("property")}

    assert {case.get("file") for case in cases.values()} == {"job.py"}
    assert properties("splits_disjoint")["hftrain_outcome"] == "warned"
    assert "also in the training data" in properties("splits_disjoint")["hftrain_warning"]
    assert float(properties("overfits_one_batch")["hftrain_accuracy"]) == 1
    assert len(cases) == len(json.loads(run.read("r.json"))["setups"][0]["checks"])


def test_markdown_is_appended_and_text_stays_text(run):
    text = run.read("summary.md")
    assert text.startswith("An earlier step.\n\n## pytest-hftrain: Failed\n")
    page = MarkdownIt().render(text)
    assert [tag for tag in ("<img", "<script", "<a ", "<b>") if tag in page] == []
    for words in ("&lt;img src=x", "Substituted", "bf16=True", "It runs with --hftrain-ranks"):
        assert words in page


def test_the_page_in_a_browser(run, tmp_path):
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs chromedriver, and Chromium or Chrome")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    quiet = ["background-networking", "component-update", "sync", "gpu", "quic"]
    for flag in (
        "headless",
        "no-first-run",
        f"user-data-dir={tmp_path}",
        *(f"disable-{x}" for x in quiet),
    ):
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.get((run.folder / "page.html").as_uri())

        def texts(selector):
            return [element.text for element in browser.find_elements("css selector", selector)]

        assert browser.title == "pytest-hftrain"
        assert texts("script, img, a, link") == []
        assert "<script>document.title=1</script>" in texts(".finding")[0]
        assert "<b>bad</b>" in texts(".ranking span")
        assert {"fair", "good", "<b>bad</b>"} >= set(texts(".rows mark")) != set()
        assert {caption.split()[0] for caption in texts("figcaption")} == {
            "Row",
            "Classes",
            "Loss",
            "Learning",
            "Forecast",
        }
        browser.set_window_size(500, 800)
        assert browser.execute_script("return document.body.scrollWidth <= innerWidth")


def test_reports_are_marked_partial_after_an_interrupt(project):
    project.write("job.py", "def make(): pass")
    project.write(
        "conftest.py",
        dedent("""
        def pytest_runtest_setup(item):
            if item.name == "rows_load": raise KeyboardInterrupt
        """),
    )
    project.run(
        "--hftrain=job:make", "--hftrain-markdown=s.md", "--hftrain-html=p.html", fresh=True
    )
    assert all("partial" in (project.path / name).read_text("utf-8") for name in ("s.md", "p.html"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:hunter22@host/x?token=abcdef&y=1", "https://me:***@host/x?token=***&y=1"),
        ("train.py --hub_token abcdefgh --lr 1", "train.py --hub_token *** --lr 1"),
        (
            "t.py --wandb_key FAKEkeyvalue w.api_key=a1b2c3d4e5",
            "t.py --wandb_key *** w.api_key=***",
        ),
        (os.getcwd() + "/train.py has no key: learning_rate", None),
        ("api_key='0123456789abcdef'", "api_key='***'"),
        ("--pad_token <pad> eos_token='<|endoftext|>', the stop token 2", None),
    ],
)
def test_what_is_taken_for_a_secret(text, expected):
    assert redacted(text) == (expected or text)


def test_text_is_no_command_to_a_ci_runner():
    assert [printable(text) for text in ("  ::add-mask::x", "a ##[group]", "a::b")] == [
        "  :\\:add-mask::x",
        "a ##\\[group]",
        "a::b",
    ]


def test_a_usage_error_holds_no_secret(project):
    project.write("pyproject.toml", f"[tool.hftrain]\nenv = {{KEY = '{SECRETS[1]}', EPOCHS = 1}}")
    said = project.run().stderr.str()
    assert ("Look at 'EPOCHS'" in said, SECRETS[1] in said) == (True, False)


def test_no_report_holds_a_secret_of_the_launch_line_or_of_a_decoded_row(project):
    secrets = ["0a1b2c3d4e5f6a7b", "hf_AbCd" + "Ef1" * 10]
    project.write(
        "train.py",
        f"""
        import os, string, tokenizers
        pieces = ["[UNK]", "_", *(mark + c for c in string.printable[:36] for mark in ("", "##"))]
        uncased = tokenizers.BertWordPieceTokenizer(
            {{piece: n for n, piece in enumerate([*pieces, "[SEP]", "[CLS]"])}}
        )
        row = uncased.decode(uncased.encode("mine is {secrets[1]}").ids)
        raise ValueError(row + " " + os.environ["WANDB_API_KEY"])
        """,
    )
    files = [project.path.parent / name for name in ("r.json", "r.md", "r.html", "r.xml")]
    flags = map(
        "--{}={}".format, ("hftrain-json", "hftrain-markdown", "hftrain-html", "junitxml"), files
    )
    result = project.run(f"--hftrain=WANDB_API_KEY={secrets[0]} python train.py", *flags)
    for text in (result.stdout.str(), *(file.read_text("utf-8") for file in files)):
        assert "mine is *** ***" in text
        assert [one for one in secrets if one[4:].lower() in text.lower()] == []


def test_a_green_run_says_what_it_has_proved_and_prints_no_idle_skips(example):
    example.write("pyproject.toml", "[tool.hftrain]\nin_process = true")
    arguments = ("--hftrain=classifier:make_trainer", "-m", "not export")
    result, setups = example.check(*arguments)
    skipped = [c for c in setups["classifier:make_trainer"].values() if c["outcome"] == "skipped"]
    assert (result.ret, result.parseoutcomes().get("skipped")) == (0, None)
    result.stdout.fnmatch_lines(
        [
            f"*passed, {len(skipped)} not applicable or not asked for",
            "  proved    the labels fit the model; the splits that were seen share no row; *",
            "  unproved  that the model will be good; that it fits a GPU (--hftrain-gpu); *",
        ]
    )
    for asking in (["-m", "capacity"], ["-k", "_budget"]):
        assert example.run(arguments[0], *asking).parseoutcomes()["skipped"] == 2


def test_a_run_without_evaluation_rows_claims_nothing_of_the_splits(project):
    project.write("pyproject.toml", "[tool.hftrain]\nin_process = true")
    result, setups = project.check("--hftrain=kit:classifier", "-m", "data")
    assert setups["kit:classifier"]["splits_disjoint"]["outcome"] == "passed"
    result.stdout.fnmatch_lines(["  proved    the labels fit the model*"])
    result.stdout.no_fnmatch_line("*share no row*")
