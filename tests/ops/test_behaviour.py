"""The promises that comparing with a loop doesn't show."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from gradproof import ops


def test_nan_in_a_skipped_row_reaches_no_gradient():
    mask = torch.tensor([[True, False, True]])
    linear = nn.Linear(2, 2)
    calls = [
        lambda x: ops.apply_where(linear, x, mask),
        lambda x: ops.apply_at(linear, x, mask)[mask],
        lambda x: ops.branch(mask, linear, torch.zeros_like, x),
        lambda x: linear(ops.unpad(x, mask)[0]),
        lambda x: linear(ops.compact(x.expand(2, 3, 2), torch.cat([mask, mask.cummin(1)[0]]))[0]),
    ]
    for call in calls:
        x = torch.randn(1, 3, 2).masked_fill(~mask[..., None], math.nan).requires_grad_()
        grads = torch.autograd.grad(call(x).square().sum(), [x, *linear.parameters()])
        assert all(grad.isfinite().all() and grad.any() for grad in grads)
        assert not grads[0][~mask].any()


@pytest.mark.parametrize(
    "layer",
    [nn.Linear(4, 4), nn.BatchNorm1d(3), nn.Conv1d(3, 3, 1), nn.LayerNorm(4)],
    ids=lambda layer: type(layer).__name__,
)
def test_with_no_rows_chosen_parameters_get_zeros_not_none(layer):
    x, nothing = torch.randn(2, 5, 3, 4), torch.zeros(2, 5, dtype=torch.bool)
    for output in (
        ops.apply_where(layer, x, nothing),
        ops.apply_at(layer, x, nothing),
        ops.branch(nothing, layer, torch.sin, x),
        ops.branch(~nothing, torch.sin, layer, x),
    ):
        layer.zero_grad()
        output.sum().backward()
        assert all(torch.equal(p.grad, torch.zeros_like(p)) for p in layer.parameters())


DDP_RANK = """
import sys, torch
from gradproof.nn import TimeDistributed
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(TimeDistributed(torch.nn.Linear(2, 1)))
for _ in range(2):  # DDP finds a missing gradient at the next step.
    model.zero_grad()
    model(torch.ones(1, 3, 2) * rank).sum().backward()  # Rank 0 has only padding.
print(model.module.module.bias.grad.item())
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_ddp_runs_when_one_rank_has_only_padding(tmp_path):
    def run(rank):
        command = [sys.executable, "-c", DDP_RANK, str(rank), (tmp_path / "store").as_uri()]
        return subprocess.check_output(command, text=True, timeout=120).split()[-1]

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run, [0, 1])) == ["1.5", "1.5"]


def test_a_function_that_fails_on_zero_rows_is_told_why_it_got_them():
    with pytest.raises(RuntimeError, match="No row was chosen for fn"):
        ops.apply_where(lambda r: r.view(len(r), -1), torch.ones(2, 3), torch.zeros(2).bool())


def test_results_keep_their_containers_and_dtypes():
    class Pair(NamedTuple):
        doubled: torch.Tensor
        nothing: None

    def fn(rows):
        return {"pair": Pair(rows * 2, None), "best": rows.max(-1), "list": [rows > 1]}

    x, mask = torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([True, False])
    result = ops.apply_where(fn, x, mask)
    assert_close(result["pair"].doubled, torch.tensor([[2.0, 4.0], [0.0, 0.0]]))
    assert result["pair"].nothing is None
    assert_close(result["best"].indices, torch.tensor([1, 0]))
    assert_close(result["list"], [torch.tensor([[False, True], [False, False]])])


def test_a_function_that_works_in_place_changes_no_argument():
    x = torch.randn(3, 3, requires_grad=True)
    before, everything = x.detach().clone(), torch.ones(3, dtype=torch.bool)
    for output in (
        ops.apply_where(torch.relu_, x, everything),
        ops.apply_at(torch.relu_, x, [0, 1, 2]),
        ops.branch(x[:, 0] > 0, torch.relu_, torch.tanh_, x),
        ops.map_diagonal_blocks(torch.relu_, x, 2),
        ops.map_diagonal_blocks(torch.relu_, x, 3),
    ):
        output.sum().backward()
        assert torch.equal(x, before)


def test_branch_avoids_the_nan_of_torch_where():
    x = torch.tensor([4.0, -1.0], requires_grad=True)
    assert torch.autograd.grad(torch.where(x > 0, x.sqrt(), -x).sum(), x)[0].isnan().any()
    (grad,) = torch.autograd.grad(ops.branch(x > 0, torch.sqrt, torch.neg, x).sum(), x)
    assert grad.tolist() == [0.25, -1.0]


def test_branch_passes_scalars_whole_and_promotes_dtypes():
    x = torch.tensor([1, 2, 3])
    low, high = ops.branch(
        x > 1,
        lambda rows, scale, shift: (rows * scale, rows + shift),
        lambda rows, scale, shift: (rows, rows),
        *(x, torch.tensor(0.5), 10),
    )
    assert_close((low, high), (torch.tensor([1.0, 1.0, 1.5]), torch.tensor([1, 12, 13])))


def test_split_pad_copies_values_bit_for_bit():
    values = torch.tensor([-0.0, math.inf, math.nan, 1e-45])
    padded, mask = ops.split_pad(values, [1, 3], padding_value=-math.inf)
    assert torch.equal(padded[mask].view(torch.int32), values.view(torch.int32))
    assert padded[~mask].tolist() == [-math.inf] * 2


def test_split_pad_of_no_sequences():
    padded, mask = ops.split_pad(torch.empty(0, 4), [])
    assert (padded.shape, mask.shape) == ((0, 0, 4), (0, 0))


