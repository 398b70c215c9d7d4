"""`influence`: which elements of the input can each part of the output send gradient to?"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradproof.numeric.dependence.sampling import Groups, Reach
from gradproof.numeric.errors import Inconclusive, their_errors_as_raised
from gradproof.numeric.results import Influence
from gradproof.report import wording

Axes = int | Sequence[int] | None

_MOST_PASSES = 4096
_LARGEST_MAP = 1 << 25


def influence(
    fn: Callable[[Any], Any], x: Any, *, axis: Axes = None, output_axis: Axes = None
) -> Influence:
    """Which elements of `x` can each element of `fn(x)` send gradient to?

    `axis` keeps those axes of `x` and of the output, and merges the others, which is far
    cheaper. `output_axis` chooses other axes for the output; `()` merges all of it. Integers
    have no gradient, so for token ids the map shows which outputs change when one is replaced.

    >>> a, b = torch.ones(4), torch.ones(4)
    >>> influence(lambda a: (3 * a**3 - b**2)[1:3].sum(), a).map.tolist()
    [False, True, True, False]
    """
    try:
        with their_errors_as_raised():
            return _influence(Reach(fn, x), axis, output_axis)
    except Inconclusive as reason:
        raise ValueError(f"fn: {reason}") from None


def _influence(reach: Reach, axis: Axes, output_axis: Axes) -> Influence:
    inputs, input_shapes = along(reach.inputs, axis, "axis")
    if output_axis is None:
        outputs, output_shapes = along(reach.outputs, axis, "axis", lenient=True)
    else:
        outputs, output_shapes = along(reach.outputs, output_axis, "output_axis")
    passes = outputs.count if reach.has_gradient else inputs.count
    if passes > _MOST_PASSES or outputs.count * inputs.count > _LARGEST_MAP:
        raise ValueError(
            f"axis: a map of {outputs.count:,} outputs by {inputs.count:,} inputs is too large. "
            "Keep only the axis that matters, as in axis=1 for the positions of a batch."
        )

    if reach.has_gradient:
        found = reach.by_gradient(outputs, inputs, exhaustive=True)
    else:
        found = reach.by_value(outputs, inputs)
    names = {reach.subject.name_of(key): shape for key, shape in input_shapes.items()}
    ranks = {path: len(shape) for path, shape in output_shapes.items()}
    return Influence(_cut_up(found, output_shapes, names), list(_notes(reach)), ranks)


def _cut_up(
    matrix: Tensor, outputs: dict[str, torch.Size], inputs: dict[str, torch.Size]
) -> dict[tuple[str, str], Tensor]:
    """A map for each pair of an output and an input."""
    maps = {}
    rows = matrix.split([shape.numel() for shape in outputs.values()])
    for (path, output_shape), row in zip(outputs.items(), rows, strict=True):
        blocks = row.split([shape.numel() for shape in inputs.values()], dim=1)
        for (name, shape), block in zip(inputs.items(), blocks, strict=True):
            maps[path, name] = block.reshape(output_shape + shape)
    return maps


def _notes(reach: Reach) -> Iterator[str]:
    method = "gradients" if reach.has_gradient else "replacing the integers,"
    yield f"from {method} at {wording.count(reach.points, 'point')}"
    if not reach.is_settled:
        yield "new points were still adding to the map, so it may be incomplete"
    if reach.dtype is None:
        yield "fn can't run in float64, so influence as faint as rounding is left out"
    if reach.subject.native_run.is_compiled:
        yield "compiled code was run eagerly"
    if not all(bool(value.isfinite().all()) for value in reach.outputs.values()):
        yield "the output is non-finite at x; non-finite gradients count as no influence"


def along(
    tensors: Mapping[Any, Tensor], axes: Axes, argument: str, *, lenient: bool = False
) -> tuple[Groups, dict[Any, torch.Size]]:
    """A group for each position along `axes` in each tensor, and the shapes of the positions."""
    labels, shapes, count = {}, {}, 0
    for key, tensor in tensors.items():
        kept = _normalized(axes, tensor, argument, lenient)
        shapes[key] = torch.Size(tensor.shape[axis] for axis in kept)
        form = [size if axis in kept else 1 for axis, size in enumerate(tensor.shape)]
        numbers = torch.arange(count, count + shapes[key].numel(), device="cpu")
        labels[key] = numbers.view(form).expand(tensor.shape)
        count += shapes[key].numel()
    return Groups(labels, count), shapes


def _normalized(axes: Axes, tensor: Tensor, argument: str, lenient: bool) -> list[int]:
    if axes is None:
        return list(range(tensor.ndim))
    given = list(axes) if isinstance(axes, Sequence) else [axes]
    if not all(isinstance(axis, int) for axis in given):
        raise TypeError(f"{argument}: expected an integer or a tuple of them, not {axes!r}")
    valid = [axis for axis in given if -tensor.ndim <= axis < tensor.ndim]
    if valid != given and not lenient:
        raise ValueError(f"{argument}: a tensor of shape {tuple(tensor.shape)} has no axis {axes}")
    return sorted({axis % tensor.ndim for axis in valid})
