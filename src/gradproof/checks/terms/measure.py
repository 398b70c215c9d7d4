"""`--terms`: sends each term of the loss through the graph by itself, in the last watched step.

The program's own pass comes first and keeps its graph, so its gradients are what they would have
been. Hooks and recomputations do run again, so this is only for a program that is then stopped.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import suppress
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gradproof._torch import distributed, graph, private, stats
from gradproof._torch.graph import NodeHooks
from gradproof._torch.operations import tensors_in
from gradproof._torch.patches import Patch
from gradproof._torch.readings import waits_allowed
from gradproof.capture.check import EVERY_OPERATION, AppliedFunction, Check, Hook, Operation
from gradproof.capture.hooks.context import Context
from gradproof.checks.terms.records import Part, Terms
from gradproof.checks.terms.summands import Summand, is_loss, summands_of
from gradproof.trace.records import Backward, Value
from gradproof.trace.training import Leaf

__tracebackhide__ = True  # pytest leaves these frames out
Function = Callable[..., Any]
Gradients = dict[Leaf, Tensor]
Start = tuple[GradientEdge, Tensor]  # where a summand's gradient sets out, and its weight

_MOST_TERMS = 32  # in one loss; each costs a backward pass
_ROUNDING = 0.05  # relative; 16-bit gradients add up no better


class Obstacle(Exception):
    """Says why the terms of a pass can't be measured."""


