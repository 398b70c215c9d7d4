"""The rules, which are the files `checks/*/rule_*.py`. None imports torch, or another rule.

A rule has a `find` function, which reads the trace and returns claims. Its docstring is the rule's
documentation, and its `TRAITS` say how the rest of gradproof treats it. A file with the name of
another and without `TRAITS` adds its claims to that rule.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType

from gradproof import plugins
from gradproof.analysis.claims import Claim, Traits
from gradproof.analysis.facts import Analysis


@dataclass(frozen=True)
class Rule:
    """A kind of fault, under the name that users select it by."""

    name: str
    summary: str
    doc: str
    find: Callable[[Analysis], Iterable[Claim]]
    traits: Traits


def _rule(name: str, modules: list[ModuleType]) -> Rule:
    modules.sort(key=lambda module: not hasattr(module, "TRAITS"))
    main = modules[0]
    doc = inspect.cleandoc(main.__doc__ or "")

    def find(analysis: Analysis) -> list[Claim]:
        return [claim for module in modules for claim in module.find(analysis)]

    return Rule(name, doc.partition("\n")[0], doc, find, getattr(main, "TRAITS", Traits()))


def _load() -> list[Rule]:
    by_name: dict[str, list[ModuleType]] = {}
    for module in plugins.modules("rule_*"):
        name = module.__name__.rpartition(".")[2].removeprefix("rule_").replace("_", "-")
        by_name.setdefault(name, []).append(module)
    rules = itertools.starmap(_rule, by_name.items())
    return sorted(rules, key=lambda rule: (rule.traits.order, rule.name))


RULES = {rule.name: rule for rule in _load()}


def rule_docs() -> dict[str, str]:
    """The documentation of each rule, by name. Its first line is a summary."""
    return {name: rule.doc for name, rule in RULES.items()}
