"""Small facts and tools about floating-point numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradproof._torch import private, trees

BITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 53}
EPSILON = 2.0 ** -BITS[torch.float64]

PIECE = 1 << 16  # so many elements stay in the processor's cache
_POOL = 100_003  # a prime, so that repeats never line up with the rows of a tensor


def bits(dtype: torch.dtype) -> int:
    """The number of significant bits. Integers and exotic types count as exact."""
    return BITS.get(dtype.to_real(), 53)


def promote(dtype: torch.dtype, target: torch.dtype | None) -> torch.dtype:
    if target is None or bits(dtype) >= bits(target):
        return dtype
    return target.to_complex() if dtype.is_complex else target


@functools.cache
def widest(device: torch.device) -> torch.dtype:
    """Float64, or float32 on a device that has none, such as a Mac's GPU."""
    try:
        with private.unobserved():
            return torch.empty(0, dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32


def precise(tensor: Tensor, *, copy: bool = False) -> Tensor:
    """In the widest dtype that its device has."""
    return tensor.to(widest(tensor.device), copy=copy)


def name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def shorten(tensor: Tensor, keep: int) -> Tensor:
    """Round float64 numbers to `keep` significant bits. Equal numbers stay equal."""
    if tensor.is_complex():
        return torch.complex(shorten(tensor.real, keep), shorten(tensor.imag, keep))
    unit = 1 << (53 - keep)
    rounded = (tensor.resolve_neg().view(torch.int64) + unit // 2).bitwise_and_(-unit)
    rounded = rounded.view(torch.float64)
    if keep <= BITS[torch.float32]:
        rounded.copy_(rounded.float())  # overflow and underflow, too
    return rounded if all_finite(tensor) else torch.where(tensor.isfinite(), rounded, tensor)


def is_round(tensor: Tensor) -> Tensor:
    """Where the numbers look chosen, like the 0 and 1 of a mask, and not computed."""
    return (tensor * 4).frac_().nan_to_num_(0.0) == 0


def is_mask(tensor: Tensor) -> bool:
    """Zeros and ones, or zeros and hugely negative numbers."""
    rest = tensor.detach()[tensor != 0]
    return 0 < rest.numel() < tensor.numel() and bool((rest == 1).all() or (rest <= -1e4).all())


def scramble(tensor: Tensor, seed: int) -> Tensor:
    """Random-looking numbers from -1 to 1 that depend on the values alone, so ties stay ties."""
    angles = torch.frexp(precise(tensor)).mantissa.abs_().mul_(987_654.321 + 1_234.5 * seed)
    return angles.add_(seed).sin_().masked_fill_(is_round(tensor), 0)


def nudge(tensor: Tensor, keep: int, seed: int) -> None:
    """Move numbers, in place, by as much as rounding them to `keep` bits might have."""
    values = trees.real(tensor)
    values.mul_(scramble(values, seed).sign_().mul_(2.0**-keep).add_(1))


def noise(like: Tensor, seed: int, size: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
    """Noise, shaped like a real tensor. No element is near zero, so none goes untested."""
    memory = torch.empty(like.shape, dtype=dtype or widest(like.device), device=like.device)
    return fill_with_noise(memory, seed, size)


def fill_with_noise(memory: Tensor, seed: int, size: float) -> Tensor:
    """A large tensor repeats it: a number for each weight would cost more than the model does."""
    generator, count = torch.Generator().manual_seed(seed), min(memory.numel(), _POOL)
    pool = torch.rand(count, generator=generator, dtype=memory.dtype, device="cpu")
    pool = (2 * pool - 1).to(memory.device)
    pool = (pool + pool.sign() / 2) * size
    for piece in memory.view(-1).split(_POOL):
        piece.copy_(pool[: len(piece)])
    return memory


def sample(tensor: Tensor) -> Tensor:
    """The absolute values of enough elements to judge a tensor's size by."""
    flat = tensor.detach().reshape(-1)
    return precise(flat[:: flat.numel() // _POOL | 1]).abs()


def typical(tensor: Tensor) -> float:
    """The usual size of a nonzero element, whatever the outliers; 0 if there is none."""
    sizes = sample(tensor)
    sizes = sizes[(sizes > 0) & (sizes < 1e30)]  # Anything larger stands for infinity.
    return float(sizes.median()) if sizes.numel() else 0.0


def largest(tensor: Tensor) -> float:
    """The largest finite absolute value; 0 if there is none."""
    if not tensor.numel():
        return 0.0
    found = float(tensor.norm(math.inf)) if tensor.is_floating_point() else math.nan  # no copy
    return found if math.isfinite(found) else float(tensor.abs().nan_to_num_(0.0, 0.0).max())


def wide(tensor: Tensor) -> Tensor:
    """In at least float32, where sums and differences of 16-bit numbers are exact enough."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def norm(tensor: Tensor) -> float:
    """The L2 norm of the elements that are finite and don't stand for infinity."""
    return float(wide(tensor).where(tensor.abs() < 1e30, 0).norm())


def dot(a: Tensor, b: Tensor) -> float:
    return float(torch.dot(a.reshape(-1), b.reshape(-1)))


def project(pairs: Iterable[tuple[Tensor | None, Tensor]]) -> tuple[float, float]:
    """The sum of gradient times move, and the norm of its terms."""
    total = squares = 0.0
    for gradient, move in pairs:
        if gradient is not None:
            pieces = (tensor.reshape(-1).split(PIECE) for tensor in (gradient, move))
            for slopes, moves in zip(*pieces, strict=True):
                terms = precise(slopes) * moves
                total += float(terms.sum())
                squares += dot(terms, terms)
    return total, math.sqrt(squares)


def same_shapes(a: Mapping[Any, Tensor], b: Mapping[Any, Tensor]) -> bool:
    return a.keys() == b.keys() and all(a[key].shape == b[key].shape for key in a)


def resemble(a: Mapping[Any, Tensor], b: Mapping[Any, Tensor]) -> bool:
    """Have they the same shapes, and are they finite in the same places?"""
    return same_shapes(a, b) and all(torch.equal(a[k].isfinite(), b[k].isfinite()) for k in a)


def difference(a: Tensor, b: Tensor) -> Tensor:
    """`a - b`, and 0 wherever either is not finite."""
    return (a - b).nan_to_num_(0.0, 0.0, 0.0)


def oddities(tensor: Tensor) -> Tensor:
    """0 for a finite element, and a different number for each kind that isn't."""
    return tensor.isnan().byte() * 3 + tensor.isposinf().byte() * 2 + tensor.isneginf()


def all_finite(tensor: Tensor) -> bool:
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())  # The sum is far quicker.


def non_finite(tensor: Tensor) -> str:
    """Such as "is non-finite (2 NaN, 1 inf; the first at [0, 3])"."""
    counts = {"NaN": int(tensor.isnan().sum()), "inf": int(tensor.isinf().sum())}
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    first = (~tensor.isfinite()).nonzero()[0].tolist()
    return f"is non-finite ({kinds}{f'; the first at {first}' if first else ''})"
