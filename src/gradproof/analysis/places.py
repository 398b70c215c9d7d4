"""The places in the source at which a finding points."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection
from dataclasses import replace

from gradproof.report import Related
from gradproof.source import files, syntax
from gradproof.source.location import Location
from gradproof.source.sites import Instruction, Site

_PLUMBING = re.compile(r"torch.(autograd|optim|nn.parameter)|copy\.py")
_LONGEST_SPAN = 5  # lines; a longer call is shown by its first


def at(place: Site | Instruction | Location) -> Location:
    """The location to show: a call that runs over many lines is cropped to its first."""
    where = place if isinstance(place, Location) else place.location
    if where.end_line - where.line < _LONGEST_SPAN:
        return where
    first = where.source.partition("\n")[0]
    return replace(where, end_line=where.line, end_column=len(first) + 1, source=first)


def also(label: str, place: Site | Instruction | Location | None) -> list[Related]:
    return [] if place is None else [Related(label, at(place))]


def inside_library(site: Site) -> list[Related]:
    """The library's line behind the user's, preferring one that is not PyTorch's own."""
    others = [instruction for instruction in site.library if files.is_third_party(instruction.file)]
    frames = others or [s for s in site.library if not _PLUMBING.search(s.file)]
    return also("it happens inside the library", frames[0]) if frames else []


def same_statement(site: Site) -> object:
    """A key that is equal for the parts of one statement, such as two `.item()` calls in a list."""
    return syntax.statement_of(syntax.node_at(site.instruction)) or site.instruction


def switch_around(site: Site, names: Collection[str]) -> Location | None:
    """The `with` item or the decorator, of one of these names, that was in force at `site`."""
    for instruction in site.stack:
        for outer in syntax.ancestors(syntax.node_at(instruction)):
            switches: list[ast.expr] = []
            if isinstance(outer, ast.With):
                switches = [item.context_expr for item in outer.items]
            elif isinstance(outer, ast.FunctionDef):
                switches = outer.decorator_list
            for switch in switches:
                if syntax.called_name(switch) in names:
                    return syntax.locate(switch, instruction.file)
            if isinstance(outer, ast.FunctionDef):
                break
    return None
