"""Keeps what explains an error that autograd has raised."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch

from gradproof.capture.forward.recorder import Recorder
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import Backward, Raised, Reuse, Value

OVERWRITTEN = "modified by an inplace operation"
FREED = "backward through the graph a second time"
_MOST_ERRORS = 16


def note(recorder: Recorder, error: BaseException, site: Site, cause: Site | None = None) -> None:
    trace, text = recorder.trace, str(error)
    if all(known.text != text for known in trace.raised.values()):
        if len(trace.raised) == _MOST_ERRORS:
            del trace.raised[next(iter(trace.raised))]
        switch = None if torch.is_grad_enabled() else trace.switched_off
        trace.raised[site] = Raised(text, site, trace.step, cause, switch)


def node_named_in(text: str, nodes: Iterable[Any]) -> Any:
    """The node that the engine's message is about, if it can be told."""
    words = set(re.findall(r"\w+", text))
    lacks_derivative = "not implemented" in text
    for node in nodes:
        name = node.name().rpartition("::")[2]
        stem = name.partition("Backward")[0].lower()
        if name in words or (lacks_derivative and name in ("NotImplemented", "Error")):
            return node
        if lacks_derivative and any(stem == re.sub("_|backward", "", word) for word in words):
            return node
    return None


def reuse(backward: Backward) -> Reuse:
    """Find the link from the fresh part of a graph into the part that is freed."""
    saves: dict[Value, bool] = {}
    for value in reversed(backward.values):
        keeps_tensors = value.leaf is None and value.op not in optable.TRANSPARENT
        saves[value] = keeps_tensors or any(saves.get(source) for source in value.inputs)
    links: list[tuple[Value, Value | None]] = [(root, None) for root in backward.roots]
    links += [(s, v) for v in reversed(backward.values) if not v.freed_by for s in v.inputs]
    for carried, consumer in links:
        if carried.freed_by and saves.get(carried):
            return Reuse(backward, *carried.freed_by, carried, consumer)
    return Reuse(backward)
