"""Differences that need no thought about rounding: in structure, in shape, or in integers."""

from __future__ import annotations

from contextlib import suppress

import torch
from torch import Tensor

from gradproof.numeric import floats
from gradproof.numeric.comparison.pair import Pair
from gradproof.numeric.errors import Failed, Inconclusive
from gradproof.numeric.rerun.rerunner import Values
from gradproof.report import wording

PLAIN = (str, bytes, int)  # results that no tensor can hold, and that `==` compares exactly


def find(pair: Pair) -> str | None:
    """The first such difference, in words."""
    if found := _in_structure(pair) or _in_shape(pair):
        _require_stable_shapes(pair)
        return found
    for path, ours in pair.forms["f"].dtypes.items():
        if ours and (theirs := pair.forms["g"].dtypes[path]) and ours != theirs:
            pair.notes.append(
                f"the {path} is {floats.name(ours)} from f and {floats.name(theirs)} from g"
            )
    return _in_plain_values(pair) or _in_large_integers(pair)


def _in_structure(pair: Pair) -> str | None:
    f, g = pair.forms["f"], pair.forms["g"]
    if f.dtypes.keys() == g.dtypes.keys() and f.others.keys() == g.others.keys():
        return None
    a, b = (
        wording.some([*form.dtypes, *(f"{p} = {v!r:.40}" for p, v in form.others.items())], 6)
        or "nothing"
        for form in (f, g)
    )
    return f"the outputs differ in structure: f gives {a}; g gives {b}"


def _in_shape(pair: Pair) -> str | None:
    for name, f in pair.native.f.items():
        if f.shape != (g := pair.native.g[name]).shape:
            is_turned = f.ndim == 2 and f.T.shape == g.shape
            if is_turned and torch.allclose(f.T, g.to(f.dtype), rtol=1e-3, atol=1e-5):
                pair.notes.append("g is the transpose of f")
            return f"the {name} differs in shape: {tuple(f.shape)} from f, {tuple(g.shape)} from g"
    return None


def _in_plain_values(pair: Pair) -> str | None:
    for path, ours in pair.forms["f"].others.items():
        theirs = pair.forms["g"].others[path]
        if not all(value is None or isinstance(value, PLAIN) for value in (ours, theirs)):
            pair.notes.append(f"not compared: the {path}, which holds no numbers")
        elif ours != theirs:
            return f"the {path} is {ours!r:.80} from f and {theirs!r:.80} from g"
    return None


def _in_large_integers(pair: Pair) -> str | None:
    """Beyond 2 ** 40 or so, a gap of 1 would pass for rounding."""
    if all(floats.largest(pair.native.f[name]) < 2**40 for name in pair.outputs):
        return None
    f, g = pair.integers(pair.f, None), pair.integers(pair.g, None)
    where = {name: _unequal(f[name], g[name]) for name in f if name in g}
    with suppress(Failed):  # Integers that were made from floats may differ through rounding.
        fine_f, fine_g = pair.integers(pair.f, torch.float64), pair.integers(pair.g, torch.float64)
        if floats.same_shapes(f, fine_f) and floats.same_shapes(g, fine_g):
            where = {name: at & _unequal(fine_f[name], fine_g[name]) for name, at in where.items()}
    return _first_unequal(f, g, where)


def _unequal(a: Tensor, b: Tensor) -> Tensor:
    return a.long() != b.long()  # PyTorch can't mix signed and unsigned.


def _first_unequal(f: Values, g: Values, where: Values) -> str | None:
    for name, found in where.items():
        if found.any():
            index = tuple(found.nonzero()[0].tolist())
            at, a, b = f" at {list(index)}" if index else "", f[name][index], g[name][index]
            return f"the {name}{at} is {a.item()} from f and {b.item()} from g"
    return None


def _require_stable_shapes(pair: Pair) -> None:
    """A shape that depends on the values, as after a threshold, may differ through rounding."""
    for side, native in ((pair.f, pair.native.f), (pair.g, pair.native.g)):
        with suppress(Failed):
            precise = side.values()
            if not floats.same_shapes(
                precise, {p: native[p] for p in pair.forms[side.name].dtypes}
            ):
                raise Inconclusive(f"the output of {side.name} has another shape in float64")
