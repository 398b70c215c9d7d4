"""Property tests: each op gives the values and the gradients of the plain loop it replaces."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from gradproof import ops
from gradproof.nn import CharWordEmbedding, EmbeddingFusion, OneHotEmbedding, TimeDistributed

pytestmark = pytest.mark.usefixtures("methods")
quick = settings(max_examples=50, deadline=None, derandomize=True, database=None)
# Sizes start at 0, so empty batches, sequences and rows all come up.
shapes = st.lists(st.sampled_from([2, 3, 1, 0]), max_size=2).map(tuple)
block_sizes = st.lists(st.integers(0, 3), min_size=1, max_size=5)


def floats(data, *shape):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    if data.draw(st.booleans()):  # The same shape, laid out backwards in memory.
        x = torch.randn(shape[::-1], dtype=torch.float64).permute(tuple(range(len(shape)))[::-1])
        return x.requires_grad_()
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def listed(data, elements, shape, dtype):
    count = math.prod(shape)
    values = data.draw(st.lists(elements, min_size=count, max_size=count))
    return torch.tensor(values, dtype=dtype).view(shape)


def masks(data, *shape):
    return listed(data, st.booleans(), shape, torch.bool)


def places(shape):
    return itertools.product(*map(range, shape))


def assert_same(got, expected, *leaves):
    """Require equal values and gradients. Ours must reach every leaf; the loop may do nothing."""
    assert_close(got, expected)
    upstream = torch.randn_like(expected)
    loop_loss = (expected * upstream).sum() + 0 * sum(leaf.sum() for leaf in leaves)
    wanted = torch.autograd.grad(loop_loss, leaves, retain_graph=True)
    assert_close(torch.autograd.grad(got, leaves, upstream, retain_graph=True), wanted)


def pad_by_loop(sequences, leading, like, side="right", extra=0, fill=0.0):
    width = max(map(len, sequences), default=0) + extra
    padded = torch.full((*leading, width, *like), fill, dtype=torch.float64)
    mask = torch.zeros(*leading, width, dtype=torch.bool)
    for place, sequence in zip(places(leading), sequences, strict=True):
        for step, row in enumerate(sequence, 0 if side == "right" else width - len(sequence)):
            padded[*place, step], mask[*place, step] = row, True
    return padded, mask


@quick
@given(st.data(), shapes, shapes, st.sampled_from([0.0, -3.0]))
def test_apply_where(data, leading, trailing, fill):
    x, w, mask = floats(data, *leading, *trailing), floats(data, *trailing), masks(data, *leading)
    expected = torch.full_like(x, fill)
    for place in places(leading):
        if mask[place]:
            expected[place] = (x[place] * w).sin()
    assert_same(ops.apply_where(lambda r: (r * w).sin(), x, mask, fill=fill), expected, x, w)


@quick
@given(st.data(), st.integers(0, 3), st.integers(0, 4), shapes)
def test_apply_at(data, batch, length, trailing):
    x, w = floats(data, batch, length, *trailing), floats(data, *trailing)
    count = data.draw(st.integers(0, length))
    chosen = [data.draw(st.permutations(range(length)))[:count] for _ in range(batch)]
    expected, mask = x.clone(), torch.zeros(batch, length, dtype=torch.bool)
    for sample, rows in enumerate(chosen):
        for row in rows:
            expected[sample, row], mask[sample, row] = (x[sample, row] * w).sin(), True

    index = torch.tensor(chosen, dtype=torch.long).view(batch, count)
    forms = [index, index.int(), index - length * masks(data, batch, count), chosen, mask]
    for form in forms + [index.flatten()] * (count == 1):
        assert_same(ops.apply_at(lambda rows: (rows * w).sin(), x, form), expected, x, w)


@quick
@given(st.data(), shapes, shapes)
def test_branch(data, leading, trailing):
    x, y = floats(data, *leading, *trailing), floats(data, *leading, *trailing)
    condition, expected = masks(data, *leading), torch.zeros_like(x)
    for place in places(leading):
        expected[place] = x[place] * y[place] if condition[place] else x[place] - y[place]
    assert_same(ops.branch(condition, torch.mul, torch.sub, x, y), expected, x, y)


@quick
@given(st.data(), shapes, shapes, st.sampled_from(["left", "right"]), st.integers(0, 2))
def test_split_pad_and_unpad(data, leading, trailing, side, extra):
    lengths = listed(data, st.integers(0, 4), leading, torch.long)
    values = floats(data, int(lengths.sum()), *trailing)
    sequences = values.split(lengths.flatten().tolist()) if lengths.numel() else []
    expected, expected_mask = pad_by_loop(sequences, leading, trailing, side, extra, -1.0)

    options = {"padding_side": side, "padding_value": -1.0}
    if extra:
        options["max_length"] = expected_mask.shape[-1]
    for sizes in ({"lengths": lengths}, {"ends": lengths.flatten().cumsum(0).view(leading)}):
        padded, mask = ops.split_pad(values, **sizes, **options)
        assert_same(padded, expected, values)
        assert_close(mask, expected_mask)

    flat, lengths_again = ops.unpad(padded, mask)
    assert_same(flat, values, values)
    assert_close(lengths_again, lengths)


@quick
@given(st.data(), shapes, st.integers(0, 5), shapes)
def test_compact(data, leading, length, trailing):
    x, keep = floats(data, *leading, length, *trailing), masks(data, *leading, length)
    sequences = [x[place][keep[place]] for place in places(leading)]
    expected, expected_mask = pad_by_loop(sequences, leading, trailing)
    padded, mask = ops.compact(x, keep)
    assert_same(padded, expected, x)
    assert_close(mask, expected_mask)


@quick
@given(st.data(), shapes, st.integers(0, 5), st.lists(st.integers(0, 2), max_size=3))
def test_drop_rows(data, leading, length, dropped):
    symbols = torch.eye(3, dtype=torch.float64)
    ids = listed(data, st.integers(0, 2), (*leading, length), torch.long)
    x = symbols[ids].requires_grad_()
    sequences = [[row for row in x[p] if row.argmax() not in dropped] for p in places(leading)]
    expected, expected_mask = pad_by_loop(sequences, leading, (3,))
    padded, mask = ops.drop_rows(x, symbols[dropped])
    assert_same(padded, expected, x)
    assert_close(mask, expected_mask)


@quick
@given(st.data(), shapes, st.integers(1, 4), st.sampled_from([0.1, 1.0, 7.0]))
def test_hard_one_hot_and_straight_through(data, leading, classes, tau):
    logits = floats(data, *leading, classes)
    soft, hard = (logits / tau).softmax(-1), torch.zeros_like(logits)
    for place in places(leading):
        hard[*place, logits[place].argmax()] = 1
    for got in (ops.hard_one_hot(logits, tau=tau), ops.straight_through(hard, soft)):
        assert torch.equal(got, hard)
        assert_same(got, hard + soft - soft.detach(), logits)


def corners(sizes):
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [(..., slice(*bound), slice(*bound)) for bound in bounds]


def add_by_loop(x, blocks):
    out = x.clone()
    for corner, block in zip(corners([b.shape[-1] for b in blocks]), blocks, strict=True):
        out[corner] += block
    return out


def map_by_loop(fn, x, sizes):
    out = x.clone()
    for corner in corners(sizes):
        out[corner] = fn(x[corner])
    return out


def normalize(blocks):  # Wrong if it is ever shown padding.
    return blocks.softmax(-1)


@quick
@given(st.data(), shapes, st.integers(0, 7), st.integers(1, 4), st.booleans())
def test_blocks_of_one_size(data, leading, total, size, shared):
    x = floats(data, *leading, total, total)
    sizes = [min(size, total - start) for start in range(0, total, size)]
    expected = x.new_zeros(*leading, len(sizes), size, size)
    for number, corner in enumerate(corners(sizes)):
        expected[..., number, : sizes[number], : sizes[number]] = x[corner]
    assert_same(ops.diagonal_blocks(x, size), expected, x)

    blocks = floats(data, *(() if shared else leading), len(sizes), size, size)
    cut = [blocks[..., number, :fit, :fit] for number, fit in enumerate(sizes)]
    assert_same(ops.add_diagonal_blocks(x, blocks), add_by_loop(x, cut), x, blocks)
    assert_same(ops.map_diagonal_blocks(normalize, x, size), map_by_loop(normalize, x, sizes), x)

    kept = add_by_loop(torch.zeros_like(x), [x[corner] for corner in corners(sizes)])
    matrix = ops.BlockDiagonal.from_dense(x, size)
    assert matrix.sizes == tuple(sizes)
    assert_same(matrix.to_dense(), kept, x)
    assert_same(matrix @ x, kept @ x, x)


@quick
@given(st.data(), shapes, block_sizes)
def test_blocks_of_unequal_sizes(data, leading, sizes):
    x = floats(data, *leading, sum(sizes), sum(sizes))
    for block, corner in zip(ops.diagonal_blocks(x, sizes), corners(sizes), strict=True):
        assert_same(block, x[corner], x)
    blocks = [floats(data, *leading, size, size) for size in sizes]
    assert_same(ops.add_diagonal_blocks(x, blocks), add_by_loop(x, blocks), x, *blocks)
    assert_same(ops.map_diagonal_blocks(normalize, x, sizes), map_by_loop(normalize, x, sizes), x)


@settings(quick, max_examples=25)
@given(st.data(), shapes, block_sizes, st.booleans())
def test_block_diagonal_is_the_dense_matrix(data, leading, sizes, shared):
    total = sum(sizes)
    first = [floats(data, *(() if shared else leading), size, size) for size in sizes]
    second = [floats(data, *leading, size, size) for size in sizes]
    a, b = ops.BlockDiagonal(first), ops.BlockDiagonal(second)
    dense_a, dense_b = (
        add_by_loop(torch.zeros(*blocks[0].shape[:-2], total, total).double(), blocks)
        for blocks in (first, second)
    )
    x, square = floats(data, *leading, total, 2), floats(data, *leading, total, total)
    vector, scale = floats(data, total), floats(data)

    for formula in (lambda a, b: (scale * a - b.mT / 2) @ (-b * 3 + a), lambda a, b: a @ b):
        assert_same(formula(a, b).to_dense(), formula(dense_a, dense_b), *first, *second)
    for formula in (
        lambda a: a @ x,
        lambda a: x.mT @ a,
        lambda a: a @ vector,
        lambda a: vector @ a,
        lambda a: (a + square) * (square + a),
        lambda a: (a - square) * (square - a),
    ):
        assert_same(formula(a), formula(dense_a), *first)


@quick
@given(st.data(), st.integers(0, 3), st.integers(0, 3), st.booleans())
def test_time_distributed_and_fusion(data, batch, time, give_mask):
    mask = masks(data, batch, time)
    x, y = floats(data, batch, time, 2), floats(data, batch, time, 3)
    # All-negative tokens are real, and so is one whose first embedding alone is zero.
    parts = [x * masks(data, batch, time, 1), -y.abs()]
    if not give_mask:
        parts = [part * mask[..., None] for part in parts]
    fusion = EmbeddingFusion([2, 3], 4, dtype=torch.float64)
    expected = x.new_zeros(batch, time, 4)
    for place in places((batch, time)):
        if mask[place]:
            expected[place] = fusion.linear(torch.cat([part[place] for part in parts]))

    options, leaves = {"mask": mask} if give_mask else {}, (x, y, *fusion.parameters())
    assert_same(fusion(*parts, **options), expected, *leaves)
    assert_same(TimeDistributed(fusion.linear)(torch.cat(parts, -1), **options), expected, *leaves)


@quick
@given(st.data(), shapes, st.integers(0, 4), st.sampled_from([0, 2]), st.booleans())
def test_char_word_embedding(data, leading, width, padding_idx, own_encoder):
    chars = listed(data, st.integers(0, 3), (*leading, width), torch.long)
    encoder = nn.LSTM(3, 2, bidirectional=True) if own_encoder else None
    layer = CharWordEmbedding(4, 3, 4, padding_idx=padding_idx, encoder=encoder).double()
    expected = torch.zeros(*leading, 4, dtype=torch.float64)
    for place in places(leading):
        word = chars[place][chars[place] != padding_idx]
        if len(word):
            _, (hidden, _) = layer.encoder(layer.embedding(word))
            expected[place] = hidden.flatten()
    assert_same(layer(chars), expected, *layer.parameters())


@quick
@given(st.data(), shapes, st.sampled_from([None, 1]))
def test_one_hot_embedding(data, leading, padding_idx):
    ids = listed(data, st.integers(0, 2), leading, torch.long)
    layer = OneHotEmbedding(3, 2, padding_idx, dtype=torch.float64)
    expected = nn.functional.embedding(ids, layer.weight, padding_idx)
    for form in (ids, torch.eye(3)[ids], torch.eye(3)[ids].bool()):
        assert_same(layer(form), expected, layer.weight)
