"""Twenty kernels that can't be trusted with float64, each with room to plant an error in."""

import functools
import pathlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numeric.kernels import formulas
from numeric.kernels.formulas import EPSILON, ROWS, Formula


@dataclass(frozen=True)
class Kernel:
    """`build(gains)` gives the function. It multiplies its output by the first of the gains, and
    the gradient of its first input by the second, before it rounds them to the inputs' dtype."""

    formula: Formula
    build: Callable

    def inputs(self, dtype):
        made = self.formula.inputs()
        return [t.to(dtype).requires_grad_() if t.is_floating_point() else t for t in made]

    def planted(self, inputs, error=0.0, kind="factor", *, in_forward=False):
        with torch.no_grad():
            results = [self.formula.reference(*inputs), inputs[0]]
        gains = [torch.ones(result.shape) for result in results]
        gains[not in_forward] += error * ERRORS[kind](results[not in_forward].shape)
        return self.build(gains)


def _in_one_eighth(shape):
    is_hit = torch.arange(shape.numel()).view(shape) >= shape.numel() * 7 // 8
    return is_hit / is_hit.float().mean().sqrt()


# Relative errors whose root mean square is 1.
ERRORS = {
    "factor": torch.ones,
    "scattered": lambda shape: torch.randn(shape).sign(),
    "last rows": _in_one_eighth,
}


def _scaled(gradients, gain, inputs):
    first, *rest = gradients
    found = [gradient.to(inputs[0].dtype) for gradient in (first * gain, *rest)]
    return (*found, *[None] * (len(inputs) - len(found)))


def as_function(forward, backward, gains):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return (forward(*inputs) * gains[0]).to(inputs[0].dtype)

        @staticmethod
        def backward(ctx, grad):
            inputs = ctx.saved_tensors
            return _scaled(backward(grad.contiguous(), *inputs), gains[1], inputs)

    return Fused.apply


def in_float32(function):
    return lambda *args: function(*(a.float() if a.is_floating_point() else a for a in args))


@functools.cache
def _extension():
    from torch.utils.cpp_extension import load

    return load("gradproof_test_kernels", [str(pathlib.Path(__file__).with_name("extension.cpp"))])


def cpp(formula, name):
    def build(gains):
        both = (getattr(_extension(), each) for each in (name, f"{name}_backward"))
        return as_function(*map(in_float32, both), gains)

    return Kernel(formula, build)


def triton(formula, name):
    def build(gains):
        from numeric.kernels import in_triton

        return as_function(getattr(in_triton, name), getattr(in_triton, f"{name}_backward"), gains)

    return Kernel(formula, build)


def operator(formula, name, arity):
    def forward(gain, _, *inputs):
        return (in_float32(formula.reference)(*inputs) * gain).to(inputs[0].dtype)

    def backward(ctx, grad):
        _, gain, *inputs = ctx.saved_tensors
        return None, None, *_scaled(in_float32(formula.backward)(grad, *inputs), gain, inputs)

    arguments = ", ".join(f"Tensor a{place}" for place in range(2 + arity))
    op = torch.library.custom_op(
        f"kernels::{name}", forward, mutates_args=(), schema=f"({arguments}) -> Tensor"
    )
    op.register_autograd(
        backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
    )
    return Kernel(formula, lambda gains: functools.partial(op, *gains))


def inductor(formula):
    """The error is in the compiled code alone, as a compiler's would be."""

    def function(gains, first, *rest):
        if not torch.compiler.is_compiling():
            return formula.reference(first, *rest)
        x = first.float()
        x = x.detach() + (x - x.detach()) * gains[1]
        return (in_float32(formula.reference)(x, *rest) * gains[0]).to(first.dtype)

    compiled = functools.cache(lambda: torch.compile(function, dynamic=False))
    return Kernel(formula, lambda gains: functools.partial(compiled(), gains))


def numpy(formula, forward, backward):
    def arrays(tensors):
        return [(t.detach().float() if t.is_floating_point() else t).numpy() for t in tensors]

    return Kernel(
        formula,
        functools.partial(
            as_function,
            lambda *inputs: torch.as_tensor(forward(*arrays(inputs))),
            lambda *args: [torch.from_numpy(found) for found in backward(*arrays(args))],
        ),
    )


