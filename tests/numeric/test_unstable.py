"""Rounding that takes much of a result fails `compare`, and ordinary rounding does not."""

import copy

import pytest
import torch
import torch.nn.functional as F
from numeric.pair_parts import attention, fused_attention
from torch import nn, randn

from gradproof import compare, verify
from gradproof.testing import assert_equivalent


def identity(x):
    return x


def autocast(function, dtype=torch.bfloat16):
    def call(*inputs):
        with torch.autocast("cpu", dtype):
            return function(*inputs).float()

    return call


def rotary(x):
    frequencies = 1 / 10000 ** (torch.arange(0, 16, 2) / 16)
    angles = torch.arange(len(x)).float()[:, None] @ frequencies[None]  # blame
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


def cancelling(x):
    shifted = x + 1e10  # blame
    return shifted - 1e10


def running_sum(x):
    total = torch.zeros((), dtype=x.dtype)
    for value in x:
        total += value  # blame
    return total


def overflowing_softmax(x):
    powers = x.exp()  # blame
    return powers / powers.sum()


def underflowing_gradient(x):
    halved = x.half()  # blame
    return 1e-9 * halved.float()


def distances_in_one_kernel(x):
    return torch.cdist(x, x.flip(0), compute_mode="use_mm_for_euclid_dist")  # blame


def distances(x):
    return (x[:, None] - x.flip(0)[None]).norm(dim=-1)


UNSTABLE = {
    "rotary embeddings": lambda: (rotary, autocast(rotary), randn(1024, 16)),
    "cancellation": lambda: (identity, cancelling, randn(50)),
    "a sum that stalls": lambda: (torch.sum, running_sum, (1 + torch.rand(600) / 4).bfloat16()),
    "overflow": lambda: (lambda x: x.softmax(0), overflowing_softmax, 100 + randn(9)),
    "only the gradient": lambda: (lambda x: 1e-9 * x, underflowing_gradient, randn(50)),
    "inside a kernel": lambda: (distances, distances_in_one_kernel, 3e3 + randn(10, 4)),
}


@pytest.mark.parametrize("name", UNSTABLE)
def test_lost_digits_fail_with_their_line(name):
    result = compare(*UNSTABLE[name]())
    assert (result.verdict, bool(result)) == ("unstable", False), result
    assert " of g " in result.reason
    assert "# blame" in result.lines[0].location.source, result


def test_either_function_may_be_the_unstable_one():
    with pytest.raises(AssertionError, match="unstable: .* the output of f is off by 100%"):
        assert_equivalent(cancelling, identity, randn(50))


def test_attention_scores_that_are_too_large_for_bfloat16():
    q, k, v = randn(3, 2, 2, 16, 8)
    inputs = (tensor.bfloat16() for tensor in (q + 10, k + 10, v))
    assert compare(fused_attention, attention, *inputs).verdict == "unstable"


def test_a_deep_relu_network_under_autocast_is_round_off():
    blocks = [(nn.Linear(32, 32), nn.LayerNorm(32), nn.ReLU()) for _ in range(8)]
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    assert compare(model, autocast(model), randn(16, 32)).verdict == "round-off"


def test_a_sum_that_is_near_zero_by_chance_is_round_off():
    layer, x = nn.Linear(16, 16), randn(8, 16)
    layer.bias.data -= layer(x).mean().item() - 1e-5
    mean = lambda x: layer(x).mean()  # noqa: E731
    assert compare(mean, autocast(mean), x).verdict == "round-off"


def test_a_gradient_that_is_zero_but_for_rounding_is_round_off():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    assert compare(model, autocast(model), randn(16, 8)).verdict == "round-off"


def quick_gelu(x):
    return x * torch.sigmoid(1.702 * x)


@pytest.mark.parametrize(
    "fast_path",
    [
        lambda x: quick_gelu(x) if x.dtype == torch.bfloat16 else F.gelu(x),
        lambda x: F.gelu(x) * (1.02 if x.dtype == torch.bfloat16 else 1),
    ],
)
def test_a_wrong_branch_for_16_bits_is_judged_as_written(fast_path):
    result = compare(F.gelu, fast_path, randn(64, 64).bfloat16())
    assert result.verdict == "different" and "another branch in float64" in str(result)


def test_a_branch_that_only_casts_is_still_judged_in_float64():
    def upcasting(x):
        return F.gelu(x.float() if x.dtype == torch.bfloat16 else x).to(x.dtype)

    x = randn(9).bfloat16()
    assert "float64" in compare(F.gelu, upcasting, x).gaps
    assert not verify(upcasting, x).notes


def blocks(count):
    return nn.Sequential(*[nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(count)])


def test_names_the_first_module_that_differs():
    old = blocks(6)
    new = copy.deepcopy(old)
    new[3][1] = new[5][1] = nn.GELU("tanh")
    result = compare(old, new, randn(4, 8))
    assert result.module == "3.1 (GELU)" and "first differ in 3.1 (GELU)" in result.reason


def test_a_rewrite_that_agrees_again_is_not_the_first_difference():
    def fused(x):
        normal = F.layer_norm(x, [8])
        gate = x.sigmoid()  # blame
        return gate * normal.tanh()

    def by_hand(x):
        normal = (x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt()
        gate = F.hardsigmoid(x)  # blame
        return gate * normal.tanh()

    lines = compare(fused, by_hand, randn(4, 8)).lines
    assert [line.label for line in lines] == ["g first differs here", "f first differs here"]
    assert all("# blame" in line.location.source for line in lines)


def test_says_when_the_weights_differ():
    result = compare(blocks(1), blocks(1), randn(4, 8))
    assert result.reason.startswith("f and g start from different weights, in 0.0.weight")
    assert "only f uses" not in str(result)
