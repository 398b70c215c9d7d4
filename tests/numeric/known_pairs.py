"""Pairs of functions whose truth is known by algebra. Each case returns `(f, g, *inputs)`."""

import copy
import math

import numpy as np
import torch
import torch.nn.functional as F
from numeric.pair_parts import (
    attention,
    block_mask,
    blocks_by_loop,
    folded,
    fused_attention,
    layer_norm,
    naive_variance,
    network,
    sinusoids,
)
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

SAME, DIFFERENT = {}, {}


def same(case):
    SAME[case.__name__] = case
    return case


def different(case):
    DIFFERENT[case.__name__] = case
    return case


@same
def loop_and_mask():
    def masked(matrix, scale):
        return matrix + block_mask(4) * (1e-5 * scale[:, None]) * matrix.tanh()

    return blocks_by_loop, masked, randn(16, 16), torch.rand(16)


@different
def loop_and_mask_with_broadcasting_bug():
    def masked(matrix, scale):
        return matrix + block_mask(4) * (1e-5 * scale) * matrix.tanh()

    return blocks_by_loop, masked, randn(16, 16), torch.rand(16)


@same
def cancellation():
    return (lambda x: x), (lambda x: (x + 1e5) - 1e5), randn(50)


@same
def two_variances():
    return (lambda x: x.var(-1, unbiased=False)), naive_variance, 300 + randn(4, 50)


@different
def two_variances_one_unbiased():
    return (lambda x: x.var(-1)), naive_variance, 300 + randn(4, 2000)


@same
def order_of_summation():
    return torch.sum, (lambda x: sum(x.flip(0).view(20, -1).sum(1))), randn(4000)


@same
def association_of_products():
    return (lambda a, b, c: a @ b @ c), (lambda a, b, c: a @ (b @ c)), *randn(3, 30, 30)


@same
def distances_by_expansion():
    def expanded(x):
        squares = (x * x).sum(1)
        return (squares[:, None] + squares[None] - 2 * x @ x.T).clamp(min=0).sqrt().detach()

    return (lambda x: (x[:, None] - x[None]).norm(dim=-1).detach()), expanded, randn(8, 5)


@same
def inverse_and_solve():
    hilbert = 1 / (torch.arange(5.0)[:, None] + torch.arange(5.0) + 1)
    return (lambda a, b: a.inverse() @ b), torch.linalg.solve, hilbert, randn(5)


@same
def fused_and_manual_attention():
    return fused_attention, attention, *randn(3, 2, 2, 6, 8)


@different
def attention_that_peeks():
    return fused_attention, (lambda *qkv: attention(*qkv, diagonal=1)), *randn(3, 2, 2, 6, 8)


@different
def attention_with_a_truncated_scale():
    return fused_attention, (lambda *qkv: attention(*qkv, scale=0.3535534)), *randn(3, 2, 2, 6, 8)


@same
def attention_in_bfloat16():
    return fused_attention, attention, *randn(3, 2, 2, 6, 8).bfloat16()


@same
def manual_layer_norm():
    return nn.LayerNorm(16, elementwise_affine=False), layer_norm, randn(4, 16)


@different
def layer_norm_with_another_epsilon():
    return layer_norm, (lambda x: layer_norm(x, eps=1e-6)), 10 * randn(4, 16)


@different
def unbiased_layer_norm_in_bfloat16():
    return layer_norm, (lambda x: layer_norm(x, unbiased=True)), randn(4, 512).bfloat16()


@same
def rms_norm_with_its_default_epsilon():
    def manual(x):
        return x * (x.square().mean(-1, True) + torch.finfo(torch.float32).eps).rsqrt()

    return nn.RMSNorm(8), manual, randn(3, 8)


@same
def clamp_at_the_dtypes_epsilon():
    def by_finfo(x):
        return x.clamp(min=torch.finfo(x.dtype).eps).log()

    return by_finfo, (lambda x: x.clamp(min=2.0**-23).log()), randn(12)


@same
def upcast_inside_a_bfloat16_function():
    def upcast(x):
        return x.float().softmax(-1).to(torch.bfloat16)

    return upcast, (lambda x: x.exp() / x.exp().sum(-1, True)), randn(4, 20).bfloat16()


@same
def hard_coded_dtypes():
    def by_loop(x):
        total = torch.zeros(5, dtype=torch.float32)
        for row in x.type("torch.FloatTensor"):
            total += row * torch.tensor(0.1, dtype=torch.float32)
        return total

    return by_loop, (lambda x: 0.1 * x.sum(0)), randn(9, 5)


