"""Steps aside while a CUDA graph is captured: nothing runs then, so nothing can be measured."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gradproof._torch import private
from gradproof._torch.patches import Patch
from gradproof.capture.hooks.context import Context

NOTE = "the replays of CUDA graphs"
_GRAPHS = ("cuda.CUDAGraph", "xpu.XPUGraph", "accelerator.Graph")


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

    graphs = filter(None, map(private.lookup, _GRAPHS))
    wraps = {"capture_begin": begin, "capture_end": end}
    return [Patch(graph, name, wrap) for graph in graphs for name, wrap in wraps.items()]
