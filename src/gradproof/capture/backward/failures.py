"""Keeps what explains an error that autograd has raised."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch

from gradproof._torch import private
from gradproof._torch.graph import leaves_behind
from gradproof.capture.check import BackwardCall
from gradproof.capture.forward.recorder import Recorder
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import Backward, Overwrite, Raised, Reuse, Value, Write
from gradproof.trace.training import bits

_MOST_ERRORS = 16


def note(recorder: Recorder, error: BaseException, site: Site, cause: Site | None = None) -> None:
    trace, text = recorder.trace, str(error)
    if all(known.text != text for known in trace.raised.values()):
        if len(trace.raised) == _MOST_ERRORS:
            del trace.raised[next(iter(trace.raised))]
        switch = None if torch.is_grad_enabled() else trace.switched_off
        trace.raised[site] = Raised(text, site, trace.step, cause, switch)


def explain(recorder: Recorder, call: BackwardCall, error: BaseException) -> None:
    trace, backward, text = recorder.trace, call.backward, str(error)
    node = _node_named_in(text, call.owners)
    note(recorder, error, call.site, node and call.owners[node].site)
    if backward is None:
        return
    if "modified by an inplace operation" in text:
        write, needed_by = recorder.writes.culprit(call.owners) or _unlogged_write(recorder, call)
        site = (write or needed_by or call).site
        trace.overwrites[site] = Overwrite(write, site, needed_by, text, trace.step)
    elif "backward through the graph a second time" in text:
        trace.reuses.setdefault(call.site, _reuse(backward))
    elif "does not require grad" in text and not all(t.requires_grad for t in call.outputs):
        trace.failed_backward[:] = [backward]
    elif "not have been used in the graph" in text:
        trace.failed_backward[:] = [backward]
        used = set(map(id, leaves_behind(call.outputs)))
        unused = (recorder.registry.known_leaf(t) for t in call.targets if id(t) not in used)
        backward.reached = bits(filter(None, unused))


def _unlogged_write(recorder: Recorder, call: BackwardCall) -> tuple[Write | None, Value | None]:
    """The value that is out of date is known. The write is not, unless it was a step."""
    for node, value in call.owners.items():
        for name, saved in private.saved_tensors(node):
            if private.is_outdated(node, name):
                leaf = recorder.registry.known_leaf(private.base_or_self(saved))
                steps = [each.latest for each in leaf.optimizers if each.steps] if leaf else []
                return Write(0, steps[0].site, optable.STEP) if steps else None, value
    return None, None


def _node_named_in(text: str, nodes: Iterable[Any]) -> Any:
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


def _reuse(backward: Backward) -> Reuse:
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
