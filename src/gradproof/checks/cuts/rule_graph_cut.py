"""A value leaves autograd and comes back into the loss.

`.item()`, `float()`, `math.*`, `.tolist()`, `.data`, `.detach()`, NumPy and SciPy, tensor
constructors, a new leaf, `no_grad`, copied weights, `sample()`, `all_gather` and `autograd.grad`
without `create_graph` all keep a value and drop its history. The loss still depends on the
parameters behind that value, but they never hear of it.

It is an error when a parameter that is meant to train gets no gradient in the whole run. It is a
warning when every parameter gets some gradient, but a loss term sends none, or the value left by a
means that correct programs don't take.

Bad:

```python
import torch

model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    out = model(torch.randn(8, 4))
    extras = torch.tensor([out.abs().mean(), out.var()])  # <- here
    optimizer.zero_grad()
    (out.square().mean() + extras.sum()).backward()
    optimizer.step()
```

Fixed:

```python
import torch

model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    out = model(torch.randn(8, 4))
    extras = torch.stack([out.abs().mean(), out.var()])
    optimizer.zero_grad()
    (out.square().mean() + extras.sum()).backward()
    optimizer.step()
```

Deliberate, and at most a note: a target, a loss weight, an index or mask, another network's input,
state carried to the next step, a straight-through estimator, and first-order meta-learning.
"""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Repair, Traits
from gradproof.analysis.cut_uses import Role
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import at, inside_library
from gradproof.checks.cuts.verdicts import Verdict, verdicts
from gradproof.report import Finding, Related
from gradproof.source import syntax
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import (
    STATED,
    Cut,
    CutKind,
    leaves_of,
)

TRAITS = Traits(order=50, not_training=True)

_TO_FREEZE = "if it is meant to stay as it is, call requires_grad_(False) on it"
_KEEP_IT = (
    "another use of the value needs this stop, so leave it; compute the loss that should train "
    "these parameters from the value as it is before this line"
)

# What each kind of cut does, and the fix.
_BY_KIND = {
    CutKind.DETACH: ("drops the value's history", "remove .detach() here"),
    CutKind.DATA: (
        "gives the values without their history",
        "use the tensor itself, without .data",
    ),
    CutKind.NO_GRAD: (
        "nothing computed under this has a history",
        "compute the value with gradients on; to freeze a network and still send gradient "
        "through it, call requires_grad_(False) on it",
    ),
    CutKind.ITEM: (
        "makes Python numbers, which have no history",
        "keep the tensor, and join several with torch.stack; use .item() for logging only",
    ),
    CutKind.MATH: (
        "turns the tensor into a Python float",
        "use torch's own functions, such as torch.exp for math.exp",
    ),
    CutKind.NUMPY: (
        "autograd can't follow the values into NumPy",
        "write this step with torch operations, or wrap it in a torch.autograd.Function",
    ),
    CutKind.CONSTRUCTOR: (
        "copies the values and leaves their history behind",
        "build it from the tensors themselves: torch.stack for a list, .clone() or .to() for one",
    ),
    CutKind.REWRAP: (
        "makes a new leaf, at which the gradient ends",
        "use the computed tensor as it is; only what an optimizer updates should be a leaf",
    ),
    CutKind.COPY: (
        "the copy gets the gradient, and the original does not",
        "run the model on its own parameters, or on ones derived from them with "
        "torch.func.functional_call",
    ),
    CutKind.SAMPLE: ("sample() has no gradient", "use rsample(), which is reparameterised"),
    CutKind.GRAD: ("returns gradients that have no history", "pass create_graph=True"),
    CutKind.FUNCTION: (
        "none of its inputs requires a gradient, so its backward never runs",
        "for a checkpoint, pass use_reentrant=False; for an autograd.Function, pass the "
        "parameters to apply() as arguments",
    ),
    CutKind.LEAKED: (
        "is computed inside a reentrant checkpoint, where only the outputs get a history",
        "return it from the checkpointed function, or pass use_reentrant=False",
    ),
    CutKind.POINTER: (
        "native code fills a new tensor, and autograd does not see it",
        "wrap the kernel in a torch.autograd.Function or a torch.library operator, with a backward",
    ),
    CutKind.COLLECTIVE: (
        "what a collective delivers has no history, not even this rank's own part",
        "use its differentiable version in torch.distributed.nn.functional",
    ),
    CutKind.OPERATION: ("has no derivative", "compute the value with differentiable operations"),
}


def find(analysis: Analysis) -> Iterator[Claim]:
    for verdict in verdicts(analysis):
        if verdict.cut.kind is not CutKind.DISCRETE:
            label, fix = _describe(verdict.cut)
            yield verdict.claim(analysis, label, *_advice(analysis, verdict, fix))
    yield from _taken_as_numbers(analysis)


def _advice(analysis: Analysis, verdict: Verdict, fix: str) -> tuple[str, Repair | None]:
    if _is_before_the_loop(analysis, verdict.cut):
        return f"compute it anew on every step, and {fix}", None
    if verdict.cut.kind in (*STATED, CutKind.ITEM) and _is_relied_on(verdict):
        return _KEEP_IT, None
    return fix, Repair("cut", verdict.cut)


