"""The user's source as a syntax tree: which expression ran, and what stands around it."""

from __future__ import annotations

import ast
import contextlib
import linecache
import tokenize
import warnings
from collections.abc import Iterator
from functools import lru_cache

from gradproof.source.location import Location, span
from gradproof.source.sites import Instruction

Scope = ast.FunctionDef | ast.AsyncFunctionDef | ast.Module


@lru_cache(maxsize=4096)
def node_at(instruction: Instruction) -> ast.expr | ast.stmt | None:
    """The expression or statement that an instruction belongs to, if the source can be read."""
    line, end_line, column, end_column = instruction.position
    text = "".join(linecache.getlines(instruction.file))
    # A method call that spans lines starts, for Python, at the method's name; its end is exact.
    ending_there = _nodes_by_end(text).get((end_line, end_column), [])
    covering = [n for n in ending_there if (n.lineno, n.col_offset) <= (line, column)]
    return covering[-1] if covering else None


@lru_cache(maxsize=64)
def _nodes_by_end(text: str) -> dict[tuple[int | None, int | None], list[ast.expr | ast.stmt]]:
    """Every expression and statement by where it ends, outermost first."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return {}
    nodes: dict[tuple[int | None, int | None], list[ast.expr | ast.stmt]] = {}
    for node in ast.walk(tree):
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr_context | ast.operator | ast.cmpop | ast.unaryop):
                child.__dict__["parent"] = node
        if isinstance(node, ast.expr | ast.stmt):
            nodes.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
    return nodes


def parent(node: ast.AST | None) -> ast.AST | None:
    return getattr(node, "parent", None)


def ancestors(node: ast.AST | None) -> Iterator[ast.AST]:
    while (node := parent(node)) is not None:
        yield node


def scope_of(node: ast.AST) -> Scope:
    return next(outer for outer in ancestors(node) if isinstance(outer, Scope))


def statement_of(node: ast.AST | None) -> ast.stmt | None:
    return next((n for n in (node, *ancestors(node)) if isinstance(n, ast.stmt)), None)


@lru_cache(maxsize=256)
def nodes_in(scope: Scope) -> list[ast.AST]:
    """The nodes of a function or module, without those of the functions defined in it."""
    found: list[ast.AST] = list(scope.body)
    for node in found:
        if not isinstance(node, Scope | ast.ClassDef):
            found.extend(ast.iter_child_nodes(node))
    return found


def imports(node: ast.AST | None) -> dict[str, str]:
    """What the node's file imports, from the full name to the name that the file uses."""
    return _imports([*ancestors(node)][-1])


@lru_cache(maxsize=64)
def _imports(tree: ast.AST) -> dict[str, str]:
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names.update({package + alias.name: alias.asname or alias.name for alias in node.names})
    return names


def comments_on(file: str, line: int) -> list[str]:
    """The comments of the statement on this line, which may run over several."""
    comments: list[str] = []
    lines = iter(linecache.getlines(file))
    if not any("gradproof" in text for text in linecache.getlines(file)):
        return comments  # none could be ours, and tokenizing is slow
    with contextlib.suppress(SyntaxError, tokenize.TokenError):
        is_open = False
        for token in tokenize.generate_tokens(lambda: next(lines, "")):
            if token.type == tokenize.NEWLINE and token.start[0] >= line:
                break
            if token.type == tokenize.COMMENT:
                comments += [token.string] if is_open else []
            elif token.type == tokenize.NEWLINE:
                comments, is_open = [], False
            elif token.string.strip():
                is_open = True
    return comments


def called_name(node: ast.AST | None) -> str:
    """`tensor` for `torch.tensor(...)`, `tensor(...)` and the bare `torch.tensor`."""
    function = node.func if isinstance(node, ast.Call) else node
    return getattr(function, "attr", None) or getattr(function, "id", "")


def locate(node: ast.expr | ast.stmt, file: str) -> Location:
    end_line = node.end_lineno or node.lineno
    return span(file, node.lineno, node.col_offset, end_line, node.end_col_offset)


def text_of(node: ast.expr | ast.stmt, file: str) -> str:
    """The node's source, as the user wrote it."""
    where = locate(node, file)
    lines = where.source.split("\n")
    lines[-1] = lines[-1][: where.end_column - 1]
    return "\n".join(lines)[where.column - 1 :]
