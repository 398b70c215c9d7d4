"""An optimized parameter never reaches a loss.

Its layer is never called, or its output is dropped: a result that is not assigned, a variable
mixed up with its neighbour, a line copied and not adapted. Under DistributedDataParallel this is
the cause of "Expected to have finished reduction".

Bad:

```python
import torch

linear, norm = torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)
optimizer = torch.optim.SGD([*linear.parameters(), *norm.parameters()], lr=0.1)
for _ in range(3):
    x = linear(torch.randn(8, 4))
    norm(x)  # <- here
    optimizer.zero_grad()
    x.square().mean().backward()
    optimizer.step()
```

Fixed:

```python
import torch

linear, norm = torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)
optimizer = torch.optim.SGD([*linear.parameters(), *norm.parameters()], lr=0.1)
for _ in range(3):
    x = linear(torch.randn(8, 4))
    x = norm(x)
    optimizer.zero_grad()
    x.square().mean().backward()
    optimizer.step()
```

Deliberate: a parameter that is reached on some steps only, or is changed by hand, is not reported.
These are notes: an expert that no token has chosen yet, a layer whose call is in a branch that has
not run, a spare part of a library's model, such as BERT's pooler, a parameter that stops being
reached in mid-run, and under pytest, the part of a model that a test leaves alone.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from operator import is_

from gradproof.analysis.claims import Claim, Damage, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import also, at, inside_library, same_statement
from gradproof.checks.cuts.starving import starving_cuts, teachers
from gradproof.checks.cuts.unrun_calls import has_unrun_call
from gradproof.report import Related
from gradproof.source import readers
from gradproof.source.location import Location
from gradproof.source.sites import Instruction, Site
from gradproof.trace.training import Leaf, bits, union

TRAITS = Traits(order=170, not_training=True, hidden_by_compile=True)

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_Stacks = dict[Instruction, set[tuple[Instruction, ...]]]  # by their innermost line


def find(analysis: Analysis) -> Iterator[Claim]:
    trace = analysis.trace
    crashed_early = trace.crash and not analysis.stepped and not trace.ddp_error_site
    if crashed_early or not (trace.optimizers or trace.snippet or analysis.expected_to_train):
        return
    if not analysis.stepped and not (trace.snippet or trace.ddp_error_site or trace.whole_script):
        return
    made = [leaf.made.stack for leaf in trace.each(analysis.has_gradient) if leaf.made]
    shared: _Stacks = {}
    for stack in set(made):
        for start, instruction in enumerate(stack):
            shared.setdefault(instruction, set()).add(stack[start:])
    behind_cuts = union(leaves for _, leaves, _ in starving_cuts(analysis)) | teachers(analysis)
    groups: dict[object, list[Leaf]] = {}
    for leaf in trace.each((analysis.starved | analysis.stopped) & ~behind_cuts):
        last = analysis.last_result(leaf.bit) if leaf.first_use else None
        place = last.site.instruction if last else _definition(leaf, shared)
        groups.setdefault((place, leaf.bit & analysis.stopped > 0), []).append(leaf)
    for leaves in groups.values():
        yield _claim(analysis, leaves, _definition(leaves[0], shared))


def _definition(leaf: Leaf, shared: _Stacks) -> Instruction | None:
    """The outermost line that made the leaf, and made nothing that trains."""
    if leaf.made is None:
        return None
    stack = leaf.made.stack
    for start, instruction in enumerate(stack):
        # A deep stack has lost its outer end, so two are compared only as far as both go.
        if any(all(map(is_, stack[start:], other)) for other in shared.get(instruction, ())):
            return stack[max(start - 1, 0)]
    return stack[-1]


def _claim(analysis: Analysis, leaves: list[Leaf], defined: Instruction | None) -> Claim:
    trace, mask = analysis.trace, bits(leaves)
    last = analysis.last_result(leaves[0].bit)
    dropped = last.site if last else None
    where, label, related = _place(analysis, leaves, defined, dropped)
    related += also(
        "DistributedDataParallel waits for their gradients in vain", trace.ddp_error_site
    )
    fix = "use its result in the loss" if dropped else "call it in forward"
    if not any(leaf.is_parameter for leaf in leaves):
        fix = "use it in the result"
    fix += "; if it is not needed, remove it or call requires_grad_(False) on it"
    if trace.compiled and leaves[0].first_use is None:
        label = "it is unused, or its gradient is cut inside compiled code"
        fix = "run with --eager, which looks inside torch.compile and names the line"
    excuse = _excuse(analysis, leaves, dropped)
    return Claim(
        Damage.NONE if excuse and trace.is_test else Damage.SEVERE,
        where,
        "the loss any more" if mask & analysis.stopped else "the loss",
        label,
        fix,
        leaves=mask,
        verb="never reach",
        related=related,
        excuse="" if trace.ddp_error_site else excuse or "",
        step=analysis.onset(mask),
        stop=Related(f"it ends unused: {label}", at(dropped or where)),
    )


def _place(
    analysis: Analysis, leaves: list[Leaf], defined: Instruction | None, dropped: Site | None
) -> tuple[Location, str, list[Related]]:
    called = {same_statement(leaf.first_use) for leaf in leaves if leaf.first_use}
    if dropped is not None and (defined is None or same_statement(dropped) in called):
        sites = filter(None, (dropped, leaves[0].first_call))
        related = next((inside_library(site) for site in sites if site.third_party), [])
        return (
            at(dropped),
            "this result never reaches a loss",
            related + also("the layer was made", defined),
        )
    trace = analysis.trace
    steps = (step.site for optimizer in leaves[0].optimizers for step in optimizer.steps)
    where = at(defined or next(steps, None) or (trace.backwards or trace.failed_backward)[0].site)
    label = "its output never reaches a loss" if dropped else "it is never called"
    return (
        where,
        label if defined else "they take no part in this",
        also("its output is dropped", dropped),
    )


def _excuse(analysis: Analysis, leaves: list[Leaf], dropped: Site | None) -> str | None:
    trace = analysis.trace
    kin = [leaf for leaf in trace.each(analysis.has_gradient) if leaf.model is leaves[0].model]
    if analysis.stopped & leaves[0].bit and dropped is None:
        return "it used to get a gradient, so this may be a new phase of the training"
    if trace.is_test and (dropped is None or readers.is_read(dropped)):
        return "a test need not train the whole model"
    if (kin or leaves[0].model is None) and all(_is_spare(analysis, leaf) for leaf in leaves):
        return "it is a spare part of a library's model"
    if analysis.stopped & leaves[0].bit:
        return "it used to get a gradient, so its term may have been switched off on purpose"
    if dropped is None and _awaits_its_turn(analysis, leaves, kin):
        return "others like it are chosen by the data, so its turn may come"
    if dropped is None and not trace.compiled and has_unrun_call(analysis, leaves[0]):
        return "a call of it has not run: an option may be off, or its turn may come"
    return None


def _is_spare(analysis: Analysis, leaf: Leaf) -> bool:
    """It is not, if the user asked for it: built it, or had it added to a frozen model."""
    if leaf.made is not None and not leaf.made.third_party:
        if all(frame.function in ("__init__", "__new__") for frame in leaf.made.library):
            return False
    frozen = [f for f in analysis.trace.leaves if f.model is leaf.model and not f.trainable]
    lines = {other.made.instruction for other in frozen if other.made}
    is_added = leaf.made is not None and bool(lines) and leaf.made.instruction not in lines
    return leaf.from_library and not is_added


def _awaits_its_turn(analysis: Analysis, leaves: list[Leaf], kin: list[Leaf]) -> bool:
    trace = analysis.trace
    varies = trace.has_data_dependent_branch or len({b.reached for b in trace.backwards}) > 1
    siblings = {_INDEX.sub("", leaf.name) for leaf in kin}
    return varies and all(_INDEX.sub("", leaf.name) in siblings for leaf in leaves)
