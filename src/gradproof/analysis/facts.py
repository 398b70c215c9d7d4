"""The trace, with the conclusions that several rules draw from it."""

from __future__ import annotations

import ast
import math
from collections import Counter
from functools import cached_property

from gradproof.analysis.cut_uses import CutUse, entries_of
from gradproof.analysis.naming import name_all
from gradproof.source import syntax
from gradproof.source.sites import Site
from gradproof.trace.records import Backward, CutKind, Trace, Value, leaves_of
from gradproof.trace.training import Leaf, Optimizer, bits, union

DEAD_FOR = 16  # steps of zeros, after which a gradient that used to flow has died
PATIENCE = 3  # steps without a gradient, after which a leaf that had one has stopped getting it


class Analysis:
    """Each property is worked out once, and nothing changes it. Sets of leaves are ints."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def names(self, leaves: int) -> list[str]:
        return [self.name_of[leaf] for leaf in self.trace.each(leaves)]

    def module_of(self, leaf: Leaf) -> str:
        name = self.name_of[leaf]
        return (leaf.model and name.rpartition(".")[0]) or name

    @cached_property
    def stepped(self) -> list[Optimizer]:
        return [optimizer for optimizer in self.trace.optimizers if optimizer.steps]

    @cached_property
    def has_gradient(self) -> int:
        """Leaves that got a gradient in the form that their training uses."""
        return bits(
            leaf
            for leaf in self.trace.leaves
            if (leaf.reached and not self._only_in_dry_run(leaf))
            or (leaf.differentiated and not leaf.optimizers)
        )

    def _only_in_dry_run(self, leaf: Leaf) -> bool:
        """Did its gradients all come before training began, from lines that never ran again?"""
        began = min((o.first_call_at for o in leaf.optimizers if o.calls > 1), default=0)
        if leaf.gradient_at > began or self.trace.last_backward < began:
            return False
        passes = self.trace.backwards
        running = {backward.site for backward in passes if backward.last_at > began}
        own = [backward.site for backward in passes if backward.reached & leaf.bit]
        return bool(own) and running.isdisjoint(own)

    @cached_property
    def expected_to_train(self) -> int:
        """Leaves that the program plainly means to train."""
        trace = self.trace
        trainable = bits(leaf for leaf in trace.leaves if leaf.trainable)
        if self.stepped:
            given = self._given_to_steps & ~self.masters | self.working_copies
            return given | trainable & self._waiting_for_hooks
        if trace.snippet:
            return trace.checked & trainable
        if trace.optimizers:
            fed = [each for each in trace.optimizers if each.leaves & self.has_gradient]
            return trainable & union(optimizer.leaves for optimizer in fed or trace.optimizers)
        return trainable & bits(leaf for leaf in trace.leaves if leaf.grad_read)

    @cached_property
    def masters(self) -> int:
        """What an optimizer holds in place of the model's parameters: flat, sharded or float32."""
        found = bits(leaf for leaf in self.trace.leaves if leaf.is_master)
        replaced = set(self.successors.values())
        for optimizer in self.stepped if self._fed_and_not_stepped else ():
            held = self.trace.each(optimizer.trained)
            if not any(f.backwards or f.differentiated or f in replaced for f in held):
                found |= optimizer.trained if any(step.present for step in optimizer.steps) else 0
        return found

    @cached_property
    def _fed_and_not_stepped(self) -> list[Leaf]:
        others = self.trace.each(self.has_gradient & ~self._given_to_steps)
        return [leaf for leaf in others if leaf.is_parameter and not leaf.is_master]

    @cached_property
    def working_copies(self) -> int:
        """The parameters that the masters stand for: all of a model's, if the sizes allow it."""
        trace, fed = self.trace, self._fed_and_not_stepped
        holders = [each for each in self.stepped if each.trained & self.masters]
        if not holders:
            return 0
        others = [f for f in trace.leaves if f.trainable and not f.bit & self.masters]
        # A framework may swap its copies into an optimizer that was given the parameters.
        if known := [f for f in others if f.is_part or any(o in holders for o in f.optimizers)]:
            return bits(known)
        models = {leaf.model for leaf in fed} - {None}
        whole = [f for f in others if f.model in models and f.is_parameter and not f.optimizers]
        held = sum(math.prod(f.shape) * o.ranks for o in holders for f in trace.each(o.trained))
        if held >= sum(math.prod(leaf.shape) for leaf in whole):
            return bits(whole)
        return bits(leaf for leaf in fed if leaf.is_taken or leaf.updated)

    @cached_property
    def _given_to_steps(self) -> int:
        """A line that makes a new optimizer for each step shows nothing by one idle step."""
        single_use = Counter(optimizer.made for optimizer in self.stepped if optimizer.calls == 1)
        return union(
            optimizer.trained
            for optimizer in self.stepped
            if optimizer.calls > 1
            or single_use[optimizer.made] < max(PATIENCE, self.trace.rounds // 2)
            or optimizer.steps[0].present
        )

    @cached_property
    def _waiting_for_hooks(self) -> int:
        """Where each parameter steps from its own hook, one with no gradient never steps."""
        lines = {optimizer.made for optimizer in self.stepped if optimizer.in_backward} - {None}
        return union(each.leaves for each in self.trace.optimizers if each.made in lines)

    @cached_property
    def starved(self) -> int:
        """Leaves that are meant to train, never get a gradient, and are not changed by hand."""
        trace = self.trace
        if not trace.backward_calls and not self.failed_backward:
            return 0
        excused = bits(
            leaf
            for leaf in trace.each(self.expected_to_train & ~self.has_gradient)
            if (
                leaf.updated
                and not (leaf.reached or leaf.is_padded or leaf.bit & self.working_copies)
            )
            or 0 in leaf.shape
            or (leaf.gradients.last and not leaf.reached)  # before the recorded steps
        )
        return self.expected_to_train & ~self.has_gradient & ~excused & ~self.meant_to_get_none

    @cached_property
    def meant_to_get_none(self) -> int:
        """Leaves that the program checks for having no gradient, with all behind the same cuts."""
        trace = self.trace
        checked = bits(filter(self._is_tested_for_none, trace.leaves)) & ~self.has_gradient
        cuts = [cut for cut in trace.cuts_reaching_loss.values() if cut.leaves & checked]
        if not self.failed_backward:  # a test has caught the error
            cuts += [cut for b in trace.failed_backward for root in b.roots for cut in root.cuts]
        return checked | leaves_of(cuts)

    def _is_tested_for_none(self, leaf: Leaf) -> bool:
        """A test that finds no gradient, and passes, wanted none. So does a script's `assert`."""
        if leaf.found_empty is None or self.trace.crash:
            return False
        statement = syntax.statement_of(syntax.node_at(leaf.found_empty.instruction))
        return self.trace.is_test or (isinstance(statement, ast.Assert) and not leaf.optimizers)

    @cached_property
    def stopped(self) -> int:
        """Leaves that used to get a gradient, and no longer do while their optimizer goes on."""
        ended = self._stopped_by_hand
        for optimizer in self.stepped:
            latest = optimizer.latest
            if latest.count >= PATIENCE:
                ended |= bits(
                    leaf
                    for leaf in self.trace.each(latest.trainable & ~self.starved)
                    if leaf.gradients.has_ended(latest.last, PATIENCE)
                    and leaf.gradients.last < latest.number
                )
        return ended

    @cached_property
    def _stopped_by_hand(self) -> int:
        """With no optimizer: they trained in earlier steps, and the rest of their model goes on."""
        trace = self.trace
        going = {leaf.model for leaf in trace.leaves if leaf.updated and not leaf.optimizers}
        return bits(
            leaf
            for leaf in (trace.leaves if trace.backward_calls >= PATIENCE else ())
            if leaf.model is not None and leaf.model in going and not leaf.optimizers
            if leaf.trainable and leaf.has_moved and leaf.gradients.last and not leaf.reached
        )

    @cached_property
    def never_nonzero(self) -> int:
        """Leaves whose every gradient has been zero."""
        fed = self.trace.each(self.meant_to_learn)
        return bits(leaf for leaf in fed if not (leaf.nonzero_at or leaf.nonzero_gradients.last))

    @cached_property
    def cancelling_biases(self) -> int:
        """Vectors with a gradient of zero beside a weight that has one, as before a BatchNorm."""
        leaves = self.trace.leaves
        fed = {self.module_of(leaf) for leaf in leaves if leaf.nonzero_gradients.last}
        fed_lines = {leaf.first_use for leaf in leaves if leaf.nonzero_gradients.last}
        return bits(
            leaf
            for leaf in self.trace.each(self.never_nonzero)
            if len(leaf.shape) < 2 and (self.module_of(leaf) in fed or leaf.first_use in fed_lines)
        )

    @cached_property
    def not_training(self) -> int:
        """Leaves that an optimizer steps on, and that don't train, or no longer do."""
        held = union(each.leaves for each in self.stepped if each.count >= PATIENCE)
        held |= self.working_copies if held & self.masters else 0
        zeros = self.never_nonzero & ~self.cancelling_biases
        ended = bits(
            leaf
            for leaf in self.trace.each(held)
            if leaf.has_moved
            if self.stays_frozen(leaf)
            or leaf.nonzero_gradients.has_ended(leaf.gradients.last, DEAD_FOR)
        )
        return 0 if self.trace.is_test else held & (self.starved | self.stopped | zeros | ended)

    def stays_frozen(self, leaf: Leaf) -> bool:
        """Not just for another network's turn."""
        return leaf.frozen is not None and leaf.frozen.step + PATIENCE <= self.trace.step

    @cached_property
    def meant_to_learn(self) -> int:
        """Leaves that get a gradient, and should find something in it."""
        meant = (self.expected_to_train or self.has_gradient) & self.has_gradient
        return bits(leaf for leaf in self.trace.each(meant) if not self._is_probe(leaf))

    def _is_probe(self, leaf: Leaf) -> bool:
        """Is it an input through which a test looks at a derivative?"""
        is_input = not (leaf.is_parameter or leaf.optimizers)
        return self.trace.is_test and is_input and (leaf.grad_read or leaf.differentiated)

    @property
    def is_settled(self) -> bool:
        """Has the program had its chance to end a warm-up?"""
        return self.trace.has_waited or not self.trace.cut_short

    def onset(self, leaves: int) -> int:
        """The step from which these leaves have had no gradient; 0 if they never had one."""
        lasts = [leaf.gradients.last for leaf in self.trace.each(leaves & self.stopped)]
        return max(lasts) + 1 if lasts else 0

    def is_intended(self, error: str) -> bool:
        """Is this an error that a test provoked, and caught?"""
        return self.trace.is_test and error not in self.trace.crash

    @cached_property
    def failed_backward(self) -> list[Backward]:
        return [] if self.trace.is_test and not self.trace.crash else self.trace.failed_backward

    @cached_property
    def entries(self) -> list[CutUse]:
        """Every place where a value that was cut comes back into a graph."""
        passes = (*self.trace.backwards, *self.failed_backward)
        return [e for b in passes for e in entries_of(b, self.trained_by(b), self.trace.snippet)]

    @cached_property
    def entries_by_cut(self) -> dict[tuple[Site, CutKind], list[CutUse]]:
        by_cut: dict[tuple[Site, CutKind], list[CutUse]] = {}
        for entry in self.entries:
            by_cut.setdefault(entry.cut.key, []).append(entry)
        return by_cut

    @cached_property
    def successors(self) -> dict[Leaf, Leaf]:
        """Parameters that took an optimized one's place in mid-training, and whose it was."""
        leaves = [leaf for leaf in self.trace.leaves if leaf.gradients.last and leaf.name]
        optimized = {_role(leaf): leaf for leaf in leaves if leaf.optimizers}
        return {
            new: old
            for new in leaves
            if not (new.optimizers or new.updated or new.grad_read)
            and (old := optimized.get(_role(new))) is not None
            and old.gradient_at < min(new.born + 1, new.gradient_at)
        }

    def trained_by(self, backward: Backward) -> int:
        """The leaves that use its gradient: all that it reaches, if no optimizer ever steps."""
        return backward.used if self.stepped else backward.reached

    def last_result(self, leaves: int) -> Value | None:
        """The last value that was computed from any of these leaves."""
        results = (value for mask, value in self.trace.last_values.items() if mask & leaves)
        return max(results, key=lambda value: value.serial, default=None)

    @cached_property
    def shown(self) -> list[Leaf]:
        """The leaves that take part in the run, or belong to a model that does."""
        leaves = self.trace.leaves
        active = {leaf for leaf in leaves if self._takes_part(leaf)}
        active.update(self.trace.each(self.expected_to_train))
        models = {leaf.model for leaf in active} - {None}
        firsts = {(leaf.name, leaf.made): leaf for leaf in reversed(leaves) if leaf.times_recreated}
        leaves = [leaf for leaf in leaves if firsts.get((leaf.name, leaf.made), leaf) is leaf]
        return [
            leaf
            for leaf in leaves
            if leaf.model in models or (leaf in active and (leaf.name or leaf.optimizers))
            if not (leaf.bit & self.masters and self.working_copies)
        ]

    def _takes_part(self, leaf: Leaf) -> bool:
        """Inputs that require a gradient come and go; they are no part of what is being trained."""
        lasts = leaf.is_parameter or leaf.optimizers or leaf.updated or leaf.backwards > 1
        is_used = leaf.first_use or leaf.optimizers or leaf.reached
        return bool(is_used and (lasts or not self.stepped))

    @cached_property
    def name_of(self) -> dict[Leaf, str]:
        trained = self.trace.each(self.expected_to_train or self.has_gradient)
        leaves = dict.fromkeys([*self.shown, *self.trace.leaves])
        return name_all(leaves, {leaf.model for leaf in trained})


def _role(leaf: Leaf) -> tuple[object, ...]:
    """What a parameter has in common with one that takes its place. In a model it may grow."""
    return leaf.name, leaf.model.name if leaf.model else leaf.shape
