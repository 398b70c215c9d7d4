"""Follows the weights that a program reads, to see whether they arrive in a model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from gradproof._torch import private
from gradproof._torch.operations import tensors_in
from gradproof._torch.patches import PatchOnImport
from gradproof.capture.check import EVERY_OPERATION, BackwardCall, Check, Hook, Operation
from gradproof.capture.hooks.context import Context
from gradproof.capture.hooks.stand_ins import noting
from gradproof.checks.learning.records import Loads, Mismatch, Unapplied
from gradproof.trace import optable

_MOST_OPERATIONS = 3000


@dataclass
class _Read:
    """A checkpoint that nothing has used yet."""

    found: Unapplied
    memories: set[object]
    shapes: set[torch.Size]


class Checkpoints(Check):
    """It hears of operations only between a read and the weights' first use, or a backward."""

    subject = "whether a checkpoint's weights are loaded"
    rules = ("unloaded-weights",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._loads = self.trace.run_records[Loads]
        self._reads: list[_Read] = []
        self._mismatches: WeakKeyDictionary[nn.Module, Mismatch] = WeakKeyDictionary()
        self._loaded: set[int] = set()  # the ids of parameters
        self._budget = 0

    def patches(self) -> Iterable[Hook]:
        yield noting(self, torch, "load", Checkpoints._read)
        yield PatchOnImport(
            "safetensors.torch",
            lambda module: [noting(self, module, "load_file", Checkpoints._read)],
        )
        yield noting(self, nn.Module, "load_state_dict", Checkpoints._applied)
        yield noting(self, torch.optim.Optimizer, "load_state_dict", Checkpoints._resumed)

    def _read(self, frame: FrameType, content: Any, *_: Any, **__: Any) -> None:
        weights = [tensor for each in _state_dicts(content) for tensor in _tensors(each)]
        if weights and self.context.recorder.sites.is_user(frame):
            has_more = any(
                not isinstance(each, Mapping | torch.Tensor) for each in content.values()
            )
            found = Unapplied(self.context.recorder.sites.at(frame), self.trace.step, has_more)
            shapes = {tensor.shape for tensor in weights if tensor.dim() > 1}
            self._reads.append(_Read(found, set(map(private.storage, weights)), shapes))
            self._budget = _MOST_OPERATIONS
            self.listen_to(EVERY_OPERATION)
            self.context.listen()

    def _applied(
        self, frame: FrameType, keys: Any, module: nn.Module, state_dict: Any, *_: Any, **__: Any
    ) -> None:
        self._drop_reads_of(_tensors(state_dict))
        self._loaded = set(map(id, module.parameters())) | (self._loaded if self._reads else set())
        if type(module).__hash__ is None or not hasattr(keys, "unexpected_keys"):
            return
        given, missing = len(state_dict), len(keys.missing_keys)
        used = given - len(keys.unexpected_keys)
        if used > 0.1 * given or used >= missing:  # so an adapter, or one part of a larger model
            if earlier := self._mismatches.pop(module, None):
                self._loads.mismatches.pop(earlier.site, None)
            self._mismatches[module] = None  # type: ignore[assignment]
        elif module not in self._mismatches:
            site = self.context.recorder.sites.deep(frame)
            examples = [*keys.missing_keys[:1], *keys.unexpected_keys[:1]]
            found = Mismatch(site, self.trace.step, used, used + missing, examples)
            self._mismatches[module] = self._loads.mismatches[site] = found
            self.context.needs_analysis = True

    def _resumed(self, *_: Any, **__: Any) -> None:
        for read in self._reads:
            read.found.has_resumed = True

    def write(self, call: Operation) -> None:
        self._drop_reads_of(tensors_in([*call.args, *call.kwargs.values()]))

    def operation(self, call: Operation) -> None:
        inputs = tensors_in([*call.args, *call.kwargs.values()])
        self._drop_reads_of(inputs)
        for read in self._reads if call.op.name in optable.LAYERS else ():
            if not read.found.used_at and any(self._is_fresh(w, read) for w in inputs[1:]):
                read.found.used_at = self.context.recorder.sites.deep(call.frame)
        self._budget -= any(read.found.used_at for read in self._reads)
        if self._budget <= 0:
            self.finish()

    def _is_fresh(self, weight: torch.Tensor, read: _Read) -> bool:
        """Is it one that the checkpoint has a value for, and that is neither loaded nor trained?"""
        if not isinstance(weight, nn.Parameter) or weight.shape not in read.shapes:
            return False
        leaf = self.context.recorder.registry.known_leaf(weight)
        return id(weight) not in self._loaded and not (leaf and (leaf.has_moved or leaf.loaded))

    def _drop_reads_of(self, tensors: Iterable[torch.Tensor]) -> None:
        if self._reads:
            memories = set(map(private.storage, tensors))
            self._reads = [read for read in self._reads if read.memories.isdisjoint(memories)]

    def before_backward(self, call: BackwardCall) -> None:
        if self.operations:
            for read in self._reads:
                read.found.is_trained = True
            self.finish()

    def finish(self) -> None:
        for read in self._reads:
            if read.found.used_at:
                self._loads.unapplied[read.found.site] = read.found
                self.context.needs_analysis = True
        self._reads = []
        self.listen_to(())


def _state_dicts(content: Any) -> Iterator[Mapping[Any, Any]]:
    """At the top, or one level down."""
    for each in (content, *content.values()) if isinstance(content, dict) else ():
        keys = each if isinstance(each, dict) else ()
        if any(isinstance(key, str) and key.split(".")[-1] == "weight" for key in keys):
            yield each


def _tensors(state_dict: Mapping[Any, Any]) -> list[torch.Tensor]:
    return [value for value in state_dict.values() if isinstance(value, torch.Tensor)]
