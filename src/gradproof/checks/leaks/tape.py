"""The operations of one forward pass, with the data that went in and no activations."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradproof._torch import private
from gradproof._torch.operations import tensors_in
from gradproof.capture.check import Operation
from gradproof.source.sites import Site
from gradproof.trace import optable

_MOST_NODES = 30_000
_MOST_BYTES = 2**30  # of data that the pass itself makes
_COPIED_BYTES = 2**24  # larger data is a whole data set, which the program won't overwrite
_PLAIN = (Tensor, torch.nn.Parameter)


class Untapeable(Exception):
    """The pass can't be run again from a tape. The message says why."""


@dataclass(eq=False)
class Slot:
    """One tensor of the pass."""

    shape: torch.Size
    is_float: bool
    memory: object
    node: Node | None = None  # that made it; None if it is older than the tape
    held: Tensor | None = None  # its values, unless a replay computes them
    is_weight: bool = False
    is_rows_of_more: bool = False  # a view of some rows of a larger tensor, as `split` gives
    is_unseen: bool = False  # it comes from weights, by code that was not seen


@dataclass(eq=False)
class Node:
    """One operation. In its arguments, slots stand for the tensors."""

    name: str
    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    inputs: list[Slot]
    site: Site
    autocast: tuple[str, torch.dtype] | None
    parents: list[Node]  # that made its inputs, or wrote to them
    uses_weights: bool  # it, or something before it
    is_view: bool = False
    is_write: bool = False
    outputs: list[Slot] = field(default_factory=list)


def mapped(item: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """`item`, with `change` applied to everything of that kind in it."""
    if isinstance(item, kind):
        return change(item)
    if isinstance(item, dict):
        return {key: mapped(value, kind, change) for key, value in item.items()}
    is_numbers = isinstance(item, list) and len(item) > 256 and type(item[0]) in (int, float)
    if isinstance(item, list | tuple) and not (is_numbers or isinstance(item, torch.Size)):
        parts = [mapped(each, kind, change) for each in item]
        return parts if isinstance(item, list) else tuple(parts)
    return item


class Tape:
    """It knows a tensor by its place in memory, so it keeps none of the model's alive."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.written: dict[object, list[Node]] = {}  # by memory
        self.largest = 0  # result, in bytes
        self._slots: dict[object, Slot] = {}
        self._weights: set[object] = set()  # their memory
        self._bytes = 0

    def add(self, call: Operation, site: Site) -> None:
        op, kwargs = call.op, call.kwargs
        is_write = op.mutates or bool(kwargs.get("inplace")) or kwargs.get("out") is not None
        tensors = tensors_in([*call.args, *kwargs.values()])
        results = tensors_in([kwargs.get("out", call.args[:1])] if is_write else [call.result])
        if not results or op.name in ("get_grad", "set_grad", "set_requires_grad", "set_data"):
            return
        if len(self.nodes) > _MOST_NODES or self._bytes > _MOST_BYTES:
            raise Untapeable("a step has too many operations, or too much data")
        inputs = [self.slot(tensor) for tensor in tensors]
        if is_write and any(self.slot(each).memory in self._weights for each in results):
            return  # an update, which a replay must not repeat
        read = inputs[op.reads]
        parents = [slot.node for slot in inputs if slot.node]
        parents += [node for slot in inputs for node in self.written.get(slot.memory, ())[-1:]]
        uses_weights = any(slot.is_weight or slot.is_unseen for slot in read)
        uses_weights |= any(self._is_computed(slot) for slot in read)
        device = results[0].device.type
        has_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        node = Node(
            op.name,
            call.function,
            mapped(call.args, Tensor, self.slot),
            mapped(kwargs, Tensor, self.slot),
            inputs,
            site,
            (device, torch.get_autocast_dtype(device)) if has_autocast else None,
            parents if read or is_write else [],
            uses_weights,
            is_write=is_write,
        )
        self.nodes.append(node)
        for result in results:
            node.outputs.append(self.slot(result) if is_write else self._result(node, result))
            if is_write:
                self.written.setdefault(node.outputs[-1].memory, []).append(node)

    def _is_computed(self, slot: Slot) -> bool:
        writers = self.written.get(slot.memory, ())[-1:]
        return any(node and node.uses_weights for node in (slot.node, *writers))

    def _result(self, node: Node, result: Tensor) -> Slot:
        known, slot = self._slots.get(key := _key(result)), _slot(result, node)
        self._slots[key] = known if known and known.is_weight else slot  # as for its `.data`
        node.is_view = slot.memory in {each.memory for each in node.inputs} - {None}
        self.largest = max(self.largest, 0 if node.is_view else result.numel() * 4)
        if not (node.uses_weights and slot.is_float) and slot.memory is not None:
            slot.held = result.detach()
            self._bytes += 0 if node.is_view else result.numel() * result.element_size()
        return slot

    def slot(self, tensor: Tensor) -> Slot:
        key = _key(tensor)
        if key not in self._slots:
            slot = self._slots[key] = _slot(tensor, None)
            slot.is_weight = isinstance(tensor, torch.nn.Parameter)
            self._weights.update(
                [slot.memory] if tensor.is_leaf and (slot.is_weight or tensor.requires_grad) else []
            )
            slot.is_unseen = tensor.grad_fn is not None or slot.memory is None
            base = private.base_or_self(tensor).shape if slot.memory else ()
            slot.is_rows_of_more = len(base) == len(slot.shape) and base[:1] > slot.shape[:1]
            slot.held = None if slot.is_unseen else tensor.detach()
        return self._slots[key]

    def behind(self, slots: Iterable[Slot]) -> list[Node]:
        """The nodes that lead to these slots, in order."""
        slots = list(slots)
        waiting = [slot.node for slot in slots if slot.node]
        waiting += [node for slot in slots for node in self.written.get(slot.memory, ())]
        found = set(waiting)
        for node in waiting:
            fresh = set(node.parents) - found
            found |= fresh
            waiting += fresh
        return [node for node in self.nodes if node in found]

    def close(self, losses: list[Tensor]) -> None:
        """Keep what leads to the losses, and copy the data: a program may reuse its memory."""
        self.nodes = self.behind(map(self.slot, losses))
        kept = set(self.nodes)
        self.written = {m: [n for n in nodes if n in kept] for m, nodes in self.written.items()}
        self._slots = {}
        for slot in {slot for node in self.nodes for slot in (*node.inputs, *node.outputs)}:
            if slot.held is not None and not slot.is_weight:
                if 0 < private.storage_bytes(slot.held) <= _COPIED_BYTES:
                    slot.held = slot.held.clone()


def _slot(tensor: Tensor, node: Node | None) -> Slot:
    is_float = tensor.is_floating_point() or tensor.is_complex()
    shape = tensor.shape if _is_plain(tensor) else torch.Size()
    return Slot(shape, is_float, private.storage(tensor) if _is_plain(tensor) else None, node)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested


def _key(tensor: Tensor) -> object:
    if not _is_plain(tensor):
        return id(tensor)
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return private.storage(tensor), place, tensor.dtype


def is_opaque(tape: Tape, nodes: list[Node]) -> bool:
    """Has compiled code, a custom kernel or another rank had a part in these?"""
    for node in nodes:
        is_blank = "empty" in node.name and not tape.written.get(node.outputs[0].memory)
        if node.name in optable.COLLECTIVES or (is_blank and node.outputs[0].shape.numel()):
            return True
        for slot in node.inputs:
            is_freed = (
                slot.is_weight and slot.held is not None and not private.storage_bytes(slot.held)
            )
            if slot.is_unseen or is_freed:
                return True
    return False