def test_drop_rows_keeps_the_leading_dimensions():
    one_hots = F.one_hot(torch.tensor([[[0, 1, 2, 2, 1, 0, 0, 1, 2, 0]]]))
    for x in (one_hots, one_hots.float(), one_hots.bool()):
        kept, mask = ops.drop_rows(x, (0, 1, 0))
        assert (kept.shape, kept.dtype, mask.shape) == ((1, 1, 7, 3), x.dtype, (1, 1, 7))
        assert kept.long().argmax(-1).tolist() == [[[0, 2, 2, 0, 0, 2, 0]]]


@pytest.mark.parametrize(
    ("x", "row", "atol", "left"),
    [
        (torch.tensor([[1e-7], [1e-3]]), [0.0], 0.0, 2),
        (torch.tensor([[1e-7], [1e-3]]), [0.0], 1e-6, 1),
        (torch.tensor([[0.1]], dtype=torch.float64), [0.1], 0.0, 0),
        (torch.tensor([[0.1]], dtype=torch.bfloat16), [0.1], 0.0, 0),
        (torch.tensor([[math.inf], [math.nan]]), [math.inf], 0.1, 1),
        (torch.eye(3), list(torch.eye(3)[:2]), 0.0, 1),
        (torch.tensor([[0], [1]]), [0.5], 0.0, 2),
        (torch.tensor([[0], [5]], dtype=torch.uint8), [1], 1.0, 1),
    ],
)
def test_what_drop_rows_counts_as_equal(x, row, atol, left):
    assert len(ops.drop_rows(x, row, atol=atol)[0]) == left


def test_straight_through_is_exact_where_the_usual_sum_is_not():
    soft = torch.randn(1000, 5).softmax(-1)
    hard = F.one_hot(soft.argmax(-1))
    assert not torch.equal(hard + soft - soft, hard.float())
    assert torch.equal(ops.straight_through(hard, soft), hard.float())


def test_straight_through_is_exact_for_any_soft_value_and_precision():
    hard = torch.tensor([0.1, -0.0, 3.0], requires_grad=True)
    soft = torch.tensor([math.inf, math.nan, 1.0], dtype=torch.bfloat16, requires_grad=True)
    result = ops.straight_through(hard, soft)
    result.sum().backward()
    assert torch.equal(result.view(torch.int32), hard.view(torch.int32))
    assert hard.grad is None
    assert soft.grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_samples_follow_the_softmax_whatever_tau_is(dtype):
    probabilities = torch.tensor([0.1, 0.0, 0.6, 0.3])
    logits = (probabilities.log() + 8).to(dtype).expand(20_000, 4)
    samples = ops.hard_one_hot(logits, tau=0.2, sample=True)
    assert (samples.sum(-1) == 1).all()
    assert_close(samples.float().mean(0), logits[0].float().softmax(0), rtol=0, atol=0.01)


def test_sampling_has_the_gradient_of_gumbel_softmax():
    logits, upstream = torch.randn(6, 4, requires_grad=True), torch.randn(6, 4)
    results = []
    for draw in (
        lambda: ops.hard_one_hot(logits, tau=0.7, sample=True),
        lambda: F.gumbel_softmax(logits, tau=0.7, hard=True),
    ):
        torch.manual_seed(1)
        results.append((output := draw(), *torch.autograd.grad(output, logits, upstream)))
    assert_close(*results)


def test_tied_logits_give_one_one():
    assert ops.hard_one_hot(torch.zeros(3)).tolist() == [1, 0, 0]


def test_tau_can_be_learned():
    tau = torch.tensor([0.5], requires_grad=True)
    ops.hard_one_hot(torch.tensor([1.0, 0.0]), tau=tau)[0].backward()
    assert tau.grad.item() < 0


def test_adding_blocks_promotes_like_plus():
    total = ops.add_diagonal_blocks(torch.zeros(2, 2).long(), torch.full((2, 1, 1), 0.5))
    assert_close(total, torch.eye(2) / 2)


def test_blocks_may_be_shared_along_one_leading_dimension():
    blocks = torch.randn(2, 1, 2, 2, 2)
    total = ops.add_diagonal_blocks(torch.zeros(2, 3, 4, 4), blocks)
    assert_close(ops.diagonal_blocks(total, 2), blocks.expand(2, 3, 2, 2, 2))


def test_fn_is_called_once_for_each_block_size():
    seen = []
    ops.map_diagonal_blocks(lambda b: seen.append(b.shape) or b, torch.eye(8), [1, 2, 1, 2, 2])
    assert seen == [(2, 1, 1), (3, 2, 2)]


def test_block_diagonal_never_builds_the_dense_matrix():
    blocks = torch.ones(250_000, 2, 2, requires_grad=True)  # Dense, it would take a terabyte.
    matrix = ops.BlockDiagonal(blocks)
    product = (matrix @ matrix.T + matrix / 2) @ torch.ones(500_000)
    product.sum().backward()
    assert (product == 5).all()
    assert (blocks.grad == 4.5).all()


def test_block_diagonal_describes_itself():
    blocks = [torch.randn(3, size, size) for size in (2, 1, 2)]
    matrix = ops.BlockDiagonal(blocks)
    assert_close(matrix.blocks, blocks)
    assert_close(matrix.transpose(1, 2).blocks, [block.mT for block in blocks])
    assert matrix.to("meta").device.type == "meta"
    assert repr(matrix.to(torch.float64)) == (
        "BlockDiagonal(shape=(3, 5, 5), blocks=3, dtype=torch.float64)"
    )


def test_equal_blocks_are_alike_whether_stacked_or_listed():
    blocks = torch.randn(3, 2, 2)
    assert_close((ops.BlockDiagonal(blocks) + ops.BlockDiagonal(list(blocks))).blocks, 2 * blocks)
