"""What every op and layer promises, checked over one table of calls."""

import doctest
import importlib
import pkgutil
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from device_counts import counting
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import gradproof.nn
from gradproof import ops
from gradproof.nn import CharWordEmbedding, EmbeddingFusion, OneHotEmbedding, TimeDistributed
from gradproof.ops import BlockDiagonal, _device, _select

MASK = torch.tensor([[True, False, True], [False, False, True]])
CHARS = torch.tensor([[[1, 2, 3], [2, 0, 0]], [[1, 2, 3], [0, 0, 0]]])


class Case(NamedTuple):
    """`call` takes float tensors of `shapes`, and an integer or boolean `selector` if given."""

    call: Callable
    shapes: list
    selector: object = None
    reads: int = 0  # How often the host has to wait for the device.
    whole_graph: bool = True

    def inputs(self, dtype=torch.float32, device="cpu"):
        generator = torch.Generator().manual_seed(0)
        return [
            torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()
            for shape in self.shapes
        ]

    def __call__(self, *inputs):
        if self.selector is None:
            return self.call(*inputs)
        return self.call(*inputs, self.selector.to(inputs[0].device))


def layer_case(layer, shapes, selector=None, keyword=None, **options):
    """A case whose inputs end with the layer's parameters."""
    parameters = dict(layer.named_parameters())

    def call(*args):
        args, kwargs = (args[:-1], {keyword: args[-1]}) if keyword else (args, {})
        weights = dict(zip(parameters, args[len(shapes) :], strict=True))
        return torch.func.functional_call(layer, weights, args[: len(shapes)], kwargs)

    return Case(call, [*shapes, *(p.shape for p in parameters.values())], selector, **options)


class Where(nn.Sequential):
    def forward(self, x, mask):
        return ops.apply_where(self[0], x, mask, fill=0.5)


def dense(w):
    return lambda rows: (rows @ w).tanh()


def block_algebra(a, b, x):
    left, right = BlockDiagonal(a), BlockDiagonal(b)
    return ((2 * left + right.T) @ left) @ x + (left - right).to_dense() @ x


def unequal_block_algebra(x, y):
    matrix = BlockDiagonal.from_dense(x, [2, 1, 2]).mul(y[0, 0])
    return matrix.add(y) @ matrix.matmul(matrix.mT).matmul(y)


CASES = {
    "apply_where": Case(
        lambda x, w, mask: ops.apply_where(dense(w), x, mask), [(2, 3, 2), (2, 3)], MASK, reads=1
    ),
    "apply_where Linear": layer_case(Where(nn.Linear(2, 3)), [(2, 3, 2)], MASK, "mask", reads=1),
    "apply_where tuples": Case(
        lambda x, y, fill, mask: torch.cat(
            ops.apply_where(lambda a, b: (a * b, a.sin()), (x, y), mask, fill=fill)
        ),
        [(2, 3, 2), (2, 3, 2), (2,)],
        MASK,
        reads=1,
    ),
    "apply_at": Case(
        lambda x, w, index: ops.apply_at(dense(w), x, index),
        [(2, 3, 2), (2, 2)],
        torch.tensor([[2, 0], [1, -1]]),
        reads=1,
    ),
    "apply_at mask": Case(
        lambda x, w, mask: ops.apply_at(dense(w), x, mask), [(2, 3, 2), (2, 2)], MASK, reads=1
    ),
    "branch": Case(
        lambda x, w, mask: ops.branch(mask, dense(w), torch.sin, x),
        [(2, 3, 2), (2, 2)],
        MASK,
        reads=1,
    ),
    "split_pad": Case(
        lambda x, lengths: ops.split_pad(x, lengths)[0], [(5, 2)], torch.tensor([2, 0, 3]), reads=1
    ),
    "split_pad ends": Case(
        lambda x, ends: ops.split_pad(x, ends=ends, max_length=4, padding_side="left")[0],
        [(5, 2)],
        torch.tensor([2, 2, 5]),
        reads=1,
    ),
    "unpad": Case(lambda x, mask: ops.unpad(x, mask)[0], [(2, 3, 2)], MASK, reads=1),
    "compact": Case(lambda x, mask: ops.compact(x, mask)[0], [(2, 3, 2)], MASK, reads=1),
    "drop_rows": Case(
        lambda x, mask: ops.drop_rows(x * mask[..., None], (0, 0))[0], [(2, 3, 2)], MASK, reads=1
    ),
    # Finite differences can only agree with a surrogate gradient where hard and soft are equal.
    "straight_through": Case(lambda x: ops.straight_through(x.sin(), x.sin()), [(2, 3)]),
    "hard_one_hot": Case(
        lambda x: (hot := ops.hard_one_hot(x, tau=0.5)) + ((x / 0.5).softmax(-1) - hot).detach(),
        [(2, 3)],
    ),
    "diagonal_blocks": Case(lambda x: ops.diagonal_blocks(x, 2), [(2, 3, 3)]),
    "diagonal_blocks unequal": Case(
        lambda x: torch.cat([b.flatten() for b in ops.diagonal_blocks(x, [1, 2, 1])]), [(4, 4)]
    ),
    "add_diagonal_blocks": Case(ops.add_diagonal_blocks, [(2, 3, 3), (2, 2, 2)]),
    "add_diagonal_blocks exact fit": Case(ops.add_diagonal_blocks, [(2, 4, 4), (2, 2, 2)]),
    "add_diagonal_blocks unequal": Case(
        lambda x, a, b: ops.add_diagonal_blocks(x, [a, b, a]), [(4, 4), (1, 1), (2, 2)]
    ),
    "map_diagonal_blocks": Case(
        lambda x: ops.map_diagonal_blocks(lambda b: b @ b, x, 2), [(2, 3, 3)]
    ),
    "BlockDiagonal": Case(block_algebra, [(2, 2, 2), (2, 2, 2), (2, 4, 1)], whole_graph=False),
    "BlockDiagonal unequal": Case(unequal_block_algebra, [(5, 5), (5, 5)]),
    "TimeDistributed": layer_case(TimeDistributed(nn.Linear(2, 2)), [(2, 3, 2)], reads=1),
    "EmbeddingFusion": layer_case(
        EmbeddingFusion([2, 1], 2), [(2, 3, 2), (2, 3, 1)], MASK, "mask", reads=1
    ),
    "OneHotEmbedding": layer_case(OneHotEmbedding(3, 2), [(2, 3)]),
    "CharWordEmbedding": layer_case(
        CharWordEmbedding(4, 2, 2), [], CHARS, "chars", reads=1, whole_graph=False
    ),
}
# Those whose result has a shape that is known without looking at any values.
STATIC = ["apply_at", "split_pad ends", *(name for name, case in CASES.items() if case.reads == 0)]
TRACES_UNKNOWN_SIZES = torch.__version__ >= "2.13"

