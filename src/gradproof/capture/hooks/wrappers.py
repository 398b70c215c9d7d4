"""Wrappers for the few entry points that a torch function mode is not told about."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from gradproof._torch import private
from gradproof._torch.operations import Op
from gradproof._torch.patches import Patch
from gradproof.capture.check import AppliedFunction
from gradproof.capture.forward import custom_functions
from gradproof.capture.hooks import unrecorded
from gradproof.capture.hooks.context import Context
from gradproof.capture.hooks.mode import Mode

__tracebackhide__ = True  # pytest leaves these frames out
Function = Callable[..., Any]
_FROM_NUMPY = Op("from_numpy")


def patches(context: Context) -> list[Patch]:
    variable_type = type(torch.autograd.Variable)
    table: list[tuple[Any, Callable[[Context, Any], Any]]] = [
        (private.FUNCTION_APPLY, _function_apply),
        ((torch, "from_numpy"), _from_numpy),
        ((torch.nn.Parameter, "__new__"), _new_parameter),
        ((variable_type, "__call__"), _new_variable),
        ((torch.optim.Optimizer, "add_param_group"), _add_param_group),
        ((torch.optim.Optimizer, "zero_grad"), _zero_grad),
        ((torch.overrides, "has_torch_function"), _has_torch_function),
        ((torch.utils, "swap_tensors"), _swap_tensors),
        ((threading.Thread, "_bootstrap_inner"), _start_thread),
    ]
    return [Patch(at[0], at[1], functools.partial(wrap, context)) for at, wrap in table if at]


def _function_apply(context: Context, outer: Any) -> Any:
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # it has met an alias of this stand-in, and knows the real one
            return cls.apply(*args, **kwargs)
        original = private.function_apply(outer, cls)
        if not context.is_recording():
            result = original(*args, **kwargs)
            # An operator's Function is applied inside a call that the mode is already recording.
            if private.is_operator(cls) and not (is_compiling() or private.in_transform()):
                applied = AppliedFunction(cls, original, args, result, sys._getframe(1), began=0)
                context.checks.call("function_applied", applied)
            return result
        recorder = context.recorder
        frame = recorder.sites.caller(sys._getframe(1), torch.autograd.Function.apply)
        call = context.safely(recorder.begin, custom_functions.APPLY, args, kwargs, frame)
        with recorder.cuts.inside_function():
            result = original(*args, **kwargs)
        if call is not None:
            context.safely(custom_functions.applied, recorder, call, cls, original, result)
        return result

    return classmethod(apply)


def _from_numpy(context: Context, original: Function) -> Function:
    @functools.wraps(original)
    def from_numpy(array: Any) -> Any:
        if is_compiling() or not context.is_recording():
            return original(array)
        recorder = context.recorder
        frame = recorder.sites.caller(sys._getframe(1))
        result = recorder.sites.trampoline(frame)(original, (array,), {})
        if call := context.safely(recorder.begin, _FROM_NUMPY, (array,), {}, frame):
            context.safely(recorder.finish, call, result)
        return result

    from_numpy.__qualname__ = "from_numpy"  # so that it pickles as `torch.from_numpy`
    return from_numpy


def _new_parameter(context: Context, original: Any) -> Any:
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        result = original.__func__(cls, *args, **kwargs)
        _rewrapped(context, args[0] if args else kwargs.get("data"), result)
        return result

    return staticmethod(functools.wraps(original.__func__)(new))


def _new_variable(context: Context, outer: Any) -> Function:
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        result = (outer or type.__call__)(cls, *args, **kwargs)
        _rewrapped(context, args[0] if args else kwargs.get("data"), result)
        return result

    return new


def _rewrapped(context: Context, source: Any, result: Any) -> None:
    if is_compiling() or not isinstance(result, torch.Tensor):
        return
    frame = context.recorder.sites.caller(sys._getframe(1))
    if context.is_recording():
        context.safely(context.recorder.rewrap, source, result, frame)
    elif context.is_unrecorded and isinstance(result, torch.nn.Parameter):
        context.safely(unrecorded.made, context, result, frame)


def _add_param_group(context: Context, original: Function) -> Function:
    @functools.wraps(original)
    def add_param_group(optimizer: Any, param_group: Any) -> None:
        recorder = context.recorder
        try:
            original(optimizer, param_group)
        except ValueError as error:
            if "non-leaf" in str(error):
                context.safely(
                    recorder.refused_to_optimize, param_group["params"], sys._getframe(1)
                )
            raise
        site = recorder.sites.deep(sys._getframe(1))
        context.safely(recorder.steps.enrol, optimizer, site, True)

    return add_param_group


def _zero_grad(context: Context, original: Function) -> Function:
    """Not needed to see a clearing, but far cheaper than seeing it parameter by parameter."""

    @functools.wraps(original)
    def zero_grad(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        had_mode = not is_compiling() and not context.is_unrecorded and context.pause()
        try:
            original(optimizer, *args, **kwargs)
        finally:
            context.resume(had_mode)
        if had_mode:
            recorder = context.recorder
            site = recorder.sites.at(recorder.sites.caller(sys._getframe(1)))
            context.safely(recorder.steps.cleared, optimizer, site)

    return zero_grad


def _has_torch_function(context: Context, outer: Function) -> Function:
    return _ignoring_our_modes if _IS_SCRIPTABLE else outer


def _ignoring_our_modes(arguments: Any) -> bool:
    """Attention layers leave their fused path, and so change results, if any mode is active."""
    if is_compiling():
        return bool(_HAS_TORCH_FUNCTION(arguments))
    with private.modes_set_aside(Mode):
        return bool(_HAS_TORCH_FUNCTION(arguments))


_HAS_TORCH_FUNCTION = torch.overrides.has_torch_function
_IS_SCRIPTABLE = private.script_as(_ignoring_our_modes, "aten::has_torch_function")


def _swap_tensors(context: Context, original: Function) -> Function:
    """PyTorch refuses to swap tensors that have weak references, so ours are put aside."""

    @functools.wraps(original)
    def swap_tensors(t1: torch.Tensor, t2: torch.Tensor) -> None:
        registry = context.recorder.registry
        first, _ = registry.forget(t1), registry.forget(t2)
        had_mode = context.pause()
        try:
            original(t1, t2)
        finally:
            context.resume(had_mode)
        if first is not None and first.leaf is not None:
            context.safely(registry.restore, t1, first)

    return swap_tensors


def _start_thread(context: Context, original: Function) -> Function:
    """A new thread does not inherit the mode."""

    def bootstrap(thread: threading.Thread) -> None:
        context.resume(True)
        try:
            original(thread)
        finally:
            context.pause()

    return bootstrap
