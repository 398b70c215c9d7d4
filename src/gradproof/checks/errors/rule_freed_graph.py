"""Backward runs through a graph that an earlier backward has freed.

A tensor was carried from one backward pass into the next together with its history: a recurrent
state, a running total, something computed once before the loop, or a value that two losses share.
`retain_graph=True` silences the error, but it keeps every step's graph alive and sends gradient
through weights that have since changed.

Bad:

```python
import torch

cell = torch.nn.GRUCell(2, 3)
optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
state = torch.zeros(4, 3)
for _ in range(3):
    state = cell(torch.randn(4, 2), state)  # <- here
    optimizer.zero_grad()
    state.square().mean().backward()
    optimizer.step()
```

Fixed:

```python
import torch

cell = torch.nn.GRUCell(2, 3)
optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
state = torch.zeros(4, 3)
for _ in range(3):
    state = cell(torch.randn(4, 2), state.detach())
    optimizer.zero_grad()
    state.square().mean().backward()
    optimizer.step()
```

Deliberate: nothing is reported unless PyTorch raises.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradproof.analysis.claims import EVERYTHING, Claim, Damage, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import also, at
from gradproof.source import dataflow, syntax
from gradproof.source.location import Location
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import (
    Reuse,
    Value,
)

TRAITS = Traits(order=10, needs_operations=False, exact_step=True, grows_with_steps=True)

_MESSAGE = "backward runs through a graph that has been freed"
_CACHES = ("cache", "lru_cache", "cached_property")
_SETTERS = ("setattr", "register_buffer", "setdefault")


def find(analysis: Analysis) -> Iterator[Claim]:
    for reuse in () if analysis.is_intended("a second time") else analysis.trace.reuses.values():
        site, label, fix = _describe(analysis, reuse)
        where, related = at(site), []
        if reuse.carried is not None and reuse.earlier is not None:
            related += also("the tensor was made, before the earlier backward,", reuse.carried.site)
            related += also("its graph was freed", reuse.earlier.site)
        if cache := _cache_of(reuse):
            where, label = cache, "keeps the tensor, with its graph, for later steps"
            fix = "don't cache what depends on a parameter that trains: compute it on every step"
        if reuse.used_again is not None and at(reuse.used_again.site) != where:
            related += also("it is used again", reuse.used_again.site)
        step = reuse.backward.step
        # The run ended here, so it shows nothing about what would train.
        yield Claim(
            Damage.SEVERE,
            where,
            _MESSAGE,
            label,
            fix,
            related=related,
            step=step,
            explains=EVERYTHING,
        )


def _cache_of(reuse: Reuse) -> Location | None:
    """Where a function stored a result that it computes only once, and hands out ever after."""
    carried, again = reuse.carried, reuse.used_again
    if carried is None or again is None or again.serial < reuse.freed_at:
        return None
    made = syntax.node_at(carried.site.instruction)
    if made is None or carried.site.third_party or _is_recomputed(carried, reuse):
        return None
    scope = syntax.scope_of(made)
    if isinstance(scope, ast.Module) or scope.name == "__init__":
        return None
    caches = [each for each in scope.decorator_list if syntax.called_name(each) in _CACHES]
    keepers = [*_stores_of(made, scope), *caches]
    return next((at(syntax.locate(node, carried.site.instruction.file)) for node in keepers), None)


def _stores_of(made: ast.AST, scope: syntax.Scope) -> Iterator[ast.stmt | ast.expr]:
    """The statements that put the result where it outlives the call."""
    nodes = syntax.nodes_in(scope)
    outer = {name for n in nodes if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}
    for node in nodes:
        match node:
            case ast.Assign([target, *_], value) if getattr(target, "id", None) in {None, *outer}:
                if not isinstance(target, ast.Tuple) and made in dataflow.flows_from([value]):
                    yield node
            case ast.Call(_, arguments) if syntax.called_name(node) in _SETTERS:
                if made in dataflow.flows_from(arguments):
                    yield node


def _describe(analysis: Analysis, reuse: Reuse) -> tuple[Site, str, str]:
    carried, again, earlier = reuse.carried, reuse.used_again, reuse.earlier
    if carried is None or earlier is None or again is None:
        return (
            reuse.backward.site,
            "runs a second time on the same graph",
            ("compute the loss again before each backward"),
        )
    if earlier.site is not reuse.backward.site and not carried.leaves & earlier.used:
        first = next((value for value in earlier.values if carried in value.inputs), None)
        if first is not None and earlier.used:  # such as a discriminator's loss on live samples
            return (
                first.site,
                "takes the tensor with a history that this loss does not train",
                ("pass tensor.detach() here, and leave the graph to the loss that needs it"),
            )
        return (
            reuse.backward.site,
            "shares part of its graph with an earlier backward",
            ("add the losses and call backward once, or compute the shared part again"),
        )
    if again.serial < reuse.freed_at:
        return (
            reuse.backward.site,
            "shares part of its graph with an earlier backward",
            (
                "add the losses and call backward once, or detach the shared tensor in the loss "
                "that should not train it"
            ),
        )
    if not _is_recomputed(carried, reuse):
        return (
            again.site,
            "uses a tensor that was computed once, before an earlier backward",
            ("compute it again on every step; if it is meant to be constant, detach it"),
        )
    if again.op in optable.SUMS and again.scalar:
        return (
            again.site,
            "adds to a total that still holds an earlier step's graph",
            ("start the total from 0 on every step; for logging, add loss.item()"),
        )
    return (
        again.site,
        "uses a tensor from the previous step, with its history",
        ("detach it between steps: state = state.detach()"),
    )


def _is_recomputed(carried: Value, reuse: Reuse) -> bool:
    return any(v.site is carried.site and v.serial > reuse.freed_at for v in reuse.backward.values)
