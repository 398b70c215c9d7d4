"""Where a Python value goes, read from the source.

Once a value is a float or an array, PyTorch no longer sees it, and wrapping it would change the
program. So we read the code: the place where it left has *flows_to*, an argument that enters
PyTorch has *flows_from*, and the value came back if the two share a channel.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from gradproof.source import syntax
from gradproof.source.sites import Instruction, Site

# A call whose result flows on, ".name" for an attribute, or the name of a shared variable.
Channel = ast.AST | str
CALLER = "<caller>"  # the channel through which a function's arguments arrive

_METADATA = frozenset({"shape", "dtype", "device", "ndim", "len", "dim", "numel", "size"})


class _Binding(NamedTuple):
    statement: ast.stmt
    value: ast.expr
    replaces: bool  # plain assignment, after which earlier values are gone


def flows_from(
    expressions: Iterable[ast.expr],
    is_tensor: Callable[[ast.expr], bool] = lambda _: False,
    lookups: bool = True,
) -> set[Channel]:
    """The channels that feed these expressions, not counting those that pass through a tensor.

    `lookups` says whether an index counts as flowing into what it selects.
    """
    channels: set[Channel] = set()
    pending: list[ast.AST] = list(expressions)
    seen: set[ast.AST] = set()
    while pending:
        node = pending.pop()
        if node in seen or _is_metadata(node):
            continue
        seen.add(node)
        if isinstance(node, ast.Name | ast.Attribute) and is_tensor(node):
            continue
        if isinstance(node, ast.Name):
            scope = syntax.scope_of(node)
            values, complete = reaching(node, scope)
            pending += values
            if not complete:
                channels.add(CALLER if node.id in _arguments(scope) else node.id)
            elif isinstance(scope, ast.Module) and all(map(_is_empty_container, values)):
                channels.add(node.id)  # some function fills it
            continue
        if isinstance(node, ast.Attribute):
            channels.add(f".{node.attr}")
            if isinstance(node.value, ast.Name) and node.value.id == "self":
                continue
        if isinstance(node, ast.Call | ast.BinOp):
            channels.add(node)
        condition = node.test if isinstance(node, ast.IfExp) else None
        if isinstance(node, ast.Subscript) and not lookups:
            condition = node.slice
        pending += [child for child in ast.iter_child_nodes(node) if child is not condition]
    return channels


class Outlets(NamedTuple):
    channels: frozenset[Channel]
    enters_unseen: bool  # it goes into `torch.FloatTensor(...)` or the like, which no mode sees


@lru_cache(maxsize=4096)
def flows_to(site: Site) -> Outlets:
    """The channels into which the result of the call at `site` flows, through its callers too."""
    channels: set[Channel] = set()
    enters_unseen = False
    previous = None
    inside = site.library if site.third_party else ()
    for instruction in (*inside, *site.stack):
        node = syntax.node_at(instruction)
        if node is None:
            break
        scope = syntax.scope_of(node)
        if scope is previous:  # a comprehension's own frame
            continue
        if previous is not None and channels.isdisjoint(_drains(previous).returned):
            break
        channels.add(node)
        if instruction not in inside:  # a library's names mean nothing in the user's code
            stores = _drains(scope).stored
            channels |= {name for name in stores if not channels.isdisjoint(stores[name])}
        enters_unseen |= not channels.isdisjoint(_drains(scope).unseen)
        previous = scope
    return Outlets(frozenset(channels), enters_unseen)


@lru_cache(maxsize=4096)
def builds_from_arguments(instruction: Instruction) -> bool:
    """Does the function around it hand what it is given to `torch.FloatTensor` or the like?"""
    node = syntax.node_at(instruction)
    return node is not None and CALLER in _drains(syntax.scope_of(node)).unseen


class _Drains(NamedTuple):
    """The channels that feed each way out of a scope."""

    returned: set[Channel]
    stored: dict[str, set[Channel]]
    unseen: set[Channel]


@lru_cache(maxsize=256)
def _drains(scope: syntax.Scope) -> _Drains:
    nodes = syntax.nodes_in(scope)
    exits = [n.value for n in nodes if isinstance(n, ast.Return | ast.Yield) and n.value]
    calls = [
        n for n in nodes if isinstance(n, ast.Call) and syntax.called_name(n).endswith("Tensor")
    ]
    unseen = flows_from(argument for call in calls for argument in call.args) | set(calls)
    return _Drains(flows_from(exits), _shared_stores(scope), unseen)


def _shared_stores(scope: syntax.Scope) -> dict[str, set[Channel]]:
    """The attributes and outside variables in which the scope leaves values."""
    stores: dict[str, set[Channel]] = {}
    declared = {
        name
        for node in syntax.nodes_in(scope)
        if isinstance(node, ast.Global | ast.Nonlocal)
        for name in node.names
    }
    for name, bindings in _bindings(scope).items():
        is_local = any(binding.replaces for binding in bindings) and name not in declared
        shared = name.startswith(".") or isinstance(scope, ast.Module) or not is_local
        if shared and name != "self":
            stores[name] = flows_from(binding.value for binding in bindings)
    return stores


@lru_cache(maxsize=8192)
def reaching(name: ast.Name, scope: syntax.Scope) -> tuple[list[ast.expr], bool]:
    """The values that a variable may hold here, and whether those are all of them."""
    around = list(syntax.ancestors(name))
    here = syntax.statement_of(name)
    bindings = _bindings(scope).get(name.id, [])
    values = [b.value for b in bindings if b.statement is here and not b.replaces]
    loops = [node for node in around if isinstance(node, ast.For | ast.While)]
    complete = False
    for binding in reversed(bindings):
        if binding.statement is here or binding.statement.lineno > name.lineno:
            continue
        values.append(binding.value)
        if binding.replaces and _always_runs_first(binding.statement, around):
            enclosing = {binding.statement, *syntax.ancestors(binding.statement)}
            loops = [loop for loop in loops if loop not in enclosing]
            complete = True
            break
    # A loop brings later assignments back round to this line.
    for binding in bindings if loops else ():
        if any(outer in loops for outer in syntax.ancestors(binding.statement)):
            values.append(binding.value)
    return values, complete


def _always_runs_first(statement: ast.stmt, around_use: list[ast.AST]) -> bool:
    outer = next(n for n in syntax.ancestors(statement) if not isinstance(n, ast.With))
    return outer in around_use


@lru_cache(maxsize=256)
def _bindings(scope: syntax.Scope) -> dict[str, list[_Binding]]:
    """Everything that is stored in each variable and ".attribute" of a scope, in source order."""
    found: dict[str, list[_Binding]] = {}
    for node in syntax.nodes_in(scope):
        statement = syntax.statement_of(node)
        for target, value, replaces in _stores(node):
            if statement is not None and (name := holder(target)):
                whole = replaces and isinstance(target, ast.Name)
                found.setdefault(name, []).append(_Binding(statement, value, whole))
    return {name: sorted(bs, key=lambda b: b.statement.lineno) for name, bs in found.items()}


def _stores(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr, bool]]:
    match node:
        case ast.Assign(targets, value):
            for target in targets:
                yield from _unpack(target, value, True)
        case ast.AnnAssign(target, _, ast.expr() as value) | ast.For(target, value):
            yield from _unpack(target, value, True)
        case ast.AugAssign(target, _, value) | ast.NamedExpr(target, value):
            yield target, value, False
        case ast.comprehension(target, value):
            yield from _unpack(target, value, False)
        case ast.Expr(ast.Call(ast.Attribute(receiver), arguments)):  # such as `log.append(x)`
            if ast.unparse(receiver).partition(".")[0] not in syntax.imports(node).values():
                yield from ((receiver, argument, False) for argument in arguments)


def _unpack(
    target: ast.expr, value: ast.expr, replaces: bool
) -> Iterator[tuple[ast.expr, ast.expr, bool]]:
    if not isinstance(target, ast.Tuple | ast.List):
        yield target, value, replaces
        return
    paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
    for index, element in enumerate(target.elts):
        part = value.elts[index] if paired and isinstance(value, ast.Tuple) else value
        yield from _unpack(element, part, replaces)


def holder(target: ast.expr) -> str:
    """The variable, or ".attribute", that an assignment to `target` changes."""
    while isinstance(target, ast.Subscript | ast.Starred):
        target = target.value
    if isinstance(target, ast.Attribute):
        return f".{target.attr}"
    return target.id if isinstance(target, ast.Name) else ""


def _arguments(scope: syntax.Scope) -> set[str]:
    if isinstance(scope, ast.Module):
        return set()
    return {node.arg for node in ast.walk(scope.args) if isinstance(node, ast.arg)} - {"self"}


def _is_metadata(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute | ast.Call) and syntax.called_name(node) in _METADATA


def _is_empty_container(node: ast.expr) -> bool:
    return ast.unparse(node) in ("[]", "{}")
