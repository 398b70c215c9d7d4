"""The graph is connected, but the gradient dies on every step.

`round`, `sign` and `floor` have a derivative of zero. So have a softmax or a layer norm over one
element, a clamp whose input is always outside its range, a ReLU that is never on, and a product of
two zeros. `.grad` is then a tensor of zeros, not None, and nothing complains.

It is an error when a parameter that is meant to train gets only zeros in the whole run, and a
warning when a loss term dies in a step function beside one that lives, or cancels itself: a value
that is compared with its own copy, or the mean of a softmax. When nothing at all gets a gradient
other than zero, no excuse counts.

Bad:

```python
import torch

encoder, decoder = torch.nn.Linear(4, 2), torch.nn.Linear(2, 4)
optimizer = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()], lr=0.1)
for _ in range(3):
    x = torch.randn(8, 4)
    code = (4 * encoder(x)).round()  # <- here
    optimizer.zero_grad()
    (decoder(code) - x).square().mean().backward()
    optimizer.step()
```

Fixed:

```python
import torch
from gradproof.ops import straight_through

encoder, decoder = torch.nn.Linear(4, 2), torch.nn.Linear(2, 4)
optimizer = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()], lr=0.1)
for _ in range(3):
    x = torch.randn(8, 4)
    soft = 4 * encoder(x)
    code = straight_through(soft.round(), soft)
    optimizer.zero_grad()
    (decoder(code) - x).square().mean().backward()
    optimizer.step()
```

Deliberate: a gradient that is zero on some steps only (LoRA, zero gates, easy batches) is not
reported. Biases that cancel, a loss weight of 0, a satisfied hinge and a branch that was not
selected are notes.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradproof.analysis.claims import EVERYTHING, Claim, Damage, Traits
from gradproof.analysis.cut_uses import consumers_of, split_loss, takes_size
from gradproof.analysis.facts import DEAD_FOR, PATIENCE, Analysis
from gradproof.analysis.places import at, inside_library
from gradproof.report import Related
from gradproof.source import syntax
from gradproof.trace import optable
from gradproof.trace.records import (
    Backward,
    Value,
    behind,
    leaves_of,
)
from gradproof.trace.training import Leaf, bits

TRAITS = Traits(order=110, not_training=True, grows_with_steps=True, hidden_by_compile=True)

_STRUCTURAL = optable.PIECEWISE_CONSTANT | optable.DRAWS | {"normal"}
_HINGES = ("relu", "clamp", "clamp_min", "clamp_max", "maximum", "max", "minimum", "min")
_BOUNDS = {*_HINGES, "hardtanh", "where", "masked_fill"}
_MARGIN_LOSSES = ("triplet_margin_loss", "margin_ranking_loss", "hinge_embedding_loss")


_EQUAL = (
    "both sides are always equal, and both send a gradient",
    "detach the side that is the target, or compare with something else",
)
_OWN_TARGET = (
    "the target is always equal to the value itself",
    "take the target from other weights, such as a copy.deepcopy(), or from another input",
)
_ADDS_UP = (
    "probabilities add up to 1, so this is a constant",
    "weight them before they are added up",
)
_ALIAS = (
    "compares a weight with a tensor that shares its memory, so the distance is always 0",
    "keep a copy of the old weight: .detach().clone(), or copy.deepcopy(state_dict())",
)
_DISTANCES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div")


def find(analysis: Analysis) -> Iterator[Claim]:
    yield from _cancelling_terms(analysis)
    yield from _dead_ends(analysis)


def _dead_ends(analysis: Analysis) -> Iterator[Claim]:
    trace = analysis.trace
    meant = analysis.meant_to_learn
    alive, zeroing_ops = 0, []
    for backward in trace.backwards:
        reached, dead_ends = _spread(analysis, backward, backward.roots)
        alive |= reached
        zeroing_ops += [(backward, zeroing_op) for zeroing_op in dead_ends]
    zeros = analysis.never_nonzero | _died(analysis, meant)
    # An operation that is constant by its shape leaves rounding noise, not zeros.
    zeros |= (
        leaves_of(zeroing_op for _, zeroing_op in zeroing_ops if zeroing_op.constant_by_shape)
        & meant
        & ~alive
    )
    zeroing_ops.sort(key=lambda pair: _is_excused(analysis, *pair))
    for backward, zeroing_op in zeroing_ops:
        if leaves := zeros & leaves_of(_dead_inputs(analysis, zeroing_op)) & ~alive:
            leaves |= zeros & leaves_of(source for source in zeroing_op.inputs if source.leaf)
            zeros &= ~leaves
            yield _starves(analysis, backward, zeroing_op, leaves)
        elif _is_structural(zeroing_op) and zeroing_op.leaves & meant:
            if _kills_a_term(analysis, backward, zeroing_op):
                message = "a loss term sends no gradient"
                yield _claim(
                    zeroing_op, zeroing_op.leaves & meant, Damage.PARTIAL, message, backward.step
                )
    yield from _without_a_zeroing_op(analysis, zeros)


def _died(analysis: Analysis, meant: int) -> int:
    return bits(
        leaf
        for leaf in analysis.trace.each(meant)
        if leaf.nonzero_gradients.has_ended(leaf.gradients.last, DEAD_FOR)
    )


def _nothing_trains(analysis: Analysis) -> bool:
    is_whole = (
        analysis.expected_to_train
        and not analysis.has_gradient & analysis.expected_to_train & ~analysis.never_nonzero
    )
    return bool(is_whole and analysis.trace.steps >= PATIENCE and analysis.stepped)


def _is_structural(zeroing_op: Value) -> bool:
    return zeroing_op.op in _STRUCTURAL or zeroing_op.constant_by_shape


def _starves(analysis: Analysis, backward: Backward, zeroing_op: Value, leaves: int) -> Claim:
    damage: Damage = Damage.NONE if _is_excused(analysis, backward, zeroing_op) else Damage.SEVERE
    message, step = "a gradient of zero on every step", 0
    if not leaves & analysis.never_nonzero and not zeroing_op.constant_by_shape:
        step = max(leaf.nonzero_gradients.last for leaf in analysis.trace.each(leaves)) + 1
        has_converged = any(term is zeroing_op for _, term in split_loss(backward, EVERYTHING)[1])
        message = "a gradient of zero on every step now"
        damage = Damage.NONE if damage is Damage.NONE or has_converged else Damage.PARTIAL
    elif damage is Damage.NONE and _nothing_trains(analysis):
        damage = Damage.SEVERE if analysis.is_settled else Damage.PARTIAL
    claim = _claim(zeroing_op, leaves, damage, message, step)
    claim.verb, claim.explains = "get", leaves
    if damage is Damage.SEVERE:
        claim.stop = Related(f"the gradient dies: {claim.label}", claim.location)
    return claim


def _without_a_zeroing_op(analysis: Analysis, zeros: int) -> Iterator[Claim]:
    """The gradient gets to the last operation, or what became of it could not be seen."""
    trace, message = analysis.trace, "a gradient of zero on every step"
    if zeros and _nothing_trains(analysis) and trace.backwards:
        where, label = at(trace.backwards[-1].site), "no parameter gets anything from this"
        fix = "look for a factor of 0 in the loss, and for terms that cancel"
        yield Claim(Damage.SEVERE, where, message, label, fix, leaves=zeros, verb="get")
    for leaf in trace.each(zeros & analysis.never_nonzero):
        if leaf.first_use is None:
            continue
        damage: Damage = Damage.NONE
        label = "it is used here, and the loss does not depend on it"
        cancels = leaf.bit & analysis.cancelling_biases
        fix = "nothing, if it cancels, as a bias before a normalisation does" if cancels else ""
        if _is_unread_direction(analysis, leaf):
            damage, label = Damage.PARTIAL, "its reverse direction is read after its first token"
            fix = "take the final hidden states, or output[:, 0] for the reverse half"
        yield Claim(damage, at(leaf.first_use), message, label, fix, leaves=leaf.bit, verb="get")


def _is_unread_direction(analysis: Analysis, leaf: Leaf) -> bool:
    """The recurrent weights of a bidirectional layer, as PyTorch names them."""
    forward = leaf.name.removesuffix("_reverse")
    return forward != leaf.name and any(
        other.name == forward and other.model is leaf.model and other.nonzero_at
        for other in analysis.trace.leaves
    )


def _cancelling_terms(analysis: Analysis) -> Iterator[Claim]:
    always_zero = {
        site
        for site, found in analysis.trace.differences.items()
        if not found.was_nonzero and len(found.zero_steps) >= PATIENCE
    }
    for backward in analysis.trace.backwards:
        equal = [value for value in backward.values if value.site in always_zero]
        equal = [value for value in equal if not _is_idle(analysis, backward, value)]
        found = [(v, _EQUAL) for v in equal if sum(each.in_graph for each in v.inputs) > 1]
        found += [
            (value, _ALIAS if any(each.leaf for each in value.inputs) else _OWN_TARGET)
            for value in equal
            if _is_own_target(analysis, backward, value)
        ]
        found += [(total, _ADDS_UP) for total in _totals_of_softmaxes(backward)]
        for value, (label, fix) in found:
            if leaves := value.leaves & analysis.trained_by(backward):
                is_all = leaves & analysis.never_nonzero or _is_only_way(backward, value)
                if is_all and value.site.third_party and (label, fix) == _EQUAL:
                    fix = "check that the two sides are given different data"
                yield Claim(
                    Damage.SEVERE if is_all else Damage.PARTIAL,
                    at(value.site),
                    "the gradient of a loss term cancels",
                    label,
                    fix,
                    leaves=leaves,
                    excuse="it is a library's term" * (value.site.third_party and not is_all),
                    related=inside_library(value.site),
                    step=backward.step,
                )


def _is_only_way(backward: Backward, difference: Value) -> bool:
    """Does all of the gradient pass through it, and cancel?"""
    open_to = set(backward.roots)
    for value in backward.values:
        if value in open_to and value is not difference:
            open_to.update(value.inputs)
    is_two_sided = all(source.in_graph for source in difference.inputs)
    return is_two_sided and not any(value.leaf and value.in_graph for value in open_to)


def _is_idle(analysis: Analysis, backward: Backward, difference: Value) -> bool:
    """Is it the distance to a bound that holds so far, or a term with a weight of 0?"""
    left, right = sorted(difference.inputs[:2], key=lambda side: not side.in_graph)
    stops = () if right.in_graph else right.cuts
    is_derived = any(left.serial in cut.near and left.serial < cut.born for cut in stops)
    if {left.op, right.op} & _BOUNDS or (is_derived and not left.leaf):
        return left.op != right.op
    zeroing_ops = _spread(analysis, backward, backward.roots)[1]
    return difference in behind(k for k in zeroing_ops if k.scalar and k.op in optable.SCALINGS)


def _is_own_target(analysis: Analysis, backward: Backward, value: Value) -> bool:
    """`x - x.detach()` has a gradient, and many uses. Its size has none."""
    has_constant = not all(each.in_graph for each in value.inputs[:2])
    is_moving = backward.accumulates and all(each.rates[0] for each in analysis.stepped)
    if not (has_constant and is_moving):
        return False
    after = consumers_of(backward).get(value, [value])
    return value.op in _DISTANCES or all(map(takes_size, after))


def _totals_of_softmaxes(backward: Backward) -> Iterator[Value]:
    """The terms of the loss that sums and means alone have made of a softmax."""
    for total in split_loss(backward, EVERYTHING)[0]:
        value = total
        while value.op in optable.REDUCTIONS and value.in_graph:
            value = value.inputs[0]
        if total.scalar and value.op == "softmax" and not value.scalar:
            yield total


def _dead_inputs(analysis: Analysis, value: Value) -> list[Value]:
    if value.constant_by_shape:
        return list(value.inputs[:1])
    return [
        s for s in value.inputs if s.in_graph and analysis.trace.edges.get(value.edge(s)) is False
    ]


def _spread(analysis: Analysis, backward: Backward, starts: list[Value]) -> tuple[int, list[Value]]:
    """The leaves that a non-zero gradient can reach from `starts`, and where it dies on the way."""
    lit, alive, zeroing_ops = set(starts), 0, []
    for value in backward.values:
        if value in lit:
            dead = _dead_inputs(analysis, value)
            zeroing_ops += [value] if dead else []
            lit.update(source for source in value.inputs if source not in dead)
            alive |= value.leaves & ~leaves_of(value.inputs)
    return alive, zeroing_ops


def _is_excused(analysis: Analysis, backward: Backward, zeroing_op: Value) -> bool:
    """Is this a zero that training, or the next batch, is likely to end?"""
    if _is_structural(zeroing_op):
        return False
    live, dead = [s for s in zeroing_op.inputs if s.in_graph], _dead_inputs(analysis, zeroing_op)
    if zeroing_op.op in optable.PRODUCTS | optable.LAYERS:
        if zeroing_op.op == "linear" or zeroing_op.op.startswith("conv"):  # a bias ends no zero
            live = [source for source in zeroing_op.inputs[:2] if source.in_graph]
        learning = any(s.leaf.nonzero_at if s.leaf else s not in dead for s in live)
        is_too_soon = analysis.trace.backward_calls < 2 and not analysis.trace.snippet
        return learning or len(live) < 2 or is_too_soon
    if zeroing_op.op in optable.SELECTIONS | {optable.FUNCTION, optable.UNSEEN}:
        return True
    if len(dead) < len(live) or zeroing_op.site.third_party:
        return True
    # A hinge at the end of a term is a constraint that holds, unless it is the whole loss.
    _, terms = split_loss(backward, EVERYTHING)
    is_term = any(term is zeroing_op for _, term in terms) and len(terms) > 1
    return is_term and zeroing_op.op in _HINGES + _MARGIN_LOSSES


def _kills_a_term(analysis: Analysis, backward: Backward, zeroing_op: Value) -> bool:
    """Does some term depend on the leaves behind `zeroing_op` through nothing else?"""
    consumers = consumers_of(backward)
    for consumer in consumers.get(zeroing_op, ()):
        others = [
            source for source in consumer.inputs if source.in_graph and source is not zeroing_op
        ]
        is_target = consumer.op in optable.LOSSES | {"sub"} and others
        if is_target or (consumer.op == "mul" and any(other.leaf is None for other in others)):
            return False
    if zeroing_op.op in optable.DRAWS and any(
        c.site.library for c in consumers.get(zeroing_op, ())
    ):
        return False
    _, terms = split_loss(backward, EVERYTHING, analysis.trace.snippet)
    if any(
        value.serial in cut.near
        for root in backward.roots
        for cut in root.cuts
        for value in zeroing_op.inputs
    ):
        return False  # a straight-through estimator
    for _, term in terms[:32]:
        alive, zeroing_ops = _spread(analysis, backward, [term])
        if zeroing_op in zeroing_ops and not alive & zeroing_op.leaves & analysis.trained_by(
            backward
        ):
            return True
    return False


def _claim(zeroing_op: Value, leaves: int, damage: Damage, message: str, step: int) -> Claim:
    label, fix = _describe(zeroing_op)
    claim = Claim(damage, at(zeroing_op.site), message, label, fix, leaves=leaves, step=step)
    claim.related = inside_library(zeroing_op.site)
    claim.rule = "discrete-op" if zeroing_op.op in optable.DRAWS else ""
    return claim


def _constant_factor(product: Value) -> str:
    """As the line that multiplies spells it, also inside a library."""
    instruction = (product.site.library or product.site.stack)[0]
    node = syntax.node_at(instruction)
    if isinstance(node, ast.BinOp) and len(product.inputs) == 2:
        side = node.right if product.inputs[0].in_graph else node.left
        if len(text := ast.unparse(side)) < 40:
            return f"`{text}`"
    return "the other factor"


def _describe(zeroing_op: Value) -> tuple[str, str]:
    op = zeroing_op.op
    if zeroing_op.constant_by_shape:
        return f"{op} over one element is a constant", "normalise another axis, or leave it out"
    if op == "normal":
        return "torch.normal sends zeros back", "use mean + std * torch.randn_like(mean)"
    if op in _STRUCTURAL:
        return f"{op} has a derivative of zero", (
            "use gradproof.ops.straight_through(hard, soft), or a smooth function while training"
        )
    if op in optable.SCALINGS and sum(source.in_graph for source in zeroing_op.inputs) == 1:
        return (
            f"{_constant_factor(zeroing_op)} is zero on every step",
            "look at where it comes from",
        )
    if op in optable.PRODUCTS | optable.LAYERS:
        return (
            "each factor's gradient is multiplied by a zero",
            "start one of the factors at random",
        )
    if op.startswith(("clamp", "hardtanh")):
        return "its input is outside the range on every step", (
            "start inside the range, or bound the value smoothly, as with sigmoid or softplus"
        )
    if op in ("relu", "relu6", "threshold"):
        return "its input is negative on every step", (
            "remove the ReLU from an output; elsewhere use leaky_relu, or raise the bias"
        )
    return (
        f"{zeroing_op.name} passes back only zeros",
        "move its input into the range where the result changes",
    )
