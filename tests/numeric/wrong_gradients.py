"""Functions whose gradient is wrong. A comment marks the line to blame."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numeric.known_gradients import custom, mlp
from torch import nn, randn

WRONG = {}


def wrong(case):
    WRONG[case.__name__] = case
    return case


@wrong
def off_by_a_thousandth():
    sine = custom(torch.sin, lambda x: 1.001 * x.cos())
    return (lambda x: sine(x)), randn(9)  # blame


@wrong
def off_by_a_thousandth_in_bfloat16():
    sine, model = custom(torch.sin, lambda x: 1.001 * x.cos()), mlp(nn.ReLU()).bfloat16()
    return (lambda x: model(sine(x))), randn(5, 4).bfloat16()  # blame


@wrong
def off_by_a_thousandth_in_one_element_of_many():
    factor = torch.ones(100_000)
    factor[777] = 1.001
    double = custom(lambda x: 2 * x, lambda x: 2 * factor)
    return (lambda x: double(x)), randn(100_000)  # blame


@wrong
def off_by_a_thousandth_in_a_faint_parameter():
    model, gain = mlp(nn.Tanh()), nn.Parameter(randn(3))
    sine = custom(torch.sin, lambda x: 1.001 * x.cos())
    return (lambda x: model(x) + 1e-5 * sine(gain)), randn(5, 4)  # blame


@wrong
def off_by_a_thousandth_in_a_faint_output():
    sine = custom(torch.sin, lambda x: 1.001 * x.cos())
    return (lambda x: (1e5 * x.exp(), sine(x))), randn(9)  # blame


@wrong
def off_by_a_thousandth_beside_kinks():
    relu = custom(torch.relu, lambda x: 1.001 * (x > 0))
    return (lambda x: relu(x)), torch.tensor([0.0, 0.0, 1.0, -1.0, 2.5])  # blame


@wrong
def off_by_a_thousandth_beside_labels():
    sine, labels = custom(torch.sin, lambda x: 1.001 * x.cos()), torch.tensor([0.0, 1, 1, 0])
    return (lambda x, y: sine(x)[y == 1]), randn(4), labels  # blame


@wrong
def wrong_only_for_negative_inputs():
    elu = custom(F.elu, lambda x: torch.where(x > 0, 1, F.elu(x)))
    return (lambda x: elu(x)), torch.tensor([0.3, 1.2, -0.7, 2.1])  # blame


@wrong
def loss_that_ignores_the_incoming_gradient():
    class SumOfSquares(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.square().sum()

        @staticmethod
        def backward(ctx, grad):
            return 2 * ctx.saved_tensors[0]

    return (lambda x: SumOfSquares.apply(x)), randn(5)  # blame


@wrong
def wrong_only_at_zero():
    def guarded(x):
        return torch.where(x == 0, 0, x.sin())

    return guarded, torch.tensor([0.0, 0.7, -1.2])


@wrong
def scale_through_item():
    model = mlp(nn.Tanh())

    def scaled(x):
        y = model(x)
        scale = y.std().item()  # blame
        return (y / scale).exp()

    return scaled, randn(5, 4)


@wrong
def through_math():
    temperature = nn.Parameter(torch.tensor(0.3))
    return (lambda x: x * math.exp(temperature)), randn(5)  # blame


@wrong
def through_numpy():
    def smoothed(x):
        array = x.detach().cpu().numpy()  # blame
        return x + torch.from_numpy(np.tanh(array))

    return smoothed, randn(5)


@wrong
def through_numpy_in_float32():
    def smoothed(x):
        array = x.detach().numpy().astype(np.float32)  # blame
        return x + torch.from_numpy(np.tanh(array))

    return smoothed, 1 + torch.rand(3)


@wrong
def through_data():
    def fn(x):
        y = x.sin()
        z = y.data * x  # blame
        return z.exp()

    return fn, randn(5)


@wrong
def through_a_constructor():
    def total(x):
        terms = x.square().sum(), x.sin().sum()
        return torch.tensor(terms).sum()  # blame

    return total, randn(5)


@wrong
def rewrapped_as_a_parameter():
    return (lambda x: nn.Parameter(x.sin()) * x), randn(5)  # blame


@wrong
def written_through_data():
    def fn(x):
        y = x.cos()
        y.data.mul_(2)  # blame
        return y.sin()

    return fn, randn(5)


@wrong
def rows_written_through_data():
    layer = nn.Linear(4, 4)

    def fn(x):
        y = x.clone()
        y.data[1] = layer(y[1])  # blame
        return y.tanh()

    return fn, randn(3, 4)


@wrong
def hook_that_scales():
    def fn(x):
        y = x.sin()
        y.register_hook(lambda grad: grad / 2)  # blame
        return y.exp()

    return fn, randn(5)


@wrong
def hook_on_a_parameter():
    layer = nn.Linear(4, 2)
    layer.bias.register_hook(lambda grad: grad * 1.001)
    return layer, randn(3, 4)


@wrong
def penalty_without_create_graph():
    critic = mlp(nn.Tanh())

    def loss(x):
        score = critic(x).sum()
        (slope,) = torch.autograd.grad(score, x, retain_graph=True)  # blame
        return score + slope.square().sum()

    return loss, randn(5, 4)


@wrong
def sampled_without_reparameterization():
    return (lambda mean: torch.normal(mean, 1.0).square()), randn(5)  # blame


@wrong
def nan_from_the_branch_not_taken():
    def fn(x):
        root = x.sqrt()  # blame
        return torch.where(x > 0, root, 0)

    return fn, torch.tensor([-1.3, 0.7, 2.1])


@wrong
def nan_only_in_float32():
    def softplus(x):
        return torch.where(x > 20, x, x.exp().log1p())  # blame

    return softplus, torch.tensor([0.3, 100.7])


@wrong
def bug_beside_a_deliberate_stop():
    def fn(x):
        rounded = x + (x.round() - x).detach()
        return rounded * float(x.sum())  # blame

    return fn, 3 * randn(5)
