"""Marks each parameter as it goes into a step, at steps that every rank picks by counting."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch

from gradproof._torch import distributed, stats
from gradproof.capture.hooks.context import Context
from gradproof.capture.ranks.data_parallel import DataParallel
from gradproof.capture.state.steps import parameters_of, rates_of
from gradproof.source.frames import frames
from gradproof.trace import optable
from gradproof.trace.ledger import UNREADABLE
from gradproof.trace.replication import Look, Mark, Series, Sketch, pack
from gradproof.trace.training import Leaf, bits

EVERY_STEP_UNTIL = 16
INTERVAL = 100  # steps between looks, after that
_LATEST_KEPT = 10


@dataclass
class _Running:
    """A step between its two hooks."""

    frame: FrameType
    series: Series
    step: int
    tensors: list[torch.Tensor | None] = field(default_factory=list)  # empty if it is no look
    weights: list[list[Any]] = field(default_factory=list)


class Looks:
    """Weights are marked before a step, once all averaging is over, and gradients after it."""

    def __init__(self, context: Context, wrappers: DataParallel) -> None:
        self._context, self._wrappers = context, wrappers
        self._replication = context.trace.replication
        self._running: _Running | None = None

    def before(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and distributed.is_one_of_many():
            self._context.safely(self._begin, optimizer, sys._getframe(1))

    def after(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        running = self._running
        if running is not None and running.frame is sys._getframe(1):
            self._running = None
            self._context.safely(self._end, optimizer, running)

    def _begin(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        if self._running is not None and self._running.frame in frames(frame):
            return  # an optimizer inside another, which holds this rank's share
        tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
        first = next((tensor for tensor in tensors if tensor.is_leaf), None)
        if first is None:
            return
        series = self._series_of(first, frame)
        series.steps += 1
        self._running = running = _Running(frame, series, self._context.trace.step)
        if series.steps <= EVERY_STEP_UNTIL or not series.steps % INTERVAL:
            self._mark_weights(optimizer, running)

    def _series_of(self, first: torch.Tensor, frame: FrameType) -> Series:
        """Wrapping starts the count again: before it, a rank may have made steps of its own."""
        recorder, replication = self._context.recorder, self._replication
        leaf = recorder.registry.known_leaf(first)
        leaf = leaf or recorder.registry.leaf(first, recorder.sites.deep(frame))
        wrapper = next((w for w in reversed(replication.wrappers) if leaf in w.names), None)
        series = replication.series.get(leaf)
        if series is None or series.wrapper is not wrapper:
            series = replication.series[leaf] = Series(recorder.sites.deep(frame), wrapper)
        return series

    def _mark_weights(self, optimizer: torch.optim.Optimizer, running: _Running) -> None:
        replication, series = self._replication, running.series
        registry = self._context.recorder.registry
        replication.rank, replication.world = distributed.placement()
        tensors = [tensor for tensor in parameters_of(optimizer) if tensor.is_leaf]
        replication.is_sharded |= any(map(distributed.is_shard, tensors))
        held = {registry.leaf(t, series.site): t for t in tensors if distributed.is_whole(t)}
        series.leaves = list(dict.fromkeys([*series.leaves, *held]))
        series.held = bits(series.leaves)
        self._wrappers.look_over(series.leaves, running.step)
        for leaf, tensor in held.items():
            self._note_write(leaf, tensor)
        running.tensors = [held.get(leaf) for leaf in series.leaves]
        digests = [None if tensor is None else stats.digest(tensor) for tensor in running.tensors]
        running.weights = [digests, *_sketches(running.tensors)]

    def _note_write(self, leaf: Leaf, tensor: torch.Tensor) -> None:
        writes = [w for w in self._context.recorder.writes.of(tensor) if w.op != optable.STEP]
        for write in writes[-1:]:
            self._replication.suspect("written", write.site, write.step, leaf.bit)

    def _end(self, optimizer: torch.optim.Optimizer, running: _Running) -> None:
        series = running.series
        self._wrappers.stepping(series.held, series.site, running.step)
        if running.tensors:
            gradients = [None if tensor is None else tensor.grad for tensor in running.tensors]
            rates = [rate or 0.0 for rate in rates_of(optimizer)]
            keep = partial(_keep, series, series.steps, running.step, rates)
            self._context.recorder.readings.later(keep, *running.weights, *_sketches(gradients))


def _sketches(tensors: list[torch.Tensor | None]) -> list[list[Any]]:
    projections = [None if tensor is None else stats.projection(tensor) for tensor in tensors]
    return [stats.norms(tensors), projections]


def _keep(series: Series, count: int, step: int, rates: list[float], *columns: list[Any]) -> None:
    marks = [
        Mark(row[0] or 0, _sketch(*row[1:3]), _sketch(*row[3:]))
        for row in zip(*columns, strict=True)
    ]
    looks = [*series.looks, Look(count, step, rates, pack(marks))]
    series.looks = [*filter(_lasts, looks[:-_LATEST_KEPT]), *looks[-_LATEST_KEPT:]]


def _sketch(norm: float | None, projection: float | None) -> Sketch:
    if norm is None or norm == UNREADABLE or not norm < 1e30:
        return Sketch(math.nan, math.nan)
    return Sketch(norm, projection or 0.0)


def _lasts(look: Look) -> bool:
    """The first looks are kept, and then one for each doubling of the run."""
    return look.count <= EVERY_STEP_UNTIL or (look.count // INTERVAL).bit_count() == 1
