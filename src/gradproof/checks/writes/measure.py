"""Notices a custom backward that writes to a tensor which another node has yet to read."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from gradproof._torch import private, stats
from gradproof.capture.check import BackwardCall, Check
from gradproof.trace import optable
from gradproof.trace.records import Value, Write

_PASSES = 2


class SharedSaves(Check):
    subject = "what custom backwards write to"
    rules = ("hidden-write",)

    def before_backward(self, call: BackwardCall) -> None:
        if self.trace.backward_calls >= _PASSES or private.is_being_traced():
            return
        custom = [node for node, value in call.owners.items() if value.op == optable.FUNCTION]
        if not any(True for node in custom for _ in private.saved_tensors(node)):
            return
        first_saver: dict[tuple[int, int], Any] = {}  # the engine runs it last
        for node in sorted(call.owners, key=private.sequence_number):
            for _, tensor in private.saved_tensors(node):
                if tensor.requires_grad and tensor.is_leaf or tensor.layout is not torch.strided:
                    continue
                key = (private.storage_id(tensor), int(tensor.storage_offset()))
                other = first_saver.setdefault(key, node)
                if other is not node and private.custom_function(node):
                    self._watch(call, node, tensor, call.owners[other])

    def _watch(self, call: BackwardCall, node: Any, saved: torch.Tensor, needs: Value) -> None:
        before: list[Any] = []
        write = Write(self.trace.tick(), call.owners[node].site, optable.IN_BACKWARD)
        write.versioned, write.step = False, self.trace.step

        def after(*_: Any) -> None:
            self.later(partial(self._compare, write, needs), [*before, stats.digest(saved)])

        call.hooks.add(node.register_prehook, lambda *_: before.append(stats.digest(saved)))
        call.hooks.add(node.register_hook, after)

    def _compare(self, write: Write, needs: Value, digests: list[int | None]) -> None:
        if None not in digests and digests[0] != digests[-1]:
            self.context.recorder.writes.spoils(write, needs)


CHECKS = [SharedSaves]
