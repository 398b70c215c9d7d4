"""Functions whose gradient is known to be right. Each case returns `(fn, *inputs)`."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

CORRECT = {}


def correct(case):
    CORRECT[case.__name__] = case
    return case


def custom(forward, backward):
    """A `Function` from an elementwise function and what it claims as its derivative."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * backward(*ctx.saved_tensors)

    return Custom.apply


def mlp(*middle, width=8):
    return nn.Sequential(nn.Linear(4, width), *middle, nn.Linear(width, 3))


@correct
def batch_norm_and_dropout():
    return mlp(nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout()), randn(6, 4)


@correct
def bfloat16_module():
    return mlp(nn.LayerNorm(8), nn.GELU(), nn.Dropout()).bfloat16(), randn(6, 4).bfloat16()


@correct
def convolutions_and_pooling():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Dropout2d(0.2), nn.Conv2d(4, 2, 3)), randn(3, 2, 12, 12)


@correct
def packed_lstm():
    lstm = nn.LSTM(3, 4, num_layers=2, dropout=0.3, bidirectional=True)
    return (lambda x: lstm(nn.utils.rnn.pack_padded_sequence(x, [5, 3]))), randn(5, 2, 3)


@correct
def transformer_with_padding():
    embed, layer = nn.Embedding(9, 8, padding_idx=0), nn.TransformerEncoderLayer(8, 2, 16)
    ids = torch.tensor([[3, 4], [5, 0], [1, 0]])
    return (lambda ids: layer(embed(ids), src_key_padding_mask=ids.T == 0)), ids


@correct
def embedding_with_max_norm_and_sparse_gradient():
    return nn.Embedding(6, 5, max_norm=1.0, sparse=True), torch.tensor([1, 4, 4])


@correct
def relu_at_zero():
    return torch.relu, torch.tensor([0.0, 0.0, 1.0, -1.0])


@correct
def relu_a_hair_from_zero():
    return torch.relu, torch.tensor([1e-12, -1e-9, 1e-7, 1.0, -1.0, 0.5, 2.0])


@correct
def network_on_zeros():
    model = mlp(nn.ReLU())
    nn.init.zeros_(model[0].bias)
    return model, torch.zeros(3, 4)


@correct
def ties():
    return (lambda x: (x.max(), x.median(), x.sort().values, x.clamp(max=1))), torch.ones(5)


@correct
def floor_at_integers():
    return (lambda x: x.floor() * x), torch.arange(4.0)


@correct
def zero_rows_as_padding():
    layer, x = nn.Linear(3, 2), randn(4, 3)
    x[1] = 0
    return (lambda x: layer(x) * (x != 0).any(1, True)), x


@correct
def labels_as_floats():
    return (lambda x, y: F.cross_entropy(x, y.long())), randn(4, 3), torch.tensor([0.0, 2, 1, 2])


@correct
def targets_on_the_edge_of_their_range():
    return F.binary_cross_entropy, torch.rand(6), torch.tensor([0.0, 1, 1, 0, 1, 0])


@correct
def class_weights_as_an_input():
    return F.cross_entropy, randn(4, 3), torch.tensor([0, 2, 1, 2]), torch.rand(3)


@correct
def logarithm_over_many_scales():
    return torch.log, torch.logspace(-12, 6, 10)


@correct
def tiny_input_added_to_one():
    return (lambda x: (1 + x).log()), 1e-20 * randn(5)


@correct
def fast_oscillation():
    return (lambda x: (3000 * x).sin()), randn(9)


@correct
def large_offset():
    return (lambda x: (x.sin() + 1e6).sum()), randn(9)


@correct
def gradient_that_is_zero():
    return (lambda x: x.softmax(0).sum()), randn(9)


@correct
def saturated_softmax():
    return F.cross_entropy, 45 * torch.eye(3) + randn(3, 3), torch.arange(3)


@correct
def fine_quantization():
    return (lambda x: x.round(decimals=3)), randn(30)


@correct
def masked_log_probabilities():
    mask = torch.tensor([False, True, False, False])
    return (lambda x: x.masked_fill(mask, -math.inf).log_softmax(-1)), randn(3, 4)


@correct
def huge_additive_mask():
    return (lambda x: x + torch.full((4, 4), -1e30).triu(1)), randn(4, 4)


