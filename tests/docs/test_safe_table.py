"""Runs every row of the table in docs/is-it-safe.md, and works out its answer afresh."""

import re
import warnings
from pathlib import Path

import pytest
import torch

PAGE = (Path(__file__).parents[2] / "docs" / "is-it-safe.md").read_text(encoding="utf-8")
TABLE = re.search(r"^\| \| You write .*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)[1]
ROWS = [[cell.strip(" `*") for cell in line.split("|")[1:-1]] for line in TABLE.splitlines()]


@pytest.fixture(scope="module")
def names():
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], namespace)
    return namespace


def evaluate(code, names):
    *statements, expression = code.split("; ")
    scope = names | names["activations"]()
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        exec("\n".join(statements), scope)
        return eval(expression, scope)


def loss(code, names):
    result = evaluate(code, names).flatten()
    return result.double() @ torch.arange(1, len(result) + 1).double().sin()


def finite_differences(code, names, leaves, step=1e-6):
    slopes = []
    for values in (leaf.detach().view(-1) for leaf in leaves):
        for number, value in enumerate(values.tolist()):
            losses = []
            for moved in (value + step, value - step):
                values[number] = moved
                losses.append(loss(code, names).item())
            values[number] = value
            slopes.append((losses[0] - losses[1]) / (2 * step))
    return torch.tensor(slopes, dtype=torch.float64)


def judge(code, names):
    leaves = [names["source"], names["fc"].weight]
    try:
        total = loss(code, names)
        # The added zero stands for the rest of a real loss, which keeps backward from raising.
        grads = torch.autograd.grad(total + 0 * sum(leaf.sum() for leaf in leaves), leaves)
    except RuntimeError as error:
        assert re.search("inplace operation|split_sizes", str(error)), "raised for another reason"
        return "Raises"
    assert total.isfinite()
    gradient = torch.cat([grad.flatten() for grad in grads])
    if gradient.isnan().any():
        return "NaN gradient"
    if not gradient.any():
        return "No gradient"
    truth = finite_differences(code, names, leaves)
    if torch.allclose(gradient, truth, atol=1e-6):
        return "Yes"
    return "Surrogate" if truth.abs().max() < 1e-6 else "Wrong gradient"


def same_values(first, second, names):
    """Compare two results, apart from their shapes and any zero padding."""
    a, b = (evaluate(code, names).double() for code in (first, second))
    a, b = a[a != 0], b[b != 0]
    return a.shape == b.shape and torch.allclose(a, b)


@pytest.mark.parametrize("row", ROWS, ids=[row[1] for row in ROWS])
def test_the_row_is_true(row, names):
    _, code, answer, _, better = row
    found = judge(code, names)
    if better:
        assert judge(better, names) in ("Yes", "Surrogate")
        if found != "Raises" and not same_values(code, better, names):
            assert found == "Yes", "the better version must compute the same thing"
            found = "Wrong value"
    assert found == answer


def test_the_five_questions_have_rows_and_programs():
    assert {row[0] for row in ROWS} == {"1", "2", "3", "4", "5", ""}
    examples = Path(__file__).parents[2] / "examples"
    linked = re.findall(r"\(\.\./examples/(\w+\.py)\)", PAGE)
    assert len(linked) == 5
    assert all((examples / name).is_file() for name in linked)
