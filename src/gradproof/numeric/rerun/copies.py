"""Copies that stand in for the user's tensors during one run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradproof._torch import private, private_numeric, trees
from gradproof.numeric import floats
from gradproof.numeric.errors import Failed

# Changes a fresh copy in place. It is given the original, then the copy.
Adjust = Callable[[Tensor, Tensor], object]


@dataclass
class Copies:
    """A tensor whose memory was not made during the run is replaced, on first sight, by a copy.

    So inputs, parameters, buffers and captured tensors all get the run's precision, and nothing
    that the function or its backward does can touch the originals. Keys are `id(original)`.
    """

    dtype: torch.dtype | None
    adjust: Adjust | None
    forced: set[int]  # need a gradient, though the original doesn't ask for one
    spare: dict[int, Tensor]  # float64 memory kept between runs: fresh pages are slow
    with_grads: bool = False  # a copy starts with its original's `.grad`
    originals: dict[int, Tensor] = field(default_factory=dict)
    copies: dict[int, Tensor] = field(default_factory=dict)
    used: set[int] = field(default_factory=set)  # values were read, not just the shape or dtype
    # Originals that entered the graph themselves, through TorchScript or `vmap`.
    exposed: dict[int, torch.dtype | None] = field(default_factory=dict)
    _made: set[object] = field(default_factory=lambda: {None})
    _keys: dict[int, int] = field(default_factory=dict)

    def adopt(self, tensor: Tensor) -> None:
        """Note that the run made this tensor."""
        self._made.add(private.storage(tensor))

    def of(self, tensor: Tensor) -> Tensor:
        """The tensor to use in place of `tensor`."""
        key = id(tensor)
        if key not in self.copies:
            if private.storage(tensor) in self._made:
                return tensor
            with private.unobserved():
                self.copies[key] = self._copy(tensor)
            self.originals[key] = tensor
            self._keys[id(self.copies[key])] = key
            self.adopt(self.copies[key])
        return self.copies[key]

    def imported(self, tensor: Tensor) -> Tensor:
        """Promote numbers that were rounded out of our sight, as in NumPy or a random draw."""
        promoted = tensor.to(floats.promote(tensor.dtype, self.dtype))
        if self.adjust and promoted is not tensor:
            self.adjust(tensor, promoted)
        return promoted

    def use(self, copy: Tensor) -> None:
        if id(copy) in self._keys:
            self.used.add(self._keys[id(copy)])

    def below_autograd(self, tensor: Tensor) -> Tensor:
        """Like `of`, when autograd has already recorded `tensor` itself."""
        copy = self.of(tensor)
        key = id(tensor)
        if copy is not tensor:
            self.used.add(key)
            if tensor.requires_grad and key not in self.exposed:
                self._expose(tensor, copy)
        return copy

    @contextmanager
    def lent_to(self, original: Tensor) -> Iterator[None]:
        """For code that no mode may enter: the original itself holds its copy's memory a while."""
        copy = self.of(original)
        memory, needs_gradient = original.data, original.requires_grad
        grad = original.grad if original.is_leaf else None
        with private_numeric.version_kept(original):
            try:
                original.data = copy.detach()
                if original.is_leaf:
                    original.grad = copy.grad
                self.copies[id(original)] = original
                yield
            finally:
                original.data = memory
                if original.is_leaf:
                    original.requires_grad_(needs_gradient).grad = grad

    def release(self) -> None:
        for key, dtype in self.exposed.items():
            if dtype is not None:
                self.originals[key].grad_dtype = dtype

    def _expose(self, tensor: Tensor, copy: Tensor) -> None:
        if tensor.dtype == copy.dtype:
            self.exposed[id(tensor)] = None
        elif tensor.is_leaf and hasattr(tensor, "grad_dtype"):
            self.exposed[id(tensor)] = tensor.grad_dtype
            tensor.grad_dtype = None  # or its gradient would be rounded to its own dtype
        else:
            raise Failed(f"compiled code holds a {floats.name(tensor.dtype)} tensor")

    def _copy(self, original: Tensor) -> Tensor:
        key, dtype = id(original), floats.promote(original.dtype, self.dtype)
        copy = self._memory_for(original, dtype).copy_(original).detach()
        if self.adjust:
            self.adjust(original, copy)
        if trees.is_float(copy) and (original.requires_grad or key in self.forced):
            copy.requires_grad = True  # `torch.func` transforms forbid the method
            for hook in private.gradient_hooks(original):
                copy.register_hook(hook)
        if self.with_grads and original.is_leaf and original.grad is not None:
            copy.grad = grad = original.grad.to(dtype, copy=True)
            self.adopt(grad)
        return copy

    def _memory_for(self, original: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype != torch.float64:
            return torch.empty_like(original, dtype=dtype)
        key = id(original)
        if key not in self.spare or self.spare[key].shape != original.shape:
            self.spare[key] = torch.empty_like(original, dtype=dtype)
        return self.spare[key]
