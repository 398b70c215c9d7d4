"""Runs a backward pass in a forked process in which PyTorch's engine refuses to.

On a machine with a GPU the first backward pass starts a thread for each device, which a fork lacks.
The nodes of a graph still work there, so they are called one by one. Hooks on them are not.
"""

from __future__ import annotations

from collections import defaultdict
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gradproof._torch import private, private_numeric

Gradients = dict[int, torch.Tensor]  # of one node's outputs


def stand_in_if_refused() -> None:
    """Only for a forked process: this is never undone."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            torch.ones((), device="cpu", requires_grad=True).clone().backward()
    except RuntimeError:
        setattr(private.ENGINE[0], private.ENGINE[1], run_backward)


def run_backward(
    outputs: Any,
    seeds: Any,
    keeps_graph: bool,
    creates_graph: bool,
    targets: Any,
    *_: Any,
    accumulate_grad: bool,
    **__: Any,
) -> tuple[torch.Tensor | None, ...]:
    """Takes the arguments of the engine."""
    starts: list[Any] = list(map(_edge, outputs))
    ends = list(map(_edge, targets or ()))
    received: dict[Any, Gradients] = defaultdict(dict)
    with torch.set_grad_enabled(creates_graph):
        for start, seed in zip(starts, seeds, strict=True):
            _add(received[start.node], start.node, start.output_nr, seed)
        for node in _to_run([edge.node for edge in starts], ends, accumulate_grad):
            gradients = private_numeric.complete_gradients(node, received[node])
            results = private_numeric.run_node(node, gradients) if received[node] else ()
            for (behind, place), result in zip(node.next_functions, results, strict=False):
                if behind is not None and result is not None:
                    _add(received[behind], behind, place, result)
    return () if accumulate_grad else tuple(received[e.node].get(e.output_nr) for e in ends)


def _edge(start: Any) -> GradientEdge:
    return start if isinstance(start, GradientEdge) else get_gradient_edge(start)


def _add(gradients: Gradients, node: Any, place: int, new: torch.Tensor) -> None:
    new = private_numeric.fitted_to(node, place, new)
    gradients[place] = gradients[place] + new if place in gradients else new


def _to_run(roots: list[Any], ends: list[GradientEdge], accumulates: bool) -> list[Any]:
    """The nodes that lead to a wanted gradient, each before those that it sends to."""
    sends_to: dict[Any, list[Any]] = {}
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in sends_to:
            sends_to[node] = [each for each, _ in node.next_functions if each is not None]
            pending += sends_to[node]
    wanted = {edge.node for edge in ends}
    needed: dict[Any, None] = {}
    for node in TopologicalSorter(sends_to).static_order():
        leads_on = any(each in wanted or each in needed for each in sends_to[node])
        if not ends or leads_on or (accumulates and node in wanted):
            needed[node] = None
    return list(needed)[::-1]
