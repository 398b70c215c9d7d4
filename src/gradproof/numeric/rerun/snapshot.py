"""What a function can reach and change: its names, and how to put it back."""

from __future__ import annotations

import functools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradproof._torch import trees
from gradproof.source.files import is_library

Undo = Callable[[], object]

_MOST_OBJECTS = 20_000
_LONGEST_CONTAINER = 2_000  # anything longer is data, not state
_MISSING = object()
_TRAINING_STATE = (
    nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
)


class State:
    """A snapshot of the modules, objects and random generators that functions can reach.

    Tensors' contents aren't saved, because a run only ever sees copies of them. What is saved is
    which tensor each attribute, entry or variable refers to.
    """

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self._seen: dict[int, object] = {}
        self._undos: list[Undo] = _global_generators()

    def include(self, root: object, name: str = "") -> None:
        """Save and name whatever can be reached from `root` and isn't saved yet."""
        queue = deque([(root, name)])
        visits = 0
        while queue and visits < _MOST_OBJECTS:
            value, path = queue.popleft()
            if id(value) in self._seen or isinstance(value, str | int | float | None):
                continue
            visits += 1
            self._seen[id(value)] = value
            if isinstance(value, Tensor | nn.Module):
                self.names[id(value)] = path
            if not isinstance(value, Tensor):
                self._undos += _save(value)
                queue.extend(_children(value, path))

    def restore(self) -> None:
        for undo in self._undos:
            undo()


def _children(value: Any, path: str) -> Iterator[tuple[object, str]]:
    dot = f"{path}." if path else ""
    if isinstance(value, nn.Module):
        yield from ((item, dot + key) for key, item in _members(value))
    elif isinstance(value, dict | list | tuple | deque):
        yield from _entries(value, path)
    elif isinstance(value, types.FunctionType | types.MethodType | functools.partial):
        yield from _bound_to(value, path)
    elif _has_attributes(value):
        yield from ((item, dot + key) for key, item in vars(value).items())


def _members(module: nn.Module) -> list[tuple[str, object]]:
    if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
        raise ValueError(
            f"fn: {type(module).__name__} has no parameters yet. Call the module once first."
        )
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return [*tensors, *module.named_children(), *vars(module).items()]


def _entries(container: Any, path: str) -> Iterator[tuple[object, str]]:
    if len(container) <= _LONGEST_CONTAINER:
        entries = container.items() if isinstance(container, dict) else enumerate(container)
        for place, (index, item) in enumerate(entries):
            # An optimizer's state has parameters for keys.
            yield item, f"{path}[{place if isinstance(index, Tensor) else index!r}]"


def _bound_to(function: Any, path: str) -> Iterator[tuple[object, str]]:
    if isinstance(function, types.MethodType):
        yield from [(function.__self__, path), (function.__func__, path)]
    elif isinstance(function, functools.partial):
        yield function.func, path
        yield from ((item, f"args[{place}]") for place, item in enumerate(function.args))
        yield from ((item, key) for key, item in function.keywords.items())
    else:
        yield from _variables(function)


def _variables(function: types.FunctionType) -> Iterator[tuple[object, str]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield _contents(cell), name
    defaults = reversed(function.__defaults__ or ())
    yield from zip(defaults, reversed(code.co_varnames[: code.co_argcount]), strict=False)
    yield from ((item, name) for name, item in (function.__kwdefaults__ or {}).items())
    yield from ((function.__globals__[name], name) for name in _global_names(function))


def _global_names(function: types.FunctionType) -> list[str]:
    if is_library(function.__code__.co_filename):
        return []
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    return [name for code in codes for name in code.co_names if name in function.__globals__]


def _has_attributes(value: object) -> bool:
    has_dict = isinstance(getattr(value, "__dict__", None), dict)
    return has_dict and not isinstance(value, types.ModuleType)


def _save(value: Any) -> list[Undo]:
    if isinstance(value, _TRAINING_STATE):
        return [_save_entries(table, everything=True) for table in _tables(value)]
    if isinstance(value, types.FunctionType):
        cells = [_save_cell(cell) for cell in value.__closure__ or ()]
        return [*cells, _save_entries(value.__globals__, _global_names(value))]
    if isinstance(value, dict | list | deque):
        return _save_container(value)
    if undos := _save_generator(value):
        return undos
    return [_save_entries(vars(value))] if _has_attributes(value) else []


def _save_container(value: dict[Any, Any] | list[Any] | deque[Any]) -> list[Undo]:
    if len(value) > _LONGEST_CONTAINER:
        return []
    return [_save_entries(value) if isinstance(value, dict) else _save_items(value)]


def _tables(value: Any) -> list[dict[Any, Any]]:
    inner = [item for item in vars(value).values() if isinstance(item, dict)]
    if isinstance(value, torch.optim.Optimizer):
        inner += [*value.param_groups, *value.state.values()]
    return [vars(value), *inner]


def _save_entries(
    table: dict[Any, Any], keys: list[str] | None = None, *, everything: bool = False
) -> Undo:
    """Unless `everything`, only tensors are put back: a counter or a log is the user's business."""
    saved = dict(table) if keys is None else {key: table[key] for key in keys}

    def undo() -> None:
        for key in [*saved, *table] if keys is None else keys:
            old, new = saved.get(key, _MISSING), table.get(key, _MISSING)
            if old is new or not (everything or _holds_tensors(old, new)):
                continue
            if old is _MISSING:
                del table[key]
            else:
                table[key] = old

    return undo


def _save_items(items: list[Any] | deque[Any]) -> Undo:
    saved = list(items)

    def undo() -> None:
        if list(map(id, items)) != list(map(id, saved)) and _holds_tensors(saved, list(items)):
            items.clear()
            items.extend(saved)

    return undo


def _save_cell(cell: types.CellType) -> Undo:
    saved = _contents(cell)

    def undo() -> None:
        now = _contents(cell)
        if now is not saved and saved is not _MISSING and _holds_tensors(saved, now):
            cell.cell_contents = saved

    return undo


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return _MISSING


def _holds_tensors(*values: object) -> bool:
    return next(trees.tensors(values), None) is not None


def _save_generator(value: Any) -> list[Undo]:
    numpy = sys.modules.get("numpy.random")
    if isinstance(value, torch.Generator) or (numpy and isinstance(value, numpy.RandomState)):
        return [functools.partial(value.set_state, value.get_state())]
    if type(value) is random.Random:
        return [functools.partial(value.setstate, value.getstate())]
    if numpy and isinstance(value, numpy.Generator):
        return [functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)]
    return []


def _global_generators() -> list[Undo]:
    undos: list[Undo] = [functools.partial(random.setstate, random.getstate())]
    undos += _save_generator(torch.default_generator)
    if numpy := sys.modules.get("numpy"):
        undos.append(functools.partial(numpy.random.set_state, numpy.random.get_state()))
    if accelerator := torch.accelerator.current_accelerator():
        backend = torch.get_device_module(accelerator)
        # Reading the state would start the device. MPS has no such start.
        if getattr(backend, "is_initialized", backend.is_available)():
            for index in range(backend.device_count()):
                state = backend.get_rng_state(index)
                undos.append(functools.partial(backend.set_rng_state, state, index))
    return undos
