"""The shape of an autograd graph as plain data, and a quick way to know it again."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gradproof._torch import private
from gradproof._torch.graph import anchor_all
from gradproof.capture.state.tensors import Registry
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.training import Leaf, bits

CONSTANT = -1  # in place of a node's number: an input that needs no gradient
_PLAIN = optable.KEEPS_FINITE | optable.PLAIN_NODES
_NEAR_LOSS = 32  # nodes
_MOST_NODES = 200_000  # in all the shapes that are kept
_MOST_GUESSES = 4096
_PROOFS = 2  # walks that must agree before a guess is trusted
_TRUSTED_FOR = 32  # passes between two walks

Nodes = dict[int, Any]  # some of a graph's nodes, by their numbers


@functools.cache
def op_of(kind: str) -> str:
    """The name in `optable` for a kind of node: "log_softmax" for "LogSoftmaxBackward0"."""
    stem = re.sub(r"Backward\d*$", "", kind).removeprefix("Native").removeprefix("Unsafe")
    return re.sub(r"(?<!^)(?=[A-Z])", "_", stem).lower()


def _is_risky(number: int, node: Any) -> bool:
    """Could its backward make a NaN although the loss is finite?"""
    op = op_of(_kind(node))
    if op in _PLAIN:
        return False
    is_smooth = private.exponent(node) in (1, 2, 3, 4) or op.startswith("scaled_dot_product")
    return number < _NEAR_LOSS or not is_smooth  # near the loss, bad targets are masked


@dataclass(unsafe_hash=True)
class Shape:
    """Nodes are numbered in the order in which a walk from the roots meets them."""

    site: Site  # of the backward
    roots: int  # how many there are
    kinds: tuple[str, ...]
    inputs: tuple[tuple[int, ...], ...]
    leaves: tuple[tuple[int, Leaf], ...]  # the nodes that fill the `.grad` of a weight
    ages: list[int] = field(compare=False)  # they grow in the order of the forward pass
    risky: list[int] = field(compare=False, default_factory=list)
    times_learnt: int = field(compare=False, default=0)
    first_seen: int = field(compare=False, default=0)  # steps, counted while it was not learnt
    last_seen: int = field(compare=False, default=0)

    @functools.cached_property
    def reached(self) -> int:
        return bits(leaf for _, leaf in self.leaves)

    @functools.cached_property
    def entrances(self) -> list[int]:
        """The nodes at which data comes in."""
        return [number for number, inputs in enumerate(self.inputs) if CONSTANT in inputs]

    @functools.cached_property
    def parents(self) -> dict[int, tuple[int, int]]:
        """For each node, the first that takes it as an input, and as which of its inputs."""
        found: dict[int, tuple[int, int]] = {}
        for number, inputs in enumerate(self.inputs):
            for position, source in enumerate(inputs):
                if source > number:
                    found.setdefault(source, (number, position))
        return found

    @functools.cached_property
    def parts(self) -> set[object]:
        """What it is made of. A longer sequence or another expert seldom adds to that."""
        kinds = (*self.kinds, "")  # the last is for `CONSTANT`
        pairs = zip(self.kinds, self.inputs, strict=True)
        joints = {(kind, kinds[source]) for kind, inputs in pairs for source in inputs}
        return {self.site, *joints, *(leaf for _, leaf in self.leaves)}

    def route(self, ends: list[int]) -> list[int]:
        """The nodes that must be visited to get to these."""
        needed: set[int] = set()
        for number in ends:
            while number not in needed:
                needed.add(number)
                number = self.parents.get(number, (number,))[0]
        return sorted(needed)


class Graph(NamedTuple):
    """A real graph, of which `nodes` has at least the risky part."""

    shape: Shape
    nodes: Nodes


@dataclass
class _Guess:
    shape: Shape | None  # None once two graphs that were taken for the same have differed
    uses: int = 0
    route: list[int] | None = None


class Shapes:
    """A walk costs a tenth of a small step, so most graphs are known by their number of nodes."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._known: dict[Shape, Shape] = {}
        self._size = 0
        self._guesses: dict[object, _Guess] = {}
        self._last_number = 0

    def recognise(self, roots: list[Any], site: Site, with_entrances: bool) -> Graph:
        number = private.next_sequence_number()
        key = (site, number - self._last_number, *map(_kind, roots))
        self._last_number = number
        guess = self._guesses.get(key)
        if guess is not None and guess.shape is not None:
            guess.uses += 1
            if guess.uses >= _PROOFS and guess.uses % _TRUSTED_FOR:
                shape = guess.shape
                if guess.route is None:
                    guess.route = shape.route(shape.risky + shape.entrances * with_entrances)
                if (nodes := _follow(shape, guess.route, roots)) is not None:
                    return Graph(shape, nodes)
        graph = self.walk(roots, site)
        if guess is None:
            self._guesses[key] = _Guess(graph.shape)
        elif guess.shape is not graph.shape:
            guess.shape = None
        return graph

    def doubt(self) -> None:
        """Something has changed, perhaps without changing the number of nodes."""
        self._guesses.clear()

    def walk(self, roots: list[Any], site: Site) -> Graph:
        nodes = list(roots)
        numbers = {None: CONSTANT} | {node: number for number, node in enumerate(nodes)}
        inputs = []
        for node in nodes:
            row = []
            for source, _ in node.next_functions:
                number = numbers.get(source)
                if number is None:
                    number = numbers[source] = len(nodes)
                    nodes.append(source)
                row.append(number)
            inputs.append(tuple(row))
        anchor_all(nodes)
        kinds = tuple([type(node).__name__ for node in nodes])
        leaves = tuple(
            (number, leaf)
            for number, kind in enumerate(kinds)
            if kind == private.LEAF_NODE and (leaf := self._weight(nodes[number].variable, site))
        )
        new = Shape(site, len(roots), kinds, tuple(inputs), leaves, [])
        return Graph(self._known.get(new) or self._keep(new, nodes), dict(enumerate(nodes)))

    def _keep(self, shape: Shape, nodes: list[Any]) -> Shape:
        if self._size > _MOST_NODES or len(self._guesses) > _MOST_GUESSES:
            self._known, self._guesses, self._size = {}, {}, 0
        shape.ages = [
            private.sequence_number(node) if node.next_functions else -1 for node in nodes
        ]
        shape.risky = [number for number, node in enumerate(nodes) if _is_risky(number, node)]
        self._size += len(nodes)
        self._known[shape] = shape
        return shape

    def _weight(self, tensor: torch.Tensor, site: Site) -> Leaf | None:
        """None for an input that requires a gradient, which is another tensor on each step."""
        if isinstance(tensor, torch.nn.Parameter):
            return self._registry.leaf(tensor, site)
        leaf = self._registry.known_leaf(tensor)
        return leaf if leaf is not None and (leaf.optimizers or leaf.has_moved) else None


def _kind(node: Any) -> str:
    return type(node).__name__


def _follow(shape: Shape, route: list[int], roots: list[Any]) -> Nodes | None:
    """The nodes along the route, or None if the graph turns out to have another shape."""
    nodes = dict(enumerate(roots))
    for number in route:
        if number not in nodes:
            parent, position = shape.parents[number]
            sources = nodes[parent].next_functions
            node = sources[position][0] if position < len(sources) else None
            if type(node).__name__ != shape.kinds[number]:
                return None
            nodes[number] = node
    anchor_all(nodes.values())
    return nodes
