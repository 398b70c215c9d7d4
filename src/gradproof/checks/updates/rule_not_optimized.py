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

from gradproof.analysis.claims import EVERYTHING, Claim, Damage, Repair, Traits
from gradproof.analysis.cut_uses import has_weights, split_loss
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import also, at
from gradproof.checks.cuts.starving import rebound_leaves
from gradproof.report import Related
from gradproof.source import dataflow, syntax
from gradproof.source.location import Location
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import (
    Backward,
)
from gradproof.trace.training import Leaf, Optimizer, bits

TRAITS = Traits(order=120, not_training=True)

_TAKE_TARGETS = optable.LOSSES - {"cdist", "cosine_similarity"} | {"sub"}


def find(analysis: Analysis) -> Iterator[Claim]:
    trace = analysis.trace
    yield from _non_leaves(analysis)
    for cut in trace.cuts_reaching_loss.values():
        if leaves := rebound_leaves(analysis, cut):
            label = "makes a new leaf, and the optimizer keeps the old one"
            fix = "change the tensor in place, under torch.no_grad()"
            yield _claim(list(trace.each(leaves)), Damage.SEVERE, at(cut.site), label, fix)
    groups: dict[tuple[str, object], list[Leaf]] = {}
    for leaf in trace.each(analysis.has_gradient & ~analysis.working_copies & ~analysis.masters):
        is_alone = not (leaf.optimizers or leaf.has_moved) or _was_dropped(analysis, leaf)
        if is_alone and not leaf.updated and (reason := _reason(analysis, leaf)):
            groups.setdefault(reason, []).append(leaf)
    for (kind, _), group in groups.items():
        yield _CLAIMS[kind](analysis, group)


def _was_dropped(analysis: Analysis, leaf: Leaf) -> bool:
    """Has a new optimizer taken over from its own, with only some of the parameters?"""
    return bool(leaf.optimizers) and all(
        old.earlier_calls
        and not old.calls
        and any(new.born > old.born and new.leaves & old.leaves for new in analysis.stepped)
        for old in leaf.optimizers
    )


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
    return _why_missed(analysis, leaf)


def _why_missed(analysis: Analysis, leaf: Leaf) -> tuple[str, object] | None:
    """The reason for a leaf that lasts from step to step, while others train."""
    if not leaf.is_parameter and _is_differentiated_input(analysis, leaf):
        return None
    if (computed := analysis.trace.long_lived.get(leaf.bit)) is not None:
        if leaf.unregistered_attribute or (leaf.made and leaf.model is None):
            return "non-leaf", computed.site.instruction
    if not leaf.is_parameter and not _is_weight(analysis, leaf):
        return None
    if leaf.unregistered_attribute and not leaf.is_input and _model_trains(analysis, leaf):
        return "hidden", (leaf.unregistered_attribute, leaf.model)
    return "left out", leaf.model


def _is_differentiated_input(analysis: Analysis, leaf: Leaf) -> bool:
    """Does it go into a layer as data, and require a gradient for du/dx, as in a PINN?"""
    values = [value for backward in analysis.trace.backwards for value in backward.values]
    data = (value.inputs[0] for value in values if has_weights(value) and value.inputs)
    is_data = any(
        each.leaves & leaf.bit and not each.leaves & analysis.expected_to_train for each in data
    )
    return is_data and any(v.op == optable.GRADIENT and v.leaves & leaf.bit for v in values)


def _model_trains(analysis: Analysis, leaf: Leaf) -> bool:
    return any(
        other.model is leaf.model for other in analysis.trace.each(analysis.expected_to_train)
    )


def _is_weight(analysis: Analysis, leaf: Leaf) -> bool:
    """A plain tensor that requires a gradient may be data, a first state, or a constant zero."""
    is_reused = leaf.backwards >= min(2, analysis.trace.backward_calls)
    if leaf.is_input or leaf.grad_read or not is_reused:
        return False
    return not any(_is_data_in(backward, leaf) for backward in analysis.trace.backwards)


