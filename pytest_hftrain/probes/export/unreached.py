"""Has pyflakes read the part of a program that did not run, for names that are bound nowhere."""

import ast
import linecache
import re
from collections.abc import Iterator
from traceback import FrameSummary

from pyflakes.checker import Checker
from pyflakes.messages import UndefinedName

from pytest_hftrain.core.finding import Frame
from pytest_hftrain.sandbox.sandbox import Sandbox
from pytest_hftrain.target.script import Program

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def undefined_names(
    sandbox: Sandbox, program: Program, stack: list[tuple[str, int]]
) -> list[tuple[str, Frame]]:
    """Return the names that the program would miss, had it gone on from these files and lines."""
    cells = [(file, 0, source) for file, source in program.chain.sources]
    parts = [(file, line, "".join(linecache.getlines(file))) for file, line in stack] + cells
    trees = [(file, line, tree) for file, line, source in parts if (tree := _parsed(source))]
    bound = set(vars(program.chain.main))
    for _, line, tree in trees:  # a later cell may bind what the function of an earlier one uses
        bound |= set() if line else set(Checker(tree).deadScopes[-1])
    # The cell that was stopped may bind any of its words for the cells after it.
    words = {word for _, line, text in parts if line for word in re.findall(r"\w+", str(text))}
    found = []
    for file, line, tree in trees:
        lines = set(_lines_to_come(tree, line))
        found += [
            (
                message.message_args[0],
                sandbox.frames([FrameSummary(file, message.lineno, "<module>")])[-1],
            )
            for message in Checker(tree, builtins=bound if line else bound | words).messages
            if type(message) is UndefinedName and message.lineno in lines
        ]
    return found


def _parsed(source: str | bytes) -> ast.Module | None:
    try:
        return ast.parse(source)
    except SyntaxError:  # a cell with a magic line in it
        return None


def _lines_to_come(tree: ast.Module, line: int) -> Iterator[int]:
    """Yield the lines after this one in its function, and those of the functions that they name."""
    definitions = [node for node in ast.walk(tree) if isinstance(node, _DEFINITIONS)]
    around = [node for node in definitions if node.lineno < line <= (node.end_lineno or 0)]
    waiting: list[ast.AST] = list((around[-1] if around else tree).body)
    waiting = [node for node in waiting if not isinstance(node, _DEFINITIONS)]
    nodes = [n for top in waiting for n in ast.walk(top) if getattr(n, "lineno", 0) > line]
    unvisited = {node.name: node for node in definitions if node not in around}
    while nodes:
        node = nodes.pop()
        yield getattr(node, "lineno", 0)
        if named := unvisited.pop(getattr(node, "id", ""), None):
            nodes += ast.walk(named)


def saves_on_a_condition(sandbox: Sandbox, about: str = "") -> bool:
    """Return whether a save stands under a comparison of sizes, as of a score with a threshold."""
    trees = filter(None, map(_parsed, sandbox.sources.texts()))
    return any(
        re.search(f"^(?=.*{about}).*[<>]", ast.unparse(node.test), re.I)
        and re.search("save|push_to|state_dict", ast.unparse(node))
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.If)
    )
