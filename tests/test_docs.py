import dataclasses
import runpy
from pathlib import Path

from pytest_hftrain.core.settings import Settings

DOCS = Path(__file__).parents[1] / "docs"


def test_the_page_of_checks_is_current():
    rendered = runpy.run_path(str(DOCS / "render_checks.py"))["render"]()
    assert (DOCS / "checks.md").read_text("utf-8") == rendered, "run docs/render_checks.py"


def test_every_setting_is_documented():
    page = (DOCS / "settings.md").read_text("utf-8")
    names = {field.name for field in dataclasses.fields(Settings)} - {"name"}
    assert {name for name in names if f"| `{name}` |" not in page} == set()
