"""Steps aside while a CUDA graph is captured: nothing runs then, so nothing can be measured."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from gradproof._torch.patches import Patch
from gradproof.capture.hooks.context import Context

NOTE = "the replays of CUDA graphs"


def patches(context: Context) -> list[Patch]:
    """These stay while the context's own are taken off."""
    had_modes: list[bool] = []

    def begin(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def capture_begin(*args: Any, **kwargs: Any) -> Any:
            context.safely(context.recorder.readings.deliver, True)
            context.recorder.look_away(NOTE)
            had_modes.append(context.pause())
            context.unpatch()
            return original(*args, **kwargs)

        return capture_begin

    def end(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def capture_end(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            finally:
                context.patch()
                context.resume(bool(had_modes) and had_modes.pop())

        return capture_end

    graph = torch.cuda.CUDAGraph
    return [Patch(graph, "capture_begin", begin), Patch(graph, "capture_end", end)]
