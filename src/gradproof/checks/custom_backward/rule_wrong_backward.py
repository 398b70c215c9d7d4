"""A custom `autograd.Function` has a backward that is not the derivative of its forward.

PyTorch takes the backward on trust, and so it does for a `torch.library` operator. gradproof calls
each again on copies of the real arguments, in their own precision, and compares the backward with
differences of the forward. That happens in a forked process which can change nothing. What can't
run there, such as a CUDA kernel, is checked once `gradproof run` has stopped the script. The rest
is listed as not seen: a Function that is random, writes files, talks to other processes or is given
modules. A difference under 2%, or a factor within 1%, passes; `gradproof.verify` is stricter.

The rule also reports a checkpoint whose recomputation differs from its forward by more than 2%.
Under DistributedDataParallel, it warns of an in-place `all_reduce` inside the loss, and of a gather
or a sum whose backward sums nothing, unless the loss is multiplied by the number of ranks.

Bad:

```python
import torch


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] ** 2  # <- here


weight = torch.randn(5, requires_grad=True)
Cube.apply(weight).sum().backward()
```

Fixed:

```python
import torch


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * 3 * ctx.saved_tensors[0] ** 2


weight = torch.randn(5, requires_grad=True)
Cube.apply(weight).sum().backward()
```

Deliberate, and a note: a forward that is piecewise constant or the identity (surrogate gradients,
gradient reversal), and a backward that passes the gradient straight through or clips it. In an
installed library, so is a backward that gives no gradient, or whose forward has kinks or jumps.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import also, at
from gradproof.checks.custom_backward.records import Derivative, Derivatives
from gradproof.source import files, syntax
from gradproof.source.location import Location
from gradproof.source.sites import Instruction, Site
from gradproof.trace.mismatch import Mismatch

TRAITS = Traits(order=80)

_TOLERANCE = 0.02  # iterative solvers and approximations are seldom better than this
_FACTOR_TOLERANCE = 0.01


def find(analysis: Analysis) -> Iterator[Claim]:
    by_function: dict[tuple[str, Site], list[Derivative]] = {}
    for found in analysis.trace.run_records[Derivatives]:
        if found.mismatch.gap > (_FACTOR_TOLERANCE if found.mismatch.factor else _TOLERANCE):
            by_function.setdefault((found.function, found.site), []).append(found)
    for arguments in by_function.values():
        # If the gradient of one argument is a surrogate, the others follow from that surrogate.
        found = min(arguments, key=lambda d: (not d.mismatch.is_flat, d.mismatch.is_absent))
        yield _claim(found, _excuse(found) or _serves_own_optimizer(analysis, found))


def _claim(found: Derivative, excuse: str) -> Claim:
    mismatch, backward = found.mismatch, _last_return(found.backward)
    details = [
        f"along one direction of {found.argument}, the forward's slope is "
        f"{mismatch.measured:.4g} and the backward gives {mismatch.claimed:.4g}"
    ]
    if excuse:
        details.append(f"probably meant: {excuse}")
    fix, location = f"{_fix(mismatch)}; check it with gradproof.verify", backward
    related = also("it is applied", found.site)
    if _is_installed(found):
        fix = "update the library or use a plain PyTorch version; check it with gradproof.verify"
        location, related = at(found.site), also("the library's backward", backward)
    return Claim(
        Damage.NONE if excuse else Damage.SEVERE,
        location,
        f"the backward of {found.function} is not the derivative of its forward",
        f"the gradient for {found.argument} is off",
        f"nothing, if that is meant; otherwise {fix}" if excuse else fix,
        related=related,
        details=details,
        stands_alone=True,
    )


def _fix(mismatch: Mismatch) -> str:
    if mismatch.ignores_upstream:
        return "multiply the derivative by the incoming gradient"
    if mismatch.factor:
        return f"it is {mismatch.factor:.3g} times the derivative everywhere: look for a constant"
    return "derive it again, and return the gradients in the order of forward's arguments"


def _excuse(found: Derivative) -> str:
    """The well-known pattern, if any, in which a backward is not the derivative."""
    mismatch = found.mismatch
    if mismatch.is_flat:
        return "its forward is piecewise constant, so the backward is a surrogate"
    if mismatch.is_identity:
        return "its forward is the identity, so it is there to change the gradient"
    if mismatch.passes_through:
        return "it passes the gradient straight through"
    if not (mismatch.is_linear or mismatch.ignores_upstream):
        return "it clips or filters the gradient"
    if _is_installed(found) and mismatch.is_absent:
        return "the library treats this argument as a constant"
    if _is_installed(found) and not mismatch.is_smooth:
        return "its forward has kinks or jumps, so the library's backward may be a surrogate"
    return ""


def _serves_own_optimizer(analysis: Analysis, found: Derivative) -> str:
    """As GPyTorch's natural gradients do."""
    folders = found.backward[0].file.replace("\\", "/").split("/")
    is_own = _is_installed(found) and any(each.package in folders for each in analysis.stepped)
    return "the library's own optimizer steps by it, as with natural gradients" * is_own


def _is_installed(found: Derivative) -> bool:
    return files.is_library(found.backward[0].file)


def _last_return(instructions: tuple[Instruction, ...]) -> Location:
    for instruction in reversed(instructions):
        statement = syntax.statement_of(syntax.node_at(instruction))
        if isinstance(statement, ast.Return):
            return at(syntax.locate(statement, instruction.file))
    return at(instructions[-1])
