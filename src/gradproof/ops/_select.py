"""Running a function on some rows only."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from gradproof.ops._checks import (
    Integers,
    as_integers,
    as_replacement,
    assert_in_graph,
    can_read,
    check_boolean,
    check_mask,
    check_tensor,
    describe,
)
from gradproof.ops._device import prefers_few_launches, send
from gradproof.ops._rows import flatten_rows, place_rows, take_rows, true_positions

Result = TypeVar("Result")

# Below this many multiplications, a GPU does the skipped rows sooner than it can be waited for.
_MOST_DENSE_PRODUCTS = 2**32


def apply_where(
    fn: Callable[..., Result],
    x: Tensor | Sequence[Tensor],
    mask: Tensor,
    *,
    fill: float | Tensor = 0.0,
) -> Result:
    """Run `fn` on the rows of `x` where `mask` is True; the other rows of the result are `fill`.

    `fn` is called once, with the kept rows stacked as `(rows, ...)`; a tuple `x` gives it one
    argument per tensor. It returns one row per row, as a tensor or a tuple, list or dict of them.
    Skipped values never enter `fn`, so a NaN there reaches no gradient. If nothing is kept, `fn`
    runs on zero rows, so that its parameters get zero gradients instead of None.

    >>> x = torch.tensor([4.0, -1.0, 9.0])
    >>> apply_where(torch.sqrt, x, x > 0)
    tensor([2., 0., 3.])
    """
    inputs: Sequence[Any] = x if isinstance(x, (tuple, list)) else (x,)
    if not inputs:
        raise ValueError("x must hold at least one tensor")
    for number, tensor in enumerate(inputs):
        check_mask("mask", mask, f"x[{number}]" if len(inputs) > 1 else "x", tensor)

    if len(inputs) == 1 and _is_quicker_dense(fn, inputs[0], mask, fill):
        return cast(Result, _linear_where(fn, inputs[0], mask, fill))

    positions = send(true_positions(mask), inputs[0].device)
    count = positions.shape[0]
    result = _call("fn", fn, [take_rows(t, positions, mask.ndim) for t in inputs], count)

    def spread(rows: Tensor) -> Tensor:
        _check_one_row_each("fn", rows, count)
        return place_rows(rows, positions, mask.shape, fill)

    placed: Result = _map_results(spread, result)
    return placed


def apply_at(fn: Callable[[Tensor], Tensor], x: Tensor, index: Integers) -> Tensor:
    """Return a copy of `x` with the chosen rows of each sample replaced by `fn` of them.

    For `x` of shape `(B, L, ...)`, `index` is `(B,)` or `(B, K)`; negative entries count from the
    end. It may also be a boolean mask over any leading dimensions. `fn` is called once, with the
    chosen rows stacked as `(rows, ...)`, and returns that shape. The result has the dtype of `x`.

    >>> apply_at(torch.neg, torch.tensor([[1, 2, 3], [4, 5, 6]]), [2, 0])
    tensor([[ 1,  2, -3],
            [-4,  5,  6]])
    """
    check_tensor("x", x)
    if isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8):
        check_mask("index", index, "x", x)  # Rejects uint8, which could mean either.
        flat, positions = flatten_rows(x, index.ndim), true_positions(index)
    else:
        positions = _indexed_positions(x, as_integers("index", index))
        flat = flatten_rows(x, 2)

    positions = send(positions, x.device)
    rows = flat.index_select(0, positions)
    replacements = as_replacement(_call("fn", fn, [rows], positions.shape[0]), rows, x)
    return flat.index_copy(0, positions, replacements).view_as(x)


def branch(
    condition: Tensor, if_true: Callable[..., Result], if_false: Callable[..., Result], *args: Any
) -> Result:
    """Give each row `if_true(*args)` or `if_false(*args)`, running each only on its own rows.

    `torch.where` needs both sides computed on every row, and a NaN in the derivative of the side
    not taken then spoils the gradient. Here it is never computed. Tensors in `args` are split by
    row; scalars and other objects go to both functions whole. Both are always called, if need be
    on zero rows, and return one row per row: give losses `reduction="none"`.

    >>> x = torch.tensor([4.0, -1.0])
    >>> branch(x > 0, torch.sqrt, torch.neg, x)
    tensor([2., 1.])
    """
    check_boolean("condition", condition)
    dims = condition.ndim
    has_rows = _which_have_rows(condition, args)

    def run(name: str, fn: Callable[..., Result], positions: Tensor) -> Any:
        rows = [
            take_rows(arg, positions, dims) if split else arg
            for arg, split in zip(args, has_rows, strict=True)
        ]
        return _call(name, fn, rows, positions.shape[0])

    # Once one side is counted the other's size is known, so the device is waited for only once.
    chosen = true_positions(condition)
    order = condition.reshape(-1).to(torch.uint8).argsort(stable=True)
    others = order.narrow(0, 0, condition.numel() - chosen.shape[0])

    def merge(true_rows: Tensor, false_rows: Tensor) -> Tensor:
        _check_one_row_each("if_true", true_rows, chosen.shape[0])
        _check_one_row_each("if_false", false_rows, others.shape[0])
        if true_rows.shape[1:] != false_rows.shape[1:]:
            raise ValueError(
                f"if_true returned shape {tuple(true_rows.shape)} and if_false "
                f"{tuple(false_rows.shape)}; they may differ only in the number of rows"
            )
        return place_rows(torch.cat([false_rows, true_rows]), order, condition.shape)

    merged: Result = _map_results(
        merge, run("if_true", if_true, chosen), run("if_false", if_false, others)
    )
    return merged


def _which_have_rows(condition: Tensor, args: Sequence[Any]) -> list[bool]:
    """For each argument of `branch`, whether it is split by row."""
    has_rows = [isinstance(arg, Tensor) and (arg.ndim > 0 or condition.ndim == 0) for arg in args]
    if not any(has_rows):
        raise ValueError(
            f"args must hold a tensor with a row for each entry of condition, which has shape "
            f"{tuple(condition.shape)}"
        )
    for number, arg in enumerate(args):
        if has_rows[number]:
            check_mask("condition", condition, f"args[{number}]", arg)
    return has_rows


def _is_quicker_dense(fn: Any, x: Tensor, mask: Tensor, fill: float | Tensor) -> bool:
    if not (prefers_few_launches(mask.device) and _is_plain_linear(fn)):
        return False
    fits = x.device == mask.device and x.ndim > mask.ndim and x.shape[-1] == fn.in_features
    is_small = x.numel() * fn.out_features <= _MOST_DENSE_PRODUCTS
    return bool(fits and is_small and not isinstance(fill, Tensor))


def _is_plain_linear(fn: object) -> bool:
    """Only a `Linear` with no hook is known to treat each row alone, and to be safe on zeros."""
    return type(fn) is nn.Linear and not any(
        value for name, value in vars(fn).items() if name == "forward" or name.endswith("_hooks")
    )


def _linear_where(linear: Callable[..., Any], x: Tensor, mask: Tensor, fill: Any) -> Tensor:
    """Run every row, with zeros for the skipped ones. This needs no count of the rows kept."""
    keep = mask.view(*mask.shape, *[1] * (x.ndim - mask.ndim))
    everywhere: Tensor = linear(x.where(keep, 0))
    return everywhere.where(keep, fill).contiguous()


def _indexed_positions(x: Tensor, index: Tensor) -> Tensor:
    if x.ndim < 2 or index.ndim not in (1, 2) or index.shape[0] != x.shape[0]:
        raise ValueError(
            f"index must have shape (B,) or (B, K) for x of shape (B, L, ...), but index has "
            f"shape {tuple(index.shape)} and x {tuple(x.shape)}"
        )
    batch, length = x.shape[:2]
    if index.numel() == 0:
        return index.reshape(0)

    if not can_read(index):
        rows = index % max(length, 1)
        valid = ((index >= -length) & (index < length)).all()
        if index.ndim == 2:
            valid = valid & (rows.sort().values.diff() > 0).all()
        assert_in_graph(valid, "index is out of range, or names a row twice in one sample")
    else:
        rows = index % length if _check_index(x, index) < 0 else index
    starts = torch.arange(0, batch * length, length, device=index.device)
    return rows + starts if index.ndim == 1 else (rows + starts[:, None]).reshape(-1)


def _check_index(x: Tensor, index: Tensor) -> int:
    """Return the lowest entry. At the usual sizes, lists are quicker for this than tensor ops."""
    length = x.shape[1]
    per_sample = index.numel() // index.shape[0]
    entries: list[int] = index.flatten().tolist()
    lowest, highest = min(entries), max(entries)
    if lowest < -length or highest >= length:
        row = highest if highest >= length else lowest
        raise IndexError(
            f"index {row} of sample {entries.index(row) // per_sample} is out of range for "
            f"{length} rows; index has shape {tuple(index.shape)} and x {tuple(x.shape)}"
        )
    if per_sample > 1:
        if lowest < 0:
            entries = [row % length for row in entries]
        for sample in range(index.shape[0]):
            rows = entries[sample * per_sample : (sample + 1) * per_sample]
            if len(set(rows)) < per_sample:
                raise ValueError(
                    f"index names row {Counter(rows).most_common(1)[0][0]} of sample {sample} "
                    f"twice; index has shape {tuple(index.shape)} and x {tuple(x.shape)}"
                )
    return lowest


def _call(name: str, fn: Callable[..., Any], args: Sequence[Any], count: int) -> Any:
    if not callable(fn):
        raise TypeError(f"{name} must be a function or a module, but is {describe(fn)}")
    if torch.compiler.is_compiling() or count:
        return fn(*args)
    try:
        return fn(*args)
    except Exception as error:
        error.add_note(
            f"No row was chosen for {name}, so it was called on zero rows to give its parameters "
            "zero gradients. It has to accept that: for one, use flatten(1), not view(n, -1)."
        )
        raise


def _check_one_row_each(name: str, rows: Tensor, count: int) -> None:
    if rows.ndim == 0 or rows.shape[0] != count:
        hint = ' For a loss, pass reduction="none".' if rows.ndim == 0 else ""
        raise ValueError(
            f"{name} was given {count} rows and must return one result for each, but returned "
            f"shape {tuple(rows.shape)}.{hint}"
        )


def _map_results(fn: Callable[..., Tensor], *results: Any) -> Any:
    """Apply `fn` to the matching tensors of one or two results, keeping their containers."""
    first, last = results[0], results[-1]
    if isinstance(first, Tensor) and isinstance(last, Tensor):
        return fn(*results)
    if first is None and last is None:
        return None
    if _have_same_keys(first, last):
        return {key: _map_results(fn, *[result[key] for result in results]) for key in first}
    if _have_same_length(first, last):
        items = [_map_results(fn, *parts) for parts in zip(*results, strict=True)]
        return type(first)(*items) if hasattr(first, "_asdict") else type(first)(items)
    raise TypeError(
        "results must be tensors, or tuples, lists or dicts of tensors that match item for item, "
        f"but got {' and '.join(describe(result) for result in results)}"
    )


def _have_same_keys(a: object, b: object) -> bool:
    return isinstance(a, dict) and isinstance(b, dict) and set(a) == set(b)


def _have_same_length(a: object, b: object) -> bool:
    return isinstance(a, (tuple, list)) and isinstance(b, (tuple, list)) and len(a) == len(b)
