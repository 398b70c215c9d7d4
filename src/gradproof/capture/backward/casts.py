"""Two things that go wrong at a cast: its gradient underflows, or its result is out of date."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from gradproof._torch import private, stats
from gradproof.capture.backward.edge_hooks import NodeHooks
from gradproof.capture.forward.recorder import Recorder
from gradproof.trace.records import Trace, Underflow, Value

_PASSES = 4


def measure_underflow(recorder: Recorder, hooks: NodeHooks, node: Any, source: Value) -> None:
    """`node` is the backward of a cast of `source`."""

    def measure(results: tuple[Any, ...], incoming: tuple[Any, ...]) -> None:
        result, wide = results[0], incoming[0]
        if result is not None and wide is not None and result.dtype is torch.float16:
            note = partial(_note, recorder.trace, source, recorder.trace.step)
            recorder.readings.later(note, stats.norms([wide, result]))

    if recorder.trace.backward_calls < _PASSES and source.leaf is None:
        hooks.add(node.register_hook, measure)


def _note(trace: Trace, source: Value, step: int, norms: list[float]) -> None:
    before, after = norms
    if 0 < before < float("inf") and after < float("inf"):
        found = Underflow(source, step, 1 - after / before)
        trace.underflows.setdefault(source.site, []).append(found)


def stale_leaves(recorder: Recorder, nodes: dict[Any, Value]) -> int:
    """The leaves that new operations took from autocast's cache, as they were before a step."""
    stale, stepped = 0, recorder.steps.stepped_in_autocast
    for node in nodes:
        for cast, _ in node.next_functions:
            if type(cast).__name__ == private.CAST_NODE:
                tensor = private.leaf_of(cast.next_functions[0][0])
                leaf = None if tensor is None else recorder.registry.known_leaf(tensor)
                if leaf is not None and leaf in stepped:
                    if (
                        private.sequence_number(cast)
                        < stepped[leaf]
                        <= private.sequence_number(node)
                    ):
                        stale |= leaf.bit
    return stale
