"""Reading a program's tensors cheaply, and without touching its graph."""

from __future__ import annotations

from types import FrameType
from typing import Any

import torch

from gradproof._torch import private
from gradproof.source.frames import frames, variables

_ROWS = 64
_MODULE_CALL = torch.nn.Module._call_impl.__code__


def readable(tensor: Any) -> torch.Tensor | None:
    """The tensor outside autograd, if it is an ordinary one with real numbers in it."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or private.is_being_traced():
        return None
    is_odd = tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta
    if is_odd or tensor.is_complex() or tensor.is_quantized or not tensor.numel():
        return None
    is_narrow = tensor.is_floating_point() and tensor.element_size() == 1
    has_memory = private.has_storage(tensor) and private.storage_bytes(tensor)
    return tensor.detach() if has_memory and not is_narrow else None


def rows(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    """A matrix of some whole vectors along `axis`, spread over the other axes."""
    moved = tensor.movedim(axis, -1)
    most = [_ROWS] + [4] * (moved.dim() - 2)
    some = tuple(slice(None, None, -(-size // n)) for size, n in zip(moved.shape[:-1], most))  # noqa: B905
    return moved[some].reshape(-1, moved.shape[-1]).float()


def rms(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float().square().mean().sqrt()


def module_calls(frame: FrameType) -> list[tuple[torch.nn.Module, FrameType]]:
    """The modules that are running, innermost first, each with the frame that called it."""
    calls = (each for each in frames(frame) if each.f_code is _MODULE_CALL)
    return [(variables(each)["self"], each.f_back or each) for each in calls]
