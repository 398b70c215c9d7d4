"""Runs PyTorch's own `op_db` and `module_db` with and without `watch()`, and prints what differs.

It is a program, because importing those tables freezes PyTorch's backend flags.

    python tests/compatibility/sweep.py SAMPLES_EACH
"""

import itertools
import json
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import gradproof
from gradproof._torch.operations import describe
from gradproof.trace import optable

UNINITIALISED = ("empty", "new_empty")


def differentiate(result, inputs):
    """The outputs, and the gradients of their sum."""
    outputs = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
    live = [each.to_dense() for each in outputs if each.requires_grad]
    inputs = [each for each in inputs if isinstance(each, torch.Tensor) and each.requires_grad]
    if live and inputs:
        sum(each.abs().sum() for each in live).backward()
    return outputs, [each.grad for each in inputs if each.is_leaf]


def fresh(arguments):
    def copy(tensor):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, copy, arguments)


def op_calls(samples):
    for op in op_db:
        if torch.float32 in op.supported_dtypes("cpu") and not op.name.startswith(UNINITIALISED):
            made = op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd)
            for sample in itertools.islice(made, samples):

                def call(op=op, sample=sample):
                    args, kwargs = fresh(((sample.input, *sample.args), sample.kwargs))
                    return differentiate(op(*args, **kwargs), tree_leaves((args, kwargs)))

                yield op.full_name, call


def module_calls(samples):
    for info, training in itertools.product(module_db, (True, False)):
        options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True}
        for sample in info.module_inputs_func(info, training=training, **options)[:samples]:

            def call(info=info, sample=sample, training=training):
                made, given = sample.constructor_input, sample.forward_input
                module = info.module_cls(*made.args, **made.kwargs).train(training)
                args, kwargs = fresh((given.args, given.kwargs))
                result = module(*args, **kwargs)
                return differentiate(result, [*tree_leaves((args, kwargs)), *module.parameters()])

            yield info.name, call


def outcome(call):
    torch.manual_seed(0)
    try:
        return call()
    except Exception as error:
        return type(error)


def same(left, right):
    try:
        torch.testing.assert_close(left, right, rtol=0, atol=0, equal_nan=True)
    except (AssertionError, TypeError):
        return left is right
    return True


def compare(calls):
    ran, wrong = set(), {}
    for name, call in calls:
        expected = outcome(call)
        with gradproof.watch() as watched:
            result = outcome(call)
        if watched.report.internal_error:
            wrong[name] = watched.report.internal_error
        elif not same(result, expected) and same(outcome(call), expected):
            wrong[name] = "the results differ"
        if not isinstance(expected, type):
            ran.add(name)
    return {"ran": len(ran), "wrong": wrong}


def check_table():
    """What the table says passes a gradient must do so, and what it calls flat must be."""
    passes = optable.TRANSPARENT | optable.SELECTIONS | optable.PRODUCTS | optable.LAYERS
    passes |= optable.ELEMENTWISE | optable.LOSSES | optable.REDUCTIONS | optable.MAGNITUDES
    flat = optable.PIECEWISE_CONSTANT | optable.DRAWS
    blind = optable.TEMPLATES | optable.METADATA_ONLY | optable.ESCAPES.keys()
    ran, wrong = set(), {}
    for op in op_db:
        public = op.name.removeprefix("nn.functional.").replace(".", "_")
        name = describe(type(public, (), {})).name
        runs_here = torch.float32 in op.supported_dtypes("cpu") and "triton" not in op.full_name
        if name not in passes | flat | blind or not runs_here:
            continue
        ran.add(op.full_name)
        if name in flat:
            for sample in op.sample_inputs("cpu", torch.float32, op.supports_autograd):
                _, grads = differentiate(op(sample.input, *sample.args), [sample.input])
                if any(grad is not None and grad.any() for grad in grads):
                    wrong[op.full_name] = "it has a slope"
        elif op.supports_autograd != (name in passes):
            wrong[op.full_name] = f"op_db says supports_autograd={op.supports_autograd}"
    return {"ran": len(ran), "wrong": wrong}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    samples, stride = map(int, sys.argv[1:])
    op_db, module_db = op_db[::stride], module_db[::stride]
    results = {"ops": compare(op_calls(samples)), "modules": compare(module_calls(samples))}
    print(json.dumps(results | {"table": check_table()}))
