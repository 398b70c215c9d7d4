"""A custom `autograd.Function` has a backward that is not the derivative of its forward.

PyTorch takes the backward on trust. gradproof calls the Function again, once per class, on float64
copies of the real inputs, and compares it with finite differences along random directions. The
random state is put back. A Function that keeps state, talks to other processes, is given callables
or comes from a library is not called again, and is listed as unobserved. A difference under 2%
passes; `gradproof.verify` is stricter.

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
gradient reversal), and a backward that passes the gradient straight through or clips it.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradproof.analysis.evidence.analysis import Analysis, also, at
from gradproof.report import Finding
from gradproof.source import syntax
from gradproof.source.location import Location
from gradproof.source.sites import Instruction


def find(analysis: Analysis) -> Iterator[Finding]:
    for found in analysis.trace.derivatives:
        details = [
            f"along a random direction of {found.argument}, the forward's slope is "
            f"{found.expected:.4g} and the backward gives {found.got:.4g}"
        ]
        fix = "derive it again, and return the gradients in the order of forward's arguments"
        if found.ignores_upstream:
            fix = "multiply the derivative by the incoming gradient"
        elif found.ratio:
            fix = f"it is {found.ratio:.4g} times the derivative everywhere: look for a constant"
        if found.excuse:
            details.append(f"probably meant: {found.excuse}")
        yield Finding(
            "wrong-backward",
            "note" if found.excuse else "error",
            f"the backward of {found.function} is not the derivative of its forward",
            f"{fix}; check it with gradproof.verify",
            _last_return(found.backward),
            related=also("it is applied", found.site),
            label=f"the gradient for {found.argument} is off",
            details=details,
        )


def _last_return(instructions: tuple[Instruction, ...]) -> Location:
    for instruction in reversed(instructions):
        statement = syntax.statement_of(syntax.node_at(instruction))
        if isinstance(statement, ast.Return):
            return at(syntax.locate(statement, instruction.file))
    return at(instructions[-1])
