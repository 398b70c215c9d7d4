"""Measures gradients, and tells the ledger what happens to them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from gradproof._torch import stats
from gradproof._torch.readings import Readings
from gradproof.capture.check import Checks
from gradproof.capture.state.tensors import Registry
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.ledger import Ledger
from gradproof.trace.records import CutKind, Value
from gradproof.trace.training import Clip, Leaf


class GradientLog:
    """Every event goes through `readings`, so that the ledger hears of them in order."""

    def __init__(self, registry: Registry, readings: Readings, checks: Checks) -> None:
        self._trace = registry.trace
        self._checks = checks
        self._registry = registry
        self._readings = readings
        self.ledger = Ledger(self._trace)
        self.arrivals: dict[Leaf, torch.Tensor | None] = {}  # norms, in the pass that is running
        self.masks: dict[Leaf, Site] = {}  # where the program zeroes part of a gradient
        self.last_looked_at = 0  # when a number computed from gradients last went to Python
        self._factors: dict[Site, float | None] = {}  # None once it has varied

    def start_afresh(self) -> None:
        self.ledger = Ledger(self._trace)
        stepped = self._trace.stepped_this_round
        leaves = [leaf for leaf in self._trace.leaves if not stepped.isdisjoint(leaf.optimizers)]
        pairs = zip(leaves, self.grads(leaves), strict=True)
        self.ledger.take_over(leaf for leaf, gradient in pairs if gradient is not None)

    def tell(self, event: Any, *arguments: Any) -> None:
        self._readings.later(partial(event, *arguments))

    def grads(self, leaves: Iterable[Leaf]) -> list[torch.Tensor | None]:
        tensors = map(self._registry.tensor_of, leaves)
        return [t.grad if t is not None and t.is_leaf else None for t in tensors]

    def arrived(self, leaf: Leaf, gradient: torch.Tensor | None) -> None:
        """Measure a gradient that will be gone from `.grad` by the end of the pass."""
        values = None if gradient is None else stats.plain(gradient)
        self.arrivals[leaf] = (
            None
            if values is None
            else values.norm(dtype=torch.promote_types(values.dtype, torch.float32))
        )

    def before_backward(self, leaves: list[Leaf]) -> None:
        self._readings.later(partial(self.ledger.found, leaves), stats.norms(self.grads(leaves)))

    def clip(self, tensors: list[torch.Tensor], limit: float | None, site: Site) -> None:
        """PyTorch's own clipping by norm was called."""
        leaves = [leaf for leaf in map(self._registry.known_leaf, tensors) if leaf]
        self._checks.call("gradients_changed", leaves, site)
        clip = Clip(site, self._trace.step, limit, given_tensors=bool(tensors))
        self.tell(self.ledger.clipped, clip, leaves)

    def changed(self, leaves: list[Leaf], op: str, operands: list[Any], site: Site) -> None:
        """The program applied `op` to these gradients. Each operand is a `Value` or a number."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        number = next((operand for operand in operands if type(operand) in (int, float)), None)
        self._checks.call("gradients_changed", leaves, site)
        if op in optable.CLAMPS or (
            op in optable.RESCALINGS and self._follows_norm(operands, site)
        ):
            self.tell(
                self.ledger.clipped, Clip(site, self._trace.step, None, given_tensors=True), leaves
            )
        elif op in optable.RESCALINGS and number:
            self.tell(self.ledger.rescaled, leaves, 1 / number if "div" in op else number)
        elif op in optable.ZEROINGS or (op == "mul" and any(not v.scalar for v in values)):
            self.masks.update(dict.fromkeys(leaves, site))
        elif op == optable.UNSCALE:
            self.tell(self.ledger.divided_by_scale, leaves)
        elif op in optable.RESCALINGS:
            self.tell(self.ledger.unscaled, leaves)

    def _follows_norm(self, operands: list[Any], site: Site) -> bool:
        """Is the factor computed from the gradients themselves, as that of a clipping is?"""
        factor = operands[0] if operands else None
        if type(factor) is not float:
            return isinstance(factor, Value) and factor.from_gradient and factor.scalar
        if self._factors.setdefault(site, factor) != factor:
            self._factors[site] = None
        return self._factors[site] is None and self.last_looked_at > self._trace.last_backward

    def update_by_hand(self, inputs: list[Value], site: Site, in_place: bool) -> None:
        """A leaf, or its `.data`, was combined with a gradient, as in `p -= rate * p.grad`."""
        trace = self._trace
        for value in inputs:
            aliases = [c.leaves for c in value.cuts if c.kind in (CutKind.DATA, CutKind.DETACH)]
            leaves = value.leaves if value.leaf else sum(aliases[-1:])
            for leaf in trace.each(leaves if leaves.bit_count() == 1 else 0):
                leaf.lost_update = leaf.lost_update if in_place else site
                trace.updates_by_hand |= in_place and bool(leaf.optimizers) and leaf.updated
                self.tell(self.ledger.applied_by_hand, leaf, site, trace.step - 1)
