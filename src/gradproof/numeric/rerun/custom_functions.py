"""Seeing each call of a custom `autograd.Function` as one call, even through an old alias."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from gradproof._torch import private, trees
from gradproof._torch.patches import Patch
from gradproof.numeric.errors import call_theirs

Handle = Callable[[Any, Callable[..., Any], Any, Any], Any]  # (function, apply, args, kwargs)


class Functions:
    """Sends this thread's `Function.apply` calls to a handler.

    Since PyTorch 2.14 an alias made earlier, like `relu = ReLU.apply`, goes straight to C. That
    code still looks up `forward`, so it is given one that makes the call again, properly. C then
    gives the results a history of its own, which `real` undoes wherever they are used.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._is_expected = False
        self._callers_grad_mode: bool | None = None  # set from an alias's entry to its forward
        self._real: dict[int, tuple[Tensor, Tensor]] = {}

    def real(self, tensor: Tensor) -> Tensor:
        return self._real[id(tensor)][1] if id(tensor) in self._real else tensor

    @contextmanager
    def intercepted(self, handle: Handle) -> Iterator[None]:
        owner, name = private.FUNCTION_APPLY
        patches = [Patch(owner, name, functools.partial(self._wrap_apply, handle))]
        if owner is Function:
            patches.append(Patch(type(Function), "__getattribute__", self._wrap_lookup))
        with ExitStack() as stack:
            for patch in patches:
                patch.apply()
                stack.callback(patch.undo)
            yield

    def _wrap_apply(self, handle: Handle, outer: Any) -> Any:
        def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
            inner = private.function_apply(outer, cls)
            if threading.get_ident() != self._thread:
                return call_theirs(inner, *args, **kwargs)
            return handle(cls, functools.partial(self._enter, inner), args, kwargs)

        return classmethod(apply)

    def _enter(self, apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._is_expected = True
        try:
            return call_theirs(apply, *args, **kwargs)
        finally:
            self._is_expected = False

    def _wrap_lookup(self, outer: Any) -> Any:
        def lookup(cls: type, name: str) -> Any:
            found = (outer or type.__getattribute__)(cls, name)
            if threading.get_ident() != self._thread:
                return found
            if name == private.FUNCTION_ENTRY and issubclass(cls, Function):
                self._callers_grad_mode = None if self._is_expected else torch.is_grad_enabled()
                self._is_expected = False
            elif name == "forward" and self._callers_grad_mode is not None:
                grad_mode, self._callers_grad_mode = self._callers_grad_mode, None
                return functools.partial(self._call_again, cls, grad_mode)
            return found

        return lookup

    def _call_again(self, function: Any, grad_mode: bool, /, *args: Any, **kwargs: Any) -> Any:
        takes_context = function.setup_context is Function.setup_context
        with torch.set_grad_enabled(grad_mode):
            result = function.apply(*args[takes_context:], **kwargs)
        return trees.replace(self._decoy, result)

    def _decoy(self, tensor: Tensor) -> Tensor:
        with private.unobserved():
            decoy = tensor.detach()
        self._real[id(decoy)] = (decoy, tensor)
        return decoy
