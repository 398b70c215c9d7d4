"""`verify` and `compare` on twenty kernels, right and with planted errors, beside PyTorch's checks.

    python benchmarks/numeric_kernels.py [--seeds N] [--first N] [WORD ...]

It needs a C++ compiler, ninja and Triton. It exits 1 if gradproof gives a wrong verdict.
"""

import argparse
import collections
import itertools
import pathlib
import statistics
import sys
import time
import warnings
from unittest import mock

import torch

import gradproof

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests"))
from numeric.kernels.catalogue import KERNELS, cases  # noqa: E402


def gradcheck(function, inputs, **tolerances) -> bool:
    """In the kernel's own dtype, since it has no other."""
    # After a failure it would work out the whole Jacobian, only to word its message.
    with mock.patch.object(sys.modules["torch.autograd.gradcheck"], "_run_slow_mode_and_get_error"):
        return torch.autograd.gradcheck(
            function, inputs, fast_mode=True, raise_exception=False, **tolerances
        )


def assert_close(function, reference, inputs) -> bool:
    """On the output and the gradients, against the float64 reference, with default tolerances."""
    precise = [t.detach().double().requires_grad_() if t.requires_grad else t for t in inputs]
    ours, theirs = function(*inputs), reference(*precise)
    weights = torch.randn_like(ours)
    found, wanted = (
        [output, *torch.autograd.grad(output, [t for t in given if t.requires_grad], weights)]
        for output, given in ((ours, inputs), (theirs, precise))
    )
    try:
        torch.testing.assert_close(found, [t.to(ours.dtype) for t in wanted])
    except AssertionError:
        return False
    return True


def judge(check, function, reference, inputs):
    """Our result, and whether each of PyTorch's checks passes."""
    if check == "compare":
        peers = {"assert_close": assert_close(function, reference, inputs)}
        return gradproof.compare(reference, function, *inputs), peers
    step = 1e-2 if inputs[0].dtype == torch.float32 else 1.0
    peers = {
        "gradcheck": gradcheck(function, inputs),
        "gradcheck, loosened": gradcheck(function, inputs, eps=step, atol=step / 10, rtol=1e-2),
    }
    return gradproof.verify(function, *inputs), peers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="only the kernels with one of these in their name")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    names = [name for name in KERNELS if any(word in name for word in options.words or [""])]
    counts = collections.defaultdict(collections.Counter)
    resolutions = collections.defaultdict(list)
    for name, seed in itertools.product(names, range(options.first, options.first + options.seeds)):
        kernel, start = KERNELS[name], time.process_time()
        for check, dtype, error, kind, in_forward in cases(seed):
            torch.manual_seed(seed)
            inputs = kernel.inputs(dtype)
            function = kernel.planted(inputs, error, kind, in_forward=in_forward)
            result, peers = judge(check, function, kernel.formula.reference, inputs)
            for judged_by, passes in {check: bool(result), **peers}.items():
                outcome = "right" if passes != bool(error) else "wrong"
                is_open = judged_by == check and result.verdict == "inconclusive"
                counts[dtype, judged_by][bool(error), "inconclusive" if is_open else outcome] += 1
            if result.verdict == "inconclusive" or bool(result) == bool(error):
                case = f"{check} {dtype}, {kind} {error:.2%}{' in the forward' * in_forward}"
                print(f"{name}, seed {seed}, {case}: {result.verdict}: {result.reason}")
            elif result.resolution:
                resolutions[dtype, check].append(result.resolution)
        print(f"{name}, seed {seed}: {time.process_time() - start:.1f} s", file=sys.stderr)
    print_table(counts, resolutions)
    ours = (found for (_, check), found in counts.items() if check in ("verify", "compare"))
    return int(any(found[False, "wrong"] or found[True, "wrong"] for found in ours))


def print_table(counts, resolutions) -> None:
    print("\n| Dtype | Check | Right, passed | Faulty, caught | Inconclusive | Resolution |")
    print("|---|---|---|---|---|---|")
    for (dtype, check), found in counts.items():
        cells = []
        for is_faulty in (False, True):
            total = sum(count for key, count in found.items() if key[0] == is_faulty)
            cells.append(f"{found[is_faulty, 'right']} of {total}")
        unsure = found[False, "inconclusive"] + found[True, "inconclusive"]
        stated = resolutions[dtype, check]
        sharpness = f"{statistics.median(stated):.3%}, at worst {max(stated):.3%}" if stated else ""
        print(f"| {dtype} | {check} | {' | '.join(cells)} | {unsure} | {sharpness} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    sys.exit(main())
