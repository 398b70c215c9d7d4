"""Decides which cuts a value carries when autograd does not follow it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

import torch

from gradproof.source.frames import Sites
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import Cut, CutKind, Trace, Value, leaves_of, merge_cuts

_NEAR = 3  # how many operations back a value still counts as "the same thing"
_DISCRETE_DISTRIBUTIONS = ("bernoulli", "binomial", "categorical", "geometric", "nomial", "poisson")
_UNSTATED = (CutKind.GRAD, CutKind.CONSTRUCTOR, CutKind.MATH, CutKind.COLLECTIVE)
_PRECURSORS = (CutKind.DETACH, CutKind.DATA)  # steps that PyTorch demands before NumPy
_UNDONE_IN_VAIN = tuple(set(CutKind) - {CutKind.DISCRETE, CutKind.COPY})


class Cuts:
    """Makes new cuts, and moves the blame for old ones."""

    def __init__(self, trace: Trace, sites: Sites) -> None:
        self._trace = trace
        self._sites = sites
        self.function_depth = 0  # inside `autograd.Function.forward`, where nothing is live
        self.region: Cut | None = None  # the first cut since gradients were last on

    @contextmanager
    def inside_function(self) -> Iterator[None]:
        """While a custom Function's forward runs."""
        self.function_depth, self.region = self.function_depth + 1, None
        try:
            yield
        finally:
            self.function_depth, self.region = self.function_depth - 1, None

    def switched(self, enabled: bool, caller: FrameType) -> None:
        """Gradients were turned on or off."""
        if enabled:
            self.region = None
        elif self._sites.is_user(caller):
            self._trace.switched_off = self._sites.at(caller)

    def after(
        self, op: str, inputs: list[Value], frame: FrameType, discrete: bool
    ) -> tuple[Cut, ...]:
        """The cuts of an operation's result that is not live."""
        cuts = _still_open(inputs)
        live = [value for value in inputs if value.leaves]
        kind = optable.CUT_KINDS.get(op)
        if discrete:
            return self.leave(CutKind.DISCRETE, op, inputs, frame)
        if live and not torch.is_grad_enabled() and kind in (None, CutKind.CONSTRUCTOR):
            return merge_cuts(cuts, (self._without_grad(op, live, frame),))
        if live:
            return self.leave(kind or CutKind.OPERATION, op, inputs, frame)
        if kind in _PRECURSORS and cuts:
            # Detaching states an intent; and in a checkpoint it is the cut that will matter.
            renewed = (*_UNSTATED, CutKind.NO_GRAD) if self.function_depth else _UNSTATED
            return self._move(cuts, renewed, kind, op, frame)
        if kind is CutKind.CONSTRUCTOR:
            return tuple(
                cut._replace(op=optable.REBUILT) if cut.op == "item" else cut for cut in cuts
            )
        return cuts

    def leave(
        self, kind: CutKind, op: str, inputs: list[Value], frame: FrameType
    ) -> tuple[Cut, ...]:
        """The cuts of a value that takes `kind` out of autograd, or further away from it."""
        cuts = carried_by(value for value in inputs if not value.in_graph)
        if kind is CutKind.DISCRETE:  # undoing an earlier cut would not help
            cuts = self._move(cuts, _UNDONE_IN_VAIN, kind, op, frame)
        elif kind in (CutKind.NUMPY, CutKind.ITEM, CutKind.MATH):
            cuts = self._move(cuts, _PRECURSORS, kind, op, frame)
        live = [value for value in inputs if value.in_graph]
        cuts = merge_cuts(_still_open(live), cuts) if cuts else _still_open(live)
        if leaves_of(live):
            site = self._sites.deep(frame)
            if kind is CutKind.DATA and site.within("/copy.py"):
                kind = CutKind.COPY
            cuts = merge_cuts(cuts, (new_cut(site, kind, op, live, self._trace.clock),))
        return cuts

    def _without_grad(self, op: str, live: list[Value], frame: FrameType) -> Cut:
        """One cut for a whole `no_grad` block, however many layers run inside it."""
        first = self.region
        if first is not None:
            return new_cut(first.site, first.kind, first.op, live, self._trace.clock)
        site = self._sites.deep(frame)
        self.region = new_cut(site, _kind_without_grad(site), op, live, self._trace.clock)
        return self.region

    def _move(
        self,
        cuts: tuple[Cut, ...],
        old: tuple[CutKind, ...],
        kind: CutKind,
        op: str,
        frame: FrameType,
    ) -> tuple[Cut, ...]:
        """Blame this line, and `kind`, for the cuts of the `old` kinds."""
        if not cuts or not any(cut.kind in old for cut in cuts):
            return cuts
        site = self._sites.deep(frame)
        moved = tuple(c._replace(site=site, kind=kind, op=op) for c in cuts if c.kind in old)
        kept = tuple(cut for cut in cuts if cut.kind not in old)
        return merge_cuts(kept + moved[:1], moved)


def _kind_without_grad(site: Site) -> CutKind:
    for instruction in site.library:
        folder, file = os.path.split(instruction.file)
        if instruction.function == "sample" and folder.endswith("distributions"):
            discrete = any(name in file for name in _DISCRETE_DISTRIBUTIONS)
            return CutKind.DISCRETE if discrete else CutKind.SAMPLE
    return CutKind.NO_GRAD


def new_cut(site: Site, kind: CutKind, op: str, sources: list[Value], now: int) -> Cut:
    near = frontier = sources[:8]
    for _ in range(_NEAR):
        frontier = [source for value in frontier for source in value.inputs[:4] if source.in_graph][
            :8
        ]
        near = near + frontier
    # A parameter's value is as new as the moment at which it is read.
    born = max(now if value.leaf else value.serial for value in sources)
    return Cut(site, kind, op, leaves_of(sources), born, frozenset(value.serial for value in near))


def _still_open(values: list[Value]) -> tuple[Cut, ...]:
    """Their cuts, less those that a live value has bypassed: the next cut is the one to blame."""
    cuts: tuple[Cut, ...] = ()
    for value in values:
        own = value.cuts
        if own and value.leaves:
            own = tuple(c._replace(leaves=left) for c in own if (left := c.leaves & ~value.leaves))
        if own:
            cuts = merge_cuts(cuts, own)
    return cuts


def carried_by(values: Iterable[Value]) -> tuple[Cut, ...]:
    cuts: tuple[Cut, ...] = ()
    for value in values:
        if value.cuts:
            cuts = merge_cuts(cuts, value.cuts)
    return cuts
