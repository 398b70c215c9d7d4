"""Above autograd: hand each torch call the copies, and show it to the run's observers."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from gradproof._torch import operations, private, private_numeric, trees
from gradproof.numeric import floats
from gradproof.numeric.errors import Inconclusive, call_theirs
from gradproof.numeric.rerun import finfo
from gradproof.numeric.rerun.copies import Copies
from gradproof.numeric.rerun.custom_functions import Functions
from gradproof.numeric.rerun.dispatch_mode import NativeRun
from gradproof.numeric.rerun.snapshot import State
from gradproof.source import files
from gradproof.source.frames import Sites, frames
from gradproof.source.sites import Instruction
from gradproof.trace import optable
from gradproof.trace.records import CutKind

_SITES = Sites()
# PyTorch's files that only pass a call on, and so are never the line to show.
_MACHINERY = (torch.autograd.function.__file__, private.FOLDER + "_library", contextlib.__file__)
_COMPUTES_NOTHING = optable.METADATA_ONLY | optable.RESHAPES

PathEntry = tuple[Instruction, str, tuple[str, ...]]  # a call's line, operation and constants


@dataclass(frozen=True)
class Call:
    """A call of a torch function, a tensor method or attribute, or a custom `Function`."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    custom: Any = None  # the `Function` subclass, if it is one
    through: Callable[..., Any] = call_theirs  # is given the function and the arguments

    def __call__(self) -> Any:
        return self.through(self.function, *self.args, **self.kwargs)

    @property
    def op(self) -> str:
        """Its name in the table of operations."""
        return optable.FUNCTION if self.custom else _describe(self.function).name

    @property
    def escapes(self) -> bool:
        """Does it hand floating-point values to Python or NumPy?"""
        kind = optable.ESCAPES.get(self.op)
        return kind not in (None, CutKind.DISCRETE) and self.op != "format"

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


_describe = functools.lru_cache(maxsize=4096)(operations.describe)

Proceed = Callable[[Call], Any]
Observer = Callable[[Call, Proceed], Any]  # returns the call's result, usually `proceed(call)`


def is_live(tensor: Tensor) -> bool:
    return any(layer.requires_grad for layer in private.layers(tensor))


