"""Writes that no in-place operation announces: by native code, and by two of PyTorch's layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from gradproof._torch import private
from gradproof.capture.forward.cuts import new_cut
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import CutKind, Value, Write, merge_cuts

if TYPE_CHECKING:
    from gradproof.capture.forward.recorder import Call, Recorder


class UntrackedWrites:
    """Remembers just enough of the earlier calls to recognise such a write."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._pointers: list[Value] = []  # those whose address was taken since the last operation
        self._pointers_at = 0
        self._saved_statistics: dict[int, int] = {}  # by storage: when an eval pass saved them

    def took_address(self, call: Call) -> None:
        """Addresses of a live tensor and of a blank one, taken together, are a kernel's launch."""
        recorder, now = self._recorder, self._recorder.trace.clock
        if recorder.cuts.function_depth or not torch.is_grad_enabled() or not call.inputs:
            return
        if self._pointers_at < recorder.trace.last_forward or len(self._pointers) > 32:
            self._pointers = []
        self._pointers.append(call.inputs[0])
        self._pointers_at = now
        live = [value for value in self._pointers if value.in_graph]
        blanks = [
            value for value in self._pointers if value.op in optable.BLANKS and value.leaf is None
        ]
        if live and blanks:
            cut = new_cut(recorder.sites.deep(call.frame), CutKind.POINTER, "data_ptr", live, now)
            for value in blanks:
                value.cuts = merge_cuts(value.cuts, (cut,))

    def after_layer(self, call: Call) -> None:
        if call.op.name == "batch_norm":
            self._normalised(call)
        elif call.kwargs.get("max_norm") is not None and len(call.tensors) > 1:
            self._log(call.tensors[1], call.site, "max_norm", versioned=True)

    def _normalised(self, call: Call) -> None:
        """A training pass moves the running statistics that an eval pass has saved."""
        training: Any = call.kwargs.get("training")
        trace = self._recorder.trace
        for tensor in call.args[1:3] if training is not None else ():
            if not isinstance(tensor, torch.Tensor):
                continue
            storage = private.storage_id(tensor)
            if not training and torch.is_grad_enabled():
                self._saved_statistics[storage] = trace.clock
            elif training and self._saved_statistics.pop(storage, 0) > trace.last_backward:
                self._log(tensor, call.site, "batch_norm", versioned=False)

    def _log(self, tensor: torch.Tensor, site: Site, op: str, versioned: bool) -> None:
        write = Write(self._recorder.trace.tick(), site, op, versioned=versioned)
        self._recorder.writes.log(private.storage_id(tensor), write)
