"""Layers that treat every token alike and skip the padding."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradproof.ops import apply_where
from gradproof.ops._checks import as_count, check_mask, check_tensor, describe
from gradproof.ops._device import prefers_few_launches


class TimeDistributed(nn.Module):
    """Applies `module` to every real token, and gives zeros at the padding.

    `module` is called once, with the real tokens of each input stacked as `(tokens, ...)`, and
    may return a tensor or a tuple of them. Tensors given by keyword are per-token inputs too,
    unless `pass_through` names them.

    A boolean `mask` over the leading dimensions says which tokens are real. Without one the
    inputs are `(batch, time, ...)`, or floats of shape `(time, features)`, and a token is padding
    when every element of every input is zero.

    >>> layer = TimeDistributed(nn.Softmax(-1))
    >>> layer(torch.tensor([[[-1.0, -1.0], [0.0, 0.0]]]))
    tensor([[[0.5000, 0.5000],
             [0.0000, 0.0000]]])
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"module must be an nn.Module, but is {describe(module)}. For a function, use "
                "gradproof.ops.apply_where."
            )
        self.module = module.to(device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        reset_layers(self.module)

    def forward(
        self,
        *inputs: Tensor,
        mask: Tensor | None = None,
        pass_through: Collection[str] = (),
        **kwargs: Any,
    ) -> Any:
        keywords = {
            name: value
            for name, value in kwargs.items()
            if isinstance(value, Tensor) and name not in pass_through
        }
        named = {f"inputs[{number}]": tensor for number, tensor in enumerate(inputs)} | keywords
        if not named:
            raise TypeError("TimeDistributed needs at least one tensor to apply its module to")
        for name, tensor in named.items():
            check_tensor(name, tensor)
        tensors = list(named.values())

        if mask is None:
            mask = _nonzero_tokens(tensors, _token_dims(tensors))
        for name, tensor in named.items():
            check_mask("mask", mask, name, tensor)

        def call(*tokens: Tensor) -> Any:
            by_keyword = dict(zip(keywords, tokens[len(inputs) :], strict=True))
            return self.module(*tokens[: len(inputs)], **(kwargs | by_keyword))

        return apply_where(call if kwargs else self.module, tensors, mask)


class EmbeddingFusion(nn.Module):
    """Concatenates each token's embeddings and passes them through one shared `Linear`.

    Embedding `i` has shape `(..., in_dims[i])`; pass them as arguments or as one list. The result
    is `(..., out_dim)`, and zero at padding: where `mask` is False or, without a mask, where every
    element of every embedding is zero.

    >>> fusion = EmbeddingFusion([3, 2], 4)
    >>> fusion(torch.randn(8, 5, 3), torch.randn(8, 5, 2)).shape
    torch.Size([8, 5, 4])
    """

    def __init__(
        self,
        in_dims: Sequence[int],
        out_dim: int,
        *,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(in_dims, Sequence) or not in_dims:
            raise ValueError(f"in_dims must list the width of each embedding, but is {in_dims!r}")
        self.in_dims = tuple(as_count("each of in_dims", dim, minimum=1) for dim in in_dims)
        self.out_dim = as_count("out_dim", out_dim, minimum=1)
        self.linear = nn.Linear(sum(self.in_dims), self.out_dim, bias, device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        self.linear.reset_parameters()

    def extra_repr(self) -> str:
        return f"in_dims={self.in_dims}, out_dim={self.out_dim}"

    def forward(self, *embeddings: Tensor | Sequence[Tensor], mask: Tensor | None = None) -> Tensor:
        listed = len(embeddings) == 1 and isinstance(embeddings[0], (list, tuple))
        parts: Any = embeddings[0] if listed else embeddings
        tokens = self._token_shape(parts)
        if mask is None:
            mask = _nonzero_tokens(parts, len(tokens))
        check_mask("mask", mask, "embeddings[0]", parts[0])
        if mask.ndim != len(tokens):
            raise ValueError(
                f"mask must have one entry per token, {tokens}, but has shape {tuple(mask.shape)}"
            )
        if prefers_few_launches(mask.device):  # Joined first, the rows are picked in one go.
            fused: Tensor = apply_where(self.linear, torch.cat(parts, -1), mask)
            return fused
        return apply_where(self._fuse, parts, mask)

    def _token_shape(self, parts: Sequence[Tensor]) -> tuple[int, ...]:
        """The leading dimensions, which the embeddings must share."""
        for number, part in enumerate(parts):
            check_tensor(f"embeddings[{number}]", part)
        shapes = [tuple(part.shape) for part in parts]
        tokens = shapes[0][:-1] if shapes else ()
        expected = [(*tokens, dim) for dim in self.in_dims]
        if shapes != expected:
            raise ValueError(
                f"in_dims={self.in_dims} calls for embeddings of shapes {expected}, but got "
                f"{shapes}. A mask goes by keyword."
            )
        return tokens

    def _fuse(self, *tokens: Tensor) -> Tensor:
        fused: Tensor = self.linear(torch.cat(tokens, -1))
        return fused


def reset_layers(module: nn.Module) -> None:
    """Initialize a module afresh: its own way if it has one, or else layer by layer."""
    reset = getattr(module, "reset_parameters", None)
    if reset is not None:
        reset()
        return
    for child in module.children():
        reset_layers(child)
    # Attention and Transformer layers keep theirs private, and run it after their children's.
    if isinstance(module, (nn.MultiheadAttention, nn.Transformer)):
        module._reset_parameters()


def _token_dims(tensors: Sequence[Tensor]) -> int:
    """How many leading dimensions count the tokens, when no mask says so."""
    dims = 1 if all(t.ndim <= 2 and t.is_floating_point() for t in tensors) else 2
    if any(t.ndim < dims or t.shape[:dims] != tensors[0].shape[:dims] for t in tensors):
        raise ValueError(
            "without a mask, the inputs must all start with the same (batch, time), but "
            f"their shapes are {[tuple(t.shape) for t in tensors]}"
        )
    return dims


def _nonzero_tokens(tensors: Sequence[Tensor], dims: int) -> Tensor:
    real, *others = [(tensor != 0).unsqueeze(-1).flatten(dims).any(-1) for tensor in tensors]
    for other in others:
        real = real | other
    return real
