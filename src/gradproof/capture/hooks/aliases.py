"""Sees a custom Function that is called through an alias, such as `relu = ReLU.apply`.

From PyTorch 2.14, an alias that is older than the watch goes straight to C. That code still looks
up `forward`, and is given one that notes the call. The call is recorded when its result is first
used, since only then does the result have its history.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd import Function
from torch.compiler import is_compiling

from gradproof._torch import private
from gradproof._torch.operations import tensors_in
from gradproof._torch.patches import Patch
from gradproof.capture.forward import custom_functions
from gradproof.capture.forward.recorder import Call
from gradproof.capture.hooks.context import Context

__tracebackhide__ = True  # pytest leaves these frames out
_OUR_CALLERS = ("gradproof.capture.", "gradproof.checks.", "gradproof.numeric.")


class _Pending(NamedTuple):
    function: Any
    call: Call
    result: Any


class Aliases(threading.local):
    """Thread-local, because each thread has its own call in progress."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._pending: deque[_Pending] = deque(maxlen=8)
        self._is_entering = False

    def patches(self) -> list[Patch]:
        if not private.FUNCTION_APPLY or private.FUNCTION_APPLY[0] is not Function:
            return []
        self._context.recorder.record_alias = self._record
        return [Patch(type(Function), "__getattribute__", self._wrap_lookup)]

    def _wrap_lookup(self, outer: Any) -> Any:
        def lookup(cls: type, name: str) -> Any:
            found = (outer or type.__getattribute__)(cls, name)
            if name == private.FUNCTION_ENTRY:
                is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith(_OUR_CALLERS)
                is_seen = not (is_ours or is_compiling()) and self._context.is_recording()
                self._is_entering = is_seen and torch.is_grad_enabled()
            elif name == "forward" and self._is_entering:
                self._is_entering = False
                return functools.partial(self._forward, cls, found)
            return found

        return lookup

    def _forward(
        self, function: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        context, recorder = self._context, self._context.recorder
        own = args[function.setup_context is Function.setup_context :]
        frame = recorder.sites.caller(sys._getframe(1))
        call = context.safely(recorder.begin, custom_functions.APPLY, own, kwargs, frame)
        with recorder.cuts.inside_function():
            result = forward(*args, **kwargs)
        if call is not None and any(tensor.requires_grad for tensor in call.tensors):
            self._pending.append(_Pending(function, call, result))
        return result

    def _record(self, tensor: torch.Tensor, function: Any) -> bool:
        """Was this tensor's making noted?"""
        for index, pending in enumerate(self._pending):
            memories = map(private.storage_id, tensors_in([pending.result]))
            if pending.function is function and private.storage_id(tensor) in memories:
                del self._pending[index]
                break
        else:
            return False
        call, is_own = pending.call, id(tensor) in map(id, tensors_in([pending.result]))
        result = pending.result if is_own else tensor  # an input is returned as a view of itself
        with torch.enable_grad():
            custom_functions.applied(self._context.recorder, call, function, function.apply, result)
        return True
