"""Kernels for Triton's interpreter. Like most, they take any dtype and compute in float32."""

import os

import torch
from numeric.kernels.formulas import COS, ROWS, SIN, WIDTH

os.environ["TRITON_INTERPRET"] = "1"

import triton  # noqa: E402
import triton.language as tl  # noqa: E402


@triton.jit
def _layer_norm(X, W, B, G, Y, DX, DW, DB, M: tl.constexpr, N: tl.constexpr, BACK: tl.constexpr):
    column = tl.arange(0, N)
    at = tl.arange(0, M)[:, None] * N + column[None, :]
    x, w = tl.load(X + at).to(tl.float32), tl.load(W + column).to(tl.float32)[None, :]
    x -= tl.sum(x, 1)[:, None] / N
    scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / N + 1e-6)
    x *= scale
    if BACK:
        g = tl.load(G + at).to(tl.float32)
        pull = g * w
        along = x * tl.sum(pull * x, 1)[:, None] + tl.sum(pull, 1)[:, None]
        tl.store(DX + at, scale * (pull - along / N))
        tl.store(DW + column, tl.sum(g * x, 0))
        tl.store(DB + column, tl.sum(g, 0))
    else:
        tl.store(Y + at, x * w + tl.load(B + column).to(tl.float32)[None, :])


@triton.jit
def _cross_entropy(X, LABELS, G, OUT, M: tl.constexpr, N: tl.constexpr, BACK: tl.constexpr):
    row, column = tl.arange(0, M), tl.arange(0, N)[None, :]
    at = row[:, None] * N + column
    x = tl.load(X + at).to(tl.float32)
    x -= tl.max(x, 1)[:, None]
    log_p = x - tl.log(tl.sum(tl.exp(x), 1))[:, None]
    hot = (column == tl.load(LABELS + row)[:, None]).to(tl.float32)
    if BACK:
        tl.store(OUT + at, tl.load(G + row).to(tl.float32)[:, None] * (tl.exp(log_p) - hot))
    else:
        tl.store(OUT + row, -tl.sum(log_p * hot, 1))


@triton.jit
def _rotary(X, C, S, Y, sign, M: tl.constexpr, HALF: tl.constexpr):
    row, column = tl.arange(0, M)[:, None], tl.arange(0, HALF)[None, :]
    at = row * 2 * HALF + column
    cos, sin = tl.load(C + row * HALF + column), sign * tl.load(S + row * HALF + column)
    a, b = tl.load(X + at).to(tl.float32), tl.load(X + at + HALF).to(tl.float32)
    tl.store(Y + at, a * cos - b * sin)
    tl.store(Y + at + HALF, b * cos + a * sin)


def _blank(tensor):
    return torch.empty(tensor.shape, dtype=torch.float32)


def layer_norm(x, weight, bias):
    y = _blank(x)
    _layer_norm[(1,)](x, weight, bias, None, y, None, None, None, ROWS, WIDTH, False)
    return y


def layer_norm_backward(grad, x, weight, bias):
    found = _blank(x), _blank(weight), _blank(bias)
    _layer_norm[(1,)](x, weight, None, grad, None, *found, ROWS, WIDTH, True)
    return found


def cross_entropy(x, labels):
    loss = _blank(labels)
    _cross_entropy[(1,)](x, labels, None, loss, ROWS, WIDTH, False)
    return loss


def cross_entropy_backward(grad, x, labels):
    for_x = _blank(x)
    _cross_entropy[(1,)](x, labels, grad, for_x, ROWS, WIDTH, True)
    return (for_x,)


def rotary(x, sign=1.0):
    y = _blank(x)
    _rotary[(1,)](x, COS, SIN, y, sign, ROWS, WIDTH // 2)
    return y


def rotary_backward(grad, x):
    return (rotary(grad, -1.0),)
