"""Names leaves after the modules and variables that hold them, found by looking up the stack."""

from __future__ import annotations

import functools
import itertools
import re
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.nn import Module

from gradproof._torch import private
from gradproof._torch.graph import grad_fn
from gradproof.capture.state.tensors import Registry
from gradproof.source import files
from gradproof.source.frames import Sites, frames, variables
from gradproof.source.sites import Site
from gradproof.trace.training import Leaf, Model

_SELF = "self."
_WRAPPERS = re.compile(r"(_orig_mod|_fsdp_wrapped_module)\.")
_MOST_ITEMS = 200  # per container; longer ones are data
_WANTED = (Module, torch.Tensor, torch.optim.Optimizer)
_BARREN = frozenset({int, float, bool, str, type(None), type, ModuleType, FunctionType, MethodType})
_HOLDERS = (torch.Tensor, Module, list, tuple, dict)
_MODULE_INTERNALS = frozenset(vars(Module())) | {"_flat_weights"}


class Names:
    """Gives each leaf the name under which the program holds it."""

    def __init__(self, registry: Registry, sites: Sites) -> None:
        self._registry = registry
        self._sites = sites
        # For a module whose parameters are parts of a flat tensor, what stands for each.
        self.stand_ins: weakref.WeakKeyDictionary[Module, list[tuple[str, torch.Tensor]]]
        self.stand_ins = weakref.WeakKeyDictionary()
        self._searched: set[Leaf] = set()
        self._models: weakref.WeakKeyDictionary[Module, Model] = weakref.WeakKeyDictionary()
        self._by_name: dict[tuple[Model, str], Leaf] = {}

    def need(self, leaf: Leaf) -> bool:
        return not leaf.name and leaf not in self._searched

    def could_improve(self, leaves: Iterable[Leaf]) -> bool:
        """Was a model of theirs named from inside, before its owner had a variable for it?"""
        return any(leaf.model is not None and leaf.model.provisional for leaf in leaves)

    def search(self, frame: FrameType, missing: list[Leaf]) -> list[torch.optim.Optimizer]:
        """Name all that the stack can reach. Returns the optimizers that turned up on the way."""
        self._searched.update(missing)
        found = list(self._visible(frame))
        site = self._sites.at(frame)
        self.add([(name, item) for name, item in found if isinstance(item, Module)], site)
        for name, item in found:
            leaf = self._registry.known_leaf(item) if isinstance(item, torch.Tensor) else None
            if leaf is not None and not leaf.name:
                leaf.name = name.removeprefix(_SELF)
        return [item for _, item in found if isinstance(item, torch.optim.Optimizer)]

    def add(self, modules: list[tuple[str, Module]], site: Site) -> None:
        outermost, inside = _outermost(modules)
        # A module in a plain list belongs to the list's owner, whatever else refers to it.
        hidden = {id(module): list(_hidden(inside[id(module)])) for _, module in outermost}
        listed = {id(item) for items in hidden.values() for _, _, item in items}
        outermost.sort(key=lambda pair: id(pair[1]) in listed)
        for name, module in outermost:
            model = self._models.setdefault(module, Model("", provisional=True))
            if model.provisional and not (model.name and name.startswith(_SELF)):
                model.name, model.provisional = name.removeprefix(_SELF), name.startswith(_SELF)
            self._name_parameters(model, "", module, site)
            for path, holder, item in hidden[id(module)]:
                if isinstance(item, Module):
                    self._name_parameters(model, path, item, site, holder)
                elif isinstance(item, torch.Tensor) and item.requires_grad:
                    self._name_tensor(item, model, path, holder, site)

    def note_modes(self) -> None:
        """Which parameters are in eval mode? By the first backward, that is settled."""
        for root in list(self._models):
            for module in root.modules():
                for parameter in () if module.training else module.parameters(recurse=False):
                    if (leaf := self._registry.known_leaf(parameter)) is not None:
                        leaf.in_eval = True

    def _name_parameters(
        self, model: Model, prefix: str, root: Module, site: Site, holder: str = ""
    ) -> None:
        owners: list[tuple[str, bool]] = []  # the modules around this one that are not PyTorch's
        for path, module in root.named_modules(prefix=prefix):
            owners = [owner for owner in owners if _is_inside(path, owner[0])]
            if not type(module).__module__.startswith("torch."):
                owners.append((path, _is_third_party(type(module).__module__)))
            for shard, whole in private.gathered_copies(module):  # the two share one record
                self._registry.bind(whole, self._registry.bind_leaf(shard, site))
            is_hashable = type(module).__hash__ is not None
            stand_ins = self.stand_ins.get(module) if is_hashable else None
            for name, parameter in stand_ins or private.own_parameters(module):
                if grad_fn(parameter) is None:
                    leaf = self._registry.leaf(parameter, site)
                    leaf.in_eval = not module.training and self._registry.trace.backward_calls > 0
                    leaf.from_library = bool(owners) and owners[-1][1]
                    self._name(leaf, model, _WRAPPERS.sub("", f"{path}.{name}".lstrip(".")), holder)

    def _name_tensor(
        self, tensor: torch.Tensor, model: Model, name: str, holder: str, site: Site
    ) -> None:
        if private.is_flat(private.base_or_self(tensor)):  # its part has a stand-in
            return
        if grad_fn(tensor) is None:
            self._name(self._registry.leaf(tensor, site), model, name, holder)
            return
        entry = self._registry.entries.get(id(tensor))
        value = entry.value if entry else self._registry.adopt(tensor, site)
        behind = list(itertools.islice(self._registry.trace.each(value.leaves), 2))
        if len(behind) == 1 and behind[0].model is None:
            self._name(behind[0], model, name, holder)

    def _name(self, leaf: Leaf, model: Model, name: str, holder: str) -> None:
        if leaf.model is None:
            leaf.name, leaf.model, leaf.unregistered_attribute = name, model, holder
            old, self._by_name[model, name] = self._by_name.get((model, name)), leaf
            if old is not None and (
                old.is_master or not (old.optimizers or old.reached)
            ):  # sharded, or replaced
                old.name, old.model = "", None
                if leaf.is_part or (leaf.made is not None and leaf.made.within("/distributed/")):
                    leaf.made = old.made

    def _visible(self, start: FrameType) -> Iterator[tuple[str, Any]]:
        """Modules, tensors and optimizers within reach of the stack, outermost frame first."""
        seen_globals: set[int] = set()
        nested: list[tuple[str, Any]] = []
        for frame in reversed(list(frames(start))):
            if self._sites.is_user(frame):
                scope = variables(frame)
                if id(frame.f_globals) not in seen_globals:
                    seen_globals.add(id(frame.f_globals))
                    scope = {
                        **scope,
                        **{k: v for k, v in frame.f_globals.items() if k not in scope},
                    }
            elif frame.f_code.co_varnames[:1] == ("self",):  # a library runs one of its methods
                owner = variables(frame).get("self")
                scope = {"self": owner} if issubclass(type(owner), Module) else {}
            else:
                continue
            for name, item in scope.items():
                if not issubclass(type(item), _WANTED):
                    if not str(name).startswith("_"):
                        nested += _contents(name, item, depth=2, objects=True)
                elif name == "self":
                    nested.append((_SELF + type(item).__name__, item))
                else:
                    yield name, item
        yield from sorted(nested, key=lambda pair: pair[0].startswith(_SELF))


