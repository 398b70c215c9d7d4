"""Counts the kernel launches and the waits for the device that some code would cause on a GPU.

    with counting() as counts:
        step()
    print(counts.launches, counts.waits)

It needs no GPU. Without one, every tensor stands for one on the device, unless it came from
`.cpu()`, from a call that was given the string "cpu", or from such tensors alone.

A launch is one PyTorch operation that computes something, forward or backward. On a GPU a few
operations take several kernels. `torch.lstm_cell` is counted as a GPU runs it, but `nn.LSTM` as a
CPU does, not as the one call to cuDNN.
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
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "lift_")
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

    @contextmanager
    def as_one_launch(self, name: str) -> Iterator[None]:
        before = self.counts.launched.copy()
        yield
        self.counts.launched = before + Counter([name])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        inputs = _tensors((args, kwargs))
        involved = inputs if self.is_pretending else inputs + _tensors(result)
        if self.is_host_call or (involved and all(map(self.on_host, involved))):
            return self.place(result, on_host=True)
        name = op.overloadpacket.__name__
        if _launches(op, name, result):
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
        if name == "lstm_cell" and self._operations.is_pretending:
            return _lstm_cell(self._operations, *args, **kwargs)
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


def _lstm_cell(
    operations: _Operations,
    x: Tensor,
    state: tuple[Tensor, Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    """On a GPU the cell is two matrix products and one fused kernel."""
    gates = linear(x, w_ih, b_ih), linear(state[0], w_hh, b_hh)
    return _FusedGates.apply(operations, *gates, state[1])


class _FusedGates(torch.autograd.Function):
    """The elementwise part of an LSTM cell, counted as one launch in each direction."""

    @staticmethod
    def forward(ctx: Any, operations: _Operations, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.operations, ctx.inputs = operations, [x.detach().requires_grad_() for x in inputs]
        from_input, from_hidden, cell = ctx.inputs
        with operations.as_one_launch("lstm_cell"), torch.enable_grad():
            admit, forget, candidate, emit = (from_input + from_hidden).chunk(4, -1)
            cell = admit.sigmoid() * candidate.tanh() + forget.sigmoid() * cell
            ctx.outputs = emit.sigmoid() * cell.tanh(), cell
        return tuple(output.detach() for output in ctx.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.operations.as_one_launch("lstm_cell_backward"):
            return None, *torch.autograd.grad(ctx.outputs, ctx.inputs, gradients)


def _destination(name: str, args: Any, kwargs: dict[str, Any]) -> bool | None:
    """True if the call puts its result on the host, False if on the device; None if it's silent."""
    if name in ("cpu", "tolist", "numpy"):
        return True
    device = kwargs.get("device", args[1] if name == "to" and args[1:] else None)
    return device == "cpu" if isinstance(device, (str, torch.device)) else None


def _launches(op: Any, name: str, result: Any) -> bool:
    computes = bool(_tensors(result)) or not op._schema.returns  # as in-place foreach ops do
    return op.namespace == "aten" and computes and not (op.is_view or name.startswith(_NO_KERNEL))


def _waits(op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return bool(_READS_VALUES & set(op.tags)) and kwargs.get("output_size") is None


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