def _is_data_in(backward: Backward, leaf: Leaf) -> bool:
    """Does it go into a layer as its input, or into the loss as a target or as an offset?"""
    if not backward.reached & leaf.bit:
        return False
    terms = [term for _, term in split_loss(backward, EVERYTHING)[1] if term.leaves & leaf.bit]
    if terms and all(term.leaf is leaf for term in terms):
        return True
    for value in backward.values if math.prod(leaf.shape) > 1 else ():
        alone = [source for source in value.inputs if source.leaves == leaf.bit]
        if alone and value.leaves != leaf.bit and not leaf.unregistered_attribute:
            is_target = value.op in _TAKE_TARGETS
            if is_target or (has_weights(value) and alone[0] is value.inputs[0]):
                return True
    return False


def _claim(
    leaves: list[Leaf],
    damage: Damage,
    where: Location,
    label: str,
    fix: str,
    related: list[Related] | None = None,
    repair: Repair | None = None,
) -> Claim:
    claim = Claim(damage, where, "a gradient and no update", label, fix, verb="get")
    claim.leaves, claim.related, claim.repair = bits(leaves), related or [], repair
    return claim


def _origin(analysis: Analysis, leaf: Leaf) -> Site:
    return leaf.made or leaf.first_use or analysis.trace.backwards[0].site


def _rebound(analysis: Analysis, leaves: list[Leaf]) -> Claim:
    site = leaves[0].lost_update or _origin(analysis, leaves[0])
    label = "makes a new tensor, and the model keeps the old one"
    fix = "update in place, under torch.no_grad(): p -= rate * p.grad"
    made = also("it was made", leaves[0].made)
    return _claim(
        leaves, Damage.SEVERE, at(site), label, fix, made, Repair("in place", site.instruction)
    )


def _successor(analysis: Analysis, leaves: list[Leaf]) -> Claim:
    label = "these take the place of parameters that the optimizer still holds"
    fix = "copy the values into the old ones: load_state_dict(), or copy_() under torch.no_grad()"
    if any(analysis.successors[leaf].shape != leaf.shape for leaf in leaves):
        fix = "give them to the optimizer with add_param_group(), or make a new optimizer"
    where = at(leaves[0].attached or _origin(analysis, leaves[0]))
    claim = _claim(leaves, Damage.SEVERE, where, label, fix)
    claim.explains = bits(analysis.successors[leaf] for leaf in leaves)
    claim.step = 1 + max(analysis.successors[leaf].gradients.last for leaf in leaves)
    return claim


def _rebuilt(analysis: Analysis, leaves: list[Leaf]) -> Claim:
    site = _origin(analysis, leaves[0])
    leaves = [leaf for leaf in leaves if leaf in analysis.shown] or leaves  # one of each generation
    damage: Damage = (
        Damage.NONE if site.third_party and not site.within("/torch/nn/") else Damage.SEVERE
    )
    fix = "build it once, in __init__; nn.LazyLinear and its kin infer their input size"
    return _claim(leaves, damage, at(site), "makes new random weights on every step", fix)


def _non_leaf(analysis: Analysis, leaves: list[Leaf]) -> Claim:
    site = analysis.trace.long_lived[leaves[0].bit].site
    repair = Repair("cast first", site.instruction)
    return _claim(leaves, Damage.SEVERE, at(site), _NON_LEAF_LABEL, _NON_LEAF_FIX, repair=repair)


_NON_LEAF_LABEL = "the result is computed from a leaf, so it is not one"
_NON_LEAF_FIX = "cast and scale first, and make the leaf last: nn.Parameter(tensor.to(dtype))"


def _non_leaves(analysis: Analysis) -> Iterator[Claim]:
    """The script crashed because it took a computed tensor for a leaf."""
    crash = analysis.trace.crash
    if "non-leaf" not in crash and ("NoneType" not in crash or analysis.stepped):
        return
    for site, value in analysis.trace.non_leaves.items():
        updates = value.op in optable.SUMS and any(s.from_gradient for s in value.inputs)
        fix = (
            "update in place, under torch.no_grad(): p -= rate * p.grad"
            if updates
            else _NON_LEAF_FIX
        )
        message = "a tensor that should train is not a leaf, so it has no .grad"
        yield Claim(Damage.SEVERE, at(site), message, _NON_LEAF_LABEL, fix, leaves=value.leaves)


