"""What watching and guarding cost, as ratios to a plain run in the same process."""

import argparse
import gc
import resource
import statistics
import subprocess
import sys
import time
import tracemalloc
import warnings
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from device_counts import counting
from overhead_workloads import LARGE_WORKS, WORKS, language_model, lstm
from timing import clock_for, interleaved

import gradproof
from gradproof._torch import private, readings

STEPS = 8
FIRST_STEPS = 16  # a guard has stopped recording by then


class EmptyMode(torch.overrides.TorchFunctionMode):
    """The least that any tool pays which sees every operation from Python."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def train(step, steps, context=nullcontext):
    gc.enable()  # collecting our garbage is part of our cost
    with context() as watched:
        for _ in range(steps):
            step()
    if context is gradproof.watch:  # leaving the block ran the rules, so they are counted
        assert watched.report.status == "clean", watched.report


def works(options):
    chosen = WORKS | (LARGE_WORKS if options.device.type != "cpu" else {})
    for name, build in chosen.items():
        if options.only.lower() in name.lower():
            step = build(options.device)
            train(step, STEPS)
            start = time.perf_counter()
            train(step, STEPS)
            yield name, step, (time.perf_counter() - start) / STEPS


def show(name, seconds):
    plain = seconds.pop("plain")
    ratios = ", ".join(f"{kind} {taken / plain:.3f}x" for kind, taken in seconds.items())
    print(f"{name}: {1000 * plain:.1f} ms a step, {ratios}", flush=True)


def measure_watching(options):
    contexts = {"plain": nullcontext, "watched": gradproof.watch, "empty mode": EmptyMode}
    contexts["detect_anomaly"] = torch.autograd.detect_anomaly
    for name, step, guess in works(options):
        runs = {kind: lambda c=each, s=step: train(s, STEPS, c) for kind, each in contexts.items()}
        seconds = interleaved(
            runs, rounds=9 if guess > 0.03 else 31, clock=clock_for(options.device)
        )
        show(name, {kind: taken / STEPS for kind, taken in seconds.items()})


def measure_guarding(options):
    """Short stretches take turns. For a plain one, the guard's hooks are taken off."""
    clock = clock_for(options.device)
    for name, step, guess in works(options):
        with gradproof.guard() as guard:
            train(step, FIRST_STEPS)
            context, taken = guard._session.context, {"plain": [], "guarded": []}
            for turn in range(40 if guess > 0.03 else 200):
                kind = ("plain", "guarded", "guarded", "plain")[turn % 4]
                context.unpatch() if kind == "plain" else context.patch()
                start = clock()
                train(step, STEPS)
                taken[kind].append((clock() - start) / STEPS)
        assert guard.report.status == "clean", guard.report
        show(name, {kind: statistics.fmean(sorted(t)[2:-2]) for kind, t in taken.items()})


def count_launches(options):
    """Waits are those of the program. tests/capture/test_on_a_device.py shows that we add none."""
    contexts = {"plain": nullcontext, "watched": gradproof.watch, "guarded": gradproof.guard}
    for name, step, _ in works(options):
        found = []
        for kind, context in contexts.items():
            with context(), _as_on_a_gpu():
                train(step, FIRST_STEPS)
                with counting(options.device) as counts:
                    train(step, FIRST_STEPS)
            launches, waits = counts.launches / FIRST_STEPS, counts.waits / FIRST_STEPS
            found.append(f"{kind} {launches:.0f} and {waits:.1f}")
        print(f"{name}: launches and waits a step: {', '.join(found)}", flush=True)


@contextmanager
def _as_on_a_gpu():
    """gradproof measures nothing under a dispatch mode, such as the one that counts."""
    with (
        mock.patch.object(private, "is_being_traced", lambda: False),
        mock.patch.object(readings, "is_prompt", lambda tensor: False),
    ):
        yield


def measure_memory(options):
    command = [sys.executable, __file__, "--peak"]
    plain, watched = (int(subprocess.check_output([*command, k])) for k in ("plain", "watched"))
    print(f"distilgpt2, batch 4 x 128: {plain >> 10} MiB, watched {watched / plain:.3f}x")


def peak(kind):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    step = language_model(model, (4, 128), "cpu")
    train(step, 3, gradproof.watch if kind == "watched" else nullcontext)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def measure_growth(options):
    taken = []
    for length in (1_000, 10_000):
        step, start = lstm("cpu", length), time.process_time()
        train(step, 2, gradproof.watch)
        taken.append(time.process_time() - start)
    print(f"10,000 unrolled steps take {taken[1] / taken[0]:.1f}x as long as 1,000")
    step = lstm("cpu", 2)
    for context, first, more in ((gradproof.watch, 200, 1_000), (gradproof.guard, 2_000, 100_000)):
        with context():
            tracemalloc.start()
            before = _held_after(step, first)
            grown = _held_after(step, more) - before
            tracemalloc.stop()
        print(f"{more:,} more steps under {context.__name__}() add {grown / 1024:.0f} KiB")


def _held_after(step, steps):
    train(step, steps)
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


PARTS = {
    "watch": measure_watching,
    "guard": measure_guarding,
    "launches": count_launches,
    "memory": measure_memory,
    "growth": measure_growth,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--only", default="", help="the works whose names have this in them")
    parser.add_argument("--peak", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if options.peak:
        peak(options.peak)
    for part in () if options.peak else options.parts:
        PARTS[part](options)
