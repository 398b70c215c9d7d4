"""Statistics of tensors. They are tensors on the same device, for `readings` to bring home."""

from __future__ import annotations

import ctypes
import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from gradproof._torch import private, readings
from gradproof.trace.ledger import UNREADABLE

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_USUAL = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.float64})
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
LARGEST_CHECKSUM = 1 << 22  # elements
_SAMPLE = 509  # elements


def plain(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor's numbers as a dense, real tensor outside autograd; None if there are none."""
    if type(tensor) in _PLAIN_TYPES and tensor.dtype in _USUAL and tensor.layout is torch.strided:
        if not (tensor.is_nested or tensor.is_meta):  # the short way, for nearly every tensor
            usable = _has_numbers(tensor)
            return (tensor.detach() if tensor.requires_grad else tensor) if usable else None
    if type(tensor) not in _PLAIN_TYPES:
        tensor = private.local_shard(tensor)
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.layout is not torch.strided or tensor.is_nested:
        if tensor.is_mkldnn:
            return None
        tensor = private.sparse_values(tensor)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    usable = tensor.is_floating_point() and tensor.element_size() > 1 and not tensor.is_meta
    return tensor if usable and _has_numbers(tensor) else None


def _has_numbers(tensor: torch.Tensor) -> bool:
    """Offloading frees a storage and keeps the shape; to read that is a segmentation fault."""
    return bool(tensor.numel() and private.has_storage(tensor) and private.storage_bytes(tensor))


def extremes(tensor: torch.Tensor) -> tuple[Any, Any]:
    """(lowest, highest), both NaN if any element is. One pass tells zero, NaN and inf apart.

    Both are None if the tensor can't be read.
    """
    values = plain(tensor)
    try:
        if values is None:
            return None, None
        # Over all axes, `aminmax` would first copy a tensor that is not contiguous.
        return values.aminmax() if values.is_contiguous() else (values.amin(), values.amax())
    except RuntimeError:  # a batched or otherwise virtual tensor
        return None, None


def number(loss: torch.Tensor) -> Any:
    """The one element of a loss; None if it has several, or can't be read."""
    values = plain(loss) if loss.numel() == 1 and not private.is_being_traced() else None
    if values is None or values.numel() != 1:
        return None
    return values.item() if values.is_cpu else values.reshape(())


def is_lost(losses: Sequence[float | None], accumulates: bool) -> bool:
    """Is a loss NaN, or inf? An infinite value in `autograd.grad` is how samplers say "never"."""
    known = [loss for loss in losses if loss is not None]
    return any(math.isnan(loss) or (accumulates and math.isinf(loss)) for loss in known)


def is_finite(pair: Sequence[float]) -> bool:
    return math.isfinite(pair[0]) and math.isfinite(pair[1])


def norms(tensors: Sequence[torch.Tensor | None]) -> list[Any]:
    """Each tensor's norm; None for one that is absent, and `UNREADABLE` for one that is odd."""
    found: list[Any] = [None] * len(tensors)
    wide: dict[int, torch.Tensor] = {}
    narrow: dict[int, torch.Tensor] = {}  # their norms would overflow, or hide small changes
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            values = plain(tensor)
            if values is None:
                found[index] = UNREADABLE
            else:
                (wide if values.element_size() > 2 else narrow)[index] = values
    for alike, dtype in ((wide, None), (narrow, torch.float32)):
        for index, norm in zip(alike, private.norms(list(alike.values()), dtype), strict=True):
            found[index] = norm
    if wide and all(values.is_cpu for values in wide.values()):
        for index, norm in zip(wide, torch.stack([found[n] for n in wide]).tolist(), strict=True):
            if norm == math.inf:  # the squares of finite numbers above 1e19 overflow
                norm = torch.linalg.vector_norm(wide[index], dtype=torch.float64).item()
            found[index] = norm
    return found


def digest(tensor: torch.Tensor) -> torch.Tensor | None:
    """A number that the smallest change of the tensor changes, even two that are opposite."""
    values = plain(tensor)
    if values is None:
        return None
    integers = values.view(_INTEGERS[values.element_size()])
    parts = integers.reshape(-1).split(LARGEST_CHECKSUM)  # so that little memory is needed
    return functools.reduce(torch.add, map(_hashed, parts))


def _hashed(integers: torch.Tensor) -> torch.Tensor:
    mixed = integers >> 1 + 4 * integers.element_size()  # brings the sign and exponent into play
    return mixed.add_(integers).mul_(integers).add_(integers).sum(dtype=integers.dtype)


def fingerprints(tensors: Sequence[torch.Tensor]) -> list[int | None]:
    """Their digests, at the price of a wait for the device."""
    return readings.now([digest(tensor) for tensor in tensors])


def sample(tensor: torch.Tensor) -> torch.Tensor | None:
    """A copy of some elements, spread evenly; the same ones for all tensors of one shape."""
    values = plain(tensor)
    if values is None or tensor.layout is not torch.strided:
        return None
    stride = values.numel() // _SAMPLE | 1  # odd, so that it does not stay in one column
    return values.reshape(-1)[::stride].clone()


def projection(tensor: torch.Tensor) -> torch.Tensor | None:
    """A sum over `sample`, with uneven signs. It moves by about the norm of a change."""
    some = sample(tensor)
    if some is None:
        return None
    signs = torch.arange(1, len(some) + 1, device=some.device, dtype=torch.float32).square().sin()
    return (some.float() * signs).sum() * math.sqrt(2 * tensor.numel() / len(some))


def relative_difference(expected: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    expected = expected.float()
    return torch.dist(got.float(), expected) / expected.square().sum().sqrt().clamp_min(1e-30)


def checksum(tensor: torch.Tensor) -> int | None:
    """Depends on every byte and on their order. None off the CPU, and for very large tensors."""
    readable = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    if not readable or type(tensor) not in _PLAIN_TYPES or tensor.numel() > LARGEST_CHECKSUM:
        return None
    if not _has_numbers(tensor):
        return None
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    return zlib.crc32((ctypes.c_char * copy.nbytes).from_address(copy.data_ptr()))


def where_not_finite(tensor: torch.Tensor, result: torch.Tensor) -> tuple[float, ...]:
    """A few elements of `tensor`, from the places at which `result` is NaN or inf."""
    values, results = plain(tensor), plain(result)
    if values is None or results is None or values.shape != results.shape:
        return ()
    return tuple(values[~results.isfinite()][:3].tolist())
