"""Two functions side by side: their outputs and gradients, under the same names."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradproof._torch import trees
from gradproof.numeric import floats
from gradproof.numeric.errors import quote
from gradproof.numeric.rerun.rerunner import GRADIENT, SCALAR_WEIGHT, Rerunner, Run, Values
from gradproof.report import wording


@dataclass
class Sample:
    """What f and g give at one precision."""

    f: Values
    g: Values

    def gap(self, name: str) -> Tensor:
        return floats.difference(self.f[name], self.g[name])

    def largest_gap(self, names: list[str]) -> float:
        return max((floats.largest(self.gap(name)) for name in names), default=0.0)


class Pair:
    """Runs both functions as written, and works out which gradients they have in common."""

    def __init__(self, f: Rerunner, g: Rerunner) -> None:
        self.f, self.g = f, g
        self.notes: list[str] = []
        self.broken: dict[str, str] = {}  # why a function's backward fails
        self.shared: dict[str, tuple[int, int]] = {}  # the tensor's id in f, and in g
        self.runs: dict[str, Run] = {}
        self._gradients: dict[str, dict[int, Tensor | None]] = {}

        wanted = f.differentiable_inputs()
        masks = [key for key in wanted if floats.is_mask(trees.real(f.tensors[key]))]
        masks = masks if len(masks) < len(wanted) else []
        for side in (f, g):
            side.force([key for key in wanted if key not in masks], lambda s=side: self._try(s))  # type: ignore[misc]
        refused = [key for key in wanted if key not in f.forced & g.forced]
        self._share(refused)
        self.native = Sample(
            *(self._named(s, self.runs[s.name], self._gradients[s.name]) for s in (f, g))
        )

    @property
    def outputs(self) -> list[str]:
        return list(self.runs["f"].values)

    def sample(self, dtype: torch.dtype, **options: Any) -> Sample:
        return Sample(*(self.measure(side, dtype, **options) for side in (self.f, self.g)))

    def measure(self, side: Rerunner, dtype: torch.dtype, **options: Any) -> Values:
        with side.run(dtype, **options) as run:
            return self._named(side, run, run.gradients(weights(run)) if self.shared else {})

    def _try(self, side: Rerunner) -> None:
        with side.run(None) as run:
            self.runs[side.name], self._gradients[side.name] = run, {}
            self.broken.pop(side.name, None)
            try:
                self._gradients[side.name] = run.gradients(weights(run))
            except Exception as error:
                if side.forced and isinstance(error, NotImplementedError):
                    raise
                self.broken[side.name] = quote(error)

    def _named(self, side: Rerunner, run: Run, gradients: dict[int, Tensor | None]) -> Values:
        values = dict(run.values)
        for name, keys in self.shared.items():
            key = keys[side is self.g]
            found = gradients.get(key)
            if found is None:
                found = torch.zeros_like(trees.real(side.tensors[key].detach()))
            values[name] = found.double() / SCALAR_WEIGHT if _is_scalar(run) else found.double()
        return values

    def _share(self, refused: list[int]) -> None:
        if self.broken:
            return
        f, g = self._gradients["f"], self._gradients["g"]
        # An input of all ones that only one side differentiates is a mask that hides nothing.
        refused += [
            key
            for key in self.f.forced & self.g.forced
            if len(self.f.forced) > 1
            and _is_blank(self.f.tensors[key])
            and (f.get(key) is None) != (g.get(key) is None)
        ]
        left_out = {*refused, *self._behind_captured_results()}
        inputs = [key for key in self.f.input_names if key in f or key in g]
        keys = [(key, key) for key in [*inputs, *(k for k in f if k in g and k not in inputs)]]
        own_f, own_g = ([k for k in a if (k, k) not in keys] for a in (f, g))
        copies = self._copies(own_f, own_g)
        for pair in [*keys, *copies]:
            if pair[0] not in left_out:
                name = GRADIENT + self.f.name_of(pair[0])
                self.shared[f"{name} ({len(self.shared)})" if name in self.shared else name] = pair
        if refused:
            names = wording.some([self.f.name_of(key) for key in refused], 4)
            self.notes.append(f"not compared: the gradient of {names}, taken for a mask or a label")
        for side, own in ((self.f, own_f), (self.g, own_g)):
            if own and not copies:
                names = wording.some([side.name_of(key) for key in own], 4)
                self.notes.append(
                    f"not compared: the gradient of {names}, which only {side.name} uses"
                )

    def _copies(self, own_f: list[int], own_g: list[int]) -> list[tuple[int, int]]:
        """Pairs of parameters, if g's are f's copied: the same names, with the same values."""
        for skip in (0, 1):  # The first part of a name may be the variable that holds the module.
            a, b = (
                {side.name_of(key).split(".", skip)[-1]: key for key in own}
                for side, own in ((self.f, own_f), (self.g, own_g))
            )
            if a.keys() == b.keys() and len(a) == len(own_f) == len(own_g):
                pairs = [(a[name], b[name]) for name in a]
                if all(_equal(self.f.tensors[i], self.g.tensors[j]) for i, j in pairs):
                    return pairs
        return []

    def _behind_captured_results(self) -> set[int]:
        """If only one side uses a result computed earlier, it lacks that part of a gradient."""
        f, g = self._gradients["f"], self._gradients["g"]
        tensors = {**self.f.tensors, **self.g.tensors}
        nodes = [
            tensors[key].grad_fn for key in f.keys() ^ g.keys() if key not in self.f.input_names
        ]
        seen = set(nodes)
        for node in nodes:
            fresh = {child for child, _ in node.next_functions} - seen if node else set()
            seen |= fresh
            nodes += fresh
        return {id(node.variable) for node in seen if node and hasattr(node, "variable")}


def weights(run: Run) -> Values:
    """Random weights for the outputs, the same for both functions and in every precision."""
    paths = [path for path, output in run.outputs.items() if trees.is_float(output)]
    if _is_scalar(run):
        return {path: torch.full_like(run.values[path], SCALAR_WEIGHT) for path in paths}
    return {
        path: floats.noise(run.values[path], zlib.crc32(ascii(path).encode())).bfloat16().double()
        for path in paths
    }


def _is_scalar(run: Run) -> bool:
    return sum(output.numel() for output in run.outputs.values() if trees.is_float(output)) == 1


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.device == b.device and bool((a == b).all())


def _is_blank(tensor: Tensor) -> bool:
    return bool((tensor == 0).all() or (tensor == 1).all())
