"""The rules. Each reads the trace and returns claims; none imports torch, or another rule.

A rule is one module with a `find` function, here or as `checks/NAME/rule_*.py`. Its docstring is
the rule's documentation, and its `TRAITS` say how the rest of gradproof treats it.
"""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType

from gradproof import plugins
from gradproof.analysis.claims import Claim, Traits
from gradproof.analysis.evidence.analysis import Analysis


@dataclass(frozen=True)
class Rule:
    """A kind of fault, under the name that users select it by."""

    name: str
    summary: str
    doc: str
    find: Callable[[Analysis], Iterable[Claim]]
    traits: Traits


def _rule(module: ModuleType) -> Rule:
    name, doc = module.__name__.rpartition(".")[2], inspect.cleandoc(module.__doc__ or "")
    name = name.removeprefix("rule_").replace("_", "-")
    return Rule(name, doc.partition("\n")[0], doc, module.find, getattr(module, "TRAITS", Traits()))


def _load() -> list[Rule]:
    core = [importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]
    rules = map(_rule, [*core, *plugins.modules("rule_*")])
    return sorted(rules, key=lambda rule: (rule.traits.order, rule.name))


RULES = {rule.name: rule for rule in _load()}


def rule_docs() -> dict[str, str]:
    """The documentation of each rule, by name. Its first line is a summary."""
    return {name: rule.doc for name, rule in RULES.items()}
