"""A tensor gets a gradient and is never updated.

`.parameters()` does not look into plain lists and dicts, or at plain tensors. A parameter that is
cast or scaled as it is made is no longer a leaf. A layer built in `forward` is new on every step.
An optimizer knows only the parameters that existed when it was made, and `p = p - rate * p.grad`
changes a name, not a tensor.

Bad:

```python
import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [torch.nn.Linear(4, 4) for _ in range(2)]  # <- here
        self.head = torch.nn.Linear(4, 1)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return self.head(x)


model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
```

Fixed:

```python
import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([torch.nn.Linear(4, 4) for _ in range(2)])
        self.head = torch.nn.Linear(4, 1)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return self.head(x)


model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
```

Deliberate, and at most a note: inputs that require a gradient, and a network that is frozen by
leaving it out of the optimizer, if it was loaded or copied, is in eval mode, or is the part of a
model that comes before the trained head.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator

from gradproof.analysis import fixes
from gradproof.analysis.evidence.analysis import Analysis, also, at, parameters_that
from gradproof.analysis.evidence.blocking_cuts import rebound_leaves
from gradproof.report import Edit, Finding, Related, Severity
from gradproof.source import dataflow, syntax
from gradproof.source.location import Location
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import Leaf, Optimizer, bits


def find(analysis: Analysis) -> Iterator[Finding]:
    trace = analysis.trace
    yield from _non_leaves(analysis)
    for cut in trace.cuts_reaching_loss.values():
        if leaves := rebound_leaves(analysis, cut) & ~analysis.explained:
            label = "makes a new leaf, and the optimizer keeps the old one"
            fix = "change the tensor in place, under torch.no_grad()"
            yield _finding(analysis, list(trace.each(leaves)), "error", at(cut.site), label, fix)
    groups: dict[tuple[str, object], list[Leaf]] = {}
    for leaf in trace.each(analysis.has_gradient & ~analysis.explained):
        if not leaf.optimizers and not leaf.updated and (reason := _reason(analysis, leaf)):
            groups.setdefault(reason, []).append(leaf)
    for (kind, _), group in groups.items():
        yield _FINDINGS[kind](analysis, group)


def _reason(analysis: Analysis, leaf: Leaf) -> tuple[str, object] | None:
    """Why the leaf is left behind, with a key that is equal for leaves of the same cause."""
    trace = analysis.trace
    if leaf.lost_update and leaf.backwards > 1 and not analysis.stepped:
        return "rebound", leaf.lost_update
    if leaf in analysis.successors:
        return "successor", leaf.made and leaf.made.instruction
    trains = bool(analysis.stepped) or any(other.updated for other in trace.leaves)
    if not trains or not leaf.reached or leaf.differentiated:
        return None
    if leaf.times_recreated and leaf.backwards <= 1:
        is_layer = leaf.is_parameter and not leaf.loaded and not leaf.grad_read
        return ("rebuilt", leaf.made and leaf.made.instruction) if is_layer and leaf.made else None
    if (computed := trace.long_lived.get(leaf.bit)) is not None:
        if leaf.unregistered_attribute or (
            leaf.made and computed.site.location.line == leaf.made.location.line
        ):
            return "non-leaf", computed.site.instruction
    if leaf.unregistered_attribute and any(
        other.model is leaf.model for other in trace.each(analysis.expected_to_train)
    ):
        if not leaf.is_input and not (leaf.grad_read and not leaf.is_parameter):
            return "hidden", (leaf.unregistered_attribute, leaf.model)
    if not leaf.is_parameter and (leaf.is_input or leaf.grad_read or leaf.backwards < 2):
        return None
    # Data is given `requires_grad_()` for the sake of checkpoints; weights are made with it.
    made_as = (
        syntax.called_name(syntax.node_at(leaf.made.instruction)) if leaf.made else "requires_grad_"
    )
    is_data = not leaf.is_parameter and math.prod(leaf.shape) > 1
    if is_data and made_as.startswith(("requires_grad", "Variable")):
        return None
    return "left out", leaf.model


def _finding(
    analysis: Analysis,
    leaves: list[Leaf],
    severity: Severity,
    where: Location,
    label: str,
    fix: str,
    related: list[Related] | None = None,
    changes: list[Edit] | None = None,
) -> Finding:
    mask = bits(leaves)
    message = f"{parameters_that(mask, 'get')} a gradient and no update"
    names = analysis.names(mask) if severity == "note" else analysis.explain(mask)
    return Finding(
        "not-optimized",
        severity,
        message,
        fix,
        where,
        names,
        related or [],
        label,
        [],
        changes or [],
    )


def _origin(analysis: Analysis, leaf: Leaf) -> Site:
    return leaf.made or leaf.first_use or analysis.trace.backwards[0].site


def _rebound(analysis: Analysis, leaves: list[Leaf]) -> Finding:
    where = at(leaves[0].lost_update or _origin(analysis, leaves[0]))
    label = "makes a new tensor, and the model keeps the old one"
    fix = "update in place, under torch.no_grad(): p -= rate * p.grad"
    return _finding(
        analysis, leaves, "error", where, label, fix, also("it was made", leaves[0].made)
    )


def _successor(analysis: Analysis, leaves: list[Leaf]) -> Finding:
    label = "these take the place of parameters that the optimizer still holds"
    fix = "copy the values into the old ones: load_state_dict(), or copy_() under torch.no_grad()"
    return _finding(analysis, leaves, "error", at(_origin(analysis, leaves[0])), label, fix)


def _rebuilt(analysis: Analysis, leaves: list[Leaf]) -> Finding:
    site = _origin(analysis, leaves[0])
    leaves = [leaf for leaf in leaves if leaf in analysis.shown] or leaves  # one of each generation
    severity: Severity = "note" if site.third_party and not site.within("/torch/nn/") else "error"
    fix = "build it once, in __init__; nn.LazyLinear and its kin infer their input size"
    return _finding(
        analysis, leaves, severity, at(site), "makes new random weights on every step", fix
    )


def _non_leaf(analysis: Analysis, leaves: list[Leaf]) -> Finding:
    where = at(analysis.trace.long_lived[leaves[0].bit].site)
    return _finding(analysis, leaves, "error", where, _NON_LEAF_LABEL, _NON_LEAF_FIX)


_NON_LEAF_LABEL = "the result is computed from a leaf, so it is not one"
_NON_LEAF_FIX = "cast and scale first, and make the leaf last: nn.Parameter(tensor.to(dtype))"


def _non_leaves(analysis: Analysis) -> Iterator[Finding]:
    """The script crashed because it took a computed tensor for a leaf."""
    crash = analysis.trace.crash
    if "non-leaf" not in crash and "NoneType" not in crash:
        return
    for site, value in analysis.trace.non_leaves.items():
        updates = value.op in optable.SUMS and any(s.from_gradient for s in value.inputs)
        fix = (
            "update in place, under torch.no_grad(): p -= rate * p.grad"
            if updates
            else _NON_LEAF_FIX
        )
        names = analysis.explain(value.leaves)
        message = "a tensor that should train is not a leaf, so it has no .grad"
        yield Finding(
            "not-optimized", "error", message, fix, at(site), names, label=_NON_LEAF_LABEL
        )


def _hidden(analysis: Analysis, leaves: list[Leaf]) -> Finding:
    first = leaves[0]
    where = at(_origin(analysis, first))
    changes: list[Edit] = []
    for instruction in first.made.stack if first.made else ():
        node = syntax.node_at(instruction)
        for each in syntax.nodes_in(syntax.scope_of(node)) if node else ():
            if (
                isinstance(each, ast.Assign)
                and dataflow.holder(each.targets[0]) == f".{first.unregistered_attribute}"
            ):
                if isinstance(each.targets[0], ast.Attribute) and not changes:
                    where = at(syntax.locate(each.value, instruction.file))
                    of_modules = bool(first.made and first.made.within("/nn/modules/"))
                    changes = fixes.module_container(instruction, each.value, of_modules)
    label, fix = "a plain tensor is not among a module's parameters", "wrap it in nn.Parameter"
    if first.is_parameter:
        label = f"`.parameters()` does not look inside {first.unregistered_attribute}"
        fix = "use nn.ModuleList or nn.ModuleDict (nn.ParameterList for bare parameters)"
    frozen = all(leaf.in_eval for leaf in leaves)
    return _finding(analysis, leaves, "note" if frozen else "error", where, label, fix, [], changes)


def _left_out(analysis: Analysis, leaves: list[Leaf]) -> Finding:
    first, mask = leaves[0], bits(leaves)
    optimizer = _optimizer_for(analysis, mask)
    made = also("it was made", first.made)
    where = at(optimizer.made if optimizer and optimizer.made else _origin(analysis, first))
    if optimizer is not None and _is_stale(analysis, optimizer, leaves):
        orphans = optimizer.trained & analysis.starved
        analysis.explain(orphans, Related("it was replaced after the optimizer was made", where))
        label = "holds the parameters from before they were replaced"
        fix = "make the optimizer after the model has its final layers"
        return _finding(analysis, leaves, "error", where, label, fix, made)
    if optimizer is not None and all(leaf.unfrozen_at > optimizer.born for leaf in leaves):
        fix = "pass them to optimizer.add_param_group() when they are unfrozen"
        return _finding(
            analysis, leaves, "warning", where, "was made while they were frozen", fix, made
        )
    frozen = all(leaf.loaded or leaf.in_eval for leaf in leaves) or _is_backbone(analysis, leaves)
    fix = "give them to the optimizer; if they are meant to stay fixed, call requires_grad_(False)"
    label = "they are in no optimizer"
    return _finding(analysis, leaves, "note" if frozen else "warning", where, label, fix, made)


def _optimizer_for(analysis: Analysis, leaves: int) -> Optimizer | None:
    """The optimizer that steps on the same loss."""
    used = 0
    for backward in analysis.trace.backwards:
        used |= backward.used if backward.reached & leaves else 0
    return max(analysis.stepped, key=lambda o: (bool(o.leaves & used), o.count), default=None)


def _is_stale(analysis: Analysis, optimizer: Optimizer, leaves: list[Leaf]) -> bool:
    """Were they put in after the optimizer was made, in its model or in place of its own?"""
    orphans = list(analysis.trace.each(optimizer.trained & analysis.starved))
    replaced = any(orphan.first_use is None for orphan in orphans)
    if optimizer.made is None:
        return any(orphan.model is None and not orphan.name for orphan in orphans)
    same_model = any(
        other.model is leaves[0].model for other in analysis.trace.each(optimizer.leaves)
    )
    return all(leaf.born > optimizer.born for leaf in leaves) and (
        replaced or (same_model and not leaves[0].loaded)
    )


def _is_backbone(analysis: Analysis, leaves: list[Leaf]) -> bool:
    """Is it the early part of a model whose head trains, or of unknown origin and upstream?"""
    mask = bits(leaves)
    chosen = any(
        other.model is leaves[0].model for other in analysis.trace.each(analysis.expected_to_train)
    )
    if not chosen and leaves[0].made is not None:
        return False
    users = [
        value
        for backward in analysis.trace.backwards
        for value in backward.values
        if any(source.leaf and source.leaves & mask for source in value.inputs)
    ]
    is_upstream = not any(value.leaves & analysis.expected_to_train for value in users)
    return leaves[0].model is not None and (is_upstream or leaves[0].made is None and not chosen)


_FINDINGS = {
    "rebound": _rebound,
    "successor": _successor,
    "rebuilt": _rebuilt,
    "non-leaf": _non_leaf,
    "hidden": _hidden,
    "left out": _left_out,
}
