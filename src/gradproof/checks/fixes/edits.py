"""Mechanical fixes, as edits of the user's source. Where one might not work, there is none."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from dataclasses import replace

from gradproof.analysis.claims import Repair
from gradproof.checks.cuts.rule_graph_cut import can_reparameterise, writes_through_data
from gradproof.report import Edit, Finding
from gradproof.source import syntax
from gradproof.source.location import Location, span
from gradproof.source.sites import Instruction, Site
from gradproof.trace import optable
from gradproof.trace.records import Broadcast, Cut, CutKind
from gradproof.trace.training import Leaf

_MATH = "exp expm1 log log1p log2 log10 sqrt sin cos tan tanh sinh cosh asin acos atan erf".split()
# Cuts that a library frame makes for the user's call.
_IN_TORCH = (CutKind.SAMPLE, CutKind.GRAD, CutKind.FUNCTION)
_CUTS_AGAIN = re.compile("[tT]ensor$|^Variable$|^Parameter$")
_DETACH = re.compile(r"\.\s*detach\s*\(")
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_OPERATORS |= {ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.Mod: "%"}
_CASTS = ("to", "type", "cuda", "cpu", "float", "double", "half", "bfloat16")
_LONGEST_ADVICE = 70  # characters
_ATOMS = ast.Name | ast.Attribute | ast.Call | ast.Subscript | ast.Constant


def add_to(finding: Finding, repair: Repair) -> Finding:
    """A short edit that stacks tensors also serves as the advice."""
    edits = _REPAIRS[repair.name](*repair.arguments)
    text = edits[0].replacement if repair.name == "cut" and len(edits) == 1 else ""
    is_advice = "stack(" in text and len(text) < _LONGEST_ADVICE
    return replace(finding, edits=edits, fix=f"use {text}" if is_advice else finding.fix)


class _Source:
    def __init__(self, instruction: Instruction) -> None:
        self.file = instruction.file
        self.node = syntax.node_at(instruction)

    def text(self, node: ast.expr) -> str:
        return syntax.text_of(node, self.file)

    def operand(self, node: ast.expr) -> str:
        """The node's text, safe to put beside any operator."""
        return self.text(node) if isinstance(node, _ATOMS) else f"({self.text(node)})"

    def replace(self, node: ast.expr | ast.stmt, text: str | None) -> list[Edit]:
        return [] if text is None else [Edit(syntax.locate(node, self.file), text)]

    def imported(self, module: str) -> str | None:
        """What this file calls `torch` or `torch.nn`."""
        names = syntax.imports(self.node)
        if module not in names and "torch" in names:
            return module.replace("torch", names["torch"])
        return names.get(module)


def for_cut(cut: Cut) -> list[Edit]:
    """An edit that takes a `.detach()` away is unsafe: the author asked for that stop."""
    return [replace(edit, unsafe=_drops_detach(edit)) for edit in _for_cut(cut)]


def _drops_detach(edit: Edit) -> bool:
    where = edit.location
    after = len(where.source.rpartition("\n")[2]) - where.end_column + 1
    old = where.source[where.column - 1 : len(where.source) - after]
    return len(_DETACH.findall(old)) > len(_DETACH.findall(edit.replacement))


def _for_cut(cut: Cut) -> list[Edit]:
    source = _Source(cut.site.instruction)
    node = source.node
    if not isinstance(node, ast.expr) or (cut.site.library and cut.kind not in _IN_TORCH):
        return []
    if cut.kind is CutKind.ITEM and cut.op == optable.REBUILT:
        calls = (n for n in syntax.ancestors(node) if isinstance(n, ast.Call))
        outer = next((n for n in calls if syntax.called_name(n).lower().endswith("tensor")), None)
        return _stack(source, outer, cut) if outer is not None else []
    if cut.kind in (CutKind.DETACH, CutKind.DATA, CutKind.ITEM):
        return _remove(source, node, cut)
    return _change_call(source, node, cut) if isinstance(node, ast.Call) else []


