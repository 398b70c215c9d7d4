"""Reads each parameter as it goes into a step, at steps that every rank picks by counting."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch

from gradproof._torch import distributed, stats
from gradproof.capture.check import Check, Hook
from gradproof.capture.hooks.context import Context
from gradproof.capture.hooks.stand_ins import noting
from gradproof.capture.state.steps import RunningStep, parameters_of, rates_of
from gradproof.checks.ranks.measure_wrappers import DataParallel
from gradproof.checks.ranks.records import (
    Reading,
    Replication,
    Sample,
    Series,
    Sketch,
    SuspectKind,
    pack,
)
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.ledger import UNREADABLE
from gradproof.trace.training import Leaf, bits

EVERY_STEP_UNTIL = 16
INTERVAL = 100  # steps between samples, after that
_LATEST_KEPT = 10


@dataclass
class _Running:
    """A step between its two hooks."""

    series: Series
    step: int
    tensors: list[torch.Tensor | None] = field(default_factory=list)  # empty if it is no sample
    weights: list[list[Any]] = field(default_factory=list)


class RankSamples(Check):
    """Weights are marked before a step, once all averaging is over, and gradients after it."""

    subject = "whether the ranks agree"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._wrappers = DataParallel(self)
        self._replication = context.trace.run_records[Replication]
        self._running: _Running | None = None

    def patches(self) -> Iterable[Hook]:
        yield from self._wrappers.patches()
        yield noting(self, torch.nn.Module, "load_state_dict", RankSamples._loaded)

    def _loaded(self, frame: FrameType, _: Any, module: Any, *__: Any, **___: Any) -> None:
        """In recorded steps, the log of writes has it."""
        if self.context.is_unrecorded and self._replication.series:
            recorder = self.context.recorder
            leaves = bits(filter(None, map(recorder.registry.known_leaf, module.parameters())))
            site = recorder.sites.at(recorder.sites.caller(frame))
            self._replication.suspect("written", site, self.trace.step, leaves)

    def gradients_changed(self, leaves: list[Leaf], site: Site) -> None:
        """If ranks edit averaged gradients, they have to do it alike."""
        if self._replication.wrappers:
            kind: SuspectKind = "clipped" if site.library else "edited"
            self._replication.suspect(kind, site, self.trace.step, bits(leaves))

    def before_step(self, step: RunningStep) -> None:
        self._running = None
        if distributed.is_one_of_many() and (leaves := step.record.holds):
            series = self._series_of(next(self.trace.each(leaves)), step.step.site)
            series.steps += 1
            self._running = _Running(series, step.step.number)
            if series.steps <= EVERY_STEP_UNTIL or not series.steps % INTERVAL:
                self._mark_weights(step.optimizer, self._running)

    def _series_of(self, first: Leaf, site: Site) -> Series:
        """Wrapping starts the count again: before it, a rank may have made steps of its own."""
        replication = self._replication
        wrapper = next((w for w in reversed(replication.wrappers) if first in w.names), None)
        series = replication.series.get(first)
        if series is None or series.wrapper is not wrapper:
            series = replication.series[first] = Series(site, wrapper)
        return series

    def _mark_weights(self, optimizer: torch.optim.Optimizer, running: _Running) -> None:
        replication, series = self._replication, running.series
        registry = self.context.recorder.registry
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
        writes = [w for w in self.context.recorder.writes.of(tensor) if w.op != optable.STEP]
        for write in writes[-1:]:
            self._replication.suspect("written", write.site, write.step, leaf.bit)

    def after_step(self, step: RunningStep) -> None:
        running, self._running = self._running, None
        if running is None:
            return
        series, wrappers = running.series, self._replication.wrappers
        self._wrappers.stepping(series.held, series.site, running.step)
        is_paused = any(each.is_paused and not each.may_be_averaged for each in wrappers)
        self.trace.awaited = "the ranks to average their gradients or weights" * is_paused
        if running.tensors:
            gradients = [None if tensor is None else tensor.grad for tensor in running.tensors]
            rates = [rate or 0.0 for rate in rates_of(step.optimizer)]
            keep = partial(_keep, series, series.steps, running.step, rates)
            self.later(keep, *running.weights, *_sketches(gradients))


def _sketches(tensors: list[torch.Tensor | None]) -> list[list[Any]]:
    projections = [None if tensor is None else stats.projection(tensor) for tensor in tensors]
    return [stats.norms(tensors), projections]


def _keep(series: Series, count: int, step: int, rates: list[float], *columns: list[Any]) -> None:
    readings = [
        Reading(row[0] or 0, _sketch(*row[1:3]), _sketch(*row[3:]))
        for row in zip(*columns, strict=True)
    ]
    samples = [*series.samples, Sample(count, step, rates, pack(readings))]
    series.samples = [*filter(_lasts, samples[:-_LATEST_KEPT]), *samples[-_LATEST_KEPT:]]


def _sketch(norm: float | None, projection: float | None) -> Sketch:
    if norm is None or norm == UNREADABLE or not norm < 1e30:
        return Sketch(math.nan, math.nan)
    return Sketch(norm, projection or 0.0)


def _lasts(sample: Sample) -> bool:
    """The first samples are kept, and then one for each doubling of the run."""
    return sample.count <= EVERY_STEP_UNTIL or (sample.count // INTERVAL).bit_count() == 1
