"""Below autograd: run every kernel at the chosen precision, with the same random draws."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradproof._torch import private_numeric, trees
from gradproof.numeric import floats
from gradproof.numeric.errors import Failed, call_theirs
from gradproof.numeric.rerun import foreign
from gradproof.numeric.rerun.copies import Copies
from gradproof.trace import optable

Draw = tuple[str, tuple[int, ...]]


@dataclass
class NativeRun:
    """What the function did when it ran as written, for other runs to imitate."""

    draws: dict[Draw, torch.dtype] = field(default_factory=dict)
    limits: dict[object, torch.finfo] = field(default_factory=dict)  # `finfo`, by call site
    reads_dtype: bool = False  # the user's own code does
    may_branch_on_dtype: bool = False  # the user's code or a library's reads a dtype
    has_custom_functions: bool = False
    coarsest: torch.dtype = torch.float64
    uses_tf32: bool = False  # a GPU may round float32 products to 11 bits
    is_compiled: bool = False  # some of it is, though this run was eager
    foreign: str = ""  # how it hands tensors to code that must get them in their own dtype
    casts: bool = False  # it names a dtype below float64
    exports: bool = False  # it hands floats to NumPy
    may_branch: bool = False  # it hands single values to Python, or selects by value
    used: set[int] = field(default_factory=set)  # the outside tensors whose values it read
    written: set[int] = field(default_factory=set)  # the inputs that it may have changed in place

    @property
    def bits(self) -> int:
        """The least precision that it is known to compute in."""
        return min(floats.bits(self.coarsest), 11 if self.uses_tf32 else 53)

    def met_foreign_code(self, how: str) -> None:
        self.foreign = self.foreign or how

    def met_compiled_code(self) -> None:
        self.is_compiled = True

    def saw(self, dtype: torch.dtype) -> None:
        if floats.bits(dtype) < floats.bits(self.coarsest):
            self.coarsest = dtype.to_real()


class Kernels(private_numeric.DispatchMode):
    """Promotes what the function mode can't see, and rounds each result to `bits` if given.

    With all 53 bits nothing needs rounding, but what float64 absorbed whole is made to show.
    """

    def __init__(self, copies: Copies, native_run: NativeRun, bits: int | None) -> None:
        super().__init__()
        self.copies, self.native_run, self.bits = copies, native_run, bits
        self.draws: list[Draw] = []

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = private_numeric.op_name(op).strip("_")
        if self.copies.dtype is None:
            self._take_note(op, name, args)
        if name == "lift_fresh":
            result = self.copies.imported(args[0])
        else:
            args, kwargs = trees.replace(self.copies.below_autograd, (args, kwargs))
            result = self._run(op, name, args, kwargs)
        for tensor in trees.tensors(result):
            self.copies.adopt(tensor)
            if self.copies.dtype is None:
                self.native_run.saw(tensor.dtype)
        return result

    def _take_note(self, op: Any, name: str, args: tuple[Any, ...]) -> None:
        if foreign.is_foreign_operator(op) and any(map(trees.is_float, trees.tensors(args))):
            self.native_run.met_foreign_code(f"it calls the operator {op.name()}")
        if name in optable.MAY_USE_TF32 and args[0].is_cuda and args[0].dtype == torch.float32:
            is_cudnn = name in ("convolution", "cudnn_rnn")  # where it is the default
            self.native_run.uses_tf32 |= is_cudnn or private_numeric.multiplies_in_tf32()

    def _run(self, op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in optable.TYPED_DRAWS:
            return self._draw(op, name, args, kwargs)
        if name == "native_dropout" and self.copies.dtype is not None:
            return self._dropout(op, *args)
        if self.copies.dtype is not None:
            if op is torch.ops.aten.view.dtype and trees.is_float(args[0]):
                raise Failed("it reads the bits of a floating-point number")
            args, kwargs = trees.replace(self._promote, (args, kwargs), Tensor | torch.dtype)
        result = call_theirs(op, *args, **kwargs)
        if name in optable.OTHER_DRAWS:
            drawn = next(trees.tensors(result))
            self.draws.append((name, tuple(drawn.shape)))
            self.native_run.draws.setdefault(self.draws[-1], drawn.dtype)
        if self.bits is None or getattr(op, "is_view", False):
            return result
        return self._rounded(op, args, kwargs, result)

    def _rounded(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if self.bits == floats.BITS[torch.float64]:
            return _unabsorbed(private_numeric.op_name(op).lstrip("_"), args, result)
        if written := list(trees.tensors(private_numeric.written_by(op, args, kwargs))):
            for tensor in written:
                if (shortened := self._shorten(tensor)) is not tensor:
                    tensor.copy_(shortened)
            return result
        return trees.replace(self._shorten, result)

    def _promote(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return floats.promote(value, self.copies.dtype)
        dtype = floats.promote(value.dtype, self.copies.dtype)
        return value if dtype == value.dtype else value.to(dtype)

    def _shorten(self, tensor: Tensor) -> Tensor:
        is_double = tensor.dtype.to_real() == torch.float64 and tensor.layout == torch.strided
        if not (self.bits and is_double and tensor.data_ptr()):
            return tensor
        if tensor.numel() <= floats.PIECE or not tensor.is_contiguous():
            return floats.shorten(tensor, self.bits)
        for piece in tensor.view(-1).split(floats.PIECE):  # in place, to save memory
            piece.copy_(floats.shorten(piece, self.bits))
        return tensor

    def _dropout(self, op: Any, x: Tensor, rate: float, is_training: bool | None) -> Any:
        """A GPU's fused dropout draws another mask for each dtype."""
        self.draws.append(draw := ("native_dropout", tuple(x.shape)))
        native = self.native_run.draws.get(draw, torch.float32)
        _, mask = call_theirs(op, x.to(native), rate, is_training)
        scale = 1.0 if is_training is False or rate == 1 else 1 / (1 - rate)
        return self._promote(x) * mask * scale, mask

    def _draw(self, op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Draw in the dtype that the function as written draws in, and promote the result."""
        given, in_place = list(trees.tensors(args)), private_numeric.op_name(op).endswith("_")
        if name == "normal" and given and not in_place:
            return self._normal(given, args, kwargs)
        size = given[0].shape if given else next(a for a in args if isinstance(a, list | tuple))
        draw = (name, tuple(size))
        self.draws.append((optable.SAME_STREAM.get(name, name), (*size, *_odd_strides(given))))
        if self.copies.dtype is None:
            result = call_theirs(op, *args, **kwargs)
            self.native_run.draws[draw] = next(
                filter(trees.is_float, (result, *given)), result
            ).dtype
            return result
        native = self.native_run.draws.get(draw, torch.float32)
        result = self.copies.imported(_drawn_in(native, op, args, kwargs))
        return args[0].copy_(result) if in_place else result

    def _normal(self, given: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Only the noise may be coarse, not the mean and spread."""
        mean, spread = (*args, 1.0)[:2]
        unit = given[0].new_empty(torch.broadcast_shapes(*(t.shape for t in given)))
        self._draw(torch.ops.aten.normal_.default, "normal", (unit,), kwargs)
        return unit * spread + mean


def _odd_strides(given: list[Tensor]) -> tuple[int, ...]:
    """Numbers are drawn in the order of memory, so another layout gets other noise."""
    return given[0].stride() if given and not given[0].is_contiguous() else ()


def _drawn_in(dtype: torch.dtype, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if dtype.is_floating_point or dtype.is_complex:
        is_factory = next(trees.tensors(args), None) is None
        args = trees.replace(lambda t: t.to(dtype) if trees.is_float(t) else t, args)
        if (is_factory or private_numeric.op_name(op).endswith("_like")) and "out" not in kwargs:
            kwargs = {**kwargs, "dtype": dtype}
    return call_theirs(op, *args, **kwargs)


def _unabsorbed(name: str, args: tuple[Any, ...], result: Any) -> Any:
    """`1 + 1e-20` is 1 at every precision that we have. Round it the other way instead."""
    if not isinstance(result, Tensor) or result.dtype != torch.float64 or result.is_sparse:
        return result
    if name in ("add", "sub", "rsub"):
        a, b = (torch.as_tensor(operand, dtype=result.dtype).abs() for operand in args[:2])
        is_lost = ((result.abs() == a) | (result.abs() == b)) & (a != 0) & (b != 0)
        is_lost &= (a > 4 * b) | (b > 4 * a)
    elif name in optable.SATURATING:
        is_lost = (result.abs() == 1) & (args[0] != 0)
    else:
        return result
    return result.where(~is_lost, result * (1 - 2 * floats.EPSILON))
