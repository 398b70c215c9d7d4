"""A NaN or inf reaches a parameter's gradient.

One step later every weight is NaN, so the place where it is noticed says nothing. This rule names
the forward line whose backward first made it, or, if the forward pass was already not finite, the
line where that began, or the optimizer's step if that made it. Masking afterwards does not help:
backward multiplies the masked entry's zero gradient by an infinite derivative, and `0 * inf` is
NaN.

Bad:

```python
import torch

model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    out = model(torch.randn(32, 4))
    roots = out.sqrt()  # <- here
    optimizer.zero_grad()
    torch.where(out > 0, roots, out).mean().backward()
    optimizer.step()
```

Fixed:

```python
import torch
from gradproof.ops import branch

model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    out = model(torch.randn(32, 4))
    optimizer.zero_grad()
    branch(out > 0, torch.sqrt, lambda x: x, out).mean().backward()
    optimizer.step()
```

Deliberate: `-inf` masks, a GradScaler's overflows, and NaN that reaches no leaf are not reported.
A gradient that the program skips or repairs before the step is a note, and so is one in a
proposal that a sampler or a line search goes on from.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from gradproof.analysis.claims import EVERYTHING, Claim, Damage, Traits
from gradproof.analysis.facts import PATIENCE, Analysis
from gradproof.analysis.places import also, at, inside_library
from gradproof.checks.non_finite.origins import Origin, is_nan, mask_after, origin_of
from gradproof.trace import optable
from gradproof.trace.records import (
    NonFinite,
    NonFiniteWeights,
    Value,
)
from gradproof.trace.training import Leaf, bits

TRAITS = Traits(order=30, needs_operations=False, exact_step=True, grows_with_steps=True)

_HALVINGS = 40  # of the scale; any overflow is cured by then
_AWAY_FROM_ZERO = "keep the input away from 0: x.clamp_min(1e-12), or add an epsilon first"
_FIXES = {
    **dict.fromkeys(
        ("sqrt", "rsqrt", "pow", "log", "log2", "log10", "reciprocal"), _AWAY_FROM_ZERO
    ),
    **dict.fromkeys(("acos", "asin", "atanh"), "clamp the input to (-1 + 1e-6, 1 - 1e-6) first"),
    **dict.fromkeys(
        ("linalg_svd", "svd", "linalg_eigh", "linalg_eig"),
        "its derivative needs distinct singular values or eigenvalues: start from a perturbed "
        "matrix, or use a form without the vectors",
    ),
    **dict.fromkeys(
        ("softmax", "log_softmax", "logsumexp", "multi_head_attention_forward"),
        "the mask hides every position of a row: is it inverted? In nn.MultiheadAttention and "
        "masked_fill, True means ignore. If the row is padding, leave it out",
    ),
    "overflowing_cast": "float16 ends at 65,504: scale the values down first, or use bfloat16",
    optable.FUNCTION: "look in its backward for an exp or a division that can overflow",
    "div": "keep the divisor away from 0: add an epsilon, or clamp it",
    "exp": "subtract the maximum first, or use logsumexp, softplus or log_softmax",
    "std": "use (x.var() + 1e-8).sqrt(), and make sure that there are at least two elements",
    "mean": "the selection may be empty: divide its sum by max(count, 1)",
}


_NEGATIVE_BASE = "a negative base has no fractional power: clamp it to 1e-12 or more first"


def find(analysis: Analysis) -> Iterator[Claim]:
    trace = analysis.trace
    claims = [_spoiled_by_step(analysis, found) for found in trace.non_finite_weights]
    for found in trace.non_finite.values():
        leaves = bits(
            leaf
            for leaf in trace.each(found.leaves)
            if leaf.is_parameter or leaf.optimizers or leaf.grad_read or not analysis.stepped
        )
        damage = _damage(analysis, found, leaves) if leaves else None
        if (
            not found.leaves and origin_of(found) is not None
        ):  # the gradient is finite, or never came
            damage = Damage.PARTIAL if found.backward.values[0].first_backward else Damage.SEVERE
        if damage is not None:
            claims.append(_claim(found, leaves, damage))
    yield from sorted(claims, key=lambda claim: claim.step)


def _damage(analysis: Analysis, found: NonFinite, leaves: int) -> Damage | None:
    optimizers = [o for o in analysis.trace.optimizers if o.has_stepped and o.leaves & leaves]
    if any(s.non_finite & leaves and not s.skipped for each in optimizers for s in each.steps):
        return Damage.SEVERE
    if found.skipped_since:
        return Damage.SEVERE
    if found.backward.scaled:
        return _under_scaler(found, max((each.skips_in_a_row for each in optimizers), default=0))
    if optimizers:
        return Damage.NONE  # the program has repaired the gradient, or has skipped the step
    each_leaf = list(analysis.trace.each(leaves))
    was_finite = any(norm is not None for leaf in each_leaf for norm in leaf.norms)
    is_apart = not found.backward.accumulates or all(map(_is_tried_again, each_leaf))
    is_proposal = is_apart and not any(leaf.updated for leaf in each_leaf)
    is_sampler = not found.backward.accumulates and not any(f.is_parameter for f in each_leaf)
    spoiled = sum(each.passes for each in analysis.trace.non_finite.values())
    is_rare = is_proposal and 2 * spoiled < analysis.trace.backward_calls
    if is_sampler and analysis.trace.backward_calls > 1 and (is_rare or _recovers(analysis, found)):
        return Damage.NONE  # a proposal that was rejected, as in Hamiltonian Monte Carlo
    is_skipped = found.last_at < analysis.trace.last_backward - 1 and _recovers(analysis, found)
    return (
        Damage.NONE
        if (is_proposal and was_finite) or (analysis.stepped and is_skipped)
        else Damage.SEVERE
    )


def _is_tried_again(leaf: Leaf) -> bool:
    """Is it made anew for each pass, with a finite gradient after one that was not?"""
    recovers = any(old is None and new is not None for old, new in pairwise(leaf.norms))
    return recovers and leaf.times_recreated > 0 and not leaf.is_parameter


def _recovers(analysis: Analysis, found: NonFinite) -> bool:
    latest = max(each.last_at for each in analysis.trace.non_finite.values())
    return any(
        b.site is found.backward.site and b.last_at > latest for b in analysis.trace.backwards
    )


def _under_scaler(found: NonFinite, skips_in_a_row: int) -> Damage | None:
    """Overflow is how a scaler finds its scale. A NaN that no scale cures is something else."""
    is_singular = found.nan or 0 in found.operands
    is_fresh = found.from_finite and found.nan_source and found.nan_source.op in optable.SINGULAR
    origin = origin_of(found)
    is_forward = origin is not None and not origin.value.site.within("/grad_scaler.py")
    if is_forward or (is_fresh and is_singular):
        return Damage.SEVERE if skips_in_a_row >= PATIENCE else Damage.NONE
    return Damage.SEVERE if skips_in_a_row >= _HALVINGS and found.nan_source and found.nan else None


def _spoiled_by_step(analysis: Analysis, found: NonFiniteWeights) -> Claim:
    fix = "add an epsilon wherever the optimizer divides or takes a root, or lower the rate"
    if any(leaf.dtype == "float16" for leaf in analysis.trace.each(found.leaves)):
        fix = "keep the weights in float32 and use autocast: in float16 an eps of 1e-8 is 0"
    return Claim(
        Damage.SEVERE,
        at(found.site),
        "NaN or inf after this step",
        "is given finite weights and gradients",
        fix,
        leaves=found.leaves,
        verb="are",
        related=also("the optimizer was made", found.optimizer.made),
        step=found.step,
        explains=EVERYTHING,
    )


def _claim(found: NonFinite, leaves: int, damage: Damage) -> Claim:
    origin = origin_of(found)
    culprit = origin.value if origin else found.nan_source
    site = culprit.site if culprit else found.backward.site
    label, fix = _describe(found, culprit, origin)
    related = inside_library(site)
    details = _details(found, culprit, origin)
    if found.skipped_since:
        details.append(f"no step has followed in {found.skipped_since} passes: the NaN has stayed")
        fix += "; where a step is skipped, clear the gradients too"
    if culprit is not None and (mask := mask_after(found, culprit)) is not None:
        if mask.op == "where":
            related += also("its gradient is 0 * inf where it is the branch not taken", mask.site)
            fix = (
                "run each branch on its own elements only: gradproof.ops.branch(condition, f, g, x)"
            )
        else:
            related += also("too late for the gradient, it is masked", mask.site)
            fix = "select the valid entries before this line, or use gradproof.ops.apply_where"
    return Claim(
        damage,
        at(site),
        "a NaN or infinite gradient" if leaves else "the loss is NaN or inf",
        label,
        fix,
        leaves=leaves,
        verb="get" if leaves else "",
        related=related,
        details=details,
        step=found.step,
        explains=EVERYTHING if damage is Damage.SEVERE else 0,  # all that follows is NaN
    )


def _describe(found: NonFinite, culprit: Value | None, origin: Origin | None) -> tuple[str, str]:
    if culprit is None and found.is_reconstructed:
        label = "its gradients were not finite when the step read them"
        return (
            label,
            "look for bad data that is masked, or for what changes `.grad` after this line",
        )
    if culprit is None:
        return "the gradient overflows in this pass", "lower the learning rate, or scale the data"
    if not culprit.is_placed:
        return f"the {culprit.op} in its graph is not finite; its line is unknown", _fix(culprit)
    if culprit.op == optable.UNSEEN:
        label = "this value, or its derivative, is NaN or inf; it comes from code that was not seen"
        return label, "if that code is compiled, run with --eager, which names the line"
    if origin is not None and (origin.was_given or culprit.op in optable.KEEPS_FINITE):
        if origin.was_given or is_nan(culprit):
            return "is given NaN or inf", "drop or replace the bad entries before this line"
    label = "its result is NaN or inf" if origin else "its derivative is NaN or inf here"
    if culprit.op == "pow" and (is_nan(culprit) or any(each < 0 for each in found.operands)):
        return label, _NEGATIVE_BASE
    return label, _fix(culprit)


def _fix(culprit: Value) -> str:
    if culprit.op == "log" and any(source.op in ("prod", "exp") for source in culprit.inputs):
        return "its input underflows to 0: add up the logarithms of the factors instead"
    usual = "keep the inputs where this operation and its derivative are finite"
    return _FIXES.get(culprit.op, usual)


def _details(found: NonFinite, culprit: Value | None, origin: Origin | None) -> list[str]:
    nan_source = found.nan_source
    if found.is_reconstructed and culprit is not None and not culprit.in_graph:
        return [
            "this is the last operation that could have spoiled the data, if it was sound before"
        ]
    if nan_source is not None and found.count and (nan_source is culprit or found.operands):
        inputs = ", ".join(f"{value:g}" for value in found.operands)
        where = f", where the input is {inputs}" if inputs else ""
        return [
            f"{found.count} of {found.size} gradients of {nan_source.name} are not finite{where}"
        ]
    if culprit is not None and origin is not None and not culprit.op.startswith("<"):
        return [f"{culprit.name} is the first operation of the forward pass that is not finite"]
    return []
