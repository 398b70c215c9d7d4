"""Walking PyTorch's graph, without recursion and without making it unsafe to free.

PyTorch frees a graph in a loop, except for nodes that Python has looked at: those it frees by
recursion, and a long chain of them overflows the C stack. Since we look at every node, we put
anchors into deep graphs, at which freeing stops and starts again from the top of the stack.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from gradproof._torch import private

STRETCH = 512  # nodes, or operations, between anchors


class _Freeing(threading.local):
    queue: list[Any] | None = None


class _Anchor:
    """Holds the nodes behind a node, and lets go of them only when the stack is shallow."""

    _freeing = _Freeing()

    def __init__(self, nodes: list[Any]) -> None:
        self._nodes = nodes

    def __del__(self) -> None:
        freeing = self._freeing
        if freeing.queue is not None:
            freeing.queue += self._nodes
            return
        freeing.queue = queue = self._nodes
        while queue:
            del queue[-1]
        freeing.queue = None


def anchor(node: Any, behind: list[Any]) -> None:
    if behind and _Anchor not in node.metadata:
        node.metadata[_Anchor] = _Anchor(behind)


def anchor_all(nodes: Collection[Any]) -> None:
    """Anchor every edge that crosses from one stretch of sequence numbers into another."""
    if len(nodes) > 4 * STRETCH:
        stretch_of = {node: private.sequence_number(node) // STRETCH for node in nodes}
        for node, stretch in stretch_of.items():
            behind = (each for each, _ in node.next_functions if each is not None)
            anchor(node, [each for each in behind if stretch_of.get(each) != stretch])


def grad_fn(tensor: torch.Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view whose base was changed under no_grad
        return None


def root_nodes(outputs: Iterable[Any]) -> list[Any]:
    """The nodes at which a backward from `outputs` starts, each once."""
    nodes = (grad_fn(output) for output in outputs if isinstance(output, torch.Tensor))
    return list(dict.fromkeys(node for node in nodes if node is not None))


def frontier(starts: Iterable[Any], stops: Callable[[Any], bool]) -> list[Any]:
    """The first nodes behind `starts` that are leaves, or at which `stops` is true."""
    found: list[Any] = []
    inner = list(starts)
    seen = set(inner)
    for node in inner:
        for behind, _ in node.next_functions:
            if behind is not None and behind not in seen:
                seen.add(behind)
                is_end = private.leaf_of(behind) is not None or stops(behind)
                (found if is_end else inner).append(behind)
    anchor_all(inner)
    return found


def nodes_behind(outputs: Iterable[torch.Tensor]) -> list[Any]:
    """Every node that a backward from `outputs` would run, apart from those of the leaves."""
    nodes = [node for tensor in outputs if (node := grad_fn(tensor)) is not None]

    def note(node: Any) -> bool:
        nodes.append(node)
        return False

    frontier(list(nodes), note)
    return nodes


def leaves_behind(outputs: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors whose `.grad` a backward from `outputs` would fill."""
    live = [output for output in outputs if torch.is_tensor(output) and output.requires_grad]
    nodes = {node for tensor in live if (node := grad_fn(tensor)) is not None}
    behind = map(private.leaf_of, frontier(nodes, lambda _: False))
    return [t for t in live if grad_fn(t) is None] + [t for t in behind if t is not None]


def accumulator(leaf: torch.Tensor) -> Any:
    """The node that fills the leaf's `.grad`."""
    with torch.inference_mode(False), torch.enable_grad():
        return torch.autograd.graph.get_gradient_edge(leaf).node


class NodeHooks:
    """Hooks on graph nodes, whose failures are kept from the user's backward."""

    def __init__(self) -> None:
        self._handles: list[Any] = []
        self._failure: Exception | None = None

    @property
    def is_idle(self) -> bool:
        return not self._handles

    def add(self, register: Callable[..., Any], action: Callable[..., object]) -> None:
        def hook(*gradients: Any) -> None:
            try:
                with private.unwatched():
                    action(*gradients)
            except Exception as error:
                self._failure = error

        self._handles.append(register(hook))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure
