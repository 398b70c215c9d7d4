"""`compare` and `torch.allclose` on the pairs of known truth. It lists what `compare` misses.

python benchmarks/numeric_pairs.py [SEEDS]
"""

import collections
import pathlib
import sys

import torch
from torch.utils._pytree import tree_leaves

import gradproof

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests"))
from numeric.known_pairs import DIFFERENT, SAME  # noqa: E402


def allclose(f, g, *inputs) -> bool:
    """With the default tolerances, and the same seed for both functions."""
    outputs = []
    for fn in (f, g):
        torch.manual_seed(1)
        result = fn(*inputs)
        result = [result[key] for key in sorted(result)] if isinstance(result, dict) else result
        outputs.append([t.double() for t in tree_leaves(result) if isinstance(t, torch.Tensor)])
    return all(map(torch.allclose, *outputs))


def main() -> None:
    seeds = int(sys.argv[1]) if sys.argv[1:] else 1
    counts: collections.Counter[str] = collections.Counter()
    for seed in range(seeds):
        for name, case in {**SAME, **DIFFERENT}.items():
            torch.manual_seed(seed)
            pair, is_same = case(), name in SAME
            result, is_close = gradproof.compare(*pair), allclose(*pair)
            is_sure = result.verdict != "inconclusive"
            outcome = ("wrong", "right")[bool(result) == is_same] if is_sure else "inconclusive"
            counts[f"compare {outcome}"] += 1
            counts["allclose " + ("wrong", "right")[is_close == is_same]] += 1
            if outcome != "right":
                print(f"{name}, seed {seed}: {result.verdict}: {result.reason}")
    print(f"\n{len(SAME) + len(DIFFERENT)} pairs, {seeds} seeds: {dict(sorted(counts.items()))}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
