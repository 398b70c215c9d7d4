"""Runs a tape again, with some of its inputs changed, and tells what changes with them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from gradproof._torch.operations import tensors_in
from gradproof.checks.leaks.tape import Node, Slot, Tape, mapped
from gradproof.trace import optable

Inputs = Mapping[Slot, Tensor]  # in place of the taped values
_CARRIES_IDS = optable.RESHAPES | optable.JOINS | {"getitem", "unbind", "pad"}
_DRAWING = optable.RECURRENT | optable.TYPED_DRAWS | {"gumbel_softmax", "rrelu"}


class Replay:
    """Masks, routing and BatchNorm's statistics stay as they were, since they mix on purpose."""

    def __init__(self, tape: Tape, output: Slot) -> None:
        self.tape, self.output = tape, output
        self.nodes = tape.behind([output])
        self._last_use = {slot: node for node in self.nodes for slot in node.inputs}
        self._statistics: dict[Node, tuple[Tensor, Tensor]] = {}
        self.plain = self._output({})

    def changes(self, inputs: Inputs) -> Tensor:
        """Which elements of the output change."""
        return differs(self.plain, self._output(inputs))

    def is_unchanged(self, inputs: Inputs) -> bool:
        """To the last bit, unlike what has only faded on its way."""
        return torch.equal(self.plain, self._output(inputs))

    def spread(self, *variants: Inputs) -> Iterator[tuple[Node, list[Tensor]]]:
        """For each node, the elements of its first result that each variant changes."""
        runs = [self._run({}, {}), *(self._run(inputs, {}) for inputs in variants)]
        for node, plain, *changed in zip(self.nodes, *runs, strict=True):
            yield node, [differs(plain, each) for each in changed]

    def _output(self, inputs: Inputs) -> Tensor:
        values: dict[Slot, Tensor] = {}
        for _ in self._run(inputs, values):
            pass
        return values[self.output]

    def _run(self, inputs: Inputs, values: dict[Slot, Tensor]) -> Iterator[Tensor]:
        changed = {slot.memory for slot in inputs}

        def value(slot: Slot) -> Tensor:
            if slot not in values:
                held = inputs.get(slot, slot.held)
                assert held is not None
                is_written = self.tape.written.get(slot.memory) and not slot.is_weight
                values[slot] = held.clone() if is_written else held
            return values[slot]

        for node in self.nodes:
            if self._is_run(node, changed):
                results = self._call(node, value)
                is_changed = any(slot.memory in changed for slot in node.inputs)
                for slot, result in zip(node.outputs, results, strict=False):
                    is_kept = not (slot.is_float or node.name in _CARRIES_IDS or node.is_view)
                    if not (node.is_write or slot in inputs or is_kept):
                        values[slot] = result
                    changed.update([slot.memory] if is_changed and not is_kept else [])
            yield value(node.outputs[0])
            for slot in node.inputs:
                if self._last_use[slot] is node and slot is not self.output:
                    values.pop(slot, None)

    def _is_run(self, node: Node, changed: set[object]) -> bool:
        """What is computed from data alone is on the tape, unless that data is changed."""
        if node.is_write:
            return node.uses_weights and node.outputs[0].is_float and not node.outputs[0].is_weight
        is_changed = any(slot.memory in changed for slot in node.inputs)
        return (
            node.is_view
            or node.uses_weights
            or (
                is_changed
                and bool(node.parents or node.inputs)
                and node.name not in optable.TEMPLATES
            )
        )

    def _call(self, node: Node, value: Callable[[Slot], Tensor]) -> list[Tensor]:
        args, kwargs = mapped((node.args, node.kwargs), Slot, value)
        # These would move the program's generator on, or change its weights.
        kwargs.update({name: None for name in ("generator", "max_norm") if name in kwargs})
        if "dropout" in node.name or "attention" in node.name or node.name in _DRAWING:
            torch.manual_seed(0)
        if node.name in ("batch_norm", "instance_norm") and "momentum" in kwargs:
            kwargs["momentum"] = 0.0
            if node.name == "batch_norm" and kwargs.get("training"):
                args, kwargs["training"] = (args[0], *self._moments(node, args[0])), False
        with (
            torch.autocast(*node.autocast, cache_enabled=False) if node.autocast else nullcontext()
        ):
            return tensors_in([node.function(*args, **kwargs)])

    def _moments(self, node: Node, batch: Tensor) -> tuple[Tensor, Tensor]:
        if node not in self._statistics:
            weight = node.kwargs.get("weight")
            like: Any = batch if weight is None or weight.held is None else weight.held
            variance, mean = torch.var_mean(batch.to(like.dtype), [0, *range(2, batch.dim())])
            self._statistics[node] = mean, variance
        return self._statistics[node]


def differs(plain: Tensor, changed: Tensor) -> Tensor:
    """By more than the order of a sum explains."""
    if plain is changed:
        return torch.zeros((), dtype=torch.bool, device=plain.device).expand(plain.shape)
    if not plain.is_floating_point():
        return plain != changed
    return (plain - changed).abs_() > plain.abs().mul_(2e-5).add_(2e-6)
