"""Notices a custom backward that writes to a tensor which another node has yet to read."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from gradproof._torch import private, stats
from gradproof.capture.backward.edge_hooks import NodeHooks
from gradproof.capture.forward.recorder import Recorder
from gradproof.trace import optable
from gradproof.trace.records import Value, Write

_PASSES = 2


def watch_shared(recorder: Recorder, hooks: NodeHooks, owners: dict[Any, Value]) -> None:
    if recorder.trace.backward_calls >= _PASSES:
        return
    custom = [node for node, value in owners.items() if value.op == optable.FUNCTION]
    if not any(True for node in custom for _ in private.saved_tensors(node)):
        return
    first_saver: dict[tuple[int, int], Any] = {}  # the engine runs it last
    for node in sorted(owners, key=private.sequence_number):
        for _, tensor in private.saved_tensors(node):
            if tensor.requires_grad and tensor.is_leaf or tensor.layout is not torch.strided:
                continue
            key = (private.storage_id(tensor), int(tensor.storage_offset()))
            other = first_saver.setdefault(key, node)
            if other is not node and private.custom_function(node):
                _watch(recorder, hooks, node, tensor, owners[node], owners[other])


def _watch(
    recorder: Recorder, hooks: NodeHooks, node: Any, saved: torch.Tensor, by: Value, needs: Value
) -> None:
    digests: list[Any] = []
    write = Write(recorder.trace.tick(), by.site, optable.IN_BACKWARD, versioned=False)
    write.step = recorder.trace.step

    def after(*_: Any) -> None:
        compare = partial(_compare, recorder, write, needs)
        recorder.readings.later(compare, [*digests, stats.digest(saved)])

    hooks.add(node.register_prehook, lambda *_: digests.append(stats.digest(saved)))
    hooks.add(node.register_hook, after)


def _compare(recorder: Recorder, write: Write, needs: Value, digests: list[int | None]) -> None:
    if None not in digests and digests[0] != digests[-1]:
        recorder.writes.spoils(write, needs)
