import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, randn

from gradproof import compare, influence, verify
from gradproof.testing import assert_causal, assert_padding_ignored

EYE, LOWER = torch.eye(5).bool(), torch.ones(5, 5).tril().bool()


def test_a_slice_reaches_only_its_own_elements():
    a, b = torch.tensor([2.0, 3, 4, 5]), torch.tensor([6.0, 4, 2, 1])
    result = influence(lambda a: (3 * a**3 - b**2)[1:3].sum(), a)
    assert np.asarray(result).tolist() == [False, True, True, False]
    assert "2 of 4 elements: 1, 2" in str(result)
    assert ". # # ." in str(result)


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (F.relu, -torch.ones(5)),
        (torch.square, torch.zeros(5)),
        (lambda x: (x - 5).relu(), torch.zeros(5)),
        (lambda x: x.clamp(-1, 1), torch.full((5,), 500.0)),
        (F.dropout, torch.ones(5)),
        (torch.log, torch.ones(5).bfloat16()),
    ],
)
def test_a_chance_zero_is_not_independence(fn, x):
    assert torch.equal(influence(fn, x).map, EYE)


def test_every_element_can_win_a_max():
    assert influence(torch.max, randn(30)).map.all()


def test_rounding_noise_is_not_influence_but_a_faint_gradient_is():
    kernel = randn(5)

    def convolve(x):
        return torch.fft.irfft(torch.fft.rfft(x, 10) * torch.fft.rfft(kernel, 10))[:5]

    assert torch.equal(influence(convolve, randn(5)).map, LOWER)
    assert influence(lambda x: x[0] + 1e-30 * x[1], randn(3)).map.tolist() == [True, True, False]


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.booleans(), min_size=4, max_size=4), min_size=1, max_size=4))
def test_recovers_any_wiring(wiring):
    weight = torch.tensor(wiring) * (1 + torch.rand(len(wiring), 4))
    assert influence(lambda x: (weight @ x).tanh(), randn(4)).map.tolist() == wiring


def test_reduces_along_axes():
    lstm, x = nn.LSTM(3, 2, batch_first=True), randn(2, 5, 3)
    assert torch.equal(influence(lambda x: lstm(x)[0], x, axis=1).map, LOWER)
    last = influence(lambda x: x[0, 1:3].sum(0), x, axis=(0, 1), output_axis=())
    assert last.map.nonzero().tolist() == [[0, 1], [0, 2]]


def test_token_ids():
    embed = nn.Embedding(9, 4)
    result = influence(lambda ids: embed(ids).cumsum(1), torch.randint(9, (2, 5)), axis=1)
    assert torch.equal(result.map, LOWER)


def test_nested_inputs_and_outputs():
    result = influence(lambda d: (d["a"][1], d["b"] * 2), {"a": randn(2), "b": randn(1)})
    assert result.maps["output[0]", "input['a']"].tolist() == [False, True]
    assert result.map.tolist() == [[False, True, False], [False, False, True]]


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (torch.zeros(100, 100), {}, ValueError, "too large. Keep only the axis"),
        (torch.zeros(3), {"axis": 2}, ValueError, r"axis: a tensor of shape \(3,\) has no axis 2"),
        (torch.zeros(3), {"axis": "time"}, TypeError, "axis: expected an integer"),
        (3.0, {}, TypeError, "x: expected a tensor"),
    ],
)
def test_bad_arguments(x, options, error, message):
    with pytest.raises(error, match=message):
        influence(torch.sin, x, **options)


def test_the_default_device_is_not_taken_for_the_cpu():
    """The meta device holds no values, so a tensor that lands there by default is a crash."""
    x, ids, mask = randn(2, 5), torch.arange(10).view(2, 5), LOWER[2:4]
    with torch.device("meta"):
        result = influence(lambda x: x.cumsum(1), x, axis=1)
        assert "15 of 25" in str(result)
        assert torch.equal(influence(lambda ids: ids.cumsum(1), ids, axis=1).map, LOWER)
        assert influence(torch.max, x).map.all()
        assert_causal(lambda x: x.cumsum(1), x)
        assert_padding_ignored(lambda x: x * mask, x, mask)
        assert "wrong" in str(verify(lambda x: x * x.data, x))
        assert "transpose" in str(compare(lambda x: x[:, :2], lambda x: x[:, :2].T, x))
