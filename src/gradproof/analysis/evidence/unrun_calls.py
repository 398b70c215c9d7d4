"""Does the source call a layer that has never run? Then a branch has kept it from running."""

from __future__ import annotations

import ast

from gradproof.analysis.evidence.analysis import Analysis
from gradproof.source import syntax
from gradproof.trace.training import Leaf


def has_unrun_call(analysis: Analysis, leaf: Leaf) -> bool:
    path = _path(leaf)
    ran = {
        tuple(_path(other)) for other in analysis.trace.leaves if other.first_use or other.reached
    }
    prefixes = {each[:length] for each in ran for length in range(len(each) + 1)}
    # The names of the modules around it in which nothing has run.
    own = {name for depth, name in enumerate(path, 1) if tuple(path[:depth]) not in prefixes}
    for scope in _scopes(analysis, leaf):
        for call in ast.walk(scope):
            if isinstance(call, ast.Call) and _calls(call.func, path, own) and _is_optional(call):
                return True
    return False


def _path(leaf: Leaf) -> list[str]:
    return [*(leaf.model.name.split(".") if leaf.model else ()), *leaf.name.split(".")[:-1]]


def _scopes(analysis: Analysis, leaf: Leaf) -> set[ast.AST]:
    """The classes that made the layer, and the functions that run a backward."""
    scopes: set[ast.AST] = set()
    for instruction in leaf.made.stack if leaf.made else ():
        around = syntax.ancestors(syntax.node_at(instruction))
        scopes.update(node for node in around if isinstance(node, ast.ClassDef))
    passes = analysis.trace.backwards
    ran = {each for backward in passes for each in backward.site.stack}
    ran |= {value.site.instruction for b in passes for value in b.values if value.leaf is None}
    nodes = filter(None, map(syntax.node_at, ran))
    return scopes | set(map(syntax.scope_of, nodes))


def _calls(function: ast.expr, path: list[str], own: set[str]) -> bool:
    if not isinstance(function, ast.Subscript):
        return syntax.called_name(function) in own
    container = syntax.called_name(function.value)
    if container not in path[:-1]:
        return False
    key = path[path.index(container) + 1]
    if isinstance(function.slice, ast.Constant):
        return str(function.slice.value) == key
    return not key.isdigit() or container in own


def _is_optional(call: ast.Call) -> bool:
    """Is it in a branch, or in a loop or a function that may be still to come?"""
    kinds = ast.If | ast.IfExp | ast.Match | ast.For | ast.While | ast.FunctionDef
    return any(isinstance(outer, kinds) for outer in syntax.ancestors(call))
