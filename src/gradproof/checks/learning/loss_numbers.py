"""The numbers that describe one call of a loss function, and the misuses that they show."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gradproof.capture.check import Operation
from gradproof.checks.learning.evidence import REGRESSION
from gradproof.checks.learning.records import Misuse
from gradproof.checks.learning.tensors import rms, rows

CATEGORICAL = frozenset({"cross_entropy", "nll_loss"})
BINARY = frozenset({"binary_cross_entropy", "binary_cross_entropy_with_logits"})
LOSSES = CATEGORICAL | BINARY | REGRESSION | {"kl_div"}
RANGES = {  # of an activation's output
    "sigmoid": (0.0, 1.0),
    "softmax": (0.0, 1.0),
    "tanh": (-1.0, 1.0),
    "relu": (0.0, math.inf),
    "softplus": (0.0, math.inf),
    "log_softmax": (-math.inf, 0.0),
}
_TOLERANCE = 0.02  # bfloat16 rounds a sum of probabilities by up to 0.01

Numbers = dict[str, Any]  # single-element tensors here, and floats once they have been read


@dataclass
class Targets:
    """Running sums of the targets of one line. The best constant prediction is their mean."""

    total: torch.Tensor
    calls: int = 0
    chances: Any = 0.0  # for a regression, the sum over the calls

    def mean_with(self, mean: torch.Tensor) -> torch.Tensor:
        if (mean.shape, mean.device) != (self.total.shape, self.total.device) or not self.calls:
            self.total, self.calls, self.chances = torch.zeros_like(mean), 0, 0.0
        self.total, self.calls = self.total + mean, self.calls + 1
        return self.total / self.calls


def measure(
    call: Operation, prediction: torch.Tensor, target: torch.Tensor, producer: str, seen: Targets
) -> Numbers:
    name, options = call.op.name, call.kwargs
    if name in CATEGORICAL or name == "kl_div":
        numbers = _distributions(call, prediction, target, seen)
    else:
        numbers = _elementwise(call, target.float(), producer, seen)
    is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
    if is_legacy or options.get("pos_weight") is not None:
        numbers.pop("chance", None)
    total = call.result.detach().float().sum()
    is_mean = options.get("reduction", "mean") == "mean"
    numbers["value"] = total if is_mean else total / numbers.get("trained", target.numel())
    return numbers


def _distributions(
    call: Operation, prediction: torch.Tensor, target: torch.Tensor, seen: Targets
) -> Numbers:
    axis = -1 if call.op.name == "kl_div" or prediction.dim() == 1 else 1
    some = rows(prediction, axis)
    numbers: Numbers = {"low": some.min(), "high": some.max(), "sum_gap": _gap(some)}
    if call.op.name != "cross_entropy":
        numbers["exp_sum_gap"] = _gap(some.exp())
    if target.is_floating_point():
        soft = rows(target, axis) if target.dim() else target.reshape(1, 1)
        numbers |= {"target_low": soft.min(), "target_high": soft.max()}
        numbers["negative_share"] = (soft < 0).float().mean()
        if call.op.name == "kl_div":
            return numbers | {"last_axis_gap": _gap(soft)}
        numbers |= {"target_gap": _gap(soft), "last_axis_gap": _gap(rows(target, -1))}
        numbers["trained"], counts = target.numel() / soft.shape[1], soft.sum(0)
    else:
        labels = target.reshape(-1).long()
        is_trained = (labels != call.kwargs.get("ignore_index", -100)).float()
        numbers |= {"labels": len(labels), "trained": is_trained.sum()}
        counts = some.new_zeros(some.shape[1])
        counts.index_add_(0, labels.clamp(0, len(counts) - 1), is_trained)  # bincount would wait
    if (weights := call.kwargs.get("weight")) is not None:
        counts = counts * weights.detach()
    shares = seen.mean_with(counts)
    # A few labels out of a large vocabulary say nothing of how they are spread.
    is_sparse = seen.total.sum() < 3 * (shares > 0).sum()
    entropy = _entropy(shares / shares.sum()).sum()
    return numbers | {"chance": entropy.masked_fill(is_sparse, math.log(len(counts)))}


def _elementwise(call: Operation, target: torch.Tensor, producer: str, seen: Targets) -> Numbers:
    columns = rows(target, 1) if target.dim() == 2 else rows(target.reshape(-1, 1), 1)
    mean = seen.mean_with(columns.mean(0))
    low, high = target.aminmax()
    numbers: Numbers = {"target_low": low, "target_high": high, "target_rms": rms(columns)}
    if call.kwargs.get("weight") is not None:  # it may mask the targets
        return {}
    if call.op.name in BINARY:
        return numbers | {"chance": (_entropy(mean) + _entropy(1 - mean)).mean()}
    shape = {name: call.kwargs[name] for name in ("beta", "delta") if name in call.kwargs}
    seen.chances = seen.chances + call.function(mean.expand_as(columns), columns, **shape)
    numbers["chance"] = seen.chances / seen.calls
    if producer in RANGES:  # the least loss that the output can reach, over the chance level
        floor = call.function(columns.clamp(*RANGES[producer]), columns, **shape)
        numbers["floor"] = floor / numbers["chance"]
    return numbers


def _gap(matrix: torch.Tensor) -> torch.Tensor:
    """How far the rows are from summing to 1."""
    return (matrix.sum(1) - 1).abs().max()


def _entropy(shares: torch.Tensor) -> torch.Tensor:
    return -torch.xlogy(shares, shares)


def misuses(
    function: str, producer: str, numbers: Numbers, is_log_target: bool, is_other_axis: bool
) -> Iterator[Misuse]:
    """`is_other_axis`: a softmax behind the prediction ran along an axis of another size."""

    def exceeds(name: str, limit: float) -> bool:
        return bool(numbers.get(name, math.nan) > limit)

    low, high = numbers.get("target_low", 0.0), numbers.get("target_high", 0.0)
    are_probabilities = numbers.get("low", -1) >= 0 and numbers["sum_gap"] < _TOLERANCE
    if numbers.get("trained") == 0:
        yield Misuse.ALL_IGNORED
    if function in ("cross_entropy", "binary_cross_entropy_with_logits"):
        if are_probabilities or producer in ("softmax", "sigmoid", "relu"):
            yield Misuse.SQUASHED_LOGITS
    elif function in ("nll_loss", "kl_div"):
        if exceeds("high", _TOLERANCE) and producer != "log":
            yield Misuse.NOT_LOG_PROBABILITIES
        elif is_other_axis and exceeds("exp_sum_gap", _TOLERANCE):
            if not exceeds("last_axis_gap", _TOLERANCE):  # else the targets run along it too
                yield Misuse.WRONG_AXIS
    if function == "kl_div" and is_log_target:
        if low >= 0 and high > _TOLERANCE:
            yield Misuse.TARGET_NOT_LOGS
    elif exceeds("negative_share", 0.2) or (function in BINARY and (low < -0.5 or high > 1.5)):
        yield Misuse.TARGET_NOT_PROBABILITIES
    elif exceeds("target_gap", _TOLERANCE) and numbers["last_axis_gap"] < _TOLERANCE:
        yield Misuse.TARGET_AXIS
    if exceeds("floor", 0.1):
        yield Misuse.OUT_OF_REACH