def enter(fn: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Call the user's function. To `site`, the frames further out are those of our caller."""
    return call_theirs(fn, *inputs)


def site() -> Instruction:
    """The user's innermost line; failing that a library's, torch's own, or the call to us."""
    return user_and_library_lines()[0]


def user_and_library_lines() -> tuple[Instruction, ...]:
    """`site()`, followed by a library's line if the user's line only calls that library."""
    found = _SITES.deep()
    library = [line for line in found.library if not line.file.startswith(_MACHINERY)]
    others = [line for line in library if not line.file.startswith(private.FOLDER)]
    inside = itertools.takewhile(lambda f: f.f_code is not enter.__code__, frames(sys._getframe()))
    if any(map(_SITES.is_user, inside)):
        return found.instruction, *others[:1]
    return ((others or library or [found.instruction])[0],)


class Calls(TorchFunctionMode):
    """Substitutes copies, and raises hard-coded dtypes to the run's precision."""

    def __init__(self, copies: Copies, native_run: NativeRun, state: State) -> None:
        super().__init__()
        self.copies, self.native_run, self.state = copies, native_run, state
        self.observers: Sequence[Observer] = ()
        self.ran_backward = False
        self.path: set[PathEntry] = set()
        self._functions = Functions()
        self._custom_depth = 0
        numpy = sys.modules.get("numpy")
        self._kinds = (Tensor, torch.dtype, torch.Generator, *([numpy.float32] if numpy else []))

    @contextlib.contextmanager
    def active(self, observers: Sequence[Observer] = ()) -> Iterator[None]:
        self.observers = observers
        default = torch.get_default_dtype()
        epsilons = finfo.as_written(self.native_run.limits, record=self.copies.dtype is None)
        torch.set_default_dtype(floats.promote(default, self.copies.dtype))
        try:
            with epsilons, self._functions.intercepted(self._apply), self:
                yield
        finally:
            torch.set_default_dtype(default)

    def stand_in(self, tensor: Tensor) -> Tensor:
        return self.copies.of(self._functions.real(tensor))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", name)
        if private_numeric.is_higher_order(func):
            return self._branch(name, *args)
        call = Call(name, func, *trees.replace(self._substitute, (args, kwargs or {}), self._kinds))
        self.ran_backward |= name == "backward"
        if self.copies.dtype is None or self.native_run.may_branch_on_dtype:
            self._take_note(call, _SITES.instruction(_SITES.caller(sys._getframe(1))))
        result = self._observe(self._adapt(call))
        if call.escapes or result is None or next(trees.tensors(result), None) is not None:
            self._note_use(call)
        return result

    def _take_note(self, call: Call, caller: Instruction) -> None:
        """Remember what bears on whether this function can be run in another dtype."""
        run, op = self.native_run, call.op
        if op not in _COMPUTES_NOTHING:
            given = (*call.args, *call.kwargs.values())
            constants = tuple(repr(item) for item in given if isinstance(item, str | int | float))
            self.path.add((caller, op, constants))
        if self.copies.dtype is not None or caller.file.startswith(private.FOLDER):
            return
        run.may_branch_on_dtype |= op == "dtype"
        run.reads_dtype |= op == "dtype" and not files.is_library(caller.file)
        run.may_branch |= optable.ESCAPES.get(op) not in (None, CutKind.NUMPY)
        run.may_branch |= op in optable.SELECTS_BY_VALUE or _indexes_by_mask(call)
        run.casts |= op in optable.NARROWING_CASTS or _names_a_narrow_dtype(call)
        self._note_foreign_code(call)

    def _note_foreign_code(self, call: Call) -> None:
        run, op = self.native_run, call.op
        if op in optable.RAW_MEMORY and trees.is_float(call.args[0]):
            run.met_foreign_code("it takes the address of a tensor's memory")
        elif optable.ESCAPES.get(op) is CutKind.NUMPY and trees.is_float(call.args[0]):
            run.exports = True
            if run.casts or self._custom_depth or private.in_backward():
                run.met_foreign_code("it computes outside PyTorch, on NumPy arrays")

    def _branch(self, name: str, *args: Any) -> Any:
        """Operators that trace code can't see the copies, but `cond` is just an `if`."""
        if name != "cond":
            raise Inconclusive(f"{name} traces its own code, so it can't be re-run in float64")
        condition, if_true, if_false, operands = args
        with self:
            return call_theirs(if_true if condition else if_false, *operands)

    def _apply(self, function: Any, apply: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = trees.replace(self.stand_in, (args, kwargs))
        if function is CheckpointFunction and any(map(is_live, trees.tensors(args))):
            # It only saves memory, and would refuse `autograd.grad`.
            return call_theirs(args[0], *args[2:])
        self.native_run.has_custom_functions = True
        for tensor in trees.tensors((args, kwargs)):  # It may read them out of our sight.
            self.copies.use(tensor)
        self._custom_depth += 1
        try:
            return self._observe(Call(function.__name__, apply, args, kwargs, function))
        finally:
            self._custom_depth -= 1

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
        if call.name in optable.NARROWING_CASTS and self.copies.dtype is not None:
            return Call("to", Tensor.to, (call.args[0], self.copies.dtype), call.kwargs)
        if call.name in ("numpy", "__array__"):  # We may have asked for a gradient ourselves.
            return replace(call, through=_detached)
        if call.name == "requires_grad" and call.args[1:]:
            return Call("requires_grad_", Tensor.requires_grad_, call.args, {})
        if call.name == "rms_norm" and call.argument(3, "eps") is None:
            dtype = torch.promote_types(call.argument(0, "input").dtype, torch.float32)
            return call.with_argument(3, "eps", torch.finfo(dtype).eps)
        if _drops_out_in_cudnn(call):
            return replace(call, through=_without_cudnn)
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
        if call.name in optable.TEMPLATES:
            given = given[1:]
        for tensor in given[:1] if call.name in optable.FIRST_ONLY else given:
            self.copies.use(private.layers(tensor)[-1])


def _step(observer: Observer, proceed: Proceed, call: Call) -> Any:
    return observer(call, proceed)


def _detached(method: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return call_theirs(method, tensor.detach(), *args, **kwargs)


def _names_a_narrow_dtype(call: Call) -> bool:
    given = (*call.args, *call.kwargs.values())
    return any(isinstance(item, torch.dtype) and floats.bits(item) < 53 for item in given)


def _indexes_by_mask(call: Call) -> bool:
    return call.op == "getitem" and any(t.dtype == torch.bool for t in call.tensors[1:])


def _drops_out_in_cudnn(call: Call) -> bool:
    if call.name not in optable.RECURRENT or not call.args[0].is_cuda:
        return False
    return any(isinstance(argument, float) and argument > 0 for argument in call.args)


def _without_cudnn(function: Any, *args: Any, **kwargs: Any) -> Any:
    """cuDNN keeps a random state of its own for dropout, which no run can repeat."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        return call_theirs(function, *args, **kwargs)
    finally:
        torch.backends.cudnn.enabled = was_enabled
