"""Writes checks.md from the checks' docstrings: `python docs/render_checks.py`."""

from pathlib import Path

from pytest_hftrain.engine.catalog import CHECKS, STAGES

PAGE = Path(__file__).with_name("checks.md")
HEAD = """\
# Checks

<!-- Written by render_checks.py from the checks' docstrings. -->

Each check is one pytest item, `SETUP::CHECK`, marked `hftrain` and with the name of its stage.
A check does not run if one that it *needs* has failed. A check that is *explained by* another
runs, and is blocked if both fail. So one cause gives one failure.
"""


def links(names):
    return ", ".join(f"[{name}](#{name})" for name in names)


def render():
    parts = [HEAD]
    for stage, names in STAGES.items():
        parts.append(f"## Stage: {stage}\n")
        for check in map(CHECKS.get, names):
            parts.append(f"### {check.name}\n\n{check.doc}\n")
            assert len(check.example) == 2, f"{check.name} needs a - line and a + line"
            for title, code in zip(("A mistake", "Its correction"), check.example, strict=True):
                lines = code if "#" in code else code.replace("; ", "\n")
                parts.append(f"{title}:\n\n```py\n{lines}\n```\n")
            edges = {"Needs": check.needs, "Explained by": check.explained_by}
            if line := " ".join(f"{kind}: {links(to)}." for kind, to in edges.items() if to):
                parts.append(f"{line}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
