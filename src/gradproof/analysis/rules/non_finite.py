"""A NaN or inf reaches a parameter's gradient.

One step later every weight is NaN, so the place where it is noticed says nothing. This rule names
the forward line whose backward first made it, or, if the forward pass was already not finite, the
line where that began. Masking afterwards does not help: backward multiplies the masked entry's
zero gradient by an infinite derivative, and `0 * inf` is NaN.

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
A gradient that the program skips or repairs before the step is a note.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradproof.analysis.evidence.analysis import Analysis, also, at, inside_library, parameters_that
from gradproof.analysis.evidence.cut_uses import consumers_of
from gradproof.report import Finding, Severity
from gradproof.trace import optable
from gradproof.trace.records import NonFinite, Value, bits

_HALVINGS = 64  # of the scale; any overflow is cured by then
_MASKS = ("where", "masked_fill", "getitem", "masked_select", "nan_to_num", "setitem", "nanmean")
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
        "a row is masked entirely: leave one position open, or mask with torch.finfo(dtype).min",
    ),
    "div": "keep the divisor away from 0: add an epsilon, or clamp it",
    "exp": "subtract the maximum first, or use logsumexp, softplus or log_softmax",
    "std": "use (x.var() + 1e-8).sqrt(), and make sure that there are at least two elements",
    "mean": "the selection may be empty: divide its sum by max(count, 1)",
}


def find(analysis: Analysis) -> Iterator[Finding]:
    reported = 0
    for found in analysis.trace.non_finite.values():
        leaves = bits(
            leaf
            for leaf in analysis.trace.each(found.leaves & ~reported)
            if leaf.is_parameter or leaf.optimizers or leaf.grad_read or not analysis.stepped
        )
        severity = _severity(analysis, found, leaves) if leaves else None
        if not found.leaves and not reported and _origin(found) is not None:
            severity = "warning"  # the loss is NaN, though its gradient happens to be finite
        if severity is not None:
            yield _finding(analysis, found, leaves, severity)
            if severity == "error":
                analysis.explained = reported = -1  # everything after this is NaN


def _severity(analysis: Analysis, found: NonFinite, leaves: int) -> Severity | None:
    trace = analysis.trace
    if any(root.site.within("grad_scaler.py") for root in found.backward.roots):
        # Overflow is how a scaler finds its scale. A NaN that no scale cures is something else.
        cured = any(norm is not None for leaf in trace.each(leaves) for norm in leaf.norms)
        hopeless = trace.backward_calls > _HALVINGS
        nan_forward = any(_is_nan(value) for value in found.backward.values)
        singular = found.nan or 0 in found.operands
        fresh_nan = found.from_finite and found.maker and found.maker.op in _FIXES and singular
        return "error" if not cured and (nan_forward or fresh_nan or hopeless) else None
    if any(leaf.stepped_non_finite for leaf in trace.each(leaves)) or not analysis.stepped:
        return "error"
    return "note"


def _finding(analysis: Analysis, found: NonFinite, leaves: int, severity: Severity) -> Finding:
    maker, origin = found.maker, _origin(found)
    culprit = origin[0] if origin else maker
    site = culprit.site if culprit else found.backward.site
    op = culprit.op if culprit else ""
    label, fix = "the gradient overflows in this pass", "lower the learning rate, or scale the data"
    details, related = [], inside_library(site)
    if origin is not None and origin[1]:
        label, fix = "is given NaN or inf", "drop or replace the bad entries before this line"
    elif culprit is not None:
        label = "its result is NaN or inf" if origin else "its derivative is NaN or inf here"
        fix = _FIXES.get(op, "keep the inputs where this operation and its derivative are finite")
    if maker is not None and found.count and (maker is culprit or found.operands):
        inputs = ", ".join(f"{value:g}" for value in found.operands)
        where = f", where the input is {inputs}" if inputs else ""
        details.append(
            f"{found.count} of {found.size} gradients of {maker.op} are not finite{where}"
        )
    elif culprit is not None and culprit.op not in ("", optable.UNSEEN) and origin is not None:
        details.append(
            f"{culprit.op} is the first operation of the forward pass that is not finite"
        )
    if culprit is not None and (mask := _mask_after(found, culprit)) is not None:
        if mask.op == "where":
            related += also("its gradient is 0 * inf where it is the branch not taken", mask.site)
            fix = (
                "run each branch on its own elements only: gradproof.ops.branch(condition, f, g, x)"
            )
        else:
            related += also("too late for the gradient, it is masked", mask.site)
            fix = "select the valid entries before this line, or use gradproof.ops.apply_where"
    message = f"{parameters_that(leaves, 'get')} a NaN or infinite gradient"
    message = message if leaves else "the loss is NaN"
    return Finding(
        "non-finite",
        severity,
        message,
        fix,
        at(site),
        analysis.names(leaves),
        related,
        label,
        details,
    )


def _is_nan(value: Value) -> bool:
    return bool(value.extremes) and math.isnan(value.extremes[0])


def _is_bad(value: Value) -> bool:
    return bool(value.extremes) and not all(map(math.isfinite, value.extremes))


def _is_masked(value: Value) -> bool:
    """Does it merely pass on the `-inf` of a mask?"""
    only_low = value.extremes[0] == -math.inf and value.extremes[1] < math.inf
    return only_low and (value.has_non_finite_input or value.op in ("log_softmax", "logsumexp"))


def _origin(found: NonFinite) -> tuple[Value, bool] | None:
    """Where the forward pass stopped being finite, and whether that line was merely given it."""
    origins: dict[Value, tuple[Value, bool]] = {}
    for value in reversed(found.backward.values):
        if value.extremes and not _is_bad(value):
            continue
        upstream = [origins[source] for source in value.inputs if source in origins]
        for source in value.inputs:
            is_mask = (
                _is_bad(source) and source.extremes[0] == -math.inf and not source.non_finite_origin
            )
            if not source.in_graph and _is_bad(source) and not is_mask:
                made = source.non_finite_origin
                upstream.append(
                    (made, False) if made and made.serial > found.since else (value, True)
                )
        if upstream:
            origins[value] = min(upstream, key=lambda origin: origin[0].serial)
        elif _is_bad(value) and not _is_masked(value):
            origins[value] = (value, False)
    starts = [found.maker] if found.maker else []
    starts += [source for value in starts for source in value.inputs]
    if not found.from_finite or found.maker is None:
        starts += [*found.backward.roots, *reversed(found.backward.values)]
    return next((origins[value] for value in starts if value in origins), None)


def _mask_after(found: NonFinite, culprit: Value) -> Value | None:
    """The operation that hid the bad entries from the loss, if the loss was finite."""
    if not found.masked and any(map(_is_bad, found.backward.values[:8])):
        return None
    consumers = consumers_of(found.backward)
    reach = [culprit]
    for value in reach:
        if value is not culprit and value.op in _MASKS:
            return value
        if value is culprit or value.op in optable.ELEMENTWISE | optable.RESHAPES:
            reach += consumers.pop(value, ())
    return None
