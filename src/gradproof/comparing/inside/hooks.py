"""Tells when a forward pass, a backward pass or an update of some weights begins."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from gradproof._torch import private
from gradproof._torch.graph import leaves_behind
from gradproof._torch.operations import Op, describe, tensors_in, written
from gradproof._torch.patches import OnImport, Patch
from gradproof.comparing.inside import dropout
from gradproof.comparing.records import FLOAT32
from gradproof.trace import optable

op_of: Callable[[Any], Op] = functools.lru_cache(maxsize=4096)(describe)
_TF32 = 2.0**-10


class Events(Protocol):
    def forward(self, has_gradient: bool) -> None:
        """A layer is about to run, so whatever belongs to the last update has been done."""

    def update(self, weights: list[Tensor], optimizer: Optimizer | None) -> None:
        """These weights are about to be changed, by hand if there is no optimizer."""


class Hooks(TorchFunctionMode):
    """Everything that it installs is removed by `removal`."""

    def __init__(self, events: Events, removal: ExitStack) -> None:
        self.epsilon = FLOAT32
        self.dropouts: list[tuple[float, int]] = []  # the rate and the size of each
        self._events, self._removal = events, removal
        self._leaves: dict[int, dict[int, Tensor]] = {}  # of the backward passes, by storage
        self._depth = 0  # of optimizer steps within each other
        self._is_updating = False
        add_mode(self, removal)
        patch(private.ENGINE[0], private.ENGINE[1], self._around_backward, removal)
        for register, hook in (
            (register_optimizer_step_pre_hook, self._before_step),
            (register_optimizer_step_post_hook, self._after_step),
        ):
            removal.callback(private.remove_step_hook, register(_never_compiled(hook)))
        removal.callback(OnImport(private.COMPILER_MODULE, self._hook_compiler).cancel)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._is_updating or (op := op_of(func)).metadata_only:
            return func(*args, **kwargs)
        if op.in_place or op.name == "set_data" or kwargs.get("out") is not None:
            self._before_write(written(args, kwargs))
        elif not private.in_backward():
            with private.unwatched():
                inputs = tensors_in(args)
                has_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in inputs)
                uses_weight = has_gradient and len(inputs) > 1 and any(map(_is_weight, inputs))
            if op.is_layer or uses_weight:
                self._events.forward(has_gradient)
        result = func(*args, **kwargs)
        if op.name in dropout.NAMES and (rate := dropout.rate(func, args, kwargs)):
            if (
                torch.is_grad_enabled()
                and kwargs.get("training", True)
                and not private.in_backward()
            ):
                self.dropouts += [(round(rate, 6), each.numel()) for each in tensors_in([result])]
        if op.is_layer or op.name in optable.PRODUCTS:
            self._note_precision(op, tensors_in([result]))
        return result

    def _note_precision(self, op: Op, results: list[Tensor]) -> None:
        for result in results:
            if result.is_floating_point() and (result.requires_grad or op.is_layer):
                self.epsilon = max(self.epsilon, torch.finfo(result.dtype).eps)
                library = torch.backends.cudnn if "conv" in op.name else torch.backends.cuda.matmul
                if result.is_cuda and library.allow_tf32:
                    self.epsilon = max(self.epsilon, _TF32)

    def _around_backward(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._is_updating:
                if not private.in_backward():
                    self._events.forward(False)  # in case that the forward pass was out of sight
                with private.unwatched():
                    leaves = leaves_behind(outputs)
                    parameters = [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]
                    for leaf in parameters or leaves:  # an adversarial input is not a weight
                        self._leaves.setdefault(private.storage_id(leaf), {})[id(leaf)] = leaf
            return run(outputs, *args, **kwargs)

        return backward

    def _before_write(self, targets: list[Tensor]) -> None:
        """The first write to a weight after its backward pass is an update by hand."""
        with private.unwatched():
            found = [self._leaves.pop(private.storage_id(target), {}) for target in targets]
        if weights := [leaf for leaves in found for leaf in leaves.values()]:
            self._events.update(weights, None)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self._begin(optimizer)

        def closure_then_begin(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            if not self._is_updating:
                self._begin(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": closure_then_begin}
        return (args[0], closure_then_begin, *args[2:]), kwargs

    def _begin(self, optimizer: Optimizer) -> None:
        self._is_updating = True
        with private.unwatched():
            held = [weight for group in optimizer.param_groups for weight in group["params"]]
            for weight in held:
                self._leaves.pop(private.storage_id(weight), None)
            weights = [weight for weight in held if weight.grad is not None]
        self._events.update(weights, optimizer)

    def _after_step(self, *hooked: Any) -> None:
        self._depth -= 1
        self._is_updating &= self._depth > 0

    def _hook_compiler(self, compiler: ModuleType) -> None:
        """Operations in compiled code are not seen, so entering it counts as a forward pass."""

        def wrap(choose: Callable[[Any], Any]) -> Callable[[Any], Any]:
            def choose_compiler(callback: Any) -> Any:
                if callback and not self._is_updating and not private.in_backward():
                    if torch.is_grad_enabled():
                        self._events.forward(True)
                return choose(callback)

            return choose_compiler

        patch(compiler, private.COMPILER_CHOICE, wrap, self._removal)


def _never_compiled(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A program may compile `optimizer.step`. Only then is the compiler imported."""

    def call(*args: Any) -> Any:
        return (torch.compiler.disable(hook) if torch.compiler.is_compiling() else hook)(*args)

    return call


def _is_weight(tensor: Tensor) -> bool:
    return tensor.requires_grad and private.base_or_self(tensor).is_leaf


def add_mode(mode: TorchFunctionMode, removal: ExitStack) -> None:
    """Modes that are added earlier see a call earlier."""
    private.add_mode(mode)
    removal.callback(private.remove_mode, mode)


def patch(owner: Any, name: str, wrap: Callable[[Any], Any], removal: ExitStack) -> None:
    replacement = Patch(owner, name, wrap)
    replacement.apply()
    removal.callback(replacement.undo)
