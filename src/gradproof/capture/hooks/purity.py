"""Can a custom `autograd.Function` be called again without the program noticing?"""

from __future__ import annotations

import ast
import contextlib
import inspect
import io
import random
import sys
import textwrap
import warnings
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch

from gradproof._torch import private
from gradproof._torch.operations import tensors_in
from gradproof.source import files, syntax

_MUTATORS = frozenset(
    "append appendleft extend insert pop popleft remove clear update add setdefault sort put "
    "write save savez dump log add_scalar info debug warning backward step next setattr open "
    "send recv item_ fill".split()
)
_PURE_MODULES = ("math", "numpy", "scipy", "torch")
_DEEPEST_HELPER = 3


class Unsafe(Exception):
    """Calling it again would have an effect; the message says which."""


def require_pure(function: Any, args: tuple[Any, ...]) -> None:
    """Read the source of a Function, and of the user's helpers, for anything that keeps state."""
    if not all(map(_is_inert, args)):
        raise Unsafe("it is given objects that may hold state")
    seen: set[Any] = set()
    for name in ("forward", "setup_context", "backward"):
        method = inspect.unwrap(getattr(function, name))
        if not files.is_library(method.__code__.co_filename):
            _require_pure(method, seen, _DEEPEST_HELPER)


def _is_inert(argument: Any) -> bool:
    if isinstance(argument, list | tuple):
        return all(_is_inert(item) and not isinstance(item, torch.Tensor) for item in argument)
    inert = torch.Tensor | int | float | str | torch.dtype | torch.device | None
    return isinstance(argument, inert)


def _require_pure(function: FunctionType, seen: set[Any], depth: int) -> None:
    if function in seen:
        return
    seen.add(function)
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        raise Unsafe("its source can't be read") from None
    if depth == 0:
        raise Unsafe("its helpers go too deep to be read")
    local = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    outside = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    for node in ast.walk(tree):
        if isinstance(node, ast.Global | ast.Nonlocal):
            raise Unsafe("it changes a variable outside itself")
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            if _root(node) not in local or "__class__" in ast.unparse(node):
                raise Unsafe("it stores something outside itself")
        if isinstance(node, ast.Call) and (root := _root(node.func)) not in local:
            _require_pure_call(node, outside.get(root), seen, depth)


def _require_pure_call(call: ast.Call, owner: Any, seen: set[Any], depth: int) -> None:
    name = syntax.called_name(call)
    if inspect.ismodule(owner) and owner.__name__.startswith(_PURE_MODULES):
        if "distributed" in owner.__name__ or "distributed" in ast.unparse(call.func):
            raise Unsafe("it talks to other processes")
        if name in ("save", "savez", "savetxt", "backward"):
            raise Unsafe(f"it calls {name}")
        return
    callee = (
        inspect.getattr_static(owner, name, None) if isinstance(call.func, ast.Attribute) else owner
    )
    callee = getattr(callee, "__func__", callee)
    if isinstance(callee, FunctionType) and not files.is_library(callee.__code__.co_filename):
        if inspect.ismodule(owner) or inspect.isclass(owner) or owner is callee:
            _require_pure(callee, seen, depth - 1)
            return
    is_builtin = owner is None and name not in _MUTATORS
    is_numeric = (
        isinstance(owner, torch.Tensor)
        or inspect.isroutine(owner)
        and str(getattr(owner, "__module__", "")).startswith(_PURE_MODULES)
    )
    if not (is_builtin or is_numeric or type(owner).__name__ == "ufunc"):
        raise Unsafe(f"it calls {ast.unparse(call.func)}, which may keep state")


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


@contextlib.contextmanager
def sandbox(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Restore the random state, swallow output, and refuse writes to tensors made outside."""
    numpy = sys.modules.get("numpy")
    states = random.getstate(), numpy and numpy.random.get_state()
    devices = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})
    try:
        with (
            torch.random.fork_rng(devices),
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            _Guard(),
        ):
            yield
    finally:
        random.setstate(states[0])
        if numpy:
            numpy.random.set_state(states[1])


class _Guard(private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._ours: set[int] = set()

    def dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "c10d" in str(func):
            raise Unsafe("it talks to other processes")
        if kwargs.get("generator") is not None:
            raise Unsafe("it draws from a generator of its own")
        written = tensors_in(private.written_by(func, args, kwargs))
        if any(private.storage_id(tensor) not in self._ours for tensor in written):
            raise Unsafe("it writes to a tensor outside itself")
        result = func(*args, **kwargs)
        given = {private.storage_id(tensor) for tensor in tensors_in([*args, *kwargs.values()])}
        if "lift_fresh" in str(func):
            given = set()
        self._ours |= {private.storage_id(tensor) for tensor in tensors_in([result])} - given
        return result
