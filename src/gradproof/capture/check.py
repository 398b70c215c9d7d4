"""The hooks through which a check measures a run, and the calling of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch

from gradproof._torch import private, readings, stats
from gradproof._torch.graph import NodeHooks
from gradproof._torch.operations import Op
from gradproof.source.sites import Site
from gradproof.trace.records import Backward, Value
from gradproof.trace.training import Leaf

if TYPE_CHECKING:
    from gradproof.capture.hooks.context import Context
    from gradproof.capture.state.steps import RunningStep

HOOKS = """
    function_applied grad_switched before_backward inner_backward after_backward backward_failed
    gradients_changed before_step gradients_measured after_step before_stop finish
""".split()


class Hook(Protocol):
    """A change to PyTorch that can be made and taken back any number of times."""

    def apply(self) -> None: ...

    def undo(self) -> None: ...


class Operation(NamedTuple):
    """One call of a tensor operation, as the program made it."""

    op: Op
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    frame: FrameType  # of the caller
    result: Any = None


class AppliedFunction(NamedTuple):
    """One call of a custom `autograd.Function`."""

    function: Any
    apply: Callable[..., Any]  # takes `args`, and makes the same call
    args: tuple[Any, ...]
    result: Any
    frame: FrameType
    began: int  # on the trace's clock; 0 for that of an operator, which is recorded as the operator


@dataclass(eq=False)
class BackwardCall:
    """One call of `backward` or of `autograd.grad`."""

    outputs: list[torch.Tensor]  # where it starts: usually the loss
    targets: Sequence[Any]  # what its gradients are asked for; empty for every leaf
    site: Site
    step: int  # the number of the step that will apply its gradients
    accumulates: bool  # `backward`, as opposed to `autograd.grad`
    keeps_graph: bool
    backward: Backward | None = None  # its values, if operations are being recorded
    # The value behind each node. Empty once like graphs have needed no hook, and are not walked.
    owners: dict[Any, Value] = field(default_factory=dict)
    hooks: NodeHooks = field(default_factory=NodeHooks)  # removed when the pass ends

    @functools.cached_property
    def losses(self) -> list[Any]:
        """For each output its number, or a tensor on its device that holds it, or None."""
        return list(map(stats.number, self.outputs))


class _Everything:
    def __contains__(self, name: object) -> bool:
        return True


EVERY_OPERATION: Container[str] = _Everything()


class Check:
    """Measures facts for its rules. A subclass overrides the hooks that it needs.

    Hooks run out of sight of every torch function mode. A check that raises is switched off and
    listed as not seen, and the other checks go on.
    """

    subject = ""  # what it measures, for the report's line if it fails
    rules: Collection[str] = ()  # if the user has ruled all of these out, it does not run
    operations: Container[str] = ()  # the names that `operation` and `write` are called for

    def __init__(self, context: Context) -> None:
        self.context = context
        self.trace = context.trace
        self.has_failed = False

    def is_wanted(self) -> bool:
        settings = self.context.options.settings
        rules = set(self.rules) - settings.ignore
        return not self.rules or bool(rules if settings.select is None else rules & settings.select)

    def patches(self) -> Iterable[Hook]:
        """Stand-ins for calls that no hook reports. They stay for the whole of a guarded run."""
        return ()

    def operation(self, call: Operation) -> None:
        """An operation has returned, and has been recorded. Only in recorded steps."""

    def write(self, call: Operation) -> None:
        """An operation is about to change a tensor in place. Only in recorded steps."""

    def function_applied(self, call: AppliedFunction) -> None:
        """It has returned, and has been recorded."""

    def grad_switched(self, is_on: bool, frame: FrameType) -> None:
        """Code outside PyTorch has turned gradients off; or on again, while checks listen."""

    def before_backward(self, call: BackwardCall) -> None:
        """The graph is still whole."""

    def inner_backward(self, outputs: Sequence[Any]) -> None:
        """One starts inside a recorded pass, as that of a reentrant checkpoint does."""

    def after_backward(self, call: BackwardCall) -> None:
        """The pass has returned without an error."""

    def backward_failed(self, call: BackwardCall, error: BaseException) -> None:
        """The engine has raised."""

    def gradients_changed(self, leaves: list[Leaf], site: Site) -> None:
        """The program has written to their `.grad`. Only in recorded steps."""

    def before_step(self, step: RunningStep) -> None:
        """The optimizer is about to read the gradients; with a closure, after its first call."""

    def gradients_measured(self, step: RunningStep) -> None:
        """`step.norms[-1]` has arrived: on a GPU perhaps late, with a closure after each call."""

    def after_step(self, step: RunningStep) -> None:
        """The optimizer has changed the weights, or a GradScaler has skipped the step."""

    def before_stop(self) -> None:
        """The program will not go on, so work that could change its state is safe now."""

    def finish(self) -> None:
        """Watching ends, and the trace is about to be judged."""

    def value_of(self, tensor: Any) -> Value | None:
        """What the trace knows of how the tensor was made."""
        entry = self.context.recorder.registry.entries.get(id(tensor))
        return None if entry is None else entry.value

    def listen_to(self, operations: Container[str]) -> None:
        self.operations = operations
        self.context.checks.by_operation.clear()

    def safely(self, action: Callable[..., Any], *args: object) -> Any:
        """Run the check's own code, from a hook or from a stand-in."""
        if self.has_failed or not self.context.active:
            return None
        try:
            with private.unwatched():
                return action(*args)
        except Exception as error:
            if readings.is_device_error(error):
                self.context.abort(error)
            else:
                self.has_failed = True
                self.trace.note_failure(self.subject or type(self).__name__, error)
            return None

    def later(self, use: Callable[..., object], *lists: list[Any]) -> None:
        """Call `use(*lists)` with numbers in place of the tensors, with no wait for the device."""
        self.context.recorder.readings.later(functools.partial(self.safely, use), *lists)


class _ByOperation(dict[str, list[Check]]):
    def __init__(self, checks: list[Check]) -> None:
        self._checks = checks

    def __missing__(self, name: str) -> list[Check]:
        self[name] = [check for check in self._checks if name in check.operations]
        return self[name]


class Checks:
    """The checks of one session."""

    def __init__(self) -> None:
        self._all: list[Check] = []
        self._by_hook: dict[str, list[Check]] = {hook: [] for hook in HOOKS}
        self.by_operation = _ByOperation(self._all)

    def add(self, check: Check) -> None:
        self._all.append(check)
        self.by_operation.clear()
        for hook in HOOKS:
            if getattr(type(check), hook) is not getattr(Check, hook):
                self._by_hook[hook].append(check)

    def call(self, hook: str, *args: object) -> None:
        for check in self._by_hook[hook]:
            check.safely(getattr(check, hook), *args)
