"""`check()`: is this function or module safe for autograd?"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from types import GeneratorType
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

from gradproof._torch import private
from gradproof.capture.hooks.context import Context, Options
from gradproof.report import Report
from gradproof.trace.training import Leaf, bits
from gradproof.watcher import Watcher


def check(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Call `fn`, backpropagate from its output, and report on every tensor that should be reached.

    Those are the inputs that require a gradient and the parameters that `fn` has or uses. If
    there are none, the floating-point inputs are checked. `.grad` and buffers stay as they were.

    >>> import gradproof, torch
    >>> x = torch.ones(3, requires_grad=True)
    >>> gradproof.check(lambda x: x[1:] * 2, x).status
    'clean'
    >>> gradproof.check(lambda x: torch.tensor(x.tolist()), x).findings[0].rule
    'graph-cut'
    """
    if not callable(fn):
        raise TypeError(f"fn: expected a function or a module, got {type(fn).__name__}")
    report = _check(fn, args, kwargs, lambda tensor: tensor.requires_grad)
    if report is None:
        report = _check(fn, args, kwargs, torch.is_floating_point)
    return report or Report(unobserved=["everything: no input or parameter can take a gradient"])


def _check(
    fn: Callable[..., Any], args: Any, kwargs: Any, wanted: Callable[[torch.Tensor], bool]
) -> Report | None:
    """None if nothing required a gradient."""
    watcher = Watcher(Options())
    context, trace = watcher._session.context, watcher.trace
    recorder = context.recorder
    trace.snippet = True
    given = (getattr(fn, "__self__", fn), *args, *kwargs.values())
    modules = [item for item in given if isinstance(item, torch.nn.Module)]
    try:
        with (
            _buffers_restored(modules),
            _gradients_restored(context),
            torch.inference_mode(False),
            torch.enable_grad(),
            watcher,
        ):
            named = [(type(module).__name__, module) for module in modules]
            context.safely(recorder.names.add, named, recorder.sites.deep(sys._getframe()))
            own = bits(trace.leaves) if isinstance(fn, torch.nn.Module) else 0
            inputs = _Inputs(context, wanted)
            names = _argument_names(fn, len(args))
            args = [inputs.stand_in(item, name) for item, name in zip(args, names, strict=True)]
            try:
                output = fn(*args, **{k: inputs.stand_in(v, k) for k, v in kwargs.items()})
                tensors = list(_tensors_in(output))
            finally:
                older = [leaf for leaf in trace.leaves if leaf.made is None]
                trace.checked = own | bits(f for f in older if f.first_use or not f.model)
            if not any(leaf.trainable for leaf in trace.leaves):
                return None
            _backpropagate(tensors, context)
    except RuntimeError:
        if not any(finding.fails for finding in watcher.report.findings):
            raise
    return replace(watcher.report, script_error=None)


class _Inputs:
    """Gives `fn` copies of its tensors, so that the caller's graph and data are left alone."""

    def __init__(self, context: Context, wanted: Callable[[torch.Tensor], bool]) -> None:
        self._context = context
        self._wanted = wanted
        self._copies: dict[int, torch.Tensor] = {}
        self._leaves: list[torch.Tensor] = []

    def stand_in(self, item: Any, name: str) -> Any:
        if type(item) in (list, tuple):
            return type(item)(self.stand_in(part, f"{name}[{i}]") for i, part in enumerate(item))
        if type(item) is dict:
            return {key: self.stand_in(part, f"{name}[{key!r}]") for key, part in item.items()}
        if not isinstance(item, torch.Tensor) or isinstance(item, torch.nn.Parameter):
            return item
        if id(item) not in self._copies:
            self._copies[id(item)] = self._copy(item, name)
        return self._copies[id(item)]

    def _copy(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        recorder = self._context.recorder
        with private.unwatched():
            copy = tensor.detach().clone().requires_grad_(self._wanted(tensor))
            if not copy.requires_grad:
                return copy
            leaf = recorder.registry.leaf(copy, recorder.sites.deep(sys._getframe()))
        leaf.name = name
        self._leaves.append(copy)
        return copy if tensor.is_leaf and tensor.requires_grad else copy.clone()


def _argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
        names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):
        names = []
    return [names[index] if index < len(names) else f"args[{index}]" for index in range(count)]


def _tensors_in(output: Any, depth: int = 6) -> Iterator[torch.Tensor]:
    """The tensors in containers, generators and objects such as distributions."""
    parts: Iterable[Any] = ()
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, Mapping):
        parts = output.values()
    elif isinstance(output, list | tuple | GeneratorType):
        parts = output
    elif is_dataclass(output):
        parts = [getattr(output, field.name) for field in fields(output)]
    elif not callable(output):
        parts = getattr(output, "__dict__", {}).values()
    for part in parts if depth else ():
        yield from _tensors_in(part, depth - 1)


def _backpropagate(tensors: list[torch.Tensor], context: Context) -> None:
    live = [tensor for tensor in tensors if tensor.requires_grad]
    constants = [tensor for tensor in tensors if not tensor.requires_grad]
    context.safely(context.backwards.returned_constants, constants, bool(live), sys._getframe())
    generator = torch.Generator().manual_seed(0)
    with private.unwatched():
        seeds = [_weights_for(tensor, generator) for tensor in live]
    if live:
        torch.autograd.backward(live, seeds, retain_graph=True)


def _weights_for(output: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Random, because the plain sum of a softmax or a normalisation has no gradient."""
    if output.is_nested or output.layout is not torch.strided:
        return output.detach().clone()
    if output.numel() == 1:
        return torch.ones_like(output)
    return torch.randn(output.shape, generator=generator, dtype=output.dtype, device="cpu").to(
        output
    )


@contextmanager
def _gradients_restored(context: Context) -> Iterator[None]:
    """Set each `.grad` aside just before a backward would add to it, and put it back."""
    saved: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}

    def set_aside(leaves: Iterable[Leaf]) -> None:
        for tensor in map(context.recorder.registry.tensor_of, leaves):
            if tensor is not None and id(tensor) not in saved:
                saved[id(tensor)] = tensor, tensor.grad
                tensor.grad = None

    context.backwards.before_fill = set_aside
    try:
        yield
    finally:
        with private.unwatched():
            for tensor, grad in saved.values():
                tensor.grad = grad


@contextmanager
def _buffers_restored(modules: list[torch.nn.Module]) -> Iterator[None]:
    """Put back the buffers of these modules, and of any that is called meanwhile."""
    slots: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
    contents: list[tuple[torch.Tensor, torch.Tensor]] = []

    def save(root: torch.nn.Module, *_: Any) -> None:
        with private.unwatched():
            for module in root.modules() if id(root) not in slots else ():
                if id(module) not in slots:
                    buffers = private.buffer_slots(module)
                    slots[id(module)] = buffers, dict(buffers.items())
                    ready = (b for b in module.buffers(recurse=False) if not is_lazy(b))
                    contents.extend((buffer, buffer.detach().clone()) for buffer in ready)

    for module in modules:
        save(module)
    try:
        with register_module_forward_pre_hook(save):
            yield
    finally:
        for buffers, before in slots.values():
            for name, buffer in before.items():
                buffers[name] = buffer
        for buffer, values in reversed(contents):
            if buffer.shape != values.shape or buffer.layout is not torch.strided:
                buffer.data = values
            elif not torch.equal(buffer, values):
                buffer.data.copy_(values)