@same
def autocast_and_full_precision():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))

    def mixed(x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float()

    return model, mixed, randn(5, 8)


@same
def checkpointed_with_dropout():
    model = network()
    return model, (lambda x: checkpoint(model, x, use_reentrant=False)), randn(10, 6)


@same
def reentrant_checkpoint():
    model = network()
    return model, (lambda x: checkpoint(model, x, use_reentrant=True)), randn(10, 6)


@same
def copied_model():
    model = network()
    return model, copy.deepcopy(model), randn(10, 6)


@different
def copied_model_with_one_weight_changed():
    model = network()
    other = copy.deepcopy(model)
    other[4].bias.data[1] += 1e-5
    return model, other, randn(10, 6)


@different
def two_dropout_rates():
    return nn.Dropout(0.1), nn.Dropout(0.2), randn(100)


@same
def reparameterization():
    def by_distribution(mean, log_var):
        return torch.distributions.Normal(mean, log_var.exp().sqrt()).rsample()

    return by_distribution, (lambda m, v: m + (v / 2).exp() * torch.randn_like(m)), *randn(2, 9)


@different
def sample_without_a_gradient():
    return torch.normal, (lambda m, s: m + s * torch.randn_like(m)), randn(9), torch.rand(9)


@same
def batch_norm_folded_beforehand():
    return folded(eps=1e-5)


@different
def batch_norm_folded_with_another_epsilon():
    return folded(eps=1e-3)


@same
def lora_merged_beforehand():
    weight, a, b = randn(8, 8), randn(2, 8), randn(8, 2)
    merged = weight + b @ a
    return (lambda x: x @ weight.T + x @ a.T @ b.T), (lambda x: x @ merged.T), randn(5, 8)


@same
def table_computed_beforehand():
    table = sinusoids(200, 8)
    return (lambda x: x + table), (lambda x: x + sinusoids(200, 8)), randn(200, 8)


@same
def table_from_numpy():
    def with_numpy(x):
        return x * torch.from_numpy(np.linspace(0, 1, 7, dtype=np.float32))

    return with_numpy, (lambda x: x * torch.linspace(0, 1, 7)), randn(3, 7)


@same
def inverse_of_a_stored_rotation():
    rotation = torch.linalg.qr(randn(5, 5)).Q
    return (lambda x: rotation.inverse() @ x), (lambda x: rotation.T @ x), randn(5, 3)


@same
def lstm_and_its_cell():
    lstm, cell = nn.LSTM(4, 5), nn.LSTMCell(4, 5)
    for name, parameter in lstm.named_parameters():
        setattr(cell, name.removesuffix("_l0"), parameter)

    def unrolled(x):
        state, outputs = None, []
        for step in x:
            state = cell(step, state)
            outputs.append(state[0])
        return torch.stack(outputs)

    return (lambda x: lstm(x)[0]), unrolled, randn(7, 2, 4)


@same
def convolution_by_fft():
    def by_fft(x, kernel):
        return torch.fft.irfft(torch.fft.rfft(x, 36) * torch.fft.rfft(kernel, 36), 36)

    def direct(x, kernel):
        return F.conv1d(x[None], kernel.flip(0)[None, None], padding=4)[0]

    return direct, by_fft, randn(32), randn(5)


@same
def vmap_and_loop():
    layer = nn.Linear(4, 3)
    return torch.vmap(layer), (lambda x: torch.stack([layer(row) for row in x])), randn(5, 4)


@same
def mask_by_product_and_by_fill():
    mask = (torch.arange(12).view(3, 4) % 3 > 0).float()
    return torch.mul, (lambda x, mask: x.masked_fill(mask == 0, 0)), randn(3, 4), mask


@same
def cross_entropy_by_hand():
    def by_hand(logits, labels):
        return (logits.logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]).mean()

    return F.cross_entropy, by_hand, randn(6, 5), torch.randint(5, (6,))


@same
def nested_inputs_and_outputs():
    def f(batch):
        return {"sum": batch["a"] + batch["b"][0], "rest": (batch["a"] / 3, None, "tag")}

    def g(batch):
        return {"rest": [batch["a"] * (1 / 3), None, "tag"], "sum": batch["b"][0] + batch["a"]}

    return f, g, {"a": randn(5), "b": [randn(5)]}


@same
def result_that_should_be_zero():
    return (lambda x: x.softmax(0).sum() - 1), (lambda x: 0 * x.sum()), randn(9)


@same
def already_float64():
    return (lambda x: x.var(-1, unbiased=False)), naive_variance, 1e3 + randn(4, 50).double()


@different
def already_float64_with_a_bug():
    return torch.sin, (lambda x: x.sin() * (1 + 1e-11)), randn(9).double()


@different
def offset_below_float32s_resolution():
    return (lambda x: x), (lambda x: x + 1e-10), 1 + torch.rand(9)


@different
def bug_beside_a_huge_element():
    bump = torch.tensor([0, 1e-7, 0, 0])
    return (lambda x: x / 3), (lambda x: x * (1 / 3) + bump), torch.tensor([1e15, 1.1, 2.3, 0.7])


@different
def bug_under_heavy_cancellation():
    return (lambda x: x), (lambda x: (x * 1.000001 + 1e5) - 1e5), randn(50)


@different
def gelu_and_its_approximation():
    return F.gelu, (lambda x: F.gelu(x, approximate="tanh")), randn(20)


@different
def truncated_pi():
    return (lambda x: (x * math.pi).sin()), (lambda x: (x * 3.1415927).sin()), randn(20)


@different
def column_minus_vector():
    layer = nn.Linear(3, 1)

    def flawed(x, y):
        return (layer(x) - y).square().mean()

    return (lambda x, y: F.mse_loss(layer(x)[:, 0], y)), flawed, randn(6, 3), randn(6)


@different
def detached_norm():
    return (lambda x: x / x.norm()), (lambda x: x / x.norm().detach()), randn(9)


@different
def parameter_read_through_data():
    layer = nn.Linear(4, 4)
    return layer, (lambda x: F.linear(x, layer.weight, layer.bias.data)), randn(3, 4)


@different
def padding_test_drops_negative_rows():
    x = randn(6, 3)
    x[2], x[4] = 0, -x[4].abs()

    def keeping(is_real):
        return lambda x: (x + 1) * is_real(x)[:, None]

    return keeping(lambda x: (x != 0).any(1)), keeping(lambda x: x.amax(1) > 0), x


@different
def repeated_indices_overwrite():
    index = torch.tensor([0, 1, 1, 2])

    def overwriting(x):
        total = torch.zeros(3)
        total[index] += x
        return total

    return (lambda x: torch.zeros(3).index_add(0, index, x)), overwriting, randn(4)
