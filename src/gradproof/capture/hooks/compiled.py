"""Steps aside while `torch.compile`d code runs, so that the compiler sees an untouched PyTorch."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from gradproof._torch import private
from gradproof._torch.patches import Patch, PatchOnImport
from gradproof.capture.hooks.context import Context

_BLIND = "code under torch.compile: only its parameters were checked (--eager looks inside)"
_EAGER = "compiled kernels: --eager ran the code under torch.compile as plain PyTorch"


class Compiled:
    """Hooks on the places where the compiler is entered and left."""

    def __init__(self, context: Context, eager: bool) -> None:
        self._context = context
        self._eager = eager
        self._entering: set[int] = set()  # threads whose next switch turns the compiler on
        self._inside: dict[int, tuple[FrameType, bool, Any]] = {}  # by thread
        self._presumed_backwards = 0

    def patches(self) -> list[PatchOnImport]:
        return [
            PatchOnImport(private.COMPILER_MODULE, self._hook),
            PatchOnImport(private.COMPILER_RULES_MODULE, _hook_rules),
        ]

    def presume_backward(self) -> None:
        """Steps that find gradients, though no backward was seen, had it in compiled code."""
        trace = self._context.trace
        unseen = trace.compiled and trace.backward_calls == self._presumed_backwards
        if unseen and any(leaf.reached for leaf in trace.leaves):
            self._presumed_backwards = trace.backward_calls = trace.steps

    def _hook(self, compiler: ModuleType) -> list[Patch]:
        wraps: dict[str, Callable[[Any], Any]] = {
            private.COMPILER_CHOICE: self._wrap_choice,
            private.COMPILER_SWITCH: self._wrap_switch,
        }
        if missing := [name for name in wraps if not hasattr(compiler, name)]:
            note = f"where torch.compile runs (this PyTorch has no {missing[0]})"
            self._context.trace.unobserved[note] = None
            return []
        if self._eager and hasattr(compiler, private.COMPILER_COUNT):
            wraps[private.COMPILER_COUNT] = lambda _: lambda count: 1
        return [Patch(compiler, name, wrap) for name, wrap in wraps.items()]

    def _wrap_choice(self, choose: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def choose_compiler(callback: Any) -> Any:
            wrapper, thread = _caller(), threading.get_ident()
            outermost = thread not in self._inside and self._context.active
            if not outermost or wrapper.f_code.co_name != private.COMPILER_ENTRY:
                return choose(callback)
            if self._eager and not _compiles_an_operator(wrapper):
                self._context.trace.unobserved[_EAGER] = None
                return None
            chosen = choose(callback)
            if chosen is not None:  # else the program has turned the compiler off itself
                self._entering.add(thread)
            return chosen

        return choose_compiler

    def _wrap_switch(self, switch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def switch_compiler(callback: Any) -> Any:
            thread = threading.get_ident()
            if thread in self._entering:
                self._entering.remove(thread)
                self._enter(_caller())
            elif thread in self._inside and self._inside[thread][0] is _caller():
                self._leave()
            return switch(callback)

        return switch_compiler

    def _enter(self, wrapper: FrameType) -> None:
        context = self._context
        context.trace.unobserved[_BLIND] = None
        context.trace.compiled = True
        weights = context.safely(context.recorder.steps.versions)
        self._inside[threading.get_ident()] = (wrapper, context.pause(), weights)
        context.unpatch()

    def _leave(self) -> None:
        context, steps = self._context, self._context.recorder.steps
        wrapper, had_mode, weights = self._inside.pop(threading.get_ident())
        context.patch()
        site = context.recorder.sites.deep(wrapper)
        stepped = context.safely(steps.stepped_unseen, weights or {}, site, wrapper)
        context.resume(had_mode)
        if stepped:
            context.progressed()


def _hook_rules(rules: ModuleType) -> list[Patch]:
    name = private.COMPILER_LOADER
    return [Patch(rules, name, _loading_originals)] if hasattr(rules, name) else []


def _loading_originals(load: Callable[[str], Any]) -> Callable[[str], Any]:
    """The compiler knows `torch.from_numpy` and the like by identity, and must not learn ours."""
    return lambda name: Patch.unpatched(load(name))


def _caller() -> FrameType:
    """The frame that called the stand-in, above those of other watchers."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals is globals():
        frame = frame.f_back
    return frame


def _compiles_an_operator(wrapper: FrameType) -> bool:
    """`torch.cond` and flex attention use the compiler themselves, and can't run without it."""
    caller = wrapper.f_back
    return caller is not None and caller.f_globals.get("__name__", "").startswith(
        ("torch._higher_order_ops", "torch.nn.attention")
    )