# Those that have another method on a GPU.
TWO_METHODS = {
    *("apply_where Linear", "split_pad", "split_pad ends", "add_diagonal_blocks exact fit"),
    *("BlockDiagonal", "TimeDistributed", "EmbeddingFusion", "CharWordEmbedding"),
}
RUNS = [*CASES, *(f"{name}, as on a GPU" for name in sorted(TWO_METHODS))]

every_case = pytest.mark.parametrize("case", RUNS, indirect=True)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(_device, "is_gpu", lambda device: True)


@pytest.fixture
def case(request):
    name, _, on_gpu = request.param.partition(", ")
    if on_gpu:
        request.getfixturevalue("as_on_a_gpu")
    return CASES[name]


def output_and_gradients(fn, inputs):
    output = fn(*inputs)
    upstream = torch.linspace(-1, 1, output.numel(), device=output.device).view(output.shape)
    return output, *torch.autograd.grad(output, inputs, upstream.to(output.dtype))


def assert_near(got, expected, tolerance):
    for one, other in zip(got, expected, strict=True):
        scale = max(other.abs().max().item(), 1)
        assert_close(one.cpu().float(), other, rtol=0, atol=tolerance * scale)


def test_the_table_covers_every_public_name():
    assert {name.split()[0] for name in CASES} == {*ops.__all__, *gradproof.nn.__all__}


