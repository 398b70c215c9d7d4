"""Times gradproof's ops against what one would write by hand, forward and backward.

    python benchmarks/ops.py --conllu en_ewt-ud-dev.conllu [--device cuda] [--only NAME]

Prints Markdown tables. Each peer's outputs and gradients are first checked against gradproof's.
Launches and waits are those of the method that a GPU would use, wherever they are counted.
"""

import argparse
import ctypes
import itertools
import os
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import ops_workloads
import torch
from device_counts import Counts, counting
from ops_workloads import FLOOR, OURS, Workload
from timing import clock_for, interleaved

from gradproof.ops import _device

SCALE = 10


def step(workload: Workload, name: str, upstream: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Run forward and backward. Return the output and the gradients."""
    output = workload.candidates[name]()
    grads = torch.autograd.grad(output, workload.leaves, upstream, allow_unused=True)
    return output, *(grad for grad in grads if grad is not None)


def prepare(workload: Workload, names: list[str]) -> dict[str, partial]:
    """Return a training step for each name, once all but the floor are seen to agree."""
    steps = {}
    for name in names:
        torch.manual_seed(0)
        upstream = torch.randn_like(workload.candidates[name]())
        steps[name] = partial(step, workload, name, upstream)
    expected = steps[OURS]()
    for name in set(names) - {OURS, FLOOR}:
        for got, wanted in zip(steps[name](), expected, strict=True):
            relative = 1e-4 if wanted.is_cpu else 2e-3  # cuDNN uses TF32
            tolerance = relative * wanted.abs().max().item()
            torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance)
    return steps


def peak_bytes(run: partial, device: torch.device) -> int:
    """The most memory that one call holds in tensors, beyond its inputs."""
    if device.type != "cpu":
        memory = torch.get_device_module(device)
        memory.reset_peak_memory_stats(device)
        before = memory.memory_allocated(device)
        run()
        return memory.max_memory_allocated(device) - before
    cpu = torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[cpu], profile_memory=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def cost_on_a_gpu(run: partial, device: torch.device) -> Counts:
    with mock.patch.object(_device, "is_gpu", return_value=True), counting(device) as counts:
        run()
    return counts


def compare(workload: Workload, rounds: int, device: torch.device) -> None:
    steps = prepare(workload, list(workload.candidates))
    seconds = interleaved(steps, rounds=rounds, clock=clock_for(device))
    for name, run in steps.items():
        counts = cost_on_a_gpu(run, device)
        print_row(
            workload.title if name == OURS else "",
            name,
            f"{seconds[name] * 1e3:.2f}",
            f"{peak_bytes(run, device) / 2**20:.1f}",
            "" if name == OURS else f"{seconds[name] / seconds[OURS]:.2f}x",
            str(counts.launches),
            str(counts.waits),
        )


def print_growth(
    name: str, small: Workload, large: Workload, rounds: int, device: torch.device
) -> None:
    steps = {
        f"{candidate} {size}": run
        for size, workload in (("small", small), ("large", large))
        for candidate, run in prepare(workload, [OURS, FLOOR]).items()
    }
    seconds = interleaved(steps, rounds=rounds, clock=clock_for(device))
    growth = [seconds[f"{who} large"] / seconds[f"{who} small"] for who in (OURS, FLOOR)]
    print_row(f"`{name}`", *(f"{ratio:.1f}x" for ratio in growth))


def keep_freed_memory() -> None:
    """Stop glibc from handing memory back to the system between calls.

    Otherwise page faults take most of the time for large tensors, and fall on whichever candidate
    the heap's state picks. They hurt the peers, which allocate more, so this is the harder test.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX in malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)  # Never.
        libc.mallopt(mmap_max, 0)


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--conllu", type=Path, help="real text, for CharWordEmbedding")
    parser.add_argument("--device", default="cpu", help="cpu (one thread), cuda, cuda:1")
    parser.add_argument("--only", choices=ops_workloads.BUILDERS, help="time one op")
    parser.add_argument("--rounds", type=int, default=31, help="samples of each candidate")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the size of the work")
    args = parser.parse_args()
    if args.conllu and not args.conllu.is_file():
        parser.error(f"--conllu: no such file: {args.conllu}")
    if min(args.rounds, args.scale) < 1:
        parser.error("--rounds and --scale must be at least 1")
    try:
        args.device = torch.empty(0, device=args.device).device
    except (AssertionError, RuntimeError) as error:
        parser.error(f"--device {args.device}: {error}")
    return args


def chosen_builders(args: argparse.Namespace) -> dict[str, Callable[[int], Workload]]:
    builders = {n: b for n, b in ops_workloads.BUILDERS.items() if args.only in (None, n)}
    if text_builder := builders.pop("CharWordEmbedding", None):
        if args.conllu:
            builders["CharWordEmbedding"] = partial(text_builder, conllu_file=args.conllu)
        else:
            print("CharWordEmbedding needs real text, so it is left out: pass --conllu FILE")
    return builders


def main() -> None:
    args = parse()
    torch.set_num_threads(1)
    keep_freed_memory()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log into the table.
    machine = (
        torch.cuda.get_device_name(args.device)
        if args.device.type == "cuda"
        else platform.machine()
    )
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {machine}")
    if ops_workloads.torchrua is None:
        print("torchrua is missing, so it is left out: pip install --no-deps torchrua")
    builders = chosen_builders(args)

    def build(name: str, scale: int) -> Workload:
        torch.manual_seed(0)
        with args.device:  # Only while building: as the default device, it would slow each call.
            return builders[name](scale)

    print_header(
        "Work", "Written with", "ms", "Peak MiB", "gradproof's speed-up", "Launches", "Waits"
    )
    for name in builders:
        compare(build(name, args.scale), args.rounds, args.device)
    if args.scale == 1:
        print_header(f"Time at {SCALE} times the size", "gradproof", "The floor")
        for name in builders:
            print_growth(name, build(name, 1), build(name, SCALE), min(args.rounds, 7), args.device)


if __name__ == "__main__":
    main()
