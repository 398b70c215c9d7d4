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
    names = {node: node.name().rpartition("::")[2] for node in nodes}
    found = [node for node, name in names.items() if name in words]
    if "not implemented" in text:
        # For a second derivative, the forward operation says more than the node that raises.
        stems = {re.sub("_|backward|dense|special", "", word) for word in words} - {""}
        found += [node for node, name in names.items() if _stem(name) in stems]
        found += [node for node, name in names.items() if name in ("NotImplemented", "Error")]
    return next(iter(found), None)


def _stem(name: str) -> str:
    return "" if name.count("Backward") > 1 else re.sub(r"special|backward\d*", "", name.lower())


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