@every_case
def test_first_and_second_derivatives_in_both_modes(case):
    inputs = case.inputs(torch.float64)
    assert torch.autograd.gradcheck(case, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(case, inputs, check_fwd_over_rev=True, fast_mode=True)


@every_case
def test_torch_func_gives_the_same_jacobian_forwards_and_backwards(case):
    inputs = [x.detach() for x in case.inputs()]
    assert_close(torch.func.jacfwd(case)(*inputs), torch.func.jacrev(case)(*inputs))


@every_case
def test_non_contiguous_inputs(case):
    inputs = case.inputs()
    strided = [torch.stack([x, x], -1).transpose(0, -2).contiguous() for x in inputs]
    strided = [x.transpose(0, -2)[..., 0] for x in strided]
    assert not strided[0].is_contiguous()
    assert_close(output_and_gradients(case, strided), output_and_gradients(case, inputs))


@every_case
def test_inputs_are_left_alone_even_if_the_result_is_changed(case):
    inputs = case.inputs()
    case(*inputs).add_(1)
    assert_close(inputs, case.inputs(), rtol=0, atol=0)


@every_case
def test_bfloat16(case):
    inputs = case.inputs(torch.bfloat16)
    got = output_and_gradients(case, inputs)
    assert {tensor.dtype for tensor in got} == {torch.bfloat16}
    assert_near(got, output_and_gradients(case, [x.float() for x in inputs]), 0.04)


@every_case
def test_autocast(case):
    inputs = case.inputs()
    got = output_and_gradients(torch.autocast("cpu", torch.bfloat16)(case), inputs)
    assert_near(got, output_and_gradients(case, inputs), 0.04)


@every_case
def test_inference_mode(case):
    expected = case(*case.inputs())
    with torch.inference_mode():
        assert_close(case(*case.inputs()), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_case
def test_cuda(case):
    got = output_and_gradients(case, case.inputs(device="cuda"))
    assert_near(got, output_and_gradients(case, case.inputs()), 1e-3)


@pytest.mark.parametrize("name", STATIC)
def test_a_device_whose_values_cannot_be_read(name):
    case = CASES[name]
    got = output_and_gradients(case, case.inputs(device="meta"))
    assert all(tensor.is_meta for tensor in got)
    assert got[0].shape == case(*case.inputs()).shape


def test_selectors_on_the_cpu_serve_data_on_another_device():
    x = torch.empty(2, 3, 4, device="meta")
    padded, mask = ops.split_pad(x[0], [1, 2])
    results = [
        *(padded, mask, *ops.compact(x, MASK), ops.unpad(x, MASK)[0]),
        ops.apply_where(torch.sin, x, MASK),
        ops.apply_at(torch.sin, x, [0, 2]),
        ops.branch(MASK, torch.sin, torch.cos, x),
        CharWordEmbedding(4, 2, 2, device="meta")(CHARS),
    ]
    assert all(result.is_meta for result in results)


def cost(call, inputs):
    with counting() as counts:
        output = call(*inputs)
        torch.autograd.grad(output, inputs, output.detach())
    return counts


@pytest.mark.parametrize("name", CASES)
def test_a_gpu_is_waited_for_once_at_most(name, as_on_a_gpu):
    case = CASES[name]
    is_dense = name in ("apply_where Linear", "TimeDistributed", "EmbeddingFusion")
    assert cost(case, case.inputs()).waits == (0 if is_dense else case.reads)


@pytest.mark.parametrize("name", sorted(TWO_METHODS))
def test_the_two_methods_agree(name, request):
    case = CASES[name]
    inputs = case.inputs(torch.float64)
    expected = output_and_gradients(case, inputs)
    request.getfixturevalue("as_on_a_gpu")
    assert_close(output_and_gradients(case, inputs), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("call", "shapes", "launches"),
    [
        (CASES["split_pad"], [(5, 2)], 6),
        (ops.add_diagonal_blocks, [(4, 4), (2, 2, 2)], 2),
    ],
    ids=["split_pad", "add_diagonal_blocks"],
)
def test_launches_on_a_gpu(call, shapes, launches, as_on_a_gpu):
    assert cost(call, Case(call, shapes).inputs()).launches <= launches


@pytest.mark.parametrize("name", sorted(TWO_METHODS))
def test_watching_a_gpu_method_finds_no_fault(name, as_on_a_gpu):
    case = CASES[name]
    inputs = case.inputs()
    with gradproof.watch() as watched:
        case(*inputs).square().sum().backward()
    assert watched.report.status == "clean", watched.report


def test_each_letter_of_the_longest_word_costs_a_gpu_few_launches(as_on_a_gpu):
    layer = CharWordEmbedding(4, 2, 2)
    short, long = (
        cost(lambda *_, n=n: layer(torch.ones(1, n, dtype=torch.long)), list(layer.parameters()))
        for n in (5, 6)
    )
    assert long.launches - short.launches <= 12


def test_the_fused_cell_is_kept_out_of_forward_mode(as_on_a_gpu, monkeypatch):
    """On a GPU it has no forward-mode derivative."""
    case = CASES["CharWordEmbedding"]
    embedding, *others = case.inputs(torch.float64)
    monkeypatch.delattr(torch, "lstm_cell")
    with pytest.raises(AttributeError, match="lstm_cell"):
        case(embedding, *others)
    assert torch.func.hessian(lambda weight: case(weight, *others).sum())(embedding).any()
    with forward_ad.dual_level():
        dual = case(forward_ad.make_dual(embedding, embedding), *others)
        assert forward_ad.unpack_dual(dual).tangent.any()


def test_adding_blocks_to_a_transposed_matrix_gives_a_contiguous_one(as_on_a_gpu):
    assert ops.add_diagonal_blocks(torch.ones(4, 4).T, torch.ones(2, 2, 2)).is_contiguous()


def test_a_linear_that_is_hooked_or_large_sees_only_its_rows_on_a_gpu(as_on_a_gpu):
    hooked, seen = nn.Linear(2, 2), []
    hooked.register_forward_pre_hook(lambda module, args: seen.append(len(args[0])))
    ops.apply_where(hooked, torch.ones(2, 3, 2), MASK)
    assert seen == [3]

    large, x = nn.Linear(2**15, 2**15, device="meta"), torch.empty(2, 3, 2**15, device="meta")
    assert not _select._is_quicker_dense(large, x, MASK.to("meta"), 0.0)
    assert _select._is_quicker_dense(large, x[:1], MASK[:1].to("meta"), 0.0)


def test_nan_in_the_padding_reaches_no_gradient_on_a_gpu(as_on_a_gpu):
    linear, padding = nn.Linear(2, 2), ~MASK[..., None]
    x = torch.randn(2, 3, 2).masked_fill(padding, torch.nan).requires_grad_()
    y = ops.apply_where(linear, x, MASK, fill=-torch.inf)
    y.backward(torch.ones_like(y).masked_fill(padding, torch.nan))
    assert y[~MASK].eq(-torch.inf).all() and not x.grad[~MASK].any()
    assert_close(linear.weight.grad, x[MASK].sum(0).expand(2, 2))


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.costly
def test_compiled(name, backend, fresh_compiler):
    case = CASES[name]
    fullgraph = case.whole_graph and (name in STATIC or TRACES_UNKNOWN_SIZES)
    compiled = torch.compile(case.__call__, backend=backend, fullgraph=fullgraph)
    inputs = case.inputs()
    assert_close(output_and_gradients(compiled, inputs), output_and_gradients(case, inputs))


@pytest.mark.slow
@every_case
def test_compiled_with_default_options(case, fresh_compiler):
    compiled = torch.compile(case.__call__, backend="aot_eager")
    inputs = case.inputs()
    assert_close(output_and_gradients(compiled, inputs), output_and_gradients(case, inputs))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_code_still_checks_values(backend, fresh_compiler):
    x = torch.randn(2, 3, 4)
    apply_at = torch.compile(ops.apply_at, backend=backend, fullgraph=True)
    for index in ([[0, 0], [1, 2]], [[0, 3], [1, 2]]):
        with pytest.raises(RuntimeError, match="out of range, or names a row twice"):
            apply_at(torch.sin, x, torch.tensor(index))
    split_pad = torch.compile(ops.split_pad, backend=backend, fullgraph=True)
    for lengths in ([1, 1], [3, 0], [2, 2]):
        with pytest.raises(RuntimeError, match="lengths must cover the rows"):
            split_pad(x[0], torch.tensor(lengths), max_length=2)


def test_compiled_with_sizes_given_as_lists(fresh_compiler):
    def model(x):
        return ops.apply_at(torch.sin, ops.split_pad(x, [2, 0, 3], max_length=3)[0], [0, 1, -1])

    x = torch.randn(5, 2)
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))


