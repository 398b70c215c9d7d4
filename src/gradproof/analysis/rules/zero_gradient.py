"""The graph is connected, but the gradient dies on every step.

`round`, `sign` and `floor` have a derivative of zero. So have a softmax or a layer norm over one
element, a clamp whose input is always outside its range, a ReLU that is never on, and a product of
two zeros. `.grad` is then a tensor of zeros, not None, and nothing complains.

It is an error when a parameter that is meant to train gets only zeros in the whole run, and a
warning when a loss term dies in a step function beside one that lives.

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

from collections.abc import Iterator

from gradproof.analysis.evidence.analysis import Analysis, at, inside_library, parameters_that
from gradproof.analysis.evidence.cut_uses import consumers_of, split_loss
from gradproof.report import Finding, Related, Severity
from gradproof.trace import optable
from gradproof.trace.records import Backward, Value, bits, leaves_of

_STRUCTURAL = optable.PIECEWISE_CONSTANT | optable.DRAWS | {"normal"}
_HINGES = ("relu", "clamp", "clamp_min", "clamp_max", "maximum", "max", "minimum", "min")
_MARGIN_LOSSES = ("triplet_margin_loss", "margin_ranking_loss", "hinge_embedding_loss")


def find(analysis: Analysis) -> Iterator[Finding]:
    trace = analysis.trace
    meant = (analysis.expected_to_train or analysis.has_gradient) & analysis.has_gradient
    zeros = bits(leaf for leaf in trace.each(meant) if not leaf.nonzero)
    if not zeros and all(trace.edges.values()) and not trace.has_flat:
        return
    alive, killers = 0, []
    for backward in trace.backwards:
        reached, dead_ends = _spread(analysis, backward, backward.roots)
        alive |= reached
        killers += [(backward, killer) for killer in dead_ends]
    flat = leaves_of(killer for _, killer in killers if killer.constant_by_shape)
    zeros = (
        zeros | (flat & meant & ~alive)
    ) & ~analysis.explained  # a flat op leaves rounding noise

    killers.sort(key=lambda pair: _is_excused(analysis, *pair))
    errors = False
    for backward, killer in killers:
        leaves = zeros & leaves_of(_dead_inputs(analysis, killer)) & ~alive
        if leaves:
            leaves |= zeros & leaves_of(source for source in killer.inputs if source.leaf)
            zeros &= ~leaves
            excused = _is_excused(analysis, backward, killer)
            errors |= not excused
            message = f"{parameters_that(leaves, 'get')} a gradient of zero on every step"
            yield _finding(analysis, killer, leaves, "note" if excused else "error", message)
        elif (killer.op in _STRUCTURAL or killer.constant_by_shape) and _kills_a_term(
            analysis, backward, killer
        ):
            leaves = killer.leaves & meant & ~analysis.explained
            if leaves and not killer.site.third_party:
                yield _finding(analysis, killer, leaves, "warning", "a loss term sends no gradient")
    for leaf in () if errors else trace.each(zeros):
        if leaf.first_use is not None:
            yield Finding(
                "zero-gradient",
                "note",
                f"{parameters_that(leaf.bit, 'get')} a gradient of zero on every step",
                "nothing, if it cancels, as a bias before a normalisation does",
                at(leaf.first_use),
                analysis.names(leaf.bit),
                label="it is used here, and the loss does not depend on it",
            )


def _dead_inputs(analysis: Analysis, value: Value) -> list[Value]:
    if value.constant_by_shape:
        return list(value.inputs[:1])
    return [
        s for s in value.inputs if s.in_graph and analysis.trace.edges.get(value.edge(s)) is False
    ]


def _spread(analysis: Analysis, backward: Backward, starts: list[Value]) -> tuple[int, list[Value]]:
    """The leaves that a non-zero gradient can reach from `starts`, and where it dies on the way."""
    lit, alive, killers = set(starts), 0, []
    for value in backward.values:
        if value in lit:
            dead = _dead_inputs(analysis, value)
            killers += [value] if dead else []
            lit.update(source for source in value.inputs if source not in dead)
            alive |= value.leaves & ~leaves_of(value.inputs)
    return alive, killers


def _is_excused(analysis: Analysis, backward: Backward, killer: Value) -> bool:
    """Is this a zero that training, or the next batch, is likely to end?"""
    if killer.op in _STRUCTURAL or killer.constant_by_shape:
        return killer.site.third_party
    live = [source for source in killer.inputs if source.in_graph]
    if killer.op in optable.PRODUCTS | optable.LAYERS:
        dead = _dead_inputs(analysis, killer)
        learning = any(s.leaf.nonzero if s.leaf else s not in dead for s in live)
        return (
            learning
            or len(live) < 2
            or analysis.trace.backward_calls < 2
            and not analysis.trace.snippet
        )
    if killer.op in optable.SELECTIONS or killer.op in (optable.FUNCTION, optable.UNSEEN):
        return True
    if len(_dead_inputs(analysis, killer)) < len(live) or killer.site.third_party:
        return True
    # A hinge at the end of a term is a constraint that holds, unless it is the whole loss.
    _, terms = split_loss(backward, -1)
    is_term = any(term is killer for _, term in terms) and len(terms) > 1
    return is_term and killer.op in _HINGES + _MARGIN_LOSSES


def _kills_a_term(analysis: Analysis, backward: Backward, killer: Value) -> bool:
    """Does some term depend on the leaves behind `killer` through nothing else?"""
    consumers = consumers_of(backward)
    for consumer in consumers.get(killer, ()):
        others = [source for source in consumer.inputs if source.in_graph and source is not killer]
        is_target = consumer.op in optable.LOSSES | {"sub"} and others
        if is_target or (consumer.op == "mul" and any(other.leaf is None for other in others)):
            return False
    if killer.op in optable.DRAWS and any(c.site.library for c in consumers.get(killer, ())):
        return False
    _, terms = split_loss(backward, -1, analysis.trace.snippet)
    if any(
        value.serial in cut.near
        for root in backward.roots
        for cut in root.cuts
        for value in killer.inputs
    ):
        return False  # a straight-through estimator
    for _, term in terms[:32]:
        alive, killers = _spread(analysis, backward, [term])
        if killer in killers and not alive & killer.leaves & analysis.trained_by(backward):
            return True
    return False


def _finding(
    analysis: Analysis, killer: Value, leaves: int, severity: Severity, message: str
) -> Finding:
    label, fix = _describe(killer)
    where = at(killer.site)
    if severity == "error":
        names = analysis.explain(leaves, Related(f"the gradient dies: {label}", where))
    else:
        names = analysis.names(leaves)
    rule = "discrete-op" if killer.op in optable.DRAWS else "zero-gradient"
    return Finding(rule, severity, message, fix, where, names, inside_library(killer.site), label)


def _describe(killer: Value) -> tuple[str, str]:
    op = killer.op
    if killer.constant_by_shape:
        return f"{op} over one element is a constant", "normalise another axis, or leave it out"
    if op == "normal":
        return "torch.normal sends zeros back", "use mean + std * torch.randn_like(mean)"
    if op in _STRUCTURAL:
        return f"{op} has a derivative of zero", (
            "use gradproof.ops.straight_through(hard, soft), or a smooth function while training"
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
    return f"{op} passes back only zeros", "move its input into the range where the result changes"
