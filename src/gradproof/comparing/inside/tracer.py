"""Records every value that one step computes, with its line and the values that it came from."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from gradproof._torch import private, stats
from gradproof._torch.graph import leaves_behind
from gradproof._torch.operations import Op, tensors_in, written
from gradproof.comparing.inside import dropout, sketches
from gradproof.comparing.inside.hooks import add_mode, op_of, patch
from gradproof.comparing.records import FLOAT32, Event, Origin, Totals, Trace, Value
from gradproof.report import wording
from gradproof.source import files
from gradproof.source.frames import Sites, frames, variables
from gradproof.source.location import Location
from gradproof.source.sites import Site

_MOST_VALUES = 200_000
_NOTHING = Totals(0, 0.0, 0.0, 0.0)
_MODULE_CALL = nn.Module._call_impl.__code__


def random_state() -> int:
    states = [torch.get_rng_state()]
    states += [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return hash(tuple(map(stats.checksum, states)))


class Tracer(TorchFunctionMode):
    """It knows a tensor by its memory, so it holds none and follows writes through any view."""

    def __init__(self, removal: ExitStack) -> None:
        self.is_on = False
        self._trace = Trace()
        self._sites = Sites()
        self._origins: dict[tuple[Site, str, Location | None], int] = {}
        self._built_at: WeakKeyDictionary[nn.Module, Location] = WeakKeyDictionary()
        self._in_backward = False
        self._gradients: set[object] = set()  # the memory of the weights' gradients
        self._layers: dict[object, int] = {}
        self._forget()
        torch.compiler.set_stance("force_eager")
        add_mode(self, removal)
        patch(private.ENGINE[0], private.ENGINE[1], self._around_backward, removal)
        patch(nn.Module, "__init__", self._around_module, removal)
        for method in ("add_param_group", "load_state_dict", "zero_grad"):
            patch(Optimizer, method, functools.partial(self._around_method, method), removal)
        hook = register_optimizer_step_pre_hook(lambda *_: self._note("step"))
        removal.callback(private.remove_step_hook, hook)

    def _forget(self) -> None:
        self._trace.values = []
        self._memories: list[object] = []  # of each value
        self._views: dict[object, int] = {}  # the latest value of each view of some memory
        self._writers: dict[object, int] = {}  # the latest value that was written to it

    def trace(self, named: dict[str, Tensor]) -> Trace:
        names = {private.storage(tensor): name for name, tensor in named.items()}
        for value, memory in zip(self._trace.values, self._memories, strict=True):
            value.tensor = names.get(memory, "")  # type: ignore[call-overload]
        return self._trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_on or (op := op_of(func)).metadata_only or private.in_transform():
            return func(*args, **kwargs)
        if len(self._trace.values) > _MOST_VALUES and not any(self._layers.values()):
            self._forget()  # a long preparation of data
        with private.unobserved():
            inputs = tensors_in([*args, *kwargs.values()])
            origin, state = self._origin(), random_state()
            read = [] if op.name in ("get_grad", "set_grad") else inputs[op.reads]
            parents = [index for tensor in read if (index := self._find(tensor, origin)) >= 0]
        result = func(*args, **kwargs)
        with private.unobserved():
            first = len(self._trace.values)
            self._add_results(op, origin, parents, inputs, args, kwargs, result)
            if random_state() != state:
                numbers = [each for each in (*args, *kwargs.values()) if isinstance(each, float)]
                for value in self._trace.values[first:]:
                    value.draw = f"{op.name}{[round(number, 6) for number in numbers]}"
                    value.dropout = dropout.rate(func, args, kwargs)
        return result

    def _add_results(
        self,
        op: Op,
        origin: int,
        parents: list[int],
        inputs: list[Tensor],
        args: Any,
        kwargs: dict[str, Any],
        result: Any,
    ) -> None:
        if op.name in ("get_grad", "set_requires_grad"):
            return
        if op.name == "set_grad":
            for gradient in inputs[1:]:
                self._gradients.add(private.storage(gradient))
                self._add(gradient, op.name, origin, [self._find(gradient, origin)], True)
        elif op.mutates or kwargs.get("inplace") or kwargs.get("out") is not None:
            for target in written(args, kwargs):
                self._add(target, op.name, origin, parents, True)
        else:
            shared = {private.storage(tensor) for tensor in inputs}
            for output in tensors_in([result]):
                if not any(output is tensor for tensor in inputs):
                    self._add(
                        output, op.name, origin, parents, private.storage(output) not in shared
                    )

    def _find(self, tensor: Tensor, origin: int) -> int:
        """The tensor's value. It is a new one if the tensor was made or changed out of sight."""
        memory = private.storage(tensor)
        view, writer = self._views.get(_view(tensor, memory), -1), self._writers.get(memory, -1)
        if view >= max(writer, 0):
            return view
        if writer >= 0:
            origin = self._trace.values[writer].origin
        return self._add(tensor, "", origin, [writer], False)

    def _add(self, tensor: Tensor, op: str, origin: int, parents: list[int], writes: bool) -> int:
        """Returns the new value's index, or -1 for a tensor that can't be read."""
        values, memory = self._trace.values, private.storage(tensor)
        if memory is None or len(values) > 2 * _MOST_VALUES:
            return -1
        parents = [parent for parent in parents if parent >= 0]
        is_weight = isinstance(private.base_or_self(tensor), nn.Parameter)
        is_weight |= tensor.requires_grad and private.base_or_self(tensor).is_leaf
        used = sorted(
            (values[parent].is_weight, parent) for parent in parents if values[parent].layer
        )
        layer = values[used[-1][1]].layer if used else 0
        if is_weight:
            layer = self._layers.setdefault(memory, len(self._layers) + 1)
        rows = None if "empty" in op else sketches.row_sums(tensor)
        value = Value(
            op,
            origin,
            parents,
            _NOTHING if rows is None else sketches.totals(rows),
            torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else FLOAT32,
            self._in_backward,
            layer,
            is_weight,
            tensor.requires_grad,
            writes,
            is_gradient=memory in self._gradients,
        )
        if tensor.requires_grad and not is_weight:
            tensor.register_hook(functools.partial(_note_gradient, value, rows))
        self._views[_view(tensor, memory)] = len(values)
        if writes:
            self._writers[memory] = len(values)
        values.append(value)
        self._memories.append(memory)
        return len(values) - 1

    def _origin(self) -> int:
        frame = sys._getframe(1)
        calls = (variables(each)["self"] for each in frames(frame) if each.f_code is _MODULE_CALL)
        module = next(calls, None)
        site, name = self._sites.deep(frame), "" if module is None else type(module).__name__
        key = (site, name, None if module is None else self._built_at.get(module))
        if key not in self._origins:
            self._origins[key] = len(self._trace.origins)
            inner = [each for each in site.library if files.is_third_party(each.file)]
            library = wording.place(inner[0].location) if inner else ""
            stack = [instruction.location for instruction in site.stack]
            self._trace.origins.append(
                Origin(stack, library, site.library[0].file if site.library else "", name, key[2])
            )
        return self._origins[key]

    def _note(self, what: str) -> None:
        self._trace.events.append(Event(what, self._origin()))

    def _around_backward(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            if not self.is_on or self._in_backward:
                return run(outputs, *args, **kwargs)
            self._note("backward")
            with private.unobserved():
                for loss in tensors_in(outputs) if kwargs.get("accumulate_grad") else []:
                    if (index := self._find(loss, self._origin())) >= 0:
                        self._trace.values[index].is_loss = True
                leaves = leaves_behind(outputs)
            self._in_backward = True
            try:
                with ExitStack() as removal:  # to see hooks, custom backwards and recomputation
                    if not private.has_mode(self):
                        add_mode(self, removal)
                    return run(outputs, *args, **kwargs)
            finally:
                self._in_backward = False
                with private.unobserved():
                    gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
                    self._gradients |= set(map(private.storage, gradients))

        return backward

    def _around_module(self, initialise: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(initialise)
        def note_line(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            initialise(module, *args, **kwargs)
            outside = (
                frame
                for frame in frames(sys._getframe(1))
                if frame.f_code.co_name != "__init__" or variables(frame).get("self") is not module
            )
            if type(module).__hash__ is not None:
                self._built_at[module] = self._sites.deep(next(outside)).location

        return note_line

    def _around_method(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def note_line(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            result = method(optimizer, *args, **kwargs)
            self._note(name)
            optimizer.param_groups[:] = [_Group.of(g, self._note) for g in optimizer.param_groups]
            return result

        return note_line


class _Group(dict[str, Any]):
    """An optimizer's group of settings that tells who changes one: a scheduler, or the user."""

    on_change: Callable[[str], None]

    @classmethod
    def of(cls, group: dict[str, Any], on_change: Callable[[str], None]) -> _Group:
        if not isinstance(group, cls):
            group = cls(group)
            group.on_change = on_change
        return group

    def __setitem__(self, name: str, value: Any) -> None:
        self.on_change(name)
        super().__setitem__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _view(tensor: Tensor, memory: object) -> object:
    if memory is None:
        return None
    return memory, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.requires_grad


def _note_gradient(value: Value, rows: Tensor | None, gradient: Tensor | None) -> None:
    with private.unobserved():
        if gradient is not None and (sums := sketches.row_sums(gradient)) is not None:
            value.gradient = sketches.totals(sums)
            if rows is not None and len(rows) == len(sums):
                value.used = sketches.totals(rows[sums[:, 2] > 0])
