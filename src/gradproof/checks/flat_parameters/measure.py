"""Makes a leaf of each part of a flat parameter, as the forward pass splits it."""

from __future__ import annotations

import functools

import torch

from gradproof._torch import private
from gradproof.capture.check import Check, Operation
from gradproof.capture.hooks.context import Context
from gradproof.trace.records import Value


class FlatParameters(Check):
    """The flat tensor, and the shards that the optimizer holds, become master copies."""

    subject = "the parts of FSDP's flat parameters"
    operations = ("split",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._parts: dict[int, list[Value | None]] = {}  # by the flat parameter's id

    def operation(self, call: Operation) -> None:
        flat, recorder = call.args[0], self.context.recorder
        if not (torch.is_grad_enabled() and flat.requires_grad and private.is_flat(flat)):
            return
        if id(flat) not in self._parts:
            self._parts[id(flat)] = self._leaves_for(flat, call)
        for piece, value in zip(call.result, self._parts[id(flat)], strict=True):
            if value is not None and value.leaf is not None:
                recorder.registry.bind(piece, value)
                piece.register_hook(
                    functools.partial(self.safely, recorder.gradients.arrived, value.leaf)
                )

    def _leaves_for(self, flat: torch.Tensor, call: Operation) -> list[Value | None]:
        recorder = self.context.recorder
        site, values = recorder.sites.at(call.frame), list[Value | None]()
        recorder.registry.leaf(flat, site).is_master = True
        for part in private.parts_of_flat(flat):
            if part is None:  # padding
                values.append(None)
                continue
            module, name, shape, shard = part
            if shard is not None:
                recorder.registry.leaf(shard, site).is_master = True
            stand_in = torch.empty(shape, device="meta").requires_grad_()
            recorder.names.stand_ins.setdefault(module, []).append((name, stand_in))
            values.append(value := recorder.registry.bind_leaf(stand_in, site))
            assert value.leaf is not None
            value.leaf.is_parameter = value.leaf.is_taken = value.leaf.is_part = True
        return values


CHECKS = [FlatParameters]
