"""Follows each DistributedDataParallel, to know why it did not average a step's gradients."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel

from gradproof._torch import distributed, graph
from gradproof._torch.patches import Patch
from gradproof.capture.check import Check
from gradproof.capture.hooks.context import Context
from gradproof.capture.hooks.stand_ins import noting
from gradproof.checks.ranks.records import Replication, SuspectKind, Wrapper
from gradproof.source.frames import frames, variables
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.training import Leaf, Moment, bits

__tracebackhide__ = True  # pytest leaves these frames out


class DataParallel:
    """The wrappers of one process."""

    def __init__(self, check: Check) -> None:
        self._check = check
        self._by_id: dict[int, _Followed] = {}
        self._all: list[_Followed] = []

    def patches(self) -> list[Patch]:
        return [
            noting(self._check, DistributedDataParallel, "__init__", self._made),
            noting(self._check, DistributedDataParallel, "__setattr__", self._set),
            Patch(DistributedDataParallel, "forward", self._forward),
        ]

    def stepping(self, leaves: int, site: Site, step: int) -> None:
        """An optimizer is about to use the gradients of these leaves."""
        for followed in self._all:
            followed.stepping(leaves, site, step)

    def look_over(self, leaves: list[Leaf], step: int) -> None:
        self._all = [followed for followed in self._all if followed.module() is not None]
        for followed in self._all:
            followed.look_over(leaves, step)

    def _made(self, check: Check, frame: FrameType, _: None, /, *args: Any, **__: Any) -> None:
        wrapper, context = args[0], check.context
        if len(distributed.ranks_of(wrapper.process_group)) > 1:
            followed = _Followed(context, wrapper, context.recorder.sites.deep(frame))
            self._all = [each for each in self._all if each.module() is not wrapper.module]
            self._all.append(followed)
            self._by_id[id(wrapper)] = followed
            weakref.finalize(wrapper, self._by_id.pop, id(wrapper), None).atexit = False

    def _set(
        self, check: Check, frame: FrameType, _: None, wrapper: Any, name: str, value: Any
    ) -> None:
        if name == "require_backward_grad_sync" and not value and id(wrapper) in self._by_id:
            self._by_id[id(wrapper)].switched_off = check.context.recorder.sites.deep(frame)

    def _forward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def forward(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
            followed = None if is_compiling() else self._by_id.get(id(wrapper))
            if followed is None or not torch.is_grad_enabled():
                return original(wrapper, *args, **kwargs)
            self._check.safely(followed.enter, wrapper, sys._getframe(1))
            try:
                return original(wrapper, *args, **kwargs)
            finally:
                followed.await_outside_use()

        return forward


class _Followed:
    """One wrapper. Its forward pass arms it, and the next backward pass averages."""

    def __init__(self, context: Context, wrapper: Any, site: Site) -> None:
        self._context, self._trace = context, context.trace
        self._replication = context.trace.run_records[Replication]
        self._wrapper = weakref.ref(wrapper)
        self.module = weakref.ref(wrapper.module)
        self._ignored = set(wrapper.parameters_to_ignore)
        self._record = Wrapper(site, distributed.ranks_of(wrapper.process_group))
        self._replication.wrappers.append(self._record)
        self._made_at = self._trace.tick()
        self._hooked = {leaf for leaf, tensor in self._members() if self._stamp(tensor)}
        self._leaves = bits(self._hooked)
        self.switched_off = site
        self._passes = 0  # backward passes that have been accounted for
        self._armed: bool | None = None  # by a forward pass since then; False under `no_sync`
        self._outside: Site | None = None  # a use of its parameters since then, not through it
        self._lapse: tuple[SuspectKind, Site] | None = None  # of the latest backward pass
        self._has_filled = self._has_averaged = False  # since the last step
        self.await_outside_use()

    def _members(self) -> list[tuple[Leaf, torch.Tensor]]:
        module, registry = self.module(), self._context.recorder.registry
        members = []
        for name, tensor in module.named_parameters() if module is not None else ():
            if name not in self._ignored and distributed.is_whole(tensor):
                leaf = registry.leaf(tensor, self._record.site)
                self._record.names.setdefault(leaf, name)
                members.append((leaf, tensor))
        return members

    def _stamp(self, tensor: torch.Tensor) -> bool:
        """The wrapper's hook hangs on the node that fills `.grad`, which a cast replaces."""
        if tensor.requires_grad:
            graph.accumulator(tensor).metadata[id(self)] = True
        return tensor.requires_grad

    def enter(self, wrapper: Any, frame: FrameType) -> None:
        self._settle()
        self._armed = bool(wrapper.require_backward_grad_sync)
        self._stop_awaiting()

    def await_outside_use(self) -> None:
        if not self._context.is_unrecorded or self._lapse is not None:  # recording may begin again
            self._context.recorder.awaited.update(dict.fromkeys(self._hooked, self._used_outside))

    def _stop_awaiting(self) -> None:
        awaited = self._context.recorder.awaited
        for leaf in self._hooked if awaited else ():
            awaited.pop(leaf, None)

    def _used_outside(self, frame: FrameType) -> None:
        """The line to blame calls into the module. Failing that, it uses a parameter itself."""
        self._settle()
        module, sites = self.module(), self._context.recorder.sites
        inside = {id(each) for each in module.modules()} if module is not None else set()
        methods = [each for each in frames(frame) if id(variables(each).get("self")) in inside]
        if methods:
            self._outside = sites.deep(methods[-1].f_back)
            self._stop_awaiting()
        self._outside = self._outside or sites.deep(frame)

    def _settle(self) -> None:
        """Account for the backward passes that have run since the last call."""
        passes = [b for b in self._trace.backwards if b.accumulates and b.reached & self._leaves]
        before, self._passes = self._passes, sum(backward.count for backward in passes)
        if self._passes > before:
            self._filled(self._passes - before, max(passes, key=lambda b: b.last_at).site)

    def _filled(self, passes: int, site: Site) -> None:
        self._lapse = None
        if self._armed is False:
            self._lapse = "no-sync", self.switched_off
        elif self._armed is None or passes > 1:
            is_second = self._outside is None and (passes > 1 or self._has_filled)
            self._lapse = "second-backward" if is_second else "bypass", self._outside or site
        self._has_averaged |= bool(self._armed)
        self._has_filled, self._armed, self._outside = True, None, None

    def _presume_backward(self, site: Site, step: int) -> None:
        """A guard is not recording. If the wrapper was not called, it should look for the line."""
        was_called = self._armed is not None
        self._filled(1, site)
        if not was_called and not self._trace.compiled:
            self._lapse = "unarmed", site
            self._context.request_recording("ranks", step)

    def stepping(self, leaves: int, site: Site, step: int) -> None:
        if not leaves & self._leaves:
            return
        if self._context.is_unrecorded:
            self._presume_backward(site, step)
        self._settle()
        lapse = self._lapse if self._has_filled else ("no-backward", site)
        is_hidden = self._trace.compiled and lapse is not None and lapse[0] != "no-sync"
        if lapse is not None and not is_hidden:
            self._replication.suspect(*lapse, step, self._leaves)
        wrapper = self._wrapper()
        is_off = wrapper is not None and not wrapper.require_backward_grad_sync
        was_off = lapse is not None and lapse[0] == "no-sync"
        self._record.is_paused = (is_off or was_off) and not self._has_averaged
        if self._record.is_paused and not self._record.may_be_averaged:
            self._record.may_be_averaged = self._may_be_averaged(step)
        self._has_filled = self._has_averaged = False
        self.await_outside_use()

    def look_over(self, stepped: list[Leaf], step: int) -> None:
        """What has been done to the module since it was wrapped."""
        record, replication = self._record, self._replication
        if (wrapper := self._wrapper()) is not None:
            record.has_own_hook = distributed.has_own_hook(wrapper)
            record.has_uneven_inputs |= distributed.is_joined(wrapper)
        if record.names.keys().isdisjoint(stepped) and len(stepped) == 1:
            return  # with an optimizer for each parameter, this would take quadratic time
        for leaf, tensor in self._members():
            if not tensor.requires_grad:
                continue
            if leaf not in self._hooked:
                replication.suspect("unwrapped", *self._arrival(leaf, step), leaf.bit)
            elif wrapper is not None and id(self) not in graph.accumulator(tensor).metadata:
                replication.suspect("cast", self._cast(tensor), step, leaf.bit)

    def _arrival(self, leaf: Leaf, step: int) -> Moment:
        if leaf.made is not None and leaf.born > self._made_at:
            return Moment(leaf.made, step)
        return leaf.thawed or Moment(self._record.site, step)

    def _cast(self, tensor: torch.Tensor) -> Site:
        writes = self._context.recorder.writes.of(tensor)
        casts = (w.site for w in writes if w.serial > self._made_at and w.op == "set_data")
        return next(casts, self._record.site)

    def _may_be_averaged(self, step: int) -> bool:
        """Has anything but an optimizer written to the weights in this step? A guard can't tell."""
        writes = (w for _, t in self._members() for w in self._context.recorder.writes.of(t))
        steps = {write.step for write in writes if write.op != optable.STEP}
        steps.add(self._replication.weights_sent_in)
        return self._context.options.guard or (step > 1 and step in steps)
