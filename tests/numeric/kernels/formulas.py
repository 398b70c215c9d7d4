"""What the kernels compute: PyTorch's own version of each, and a backward derived by hand."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import randn

ROWS, WIDTH, EPSILON = 16, 64, 1e-6


@dataclass(frozen=True)
class Formula:
    """`backward(grad, *inputs)` gives a gradient for each floating-point input."""

    inputs: Callable
    reference: Callable
    backward: Callable


def rows():
    return randn(ROWS, WIDTH)


def gain():
    return 1 + 0.1 * randn(WIDTH)


def rms_norm(x, weight):
    return F.rms_norm(x, (WIDTH,), weight, EPSILON)


def rms_norm_backward(grad, x, weight):
    scale = (x.square().mean(-1, True) + EPSILON).rsqrt()
    normal, pull = x * scale, grad * weight
    return scale * (pull - normal * (pull * normal).mean(-1, True)), (grad * normal).sum(0)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, (WIDTH,), weight, bias, EPSILON)


def layer_norm_backward(grad, x, weight, bias):
    for_x, for_weight = rms_norm_backward(grad, x - x.mean(-1, True), weight)
    return for_x - for_x.mean(-1, True), for_weight, grad.sum(0)


def softmax_backward(grad, x):
    p = x.softmax(-1)
    return (p * (grad - (grad * p).sum(-1, True)),)


def log_softmax_backward(grad, x):
    return (grad - x.softmax(-1) * grad.sum(-1, True),)


def scores(q, k):
    future = torch.ones(ROWS, ROWS, dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(future, -torch.inf)


def attention(q, k, v):
    return scores(q, k).softmax(-1) @ v


def attention_backward(grad, q, k, v):
    pull = softmax_backward(grad @ v.mT, scores(q, k))[0] / q.shape[-1] ** 0.5
    return pull @ k, pull.mT @ q, scores(q, k).softmax(-1).mT @ grad


def logits_and_labels():
    return 2 * rows(), torch.randint(WIDTH, (ROWS,))


def cross_entropy(x, labels):
    return F.cross_entropy(x, labels, reduction="none")


def cross_entropy_backward(grad, x, labels):
    return (grad[..., None] * (x.softmax(-1) - F.one_hot(labels, WIDTH)),)


def linear_cross_entropy(x, weight, labels):
    return F.cross_entropy(x @ weight.T, labels)


def linear_cross_entropy_backward(grad, x, weight, labels):
    (pull,) = cross_entropy_backward(grad / ROWS, x @ weight.T, labels)
    return pull @ weight, pull.T @ x


def gated(activation, slope):
    return Formula(
        lambda: (rows(), rows()),
        lambda gate, up: activation(gate) * up,
        lambda grad, gate, up: (grad * up * slope(gate), grad * activation(gate)),
    )


def angles():
    return torch.arange(ROWS)[:, None] * 1e-4 ** (torch.arange(WIDTH // 2) / (WIDTH // 2))


COS, SIN = angles().cos(), angles().sin()


def rotary(x, sign=1):
    a, b = x.chunk(2, -1)
    return torch.cat([a * COS - sign * b * SIN, b * COS + sign * a * SIN], -1).to(x.dtype)


RMS_NORM = Formula(lambda: (rows(), gain()), rms_norm, rms_norm_backward)
LAYER_NORM = Formula(lambda: (rows(), gain(), gain() - 1), layer_norm, layer_norm_backward)
SOFTMAX = Formula(lambda: (rows(),), lambda x: x.softmax(-1), softmax_backward)
LOG_SOFTMAX = Formula(lambda: (rows(),), lambda x: x.log_softmax(-1), log_softmax_backward)
ATTENTION = Formula(lambda: randn(3, 1, 2, ROWS, 16).unbind(), attention, attention_backward)
CROSS_ENTROPY = Formula(logits_and_labels, cross_entropy, cross_entropy_backward)
LINEAR_CROSS_ENTROPY = Formula(
    lambda: (randn(ROWS, 16), randn(WIDTH, 16) / 4, logits_and_labels()[1]),
    linear_cross_entropy,
    linear_cross_entropy_backward,
)
SWIGLU = gated(F.silu, lambda x: x.sigmoid() * (1 + x * (1 - x.sigmoid())))
GEGLU = gated(F.gelu, lambda x: torch.special.ndtr(x) + x * (-x * x / 2).exp() / 2.5066282746)
REGLU = gated(F.relu, lambda x: x > 0)
ROTARY = Formula(lambda: (rows(),), rotary, lambda grad, x: (rotary(grad, -1),))