def _hidden(analysis: Analysis, leaves: list[Leaf]) -> Claim:
    first = leaves[0]
    where = at(_origin(analysis, first))
    repair = None
    for instruction in first.made.stack if first.made else ():
        node = syntax.node_at(instruction)
        for each in syntax.nodes_in(syntax.scope_of(node)) if node else ():
            if (
                isinstance(each, ast.Assign)
                and dataflow.holder(each.targets[0]) == f".{first.unregistered_attribute}"
            ):
                if isinstance(each.targets[0], ast.Attribute) and not repair:
                    where = at(syntax.locate(each.value, instruction.file))
                    repair = Repair("register", instruction, each.value, first)
    label, fix = "a plain tensor is not among a module's parameters", "wrap it in nn.Parameter"
    if first.is_parameter:
        label = f"`.parameters()` does not look inside {first.unregistered_attribute}"
        fix = "use nn.ModuleList or nn.ModuleDict (nn.ParameterList for bare parameters)"
    frozen = all(leaf.in_eval for leaf in leaves)
    return _claim(leaves, Damage.NONE if frozen else Damage.SEVERE, where, label, fix, [], repair)


def _left_out(analysis: Analysis, leaves: list[Leaf]) -> Claim:
    first, mask = leaves[0], bits(leaves)
    optimizer = _optimizer_for(analysis, mask)
    made = also("it was made", first.made)
    where = at(optimizer.made if optimizer and optimizer.made else _origin(analysis, first))
    if optimizer is not None and _is_stale(analysis, optimizer, leaves):
        label = "holds the parameters from before they were replaced"
        fix = "make the optimizer after the model has its final layers"
        claim = _claim(leaves, Damage.SEVERE, where, label, fix, made)
        claim.explains = optimizer.trained & (analysis.starved | analysis.stopped)
        claim.stop = Related("it was replaced after the optimizer was made", where)
        return claim
    if optimizer is not None and all(leaf.unfrozen_at > optimizer.born for leaf in leaves):
        fix = "pass them to optimizer.add_param_group() when they are unfrozen"
        return _claim(leaves, Damage.PARTIAL, where, "was made while they were frozen", fix, made)
    is_fixed = all(
        leaf.loaded or leaf.in_eval or _is_first_state(analysis, leaf) for leaf in leaves
    )
    frozen = is_fixed or _is_backbone(analysis, leaves)
    fix = "give them to the optimizer; if they are meant to stay fixed, call requires_grad_(False)"
    label = "they are in no optimizer"
    return _claim(leaves, Damage.NONE if frozen else Damage.PARTIAL, where, label, fix, made)


def _is_first_state(analysis: Analysis, leaf: Leaf) -> bool:
    """A plain tensor that a recurrent layer starts from need not be meant to be learnt."""
    return not leaf.is_parameter and any(
        source.leaves == leaf.bit and value.op.removesuffix("_cell") in optable.RECURRENT
        for backward in analysis.trace.backwards
        for value in backward.values
        for source in value.inputs[1 : 3 if "lstm" in value.op else 2]
    )


def _optimizer_for(analysis: Analysis, leaves: int) -> Optimizer | None:
    """The optimizer that steps on the same loss, and holds the most similar parameters."""
    used = 0
    for backward in analysis.trace.backwards:
        used |= backward.used if backward.reached & leaves else 0
    model = next(analysis.trace.each(leaves)).model
    kin = bits(leaf for leaf in analysis.trace.leaves if leaf.model is model)
    return max(
        analysis.stepped,
        key=lambda each: (bool(each.leaves & used), bool(each.leaves & kin), each.count),
        default=None,
    )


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
    chosen = _model_trains(analysis, leaves[0])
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


_CLAIMS = {
    "rebound": _rebound,
    "successor": _successor,
    "rebuilt": _rebuilt,
    "non-leaf": _non_leaf,
    "hidden": _hidden,
    "left out": _left_out,
}