@pytest.mark.slow
@pytest.mark.skipif(not TRACES_UNKNOWN_SIZES, reason="needs a newer compiler")
def test_one_compilation_serves_every_size(fresh_compiler):
    graphs = []

    def model(values, lengths, matrix):
        padded, mask = ops.split_pad(values, lengths, max_length=30)
        padded = ops.apply_at(torch.cos, ops.apply_where(torch.sin, padded, mask), lengths - 1)
        return padded, ops.add_diagonal_blocks(matrix, ops.diagonal_blocks(matrix, 4))

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for batch in (5, 6, 9):
        lengths = torch.arange(batch) + 1
        args = torch.randn(int(lengths.sum()), 2), lengths, torch.randn(4 * batch, 4 * batch)
        assert_close(compiled(*args), model(*args))
    assert len(graphs) == 1


@pytest.mark.parametrize("package", [ops, gradproof.nn], ids=["ops", "nn"])
def test_docstring_examples(package):
    modules = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    results = [doctest.testmod(importlib.import_module(module.name)) for module in modules]
    assert sum(result.attempted for result in results) >= len(package.__all__)
    assert not any(result.failed for result in results)


def test_nothing_of_the_checker_is_imported():
    code = "import sys, gradproof.nn; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    packages = {name.split(".")[1] for name in loaded if name.startswith("gradproof.")}
    assert packages == {"nn", "ops", "_version"}
