"""Above autograd: hand each torch call the copies, and show it to the run's observers."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from gradproof._torch import private, trees
from gradproof.numeric import floats
from gradproof.numeric.errors import Inconclusive
from gradproof.numeric.rerun import finfo
from gradproof.numeric.rerun.copies import Copies
from gradproof.numeric.rerun.custom_functions import Functions
from gradproof.numeric.rerun.dispatch_mode import NativeRun
from gradproof.numeric.rerun.snapshot import State
from gradproof.source.files import PACKAGE, is_library

Site = tuple[CodeType, int]  # an instruction; `source.locate` turns it into a span

ESCAPES = {"item", "tolist", "numpy", "__array__", "__float__", "__complex__"}
_CASTS = {"float", "half", "bfloat16"}
_TAKES_ONLY_THE_FORM = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PLUMBING = (
    PACKAGE,
    contextlib.__file__,
    torch.overrides.__file__,
    torch.autograd.function.__file__,
)


@dataclass(frozen=True)
class Call:
    """A call of a torch function, a tensor method or attribute, or a custom `Function`."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    custom: Any = None  # the `Function` subclass, if it is one

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def tensors(self) -> list[Tensor]:
        return list(trees.tensors((self.args, self.kwargs)))

    @property
    def written(self) -> list[Tensor]:
        """The arguments that the call changes in place."""
        name = self.name
        in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        operator = name.startswith("__i") and name not in ("__int__", "__index__", "__invert__")
        if in_place or operator or name == "__setitem__" or self.kwargs.get("inplace"):
            return list(trees.tensors(self.args[:1] or self.kwargs))
        return list(trees.tensors(self.kwargs.get("out")))

    def argument(self, place: int, name: str, default: Any = None) -> Any:
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)

    def with_argument(self, place: int, name: str, value: Any) -> Call:
        if place < len(self.args):
            return replace(self, args=(*self.args[:place], value, *self.args[place + 1 :]))
        return replace(self, kwargs={**self.kwargs, name: value})


Proceed = Callable[[Call], Any]
Observer = Callable[[Call, Proceed], Any]  # returns the call's result, usually `proceed(call)`


def is_live(tensor: Tensor) -> bool:
    return any(layer.requires_grad for layer in private.layers(tensor))


def enter(fn: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Call the user's function. `site` looks no further out than this frame."""
    return fn(*inputs)


def site() -> Site:
    """The user's innermost line; failing that a library's, torch's own, or the call to us."""
    inside: list[Site] = []
    outside: list[Site] = []
    frames = inside
    frame: FrameType | None = sys._getframe(1)
    while frame and not outside:
        if frame.f_code is enter.__code__:
            frames = outside
        elif not frame.f_code.co_filename.startswith(_PLUMBING):
            frames.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    own = [found for found in inside if not is_library(found[0].co_filename)]
    others = [found for found in inside if not found[0].co_filename.startswith(_TORCH)]
    return (own or others or inside or outside)[0]


class Calls(TorchFunctionMode):
    """Substitutes copies, and raises hard-coded dtypes to the run's precision."""

    def __init__(self, copies: Copies, native_run: NativeRun, state: State) -> None:
        super().__init__()
        self.copies, self.native_run, self.state = copies, native_run, state
        self.observers: Sequence[Observer] = ()
        self._functions = Functions(self._apply)
        numpy = sys.modules.get("numpy")
        self._kinds = (Tensor, torch.dtype, torch.Generator, *([numpy.float32] if numpy else []))

    @contextlib.contextmanager
    def active(self, observers: Sequence[Observer] = ()) -> Iterator[None]:
        self.observers = observers
        default = torch.get_default_dtype()
        epsilons = finfo.as_written(self.native_run.limits, record=self.copies.dtype is None)
        torch.set_default_dtype(floats.promote(default, self.copies.dtype))
        try:
            with epsilons, self._functions.intercepted(), self:
                yield
        finally:
            torch.set_default_dtype(default)

    def stand_in(self, tensor: Tensor) -> Tensor:
        return self.copies.of(self._functions.real(tensor))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", name)
        if private.is_higher_order(func):
            return self._branch(name, *args)
        if name == "dtype" and not is_library(sys._getframe(1).f_code.co_filename):
            self.native_run.reads_dtype = True
        call = Call(name, func, *trees.replace(self._substitute, (args, kwargs or {}), self._kinds))
        result = self._observe(self._adapt(call))
        if name in ESCAPES or result is None or next(trees.tensors(result), None) is not None:
            self._note_use(call)
        return result

    def _branch(self, name: str, *args: Any) -> Any:
        """Operators that trace code can't see the copies, but `cond` is just an `if`."""
        if name != "cond":
            raise Inconclusive(f"{name} traces its own code, so it can't be re-run in float64")
        condition, if_true, if_false, operands = args
        with self:
            return (if_true if condition else if_false)(*operands)

    def _apply(self, function: Any, apply: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = trees.replace(self.stand_in, (args, kwargs))
        if function is CheckpointFunction and any(map(is_live, trees.tensors(args))):
            return args[0](*args[2:])  # It only saves memory, and would refuse `autograd.grad`.
        self.native_run.has_custom_functions = True
        return self._observe(Call(function.__name__, apply, args, kwargs, function))

    def _substitute(self, value: Any) -> Any:
        if isinstance(value, torch.Generator):
            self.state.include(value)
            return value
        if isinstance(value, torch.dtype):
            return floats.promote(value, self.copies.dtype)
        if isinstance(value, Tensor):
            return self.stand_in(value)
        with private.unobserved():
            return self.copies.imported(torch.tensor(value, dtype=torch.float32)).item()

    def _adapt(self, call: Call) -> Call:
        """Keep the meaning of calls that would notice the copies."""
        first = call.args[0] if call.args else None
        if call.name in _CASTS and self.copies.dtype is not None:
            return Call("to", Tensor.to, (first, self.copies.dtype), call.kwargs)
        if call.name in ("numpy", "__array__"):  # We may have asked for a gradient ourselves.
            return replace(call, function=functools.partial(_detached, call.function))
        if call.name == "requires_grad" and call.args[1:]:
            return Call("requires_grad_", Tensor.requires_grad_, call.args, {})
        if call.name == "rms_norm" and call.argument(3, "eps") is None:
            dtype = torch.promote_types(call.argument(0, "input").dtype, torch.float32)
            return call.with_argument(3, "eps", torch.finfo(dtype).eps)
        return call

    def _observe(self, call: Call) -> Any:
        observers, self.observers = self.observers, ()  # A custom Function is a single call.
        proceed: Proceed = Call.__call__
        for observer in reversed(observers):
            proceed = functools.partial(_step, observer, proceed)
        try:
            return proceed(call)
        finally:
            self.observers = observers

    def _note_use(self, call: Call) -> None:
        given = call.tensors
        if call.name.endswith("_like") or call.name.startswith("new_"):
            given = given[1:]
        for tensor in given[:1] if call.name in _TAKES_ONLY_THE_FORM else given:
            self.copies.use(tensor)


def _step(observer: Observer, proceed: Proceed, call: Call) -> Any:
    return observer(call, proceed)


def _detached(method: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return method(tensor.detach(), *args, **kwargs)
