"""Which parameters the gradient was seen to reach, and which of the others matter."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradproof.report.model import Parameter


@dataclass(frozen=True)
class Coverage:
    """A run's parameters, as the verdict counts them. Frozen and empty ones are in no list."""

    reached: list[Parameter]
    missed: list[Parameter]  # meant to train, but not seen to get a gradient
    idle_models: list[str]  # no part of these trains: a teacher, a target network

    @property
    def expected(self) -> int:
        return len(self.reached) + len(self.missed)


def coverage(parameters: list[Parameter]) -> Coverage:
    trainable = list(filter(_is_trainable, parameters))
    training = {_model(p) for p in trainable if p.state != "idle"}
    models = dict.fromkeys(map(_model, trainable))
    return Coverage(
        reached=list(filter(has_gradient, trainable)),
        missed=[p for p in trainable if not has_gradient(p) and _model(p) in training],
        idle_models=[name for name in models if name not in training],
    )


def has_gradient(parameter: Parameter) -> bool:
    """Was it seen to get a gradient that is finite and not zero?"""
    measured = any(norm and math.isfinite(norm) for norm in parameter.gradient_norms)
    return measured and parameter.reached and parameter.state != "starved"


def _is_trainable(parameter: Parameter) -> bool:
    return parameter.state != "frozen" and 0 not in parameter.shape


def _model(parameter: Parameter) -> str:
    return parameter.model or parameter.name.partition(".")[0]
