"""Counts the kernel launches and the waits for the device that some code would cause on a GPU.

    with counting() as counts:
        step()
    print(counts.launches, counts.waits)

It needs no GPU. Without one, every tensor stands for one on the device, unless it came from
`.cpu()`, from a call that was given the string "cpu", or from such tensors alone.

A launch is one PyTorch operation that computes something, forward or backward. On a GPU a few
operations take several kernels, and a few that are several here (an LSTM cell) are fused.
A wait is a read of values, an operation whose result's size depends on values, or a blocking copy.
Code that turns function modes off hides its `.tolist()`, `.numpy()` and copies from the count.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense", "is_", "sym_", "lift_")
_READS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


@dataclass
class Counts:
    """What was counted, by the operation's name."""

    launched: Counter[str] = field(default_factory=Counter)
    waited: Counter[str] = field(default_factory=Counter)

    @property
    def launches(self) -> int:
        return self.launched.total()

    @property
    def waits(self) -> int:
        return self.waited.total()


@contextmanager
def counting(device: torch.device | str = "cpu") -> Iterator[Counts]:
    """`device` is where the data really is."""
    operations = _Operations(is_pretending=torch.device(device).type == "cpu")
    with _Transfers(operations), operations:
        yield operations.counts


class _Operations(TorchDispatchMode):
    """Counts what reaches the dispatcher, and follows which tensors are on the host."""

    def __init__(self, is_pretending: bool) -> None:
        super().__init__()
        self.counts = Counts()
        self.is_pretending = is_pretending
        self.is_host_call = False
        self._host = WeakTensorKeyDictionary()

    def on_host(self, tensor: Tensor) -> bool:
        return self._host.get(tensor, False) if self.is_pretending else tensor.is_cpu

    def place(self, result: Any, on_host: bool) -> Any:
        for tensor in _tensors(result):
            self._host[tensor] = on_host
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        inputs = _tensors((args, kwargs))
        involved = inputs if self.is_pretending else inputs + _tensors(result)
        if self.is_host_call or (involved and all(map(self.on_host, involved))):
            return self.place(result, on_host=True)
        name = op.overloadpacket.__name__
        if op.namespace == "aten" and not (op.is_view or name.startswith(_NO_KERNEL)):
            self.counts.launched[name] += 1
        if _waits(op, name, args, kwargs or {}):
            self.counts.waited[name] += 1
        return result


class _Transfers(TorchFunctionMode):
    """Counts copies between host and device, which on a CPU never reach the dispatcher."""

    def __init__(self, operations: _Operations) -> None:
        super().__init__()
        self._operations = operations

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(fn, "__name__", ""), kwargs or {}
        to_host = _destination(name, args, kwargs)
        self._operations.is_host_call = bool(to_host)
        try:
            result = fn(*args, **kwargs)
        finally:
            self._operations.is_host_call = False
        if to_host is None:
            return result
        if self._crosses(name, args, to_host):
            self._operations.counts.waited[name] += not kwargs.get("non_blocking", False)
            result = result[...] if result is args[0] else result  # the copy is another tensor
        return self._operations.place(result, to_host)

    def _crosses(self, name: str, args: Any, to_host: bool) -> bool:
        if name not in ("to", "cpu", "tolist", "numpy", "tensor", "as_tensor"):
            return False
        from_host = not isinstance(args[0], Tensor) or self._operations.on_host(args[0])
        return from_host != to_host


def _destination(name: str, args: Any, kwargs: dict[str, Any]) -> bool | None:
    """True if the call puts its result on the host, False if on the device; None if it's silent."""
    if name in ("cpu", "tolist", "numpy"):
        return True
    device = kwargs.get("device", args[1] if name == "to" and args[1:] else None)
    return device == "cpu" if isinstance(device, (str, torch.device)) else None


def _waits(op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return bool(_READS_VALUES & set(op.tags)) and kwargs.get("output_size") is None


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