@functools.cache
def _is_third_party(module_name: str) -> bool:
    return files.is_third_party(getattr(sys.modules.get(module_name), "__file__", None) or "")


def _is_inside(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def _outermost(
    modules: list[tuple[str, Module]],
) -> tuple[list[tuple[str, Module]], dict[int, list[tuple[str, Module]]]]:
    """Those that are not part of another, each once, and by `id` the modules inside them."""
    unique: dict[int, tuple[str, Module]] = {}
    for name, module in modules:
        if "_modules" in vars(module):  # else it is still being built
            module = private.unwrap_module(module)
            unique.setdefault(id(module), (name, module))
    inside: dict[int, list[tuple[str, Module]]] = {}
    inner: set[int] = set()
    for key, (_, module) in unique.items():
        if key not in inner:
            inside[key] = list(module.named_modules())
            inner.update(id(child) for _, child in inside[key][1:])
    return [pair for key, pair in unique.items() if key not in inner], inside


def _hidden(modules: list[tuple[str, Module]]) -> Iterator[tuple[str, str, Any]]:
    """(path, attribute, item) for what a module holds where `.parameters()` does not look."""
    for path, module in modules:
        for attribute in sorted(vars(module).keys() - _MODULE_INTERNALS):
            if issubclass(type(held := vars(module)[attribute]), _HOLDERS):
                for item_path, item in _contents(f"{path}.{attribute}".lstrip("."), held, depth=2):
                    yield item_path, attribute, item


def _contents(name: str, item: Any, depth: int, objects: bool = False) -> list[tuple[str, Any]]:
    """What is wanted in `item`, looking into containers and, if asked, plain objects."""
    kind = type(item)
    if kind in _BARREN:
        return []
    if issubclass(kind, _WANTED):
        return [(name, item)]
    members: Any = ()
    if depth and issubclass(kind, dict):
        members = dict.items(item)
    elif depth and kind in (list, tuple):
        members = enumerate(item)
    elif depth and objects and not issubclass(kind, (type, ModuleType)):
        members = object.__getattribute__(item, "__dict__").items() if kind.__dictoffset__ else ()
    return [
        found
        for key, member in list(itertools.islice(members, _MOST_ITEMS))
        if type(key) in (int, str)
        for found in _contents(f"{name}.{key}", member, depth - 1, objects)
    ]
