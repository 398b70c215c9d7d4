"""Changes the value at one cut a little, and logs what each backward pass then computes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gradproof._torch import private, stats
from gradproof._torch.graph import leaves_behind
from gradproof._torch.operations import describe, tensors_in
from gradproof._torch.patches import Patch
from gradproof.runner.exchange import Listener, Place, Record
from gradproof.runner.probe import Probe, Reading
from gradproof.source.frames import Sites

_SIZE = 0.05  # relative; large enough to show in float32, small enough to stay in range


class Perturbation(TorchFunctionMode):
    """Changes what the probe's instruction computes. With no place, the run stays plain."""

    def __init__(self, probe: Probe, record: Record, listener: Listener) -> None:
        self._place, self._backwards = probe.place, probe.backwards
        self._record, self._listener = record, listener
        self._readings: list[Reading] = []
        self._sites = Sites()
        self._generator = torch.Generator().manual_seed(0)
        self._nudged = False
        owner, name = private.ENGINE
        Patch(owner, name, self._logged).apply()
        private.add_mode(self)

    def finish(self, error: BaseException | None, is_abrupt: bool, is_alone: bool) -> None:
        """Nothing is left to do: each reading is in the record already."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self._place is None or torch.compiler.is_compiling():
            return result
        op = describe(func)
        if op.metadata_only or op.in_place or not self._is_here(func):
            return result
        outputs = tensors_in([result])
        if op.escape is not None or not all(output.is_floating_point() for output in outputs):
            if not args or not torch.is_tensor(args[0]) or not args[0].is_floating_point():
                return result
            size = _SIZE if op.escape is not None else 1.0  # a choice ignores small changes
            return func(self._moved(args[0], size), *args[1:], **kwargs)
        if torch.is_tensor(result) and result.grad_fn is None:
            return self._moved(result, _SIZE).requires_grad_(result.requires_grad)
        return result

    def _is_here(self, func: Any) -> bool:
        instruction = self._sites.at(self._sites.caller(sys._getframe(1), func)).instruction
        return Place.of(instruction) == self._place

    def _moved(self, tensor: torch.Tensor, size: float) -> torch.Tensor:
        """Shrunk element by element, which keeps signs and probabilities valid; zeros move up."""
        self._nudged = True
        noise = torch.rand(tensor.shape, generator=self._generator, device="cpu").to(tensor)
        values = tensor.detach()
        return torch.where(values == 0, size * noise, values * (1 - size * (1 + noise) / 2))

    def _logged(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def run_and_log(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            results = run(outputs, *args, **kwargs)
            if kwargs.get("accumulate_grad") and not private.in_backward():
                with private.unwatched():
                    leaves = leaves_behind(outputs)
                    grads = stats.fingerprints(
                        [leaf.grad for leaf in leaves if leaf.grad is not None]
                    )
                    losses = [float(output.detach().sum().real) for output in tensors_in(outputs)]
                self._log(Reading(str(losses), sorted(map(str, grads)), self._nudged))
            return results

        return run_and_log

    def _log(self, reading: Reading) -> None:
        if not self._record.has_seen_enough:
            self._readings.append(reading)
            self._record.result = self._readings
            self._listener.progressed("")
            if len(self._readings) >= self._backwards:
                self._listener.has_seen_enough()
