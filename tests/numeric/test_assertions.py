import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from gradproof.testing import (
    assert_batch_independent,
    assert_causal,
    assert_equivalent,
    assert_gradients_correct,
    assert_gradients_flow,
    assert_padding_ignored,
)

MASK = torch.tensor([[True, True, True, True], [True, True, False, False]])
FUTURE = torch.ones(4, 4).triu(1).bool()


@pytest.fixture
def x():
    return randn(2, 4, 6)


@pytest.fixture
def encoder():
    return nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)


def test_gradients_flow(x):
    layer = nn.Linear(6, 2)
    assert_gradients_flow(layer, x)
    with pytest.raises(AssertionError, match="discrete-op"):
        assert_gradients_flow(lambda x: layer(x).argmax(-1).float().sum(), x)


def test_gradients_do_not_flow_when_there_is_nothing_to_watch():
    with pytest.raises(AssertionError):
        assert_gradients_flow(lambda: torch.arange(3))


def test_equivalent(x):
    assert_equivalent(lambda x: x.mean(1), lambda x: (x / 4).sum(1), x)
    with pytest.raises(AssertionError, match="g is 4 times f"):
        assert_equivalent(lambda x: x.mean(1), lambda x: x.sum(1), x)
    with pytest.raises(AssertionError, match="inconclusive"):
        assert_equivalent(torch.log, torch.log, x)


def test_gradients_correct(x):
    assert_gradients_correct(lambda x: x * x.detach(), x)
    with pytest.raises(AssertionError, match="not the derivative"):
        assert_gradients_correct(lambda x: x * x.detach(), x, strict=True)


def test_causal(x, encoder):
    assert_causal(lambda x: encoder(x, FUTURE), x)
    assert_causal(nn.LSTM(6, 3, batch_first=True), x)
    assert_causal(lambda x: x.log().cumsum(-1), x.abs(), axis=-1)
    assert_causal(lambda x: (x - x.max()).exp() / (x - x.max()).exp().cumsum(1), x)


@pytest.mark.parametrize(
    "leak",
    [
        lambda x: x.roll(-2, 1),
        lambda x: x + 1e-7 * x.roll(-2, 1),
        lambda x: x * x.roll(-2, 1).detach(),
        lambda x: x * (x.roll(-2, 1) > 0),
        lambda x: x + (x - x.detach()).roll(-2, 1),
    ],
)
def test_not_causal(x, leak):
    with pytest.raises(AssertionError, match="output 0 depends on input 2"):
        assert_causal(leak, x)


def test_causal_on_token_ids(encoder):
    embed, ids = nn.Embedding(9, 6), torch.randint(9, (2, 4))
    assert_causal(lambda ids: encoder(embed(ids), FUTURE), ids)
    with pytest.raises(AssertionError, match="output 0 depends on input 1"):
        assert_causal(lambda ids: encoder(embed(ids)), ids)


def test_batch_independent(x, encoder):
    assert_batch_independent(encoder, x)
    assert_batch_independent(nn.RReLU(), x)
    assert_batch_independent(nn.BatchNorm1d(4).eval(), x)
    for mixing in (nn.BatchNorm1d(4), nn.LSTM(6, 3), lambda x: x / x.std().item()):
        with pytest.raises(AssertionError, match=r"output \d depends on input \d"):
            assert_batch_independent(mixing, x)


@pytest.mark.parametrize("is_zeroed", [False, True])
def test_padding_ignored(x, encoder, is_zeroed):
    x = x * MASK[..., None] if is_zeroed else x
    assert_padding_ignored(lambda x: encoder(x, src_key_padding_mask=~MASK), x, MASK)
    for pooling in (lambda x: x.square().sum(1), lambda x: x.amax(1)):
        with pytest.raises(AssertionError, match=r"output \[1, 0\] depends on input \[1, 2\]"):
            assert_padding_ignored(pooling, x, MASK.long())


def test_padding_that_is_recognised_by_its_value(x):
    layer, embed = nn.Linear(6, 2), nn.Embedding(9, 3)
    padded, ids = x * MASK[..., None], torch.randint(1, 9, (2, 4)) * MASK
    assert_padding_ignored(lambda x: (layer(x) * x.any(-1, True)).sum(1), padded, MASK)
    assert_padding_ignored(lambda ids: (embed(ids) * (ids != 0)[..., None]).sum(1), ids, MASK)
    with pytest.raises(AssertionError, match="padding is not ignored"):
        assert_padding_ignored(lambda ids: embed(ids).sum(1), ids, MASK)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: assert_causal(lambda x: x.sum(1), x), "no output has that many"),
        (lambda x: assert_batch_independent(F.relu, x[:1]), "at least 2 positions"),
        (lambda x: assert_causal(lambda x: x * torch.nan, x), "non-finite everywhere"),
        (lambda x: assert_padding_ignored(F.relu, x, MASK.T), "is not how the shape of x"),
        (lambda x: assert_padding_ignored(F.relu, x, MASK | True), "both real positions and pad"),
        (lambda x: assert_padding_ignored(F.relu, x, MASK.sum(1)), r"expected True \(or 1\)"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(x, call, message):
    with pytest.raises(ValueError, match=message):
        call(x)
