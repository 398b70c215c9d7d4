"""Two things that go wrong at a cast: its gradient underflows, or its result is out of date."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from gradproof._torch import private, stats
from gradproof._torch.graph import nodes_behind
from gradproof.capture.check import BackwardCall, Check
from gradproof.capture.hooks.context import Context
from gradproof.capture.state.steps import RunningStep
from gradproof.checks.precision.rule_no_update import StaleCasts, Underflow, Underflows
from gradproof.trace.records import Value
from gradproof.trace.training import Leaf

_PASSES = 4


class UnderflowingCasts(Check):
    subject = "whether gradients underflow in float16"
    rules = ("no-update",)

    def before_backward(self, call: BackwardCall) -> None:
        if self.trace.backward_calls >= _PASSES or private.is_being_traced():
            return
        for node in filter(_is_cast, call.owners):
            if (source := call.owners.get(node.next_functions[0][0])) is not None:
                call.hooks.add(node.register_hook, partial(self._measure, source))

    def _measure(self, source: Value, results: Any, incoming: Any) -> None:
        result, wide = results[0], incoming[0]
        if result is not None and wide is not None and result.dtype is torch.float16:
            self.later(partial(self._note, source, self.trace.step), stats.norms([wide, result]))

    def _note(self, source: Value, step: int, norms: list[float]) -> None:
        before, after = norms
        if 0 < before < float("inf") and after < float("inf"):
            found = Underflow(source, step, 1 - after / before)
            self.trace.window_records[Underflows].setdefault(source.site, []).append(found)


class CachedCasts(Check):
    """Autocast keeps its casts of the weights until it is left, whatever a step does to them."""

    subject = "whether autocast hides the updates"
    rules = ("no-update",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._stepped: dict[Leaf, int] = {}  # inside autocast, with autograd's count at the time

    def after_step(self, step: RunningStep) -> None:
        if step.is_recorded and step.leaves and not step.step.skipped:
            tensor = self.context.recorder.registry.tensor_of(step.leaves[0])
            if tensor is not None and _caches_casts(tensor.device.type):
                self._stepped.update(dict.fromkeys(step.leaves, private.next_sequence_number()))

    def before_backward(self, call: BackwardCall) -> None:
        for node in nodes_behind(call.outputs) if self._stepped and call.backward else ():
            for cast in filter(_is_cast, (each for each, _ in node.next_functions)):
                tensor = private.leaf_of(cast.next_functions[0][0])
                leaf = None if tensor is None else self.context.recorder.registry.known_leaf(tensor)
                made, used = private.sequence_number(cast), private.sequence_number(node)
                if leaf is not None and made < self._stepped.get(leaf, 0) <= used:
                    stale = self.trace.window_records[StaleCasts]
                    stale[call.site] = stale.get(call.site, 0) | leaf.bit


def _is_cast(node: Any) -> bool:
    return type(node).__name__ == private.CAST_NODE


def _caches_casts(device: str) -> bool:
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return is_on and torch.is_autocast_cache_enabled()


CHECKS = [UnderflowingCasts, CachedCasts]
