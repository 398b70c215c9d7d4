"""From the traces of the first step that differs to the stage, and to the lines of one program.

A rewrite computes many values that the other program doesn't. They are harmless if something that
is made from them agrees again. The cause lies between the last agreement and the first layer, or
loss, that disagrees.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gradproof.comparing.agreement import Graph, is_telling
from gradproof.comparing.gaps import Quantity
from gradproof.comparing.records import Origin
from gradproof.report.comparison import Stage
from gradproof.source.location import Location
from gradproof.trace import optable

_MOST_LINES = 3
_SCALER = "grad_scaler.py"
_MOVES = frozenset("getitem stack cat to float clone contiguous reshape flatten copy".split())
_EVENTS = {
    "add_param_group": "the optimizer is made here",
    "load_state_dict": "the optimizer's state is loaded here",
    "zero_grad": "the gradients are cleared here",
    "backward": "the backward pass starts here",
    "step": "the optimizer steps here",
}
Suspect = tuple[Origin, str]


@dataclass
class Blame:
    stage: Stage
    suspects: list[Suspect]  # the likeliest first
    causes: list[int] = field(default_factory=list)  # the values that first disagree

    def lines(self) -> list[tuple[Location, str]]:
        """Where there is room, also the lines that made a suspect's module, and its callers."""
        found: dict[tuple[str, int], tuple[Location, str]] = {}
        places: list[tuple[Location, str]] = []
        for origin, label in self.suspects:
            is_theirs = origin.library
            places.append(
                (origin.stack[0], f"{label}, in {origin.library}" if is_theirs else label)
            )
            if origin.built_at and origin.innermost and len(places) == 1:
                places.append((origin.built_at, f"that {origin.module} is made here"))
        for origin, _ in self.suspects[:1]:
            places += [(caller, "that is called from here") for caller in origin.stack[1:]]
        for location, label in places:
            found.setdefault((location.file, location.line), (location, label))
        return list(found.values())[:_MOST_LINES]