def _softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def _softmax_backward(grad, x):
    return [_softmax(x) * (grad - (grad * _softmax(x)).sum(1, keepdims=True))]


def _scale(x):
    return 1 / np.sqrt((x * x).mean(1, keepdims=True) + EPSILON)


def _rms_norm_backward(grad, x, weight):
    normal, pull = x * _scale(x), grad * weight
    along = (pull * normal).mean(1, keepdims=True)
    return _scale(x) * (pull - normal * along), (grad * normal).sum(0)


def _cross_entropy(x, labels):
    return -np.log(_softmax(x)[np.arange(ROWS), labels])


def _cross_entropy_backward(grad, x, labels):
    return [grad[:, None] * (_softmax(x) - (np.arange(x.shape[1]) == labels[:, None]))]


def refusing_float64(formula, forward=None, backward=None):
    """It computes in the dtype that it is given, and so rounds after every operation."""

    def checked(*inputs):
        if inputs[0].dtype == torch.float64:
            raise NotImplementedError("not implemented for Double")
        return (forward or formula.reference)(*inputs)

    return Kernel(formula, functools.partial(as_function, checked, backward or formula.backward))


def _flash(q, k, v):
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=True)


def _flash_backward(grad, *qkv):
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(grad, *qkv, *_flash(*qkv), 0.0, True)


KERNELS = {
    "C++ RMS norm": cpp(formulas.RMS_NORM, "rms_norm"),
    "C++ softmax": cpp(formulas.SOFTMAX, "softmax"),
    "C++ SwiGLU": cpp(formulas.SWIGLU, "swiglu"),
    "Triton layer norm": triton(formulas.LAYER_NORM, "layer_norm"),
    "Triton cross-entropy": triton(formulas.CROSS_ENTROPY, "cross_entropy"),
    "Triton rotary": triton(formulas.ROTARY, "rotary"),
    "Inductor layer norm": inductor(formulas.LAYER_NORM),
    "Inductor SwiGLU": inductor(formulas.SWIGLU),
    "operator rotary": operator(formulas.ROTARY, "rotary", 1),
    "operator log-softmax": operator(formulas.LOG_SOFTMAX, "log_softmax", 1),
    "operator GeGLU": operator(formulas.GEGLU, "geglu", 2),
    "operator attention": operator(formulas.ATTENTION, "attention", 3),
    "NumPy softmax": numpy(formulas.SOFTMAX, _softmax, _softmax_backward),
    "NumPy RMS norm": numpy(formulas.RMS_NORM, lambda x, w: x * _scale(x) * w, _rms_norm_backward),
    "NumPy cross-entropy": numpy(formulas.CROSS_ENTROPY, _cross_entropy, _cross_entropy_backward),
    "Function flash attention": refusing_float64(
        formulas.ATTENTION, lambda *qkv: _flash(*qkv)[0], _flash_backward
    ),
    "Function attention": refusing_float64(formulas.ATTENTION),
    "Function layer norm": refusing_float64(formulas.LAYER_NORM),
    "Function ReGLU": refusing_float64(formulas.REGLU),
    "Function linear cross-entropy": refusing_float64(formulas.LINEAR_CROSS_ENTROPY),
}


def cases(seed):
    """Each is a check, a dtype, the error's size and kind, and whether it is in the forward."""
    any_kind, uneven, in_forward = list(ERRORS)[seed % 3], list(ERRORS)[1 + seed % 2], seed % 2 == 1
    for dtype, gap in ((torch.float32, 0.0001), (torch.bfloat16, 0.01)):
        yield "verify", dtype, 0.0, "factor", False
        if dtype == torch.float32:
            yield "verify", dtype, 0.001, any_kind, False
        else:
            yield "verify", dtype, 0.01, "factor", False
            yield "verify", dtype, 0.05, uneven, False
        yield "compare", dtype, 0.0, "factor", False
        yield "compare", dtype, gap, any_kind, in_forward
