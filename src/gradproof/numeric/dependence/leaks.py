"""Looking for influence where there should be none: across time, samples or padding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradproof.numeric.dependence.maps import along
from gradproof.numeric.dependence.sampling import Groups, Reach
from gradproof.numeric.rerun.function_mode import Call, Proceed
from gradproof.numeric.verification.stop_gradients import Tape
from gradproof.trace import optable


def positions(fn: Callable[[Tensor], Any], x: Tensor, axis: int, output_axis: int | None) -> Tensor:
    """A square map: does output position i depend on input position j, by value or gradient?"""
    reach = _reach(fn, x)
    inputs, _ = along(reach.inputs, axis, "axis")
    axis, size = axis % x.ndim, inputs.count
    if size < 2:
        raise ValueError(f"x: axis {axis} of shape {tuple(x.shape)} needs at least 2 positions")
    kept = axis if output_axis is None else output_axis
    outputs = _with_positions(reach, x, axis, kept)
    labels = {p: along({p: v}, kept, "output_axis")[0].labels[p] for p, v in outputs.items()}
    return _either(reach, Groups(labels, size), inputs)


def _with_positions(reach: Reach, x: Tensor, axis: int, kept: int) -> dict[str, Tensor]:
    """The outputs whose axis `kept` stands for the positions along `axis` of x."""
    size = x.shape[axis]
    fitting = {
        path: value
        for path, value in reach.outputs.items()
        if -value.ndim <= kept < value.ndim and value.shape[kept] == size
    }
    if not fitting:
        shapes = ", ".join(str(tuple(value.shape)) for value in reach.outputs.values())
        raise ValueError(
            f"output_axis: x has {size} positions along axis {axis}, but no output has that many "
            f"along axis {kept} (the shapes are {shapes})"
        )
    # A state or a cache may have the right size along this axis by coincidence.
    lead = x.shape[: axis + 1]
    aligned = {p: v for p, v in fitting.items() if kept == axis and v.shape[: axis + 1] == lead}
    return aligned or fitting


def padding(
    fn: Callable[[Tensor], Any], x: Tensor, mask: Tensor
) -> tuple[str, list[int], list[int]] | None:
    """An output, an index into it, and a padded position of x that it depends on, if any."""
    reach = _reach(fn, x)
    (key,) = reach.inputs
    is_padding = ~mask.cpu()
    reach.fixed = {key: _spread(is_padding, x).to(x.device)}
    # If the padding is all one value, fn may recognise it by that value, and must go on doing so.
    filling = x.detach()[is_padding]
    holder = _Masks if (filling == filling[:1]).all() else None
    counted = {
        path: _spread(mask.cpu(), value)
        if value.shape[: mask.ndim] == mask.shape
        else torch.ones_like(value, dtype=torch.bool, device="cpu")
        for path, value in reach.outputs.items()
    }

    def leaks(outputs: dict[str, Tensor], padded: Tensor) -> bool:
        rows = Groups({path: chosen.long() - 1 for path, chosen in outputs.items()}, 1)
        return bool(_either(reach, rows, Groups({key: _spread(padded, x).long() - 1}, 1), holder))

    if not leaks(counted, is_padding):
        return None
    source = _narrow(is_padding, lambda padded: leaks(counted, padded))
    path = next(
        (path for path in counted if leaks({path: counted[path]}, source)), next(iter(counted))
    )
    target = _narrow(counted[path], lambda chosen: leaks({path: chosen}, source))
    return path, target.nonzero()[0].tolist(), source.nonzero()[0].tolist()


class _Masks:
    """Records the masks that a function derives from its input, and then keeps them fixed."""

    def __init__(self) -> None:
        self._tape = Tape()

    def again(self) -> _Masks:
        self._tape.rewind()
        return self

    def __call__(self, call: Call, proceed: Proceed) -> Any:
        result = proceed(call)
        if call.written or not isinstance(result, Tensor):
            return result
        is_mask = result.dtype == torch.bool and any(t.dtype != torch.bool for t in call.tensors)
        return self._tape.hold(result) if is_mask or call.name in optable.MAKES_MASKS else result


def _reach(fn: Callable[[Tensor], Any], x: Tensor) -> Reach:
    if not isinstance(x, Tensor):
        raise TypeError(f"x: expected a tensor, not {type(x).__name__}; let fn capture the rest")
    reach = Reach(fn, x)
    for path, value in reach.outputs.items():
        if value.numel() and not value.isfinite().any():
            raise ValueError(f"fn: its {path} is non-finite everywhere, so nothing can be seen")
    return reach


def _either(reach: Reach, outputs: Groups, inputs: Groups, holder: Any = None) -> Tensor:
    """Values catch a leak through `detach` or a comparison; gradients catch one in a backward."""
    found = reach.by_value(outputs, inputs, holder)
    if reach.has_gradient:
        found |= reach.by_gradient(outputs, inputs, exhaustive=False)
    return found


def _spread(mask: Tensor, tensor: Tensor) -> Tensor:
    return mask.view(*mask.shape, *[1] * (tensor.ndim - mask.ndim)).expand(tensor.shape)


def _narrow(chosen: Tensor, leaks: Callable[[Tensor], bool]) -> Tensor:
    """Halve a set of elements that leaks, down to a single one."""
    while (count := int(chosen.sum())) > 1:
        first = chosen & (chosen.flatten().cumsum(0).view(chosen.shape) <= count // 2)
        chosen = first if leaks(first) else chosen & ~first
    return chosen
