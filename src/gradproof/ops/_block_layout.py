"""Where the blocks lie on a diagonal, and how to read and write them without a loop.

Blocks of one size travel together as a *stack* of shape `(..., n, size, size)`. The only loops are
over the distinct sizes, and the index tensors have one entry per block element, never `T x T`.
"""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from gradproof.ops._checks import as_count, check_tensor
from gradproof.ops._device import prefers_few_launches, send

Size = int | Sequence[int]

# Up to this many elements, a GPU passes over a matrix twice more sooner than it builds an index.
_MOST_DENSE_ELEMENTS = 2**24


class BlockLayout:
    """`total` rows cut into blocks as `torch.split` would: by one size, or by a list of sizes."""

    def __init__(self, total: int, size: int | tuple[int, ...]) -> None:
        self.total = total
        self.size = size

    @classmethod
    def of_matrix(cls, x: Tensor, size: Size) -> Self:
        check_square("x", x)
        if isinstance(size, (int, torch.SymInt)) or getattr(size, "ndim", None) == 0:
            return cls(x.shape[-1], as_count("size", size, minimum=1))
        if not hasattr(size, "__iter__"):
            raise TypeError(f"size must be an integer or a list of integers, but is {size!r}")
        sizes = tuple(as_count("each size", one, minimum=0) for one in size)
        if sum(sizes) != x.shape[-1]:
            raise ValueError(
                f"the block sizes {sizes} add up to {sum(sizes)}, but x has shape {tuple(x.shape)}"
            )
        return cls(x.shape[-1], sizes)

    @classmethod
    def of_blocks(cls, blocks: Sequence[Tensor]) -> Self:
        if not isinstance(blocks, (list, tuple)):
            raise TypeError(f"blocks must be a tensor or a list, but is a {type(blocks).__name__}")
        if not blocks:
            raise ValueError("blocks must hold at least one block")
        for number, block in enumerate(blocks):
            check_square(f"blocks[{number}]", block)
            if block.shape[:-2] != blocks[0].shape[:-2]:
                raise ValueError(
                    f"blocks must share their leading dimensions, but blocks[0] has shape "
                    f"{tuple(blocks[0].shape)} and blocks[{number}] {tuple(block.shape)}"
                )
        sizes = tuple(block.shape[-1] for block in blocks)
        return cls(sum(sizes), sizes)

    @property
    def sizes(self) -> tuple[int, ...]:
        if isinstance(self.size, tuple):
            return self.size
        count, rest = self.total // self.size, self.total % self.size
        return (self.size,) * count + ((rest,) if rest else ())

    def rows(self, device: torch.device) -> list[Tensor]:
        """For each stack, the matrix rows that its blocks cover, as `(n, size)`."""
        if isinstance(self.size, tuple):
            starts: dict[int, list[int]] = {} if self.size else {0: []}
            start = 0
            for size in self.size:
                starts.setdefault(size, []).append(start)
                start += size
            return [
                send(torch.tensor(group, dtype=torch.long, device="cpu"), device)[:, None]
                + torch.arange(size, device=device)
                for size, group in starts.items()
            ]

        # No Python list as long as the diagonal, so compiled code can serve every T.
        count, rest = self.total // self.size, self.total % self.size
        rows = torch.arange(self.total, device=device)
        full = [rows[: count * self.size].view(count, self.size)] if count or not rest else []
        return [*full, rows[None, count * self.size :]] if rest else full

    def stack(self, blocks: Sequence[Tensor]) -> list[Tensor]:
        groups: dict[int, list[Tensor]] = {}
        for size, block in zip(self.sizes, blocks, strict=True):
            groups.setdefault(size, []).append(block)
        return [torch.stack(group, -3) for group in groups.values()]

    def unstack(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        # unbind has one backward step for all blocks; indexing would have one, full-size, for each.
        groups = {stack.shape[-1]: iter(stack.unbind(-3)) for stack in stacks}
        return [next(groups[size]) for size in self.sizes]

    def read(self, x: Tensor) -> list[Tensor]:
        entries = self._entries(x.device)
        flat = x.flatten(-2).index_select(-1, _join(entries))
        if len(entries) == 1:
            parts = [flat]
        else:  # Copied, because views from one split can't be changed in place.
            parts = [part.clone() for part in flat.split([e.numel() for e in entries], -1)]
        return [part.unflatten(-1, e.shape) for part, e in zip(parts, entries, strict=True)]

    def write(self, x: Tensor, stacks: Sequence[Tensor], *, add: bool) -> Tensor:
        """Return a copy of `x` with the stacks added to its blocks, or put in their place."""
        if not isinstance(self.size, tuple) and self.total % self.size == 0:
            if add and prefers_few_launches(x.device) and x.numel() <= _MOST_DENSE_ELEMENTS:
                return (x + _dense(stacks[0].to(x.dtype))).contiguous()
            return self._write_pieces(x, stacks[0], self.size, add=add)
        index = _join(self._entries(x.device)).expand(*x.shape[:-2], -1)
        values = _join(stacks).to(x.dtype).expand(index.shape)
        scatter = torch.scatter_add if add else torch.scatter
        return scatter(x.flatten(-2), -1, index, values).reshape(x.shape)

    def _write_pieces(self, x: Tensor, stack: Tensor, size: int, *, add: bool) -> Tensor:
        """Equal blocks cut every row of `x` into equal pieces, which can be moved whole."""
        leading, count = x.shape[:-2], self.total // size
        rows = torch.arange(self.total, device=x.device)
        pieces = x.reshape(*leading, self.total * count, size)
        values = stack.flatten(-3, -2).to(x.dtype).expand(*leading, self.total, size)
        put = torch.index_add if add else torch.index_copy
        return put(pieces, -2, (rows // size).add(rows, alpha=count), values).reshape(x.shape)

    def _entries(self, device: torch.device) -> list[Tensor]:
        """For each stack, where its elements lie in the flattened matrix."""
        return [rows[:, :, None] * self.total + rows[:, None, :] for rows in self.rows(device)]


def check_square(name: str, x: Tensor) -> None:
    check_tensor(name, x)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError(
            f"{name} must be square in its last two dimensions, but has shape {tuple(x.shape)}"
        )


def check_stack(blocks: Tensor) -> None:
    if blocks.ndim < 3 or blocks.shape[-1] != blocks.shape[-2] or blocks.shape[-1] == 0:
        raise ValueError(
            f"blocks must have shape (..., n, B, B) with B > 0, but has shape {tuple(blocks.shape)}"
        )


def lines_up(leading: Sequence[int], target: Sequence[int]) -> bool:
    """Whether batch dimensions spread over `target` in a way that can't be an accident.

    They do if there are none, or as many as it has, each the same or 1. Broadcasting would also
    take (batch,) against (batch, heads), and pair the batch with the heads.
    """
    if len(leading) != len(target):
        return len(leading) == 0
    return all(size == 1 or size == wanted for size, wanted in zip(leading, target, strict=True))  # noqa: SIM109


def _dense(stack: Tensor) -> Tensor:
    """The matrix that has these blocks, and zeros elsewhere. Its backward is only a view."""
    grid = stack.movedim(-3, -1).diag_embed(dim1=-4, dim2=-2)  # (..., n, B, n, B)
    return grid.flatten(-2).flatten(-3, -2)


def _join(stacks: Sequence[Tensor]) -> Tensor:
    flat = [stack.flatten(-3) for stack in stacks]
    return flat[0] if len(flat) == 1 else torch.cat(flat, -1)
