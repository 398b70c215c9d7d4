"""Does the source ever read a result? A run shows only that it has not been read so far."""

from __future__ import annotations

import ast

from gradproof.source import dataflow, syntax
from gradproof.source.sites import Instruction, Site


def is_read(site: Site) -> bool:
    """False only if the result of the call at `site` is plainly thrown away."""
    return _is_read(site.stack, None)


def is_result_read(site: Site) -> bool:
    """The same for a call that works in place, and returns something else besides."""
    node = syntax.node_at(site.instruction)
    return not isinstance(syntax.parent(node), ast.Expr) and is_read(site)


def is_read_after_its_loop_only(site: Site) -> bool:
    """Is the result put in a variable that the next round of a loop overwrites, unread?"""
    node = syntax.node_at(site.instruction)
    scope = syntax.scope_of(node) if node else None
    loops = (n for n in syntax.ancestors(node) if isinstance(n, ast.For | ast.While))
    match syntax.parent(node), next(loops, None):
        case ast.Assign([ast.Name(name)]), ast.stmt() as loop if syntax.scope_of(loop) is scope:
            uses = [n for n in ast.walk(loop) if isinstance(n, ast.Name) and n.id == name]
            return len(uses) == 1
    return False


def _is_read(stack: tuple[Instruction, ...], position: int | None) -> bool:
    """`position` says which element of the call's result it is, if that is a tuple."""
    node = syntax.node_at(stack[0]) if stack else None
    return node is None or _goes_on(node, stack[1:], position)


def _goes_on(node: ast.AST, callers: tuple[Instruction, ...], position: int | None) -> bool:
    outer = node if isinstance(node, ast.AugAssign) else syntax.parent(node)
    match outer:
        case ast.Expr():
            return _changes_in_place(node)
        case ast.Return():
            return _is_read(callers, position)
        case ast.Tuple(elements) if position is None and node in elements:
            return _goes_on(outer, callers, elements.index(node))
        case ast.Assign([ast.Name(name)], value) | ast.AugAssign(ast.Name(name), _, value):
            return _is_loaded(name, value, callers, position)
        case ast.Assign([ast.Tuple(targets)], value) if position is not None:
            target = targets[position] if position < len(targets) else None
            if isinstance(target, ast.Name) and not target.id.startswith("_"):
                paired = value.elts[position] if isinstance(value, ast.Tuple) else value
                return _is_loaded(target.id, paired, callers, None)
    return True


def _changes_in_place(node: ast.AST) -> bool:
    keywords = {keyword.arg for keyword in getattr(node, "keywords", ())}
    return syntax.called_name(node).endswith("_") or "out" in keywords


def _is_loaded(
    name: str, value: ast.expr, callers: tuple[Instruction, ...], position: int | None
) -> bool:
    scope = syntax.scope_of(value)
    for node in ast.walk(scope):
        if isinstance(node, ast.Global | ast.Nonlocal) and name in node.names:
            return True
        if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load):
            if syntax.scope_of(node) is not scope:
                return True
            is_returned = isinstance(syntax.statement_of(node), ast.Return)
            if value in dataflow.reaching(node, scope)[0]:
                if not is_returned or _goes_on(node, callers, position):
                    return True
    return False
