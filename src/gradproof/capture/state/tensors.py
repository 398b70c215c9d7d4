"""Which `Value` each tensor is now. It refers to tensors weakly and sets nothing on them."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch

from gradproof._torch import graph, private
from gradproof._torch.graph import grad_fn
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import Cut, LeafValue, Trace, Value, leaves_of, merge_cuts
from gradproof.trace.training import Leaf

MOST_LEAVES = 100_000


class TraceTooLarge(Exception):
    """The run has outgrown what gradproof is willing to hold."""


class TensorRef(weakref.ref[torch.Tensor]):
    """A weak reference to a tensor, with what that tensor is now."""

    __slots__ = ("requires_grad", "seen", "value")
    value: Value
    requires_grad: bool
    seen: int  # writes up to this time are part of `value`


class Registry:
    """Finds the `Value` of a tensor, and the tensor of a `Leaf`."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.entries: dict[int, TensorRef] = {}
        self.stamp = object()  # our key in the `metadata` of graph nodes
        self._tensors: dict[Leaf, weakref.ref[torch.Tensor]] = {}
        self._free: dict[object, list[Leaf]] = {}  # by their line and shape
        self._vacant: dict[Site | None, list[Leaf]] = {}

    def bind(self, tensor: torch.Tensor, value: Value) -> TensorRef:
        key = id(tensor)
        entry = self.entries.get(key)
        if entry is None:  # when the tensor dies, `pop` is called without running any Python
            entry = self.entries[key] = TensorRef(tensor, partial(self.entries.pop, key))
        entry.value = value
        entry.requires_grad = tensor.requires_grad
        entry.seen = self.trace.clock
        return entry

    def _follow(self, leaf: Leaf, tensor: torch.Tensor) -> None:
        if leaf not in self._tensors:
            self._tensors[leaf] = weakref.ref(tensor, lambda _: self._vacate(leaf))

    def _vacate(self, leaf: Leaf) -> None:
        """Inputs that require a gradient are made anew on each step; they share one record."""
        self._tensors.pop(leaf, None)
        if not leaf.optimizers:
            self._vacant.setdefault(leaf.made or leaf.first_use, []).append(leaf)

    def free_dead_leaves(self) -> None:
        """Between a guard's windows: the records of a model that is gone serve the next like it."""
        for leaf in self.trace.leaves:
            is_dead = leaf.optimizers and not any(each.is_alive for each in leaf.optimizers)
            if is_dead and leaf not in self._tensors:
                leaf.optimizers = []
                self._free.setdefault((leaf.made, leaf.shape), []).append(leaf)

    def forget(self, tensor: torch.Tensor) -> Value | None:
        """Drop every weak reference to the tensor, and return what it was."""
        entry = self.entries.pop(id(tensor), None)
        if entry is None:
            return None
        if entry.value.leaf is not None:
            self._tensors.pop(entry.value.leaf, None)
        return entry.value

    def restore(self, tensor: torch.Tensor, value: Value) -> None:
        self.bind(tensor, value)
        if value.leaf is not None:
            self._follow(value.leaf, tensor)

    def keep_only_leaves(self) -> None:
        """The other tensors may have been written to while nobody looked."""
        for key, entry in self.entries.copy().items():
            if entry.value.leaf is None:
                self.entries.pop(key, None)

    def clear(self) -> None:
        self.entries.clear()
        self._tensors.clear()

    def tensor_of(self, leaf: Leaf) -> torch.Tensor | None:
        reference = self._tensors.get(leaf)
        return None if reference is None else reference()

    def known_leaf(self, tensor: torch.Tensor) -> Leaf | None:
        entry = self.entries.get(id(tensor))
        return None if entry is None else entry.value.leaf

    def leaf(self, tensor: torch.Tensor, site: Site) -> Leaf:
        """The tensor's record as a leaf, made now if it is older than the watch."""
        leaf = self.known_leaf(tensor) or self.bind_leaf(tensor, site).leaf
        assert leaf is not None
        return leaf

    def bind_leaf(
        self, tensor: torch.Tensor, site: Site, cuts: tuple[Cut, ...] = (), made_here: bool = False
    ) -> Value:
        leaf = self.known_leaf(tensor) or self._new_leaf(tensor, site, made_here)
        value = LeafValue(self.trace.tick(), optable.LEAF, site, _is_scalar(tensor))
        value.leaf = leaf
        value.cuts = cuts
        leaf.trainable = value.in_graph = tensor.requires_grad
        leaf.stands_for = leaves_of(cuts)
        self.bind(tensor, value)
        self._follow(leaf, tensor)
        return value

    def _new_leaf(self, tensor: torch.Tensor, site: Site, made_here: bool) -> Leaf:
        if vacant := self._vacant.get(site):
            leaf = vacant.pop()
            leaf.times_recreated += leaf.backwards > 0
            leaf.backwards, leaf.born = 0, self.trace.clock
            return leaf
        if len(self.trace.leaves) >= MOST_LEAVES:
            raise TraceTooLarge(f"more than {MOST_LEAVES:,} tensors require a gradient")
        leaf = Leaf(
            index=len(self.trace.leaves),
            shape=shape_of(tensor),
            dtype=str(tensor.dtype).removeprefix("torch."),
            is_parameter=isinstance(tensor, torch.nn.Parameter),
            trainable=tensor.requires_grad,
            made=site if made_here else None,
            born=self.trace.clock,
        )
        if free := self._free.get((leaf.made, leaf.shape)):
            old = free.pop()
            vars(old).update(vars(leaf), index=old.index, name=old.name, model=old.model)
            return old
        self.trace.leaves.append(leaf)
        return leaf

    def adopt(self, tensor: torch.Tensor, site: Site, cuts: tuple[Cut, ...] = ()) -> Value:
        """A value for a tensor whose making, or last change, was not seen."""
        if isinstance(tensor, torch.nn.Parameter) or self.known_leaf(tensor):
            if tensor.is_leaf:
                return self.bind_leaf(tensor, site, cuts)
        node = grad_fn(tensor)
        if tensor.requires_grad and node is None:
            return self.bind_leaf(tensor, site, cuts)
        value: Value | None = node and node.metadata.get(self.stamp)
        if value is None:
            op = optable.DATA if node is None else optable.UNSEEN
            inputs = () if node is None else self._known_behind(node, site)
            value = Value(self.trace.tick(), op, site, _is_scalar(tensor))
            value.cuts = cuts
            if node is not None:
                link(value, inputs)
                self.mark(node, value)
        self.bind(tensor, value)
        return value

    def _known_behind(self, start: Any, site: Site) -> tuple[Value, ...]:
        """The nearest recorded values and leaves behind a graph node."""
        found: dict[Value, None] = {}
        for node in self.frontier(start):
            tensor = private.leaf_of(node)
            found[
                node.metadata[self.stamp] if tensor is None else self.leaf_value(tensor, site)
            ] = None
        return tuple(found)

    def frontier(self, start: Any) -> list[Any]:
        return graph.frontier([start], lambda node: self.stamp in node.metadata)

    def mark(self, node: Any, value: Value) -> None:
        """Stamp a graph node with the value that it computes."""
        if value.depth >= graph.STRETCH:
            stretch = value.depth // graph.STRETCH
            if any(s.depth // graph.STRETCH != stretch for s in value.inputs if s.depth):
                graph.anchor(node, self.frontier(node))
        node.metadata[self.stamp] = value

    def leaf_value(self, tensor: torch.Tensor, site: Site) -> Value:
        entry = self.entries.get(id(tensor))
        if entry is not None and entry.value.leaf is not None and entry.value.in_graph:
            return entry.value
        return self.bind_leaf(tensor, site)


def link(value: Value, inputs: tuple[Value, ...]) -> None:
    """Make `value` a live result of `inputs`."""
    value.in_graph = True
    value.inputs = inputs
    leaves = depth = 0
    for source in inputs:
        leaves |= source.leaves
        if source.depth > depth:
            depth = source.depth
        if source.cuts and source.cuts is not value.cuts:
            value.cuts = merge_cuts(value.cuts, source.cuts)
    value.leaves = leaves
    value.depth = depth + 1


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    if tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
        return ()
    return tuple(tensor.shape)


def _is_scalar(tensor: torch.Tensor) -> bool:
    return tensor.numel() == 1
