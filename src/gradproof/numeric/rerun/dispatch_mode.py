"""Below autograd: run every kernel at the chosen precision, with the same random draws."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradproof._torch import private, trees
from gradproof.numeric import floats
from gradproof.numeric.rerun.copies import Copies

# What these draw from a given seed depends on the dtype.
_DRAWS = {
    *("rand", "randn", "rand_like", "randn_like", "normal", "normal_", "uniform", "uniform_"),
    *("bernoulli", "bernoulli_", "exponential_", "cauchy_", "log_normal_", "geometric_"),
    *("multinomial", "poisson", "random_", "randint", "randint_like", "binomial"),
}
_STREAMS = {  # Different spellings that take the same numbers from a seed.
    **dict.fromkeys(["rand_like", "uniform", "uniform_"], "rand"),
    **dict.fromkeys(["randn_like", "normal", "normal_"], "randn"),
}
_OTHER_DRAWS = {
    "randperm",
    "native_dropout",
    "rrelu_with_noise",
    "_standard_gamma",
    "_sample_dirichlet",
}

_SATURATING = {"sigmoid", "tanh", "exp", "cos", "cosh", "erf", "_softmax"}

Draw = tuple[str, tuple[int, ...]]


@dataclass
class NativeRun:
    """What the function did when it ran as written, for other runs to imitate."""

    draws: dict[Draw, torch.dtype] = field(default_factory=dict)
    limits: dict[object, torch.finfo] = field(default_factory=dict)  # `finfo`, by call site
    reads_dtype: bool = False  # so it may take another path in float64
    has_custom_functions: bool = False
    coarsest: torch.dtype = torch.float64

    def saw(self, dtype: torch.dtype) -> None:
        if floats.bits(dtype) < floats.bits(self.coarsest):
            self.coarsest = dtype.to_real()


class Kernels(private.DispatchMode):
    """Promotes what the function mode can't see, and rounds each result to `bits` if given.

    With all 53 bits nothing needs rounding, but what float64 absorbed whole is made to show.
    """

    def __init__(self, copies: Copies, native_run: NativeRun, bits: int | None) -> None:
        super().__init__()
        self.copies, self.native_run, self.bits = copies, native_run, bits
        self.draws: list[Draw] = []

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = private.op_name(op)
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

    def _run(self, op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in _DRAWS:
            return self._draw(op, name, args, kwargs)
        if self.copies.dtype is not None:
            if op is torch.ops.aten.view.dtype and trees.is_float(args[0]):
                raise TypeError("it reads the bits of a floating-point number")
            args, kwargs = trees.replace(self._promote, (args, kwargs), Tensor | torch.dtype)
        result = op(*args, **kwargs)
        if name in _OTHER_DRAWS:
            drawn = next(trees.tensors(result))
            self.draws.append((name, tuple(drawn.shape)))
            self.native_run.draws.setdefault(self.draws[-1], drawn.dtype)
        if self.bits is None or getattr(op, "is_view", False):
            return result
        if self.bits == floats.BITS[torch.float64]:
            return _unabsorbed(name, args, result)
        if written := list(trees.tensors(private.written_by(op, args, kwargs))):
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
        return floats.shorten(tensor, self.bits) if self.bits and is_double else tensor

    def _draw(self, op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Draw in the dtype that the function as written draws in, and promote the result."""
        given = list(trees.tensors(args))
        if name == "normal" and given:  # Only the noise may be coarse, not the mean and spread.
            mean, spread = (*args, 1.0)[:2]
            unit = given[0].new_empty(torch.broadcast_shapes(*(t.shape for t in given)))
            self._draw(torch.ops.aten.normal_.default, "normal_", (unit,), kwargs)
            return unit * spread + mean
        size = given[0].shape if given else next(a for a in args if isinstance(a, list | tuple))
        draw = (name, tuple(size))
        layout = given[0].stride() if given and not given[0].is_contiguous() else ()
        self.draws.append((_STREAMS.get(name, name), (*size, *layout)))
        if self.copies.dtype is None:
            result = op(*args, **kwargs)
            kinds = [t.dtype for t in (result, *given) if trees.is_float(t)]
            self.native_run.draws[draw] = kinds[0] if kinds else result.dtype
            return result

        native = self.native_run.draws.get(draw, torch.float32)
        coarse = args
        if native.is_floating_point or native.is_complex:
            coarse = trees.replace(lambda t: t.to(native) if trees.is_float(t) else t, args)
            if (not given or name.endswith("_like")) and "out" not in kwargs:
                kwargs = {**kwargs, "dtype": native}
        result = op(*coarse, **kwargs)
        result = self.copies.imported(result)
        return args[0].copy_(result) if name.endswith("_") else result


def _unabsorbed(name: str, args: tuple[Any, ...], result: Any) -> Any:
    """`1 + 1e-20` is 1 at every precision that we have. Round it the other way instead."""
    if not isinstance(result, Tensor) or result.dtype != torch.float64 or result.is_sparse:
        return result
    if name in ("add", "sub", "rsub"):
        a, b = (torch.as_tensor(operand, dtype=result.dtype).abs() for operand in args[:2])
        is_lost = ((result.abs() == a) | (result.abs() == b)) & (a != 0) & (b != 0)
        is_lost &= (a > 4 * b) | (b > 4 * a)
    elif name in _SATURATING:
        is_lost = (result.abs() == 1) & (args[0] != 0)
    else:
        return result
    return result.where(~is_lost, result * (1 - 2 * floats.EPSILON))
