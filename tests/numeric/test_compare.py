import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from numeric.known_pairs import DIFFERENT, SAME
from torch import nn, randn

from gradproof import compare


def identity(x):
    return x


@pytest.mark.parametrize("name", SAME)
def test_equal_functions_agree(name):
    result = compare(*SAME[name]())
    assert result.verdict in ("identical", "round-off"), result


@pytest.mark.parametrize("name", DIFFERENT)
def test_unequal_functions_differ(name):
    result = compare(*DIFFERENT[name]())
    assert result.verdict == "different", result


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(offset=st.integers(0, 6), bug=st.integers(3, 7), size=st.integers(1, 30))
def test_the_size_of_a_gap_does_not_decide(offset, bug, size):
    x = 1 + torch.rand(size)

    def cancelling(x):
        return (x / 3 + 10.0**offset) - 10.0**offset

    assert compare(lambda x: x / 3, cancelling, x).verdict != "different"
    assert compare(lambda x: x / 3 + 10.0**-bug, cancelling, x).verdict == "different"


def test_identical_means_bit_for_bit():
    assert compare(lambda x: x * 2, lambda x: x + x, randn(9)).verdict == "identical"


def test_gives_the_gap_at_each_precision_and_the_more_accurate_function():
    result = compare(lambda x: (x + 30) - 30, identity, randn(99).bfloat16())
    assert list(result.gaps) == ["bfloat16", "float32", "float64"]
    assert result.gaps["bfloat16"] > 1e-2 > 1e-5 > result.gaps["float32"] >= result.gaps["float64"]
    assert (result.verdict, result.more_accurate) == ("round-off", "g")


def test_says_where_and_proves_the_broadcast():
    result = compare(*DIFFERENT["loop_and_mask_with_broadcasting_bug"]())
    found = result.differences[0]
    assert (found.name, found.share) == ("output", 48 / 256)
    assert found.pattern == "only in the 4x4 diagonal blocks"
    assert found.index[0] // 4 == found.index[1] // 4
    (line,) = result.lines
    assert "(1e-5 * scale)" in line.location.source
    assert "with (16,) as (16, 1), the outputs agree" in line.label


@pytest.mark.parametrize(
    ("g", "pattern"),
    [
        (lambda x: x / 4, "g is 0.25 times f"),
        (lambda x: x + 0.5, "g is f + 0.5"),
        (lambda x: x.T, "the transpose"),
        (lambda x: x.flip(1), "reversed along axis 1"),
        (lambda x: x.roll(1, 0), "shifted by one along axis 0"),
        (lambda x: torch.cat([x[:-1], x[-1:].sin()]), "only the last row"),
        (lambda x: x.tril(), "it is zero in g; only above the diagonal"),
        (lambda x: x + x.diag().diag().exp() - 1, "only on the diagonal"),
    ],
)
def test_names_the_pattern(g, pattern):
    assert pattern in compare(identity, g, randn(6, 6)).differences[0].pattern


def test_finds_no_pattern_where_there_is_none():
    assert compare(identity, torch.sin, randn(6, 6)).differences[0].pattern is None


def test_blames_the_cut_that_only_one_function_makes():
    layer = nn.Linear(4, 4)

    def f(x):
        return layer(x) / x.norm().detach()

    def g(x):
        bias = layer.bias.detach()
        return F.linear(x, layer.weight, bias) / x.norm().detach()

    result = compare(f, g, randn(3, 4))
    assert [found.name for found in result.differences] == ["gradient of layer.bias"]
    assert [line.location.source.strip() for line in result.lines] == ["bias = layer.bias.detach()"]


def test_compares_the_gradients_of_copied_parameters():
    layer = nn.Linear(4, 4)
    other = copy.deepcopy(layer)
    result = compare(layer, lambda x: F.linear(x, other.weight.detach(), other.bias), randn(3, 4))
    assert result.verdict == "different"
    assert [found.name for found in result.differences] == ["gradient of weight"]


@pytest.mark.parametrize(
    ("g", "reason"),
    [
        (lambda x: x[None], "differs in shape: (3, 4) from f, (1, 3, 4) from g"),
        (lambda x: {"y": x}, "differ in structure: f gives output; g gives output['y']"),
        (lambda x: None, "differ in structure"),
        (lambda x: x.sqrt().square(), "is non-finite"),
    ],
)
def test_plain_differences_get_plain_messages(g, reason):
    result = compare(identity, g, randn(3, 4))
    assert result.verdict == "different"
    assert reason in result.reason


def logistic(step):
    def iterate(x):
        x = x.detach().sigmoid()
        for _ in range(150):
            x = step(x)
        return x

    return iterate


@pytest.mark.parametrize(
    ("f", "g", "reason"),
    [
        (torch.log, torch.log, "in both f and g, the output is non-finite"),
        (lambda x: (x + 99).exp(), lambda x: (99 + x).exp(), "of both is non-finite"),
        (identity, lambda x: x + 1e-9 * np.random.default_rng().random(), "result each time"),
        (F.dropout, lambda x: 2 * x * (torch.rand_like(x) > 0.5), "random numbers differently"),
        (lambda x: x.exp() + 1, lambda x: x.exp().add_(1), "the backward of g raised"),
        (identity, lambda x: (x + 1e16) - 1e16, "too ill-conditioned"),
        (logistic(lambda x: 4 * x * (1 - x)), logistic(lambda x: 4 * (x - x * x)), "ill-cond"),
    ],
)
def test_inconclusive_comes_with_its_reason(f, g, reason):
    result = compare(f, g, randn(12))
    assert result.verdict == "inconclusive"
    assert reason in result.reason


def test_what_float64_absorbs_is_not_called_different():
    result = compare(F.softplus, lambda x: (1 + x.exp()).log(), randn(9) - 45)
    assert result.verdict != "different"


def test_a_gradient_that_torch_knows_to_be_zero():
    assert compare(torch.sgn, lambda x: torch.sgn(x) * 1, randn(5)).verdict == "identical"


def test_bad_arguments_and_the_users_own_errors():
    with pytest.raises(TypeError, match="g: expected a function or module, not Tensor"):
        compare(identity, randn(3))
    with pytest.raises(ZeroDivisionError):
        compare(identity, lambda x: 1 / 0, randn(3))


@pytest.mark.parametrize(
    "wrap", [identity, lambda ids: int(ids) * 16, lambda ids: ids.to(torch.uint64)]
)
def test_large_integers_are_compared_exactly(wrap):
    ids = torch.tensor([2**60])
    assert compare(wrap, lambda ids: wrap(ids + 1), ids).verdict == "different"
    assert compare(wrap, lambda ids: wrap(ids + 0), ids).verdict == "identical"


def test_a_bug_of_ours_is_no_verdict(monkeypatch):
    monkeypatch.setattr("gradproof.numeric.floats.shorten", lambda *_: {}["ours"])
    with pytest.raises(KeyError, match="ours"):
        compare(identity, torch.sin, randn(3))


PEAK_MEMORY = """
import resource, sys, torch, gradproof

def faulty(x):
    assert x.dtype == torch.float32 or sys.argv[1] == "takes float64"
    return x.cumsum(0) * 1.01

def peak(x):
    gradproof.compare(lambda x: x.cumsum(0), faulty, x)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

x, start = torch.randn(5_000_000), peak(torch.randn(10))
print((peak(x) - start) / x.nbytes)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the unit of ru_maxrss is Linux's")
@pytest.mark.parametrize("kind", ["takes float64", "refuses float64"])
def test_peak_memory(kind):
    assert float(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, kind])) <= 40
