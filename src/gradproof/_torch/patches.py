"""Replacing attributes for a while, and acting when a module is imported."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_INHERITED = object()


class Patch:
    """One replaced attribute. Patches of the same attribute may be undone in any order."""

    _applied: dict[tuple[int, str], list[Patch]] = {}

    def __init__(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        """`wrap` is given the attribute as it is without this patch, and returns its stand-in."""
        self._owner, self._name, self._wrap = owner, name, wrap
        self._original: Any = _INHERITED
        self._stand_in: Any = None

    def apply(self) -> None:
        stack = self._applied.setdefault((id(self._owner), self._name), [])
        if self in stack:
            return
        stack.append(self)
        self._original = vars(self._owner).get(self._name, _INHERITED)
        self._stand_in = self._wrap(None if self._original is _INHERITED else self._original)
        setattr(self._owner, self._name, self._stand_in)

    def undo(self) -> None:
        stack = self._applied.get((id(self._owner), self._name), [])
        if self not in stack:
            return
        later = stack[stack.index(self) + 1 :]
        for patch in reversed(later):
            patch.undo()
        stack.pop()
        # If somebody else has wrapped ours since, theirs stays, and ours passes calls through.
        if vars(self._owner).get(self._name) is self._stand_in:
            if self._original is _INHERITED:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._original)
        for patch in later:
            patch.apply()

    @classmethod
    def unpatched(cls, attribute: Any) -> Any:
        """What `attribute` stands in for; itself, if it is no stand-in."""
        for stack in list(cls._applied.values()):
            if stack and stack[-1]._stand_in is attribute:
                return stack[0]._original
        return attribute


class OnImport:
    """Calls `action` once `name` is imported: now, or as soon as somebody else imports it."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action
        self._finding = False
        self._wanted = True
        if name in sys.modules:
            action(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        self._wanted = False
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                execute(module)
                if self._wanted:
                    self.cancel()
                    self._action(module)

            loader.exec_module = execute_then_act
        return spec


class PatchOnImport:
    """Patches for a module that the program may import later, or never."""

    def __init__(self, name: str, patches_for: Callable[[ModuleType], Iterable[Patch]]) -> None:
        self._name, self._patches_for = name, patches_for
        self._waiting: OnImport | None = None
        self._patches: list[Patch] = []

    def apply(self) -> None:
        self._waiting = self._waiting or OnImport(self._name, self._imported)

    def _imported(self, module: ModuleType) -> None:
        self._patches = list(self._patches_for(module))
        for patch in self._patches:
            patch.apply()

    def undo(self) -> None:
        if self._waiting is not None:
            self._waiting.cancel()
        while self._patches:
            self._patches.pop().undo()
        self._waiting = None
