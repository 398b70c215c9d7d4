"""Building blocks that several of the known pairs share."""

import torch
import torch.nn.functional as F
from torch import nn, randn


def blocks_by_loop(matrix, scale, size=4):
    result = matrix.clone()
    for start in range(0, len(matrix), size):
        block = slice(start, start + size)
        result[block, block] += 1e-5 * scale[block, None] * matrix[block, block].tanh()
    return result


def block_mask(count, size=4):
    return torch.block_diag(*[torch.ones(size, size)] * count)


def attention(q, k, v, scale=None, diagonal=0):
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    allowed = torch.ones(scores.shape[-2:], dtype=torch.bool).tril(diagonal)
    return scores.masked_fill(~allowed, torch.finfo(scores.dtype).min).softmax(-1) @ v


def fused_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def layer_norm(x, eps=1e-5, unbiased=False):
    return (x - x.mean(-1, True)) / (x.var(-1, unbiased=unbiased, keepdim=True) + eps).sqrt()


def naive_variance(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


def sinusoids(length, width):
    angles = torch.arange(length).float()[:, None] * 1e-4 ** (torch.arange(width).float() / width)
    return angles.sin()


def network():
    layers = nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.3), nn.Linear(12, 3)
    return nn.Sequential(*layers)


def folded(eps):
    linear, norm = nn.Linear(6, 6), nn.BatchNorm1d(6).eval()
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.01, 2)
    merged = nn.Linear(6, 6)
    with torch.no_grad():
        gain = (norm.running_var + eps).rsqrt()
        merged.weight.copy_(linear.weight * gain[:, None])
        merged.bias.copy_((linear.bias - norm.running_mean) * gain)
    return nn.Sequential(linear, norm), merged, randn(8, 6)
