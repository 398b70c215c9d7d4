import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradproof.nn import CharWordEmbedding, EmbeddingFusion, OneHotEmbedding, TimeDistributed

pytestmark = pytest.mark.usefixtures("methods")

LSTM_KEYS = [
    f"encoder.{name}_l0{direction}"
    for direction in ("", "_reverse")
    for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
]
# Name: how to build it, its arguments, its state_dict's keys, and what its repr must show.
LAYERS = {
    "TimeDistributed": (
        lambda **options: TimeDistributed(nn.Sequential(nn.Linear(2, 3)), **options),
        [torch.ones(1, 2, 2)],
        ["module.0.weight", "module.0.bias"],
        "Linear(in_features=2",
    ),
    "EmbeddingFusion": (
        lambda **options: EmbeddingFusion([2, 1], 3, **options),
        [torch.ones(1, 2, 2), torch.ones(1, 2, 1)],
        ["linear.weight", "linear.bias"],
        "in_dims=(2, 1), out_dim=3",
    ),
    "CharWordEmbedding": (
        lambda **options: CharWordEmbedding(5, 2, 4, **options),
        [torch.tensor([[1, 2], [3, 0]])],
        ["embedding.weight", *LSTM_KEYS],
        "5, 2, 4, padding_idx=0",
    ),
    "OneHotEmbedding": (
        lambda **options: OneHotEmbedding(3, 2, **options),
        [torch.eye(3)],
        ["weight"],
        "OneHotEmbedding(3, 2)",
    ),
}


@pytest.mark.parametrize(("build", "args", "keys", "text"), LAYERS.values(), ids=LAYERS)
def test_each_is_an_ordinary_module(build, args, keys, text):
    layer = build()
    assert list(layer.state_dict()) == keys
    assert text in repr(layer)

    saved = io.BytesIO()
    torch.save(layer, saved)
    saved.seek(0)
    reloaded = build()
    reloaded.load_state_dict(layer.state_dict())
    for twin in (reloaded, copy.deepcopy(layer), torch.load(saved, weights_only=False)):
        assert torch.equal(twin(*args), layer(*args))

    lazy = build(device="meta", dtype=torch.float64)
    assert {(p.device.type, p.dtype) for p in lazy.parameters()} == {("meta", torch.float64)}
    for parameter in lazy.to_empty(device="cpu").parameters():
        nn.init.constant_(parameter, torch.nan)
    lazy.reset_parameters()
    assert all(p.isfinite().all() and p.any() for p in lazy.parameters())


def test_reset_parameters_reaches_attention():
    layer = TimeDistributed(nn.TransformerEncoderLayer(4, 2, 4))
    for parameter in layer.parameters():
        nn.init.constant_(parameter, torch.nan)
    layer.reset_parameters()
    assert all(p.isfinite().all() for p in layer.parameters())


class Scale(nn.Module):
    def forward(self, x, by, shift=0.0):
        return x * by + shift, x.sum(-1)


def test_time_distributed_takes_several_inputs_and_returns_tuples():
    x, by, shift = torch.randn(2, 3, 4), torch.randn(2, 3, 1), torch.randn(4)
    mask = torch.tensor([[True, True, False], [True, False, False]])
    expected = (x * by + shift) * mask[..., None], x.sum(-1) * mask
    layer = TimeDistributed(Scale())
    assert_close(layer(x, by, shift=shift, mask=mask, pass_through=["shift"]), expected)
    assert_close(layer(by=by, x=x, shift=shift.expand(2, 3, 4), mask=mask), expected)
    assert_close(layer(x, by=2.0)[0], 2 * x)


@pytest.mark.parametrize(
    ("module", "x", "real"),
    [
        (nn.Embedding(4, 2), torch.tensor([[3, 0], [1, 2]]), [[True, False], [True, True]]),
        (nn.Linear(2, 2), torch.tensor([[0.0, -1.0], [0.0, 0.0]]), [True, False]),
        (
            nn.Sequential(nn.Flatten(), nn.Linear(4, 2)),
            torch.tensor([[[[0.0, 0.0], [1.0, -1.0]], [[0.0, 0.0], [0.0, 0.0]]]]),
            [[True, False]],
        ),
    ],
    ids=["ids", "no batch", "images"],
)
def test_what_time_distributed_takes_for_a_token(module, x, real):
    assert TimeDistributed(module)(x).any(-1).tolist() == real


