"""Spots a column meeting a flat vector, and follows the square result towards the loss."""

from __future__ import annotations

from typing import Any

import torch

from gradproof.trace import optable
from gradproof.trace.records import Broadcast, Value

_JUST_BEFORE = 3  # lines


def follow(
    value: Value,
    tensors: list[torch.Tensor],
    inputs: list[Value],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    """Set `value.shaped` and `value.broadcast`."""
    op = value.op
    if op in optable.ADDS_AXIS or kwargs.get("keepdim"):
        if op != "getitem" or (type(args[1]) is tuple and any(i is None for i in args[1])):
            value.shaped = value.site
        return
    if op not in optable.KEEPS_SQUARE and op not in optable.CASTS:
        return
    for source in inputs:
        value.shaped = value.shaped or source.shaped
        value.broadcast = value.broadcast or source.broadcast
    if len(tensors) < 2 or tensors[0].is_nested or tensors[1].is_nested:
        return
    if value.broadcast is not None:
        # Meeting a true matrix of that size shows that the square was meant.
        square = value.broadcast.result
        pairs = zip(tensors, inputs, strict=False)
        if any(source.broadcast is None and tensor.shape == square for tensor, source in pairs):
            value.broadcast = None
    elif op in optable.BROADCASTERS and tensors[0].dim() != tensors[1].dim():
        value.broadcast = _accident(value, tensors[0].shape, tensors[1].shape, inputs[:2])


def _accident(
    value: Value, left: torch.Size, right: torch.Size, operands: list[Value]
) -> Broadcast | None:
    sizes = [size for size in left if size != 1]
    if not sizes or sizes != [size for size in right if size != 1]:
        return None
    rank = max(len(left), len(right))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in (left, right)]
    if padded[0] == padded[1] or any(
        a != b and 1 not in (a, b) for a, b in zip(*padded, strict=True)
    ):
        return None
    if value.op not in optable.LOSSES:
        column = operands[len(right) > len(left)]
        if _shaped_just_before(column, value) or _same_tensor(*operands):
            return None
    result = tuple(map(max, *padded))
    return Broadcast(value.site, value.op, tuple(left), tuple(right), result)


def _shaped_just_before(column: Value, use: Value) -> bool:
    """Was the extra axis added on purpose, for this operation?"""
    if column.shaped is None:
        return False
    made, used = column.shaped.instruction, use.site.instruction
    if use.site.library:
        return bool(column.shaped.library) and made is used
    distance = used.location.line - made.location.end_line
    return (made.file, made.first_line) == (
        used.file,
        used.first_line,
    ) and -_JUST_BEFORE <= distance <= _JUST_BEFORE


def _same_tensor(left: Value, right: Value) -> bool:
    """`s - s.squeeze()` compares every element with every other."""
    return any(
        a.op in optable.RESHAPES and b in a.inputs for a, b in ((left, right), (right, left))
    )


def normalises_one_element(
    op: str, result: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """Is this a softmax or a layer norm along an axis of size 1?"""
    if op == "layer_norm":
        return all(size == 1 for size in (args[1] if args[1:] else kwargs["normalized_shape"]))
    dim = args[1] if args[1:] else kwargs.get("dim")
    return isinstance(dim, int) and result.dim() > 0 and result.size(dim) == 1
