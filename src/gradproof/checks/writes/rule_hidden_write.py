"""A write that autograd can't see makes a gradient wrong.

Writing through `.data`, or through a NumPy array that shares a tensor's memory, skips autograd's
safety check. If backward has saved the old numbers, it silently uses the new ones (an error). If
the tensor is an activation that goes on to the loss, the gradient is that of a function which was
never computed (a warning).

Bad:

```python
import torch

model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    out = model(torch.randn(8, 4)).sigmoid()
    loss = out.mean()
    picture = out.data.mul_(255)  # <- here
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
```

Fixed:

```python
import torch

model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    out = model(torch.randn(8, 4)).sigmoid()
    loss = out.mean()
    picture = out.detach() * 255
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
```

Deliberate: writes to weights between steps (averaging, clipping, pruning) and writes that change
nothing are not reported. Rounding an activation, masking with `-inf` and reassigning a buffer's
`.data` are notes.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import also, at, inside_library
from gradproof.source import dataflow, syntax
from gradproof.source.location import Location
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import (
    Value,
    Write,
)

TRAITS = Traits(order=70)

_MASK = -1e4
_USUAL_ADVICE = (
    "changes the numbers without telling autograd",
    "compute a new tensor instead (x = x * y, torch.where, gradproof.ops.apply_at), "
    "or write to a .clone() if it is only for display",
)
_ADVICE = {
    optable.NUMPY: (
        "the array and the tensor share memory",
        "give one of them a copy: array.copy()",
    ),
    optable.STEP: (
        "changes the weights, and PyTorch can't tell for this optimizer",
        "run every backward that needs these weights before the step",
    ),
    optable.IN_BACKWARD: (
        "its backward writes to a tensor that another operation has saved",
        "pass it a .clone(), or let its backward return a new tensor",
    ),
    "batch_norm": (
        "moves the running statistics that an earlier pass in eval mode has saved",
        "run the training pass first, or call backward between the two",
    ),
}
_ARRAY_WRITERS = ("fill", "sort", "put", "partition")
_ARGUMENT_WRITERS = ("copyto", "shuffle", "putmask", "place", "fill_diagonal")


def find(analysis: Analysis) -> Iterator[Claim]:
    for found in analysis.trace.overwrites.values():
        if found.write and found.write.changed and found.needed_by and not found.error:
            yield _claim(analysis, found.write, found.needed_by, saved=True)
    seen = {found.site.instruction for found in analysis.trace.overwrites.values()}
    for backward in analysis.trace.backwards:
        for value in backward.values:
            write = value.overwritten
            if write and write.changed and write.site.instruction not in seen:
                if value.leaves & analysis.trained_by(backward):
                    seen.add(write.site.instruction)
                    yield _claim(analysis, write, value.inputs[0], saved=False)


def _claim(analysis: Analysis, write: Write, victim: Value, saved: bool) -> Claim:
    where, related = at(write.site), inside_library(write.site)
    label, fix = _ADVICE.get(write.op, _USUAL_ADVICE)
    if write.op == optable.NUMPY and (statement := _array_write(write.site)) is not None:
        related += also("they begin to share it", write.site) if statement != where else []
        where, label = statement, "writes to an array that shares a tensor's memory"
    if saved:
        message = "backward uses a value that has been overwritten"
        related += also("the old value is needed for the gradient of the operation", victim.site)
    else:
        message = "an activation is changed behind autograd's back"
        related += also("the gradient is still that of the value made", victim.site)
    is_doubtful = _is_usual(write) or (write.site.third_party and not saved)
    # A step on a weight's copy, as in first-order MAML, leaves the derivative what it was.
    is_doubtful |= not saved and write.op in optable.UPDATES and _is_copy_of_leaf(victim)
    damage: Damage = Damage.NONE if is_doubtful else Damage.SEVERE if saved else Damage.PARTIAL
    leaves = victim.leaves & (analysis.expected_to_train or analysis.has_gradient)
    return Claim(
        damage,
        where,
        message,
        label,
        fix,
        leaves=leaves,
        related=related,
        step=write.step,
        stands_alone=not leaves & analysis.starved,
    )


def _is_copy_of_leaf(value: Value) -> bool:
    while value.op in ("clone", optable.OVERWRITTEN) and value.inputs:
        value = value.inputs[0]
    return value.leaf is not None


def _is_usual(write: Write) -> bool:
    """Rounding is a straight-through estimator, a huge negative a mask, and a buffer is state."""
    rounds = not optable.PIECEWISE_CONSTANT.isdisjoint(write.made_by)
    masks = write.fill is not None and (math.isinf(write.fill) or write.fill <= _MASK)
    return rounds or masks or write.in_function or write.on_constant


def _array_write(shared_at: Site) -> Location | None:
    """The statement that writes to the array which was shared at `shared_at`."""
    for instruction in shared_at.stack:
        node = syntax.node_at(instruction)
        if not isinstance(node, ast.Call):
            continue
        names = {dataflow.holder(argument) for argument in node.args} - {""}
        for statement in syntax.nodes_in(syntax.scope_of(node)):
            target = _written(statement)
            if target is not None and isinstance(statement, ast.stmt | ast.expr):
                if dataflow.holder(target) in names or node in dataflow.flows_from([target]):
                    return at(syntax.locate(statement, instruction.file))
    return None


def _written(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Assign([ast.Subscript(target)]) | ast.AugAssign(ast.Subscript(target)):
            return target
        case ast.AugAssign(target):
            return target
        case ast.Call(ast.Attribute(target, name)) if name in _ARRAY_WRITERS:
            return target
        case ast.Call(_, [target, *_]) if syntax.called_name(node) in _ARGUMENT_WRITERS:
            return target
        case ast.Call(keywords=keywords):
            return next((keyword.value for keyword in keywords if keyword.arg == "out"), None)
    return None
