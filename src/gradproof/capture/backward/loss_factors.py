"""Reads from the graph the numbers by which a loss was multiplied."""

from __future__ import annotations

from typing import Any

from gradproof._torch import private
from gradproof.trace.records import Value


def note(owners: dict[Any, Value]) -> None:
    """A loss may be scaled for float16, or to make up for a value that has crossed ranks."""
    for node, value in owners.items():
        if value.scalar and value.op == "mul" and len(value.inputs) == 1:
            for _, number in private.saved_tensors(node):
                if number.is_cpu and not number.dim() and not number.is_complex():
                    factor = float(number) or 1.0
                    value.factor = 1 / factor if private.is_division(node) else factor
