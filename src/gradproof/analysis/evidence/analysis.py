"""The trace, with the conclusions that several rules draw from it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from gradproof.analysis.evidence.cut_uses import CutUse, entries_of
from gradproof.report import Related
from gradproof.source import files, syntax
from gradproof.source.location import Location
from gradproof.source.sites import Instruction, Site
from gradproof.trace.records import Backward, Cut, Leaf, Model, Optimizer, Trace, bits

_PLUMBING = re.compile(r"torch.(autograd|optim|nn.parameter)|copy\.py")
_LONGEST_SPAN = 5  # lines; a longer call is shown by its first


class Analysis:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.explained = 0  # leaves whose trouble an earlier rule has accounted for
        self.stops: dict[Leaf, Related] = {}  # where the gradient of each of those ends
        self.broken: list[tuple[Cut, CutUse | None, Location]] = []  # for the picture

    def explain(self, leaves: int, stop: Related | None = None) -> list[str]:
        """Account for these leaves, and return their names."""
        self.explained |= leaves
        if stop is not None:
            self.stops.update(dict.fromkeys(self.trace.each(leaves), stop))
        return self.names(leaves)

    def names(self, leaves: int) -> list[str]:
        return [self.name_of[leaf] for leaf in self.trace.each(leaves)]

    @cached_property
    def stepped(self) -> list[Optimizer]:
        return [optimizer for optimizer in self.trace.optimizers if optimizer.steps]

    @cached_property
    def has_gradient(self) -> int:
        """Leaves that got a gradient in the form that their training uses."""
        return bits(
            leaf
            for leaf in self.trace.leaves
            if leaf.reached or (leaf.differentiated and not leaf.optimizers)
        )

    @cached_property
    def expected_to_train(self) -> int:
        """Leaves that the program plainly means to train."""
        trace = self.trace
        if self.stepped:
            return _union(optimizer.trained for optimizer in self.stepped)
        trainable = bits(leaf for leaf in trace.leaves if leaf.trainable)
        if trace.snippet:
            return trace.checked & trainable
        if trace.optimizers:
            fed = [
                optimizer for optimizer in trace.optimizers if optimizer.leaves & self.has_gradient
            ]
            return trainable & _union(optimizer.leaves for optimizer in fed or trace.optimizers)
        return trainable & bits(leaf for leaf in trace.leaves if leaf.grad_read)

    @cached_property
    def starved(self) -> int:
        """Leaves that are meant to train, get no gradient, and are not changed by hand."""
        if not self.trace.backward_calls and not self.trace.failed_backward:
            return 0
        return (
            self.expected_to_train
            & ~self.has_gradient
            & ~bits(leaf for leaf in self.trace.leaves if leaf.updated or 0 in leaf.shape)
        )

    @cached_property
    def entries(self) -> list[CutUse]:
        """Every place where a value that was cut comes back into a graph."""
        passes = (*self.trace.backwards, *self.trace.failed_backward)
        return [e for b in passes for e in entries_of(b, self.trained_by(b), self.trace.snippet)]

    @cached_property
    def successors(self) -> dict[Leaf, Leaf]:
        """Parameters that took an optimized one's place in mid-training, and whose it was."""
        leaves = [leaf for leaf in self.trace.leaves if leaf.reached and leaf.name]
        optimized = {(leaf.name, leaf.shape): leaf for leaf in leaves if leaf.optimizers}
        return {
            new: old
            for new in leaves
            if not (new.optimizers or new.updated or new.grad_read)
            and (old := optimized.get((new.name, new.shape))) is not None
            and old.last_backward < min(new.born + 1, new.last_backward)
        }

    def trained_by(self, backward: Backward) -> int:
        """The leaves that use its gradient: all that it reaches, if no optimizer ever steps."""
        return backward.used if self.stepped else backward.reached

    @cached_property
    def shown(self) -> list[Leaf]:
        """The leaves that take part in the run, or belong to a model that does."""
        leaves = self.trace.leaves
        active = {leaf for leaf in leaves if leaf.first_use or leaf.optimizers or leaf.reached}
        # Inputs that require a gradient come and go; they are no part of what is being trained.
        active -= {
            leaf
            for leaf in active
            if self.stepped
            and not (leaf.is_parameter or leaf.optimizers or leaf.updated or leaf.backwards > 1)
        }
        active.update(self.trace.each(self.expected_to_train))
        models = {leaf.model for leaf in active} - {None}
        firsts = {(leaf.name, leaf.made): leaf for leaf in reversed(leaves) if leaf.times_recreated}
        leaves = [leaf for leaf in leaves if firsts.get((leaf.name, leaf.made), leaf) is leaf]
        return [
            leaf
            for leaf in leaves
            if leaf.model in models or (leaf in active and (leaf.name or leaf.optimizers))
        ]

    @cached_property
    def name_of(self) -> dict[Leaf, str]:
        """Names as in `named_parameters()`, with the model's in front if there are several."""
        trained = {
            leaf.model for leaf in self.trace.each(self.expected_to_train or self.has_gradient)
        } - {None}
        plain: set[Model | None] = trained if len(trained) == 1 else set()
        names: dict[Leaf, str] = {}
        taken: Counter[str] = Counter()
        for leaf in dict.fromkeys([*self.shown, *self.trace.leaves]):
            name = leaf.name or _name_from_source(leaf)
            if leaf.model is not None and leaf.model not in plain:
                name = f"{leaf.model.name}.{name}"
            taken[name] += 1
            names[leaf] = name if taken[name] == 1 else f"{name} ({taken[name]})"
        return names


def _name_from_source(leaf: Leaf) -> str:
    site = leaf.made or leaf.first_use
    kind = "parameter" if leaf.is_parameter else "tensor"
    return f"{kind} {list(leaf.shape)}" + (f" of line {site.location.line}" if site else "")


def _union(masks: Iterable[int]) -> int:
    union = 0
    for mask in masks:
        union |= mask
    return union


def at(place: Site | Instruction | Location) -> Location:
    """The location to show: a call that runs over many lines is cropped to its first."""
    where = place if isinstance(place, Location) else place.location
    if where.end_line - where.line < _LONGEST_SPAN:
        return where
    first = where.source.partition("\n")[0]
    return replace(where, end_line=where.line, end_column=len(first) + 1, source=first)


def also(label: str, place: Site | Instruction | Location | None) -> list[Related]:
    return [] if place is None else [Related(label, at(place))]


def inside_library(site: Site) -> list[Related]:
    """The library's line behind the user's, preferring one that is not PyTorch's own."""
    others = [instruction for instruction in site.library if files.is_third_party(instruction.file)]
    frames = others or [s for s in site.library if not _PLUMBING.search(s.file)]
    return also("it happens inside the library", frames[0]) if frames else []


def same_statement(site: Site) -> object:
    """A key that is equal for the parts of one statement, such as two `.item()` calls in a list."""
    return syntax.statement_of(syntax.node_at(site.instruction)) or site.instruction


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def parameters_that(leaves: int, verb: str) -> str:
    """ "1 parameter gets", "4 parameters get"."""
    number = leaves.bit_count()
    singular = {"are": "is", "reach": "reaches", "never reach": "never reaches"}
    return f"{count(number, 'parameter')} {singular.get(verb, verb + 's') if number == 1 else verb}"