def test_padding_stays_out_of_batch_statistics():
    norm = nn.BatchNorm1d(1, momentum=1.0)
    TimeDistributed(norm)(torch.tensor([[[2.0], [4.0], [0.0], [0.0]]]))
    assert norm.running_mean.item() == 3


def test_fusion_takes_a_list_too():
    fusion, parts = EmbeddingFusion([2, 1], 3, bias=False), [torch.randn(4, 2), torch.randn(4, 1)]
    assert_close(fusion(parts), torch.cat(parts, -1) @ fusion.linear.weight.T)


class MaxOverLetters(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(3, 4, 3, padding=1)

    def forward(self, letters):
        return self.convolution(letters.mT).amax(-1)


ENCODERS = {
    "default": lambda: None,
    "two-layer GRU": lambda: nn.GRU(3, 2, num_layers=2, bidirectional=True, batch_first=True),
    "one-way LSTM": lambda: nn.LSTM(3, 4),
    "convolution": MaxOverLetters,
}


@pytest.mark.parametrize("encoder", ENCODERS.values(), ids=ENCODERS)
def test_a_word_does_not_depend_on_its_batch_or_padding(encoder):
    layer = CharWordEmbedding(9, 3, 4, encoder=encoder())
    batch = layer(torch.tensor([[1, 2, 0, 0], [5, 6, 7, 8], [0, 0, 1, 2], [0] * 4, [3, 4, 0, 0]]))
    assert_close(batch[[0, 2]], layer(torch.tensor([1, 2])).expand(2, 4))
    assert_close(batch[4], layer(torch.tensor([3, 4])))
    assert batch.any(-1).tolist() == [True, True, True, False, True]


@pytest.mark.parametrize("encoder", ENCODERS.values(), ids=ENCODERS)
def test_a_batch_of_empty_words_gives_zero_gradients(encoder):
    layer = CharWordEmbedding(9, 3, 4, encoder=encoder())
    layer(torch.zeros(2, 5, dtype=torch.long)).sum().backward()
    assert all(torch.equal(p.grad, torch.zeros_like(p)) for p in layer.parameters())


def test_each_distinct_word_is_encoded_once():
    layer, seen = CharWordEmbedding(9, 3, 4, encoder=MaxOverLetters()), []
    layer.encoder.register_forward_pre_hook(lambda module, args: seen.append(args[0].shape[:2]))
    layer(torch.tensor([[1, 2], [3, 0], [1, 2], [2, 1], [0, 3]]))
    assert seen == [(2, 2), (1, 1)]


def test_the_default_encoder_trades_weights_with_a_plain_lstm():
    default = CharWordEmbedding(256, 5, 6)
    plain = CharWordEmbedding(256, 5, 6, encoder=nn.LSTM(5, 3, bidirectional=True))
    plain.load_state_dict(default.state_dict())
    text = torch.tensor([list(word.ljust(30, b"\0")) for word in (b"a", b"long" * 7, b"word")])
    assert_close(default(text.to(torch.uint8)), plain(text))


def test_an_odd_width_and_a_negative_padding_idx():
    vectors = CharWordEmbedding(9, 3, 5, padding_idx=-1)(torch.tensor([[0, 8], [8, 8]]))
    assert vectors.count_nonzero(-1).tolist() == [5, 0]


def test_without_a_padding_idx_every_id_is_a_character():
    layer, padded = (
        CharWordEmbedding(9, 3, 4, padding_idx=None),
        CharWordEmbedding(9, 3, 4, padding_idx=8),
    )
    padded.load_state_dict(layer.state_dict())
    chars = torch.tensor([[0, 0], [1, 0]])
    assert_close(layer(chars), padded(chars))
    layer(chars).sum().backward()
    assert layer.embedding.weight.grad[0].all()


def test_a_frozen_embedding_passes_gradient_to_one_hots():
    trained = nn.Embedding(3, 2)
    one_hots = torch.eye(3)[[2, 0]].requires_grad_()
    OneHotEmbedding.from_pretrained(trained.weight)(one_hots).sum().backward()
    assert_close(one_hots.grad, trained.weight.sum(1).expand(2, 3))
