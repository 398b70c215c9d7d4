"""Brings numbers from a device without waiting for it, and hands them on in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

_MOST_WAITING = 4096


class _Transfer:
    """Some single-element tensors of one device and type, on their way to the host."""

    def __init__(self, numbers: list[torch.Tensor]) -> None:
        stacked = torch.stack(numbers)
        self._event = None
        if _has_streams(stacked.device):
            self._host = stacked.to("cpu", non_blocking=True)
            self._event = torch.accelerator.current_stream(stacked.device).record_event()
        else:
            self._host = stacked

    def has_arrived(self) -> bool:
        return self._event is None or self._event.query()

    def read(self) -> list[Any]:
        if self._event is not None:
            self._event.synchronize()
        return self._host.tolist()


def _has_streams(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


def is_prompt(tensor: torch.Tensor) -> bool:
    """Are numbers from its device handed on at once?"""
    return not _has_streams(tensor.device)


class _Request:
    """Lists in which every tensor is to be replaced by its number."""

    def __init__(self, lists: Sequence[Sequence[Any]]) -> None:
        self._lists = [list(numbers) for numbers in lists]
        places: dict[Any, list[tuple[list[Any], int]]] = {}
        for numbers in self._lists:
            for index, number in enumerate(numbers):
                if type(number) is torch.Tensor:
                    places.setdefault((number.device, number.dtype), []).append((numbers, index))
        self._transfers = [
            (alike, _Transfer([numbers[index] for numbers, index in alike]))
            for alike in places.values()
        ]

    def has_arrived(self) -> bool:
        return all(transfer.has_arrived() for _, transfer in self._transfers)

    def read(self) -> list[list[Any]]:
        for places, transfer in self._transfers:
            for (numbers, index), number in zip(places, transfer.read(), strict=True):
                numbers[index] = number
        return self._lists


class Readings:
    """A queue of calls, each of which waits for its numbers and for the calls before it."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Callable[..., object], _Request | None]] = deque()
        self._delivering = False

    @property
    def is_current(self) -> bool:
        """Is nothing waiting? Then the call that is being served was made just now."""
        return not self._waiting

    def later(self, use: Callable[..., object], *lists: Sequence[Any]) -> None:
        """Call `use(*lists)`, with numbers in place of the tensors, once they have arrived."""
        has_tensors = any(torch.Tensor in map(type, numbers) for numbers in lists)
        call = (use, _Request(lists)) if has_tensors else (partial(use, *map(list, lists)), None)
        self._waiting.append(call)
        self.deliver(wait=len(self._waiting) > _MOST_WAITING)

    def deliver(self, wait: bool = False) -> None:
        if self._delivering:
            return
        self._delivering = True
        try:
            while self._waiting:
                use, request = self._waiting[0]
                if not (request is None or wait or request.has_arrived()):
                    break
                self._waiting.popleft()
                use(*request.read()) if request else use()
        finally:
            self._delivering = False


def now(numbers: Sequence[Any]) -> list[Any]:
    """The same list with numbers in place of its tensors. This waits for the device."""
    if torch.Tensor not in map(type, numbers):
        return list(numbers)
    with waits_allowed():
        return _Request([numbers]).read()[0]


@contextmanager
def waits_allowed() -> Iterator[None]:
    """A program that forbids itself to wait for the GPU has not forbidden us."""
    mode = torch.cuda.get_sync_debug_mode() if torch.cuda.is_initialized() else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def is_device_error(error: BaseException) -> bool:
    """A failed kernel raises in whichever call next talks to the device, which may be ours."""
    kind = getattr(torch, "AcceleratorError", ())
    return isinstance(error, kind) or (
        isinstance(error, RuntimeError) and "CUDA error" in str(error)
    )
