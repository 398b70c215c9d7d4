"""Sees what the backward of a custom Function hands back, if its forward gathered or summed."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from gradproof._torch import distributed, private, stats
from gradproof._torch.graph import grad_fn
from gradproof._torch.operations import tensors_in
from gradproof.capture.forward.recorder import Call
from gradproof.capture.hooks.context import Context
from gradproof.trace.replication import Crossing, Returned

_MOST_TRIES = 4  # backward calls that are looked at, for one line


def applied(context: Context, call: Call, result: Any) -> None:
    """The Function has returned, and has been recorded."""
    recorder = context.recorder
    when, group, summed = recorder.inner_collective
    if not when or when < call.began or sum(tensor.requires_grad for tensor in call.tensors) != 1:
        return
    output = next((each for each in tensors_in([result]) if grad_fn(each) is not None), None)
    if output is None or summed not in (None, private.state_of(output)):  # it may be a mean now
        return
    site, replication = recorder.sites.deep(call.frame), context.trace.replication
    value, ranks = recorder.value_of(output, site, call.frame), distributed.ranks_of(group)
    returned = replication.returned.setdefault(site, Returned())
    value.crossing = Crossing(site, value.serial, ranks, returned)
    replication.has_crossings = True
    if returned.tries < _MOST_TRIES:
        returned.tries += 1
        _BackwardCall(context, returned, group).attach(grad_fn(output))


class _BackwardCall:
    """Hooks around one call of the backward."""

    def __init__(self, context: Context, returned: Returned, group: Any) -> None:
        self._context, self._returned, self._group = context, returned, group
        ranks = distributed.ranks_of(group)
        self._own, self._size = ranks.index(distributed.placement()[0]), len(ranks)
        self._calls_before: int | None = None

    def attach(self, node: Any) -> None:
        node.register_prehook(partial(self._context.safely, self._before))
        node.register_hook(partial(self._context.safely, self._after))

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
            self._context.recorder.readings.later(partial(_note_factor, self._returned), products)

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
