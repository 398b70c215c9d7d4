"""Finds the operation at which a change first gets where it must not."""

from __future__ import annotations

import math
from collections.abc import Container

import torch
from torch import Tensor

from gradproof.checks.leaks.replay import Inputs, Replay
from gradproof.checks.leaks.tape import Node
from gradproof.trace import optable

_RESHAPES = frozenset({"view", "reshape", "view_as", "reshape_as", "unflatten"})
_PAIRS = ("matmul", "bmm", "baddbmm", "einsum")
_MASKS = ("masked_fill", "where", "add")
# These may hide a change in some elements, and never move it.
_IN_PLACE_ONLY = optable.ACTIVATIONS | {"dropout"}


def between(replay: Replay, one: Inputs, others: Inputs, count: int) -> tuple[Node, Node | None]:
    """Where one of `count` samples meets the others, and the reshape that led to it, if any."""
    mixed: set[Node] = set()
    scrambles: set[Node] = set()
    for node, (ours, theirs) in replay.spread(one, others):
        if (ours & theirs).any():
            mixed.add(node)
        elif ours.any() and _scrambles(node, ours, count):
            scrambles.add(node)
    first = _start(replay, mixed)
    before = [node for node in replay.tape.behind(first.inputs) if node in scrambles]
    is_all_pairs = (
        any(size >= count * count > 9 for size in first.outputs[0].shape[:1])
        and bool(before)
        and before[0].name == "repeat"
    )
    return first, before[0] if before and not is_all_pairs else None


def _scrambles(node: Node, changed: Tensor, count: int) -> bool:
    """A new axis has as many entries as there are samples, and one sample is spread along it."""
    before, after = node.inputs[0].shape if node.inputs else torch.Size(), changed.shape
    if node.name == "repeat":
        return len(before) == len(after) and before[0] == count < after[0]
    if node.name not in _RESHAPES:
        return False
    kept = next((n for n in range(len(before)) if before[-n - 1 :] != after[-n - 1 :]), len(before))
    spreads = [n for size, n in zip(after, _reach(changed), strict=True) if size == count]
    is_new = count in after[: len(after) - kept]
    return is_new and min(spreads) > 1


def beyond(replay: Replay, inputs: Inputs, share: float) -> Node:
    """Where a change of some positions first covers more than this share of a tensor."""
    wide: set[Node] = set()
    for node, (changed,) in replay.spread(inputs):
        covered = math.prod(_reach(changed)) / max(changed.numel(), 1)
        inherits = node.name in _IN_PLACE_ONLY and covered and not wide.isdisjoint(node.parents)
        if inherits or covered > share:
            wide.add(node)
    return _mask_of(replay, _start(replay, wide))


def _mask_of(replay: Replay, scores: Node) -> Node:
    """Attention scores pair all positions. What should part them is the mask, or the softmax."""
    chain = [scores]
    for node in replay.nodes[replay.nodes.index(scores) :] if scores.name in _PAIRS else ():
        if chain[-1] in node.parents and node.outputs[0].shape == scores.outputs[0].shape:
            if node.name == "softmax":
                return next((each for each in chain[::-1] if each.name in _MASKS), node)
            chain.append(node)
    return scores


def end_of(replay: Replay, inputs: Inputs) -> Node | None:
    """The operation after the last that a change gets to; None if that one picks by value."""
    reached = [node for node, (changed,) in replay.spread(inputs) if changed.any()]
    users = [node for node in replay.nodes if not set(node.parents).isdisjoint(reached)]
    if any(not slot.is_float for node in users if node.uses_weights for slot in node.outputs):
        return None
    return next((node for node in users if reached[-1] in node.parents), None)


def _reach(changed: Tensor) -> list[int]:
    """For each axis, how many of its indices have a changed element."""
    return [
        int(changed.movedim(axis, 0).reshape(size, -1).any(1).sum()) if changed.numel() else 0
        for axis, size in enumerate(changed.shape)
    ]


def _start(replay: Replay, tainted: Container[Node]) -> Node:
    """The first of an unbroken run up to the output. Scores that a mask then hides are harmless."""
    chain = {replay.nodes[-1]}
    for node in reversed(replay.nodes):
        if node in chain:
            chain.update(parent for parent in node.parents if parent in tainted)
    return next(node for node in replay.nodes if node in chain)