class Side:
    """One program's step, seen against that of the other, which is called `other_name`."""

    def __init__(self, ours: Graph, theirs: Graph, other_name: str) -> None:
        self.graph, self._theirs, self._other = ours, theirs, other_name
        self._values = values = ours.values
        self._shared = ours.counterparts(theirs)
        self._same_gradient = ours.counterparts(theirs, gradients=True)
        for index, value in enumerate(values):  # a GradScaler undoes its own factor
            if ours.origins[index].within(_SCALER) and value.requires_grad:
                self._shared.update({index: []} if value.parents[0] in self._shared else {})
        self._live = ours.ancestors(ours.losses, lambda index: not values[index].is_weight)
        agreeing = [i for i in self._live if i in self._shared and is_telling(values[i].totals)]
        harmless = set(ours.ancestors(agreeing, lambda _: True))
        self._lost = {i for i in self._live if i not in self._shared and i not in harmless}

    def blame(self, quantity: Quantity, names: set[str], settings: Iterable[str]) -> Blame:
        """`names` are this program's for the tensors that differ."""
        if quantity == "weights":
            return self._weights(names)
        if quantity == "update":
            return self._update(names, settings)
        return self._forward() or self._loss() or self._gradient()

    def _weights(self, names: set[str]) -> Blame:
        values = self._values
        own = [i for i, value in enumerate(values) if value.tensor in names]
        begun = min(self._live[-1:] + [i for i in self._live if self.graph.is_layer(i)], default=0)
        writes = [i for i in own if values[i].is_written and i < begun]
        last = sorted({values[i].tensor: i for i in writes}.values())
        sources = self.graph.ancestors(last, lambda i: i in last or i not in self._shared)
        suspects = self._at([*last[:1], *reversed(sources)], "{op} sets these weights")
        suspects += self._at([i for i in own if i not in writes], "these weights are used here")
        draws = [i for i in sources if values[i].draw and (i in last or i not in writes)]
        return Blame("weights", suspects, draws)

    def _forward(self) -> Blame | None:
        graph, values = self.graph, self._values
        layer = min(filter(graph.is_layer, self._lost), default=None)
        if layer is None:
            return None
        parents = values[layer].parents
        frozen = [p for p in parents if values[p].is_weight and not values[p].requires_grad]
        window = graph.ancestors(graph.group[layer], self._lost.__contains__)
        window = [i for i in window if i <= layer] or window
        if window == [layer] and (other := [p for p in frozen if p not in self._shared]):
            return self._weights({values[p].tensor for p in other})
        is_data = window[0] != layer and not any(values[i].layer for i in window[:-1])
        is_data &= not graph.origins[window[0]].module
        is_data &= not any(values[p].layer for p in parents if p not in graph.of_weights)
        return Blame("data" if is_data else "forward", self._ranked(window, layer), window)

    def _loss(self) -> Blame | None:
        graph, values = self.graph, self._values
        layers = [i for i in self._live if graph.is_layer(i) and values[i].gradient]
        if layers and layers[-1] in self._same_gradient:  # the losses differ by a constant at most
            return None
        if not (window := graph.ancestors(graph.losses, self._lost.__contains__)):
            return None
        stage: Stage = "loss"
        module = graph.origins[window[0]].module
        if module and "Loss" not in module and values[window[0]].totals.count > 1:
            stage = (
                "forward" if not any(values[i].op in optable.LOSSES for i in window[:1]) else stage
            )
        for index in window:
            targets = values[index].parents[1:2] if values[index].op in optable.LOSSES else []
            is_first = self._lost.isdisjoint(values[index].parents[:1])
            if is_first and any(p in self._lost and not values[p].layer for p in targets):
                stage = "data" if self._has_own_target(targets[0]) else stage
        # A library's collator pads other batches in another way, which is no fault of the loss.
        own = [i for i in window if values[i].requires_grad or not graph.origins[i].library]
        suspects = self._ranked(own if own and stage == "loss" else window, None)
        return Blame(stage, suspects + self._events("backward"), window)

    def _has_own_target(self, index: int) -> bool:
        """Not the other program's in another form, such as one-hot or with ignored labels."""
        ours, theirs = self._values[index].totals, self._theirs.values
        targets = [
            theirs[p].totals for v in theirs if v.op in optable.LOSSES for p in v.parents[1:2]
        ]
        return any(each.count == ours.count for each in targets)

    def _gradient(self) -> Blame:
        """The values agree, so look at the backward pass, and at what is done to its result."""
        values, theirs = self._values, self._theirs.values
        own = [i for i, value in enumerate(values) if i not in self._shared and value.op]
        inside = [i for i in own if values[i].in_backward]
        edits = [i for i in own if values[i].is_gradient and values[i].is_written]
        cuts = [
            index
            for index in self._live
            if not values[index].requires_grad
            and any(values[parent].requires_grad for parent in values[index].parents)
            and (found := self._shared.get(index))
            and all(theirs[i].requires_grad for i in found)
        ]
        differing = [
            index
            for index in self._live
            if index not in self._same_gradient and is_telling(values[index].totals)
            if values[index].gradient or values[index].requires_grad
            if any(theirs[i].gradient for i in self._shared.get(index, []))
        ]
        is_scaled = any(origin.within(_SCALER) for origin in self.graph.origins)
        users = [c for i in differing[-1:] for c in self.graph.children[i] if c in set(self._live)]
        other = f"{self._other}'s"
        backward = [
            *self._at(cuts, f"{{op}} stops a gradient that flows in {self._other}"),
            *self._at(self._frontier(inside), f"in the backward pass, {{op}} differs from {other}"),
            *self._at(users + differing[-1:], f"the gradient through {{op}} differs from {other}"),
        ]
        after = self._at(edits, f"{{op}} changes the gradient to one that {self._other} never has")
        suspects = backward + after if (differing or cuts) and not is_scaled else after + backward
        return Blame("gradient", suspects + self._events("zero_grad", "backward", "step"))

    def _update(self, names: set[str], settings: Iterable[str]) -> Blame:
        graph, values = self.graph, self._values
        begun = min((i for i in self._live if graph.is_layer(i)), default=0)
        own = [i for i in range(begun, len(values)) if values[i].tensor in names]
        writes = [i for i in own if values[i].is_written]
        suspects = []
        for name in settings:
            setters = self._events(name, label=f"{name} is set here")
            suspects += setters or self._events("add_param_group", label=f"{name} is set here")
        after = min(graph.losses, default=begun)
        unshared = graph.ancestors(writes, lambda i: i > after and i not in self._shared)
        by_hand = [i for i in unshared + writes if not graph.origins[i].within("torch/optim")]
        suspects += self._at(by_hand, f"{{op}} makes an update that differs from {self._other}'s")
        if writes and not by_hand:
            suspects += self._events("load_state_dict", "add_param_group", "step", latest=True)
        inputs = [i for i, value in enumerate(values) if value.tensor in names]
        readers = [c for i in inputs for c in graph.children[i] if c >= begun]
        suspects += self._at([] if writes else readers + own, "{op} uses the tensor that differs")
        return Blame(
            "update", suspects + ([] if writes else self._events("add_param_group", "step"))
        )

    def _ranked(self, window: list[int], layer: int | None) -> list[Suspect]:
        """An operation that both programs apply to equal inputs comes first, and moves last."""
        values, theirs = self._values, self._theirs

        def is_common(index: int) -> bool:
            inputs = [self._shared.get(parent) for parent in values[index].parents]
            users = (c for found in inputs[:1] for i in found or [] for c in theirs.children[i])
            return all(inputs) and any(theirs.values[c].op == values[index].op for c in users)

        def is_move(index: int) -> bool:
            return not values[index].is_written or values[index].op in _MOVES

        order = sorted(window, key=lambda i: (not is_common(i), i == layer, is_move(i)))
        # Sums don't show the order of elements, so a reshape just before may be the cause.
        entries = [p for i in self._frontier(window) for p in values[i].parents]
        moves = self.graph.ancestors(entries, lambda i: is_move(i) or "repeat" in values[i].op)
        moves = [i for i in reversed(moves) if values[i].op and i not in self.graph.of_weights]
        rounded = [
            index
            for index in self.graph.ancestors(
                entries + [p for i in moves for p in values[i].parents],
                lambda i: i in entries or not values[i].layer,
            )
            if (found := self._shared.get(index)) and not is_move(index)
            if all(theirs.values[i].epsilon < values[index].epsilon for i in found)
        ]
        label = f"{{op}} gives values that {self._other} never computes"
        suspects = self._at([i for i in order if i != layer or len(order) == 1], label)
        suspects[:0] = self._at(rounded[:1], f"{{op}} has fewer bits than in {self._other}")
        if is_common(order[0]):
            suspects[1:1] = self._at(moves[:1], "{op} lays out its input")
        return suspects + self._at(moves, "{op} lays out its input") + self._at(order, label)

    def _frontier(self, indices: list[int]) -> list[int]:
        """Those that come from none of the others."""
        among = set(indices)
        return [index for index in indices if among.isdisjoint(self._values[index].parents)]

    def _at(self, indices: Iterable[int], label: str) -> list[Suspect]:
        def named(op: str) -> str:
            return {"": "this", "getitem": "indexing", "setitem": "assignment"}.get(op, f"{op}()")

        return [
            (self.graph.origins[i], label.format(op=named(self._values[i].op))) for i in indices
        ]

    def _events(self, *kinds: str, label: str = "", latest: bool = False) -> list[Suspect]:
        """The last of each kind, in the order given or else with the latest of them first."""

        def last() -> Iterator[tuple[int, Suspect]]:
            for kind in kinds:
                found = [(n, at) for n, (what, at) in enumerate(self.graph.events) if what == kind]
                for number, origin in found[-1:]:
                    yield -number * (latest and kind != "step"), (origin, label or _EVENTS[kind])

        return [suspect for _, suspect in sorted(last(), key=lambda each: each[0])]
