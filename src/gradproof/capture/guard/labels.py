"""Learns in recorded steps which line makes each node, and names the lines of unrecorded ones."""

from __future__ import annotations

from typing import NamedTuple

from gradproof._torch import private
from gradproof.capture.guard.shapes import CONSTANT, Graph, Shape, op_of
from gradproof.capture.state.tensors import Registry, link
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import Backward, LeafValue, Value

_MOST_KEYS = 400_000
_TIMES_TO_LEARN = 2  # for one shape; recording may start in the middle of the first graph

Keys = tuple[int, ...]  # ways to know a node again, the most telling first


class Label(NamedTuple):
    """What a recorded `Value` has told about its node."""

    site: Site
    op: str
    function: str = ""
    # The last operation that could have spoiled a constant which this one takes.
    data_from: tuple[Site, str] | None = None


class Reconstruction(NamedTuple):
    """An unrecorded graph, in the terms that rules read. The lists go by the nodes' numbers."""

    backward: Backward
    values: list[Value]
    labels: list[Label | None]


class Labels:
    """A node is known by all that lies behind it, by its path from the loss, or by its neighbours.

    So a graph that was never recorded, as for a longer sequence, still gets most of its lines.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._table: dict[int, Label | None] = {}  # None for a key that fits several lines
        self.parts: set[object] = set()  # of all the shapes that were learnt
        self.unlocated: list[
            tuple[Value, Keys]
        ] = []  # values whose line a recorded step may yet tell

    def learn(self, graph: Graph) -> None:
        shape = graph.shape
        if shape.times_learnt >= _TIMES_TO_LEARN:
            return
        shape.times_learnt += 1
        self.parts |= shape.parts
        if len(self._table) > _MOST_KEYS:
            self._table.clear()
        labels: dict[int, Label | None] = {}
        for number, keys in enumerate(_keys_of(shape)):
            stamp = graph.nodes[number].metadata.get(self._registry.stamp)
            parent = shape.parents.get(number, (number,))[0]
            # A node without a stamp is an inner part of the operation that uses it.
            label = labels[number] = _label(stamp) if stamp else labels.get(parent)
            if label is not None and shape.inputs[number]:
                self._enter(keys, label)
        self.unlocated = [
            (value, keys) for value, keys in self.unlocated if not self._name(value, keys)
        ]

    def _enter(self, keys: Keys, label: Label) -> None:
        for key in keys:
            known = self._table.setdefault(key, label)
            if known is None or label.op == optable.UNSEEN:
                continue
            agrees = known.op == optable.UNSEEN or known.site.instruction is label.site.instruction
            self._table[key] = label if agrees else None

    def _name(self, value: Value, keys: Keys) -> Label | None:
        label = next(filter(None, map(self._table.get, keys)), None)
        if label is not None:
            value.site, value.op, value.function = label[:3]
            value.is_placed = True
        return label

    def reconstruct(self, shape: Shape) -> Reconstruction:
        trace, leaves, keys = self._registry.trace, dict(shape.leaves), _keys_of(shape)
        values: dict[int, Value] = {}
        labels: list[Label | None] = [None] * len(keys)
        self.unlocated = []
        for number in _oldest_first(shape):
            trace.tick()  # leaves room for a constant that it takes
            if number in leaves:
                value: Value = LeafValue(trace.tick(), optable.LEAF, shape.site, scalar=False)
                value.leaf, value.in_graph = leaves[number], True
            else:
                value = Value(
                    trace.tick(), op_of(shape.kinds[number]), shape.site, number < shape.roots
                )
                link(value, tuple(values[n] for n in shape.inputs[number] if n in values))
                labels[number] = self._name(value, keys[number])
                if labels[number] is None and shape.kinds[number] != private.LEAF_NODE:
                    value.is_placed = False
                    self.unlocated.append((value, keys[number]))
            value.first_backward = value.serial
            values[number] = value
        ends, newest_first = [values[n] for n in range(shape.roots)], list(values.values())[::-1]
        backward = Backward(trace.tick(), shape.site, ends, newest_first, True, frozenset())
        backward.reached = shape.reached
        return Reconstruction(backward, [values[n] for n in range(len(keys))], labels)


def _label(value: Value) -> Label:
    sources = [s for each in value.inputs if not each.in_graph for s in each.risky_sources]
    data_from = (sources[-1].site, sources[-1].op) if sources else None
    return Label(value.site, value.op, value.function, data_from)


def _oldest_first(shape: Shape) -> list[int]:
    return sorted(range(len(shape.kinds)), key=shape.ages.__getitem__)


def _keys_of(shape: Shape) -> list[Keys]:
    kinds, inputs, leaves = (*shape.kinds, ""), shape.inputs, dict(shape.leaves)
    behind = [0] * len(kinds)  # a hash of all that lies behind each node; the last is `CONSTANT`
    weights = [0] * len(kinds)  # the same for the weights that it takes, itself or transposed
    for number in _oldest_first(shape):
        sources = inputs[number]
        behind[number] = hash((kinds[number], leaves.get(number), *(behind[n] for n in sources)))
        if number in leaves or (len(sources) == 1 and sources[0] in leaves):
            weights[number] = behind[number]
    paths: dict[int, int] = {}
    keys: list[Keys] = []
    for number, sources in enumerate(inputs):
        parent, position = shape.parents.get(number, (CONSTANT, number))
        path = paths[number] = hash((paths.get(parent, shape.site), position, kinds[number]))
        near = frozenset((kinds[n], weights[n]) for n in sources)
        neighbours = hash((kinds[parent], kinds[number], near))
        layer = hash((kinds[number], taken)) if (taken := sum(weights[n] for n in sources)) else 0
        exact = hash((behind[number], path))
        keys.append((exact, behind[number], hash((path, near)), layer or neighbours))
    return keys