class TermMeter(Check):
    subject = "the size of the loss terms"
    operations = EVERY_OPERATION

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._terms = self.trace.run_records[Terms]
        self._terms.is_asked_for = self.is_wanted()
        self._gradients: dict[Part, Gradients] = {}
        # By the time of the pass, the program has let go of the tensors that it added up.
        self._losses: MutableMapping[Value, Tensor] = weakref.WeakKeyDictionary()

    def is_wanted(self) -> bool:
        return bool(self.context.options.terms and self.context.options.steps and private.ENGINE)

    def patches(self) -> Iterable[Hook]:
        yield Patch(private.ENGINE[0], private.ENGINE[1], self._engine)

    def finish(self) -> None:
        """Multiply the gradients with each other, and let them go."""
        gradients, self._gradients = self._gradients, {}
        for one, other in itertools.combinations_with_replacement(gradients, 2):
            one.products[other] = other.products[one] = {
                leaf.index: float(torch.dot(own.double(), gradients[other][leaf].double()))
                for leaf, own in gradients[one].items()
                if leaf in gradients[other]
            }

    def operation(self, call: Operation | AppliedFunction) -> None:
        for tensor in tensors_in([call.result])[:1]:
            value = self.value_of(tensor)
            if value and value.in_graph and not value.leaf and is_loss(value, self._losses):
                if (numbers := stats.plain(tensor)) is not None:
                    self._losses[value] = numbers.clone()

    function_applied = operation

    def _engine(self, run: Function) -> Function:
        def run_engine(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            running = self.context.backwards.running
            backward = running and running.call.backward
            if not (running and backward and backward.accumulates) or private.in_backward():
                return run(outputs, *args, **kwargs)
            split = self.safely(self._begin, backward, outputs, args[0], args[3])
            if split is None:
                return run(outputs, *args, **kwargs)
            try:
                results = run(outputs, args[0], True, *args[2:], **kwargs)
            finally:
                split.hooks.remove()
            running.remove_hooks()  # they must not take our passes for the program's
            self.safely(self._measure, backward, split)
            return results

        return run_engine

    def _begin(self, backward: Backward, outputs: Any, seeds: Any, asked: Any) -> _Split | None:
        """None, unless this pass is to be measured."""
        step = self.trace.steps + 1
        terms: dict[Part, list[Summand]] = {}
        for summand in summands_of(backward):
            part = self._terms.parts.setdefault((backward.site, summand.key), Part(step))
            part.last_seen = step
            terms.setdefault(part, []).append(summand)
        if step < (self.context.options.steps or 0) or not terms:
            return None
        try:
            split = _Split(self.context, terms, outputs, seeds, asked)
        except Obstacle as reason:
            self._give_up(terms, reason)
            return None
        self._terms.ran_again = True
        for part in terms:
            if part.step != backward.step or self._was_cleared(part):
                part.value, self._gradients[part] = 0.0, {}
        return split

    def _was_cleared(self, part: Part) -> bool:
        """A closure may start again within one step. Accumulated batches add up."""
        tensors = map(self.context.recorder.registry.tensor_of, self._gradients[part])
        grads = [stats.plain(t.grad) for t in tensors if t is not None and t.grad is not None]
        with waits_allowed():
            return bool(self._gradients[part]) and not any(g is None or g.any() for g in grads)

    def _measure(self, backward: Backward, split: _Split) -> None:
        split.hooks.raise_failure()
        try:
            with waits_allowed():
                for part, gradients in split.gradients().items():
                    _add(self._gradients[part], gradients)
                    values = [
                        part.value,
                        *(split.value(s, self._losses) for s in split.terms[part]),
                    ]
                    part.value = None if None in values else sum(filter(None, values), 0.0)
                    part.step, part.obstacle = backward.step, ""
        except Obstacle as reason:
            self._give_up(split.terms, reason)

    def _give_up(self, parts: Iterable[Part], reason: Obstacle) -> None:
        for part in parts:
            part.step, part.obstacle = 0, str(reason)
            self._gradients.pop(part, None)


class _Split:
    """One backward pass, taken apart. The weights are read off it as it runs."""

    def __init__(
        self,
        context: Context,
        terms: dict[Part, list[Summand]],
        outputs: Any,
        seeds: Any,
        asked: Any,
    ) -> None:
        self.terms, self.hooks = terms, NodeHooks()
        self._registry = registry = context.recorder.registry
        self._roots = [
            pair for pair in zip(outputs, seeds, strict=True) if torch.is_tensor(pair[0])
        ]
        self._nodes = graph.nodes_behind(tensor for tensor, _ in self._roots)
        tensors = filter(torch.is_tensor, asked) if asked else graph.leaves_behind(outputs)
        self._leaves = {leaf: t for t in tensors if (leaf := registry.known_leaf(t))}
        self._unfilled = [leaf for leaf, tensor in self._leaves.items() if tensor.grad is None]
        self._check()
        self._scale = 1.0  # a GradScaler's
        self._weights: dict[Value, tuple[Any, Any, Any]] = {}  # edges, theirs, the adder's own
        self._add_hooks()

    def _add_hooks(self) -> None:
        adders = {summand.adder for summands in self.terms.values() for summand in summands}
        for node in self._nodes:
            value = node.metadata.get(self._registry.stamp)
            if value is not None and value in adders:
                self.hooks.add(node.register_hook, functools.partial(self._weigh, node, value))
            elif value is not None and value.op == "mul" and value.site.within("/grad_scaler.py"):
                self.hooks.add(node.register_hook, self._note_scale)

    def _check(self) -> None:
        functions = {f.__name__ for node in self._nodes if (f := private.custom_function(node))}
        tensors = self._leaves.values()
        if any(map(private.is_compiled, self._nodes)):
            raise Obstacle("compiled code can be run backward only once; add --eager")
        if private.REENTRANT_CHECKPOINT in functions:
            raise Obstacle("a reentrant checkpoint hides its parameters; use use_reentrant=False")
        if distributed.is_one_of_many() and (others := sorted(functions - {private.DDP_FUNCTION})):
            raise Obstacle(f"the backward of {others[0]} may talk to other ranks; run one process")
        if any(each.in_backward for leaf in self._leaves for each in leaf.optimizers):
            raise Obstacle("an optimizer changes the weights during backward")
        if any(map(private.is_sharded, tensors)):
            raise Obstacle("the parameters are sharded; run one process")
        if len(self.terms) > _MOST_TERMS:
            raise Obstacle(f"the loss has more than {_MOST_TERMS} terms")
        if 4 * len(self.terms) * sum(map(Tensor.numel, tensors)) > _free_memory() / 3:
            raise Obstacle("a copy of the gradient for each term would not fit into memory")

    def _weigh(self, node: Any, adder: Value, sent: Any, received: Any) -> None:
        copies = [each if each is None else each.detach().clone() for each in (*sent, received[0])]
        self._weights[adder] = node.next_functions, copies[:-1], copies[-1]

    def _note_scale(self, sent: Any, received: Any) -> None:
        with waits_allowed():
            self._scale = float(sent[0].sum() / received[0].sum()) or 1.0

    def _start(self, adder: Value | None, position: int) -> Start | None:
        """None for a constant."""
        if adder is None:
            tensor, seed = self._roots[position]
            return get_gradient_edge(tensor), seed
        edges, weights, _ = self._weights.get(adder, ((), (), None))
        if position >= len(edges) or edges[position][0] is None or weights[position] is None:
            return None
        return GradientEdge(*edges[position]), weights[position]

    def gradients(self) -> dict[Part, Gradients]:
        saved = (tensor for node in self._nodes for _, tensor in private.saved_tensors(node))
        if any(t.is_floating_point() and t.numel() and stats.plain(t) is None for t in saved):
            raise Obstacle("values that the graph needs have been sharded or offloaded")
        found = {part: self._gradient_of(summands) for part, summands in self.terms.items()}
        if not distributed.is_one_of_many():  # else `.grad` is the mean over the ranks
            self._check_sum(list(found.values()))
        return found

    def _gradient_of(self, summands: list[Summand]) -> Gradients:
        starts = list(filter(None, (self._start(s.adder, s.position) for s in summands)))
        if not starts or not self._leaves:
            return {}
        edges, weights = zip(*starts, strict=True)
        try:
            grads = private.gradients(edges, weights, list(self._leaves.values()), keep=True)
        except Exception as error:  # it runs the user's hooks and backward functions
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            raise Obstacle(f"a second pass through the graph fails with {reason}") from None
        pairs = zip(self._leaves, grads, strict=True)
        return {leaf: self._unscaled(grad) for leaf, grad in pairs if grad is not None}

    def _unscaled(self, gradient: Tensor) -> Tensor:
        """As a real vector on the CPU."""
        numbers = stats.plain(gradient.detach().cpu().to_dense())
        if numbers is None:
            if gradient.numel():
                raise Obstacle("its gradients are not plain tensors")
            return torch.zeros(0)
        return numbers.reshape(-1).to(torch.promote_types(numbers.dtype, torch.float)) / self._scale

    def _check_sum(self, found: list[Gradients]) -> None:
        gap = size = 0.0
        for leaf in self._unfilled:
            if (whole := self._leaves[leaf].grad) is not None:
                parts = [gradients[leaf] for gradients in found if leaf in gradients]
                gap += float((self._unscaled(whole) - sum(parts)).norm())
                size += sum(float(part.norm()) for part in parts)
        if gap > _ROUNDING * size:
            raise Obstacle(
                "their gradients don't add up to the whole: "
                "a hook or a custom backward is not linear, or can't be repeated"
            )

    def value(self, summand: Summand, losses: MutableMapping[Value, Tensor]) -> float | None:
        """With its weight. A constant's is what the other operands leave of their sum."""

        def weighted(value: Value, weight: Tensor) -> float:
            tensor = self._registry.tensor_of(value.leaf) if value.leaf else losses.get(value)
            if tensor is None or weight is None:
                raise LookupError(value)
            return float((tensor.detach().cpu().double() * weight.cpu()).sum().real) / self._scale

        adder = summand.adder
        with suppress(LookupError):  # it was computed out of our sight
            if start := self._start(adder, summand.position):
                return weighted(summand.value, start[1])
            assert adder is not None
            others = [
                weighted(source, start[1])
                for position, source in enumerate(adder.inputs)
                if (start := self._start(adder, position))
            ]
            if len(others) == len(adder.inputs) - 1:
                return weighted(adder, self._weights[adder][2]) - sum(others)
        return None


def _add(total: Gradients, more: Gradients) -> None:
    for leaf, gradient in more.items():
        is_known = leaf in total and total[leaf].shape == gradient.shape
        total[leaf] = total[leaf].add_(gradient) if is_known else gradient


def _free_memory() -> int:
    return int(psutil.virtual_memory().available)


CHECKS = [TermMeter]