def _remove(source: _Source, node: ast.expr, cut: Cut) -> list[Edit]:
    """`x.detach()`, `x.data` and `x.item()` to `x`."""
    for whole in syntax.ancestors(node):  # all of `.detach().data`
        if isinstance(whole, ast.expr) and _without_cut(whole) is _without_cut(node):
            node = whole
    bare = _without_cut(node)
    takers = [syntax.called_name(n) for n in syntax.ancestors(node) if isinstance(n, ast.Call)]
    # What takes a number, such as `math.sqrt`, may not take a tensor; some callees cut again.
    still_cut = any(cut.kind is CutKind.ITEM or _CUTS_AGAIN.search(taker) for taker in takers)
    if bare is node or still_cut or writes_through_data(cut):
        return []
    edits = source.replace(node, source.operand(bare))
    match syntax.parent(node):
        case ast.Assign([target]) as statement if ast.unparse(target) == ast.unparse(bare):
            edits = _delete(cut.site, statement)
    return edits


def _delete(site: Site, statement: ast.stmt) -> list[Edit]:
    """No edit if the statement shares its line, or is all that its block holds."""
    blocks = (value for _, value in ast.iter_fields(syntax.parent(statement) or statement))
    if _statement(site) is None or any(block == [statement] for block in blocks):
        return []
    last = statement.end_lineno or statement.lineno
    return [Edit(span(site.instruction.file, statement.lineno, 0, last + 1, 0), "")]


def _change_call(source: _Source, node: ast.Call, cut: Cut) -> list[Edit]:
    """To the form of the call that keeps the graph."""
    name = syntax.called_name(node)
    if cut.kind is CutKind.CONSTRUCTOR and name.lower().endswith("tensor"):
        return _stack(source, node, cut)
    if cut.kind is CutKind.MATH and name in _MATH and len(node.args) == 1:
        torch = source.imported("torch")
        return source.replace(node.func, torch and f"{torch}.{name}")
    if cut.kind is CutKind.SAMPLE and name == "sample" and can_reparameterise(cut):
        return source.replace(node.func, source.text(node.func).removesuffix("sample") + "rsample")
    if cut.kind is CutKind.GRAD and name == "grad":
        return _create_graph(source, node)
    return switch(cut.site.instruction, "use_reentrant", False)


def switch(instruction: Instruction, name: str, value: bool) -> list[Edit]:
    """Turn a flag round, if the call spells it out."""
    source = _Source(instruction)
    for keyword in getattr(source.node, "keywords", ()):
        if keyword.arg == name and getattr(keyword.value, "value", None) is (not value):
            return source.replace(keyword.value, str(value))
    return []


def batch_first(instruction: Instruction) -> list[Edit]:
    """Only for a call that leaves it out."""
    source = _Source(instruction)
    call = source.node
    if not isinstance(call, ast.Call):
        return []
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    if not arguments or any(keyword.arg in ("batch_first", None) for keyword in call.keywords):
        return []
    return source.replace(arguments[-1], f"{source.text(arguments[-1])}, batch_first=True")


def permute(
    instruction: Instruction, before: tuple[int, ...], after: tuple[int, ...]
) -> list[Edit]:
    """For a `view` whose sizes are its tensor's, all different, in another order."""
    source = _Source(instruction)
    match source.node:
        case ast.Call(ast.Attribute(tensor, "view" | "reshape"), [_, _, *_]) as call:
            if sorted(before) == sorted(after) and len(set(before)) == len(before):
                order = ", ".join(str(before.index(size)) for size in after)
                return source.replace(call, f"{source.operand(tensor)}.permute({order})")
    return []


def _without_cut(node: ast.expr) -> ast.expr:
    match node:
        case ast.Call(ast.Attribute(inner, "item" | "detach"), []) | ast.Attribute(inner, "data"):
            return _without_cut(inner)
        case ast.Call(ast.Name("float"), [inner]):
            return _without_cut(inner)
    return node


def _stack(source: _Source, call: ast.Call, cut: Cut) -> list[Edit]:
    torch = source.imported("torch")

    def stacked(items: ast.expr) -> str | None:
        if isinstance(items, ast.List | ast.Tuple):
            parts = [stacked(item) for item in items.elts]
            return None if None in parts else f"{torch}.stack([{', '.join(map(str, parts))}])"
        if isinstance(items, ast.ListComp):
            whole, element = source.text(items), source.text(items.elt)
            return f"{torch}.stack({whole.replace(element, stacked(items.elt) or element, 1)})"
        has_names = any(isinstance(node, ast.Name) for node in ast.walk(items))
        return source.text(_without_cut(items)) if has_names else None  # a number can't be stacked

    if torch is None or len(call.args) != 1 or any(k.arg == "dtype" for k in call.keywords):
        return []
    (argument,) = call.args
    if isinstance(argument, ast.List | ast.Tuple | ast.ListComp):
        alike = isinstance(argument, ast.ListComp) or all(
            _without_cut(e) is not e for e in argument.elts
        )
        all_scalars = cut.op == optable.LIST or (alike and cut.op in (optable.REBUILT, "to_float"))
        return source.replace(call, stacked(argument)) if all_scalars else []
    if cut.op == optable.LIST:
        return source.replace(call, f"{torch}.stack({source.text(argument)})")
    if _without_cut(argument) is not argument:
        return source.replace(call, source.operand(_without_cut(argument)))
    return []


