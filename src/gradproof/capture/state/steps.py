"""Keeps a record of each optimizer, and describes each of its steps."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch

from gradproof._torch import distributed, private, stats
from gradproof._torch.readings import Readings
from gradproof.capture.check import Checks
from gradproof.capture.state.gradients import GradientLog
from gradproof.capture.state.parameter_names import Names
from gradproof.capture.state.tensors import Registry
from gradproof.capture.state.weights import Weights
from gradproof.capture.state.write_log import WriteLog
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.ledger import Norms
from gradproof.trace.records import Write
from gradproof.trace.training import Leaf, Optimizer, Step, bits


@dataclass
class RunningStep:
    """A step between its beginning and its end."""

    optimizer: torch.optim.Optimizer
    record: Optimizer
    leaves: list[Leaf]  # between recorded steps, only those that require a gradient
    step: Step
    is_recorded: bool
    versions: list[int]
    has_read: bool = False
    norms: list[Norms] = field(default_factory=list)  # of the gradients, each time they were read


@dataclass
class _Enrolled:
    """An optimizer, as it was when it was last looked at."""

    record: Optimizer
    leaves: list[Leaf] = field(default_factory=list)
    # As of its last step: each parameter's id and `requires_grad`, and the leaves that have it.
    layout: list[tuple[int, bool]] = field(default_factory=list)
    trainable: list[Leaf] = field(default_factory=list)
    trainable_bits: int = 0


class StepLog:
    """Enrols optimizers, and measures what goes into their steps and what comes out."""

    def __init__(
        self,
        registry: Registry,
        names: Names,
        writes: WriteLog,
        gradients: GradientLog,
        readings: Readings,
        checks: Checks,
    ) -> None:
        self._trace = registry.trace
        self._registry = registry
        self._names = names
        self._writes = writes
        self._gradients = gradients
        self._readings = readings
        self._checks = checks
        self.weights = Weights(self._trace, registry, readings)
        self._enrolled: MutableMapping[torch.optim.Optimizer, _Enrolled]
        self._enrolled = weakref.WeakKeyDictionary()
        self._masks_checked: set[Leaf] = set()

    def meet(self, optimizers: Iterable[torch.optim.Optimizer], site: Site) -> None:
        for optimizer in optimizers:
            if "param_groups" in vars(optimizer) and optimizer not in self._enrolled:
                self.enrol(optimizer, site)

    def enrol(
        self, optimizer: torch.optim.Optimizer, site: Site, made_here: bool = False
    ) -> _Enrolled:
        """Bring the optimizer's record and its leaves up to date."""
        entry = self._enrolled.get(optimizer) or _Enrolled(self._new(optimizer, site, made_here))
        record = entry.record
        tensors = [tensor for tensor in parameters_of(optimizer) if tensor.is_leaf]
        listed = [self._registry.leaf(tensor, site) for tensor in tensors]
        leaves = list(dict.fromkeys(listed))
        if leaves != entry.leaves:
            entry.leaves = leaves
            for leaf in leaves:
                if record not in leaf.optimizers:
                    leaf.optimizers.append(record)
            record.holds = bits(leaves)
            record.leaves |= record.holds
            record.listed_twice |= bits(leaf for leaf, n in Counter(listed).items() if n > 1)
        self._enrolled[optimizer] = entry
        if made_here and any(not leaf.name for leaf in leaves):  # before a variable is reused
            self._names.search(sys._getframe(), [])
        return entry

    def _new(self, optimizer: torch.optim.Optimizer, site: Site, made_here: bool) -> Optimizer:
        kind = type(optimizer)
        is_builtin = kind.__module__.startswith("torch.optim.")
        record = Optimizer(
            kind.__name__, is_builtin, site if made_here else None, self._trace.tick()
        )
        record.package = kind.__module__.partition(".")[0]
        record.ranks = distributed.placement()[1] if distributed.is_one_of_many() else 1
        self._trace.optimizers.append(record)
        weakref.finalize(optimizer, setattr, record, "is_alive", False).atexit = False
        return record

    def inside(self, wrapper: Any) -> torch.optim.Optimizer | None:
        """The known optimizer that this is, or whose groups it shares."""
        groups = getattr(wrapper, "param_groups", None)
        return next((each for each in self._enrolled if each.param_groups is groups), None)

    def cleared(self, optimizer: torch.optim.Optimizer, site: Site) -> None:
        entry = self._enrolled.get(optimizer)
        self._gradients.tell(self._gradients.ledger.clear, entry.leaves if entry else [], site)

    def begin(
        self, optimizer: torch.optim.Optimizer, site: Site, frame: FrameType, is_recorded: bool
    ) -> RunningStep:
        trace, entry = self._trace, self._enrolled.get(optimizer)
        layout = [(id(tensor), tensor.requires_grad) for tensor in parameters_of(optimizer)]
        before = entry.leaves if entry else []
        if is_recorded or entry is None or entry.layout != layout or not entry.record.calls:
            entry = self._look_again(optimizer, site, frame)
            entry.layout = layout
        record, leaves = entry.record, entry.leaves
        step = Step(site, trace.count_step(record), trainable=entry.trainable_bits)
        step.switched_off = None if torch.is_grad_enabled() else trace.switched_off
        if before is not leaves and set(before) - set(leaves):
            step.replaced = bits(leaf for leaf in leaves if leaf.born > trace.last_backward)
        if not record.calls:
            record.first_call_at, record.in_backward = trace.clock, private.in_backward()
            self._look_over(optimizer, record, leaves)
        record.note_rates(rates_of(optimizer), step.number)
        if not is_recorded:
            return RunningStep(optimizer, record, entry.trainable, step, False, [])
        return RunningStep(optimizer, record, leaves, step, True, versions_of(optimizer))

    def _look_again(
        self, optimizer: torch.optim.Optimizer, site: Site, frame: FrameType
    ) -> _Enrolled:
        entry = self.enrol(optimizer, site)
        leaves = entry.leaves
        unnamed = [leaf for leaf in leaves if self._names.need(leaf)]
        if unnamed or (not entry.record.calls and self._names.could_improve(leaves)):
            self.meet(self._names.search(frame, unnamed), site)
        for leaf, tensor in zip(leaves, map(self._registry.tensor_of, leaves), strict=True):
            leaf.trainable = tensor is not None and tensor.requires_grad
        entry.trainable = [leaf for leaf in leaves if leaf.trainable]
        entry.trainable_bits = bits(entry.trainable)
        self.weights.before_step(leaves)
        return entry

    def _look_over(self, optimizer: Any, record: Optimizer, leaves: list[Leaf]) -> None:
        record.is_linear = type(optimizer) is torch.optim.SGD and not any(
            group["weight_decay"] for group in optimizer.param_groups
        )
        by_memory: dict[object, list[Leaf]] = {}
        for leaf, tensor in zip(leaves, map(self._registry.tensor_of, leaves), strict=True):
            if tensor is not None and tensor.requires_grad and stats.plain(tensor) is not None:
                if tensor.layout is torch.strided and type(tensor) is torch.nn.Parameter:
                    key = (private.storage_id(tensor), tensor.storage_offset(), tensor.numel())
                    by_memory.setdefault(key, []).append(leaf)
        record.sharing_memory = bits(f for alike in by_memory.values() if alike[1:] for f in alike)

    def read_gradients(self, running: RunningStep) -> None:
        """The optimizer is about to read them; with a closure it may do so again."""
        trace, step = self._trace, running.step
        leaves, optimizer = running.leaves, running.optimizer
        if running.is_recorded and not running.has_read:
            step.early = trace.last_forward > trace.last_backward
            step.trainable = bits(leaf for leaf in leaves if leaf.trainable)
            self._look_at_groups(optimizer, step)
            self.weights.sample(leaves)
        running.has_read = True
        # A scaler leaves it to a fused optimizer to unscale, and to skip a step that overflowed.
        scale = vars(optimizer).get("grad_scale")
        scales = [scale.reshape(())] if type(scale) is torch.Tensor else [1.0]
        apply = partial(self._apply, running, trace.tick(), "found_inf" in vars(optimizer))
        self._readings.later(apply, stats.norms(self._gradients.grads(leaves)), scales)

    def _apply(
        self, running: RunningStep, at: int, skips: bool, norms: Norms, scales: list[float]
    ) -> None:
        ledger, step, scale = self._gradients.ledger, running.step, scales[0] or 1.0
        if scale != 1:
            norms = [norm / scale if norm and norm > 0 else norm for norm in norms]
            ledger.divided_by_scale(running.leaves)
        running.norms.append(norms)
        if running.is_recorded:
            ledger.applied(running.record, step, running.leaves, norms, at)
        else:
            ledger.applied_unrecorded(step, running.leaves, norms)
        step.skipped |= skips and bool(step.non_finite)
        self._checks.call("gradients_measured", running)

    def _look_at_groups(self, optimizer: torch.optim.Optimizer, step: Step) -> None:
        for group, rate in zip(optimizer.param_groups, rates_of(optimizer), strict=True):
            if rate == 0:
                step.zero_rate |= bits(
                    filter(None, map(self._registry.known_leaf, group["params"]))
                )
            for tensor in group["params"] if group.get("weight_decay") else ():
                self._look_for_mask(tensor, step.site)

    def _look_for_mask(self, tensor: torch.Tensor, step: Site) -> None:
        """Weight decay moves the rows whose gradient the program zeroes, by a hook or by hand."""
        leaf, masks = self._registry.known_leaf(tensor), self._gradients.masks
        if leaf is None or leaf in self._masks_checked or tensor.grad is None:
            return
        if leaf in masks or private.gradient_hooks(tensor):
            self._masks_checked.add(leaf)
            if (gradient := stats.plain(tensor.grad)) is not None:
                masked = partial(_note_mask, leaf, masks.get(leaf, step), gradient.numel())
                self._readings.later(masked, [gradient.count_nonzero()])

    def end(self, running: RunningStep) -> None:
        """Log the step as a write. A fused optimizer changes the weights and not their version."""
        if not running.has_read:
            self.read_gradients(running)
        record, step, leaves = running.record, running.step, running.leaves
        ledger, self._trace.running_step = self._gradients.ledger, 0
        record.calls += 1
        if not running.is_recorded:
            self._gradients.tell(ledger.stepped, record, step, [], [])
            return
        self._readings.later(lambda: ledger.stepped(record, step, leaves, running.norms[0]))
        if step.skipped and running.versions == versions_of(running.optimizer):
            return
        write = Write(self._trace.tick(), step.site, optable.STEP, step=step.number)
        write.versioned = running.versions != versions_of(running.optimizer)
        tensors = [t for t in map(self._registry.tensor_of, leaves) if t is not None]
        for tensor in tensors:
            if tensor.grad is not None:
                self._writes.log(private.storage_id(tensor), write)
        self.weights.after_step(record, step, leaves)

    def versions(self) -> dict[torch.optim.Optimizer, list[int]]:
        return {optimizer: versions_of(optimizer) for optimizer in self._enrolled}

    def stepped_unseen(
        self, versions: dict[torch.optim.Optimizer, list[int]], site: Site, frame: FrameType
    ) -> bool:
        """Count a step for each optimizer whose weights changed inside compiled code."""
        moved = [each for each, before in versions.items() if before != versions_of(each)]
        for optimizer in moved:
            running = self.begin(optimizer, site, frame, is_recorded=True)
            changes = zip(running.leaves, versions[optimizer], running.versions, strict=False)
            changed = [leaf for leaf, before, after in changes if before != after]
            ledger, self._trace.running_step = self._gradients.ledger, 0
            running.record.calls += 1
            self._gradients.tell(ledger.stepped_unseen, running.record, running.step, changed)
        return bool(moved)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def versions_of(optimizer: torch.optim.Optimizer) -> list[int]:
    return [private.version(tensor) for tensor in parameters_of(optimizer)]


def rates_of(optimizer: torch.optim.Optimizer) -> list[float | None]:
    """None for a group that has no rate, or has it on a device."""
    rates: list[Any] = [group.get("lr") for group in optimizer.param_groups]
    rates = [rate.item() if _is_number_on_host(rate) else rate for rate in rates]
    return [float(rate) if isinstance(rate, int | float) else None for rate in rates]


def _is_number_on_host(rate: Any) -> bool:
    return type(rate) is torch.Tensor and rate.is_cpu and rate.numel() == 1


def _note_mask(leaf: Leaf, site: Site, size: int, nonzero: list[int]) -> None:
    if 0 < nonzero[0] < size:
        leaf.masked_at = site
