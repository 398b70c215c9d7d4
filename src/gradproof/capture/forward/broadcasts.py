"""Spots a column meeting a flat vector, and follows the square result towards the loss."""

from __future__ import annotations

from typing import Any

import torch

from gradproof._torch import private
from gradproof.trace import optable
from gradproof.trace.records import Broadcast, Value

_MOST_CARRIED = 4
_MOST_FOLLOWED = 6  # operations
_FOLLOWED = optable.KEEPS_SQUARE | optable.CASTS


def follow(
    value: Value,
    tensors: list[torch.Tensor],
    inputs: list[Value],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    """Set `value.constant_by_shape`, `value.axis_was_added` and `value.broadcasts`."""
    op = value.op
    if op in optable.NORMALISERS and value.in_graph:
        value.constant_by_shape = _normalises_one_element(op, tensors[0], args, kwargs)
    if op in optable.ADDS_AXIS or (kwargs and kwargs.get("keepdim")):
        if op != "getitem" or (type(args[1]) is tuple and any(i is None for i in args[1])):
            value.axis_was_added = True
        return
    if op not in _FOLLOWED:
        return
    for source in inputs:
        if source.axis_was_added:
            value.axis_was_added = True
        if source.broadcasts:
            _carry(value, source, tensors, inputs)
    if len(tensors) > 1 and op in optable.BROADCASTERS:
        left, right = tensors[0], tensors[1]
        if left.dim() != right.dim() and not (left.is_nested or right.is_nested):
            value.broadcasts += _square(value, left, right, inputs[:2])


def _carry(value: Value, source: Value, tensors: list[torch.Tensor], inputs: list[Value]) -> None:
    pairs = zip(tensors, inputs, strict=False)
    matrices = [t.shape for t, other in pairs if not other.broadcasts and not t.is_nested]
    carried = {each.site: each for each in value.broadcasts}
    for each in source.broadcasts:
        if each.result not in matrices:  # meeting a true matrix of that size is no accident
            is_open = len(each.then) < _MOST_FOLLOWED and not source.scalar
            then = (*each.then, _step(value.op, inputs))
            carried.setdefault(each.site, each._replace(then=then) if is_open else each)
    value.broadcasts = tuple(carried.values())[:_MOST_CARRIED]


def _step(op: str, inputs: list[Value]) -> str:
    """A product with a number is linear; one with the square itself, or with a vector, is not."""
    if op not in optable.SCALINGS or len(inputs) < 2 or any(each.scalar for each in inputs):
        return op
    return "square" if inputs[0] is inputs[1] else "product"


def _square(
    value: Value, one: torch.Tensor, other: torch.Tensor, operands: list[Value]
) -> tuple[Broadcast, ...]:
    left, right = one.shape, other.shape
    sizes = [size for size in left if size != 1]
    if not sizes or sizes != [size for size in right if size != 1]:
        return ()
    rank = max(len(left), len(right))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in (left, right)]
    clashes = any(a != b and 1 not in (a, b) for a, b in zip(*padded, strict=True))
    if padded[0] == padded[1] or clashes:
        return ()
    first, second = operands
    is_alias = (
        len({(private.storage_id(each), each.storage_offset()) for each in (one, other)}) == 1
    )
    found = Broadcast(
        value.site,
        value.op,
        tuple(left),
        tuple(right),
        tuple(map(max, *padded)),
        axis_was_added=operands[len(right) > len(left)].axis_was_added,
        same_source=is_alias or first in second.inputs or second in first.inputs,
        has_constant=not (first.in_graph and second.in_graph),
    )
    return (found,)


def _normalises_one_element(
    op: str, tensor: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """Is this a softmax or a layer norm along an axis of size 1?"""
    if op == "layer_norm":
        return all(size == 1 for size in (args[1] if args[1:] else kwargs["normalized_shape"]))
    dim = args[1] if args[1:] else kwargs.get("dim")
    return isinstance(dim, int) and tensor.dim() > 0 and tensor.size(dim) == 1
