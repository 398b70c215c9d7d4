"""The rules. Each reads the trace and returns claims; none imports torch, or another rule.

A rule is one module with a `find` function. Its docstring is the rule's documentation.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType

from gradproof import plugins
from gradproof.analysis.claims import Claim
from gradproof.analysis.evidence.analysis import Analysis
from gradproof.analysis.rules import (
    autograd_error,
    broadcast,
    discrete_op,
    double_update,
    dropped_loss,
    freed_graph,
    graph_cut,
    hidden_write,
    inplace_overwrite,
    misplaced_clip,
    no_update,
    non_finite,
    not_optimized,
    step_order,
    unsynced_ranks,
    unused_parameter,
    wrong_backward,
    zero_gradient,
)


@dataclass(frozen=True)
class Rule:
    """A kind of fault, under the name that users select it by."""

    name: str
    summary: str
    doc: str
    find: Callable[[Analysis], Iterable[Claim]]
    whole_run: bool  # it needs no recorded operations, so a guard runs it between recordings too


def _rule(module: ModuleType) -> Rule:
    name, doc = module.__name__.rpartition(".")[2], inspect.cleandoc(module.__doc__ or "")
    name = name.removeprefix("rule_").replace("_", "-")
    return Rule(name, doc.partition("\n")[0], doc, module.find, getattr(module, "WHOLE_RUN", False))


# From causes to effects. The order matters to `causes.choose` alone.
_MODULES = (
    freed_graph,
    inplace_overwrite,
    non_finite,
    dropped_loss,
    graph_cut,
    discrete_op,
    hidden_write,
    wrong_backward,
    broadcast,
    step_order,
    zero_gradient,
    not_optimized,
    no_update,
    double_update,
    misplaced_clip,
    autograd_error,
    unused_parameter,
    unsynced_ranks,
)


def _in_order() -> list[Rule]:
    """A check's rule comes last, unless its `BEFORE` names a rule whose findings it causes."""
    rules = list(map(_rule, _MODULES))
    for module in plugins.modules("rule_*"):
        names = [*(rule.name for rule in rules), None]
        rules.insert(names.index(getattr(module, "BEFORE", None)), _rule(module))
    return rules


RULES = {rule.name: rule for rule in _in_order()}


def rule_docs() -> dict[str, str]:
    """The documentation of each rule, by name. Its first line is a summary."""
    return {name: rule.doc for name, rule in RULES.items()}
