"""Turns each tensor operation of the forward pass into `Value`s."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch

from gradproof._torch import private
from gradproof._torch.graph import grad_fn
from gradproof._torch.operations import Op, is_stackable, refine, tensors_in
from gradproof._torch.readings import Readings, waits_allowed
from gradproof.capture.check import Checks
from gradproof.capture.forward import broadcasts, losses
from gradproof.capture.forward.cuts import Cuts
from gradproof.capture.forward.measurements import Measurements, read_out
from gradproof.capture.forward.python_values import Escapes, kind_of_escape, python_operands
from gradproof.capture.forward.repeats import Repeats
from gradproof.capture.forward.untracked_writes import UntrackedWrites
from gradproof.capture.state.gradients import GradientLog
from gradproof.capture.state.parameter_names import Names
from gradproof.capture.state.steps import StepLog
from gradproof.capture.state.tensors import Registry, TensorRef, TraceTooLarge, link
from gradproof.capture.state.write_log import WriteLog
from gradproof.source.frames import Sites
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import (
    Backward,
    Cut,
    CutKind,
    NonFinite,
    Trace,
    Value,
    Write,
    behind,
    merge_cuts,
)
from gradproof.trace.training import Leaf

DEEPEST_GRAPH = 500_000  # operations in one chain
_MOST_LAST_VALUES = 20_000
_OUT_OF_SIGHT = (
    "part of the graph, built in C++ or before the watch: only its parameters were checked"
)
_NO_OUT = {"out": None}
_NOT_A_USE = optable.RESHAPES | optable.TEMPLATES
_ROUTERS = frozenset({"nonzero", "where", "argwhere", "unique", "bincount"})


class Call:
    """One call of a tensor operation, as it stood before it ran."""

    __slots__ = ("args", "began", "digests", "frame", "inputs", "kwargs", "op", "site", "tensors")
    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    began: int
    frame: FrameType
    site: Site
    tensors: list[torch.Tensor]
    inputs: list[Value]  # one per tensor, then one for all Python operands that carry cuts
    digests: dict[int, torch.Tensor | None]  # of the tensors that it writes to, by their ids


class Recorder:
    """Holds all that is remembered between operations, and records each of them."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.sites = Sites()
        self.registry = Registry(trace)
        self.names = Names(self.registry, self.sites)
        self.writes = WriteLog(trace)
        self.readings = readings = Readings()
        self.checks = Checks()
        self.gradients = GradientLog(self.registry, readings, self.checks)
        self.steps = StepLog(
            self.registry, self.names, self.writes, self.gradients, readings, self.checks
        )
        self.measurements = Measurements(readings)
        self.losses = losses.Losses(trace, self.sites, readings)
        self.repeats = Repeats()
        self.untracked_writes = UntrackedWrites(self)
        self.has_looked_away = False  # operations ran unseen, for a reason that is listed
        self.escapes = Escapes(trace, self.sites)
        self.cuts = Cuts(trace, self.sites)
        self.awaited: dict[Leaf, Callable[[FrameType], None]] = {}  # told of a use in a graph
        self.record_alias: Callable[[torch.Tensor, type], bool] = lambda *_: False

    def look_away(self, note: str) -> None:
        """Operations run that can't be seen."""
        self.trace.unobserved[note] = None
        self.has_looked_away = True

    def record(
        self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType, result: Any
    ) -> None:
        """An operation that changes none of its arguments has returned."""
        if result is (args[0] if args else None):  # such as a cast to its own type
            return
        call = self.begin(op, args, kwargs, frame)
        if op.escape is not None:
            self.escape(call, result)
        elif op.name == "data_ptr":
            self.untracked_writes.took_address(call)
        else:
            if op.writes_unasked:
                self.untracked_writes.after_layer(call)
            self.finish(call, result)

    def begin(
        self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
    ) -> Call:
        call = Call()
        call.op, call.args, call.kwargs, call.frame = op, args, kwargs, frame
        call.began = self.trace.clock
        call.site = site = self.sites.at(frame)
        call.tensors = tensors_in(args[op.reads])
        if kwargs:
            call.tensors += tensors_in((kwargs | _NO_OUT if "out" in kwargs else kwargs).values())
        call.inputs = inputs = []
        for tensor in call.tensors:
            inputs.append(self.value_of(tensor, site, frame))
        if self.escapes.latest:
            self._add_python_operands(call)
        return call

    def value_of(self, tensor: torch.Tensor, site: Site, frame: FrameType) -> Value:
        entry = self.registry.entries.get(id(tensor))
        if entry is None:
            return self._adopt(tensor, site, frame)
        if entry.requires_grad != tensor.requires_grad:
            return self._adopt_again(tensor, site, entry.value)
        storage = private.storage_id(tensor)
        if storage in self.writes.shared and entry.value.in_graph:
            self.writes.snapshot(tensor)
        history = self.writes.by_storage.get(storage)
        if history and history[-1].serial > entry.seen:
            if history[-1].op == optable.STEP:  # the common case, and it changes no history
                entry.seen = history[-1].serial
            else:
                self._catch_up(tensor, entry, history)
        return entry.value

    def _adopt(self, tensor: torch.Tensor, site: Site, frame: FrameType) -> Value:
        if isinstance(tensor, torch.nn.Parameter):
            return self.registry.adopt(tensor, site)
        cuts = self.escapes.take_unseen(site) if grad_fn(tensor) is None else ()
        value = self.registry.adopt(tensor, site, cuts)
        is_explained = self.has_looked_away or self.repeats.is_skipping or self.trace.compiled
        if value.op == optable.UNSEEN and not is_explained:
            self.trace.unobserved[_OUT_OF_SIGHT] = None
        if not value.in_graph and tensor.is_cpu and private.storage_id(tensor):
            if type(tensor) is torch.Tensor and not tensor.untyped_storage().resizable():
                self.writes.shared.setdefault(private.storage_id(tensor), site)
        return value

    def _adopt_again(self, tensor: torch.Tensor, site: Site, old: Value) -> Value:
        """The tensor has gained or lost its history, out of our sight."""
        node = grad_fn(tensor)
        function = private.custom_function(node)
        if function is None or private.is_compiled(node):
            return self.registry.adopt(tensor, site, old.cuts)
        if self.record_alias(tensor, function):
            return self.registry.entries[id(tensor)].value
        note = f"the backward of {function.__name__}: its alias of `apply` is older than the watch"
        self.trace.unobserved[note] = None
        return self.registry.adopt(tensor, site)  # what its forward cut, its backward makes up for

    def _catch_up(self, tensor: torch.Tensor, entry: TensorRef, history: Iterable[Write]) -> None:
        """Account for writes to the tensor's memory that went through another tensor."""
        old, seen, entry.seen = entry.value, entry.seen, self.trace.clock
        writes = [
            w for w in history if w.serial > seen and w.only is None and (w.cuts or not old.leaf)
        ]
        if not writes:
            return
        if any(write.tracked for write in writes) and tensor.requires_grad:
            self.registry.adopt(tensor, writes[-1].site, old.cuts)
        else:
            for write in writes:
                self.overwrite(tensor, entry.value, write)

    def overwrite(self, tensor: torch.Tensor, old: Value, write: Write) -> None:
        """Record that the tensor's numbers changed without autograd taking part."""
        if old.leaf is not None:
            # Weights copied from another model: the copy learns, and the original does not.
            copied = tuple(
                cut._replace(site=write.site, kind=CutKind.COPY, doubtful=True)
                for cut in write.cuts
                if cut.leaves & ~old.leaf.bit
            )
            if copied:
                self.registry.bind_leaf(tensor, old.site, merge_cuts(copied[:1], copied))
        elif old.in_graph or write.cuts:
            value = Value(self.trace.tick(), optable.OVERWRITTEN, write.site, old.scalar)
            value.cuts = merge_cuts(old.cuts, write.cuts) if write.cuts else old.cuts
            value.via_data = old.via_data
            if old.in_graph:
                link(value, (old,))
                value.overwritten = write
            self.registry.bind(tensor, value)

    def _add_python_operands(self, call: Call) -> None:
        arguments: list[tuple[int | str, object]] = [*enumerate(call.args), *call.kwargs.items()]
        operands = python_operands(arguments, call.op.takes_integers)
        if not operands:
            return
        cuts = self.escapes.returning(call.frame, operands, len(call.args), call.op.constructs)
        if not cuts and call.op.constructs and not call.tensors:
            if any(not isinstance(operand, int) for operand in operands.values()):
                cuts = self.escapes.guesses()
        if cuts:
            value = Value(self.trace.tick(), optable.PYTHON, call.site, scalar=True)
            value.cuts = cuts
            call.inputs.append(value)

    def finish(self, call: Call, result: Any) -> Value | None:
        """Record the results of a call that returned, and give the first."""
        if isinstance(result, torch.Tensor):
            if id(result) in map(id, call.tensors):  # such as a cast to its own type
                return None
            return self.produce(call, [result], call.inputs)
        outputs = tensors_in(result) if isinstance(result, list | tuple) else []
        if call.op.name in optable.PAIRWISE and len(outputs) == len(call.tensors):
            self.pass_through(call, outputs)
            return None
        given = {id(tensor) for tensor in call.tensors}
        kinds: dict[tuple[bool, bool], list[torch.Tensor]] = {}
        for output in outputs:
            if id(output) not in given:
                kinds.setdefault((output.requires_grad, _is_discrete(output)), []).append(output)
        values = [self.produce(call, alike, call.inputs) for alike in kinds.values()]
        return values[0] if values else None

    def pass_through(self, call: Call, outputs: list[torch.Tensor]) -> None:
        for output, tensor, source in zip(outputs, call.tensors, call.inputs, strict=False):
            if output is not tensor:
                self.produce(call, [output], [source])

    def produce(self, call: Call, outputs: list[torch.Tensor], inputs: list[Value]) -> Value:
        """One value for outputs of the same kind, all computed from `inputs`."""
        op, first, registry = call.op, outputs[0], self.registry
        requires_grad = first.requires_grad
        node = grad_fn(first) if requires_grad else None
        if requires_grad and node is None and private.base_of(first) is None:
            cuts = self.cuts.after(op.name, inputs, call.frame, False) if inputs else ()
            return registry.bind_leaf(first, self.sites.deep(call.frame), cuts, made_here=True)
        name = refine(op, call.args, call.kwargs, first) if op.is_refined else op.name
        value = Value(self.trace.tick(), name, call.site, first.numel() == 1)
        if requires_grad and torch.is_grad_enabled():
            self._make_live(value, call, first, inputs)
        else:
            self._make_constant(value, call, first, inputs)
        if op.follows_shapes:
            broadcasts.follow(value, call.tensors, inputs, call.args, call.kwargs)
        for output in outputs:
            registry.bind(output, value)
            if (
                value.in_graph
                and (node := node if output is first else grad_fn(output)) is not None
            ):
                registry.mark(node, value)
        return value

    def _make_live(
        self, value: Value, call: Call, output: torch.Tensor, inputs: list[Value]
    ) -> None:
        link(value, tuple(inputs))
        if value.depth > DEEPEST_GRAPH:
            raise TraceTooLarge(f"a graph is more than {DEEPEST_GRAPH:,} operations deep")
        for source, tensor in zip(call.inputs, call.tensors, strict=False):
            if source.leaf is not None:
                self._use(source, call, value.depth)
            elif not source.in_graph:
                self._constant_enters(source, tensor)
        is_odd = any(map(_is_not_finite, (*call.args, *call.kwargs.values())))
        self.note_live(value, call.op, output, call.frame, is_odd)

    def note_live(
        self, value: Value, op: Op, output: torch.Tensor, frame: FrameType, is_odd: bool = False
    ) -> None:
        """What is noted of every value in a graph. `is_odd`: it was given a NaN or an inf."""
        trace, inputs = self.trace, value.inputs
        if is_odd or value.op not in optable.KEEPS_FINITE:
            self.measurements.take(value, output)
        if value.scalar:
            self.losses.scalar(value, frame)
        if op.compares and len(inputs) > 1 and losses.have_one_source(inputs[0], inputs[1]):
            self.losses.difference(value, output)
        if len(trace.last_values) > _MOST_LAST_VALUES:
            trace.last_values.clear()
        trace.last_values[value.leaves] = value
        trace.last_forward = value.serial
        self.cuts.region = None

    def _constant_enters(self, source: Value, tensor: torch.Tensor) -> None:
        if source.extremes is None and tensor.is_floating_point():
            self.measurements.take(source, tensor)
        if private.storage_id(tensor) in self.writes.shared:
            self.writes.snapshot(tensor)

    def _use(self, source: Value, call: Call, depth: int) -> None:
        leaf = source.leaf
        assert leaf is not None
        self.repeats.used(leaf, depth)
        if depth and leaf in self.awaited:
            self.awaited[leaf](call.frame)
        if leaf.first_use is None:
            leaf.first_use, leaf.first_used_at = call.site, self.trace.clock
            leaf.is_input = call.op.is_layer and source is call.inputs[0]
            if self.names.need(leaf):
                self.steps.meet(self.names.search(call.frame, [leaf]), call.site)
            leaf.first_call = self.sites.deep(call.frame) if leaf.from_library else None

    def _make_constant(
        self, value: Value, call: Call, output: torch.Tensor, inputs: list[Value]
    ) -> None:
        tainted = False
        for source in inputs:
            if source.in_graph or source.cuts:
                tainted = source.looked_at = True
            if source.leaf is not None and _uses(call):
                self._use(source, call, 0)
            if source.from_gradient:
                value.from_gradient = True
            if source.from_weights or source.leaf is not None:
                value.from_weights = True
        if inputs and (value.op == "data" or inputs[0].via_data or inputs[0].gradient_of):
            _follow_alias(value, call, output, inputs[0])
            if value.op in optable.CLAMPS and inputs[0].gradient_of and not value.gradient_of:
                copies = self.trace.clipped_copies
                copies[call.site] = copies.get(call.site, 0) | inputs[0].gradient_of.bit
        if tainted:
            self._cut(value, call, output, inputs)
        losses.follow_constant(value, inputs)
        self.measurements.follow_constant(
            value, inputs, output if value.op in optable.SINGULAR else None
        )
        if call.op.constructs and type(call.args[0] if call.args else None).__module__ == "numpy":
            self.writes.share(output, self.sites.deep(call.frame))

    def _cut(self, value: Value, call: Call, output: torch.Tensor, inputs: list[Value]) -> None:
        """The constant was computed from values that are, or were, in a graph."""
        value.cuts = self.cuts.after(value.op, inputs, call.frame, _is_discrete(output))
        if call.op.constructs and value.cuts and is_stackable(call.tensors, output):
            value.cuts = (*value.cuts[:-1], value.cuts[-1]._replace(op=optable.LIST))
        if value.op in _ROUTERS and _is_discrete(output):
            self.trace.has_data_dependent_branch = True
        if value.from_gradient and value.op in optable.UPDATES:
            self.gradients.update_by_hand(inputs, call.site, call.op.in_place)

    def escape(self, call: Call, result: Any) -> None:
        """The tensor's values went to Python."""
        kind, trace = call.op.escape, self.trace
        if kind is CutKind.NUMPY and call.tensors and trace.last_forward > trace.last_backward:
            self.writes.share(call.tensors[0], self.sites.deep(call.frame))
            self.writes.snapshot(call.tensors[0])
        for source in call.inputs[:1]:
            source.looked_at = True
            if source.from_gradient:
                self.gradients.last_looked_at = trace.tick()
        if kind is None or not call.inputs or not (call.inputs[0].leaves or call.inputs[0].cuts):
            return
        trace.has_data_dependent_branch |= kind is CutKind.DISCRETE and trace.last_forward > 0
        if call.op.name == "to_bool":  # it steers the program and flows nowhere
            return
        site, source = self.sites.deep(call.frame), call.inputs[0]
        is_pending = source.leaves or any(cut.born > trace.last_backward for cut in source.cuts)
        if site.third_party and call.op.name != "array":
            if kind is CutKind.DISCRETE or source.first_backward or not is_pending:
                return  # a size, or a number for the log
        name = call.op.name if call.tensors[0].dim() == 0 else f"{call.op.name} of an array"
        cuts = self.cuts.leave(kind_of_escape(kind, site), name, call.inputs[:1], call.frame)
        self.escapes.left(site, cuts, result)

    def rewrap(self, source: Any, result: torch.Tensor, frame: FrameType) -> None:
        """`nn.Parameter(source)` or `Variable(source)`: the same memory, with no history."""
        site = self.sites.deep(frame)
        cuts: tuple[Cut, ...] = ()
        old = self.value_of(source, site, frame) if isinstance(source, torch.Tensor) else None
        if old is not None:
            cuts = self.cuts.leave(CutKind.REWRAP, "rewrap", [old], frame)
        if result.requires_grad or isinstance(result, torch.nn.Parameter):
            self.registry.forget(result)
            value = self.registry.bind_leaf(result, site, cuts, made_here=True)
            assert value.leaf is not None
            value.leaf.loaded = old is not None and bool(old.op == optable.DATA or cuts)
        else:
            value = Value(self.trace.tick(), "rewrap", site, result.numel() == 1)
            value.cuts = cuts
            self.registry.bind(result, value)
        value.from_gradient = old is not None and old.from_gradient

    def look_for_nan_loss(self) -> None:
        """A program that leaves when its loss is NaN never runs the backward that would show it."""
        trace = self.trace
        latest = max(trace.last_values.values(), key=lambda value: value.serial, default=None)
        if latest is None or not latest.scalar or latest.first_backward or trace.non_finite:
            return
        kept = self.measurements.hand_over()
        self.readings.deliver(wait=True)
        values = behind([latest])
        with waits_allowed():
            read_out(kept)
        last_measured = next((value.extremes for value in values if value.extremes), (0.0, 0.0))
        if latest.looked_at and not math.isfinite(last_measured[0]):
            never_run = Backward(trace.tick(), latest.site, [latest], values, True, frozenset())
            found = NonFinite(never_run, 0, None, trace.last_backward, step=trace.step)
            trace.non_finite[latest.site] = found

    def refused_to_optimize(self, tensors: list[torch.Tensor], frame: FrameType) -> None:
        for tensor in tensors:
            if not tensor.is_leaf:
                value = self.value_of(tensor, self.sites.at(frame), frame)
                self.trace.non_leaves[value.site] = value


def _uses(call: Call) -> bool:
    """Is this a computation with a leaf, as opposed to setting it up, copying or saving it?"""
    return not call.op.in_place and call.op.name not in _NOT_A_USE


def _follow_alias(value: Value, call: Call, output: torch.Tensor, source: Value) -> None:
    """A view of a `.data`, or of a `.grad`, is one too."""
    is_view = call.tensors and private.storage_id(output) == private.storage_id(call.tensors[0])
    value.via_data = value.op == "data" or bool(is_view and source.via_data)
    value.gradient_of = source.gradient_of if is_view else None


def _is_not_finite(argument: object) -> bool:
    return isinstance(argument, float) and not math.isfinite(argument)


def _is_discrete(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())