@correct
def vector_quantization():
    encoder, codes, decoder = nn.Linear(4, 3), nn.Embedding(5, 3), nn.Linear(3, 4)

    def loss(x):
        z = encoder(x)
        q = codes(torch.cdist(z, codes.weight).argmin(1))
        commitment = F.mse_loss(q, z.detach()) + 0.25 * F.mse_loss(z, q.detach())
        return F.mse_loss(decoder(z + (q - z).detach()), x) + commitment

    return loss, randn(8, 4)


@correct
def q_learning():
    q, log = mlp(nn.ReLU()), []

    def loss(state, action, reward, following):
        with torch.no_grad():
            target = q(following).amax(1).mul_(0.99).add_(reward)
        log.append(target.mean().item())
        return F.smooth_l1_loss(q(state).gather(1, action)[:, 0], target)

    return loss, randn(6, 4), torch.randint(3, (6, 1)), randn(6), randn(6, 4)


@correct
def teacher_in_inference_mode():
    model = mlp(nn.Tanh())

    def loss(x):
        with torch.inference_mode():
            target = model(x.flip(0))
        return F.mse_loss(model(x), target.clone())

    return loss, randn(5, 4)


@correct
def weights_clipped_under_no_grad():
    layer = nn.Linear(4, 3)

    def clipped(x):
        with torch.no_grad():
            layer.weight.clamp_(-0.2, 0.2)
            layer.weight[0].zero_()
        return layer(x)

    return clipped, randn(5, 4)


@correct
def critic_frozen_for_the_call():
    actor, critic = nn.Linear(4, 4), mlp(nn.Tanh())

    def loss(x):
        critic.requires_grad_(False)
        value = critic(actor(x)).mean()
        critic.requires_grad_(True)
        return value

    return loss, randn(5, 4)


@correct
def spectral_and_weight_norm():
    norms = nn.utils.parametrizations
    layers = norms.spectral_norm(nn.Linear(4, 4)), nn.utils.spectral_norm(nn.Linear(4, 4))
    return nn.Sequential(*layers, norms.weight_norm(nn.Linear(4, 2))), randn(3, 4)


@correct
def hard_gumbel_softmax():
    return (lambda x: F.gumbel_softmax(x, hard=True) * x), randn(4, 5)


@correct
def noise_of_every_kind():
    def noisy(x):
        noise = torch.rand(4) + torch.empty(4).exponential_() + np.random.rand()
        return F.rrelu(x * noise, training=True)[torch.randperm(4)] * torch.bernoulli(x.sigmoid())

    return noisy, randn(4)


@correct
def gradient_penalty():
    critic = mlp(nn.Tanh())

    def penalty(x):
        (slope,) = torch.autograd.grad(critic(x.requires_grad_()).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    return penalty, randn(5, 4)


@correct
def function_transforms():
    model = mlp(nn.Tanh())
    return torch.vmap(torch.func.jacrev(lambda x: model(x) * x.sum().detach())), randn(3, 4)


@correct
def checkpoints_with_a_stop_inside():
    model = mlp(nn.Dropout(), nn.Tanh())

    def block(x):
        return model(x / x.norm().detach())

    return (lambda x: [checkpoint(block, x, use_reentrant=r) for r in (True, False)]), randn(5, 4)


@correct
def custom_function_through_numpy():
    return custom(lambda x: torch.from_numpy(np.sin(x.detach().numpy())), torch.cos), randn(9)


@correct
def custom_backward_with_a_rounded_constant():
    return custom(lambda x: x * math.sqrt(2), lambda x: 1.414214), randn(9)


@correct
def shift_that_cancels():
    return (lambda x: (x - x.max().item()).softmax(0)), randn(9)


@correct
def symmetric_matrix():
    a = randn(4, 4)
    return (lambda a: (torch.linalg.cholesky(a), torch.linalg.eigvalsh(a))), a @ a.T + torch.eye(4)


@correct
def complex_numbers():
    return (lambda x, z: torch.fft.fft(x) * z.conj()), randn(6), randn(6, dtype=torch.complex64)


@correct
def input_changed_in_place():
    return (lambda x: x.mul_(2).sin()), randn(5)


@correct
def distribution_as_the_output():
    layer = nn.Linear(4, 2)
    return (lambda x: torch.distributions.Normal(layer(x), layer(x).exp())), randn(3, 4)


@correct
def logged_number_in_the_output():
    return (lambda x: {"loss": x.square().sum(), "logged": x.sum().item()}), randn(5)


@correct
def sparse_adjacency():
    adjacency, layer = (randn(5, 5).relu()).to_sparse(), nn.Linear(4, 2)
    return (lambda x: torch.sparse.mm(adjacency, layer(x))), randn(5, 4)