def _is_relied_on(verdict: Verdict) -> bool:
    """Is the cut right for one of its uses: a straight-through, a baseline, another net's input?"""
    uses = [entry for entry in verdict.entries if entry.consumer is not None]
    is_shift = any(entry.role is Role.SHIFT for entry in uses)
    is_baseline = any(e.role is Role.LOSS_WEIGHT and e.operand.op == "sub" for e in uses)
    return is_shift or is_baseline or len({entry.backward.site for entry in uses}) > 1


def _is_before_the_loop(analysis: Analysis, cut: Cut) -> bool:
    trace = analysis.trace
    latest = trace.cuts_reaching_loss.get(cut.key, cut)
    return (
        trace.backward_calls > 1
        and bool(trace.backwards)
        and latest.born < trace.backwards[0].serial
    )


def doubts(analysis: Analysis, findings: list[Finding]) -> list[tuple[Site, Finding]]:
    """The cuts that a second run could settle, the most suspicious first.

    They are the warnings and notes, and the values that left for Python during a forward pass and
    were not seen to come back; for those the finding is new.
    """
    reported = {finding.location: finding for finding in findings if finding.severity != "error"}
    judged = [(v, reported[v.location]) for v in verdicts(analysis) if v.location in reported]
    judged.sort(key=lambda pair: not any(entry.role is Role.TERM for entry in pair[0].entries))
    found = [(verdict.cut.site, finding) for verdict, finding in judged]
    seen = {
        site.instruction
        for (site, _), cut in analysis.trace.cuts_reaching_loss.items()
        if not cut.doubtful
    }
    seen |= {site.instruction for site, _ in found}
    for site, cut in analysis.trace.escapes.items():
        if site.instruction not in seen and cut.leaves & (
            analysis.expected_to_train or analysis.has_gradient
        ):
            seen.add(site.instruction)
            rule = "discrete-op" if cut.kind is CutKind.DISCRETE else "graph-cut"
            label, fix = _BY_KIND.get(cut.kind, _BY_KIND[CutKind.OPERATION])
            names = analysis.names(
                cut.leaves & (analysis.expected_to_train or analysis.has_gradient)
            )
            found.append((site, Finding(rule, "note", "", fix, at(site), names, label=label)))
    return found


def _describe(cut: Cut) -> tuple[str, str]:
    label, fix = _BY_KIND[cut.kind]
    name = syntax.called_name(syntax.node_at(cut.site.instruction))
    if cut.kind is CutKind.CONSTRUCTOR and name in ("linspace", "logspace", "arange", "full"):
        fix = (
            "build the constant first and apply the tensors to it: a + (b - a) * linspace(0, 1, n)"
        )
    if cut.site.within("/autograd/functional.py"):
        label, fix = _BY_KIND[CutKind.GRAD]
    if cut.kind is CutKind.SAMPLE and not can_reparameterise(cut):
        fix = "this distribution has no rsample(): put the sample's log_prob in the loss, weighted"
    if writes_through_data(cut):
        fix = (
            "compute a new tensor, with no .data on either side: gradproof.ops.apply_at replaces "
            "rows, and torch.func.functional_call runs a layer on computed weights"
        )
    if cut.site.third_party and cut.kind not in (CutKind.FUNCTION, CutKind.COLLECTIVE):
        fix = f"call something that keeps the gradient, such as the model's forward; {_TO_FREEZE}"
    return label, fix


def _taken_as_numbers(analysis: Analysis) -> Iterator[Claim]:
    """Some operations accept a tensor where they want a number, and never differentiate it."""
    for backward in analysis.trace.backwards if analysis.starved else ():
        for value in backward.values if backward.accumulates else ():
            direct = leaves_of(s for s in value.inputs if s.scalar and s.leaves & analysis.starved)
            is_lost = direct and not direct & (backward.reached | ~analysis.starved)
            if is_lost and value.op != optable.FUNCTION and value.leaves & backward.reached:
                where, label = at(value.site), f"{value.name} takes this argument as a plain number"
                yield Claim(
                    Damage.SEVERE,
                    where,
                    "no gradient",
                    label,
                    "write the operation out, so that the tensor takes part in arithmetic",
                    leaves=direct,
                    verb="get",
                    related=inside_library(value.site),
                    stop=Related(f"the gradient stops: {label}", where),
                )


def writes_through_data(cut: Cut) -> bool:
    """Is the cut part of a statement such as `x.data[i] = ...` or `x.data.add_(...)`?"""
    match syntax.statement_of(syntax.node_at(cut.site.instruction)):
        case ast.Assign([target]) | ast.AugAssign(target):
            return _goes_through_data(target)
        case ast.Expr(ast.Call(ast.Attribute(target, method))) if method.endswith("_"):
            return _goes_through_data(target)
    return False


def _goes_through_data(target: ast.expr) -> bool:
    while isinstance(target, ast.Subscript):
        target = target.value
    return isinstance(target, ast.Attribute) and target.attr == "data"


def can_reparameterise(cut: Cut) -> bool:
    files = [
        instruction.file for instruction in cut.site.library if instruction.function == "sample"
    ]
    return all("def rsample" in "".join(linecache.getlines(file)) for file in files)
