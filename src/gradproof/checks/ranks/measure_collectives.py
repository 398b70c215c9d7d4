"""Notes the live values that are summed over ranks, and what their backward hands back."""

from __future__ import annotations

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from gradproof._torch import distributed, private, stats
from gradproof._torch.graph import grad_fn
from gradproof._torch.operations import tensors_in
from gradproof.capture.backward import loss_factors
from gradproof.capture.check import AppliedFunction, BackwardCall, Check, Operation
from gradproof.capture.forward.collectives import is_activation
from gradproof.capture.hooks.context import Context
from gradproof.checks.ranks.records import Crossing, Crossings, Replication, Returned
from gradproof.trace import optable
from gradproof.trace.records import Value

_MOST_TRIES = 4  # backward calls that are looked at, for one line


class Collectives(Check):
    subject = "the gradients of values that cross ranks"
    operations = optable.COLLECTIVES

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._replication = context.trace.run_records[Replication]
        self._crossings: WeakKeyDictionary[Value, Crossing] = WeakKeyDictionary()
        # The latest gather or sum in a custom Function: when, its group, and the state of a sum.
        self._inner: tuple[int, Any, object] = 0, None, None

    def operation(self, call: Operation) -> None:
        recorder, group = self.context.recorder, call.kwargs.get("group")
        ranks, tensors = (
            distributed.ranks_of(group),
            tensors_in([*call.args, *call.kwargs.values()]),
        )
        if not tensors or len(ranks) < 2 or self.context.is_unrecorded:
            return
        site = recorder.sites.deep(call.frame)
        source = recorder.value_of(tensors[-1], site, call.frame)
        self._replication.talks |= not source.scalar and (source.in_graph or source.from_gradient)
        if source.leaf or source.via_data or source.from_weights:
            self._replication.weights_sent_in = self.trace.step
        reduces = call.op.name in optable.REDUCERS
        is_sum = reduces and distributed.is_sum(call.kwargs.get("op"))
        if recorder.cuts.function_depth:
            if is_sum or call.op.name in optable.GATHERS:
                summed = private.state_of(tensors[0]) if is_sum else None
                self._inner = self.trace.tick(), group, summed
        elif reduces and source.from_gradient and not source.scalar:
            every_leaf = (1 << len(self.trace.leaves)) - 1
            leaves = source.gradient_of.bit if source.gradient_of else every_leaf
            self._replication.suspect("reduced", site, self.trace.step, leaves)
        elif is_sum and is_activation(owner := self._owner(source)):
            self._crossings[owner] = Crossing(site, self.trace.tick(), ranks)

    def _owner(self, value: Value) -> Value:
        """Whose memory a `.data` or `.detach()` shares. A number is summed so for the log."""
        if value.scalar or not value.cuts or value.op not in ("data", "detach"):
            return value
        known = (entry.value for entry in list(self.context.recorder.registry.entries.values()))
        return next((each for each in known if each.serial == value.cuts[-1].born), value)

    def function_applied(self, call: AppliedFunction) -> None:
        when, group, summed = self._inner
        if not 0 < call.began <= when or sum(t.requires_grad for t in tensors_in(call.args)) != 1:
            return
        output = next((each for each in tensors_in([call.result]) if grad_fn(each)), None)
        if output is None or summed not in (None, private.state_of(output)):  # it may be a mean now
            return
        site = self.context.recorder.sites.deep(call.frame)
        value = self.context.recorder.value_of(output, site, call.frame)
        returned = self._replication.returned.setdefault(site, Returned())
        self._crossings[value] = Crossing(site, value.serial, distributed.ranks_of(group), returned)
        if returned.tries < _MOST_TRIES:
            returned.tries += 1
            _BackwardCall(self, returned, group).attach(grad_fn(output))

    def before_backward(self, call: BackwardCall) -> None:
        if self._crossings:  # the program may make up for one with a factor
            loss_factors.note(call.owners)

    def after_backward(self, call: BackwardCall) -> None:
        if self._crossings and call.backward and call.backward in self.trace.backwards:
            found = ((v, self._crossings[v]) for v in call.backward.values if v in self._crossings)
            self.trace.window_records[Crossings].update(found)


class _BackwardCall:
    """Hooks around one call of the backward."""

    def __init__(self, check: Check, returned: Returned, group: Any) -> None:
        self._check, self._returned, self._group = check, returned, group
        ranks = distributed.ranks_of(group)
        self._own, self._size = ranks.index(distributed.placement()[0]), len(ranks)
        self._calls_before: int | None = None

    def attach(self, node: Any) -> None:
        node.register_prehook(partial(self._check.safely, self._before))
        node.register_hook(partial(self._check.safely, self._after))

    def _before(self, upstream: Any) -> None:
        self._calls_before = distributed.calls_so_far(self._group)

    def _after(self, results: Any, upstream: Any) -> None:
        calls = distributed.calls_so_far(self._group)
        self._returned.has_talked |= calls is None or calls != self._calls_before
        if private.is_being_traced():
            return
        given = [stats.plain(each) for each in results if each is not None]
        result = given[0] if len(given) == 1 else None
        own = None if result is None else self._own_slice(upstream, result)
        if result is not None and own is not None:
            pair = result.flatten().float(), own.flatten().float()
            products = [pair[0].dot(pair[0]), pair[0].dot(pair[1]), pair[1].dot(pair[1])]
            self._check.later(partial(_note_factor, self._returned), products)

    def _own_slice(self, upstream: Any, result: torch.Tensor) -> torch.Tensor | None:
        parts = [None if each is None else stats.plain(each) for each in upstream]
        if len(parts) == 1 and parts[0] is not None and parts[0].shape == result.shape:
            return parts[0]  # of a sum, every rank's part has the whole gradient
        if len(parts) == 1 and (whole := parts[0]) is not None and whole.dim():
            sizes = zip(whole.shape, result.shape, strict=False)
            grown = [axis for axis, (large, small) in enumerate(sizes) if large != small]
            axis = grown[0] if grown and whole.dim() == result.dim() else 0
            parts = list(whole.chunk(self._size, axis))
        own = parts[self._own] if len(parts) == self._size else None
        is_alike = own is not None and (own.numel(), own.device) == (result.numel(), result.device)
        return own if is_alike else None


def _note_factor(returned: Returned, products: list[float]) -> None:
    result, both, own = products
    if result > 0 and own > 0:
        returned.factors.append(both / own if both * both > 0.999 * result * own else None)
