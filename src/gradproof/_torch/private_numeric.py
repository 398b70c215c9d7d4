"""The private PyTorch APIs that only the numeric checks use. They have no probe."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode


def run_node(node: Any, gradients: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Call a node's backward without the engine, which refuses to run in some forks."""
    found = getattr(node, "apply", node)(*gradients)
    return tuple(found) if isinstance(found, tuple | list) else (found,)


def complete_gradients(node: Any, received: dict[int, Tensor]) -> list[Tensor | None]:
    """One for each of the node's outputs. A custom backward is given zeros in place of None."""
    is_custom = hasattr(node, "apply")
    return [
        received.get(place, torch.zeros(each.shape, dtype=each.dtype) if is_custom else None)
        for place, each in enumerate(node._input_metadata)
    ]


def fitted_to(node: Any, place: int, gradient: Tensor) -> Tensor:
    """In the shape and type of that output of the node, as the engine would hand it on."""
    wanted = node._input_metadata[place]
    return gradient.sum_to_size(wanted.shape).to(wanted.dtype)


def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an ATen operator changes."""
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


class DispatchMode(TorchDispatchMode):
    """Sees each kernel below autograd. Subclasses implement `dispatch`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports all of torch.compile, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self.dispatch(op, args, kwargs or {})

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def above_kernels() -> AbstractContextManager[object]:
    """Hide calls from function modes, but not from autograd or dispatch modes."""
    hidden: AbstractContextManager[object] = torch._C.DisableTorchFunction()
    return hidden


def is_higher_order(function: object) -> bool:
    """Is this an operator like `cond`, which traces the functions that it is given?"""
    return isinstance(function, torch._ops.HigherOrderOperator)


def namespace_of(function: object) -> str | None:
    """Such as `aten`, if this is an operator."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return str(function._qualified_op_name).partition("::")[0]
    return function.namespace if isinstance(function, torch._ops.OpOverload) else None


def version_kept(tensor: Tensor) -> AbstractContextManager[object]:
    """Afterwards, autograd will not know that the tensor was written to meanwhile."""
    if tensor.is_inference():
        return contextlib.nullcontext()
    return torch.autograd._unsafe_preserve_version_counter(tensor)  # type: ignore[attr-defined]


def multiplies_in_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def op_name(op: Any) -> str:
    """The name of a kernel without its namespace and overload, such as `add_`."""
    return str(op.__name__).partition(".")[0]


def map_inputs(change: Callable[[Tensor], Tensor], inputs: Any) -> Any:
    """Rebuild the containers that torch knows, with each tensor changed."""
    return _pytree.tree_map_only(Tensor, change, inputs)
