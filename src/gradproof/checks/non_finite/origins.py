"""Follows a NaN or inf back through the forward pass, to the line where it began."""

from __future__ import annotations

import math
from typing import NamedTuple

from gradproof.analysis.cut_uses import consumers_of
from gradproof.trace import optable
from gradproof.trace.records import NonFinite, Value

_MASKS = ("where", "masked_fill", "getitem", "masked_select", "nan_to_num", "setitem", "nanmean")
_PASSES_MASKS = optable.SELECTIONS | optable.TRANSPARENT | {"log_softmax", "logsumexp"}


class Origin(NamedTuple):
    """The first value that is not finite."""

    value: Value
    was_given: bool  # a constant that it took was not finite already


def is_nan(value: Value) -> bool:
    return value.extremes is not None and math.isnan(value.extremes[0])


def _is_bad(value: Value) -> bool:
    return value.extremes is not None and not all(map(math.isfinite, value.extremes))


def _is_low_only(value: Value) -> bool:
    """Is `-inf` all that is wrong with it, as with an attention mask?"""
    return value.extremes is not None and value.extremes[0] == -math.inf != -value.extremes[1]


def _is_masked(value: Value) -> bool:
    if value.op in ("masked_fill", "where") and not is_nan(value):
        return True
    return _is_low_only(value) and value.op in _PASSES_MASKS


def _from_constant(constant: Value, consumer: Value, since: int) -> Origin | None:
    made = next(filter(_is_bad, constant.risky_sources), None)
    if not _is_bad(constant) or (made is None and _is_low_only(constant)):
        return None
    return Origin(made, False) if made and made.serial > since else Origin(consumer, True)


def origin_of(found: NonFinite) -> Origin | None:
    """Where the forward pass stopped being finite, if that is what spoiled the gradient."""
    origins: dict[Value, Origin] = {}
    for value in reversed(found.backward.values):
        if (origin := _origin(value, origins, found.since)) is not None:
            origins[value] = origin
    starts = [found.nan_source, *found.nan_source.inputs] if found.nan_source else []
    if not found.from_finite or found.nan_source is None:
        starts += [*found.backward.roots, *reversed(found.backward.values)]
    return next((origins[value] for value in starts if value in origins), None)


def _origin(value: Value, earlier: dict[Value, Origin], since: int) -> Origin | None:
    if value.extremes and not _is_bad(value):
        return None
    upstream = [
        earlier.get(source) if source.in_graph else _from_constant(source, value, since)
        for source in value.inputs
    ]
    own = Origin(value, False) if _is_bad(value) and not _is_masked(value) else None
    return min(filter(None, upstream), key=lambda origin: origin.value.serial, default=own)


def mask_after(found: NonFinite, culprit: Value) -> Value | None:
    """The operation that hid the bad entries from the loss, if the loss was finite."""
    if not found.masked and any(map(_is_bad, found.backward.values[:8])):
        return None
    consumers = consumers_of(found.backward)
    reach = [culprit]
    for value in reach:
        if value is not culprit and value.op in _MASKS:
            return value
        if value is culprit or value.op in optable.ELEMENTWISE | optable.RESHAPES:
            reach += consumers.pop(value, ())
    return None
