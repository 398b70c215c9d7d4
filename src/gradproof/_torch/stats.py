"""Statistics of tensors. Off the CPU they stay on the device until they are gathered together."""

from __future__ import annotations

import ctypes
import math
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from gradproof._torch import private

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_USUAL = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.float64})
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
LARGEST_CHECKSUM = 1 << 22  # elements


def reads_are_free(tensor: torch.Tensor) -> bool:
    """Can a number be read from it without waiting for a device?"""
    return tensor.is_cpu


def plain(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor's numbers as a dense, real tensor outside autograd; None if there are none."""
    if type(tensor) is torch.Tensor and tensor.dtype in _USUAL and tensor.layout is torch.strided:
        if not (tensor.is_nested or tensor.is_meta):  # the short way, for nearly every tensor
            usable = tensor.numel() and private.has_storage(tensor)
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
    return tensor if usable and tensor.numel() and private.has_storage(tensor) else None


def extremes(tensor: torch.Tensor) -> Any:
    """(lowest, highest), both NaN if any element is. One pass tells zero, NaN and inf apart."""
    values = plain(tensor)
    if values is None:
        return None
    try:
        low, high = values.aminmax()
        return (low.item(), high.item()) if reads_are_free(values) else (low, high)
    except RuntimeError:  # a batched or otherwise virtual tensor
        return None


def is_finite(pair: Sequence[float]) -> bool:
    return math.isfinite(pair[0]) and math.isfinite(pair[1])


def gather(numbers: Sequence[Any]) -> list[Any]:
    """The same list with every tensor read out, at the price of one wait per device and type."""
    read = list(numbers)
    groups: dict[Any, list[int]] = {}
    for index, number in enumerate(read):
        if type(number) is torch.Tensor:
            groups.setdefault((number.device, number.dtype), []).append(index)
    for indices in groups.values():
        values = torch.stack([read[index] for index in indices]).tolist()
        for index, value in zip(indices, values, strict=True):
            read[index] = value
    return read


def gather_pairs(pairs: Sequence[Any]) -> list[tuple[float, float]]:
    flat = gather([number for pair in pairs for number in pair])
    return list(zip(flat[::2], flat[1::2], strict=True))


def norms(tensors: Sequence[torch.Tensor | None]) -> list[float | None]:
    """Each tensor's norm; None for a tensor that is absent or can't be read."""
    readable = {
        i: v for i, t in enumerate(tensors) if t is not None and (v := plain(t)) is not None
    }
    found: list[float | None] = [None] * len(tensors)
    rough = gather(private.norms(list(readable.values()))) if readable else []
    for (index, values), norm in zip(readable.items(), rough, strict=True):
        # The squares may have overflowed where the values did not.
        found[index] = values.cpu().double().norm().item() if math.isinf(norm) else norm
    return found


def fingerprints(tensors: Sequence[torch.Tensor]) -> list[int | None]:
    """The sum of each tensor's bits, which the smallest update changes."""
    sums: list[torch.Tensor | None] = []
    for tensor in tensors:
        values = plain(tensor)
        if values is None:
            sums.append(None)
        else:
            integers = values.view(_INTEGERS[values.element_size()])
            sums.append(integers.sum(dtype=integers.dtype))
    return gather(sums)


def checksum(tensor: torch.Tensor) -> int | None:
    """Depends on every byte and on their order. None off the CPU, and for very large tensors."""
    readable = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    if not readable or type(tensor) not in _PLAIN_TYPES or tensor.numel() > LARGEST_CHECKSUM:
        return None
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    return zlib.crc32((ctypes.c_char * copy.nbytes).from_address(copy.data_ptr()))


def where_not_finite(tensor: torch.Tensor, result: torch.Tensor) -> tuple[float, ...]:
    """A few elements of `tensor`, from the places at which `result` is NaN or inf."""
    values, results = plain(tensor), plain(result)
    if values is None or results is None or values.shape != results.shape:
        return ()
    return tuple(values[~results.isfinite()][:3].tolist())
