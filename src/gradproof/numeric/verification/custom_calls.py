"""The calls in a function whose backward somebody wrote by hand, each taken out on its own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradproof._torch import private, trees
from gradproof.numeric import floats
from gradproof.numeric.errors import Failed, call_theirs
from gradproof.numeric.rerun import foreign
from gradproof.numeric.rerun.function_mode import Call, Proceed, is_live, site
from gradproof.numeric.rerun.rerunner import Rerunner
from gradproof.report import Related
from gradproof.source.files import is_library
from gradproof.source.location import span
from gradproof.source.sites import Instruction
from gradproof.trace import optable


@dataclass(frozen=True)
class CustomCall:
    """A call of a custom `Function` or a registered operator, with copies of its arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    custom: Any  # the `Function` subclass, if it is one
    lines: list[Related]  # to show if it is to blame
    is_everything: bool = False  # the function makes no other call


def find(subject: Rerunner, dtype: torch.dtype | None) -> list[CustomCall]:
    """The first such call at each line."""
    found: dict[object, CustomCall] = {}
    ops: list[str] = []

    def alone(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def observe(call: Call, proceed: Proceed) -> Any:
        ops.append(call.op)
        is_custom = call.custom or foreign.is_foreign_operator(call.function)
        is_recorded = torch.is_grad_enabled() and not private.in_transform()
        if is_custom and is_recorded and any(map(is_live, call.tensors)):
            where, function = site(), call.function
            if (key := (where, call.custom or function)) not in found:
                args, kwargs = trees.replace(alone, (call.args, call.kwargs))
                if call.custom:
                    function = functools.partial(_apply, call.custom)
                function = functools.partial(function, **kwargs)
                found[key] = CustomCall(function, args, call.custom, blame(call, where))
        return proceed(call)

    if subject.native_run.has_custom_functions or subject.native_run.foreign:
        subject.values(dtype, observers=[observe])
    is_everything = sum(op not in optable.METADATA_ONLY for op in ops) == 1
    return [replace(call, is_everything=is_everything) for call in found.values()]


def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Each run patches `apply` anew, so it has to be looked up at the time of the call."""
    return call_theirs(function.apply, *args, **kwargs)


def blame(call: Call, where: Instruction) -> list[Related]:
    """The line of the call, and those of its backward if they are the user's."""
    name = call.name.removesuffix(".default")
    label = f"the backward of {name} is not the derivative of its forward"
    lines = [Related(label, where.location)]
    backward = inspect.unwrap(call.custom.backward) if call.custom else None
    code = getattr(backward, "__code__", None)
    if code and not is_library(code.co_filename):
        numbers = [number for _, _, number in code.co_lines() if number]
        first = next((n for n in numbers if n > code.co_firstlineno), max(numbers))
        body = span(code.co_filename, first, None, max(numbers), None)
        lines.append(Related(f"the backward of {name}", body))
    return lines


def estimators(subject: Rerunner) -> dict[type, int]:
    """The Functions that are straight-through estimators, each with its soft argument's place."""
    found = {}
    for call in find(subject, None):
        with suppress(Failed):  # It can't be called out of its context.
            if call.custom and (place := _soft_argument(call)) is not None:
                found[call.custom] = place
    return found


def _soft_argument(call: CustomCall) -> int | None:
    """One that gets the output's gradient as it is, though the output is flat in it."""
    alone = Rerunner("fn", call.function, call.args)
    with alone.run(None) as run:
        if list(run.outputs) != ["output"]:
            return None
        hard = run.values["output"]
        weight = floats.noise(hard, 0).bfloat16()
        gradients = run.gradients({"output": weight})
    for place, argument in enumerate(call.args):
        passed = gradients.get(id(argument))
        if passed is not None and passed.shape == weight.shape and (passed == weight).all():
            return place if _is_flat(alone, argument, hard) else None
    return None


def _is_flat(alone: Rerunner, argument: Tensor, hard: Tensor) -> bool:
    step = 2.0 ** -max(5, min(alone.native_run.bits, 24) // 2)

    def move(original: Tensor, copy: Tensor) -> None:
        if original is argument:
            copy.add_(copy.abs().clamp(min=floats.typical(copy) or 1), alpha=step)

    there = alone.values(None, adjust=move)["output"]
    # Zeros are left out, since a ReLU is flat there too; and a few elements may cross a jump.
    counted = hard != 0 if hard.any() else hard == 0
    return there.shape == hard.shape and bool((there == hard)[counted].float().mean() >= 0.8)
