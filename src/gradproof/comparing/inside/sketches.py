"""Reading and changing the numbers of a tensor, a chunk at a time."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from gradproof._torch import private, stats
from gradproof.comparing.records import Sketch, Totals

_SUMS = 13  # a prime, so that a row or a column of a matrix is spread over all of them
_SAMPLES = 32
_ROWS = 1 << 13
_CHUNK = _SUMS * _ROWS
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def numbers(tensor: Tensor | None) -> Tensor | None:
    """All its floats, dense and real; None if it has none. Every rank must ask for a DTensor's."""
    if tensor is None or torch.nn.parameter.is_lazy(tensor):
        return None
    if private.local_shard(tensor) is not tensor:
        tensor = tensor.full_tensor()  # type: ignore[attr-defined]
    return stats.plain(tensor.to_dense() if tensor.is_sparse else tensor)


@functools.cache
def positions(count: int) -> list[int]:
    """Where a tensor of `count` elements is sampled: evenly, and in no fixed column."""
    return [int(index * _GOLDEN_RATIO % 1 * count) for index in range(_SAMPLES)]


@functools.cache
def _signs() -> Tensor:
    """They come from a formula, since a saved recording has to outlast PyTorch's generators."""
    return torch.arange(1, _CHUNK + 1, dtype=torch.float64, device="cpu").square().sin().sign()


def sketch(values: Tensor) -> Sketch:
    flat = values.reshape(-1)
    sums, bits = torch.zeros(_SUMS, dtype=torch.float64, device="cpu"), 0
    for index, chunk in enumerate(flat.split(_CHUNK)):
        bits += int(chunk.view(_INTEGERS[chunk.element_size()]).sum(dtype=torch.int32))
        wide = chunk.to("cpu", torch.float64)
        if missing := -len(wide) % _SUMS:
            wide = torch.nn.functional.pad(wide, (0, missing))
        rows = wide.view(-1, _SUMS)
        sums += _signs()[index % _CHUNK :].narrow(0, 0, len(rows)) @ rows
    return Sketch(sums.tolist(), flat[positions(len(flat))].tolist(), bits % 2**32)


def row_sums(tensor: Tensor) -> Tensor | None:
    """For each vector along the last axis, the four numbers of `Totals`.

    Integers count too. NaN and the infinities of masks count as zero.
    """
    is_float = tensor.is_floating_point() or tensor.is_complex()
    values = stats.plain(tensor if is_float or tensor.is_quantized else tensor.float())
    if values is None:
        return None
    width = values.shape[-1] if values.dim() > 1 else 1
    width = width if width > 1 else values.numel()
    sums = []
    for chunk in values.reshape(-1, width).split(max(_CHUNK // width, 1)):
        wide = chunk.to("cpu", torch.float64).nan_to_num(0.0, 0.0, 0.0)
        parts = (wide.sum(1), wide.abs().sum(1), wide.square().sum(1))
        sums.append(torch.stack([torch.full_like(parts[0], width), *parts], 1))
    return torch.cat(sums)


def totals(rows: Tensor) -> Totals:
    count, plain, absolute, squares = rows.sum(0).tolist()
    return Totals(int(count), plain, absolute, squares)


@contextmanager
def editing(tensor: Tensor) -> Iterator[Tensor]:
    """A flat tensor whose changes end up in `tensor`, unnoticed by autograd."""
    values = torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data
    flat = values.contiguous().view(-1)
    yield flat
    if not values.is_contiguous():
        values.copy_(flat.view(values.shape))


def nudge(tensor: Tensor, size: float, undo: bool = False) -> None:
    """Move each element up or down by `size` of itself, or by its last bit if that is more."""
    with editing(private.local_shard(tensor)) as flat:
        least = torch.finfo(flat.dtype).eps
        factors = (1 + _signs() * (size if abs(size) > least else least)).to(flat.device)
        for chunk in flat.split(_CHUNK):
            (chunk.div_ if undo else chunk.mul_)(factors[: len(chunk)])


def save(values: Tensor, file: Path) -> None:
    """As bare float32, which any other PyTorch can read."""
    with file.open("wb") as output:
        for chunk in values.reshape(-1).split(_CHUNK):
            plain = chunk.to("cpu", torch.float32).contiguous()
            output.write((ctypes.c_char * plain.nbytes).from_address(plain.data_ptr()))


def read(file: Path) -> Tensor:
    return torch.from_file(str(file), size=file.stat().st_size // 4, dtype=torch.float32)