def _create_graph(source: _Source, call: ast.Call) -> list[Edit]:
    for keyword in call.keywords:
        if keyword.arg == "create_graph":
            return source.replace(keyword.value, "True")
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    last = max(arguments, key=lambda node: (node.end_lineno, node.end_col_offset))
    return (
        source.replace(last, f"{source.text(last)}, create_graph=True")
        if len(call.args) < 5
        else []
    )


def out_of_place(instruction: Instruction, of_view: bool) -> list[Edit]:
    """`x += y` to `x = x + y`, and `inplace=True` to `False`."""
    source = _Source(instruction)
    match source.node:
        case ast.AugAssign(ast.Name(name), operator, value) if type(operator) in _OPERATORS:
            if of_view or not _is_read_again(name, source.node):
                return []  # the write was the point
            text = f"{name} = {name} {_OPERATORS[type(operator)]} {source.operand(value)}"
            return source.replace(source.node, text)
    return switch(instruction, "inplace", False)


def in_place(instruction: Instruction) -> list[Edit]:
    """`p = p - step` to `p -= step`, in a `with` block, which may be what allows that."""
    source = _Source(instruction)
    statement = syntax.statement_of(source.node)
    match statement:
        case ast.Assign(
            [ast.Name(name)], ast.BinOp(ast.Name(old), ast.Add() | ast.Sub() as op, step)
        ):
            if name == old and any(isinstance(n, ast.With) for n in syntax.ancestors(statement)):
                return source.replace(
                    statement, f"{name} {_OPERATORS[type(op)]}= {source.text(step)}"
                )
    return []


def cast_first(instruction: Instruction) -> list[Edit]:
    """`nn.Parameter(x).to(device)` to `nn.Parameter(x.to(device))`."""
    source = _Source(instruction)
    match source.node:
        case ast.Call(ast.Attribute(ast.Call(maker, [values], []) as made, cast)) as whole:
            if cast in _CASTS and syntax.called_name(made) == "Parameter":
                _, is_plain, call = source.text(whole).partition(source.text(made) + ".")
                text = f"{source.text(maker)}({source.operand(values)}.{call})"
                return source.replace(whole, text if is_plain else None)
    return []


def call_backward(step: Site) -> list[Edit]:
    """A statement `loss.backward` beside the step gets its parentheses."""
    source = _Source(step.instruction)
    for node in syntax.nodes_in(syntax.scope_of(source.node)) if source.node else ():
        match node:
            case ast.Expr(ast.Attribute(_, "backward") as method):
                return source.replace(method, f"{source.text(method)}()")
    return []


def _is_read_again(name: str, statement: ast.stmt) -> bool:
    return any(
        isinstance(node, ast.Name)
        and node.id == name
        and (node.lineno, node.col_offset) > (statement.end_lineno, statement.end_col_offset)
        for node in syntax.nodes_in(syntax.scope_of(statement))
    )


def register(instruction: Instruction, value: ast.expr, leaf: Leaf) -> list[Edit]:
    """Wrap a plain tensor, list or dict in what a module registers."""
    source = _Source(instruction)
    kinds = {ast.List: "List", ast.ListComp: "List", ast.Dict: "Dict", ast.DictComp: "Dict"}
    nn = source.imported("torch.nn")
    if nn is None or leaf.made is None:
        return []
    if leaf.is_parameter and type(value) in kinds:
        wrapper = ("Module" if leaf.made.within("/nn/modules/") else "Parameter") + kinds[
            type(value)
        ]
    elif not leaf.is_parameter and value is syntax.node_at(leaf.made.instruction):
        wrapper = "Parameter"
    else:
        return []
    return source.replace(value, f"{nn}.{wrapper}({source.text(value)})")


