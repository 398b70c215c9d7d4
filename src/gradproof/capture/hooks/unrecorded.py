"""Stand-ins that note, between recorded steps, where parameters are made, loaded and frozen."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_compiling

from gradproof._torch.patches import Patch
from gradproof.capture.forward import inplace
from gradproof.capture.hooks.context import Context
from gradproof.capture.hooks.stand_ins import noting

__tracebackhide__ = True  # pytest leaves these frames out


class WhileUnrecorded:
    """A hook that is in place only while no function mode does its job."""

    def __init__(self, context: Context) -> None:
        self._context = context
        parameter = torch.nn.Parameter
        self._patches = [
            Patch(parameter, "__setattr__", self._wrap_setattr),
            noting(context, parameter, "requires_grad_", _switched),
            noting(context, torch.nn.Module, "load_state_dict", _loaded),
        ]

    def apply(self) -> None:
        for patch in self._patches if self._context.is_unrecorded else ():
            patch.apply()

    def undo(self) -> None:
        for patch in reversed(self._patches):
            patch.undo()

    def _wrap_setattr(self, outer: Any) -> Any:
        original, context = outer or torch.Tensor.__setattr__, self._context

        def set_attribute(tensor: torch.Tensor, name: str, value: Any) -> None:
            original(tensor, name, value)
            if name == "requires_grad" and not is_compiling():
                context.safely(_switched, context, sys._getframe(1), tensor)

        return set_attribute


def made(context: Context, parameter: torch.Tensor, frame: FrameType) -> None:
    """Only a layer of PyTorch's is known to start from an initialiser."""
    context.trace.tick()
    site = context.recorder.sites.deep(frame)
    leaf = context.recorder.registry.bind_leaf(parameter, site, made_here=True).leaf
    assert leaf is not None
    leaf.loaded = frame.f_code.co_name != "__init__"


def _switched(context: Context, frame: FrameType, tensor: Any, *_: Any, **__: Any) -> None:
    recorder = context.recorder
    leaf = recorder.registry.known_leaf(tensor)
    if leaf is not None and leaf.trainable != tensor.requires_grad:
        leaf.trainable = tensor.requires_grad
        site = recorder.sites.at(recorder.sites.caller(frame))
        inplace.note_switch(recorder, leaf, leaf.trainable, site)


def _loaded(context: Context, frame: FrameType, _: Any, module: Any, *__: Any, **___: Any) -> None:
    for leaf in filter(None, map(context.recorder.registry.known_leaf, module.parameters())):
        leaf.loaded = True
