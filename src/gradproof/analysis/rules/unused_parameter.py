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
An expert that no token has chosen yet, and a spare part of a library's model, such as BERT's
pooler, are notes.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from gradproof.analysis.evidence.analysis import Analysis, also, at, parameters_that
from gradproof.report import Finding, Related, Severity
from gradproof.source import syntax
from gradproof.source.sites import Instruction, Site
from gradproof.trace.records import Backward, Leaf, bits

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def find(analysis: Analysis) -> Iterator[Finding]:
    trace = analysis.trace
    crashed_early = trace.crash and not analysis.stepped and not trace.ddp_error_site
    if crashed_early or not (trace.optimizers or trace.snippet or analysis.expected_to_train):
        return
    if not analysis.stepped and not (trace.snippet or trace.ddp_error_site or trace.whole_script):
        return
    shared = {
        leaf.made.stack[start:]
        for leaf in trace.each(analysis.has_gradient)
        if leaf.made
        for start in range(9)
    }
    groups: dict[object, list[Leaf]] = {}
    for leaf in trace.each(analysis.starved & ~analysis.explained):
        last = _last_result(analysis, leaf)
        groups.setdefault(last.instruction if last else _definition(leaf, shared), []).append(leaf)
    for leaves in groups.values():
        yield _finding(analysis, leaves, _definition(leaves[0], shared))


def _last_result(analysis: Analysis, leaf: Leaf) -> Site | None:
    """Where the last value that depends on the leaf was computed."""
    results = [last for mask, last in analysis.trace.last_values.items() if mask & leaf.bit]
    return max(results, key=lambda last: last[0])[1] if results else None


def _definition(leaf: Leaf, shared: set[tuple[Instruction, ...]]) -> Instruction | None:
    """The outermost line that made the leaf, and made nothing that trains."""
    if leaf.made is None:
        return None
    stack = leaf.made.stack
    own = [stack[start] for start in range(len(stack)) if stack[start:] not in shared]
    return own[-1] if own else stack[0]


def _finding(analysis: Analysis, leaves: list[Leaf], defined: Instruction | None) -> Finding:
    trace, mask = analysis.trace, bits(leaves)
    dropped = _last_result(analysis, leaves[0])
    called = {at(leaf.first_use).line for leaf in leaves if leaf.first_use}
    related: list[Related] = []
    if dropped is not None and (defined is None or at(dropped).line in called):
        where, label = at(dropped), "this result never reaches a loss"
        related = also("the layer was made", defined)
    else:
        fallback = next((s.site for o in leaves[0].optimizers for s in o.steps.values()), None)
        where = at(defined or fallback or (trace.backwards or trace.failed_backward)[0].site)
        label = "its output never reaches a loss" if dropped else "it is never called"
        label = label if defined else "they take no part in this"
        related = also("its output is dropped", dropped)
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
    details = [] if (excuse := _excuse(analysis, leaves, dropped)) is None else [excuse]
    severity: Severity = "note" if details and not trace.ddp_error_site else "error"
    names = analysis.explain(mask, Related(f"it ends unused: {label}", at(dropped or where)))
    message = f"{parameters_that(mask, 'never reach')} the loss"
    return Finding(
        "unused-parameter", severity, message, fix, where, names, related, label, details
    )


def _excuse(analysis: Analysis, leaves: list[Leaf], dropped: Site | None) -> str | None:
    trace, first = analysis.trace, leaves[0]
    fed = list(trace.each(analysis.has_gradient))
    if any(leaf.model is first.model for leaf in fed) or first.model is None:
        if all(leaf.from_library for leaf in leaves):
            return "it is a spare part of a library's model"
    if dropped is None and (
        trace.has_data_dependent_branch or len({b.reached for b in trace.backwards}) > 1
    ):
        siblings = {_INDEX.sub("", leaf.name) for leaf in fed if leaf.model is first.model}
        if all(_INDEX.sub("", leaf.name) in siblings for leaf in leaves):
            return "others like it are chosen by the data, so its turn may come"
    if dropped is None and trace.cut_short and _is_called_later(analysis, leaves):
        return "a call of it has not run yet; watch more steps to be sure"
    return None


def _is_called_later(analysis: Analysis, leaves: list[Leaf]) -> bool:
    """Does the source call the layer behind a comparison, by a key, or in a later phase?"""
    leaf = leaves[0]
    path = [*(leaf.model.name.split(".") if leaf.model else ()), *leaf.name.split(".")[:-1]]
    ran = {
        instruction
        for b in analysis.trace.backwards
        for instruction in (*b.site.stack, *_instructions(b))
    }
    nodes = [node for instruction in ran if (node := syntax.node_at(instruction)) is not None]
    last_line: dict[syntax.Scope, int] = {}
    for node in nodes:
        scope = syntax.scope_of(node)
        last_line[scope] = max(last_line.get(scope, 0), node.lineno)
    own_names = set(path) - {syntax.called_name(node) for node in nodes}
    own_names -= {
        other.model.name for other in analysis.trace.each(analysis.has_gradient) if other.model
    }
    for scope, line in last_line.items():
        for call in syntax.nodes_in(scope):
            if not isinstance(call, ast.Call):
                continue
            if isinstance(call.func, ast.Subscript) and syntax.called_name(call.func.value) in path:
                key = path[path.index(syntax.called_name(call.func.value)) + 1 :][:1]
                if key and not key[0].isdigit() and not isinstance(call.func.slice, ast.Constant):
                    return True
            if syntax.called_name(call) in own_names:
                tests = (
                    o.test for o in syntax.ancestors(call) if isinstance(o, ast.If | ast.IfExp)
                )
                if call.lineno > line or any(_compares_numbers(test) for test in tests):
                    return True
    return False


def _instructions(backward: Backward) -> set[Instruction]:
    return {value.site.instruction for value in backward.values if value.leaf is None}


def _compares_numbers(test: ast.expr) -> bool:
    comparisons = (node for node in ast.walk(test) if isinstance(node, ast.Compare))
    return any(not isinstance(node.ops[0], ast.Is | ast.IsNot) for node in comparisons)
