"""Runs `gradproof run --fix` on folders of faulty scripts, and checks every file that it changes.

python benchmarks/fixing.py tests/corpus/*/faulty

A script's twin has the same name in the folder `fixed` beside it. The changed script and its twin
run without gradproof, and must then have the same gradients. A script without a twin only has to
run and be clean, so its patch is printed, to be read. Exits with 1 if any script comes out wrong.
"""

import difflib
import multiprocessing
import os
import runpy
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import scripts

STEPS = 20
WRONG = ("WRONG: it fails", "WRONG: unlike its twin")


def log_gradients(folder):
    """Those that the first steps apply. Without an optimizer, those that the script ends with."""
    os.chdir(folder)
    sys.path.insert(0, "")
    sys.argv = ["train.py"]
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    steps = []

    def log(tensors):
        steps.append([t.grad if t.grad is None else t.grad.detach().clone() for t in tensors])
        torch.save(steps, "gradients.pt")
        if len(steps) == STEPS:
            os._exit(0)

    register_optimizer_step_pre_hook(
        lambda optimizer, *_: log(p for group in optimizer.param_groups for p in group["params"])
    )
    values = runpy.run_path("train.py", run_name="__main__").values()
    if not steps:
        held = [
            p for value in values if isinstance(value, torch.nn.Module) for p in value.parameters()
        ]
        log([*held, *(v for v in values if isinstance(v, torch.Tensor) and v.is_leaf)])


def gradients(folder):
    """None if the script fails."""
    process = multiprocessing.get_context("fork").Process(target=log_gradients, args=[folder])
    process.start()
    process.join()
    return None if process.exitcode else torch.load(folder / "gradients.pt")


def are_equal(ours, theirs):
    try:
        torch.testing.assert_close(ours, theirs)
    except (AssertionError, TypeError):
        return False
    return any(gradient is not None for step in ours for gradient in step)


def sources(folder):
    return [line for file in sorted(folder.rglob("*.py")) for line in file.read_text().split("\n")]


def outcome(case, scratch):
    folder, twin = scratch / "faulty", case.parents[1] / "fixed" / case.name
    scripts.copy_case(case, folder)
    before = sources(folder)
    report = scripts.run_folder(folder, "--fix", "--unsafe-fixes")
    patch = [line for line in difflib.ndiff(before, sources(folder)) if line[0] in "+-"]
    if not patch:
        output = (folder / "output.txt").read_text().splitlines()
        refusals = [line for line in output if "did not fix" in line]
        return "left alone: edit refused" if refusals else "left alone: no edit", refusals
    if (ours := gradients(folder)) is None:
        return WRONG[0], patch
    if twin.exists():
        scripts.copy_case(twin, scratch / "fixed")
        is_equal = are_equal(ours, gradients(scratch / "fixed"))
        return ("fixed: equal to its twin", []) if is_equal else (WRONG[1], patch)
    return "fixed: clean, no twin" if report["status"] == "clean" else "partly fixed", patch


total = Counter()
for faults in map(Path, sys.argv[1:]):
    counts = Counter()
    for case in sorted(path for path in faults.iterdir() if not path.name.startswith("_")):
        with tempfile.TemporaryDirectory() as scratch:
            result, evidence = outcome(case, Path(scratch))
        counts[result] += 1
        if evidence:
            print(f"{result}: {case.name}", *evidence, sep="\n    ", flush=True)
    print(f"{faults}: {dict(counts)}", flush=True)
    total += counts
print(f"{total.total()} faults: {dict(total)}")
sys.exit(any(total[result] for result in WRONG))
