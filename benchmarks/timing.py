"""A small timer for comparing functions on a machine that is doing other things too."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping

import torch


def interleaved(
    candidates: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 15,
    sample_seconds: float = 0.02,
    clock: Callable[[], float] = time.process_time,
) -> dict[str, float]:
    """Return each candidate's median seconds per call.

    The candidates take turns, starting with a different one each round, so that load and cache
    state fall on all alike. A quick candidate is repeated until a sample lasts `sample_seconds`.
    By default only this process's CPU time counts: not its children's, and not a GPU's.
    """
    repeats = {}
    for name, candidate in candidates.items():
        candidate()  # The first call pays for imports and caches.
        repeats[name] = max(1, round(sample_seconds / max(_time(candidate, 1, clock), 1e-6)))

    names = list(candidates)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(_time(candidates[name], repeats[name], clock))
    return {name: statistics.median(times) for name, times in samples.items()}


def clock_for(device: torch.device) -> Callable[[], float]:
    """CPU time on a CPU. On another device, the time at which it has done all its work."""

    def when_idle() -> float:
        torch.accelerator.synchronize(device)
        return time.perf_counter()

    return time.process_time if device.type == "cpu" else when_idle


def _time(candidate: Callable[[], object], repeats: int, clock: Callable[[], float]) -> float:
    collecting = gc.isenabled()
    gc.disable()  # A collection would charge one candidate for the garbage of all.
    try:
        start = clock()
        for _ in range(repeats):
            candidate()
        return (clock() - start) / repeats
    finally:
        if collecting:
            gc.enable()