def for_broadcast(found: Broadcast) -> list[Edit]:
    """Squeeze the operand that is a column."""
    source = _Source(found.site.instruction)
    column = max(found.left, found.right, key=len)
    match source.node:
        case ast.BinOp(left, _, right) | ast.Call(_, [left, right, *_]):
            operand = left if column is found.left else right
            if column[:-1] in (found.left, found.right) and not found.site.third_party:
                return source.replace(operand, f"{source.operand(operand)}.squeeze(-1)")
    return []


def no_grad_instead(switch: Location) -> list[Edit]:
    text = switch.source[switch.column - 1 : switch.end_column - 1]
    match = re.fullmatch(r"(\w+)\.inference_mode(\(\))?", text)
    return [Edit(switch, f"{match[1]}.no_grad()")] if match else []


def _statement(site: Site) -> ast.stmt | None:
    """The statement at `site`, if it has its line to itself and no library is behind it."""
    statement = syntax.statement_of(syntax.node_at(site.instruction))
    if site.third_party or not isinstance(statement, ast.Expr | ast.Assign):
        return None
    where = syntax.locate(statement, site.instruction.file)
    rest = where.source.rpartition("\n")[2][where.end_column - 1 :].strip()
    return None if where.source[: where.column - 1].strip() or rest[:1] not in "#" else statement


def _beside(site: Site, statement: ast.stmt, before: str = "", after: str = "") -> list[Edit]:
    """The statement keeps its comment."""
    where = syntax.locate(statement, site.instruction.file)
    indent, text = where.source[: where.column - 1], where.source[where.column - 1 :]
    with_comment = replace(where, end_column=len(where.source.rpartition("\n")[2]) + 1)
    return [Edit(with_comment, f"\n{indent}".join(filter(None, (before, text, after))))]


def _stepped(site: Site) -> tuple[str, str] | None:
    """The optimizer and the scaler, if any, of `optimizer.step()` or `scaler.step(optimizer)`."""
    source = _Source(site.instruction)
    match source.node:
        case ast.Call(ast.Attribute(optimizer, "step"), []):
            return source.text(optimizer), ""
        case ast.Call(ast.Attribute(scaler, "step"), [optimizer]) if site.within("/amp/"):
            return source.text(optimizer), source.text(scaler)
    return None


def zero_grad_after(step: Site) -> list[Edit]:
    statement, names = _statement(step), _stepped(step)
    return _beside(step, statement, after=f"{names[0]}.zero_grad()") if statement and names else []


def unscale_before(clip: Site, step: Site | None) -> list[Edit]:
    statement, names = _statement(clip), step and _stepped(step)
    if not (step and statement and names and names[1] and _are_neighbours(clip, step)):
        return []
    return _beside(clip, statement, before=f"{names[1]}.unscale_({names[0]})")


def move(site: Site, before: Site | None = None, after: Site | None = None) -> list[Edit]:
    """Move a statement to just before, or just after, another one of the same block."""
    target = before or after
    moved, fixed = _statement(site), target and _statement(target)
    if not (target and moved and fixed and _are_neighbours(site, target)):
        return []
    if moved.lineno != moved.end_lineno or (before and before.within("/amp/")):
        return []
    where = syntax.locate(moved, site.instruction.file)
    text = where.source.strip()
    whole_line = span(where.file, where.line, 0, where.line + 1, 0)
    placed = _beside(target, fixed, text if before else "", text if after else "")
    return sorted([Edit(whole_line, ""), *placed], key=lambda edit: edit.location.line)


def _are_neighbours(one: Site, other: Site) -> bool:
    first, second = _statement(one), _statement(other)
    is_same_block = syntax.parent(first) is syntax.parent(second)
    return bool(first and second and is_same_block and first.col_offset == second.col_offset)


_REPAIRS: dict[str, Callable[..., list[Edit]]] = {
    "broadcast": for_broadcast,
    "call backward": call_backward,
    "cast first": cast_first,
    "cut": for_cut,
    "batch_first": batch_first,
    "permute": permute,
    "in place": in_place,
    "move after": lambda site, target: move(site, after=target),
    "move before": lambda site, target: move(site, before=target),
    "no_grad": no_grad_instead,
    "out of place": out_of_place,
    "register": register,
    "switch": switch,
    "unscale": unscale_before,
    "zero_grad": zero_grad_after,
}
