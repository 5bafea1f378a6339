"""Turns a notebook's cells into Python, without what only Jupyter can run."""

from __future__ import annotations

import codeop
import contextlib
import importlib
import json
import linecache
import os
import re
import textwrap
import tokenize
from collections.abc import Callable, Iterator
from pathlib import Path

_ONLY_WATCHES = re.compile(r"%%?(time|capture|timeit|prun)\b[ \t]*")
_MAGIC = re.compile(
    r"(?P<indent>\s*)(?:(?P<name>\w+)\s*=\s*)?(?P<line>[!%?].*|[\w.]+\?\??|(pip|ls|cd|pwd)\b.*)"
)


def cells(file: Path) -> list[str]:
    """Return the code cells, or raise ValueError, KeyError or TypeError if it is no notebook."""
    found = json.loads(file.read_bytes())["cells"]
    return ["".join(cell["source"]) for cell in found if cell["cell_type"] == "code"]


def sources(file: Path, texts: list[str], note: Callable[[str], None]) -> Iterator[tuple[str, str]]:
    """Yield a name and the code of each cell as it comes up, so that only what is met is listed."""
    for number, text in enumerate(texts, 1):
        lines, name = (
            textwrap.dedent(text.replace("\r\n", "\n")).split("\n"),
            f"{file}#cell-{number}",
        )
        linecache.cache[name] = (len(text), None, [f"{line}\n" for line in lines], name)
        first = next((n for n, line in enumerate(lines) if line.strip()), 0)
        written = re.fullmatch(r"%%writefile +([\w./-]+) *", lines[first])
        if written:
            Path(written[1]).write_text("\n".join(lines[first + 1 :]), "utf-8")
            importlib.invalidate_caches()
            continue
        if lines[first].startswith("%%"):
            note(f"cell {number}: skipped {lines[first]}")
            if not _ONLY_WATCHES.match(lines[first]):
                continue
            lines[first] = ""
        for skipped in _remove_magics(lines):
            note(f"cell {number}: {skipped}")
        yield name, "\n".join(lines)


def _in_python(line: str) -> str:
    """Return `%env` or `%cd` as Python: later cells count on them, and both stay in the sandbox."""
    if variable := re.fullmatch(r"%env +(\w+)[= ](.*)", line):
        return f"__import__('os').environ[{variable[1]!r}] = {variable[2].strip()!r}"
    folder = line.removeprefix("%cd ").strip(" '\"")
    is_near = line.startswith("%cd ") and not os.path.isabs(folder) and os.path.isdir(folder)
    return f"__import__('os').chdir({folder!r})" if is_near else ""


def _remove_magics(lines: list[str]) -> list[str]:
    """Replace the magic lines, and say what became of each. Inside brackets, `%` is Python."""
    notes, numbers = [], iter(range(len(lines)))
    depth, starts_statement = 0, True

    def next_line() -> str:
        nonlocal starts_statement
        if (number := next(numbers, None)) is None:
            return ""
        if starts_statement and (match := _MAGIC.fullmatch(lines[number])):
            notes.extend(_replace_magic(lines, number, match))
        starts_statement = False
        return lines[number] + "\n"

    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # compiling the cell will say so
        for token in tokenize.generate_tokens(next_line):
            if token.type == tokenize.OP:
                depth += (token.string in ("(", "[", "{")) - (token.string in (")", "]", "}"))
            starts_statement |= token.type in (tokenize.NEWLINE, tokenize.NL) and not depth
    return notes


def _replace_magic(lines: list[str], number: int, match: re.Match[str]) -> list[str]:
    with contextlib.suppress(SyntaxError):
        codeop.compile_command(lines[number].strip())
        return []  # Python, or the start of some, such as `ls = [`
    line, assigns = match["line"], f"{match['name']} = " if match["name"] else ""
    if watcher := _ONLY_WATCHES.match(line):
        lines[number] = match["indent"] + assigns + (line[watcher.end() :] or "pass")
        return [f"skipped {watcher[0].strip()}"]
    if code := _in_python(line):
        lines[number] = match["indent"] + code
        return [f"ran {line.partition(' ')[0]}"]
    last = number
    while lines[last].endswith("\\") and last + 1 < len(lines):
        last += 1
    nothing = match["indent"] + (f"{assigns}[]" if assigns else "pass")
    lines[number : last + 1] = [nothing] + [""] * (last - number)
    return [f"skipped {line}"]
