"""The names under which a report shows parameters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from gradproof.source import syntax
from gradproof.trace.training import Leaf, Model


def name_all(leaves: Iterable[Leaf], trained: set[Model | None]) -> dict[Leaf, str]:
    """Names as in `named_parameters()`, with the model's in front if several are trained."""
    trained = trained - {None}
    plain = trained if len(trained) == 1 else set()
    names: dict[Leaf, str] = {}
    owners: dict[str, list[object]] = {}  # the models, or loose leaves, that go by one name
    taken: Counter[str] = Counter()
    for leaf in leaves:
        name = leaf.name or _from_source(leaf)
        if leaf.model is not None and leaf.model not in plain:
            namesakes = owners.setdefault(leaf.model.name, [])
            if leaf.model not in namesakes:
                namesakes.append(leaf.model)
            name = f"{_numbered(leaf.model.name, namesakes.index(leaf.model))}.{name}"
        names[leaf] = _numbered(name, taken[name])
        taken[name] += 1
    return names


def _numbered(name: str, earlier: int) -> str:
    """A variable that has held several things in turn: the second is `name (2nd)`."""
    return f"{name} ({earlier + 1}{_ordinal(earlier + 1)})" if earlier else name


def _ordinal(number: int) -> str:
    return "th" if number // 10 % 10 == 1 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")


def _from_source(leaf: Leaf) -> str:
    site = leaf.made or leaf.first_use
    if site is None:
        return f"a tensor of shape {list(leaf.shape)}"
    maker = syntax.called_name(syntax.node_at(site.instruction)) if leaf.made else ""
    call = f"{maker}() at " if maker else ""
    return f"the {list(leaf.shape)} tensor of {call}line {site.location.line}"
