"""Discrete values that still pass a gradient."""

from typing import Any

import torch
from torch import Tensor

from gradproof.ops._checks import check_tensor, describe


def straight_through(hard: Tensor, soft: Tensor) -> Tensor:
    """Return exactly the value of `hard`, with the gradient of `soft`.

    The usual `hard + soft - soft.detach()` rounds, so that its ones are often not quite 1, and is
    NaN where `soft` is infinite. `hard` may be an integer or boolean tensor, and gets no gradient.

    >>> x = torch.tensor([0.3, 1.8], requires_grad=True)
    >>> rounded = straight_through(x.round(), x)
    >>> rounded.tolist(), torch.autograd.grad(rounded.sum(), x)
    ([0.0, 2.0], (tensor([1., 1.]),))
    """
    check_tensor("hard", hard)
    _check_floating("soft", soft)
    if hard.shape != soft.shape:
        raise ValueError(
            f"hard and soft must have the same shape, but hard has {tuple(hard.shape)} and soft "
            f"{tuple(soft.shape)}"
        )
    dtype = torch.promote_types(hard.dtype, soft.dtype)
    function = _Substitute if torch.compiler.is_compiling() else _SubstituteInBothModes
    result: Tensor = function.apply(hard.detach().to(dtype), soft.to(dtype))
    return result


def hard_one_hot(logits: Tensor, *, tau: float | Tensor = 1.0, sample: bool = False) -> Tensor:
    """Return exact one-hots along the last dimension, with the gradient of `softmax(logits / tau)`.

    The one stands at the largest logit. With `sample=True` Gumbel noise is added first, which
    draws it from `softmax(logits)`. `tau` shapes only the gradient, never the choice.

    >>> hard_one_hot(torch.tensor([[0.1, 2.0, -1.0]]))
    tensor([[0., 1., 0.]])
    """
    _check_floating("logits", logits)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(
            f"logits needs at least one class in its last dimension, but has shape "
            f"{tuple(logits.shape)}"
        )
    if isinstance(tau, Tensor):
        if tau.numel() != 1:
            raise ValueError(f"tau must be one number, but has shape {tuple(tau.shape)}")
        tau = tau.reshape(())
    elif not tau > 0:
        raise ValueError(f"tau must be positive, but is {tau}")

    # In half precision the noise is coarse enough to cause ties, and ties favour the first class.
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if sample:
        draws = torch.empty_like(scores, memory_format=torch.contiguous_format).exponential_()
        scores = scores - draws.clamp(min=torch.finfo(draws.dtype).tiny).log()
    hard = scores.argmax(-1, keepdim=True) == torch.arange(scores.shape[-1], device=scores.device)
    return straight_through(hard, (scores / tau).softmax(-1).to(logits.dtype))


def _check_floating(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, but is {describe(tensor)}")


class _Substitute(torch.autograd.Function):
    """The value of one tensor, with the gradient of another."""

    generate_vmap_rule = True

    @staticmethod
    def forward(hard: Tensor, soft: Tensor) -> Tensor:
        return hard.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Save nothing. `torch.func` needs this method to exist."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


class _SubstituteInBothModes(_Substitute):
    """Adds forward-mode AD, apart because `torch.compile` refuses a function that defines it."""

    @staticmethod
    def jvp(ctx: Any, hard_tangent: Tensor, soft_tangent: Tensor) -> Tensor:
        return soft_tangent.clone()
