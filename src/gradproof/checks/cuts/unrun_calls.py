"""Does the source call a layer that has never run? Then a branch has kept it from running."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from itertools import takewhile

from gradproof.analysis.facts import Analysis
from gradproof.source import syntax
from gradproof.source.sites import Instruction
from gradproof.trace.training import Leaf

_BRANCHES = ast.If | ast.IfExp | ast.Match | ast.For | ast.While


def has_unrun_call(analysis: Analysis, leaf: Leaf) -> bool:
    path = _path(leaf)
    ran = {
        tuple(_path(other)) for other in analysis.trace.leaves if other.first_use or other.reached
    }
    prefixes = {each[:length] for each in ran for length in range(len(each) + 1)}
    # Its own name if its module has run, and else those of the modules in which nothing has.
    own = [name for depth, name in enumerate(path, 1) if tuple(path[:depth]) not in prefixes]
    idle, forwards = set(own[:-1] or own), _forward_functions(analysis)
    return any(
        _names(node, path, idle)
        and not _is_another_layers(analysis, leaf, node)
        and (_is_called(node) or _is_optional_use(node, forwards))
        for scope in _scopes(analysis, leaf) | forwards
        for node in ast.walk(scope)
    )


def _is_another_layers(analysis: Analysis, leaf: Leaf, node: ast.AST) -> bool:
    """Has this call run, in a class that did not make the leaf? Then only the names are alike."""
    uses = (other.first_use.instruction for other in analysis.trace.leaves if other.first_use)
    classes = {each for each in syntax.ancestors(node) if isinstance(each, ast.ClassDef)}
    is_foreign = bool(classes) and classes.isdisjoint(_scopes(analysis, leaf))
    return is_foreign and syntax.parent(node) in list(map(syntax.node_at, set(uses)))


def _path(leaf: Leaf) -> list[str]:
    return [*(leaf.model.name.split(".") if leaf.model else ()), *leaf.name.split(".")]


def _scopes(analysis: Analysis, leaf: Leaf) -> set[ast.AST]:
    """The classes that made the layer, and the functions that run a backward."""
    scopes: set[ast.AST] = set()
    for instruction in leaf.made.stack if leaf.made else ():
        around = syntax.ancestors(syntax.node_at(instruction))
        scopes.update(node for node in around if isinstance(node, ast.ClassDef))
    return scopes | _training_functions(analysis)


def _forward_functions(analysis: Analysis) -> set[ast.AST]:
    """Those that have built a part of a graph, less the training loop."""
    values = (value for backward in analysis.trace.backwards for value in backward.values)
    builders = _around(value.site.instruction for value in values if value.leaf is None)
    return builders - _training_functions(analysis)


def _training_functions(analysis: Analysis) -> set[ast.AST]:
    return _around(each for backward in analysis.trace.backwards for each in backward.site.stack)


def _around(instructions: Iterable[Instruction]) -> set[ast.AST]:
    return set(map(syntax.scope_of, filter(None, map(syntax.node_at, set(instructions)))))


def _names(node: ast.AST, path: list[str], idle: set[str]) -> bool:
    """Does this expression stand for the layer, or for a module around it that has never run?"""
    match node:
        case ast.Name(name, ast.Load()) | ast.Attribute(_, name, ast.Load()):
            return name in idle
        case ast.Subscript(container, index) if syntax.called_name(container) in path[:-2]:
            key = path[path.index(syntax.called_name(container)) + 1]
            return str(index.value) == key if isinstance(index, ast.Constant) else not key.isdigit()
    return False


def _is_called(node: ast.AST) -> bool:
    match syntax.parent(node):
        case ast.Call(function):
            return function is node
        case ast.Subscript(container, index) as element:
            return container is node and not isinstance(index, ast.Constant) and _is_called(element)
    return False


def _is_optional_use(node: ast.AST, forwards: set[ast.AST]) -> bool:
    """A branch of a forward pass may hand the layer on, or take its weights."""
    scope = syntax.scope_of(node)
    around = takewhile(lambda outer: outer is not scope, syntax.ancestors(node))
    is_in_branch = any(isinstance(outer, _BRANCHES) for outer in around)
    return is_in_branch and scope in forwards
