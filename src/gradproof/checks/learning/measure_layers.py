"""Looks at the layers in the first steps: their inputs, their initial weights and their units."""

from __future__ import annotations

import itertools
import math
from functools import partial

import torch

from gradproof._torch import private, stats
from gradproof._torch.operations import tensors_in
from gradproof.capture.check import BackwardCall, Check, Operation
from gradproof.capture.hooks.context import Context
from gradproof.capture.state.steps import RunningStep
from gradproof.checks.learning.records import FIRST_STEPS, Layer, Layers
from gradproof.checks.learning.tensors import module_calls, readable, rms, rows
from gradproof.source.frames import frames
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import Value
from gradproof.trace.training import Leaf

CONVOLUTIONS = frozenset({"conv1d", "conv2d", "conv3d"})
RECURRENT = optable.RECURRENT | {"lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"}
WEIGHTED = CONVOLUTIONS | RECURRENT | {"linear"}
_NORMALISATIONS = frozenset({"batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm"})
_ACTIVATIONS = frozenset({"sigmoid", "tanh", "relu"})
_USES = WEIGHTED | _NORMALISATIONS | _ACTIVATIONS
_WRITES = optable.INITIALISERS | {"copy", "mul", "set_data"}
_SATURATED = math.tanh(2)  # a sigmoid is this close to its limits beyond 4, as tanh is beyond 2
_MOST_LAYERS = 32
_MOST_ACTIVATIONS = 6
_MOST_REPEATS = 32  # calls of known layers in one pass; a loop has shown all of itself by then
_LEAST_SAMPLES = 8
_CORNER = 64  # the rows and columns of a weight in which equal units are looked for


class LayerStates(Check):
    """Each measurement reads a few rows, and none is made after the first steps."""

    subject = "the scale of the inputs, the initial weights and the units"
    rules = ("data-scale", "bad-initialisation", "rate-too-high", "not-learning")
    operations = _USES | _WRITES

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._layers = self.trace.run_records[Layers]
        self._initialised: dict[int, Site] = {}  # by storage
        self._outputs: dict[Value, tuple[Layer, int]] = {}  # of this pass, with the units' axis
        self._measured: dict[Layer, int] = {}  # the step in which its units were last looked at
        self._used: set[Leaf] = set()  # in this pass
        self._repeats = 0
        self._corners: dict[Layer, torch.Tensor] = {}  # of the weights that start with equal units

    def write(self, call: Operation) -> None:
        written = call.args[0] if call.args else call.kwargs.get("tensor")
        if self.trace.backward_calls or not isinstance(written, torch.Tensor) or written.dim() < 2:
            return
        storage = private.storage_id(written)
        callers = [each.f_code.co_name for each in itertools.islice(frames(call.frame), 4)]
        site = self.context.recorder.sites.at(call.frame)
        if call.op.name == "set_data":
            is_moved = bool(site.library)  # to another device or type, by Module.to
            origin = self._initialised.pop(storage, None) if is_moved else site
            if origin and isinstance(call.args[1], torch.Tensor):
                self._initialised[private.storage_id(call.args[1])] = origin
        elif "reset_parameters" in callers or "_load_from_state_dict" in callers:
            self._initialised.pop(storage, None)
        else:
            self._initialised[storage] = site

    def operation(self, call: Operation) -> None:
        name = call.op.name
        if not call.args or not torch.is_grad_enabled():
            return
        if name in WEIGHTED:
            self._layer(call)
        elif name in _ACTIVATIONS or name in _NORMALISATIONS:
            result = self.value_of(call.result)
            found = self._outputs.get(result.inputs[0]) if result and result.inputs else None
            if found and name in _NORMALISATIONS:
                found[0].is_normalised = True
            elif found:
                self._units(*found, name, call.result)

    def _layer(self, call: Operation) -> None:
        source = self.value_of(call.args[0])
        if source is not None:
            self._layers.hidden |= source.leaves
        matrices = (each for each in tensors_in(call.args[1:]) if each.dim() > 1)
        weight = next((each for each in matrices if isinstance(each, torch.nn.Parameter)), None)
        leaf = None if weight is None else self.context.recorder.registry.known_leaf(weight)
        if weight is None or leaf is None or source is None or not leaf.trainable:
            return
        self._repeats += leaf in self._used
        self._used.add(leaf)
        if self._repeats > _MOST_REPEATS and self.trace.backward_calls:
            self.listen_to(())
        layer = self._layers.by_weight.get(leaf)
        if layer is None and len(self._layers.by_weight) < _MOST_LAYERS:
            site = self.context.recorder.sites.at(call.frame)
            initialised = self._initialised.get(private.storage_id(weight))
            layer = Layer(leaf, site, call.op.name in RECURRENT, initialised)
            self._layers.by_weight[leaf] = layer
            self._first_look(layer, weight)
            if not (source.in_graph or source.from_weights or source.cuts):
                self._read_data(layer, call.args[0])
                for _, caller in module_calls(call.frame)[-1:]:
                    layer.fed_at = self.context.recorder.sites.deep(caller)
        if layer is not None and (result := self.value_of(call.result)) is not None:
            self._outputs[result] = layer, 1 - weight.dim() if call.op.name in CONVOLUTIONS else -1

    def _first_look(self, layer: Layer, weight: torch.Tensor) -> None:
        values, some = readable(weight), stats.sample(weight)
        if values is not None and some is not None:
            corner = _corner(values)
            gain = rms(some) * math.sqrt(values[0].numel())
            self.later(
                partial(self._note_weights, layer, corner), [gain, _share_of_equal_rows(corner)]
            )

    def _note_weights(self, layer: Layer, corner: torch.Tensor, numbers: list[float]) -> None:
        layer.gain, share = numbers
        if share >= 0.5 and len(corner) >= 4:
            self._corners[layer] = corner

    def _read_data(self, layer: Layer, data: torch.Tensor) -> None:
        def note(numbers: list[float]) -> None:
            layer.input_rms, layer.input_peak = min(numbers), numbers[1]  # squares may overflow

        if (values := readable(data)) is not None:
            self.later(note, [rms(values[:32]), values[:32].abs().max().float()])

    def _units(self, layer: Layer, axis: int, activation: str, output: torch.Tensor) -> None:
        """An in-place activation has overwritten its input, so its output is what is read."""
        last, values = self._measured.get(layer), readable(output)
        is_due = last is None and len(self._measured) < _MOST_ACTIVATIONS
        is_due |= last is not None and last < self.trace.step >= FIRST_STEPS - 2
        if not is_due or values is None or values.dim() < 2:
            return
        self._measured[layer] = self.trace.step
        some = rows(values, axis)
        if len(some) < _LEAST_SAMPLES:
            return
        if activation == "relu":
            is_stuck = (some > 0).all(0) | (some == 0).all(0)
        else:
            centred = 2 * some - 1 if activation == "sigmoid" else some
            is_stuck = (centred.abs() > _SATURATED).all(0)
        layer.activation = activation
        self.later(layer.stuck.extend, [is_stuck.float().mean()])

    def after_backward(self, call: BackwardCall) -> None:
        if self.operations or self._repeats:
            self._outputs, self._initialised, self._used, self._repeats = {}, {}, set(), 0
            wanted = () if self.trace.step > FIRST_STEPS else _USES
            if wanted is not self.operations:
                self.listen_to(wanted)

    def after_step(self, step: RunningStep) -> None:
        """Units that stay equal have had the same update. Equal weights alone show nothing."""
        if step.step.number > FIRST_STEPS:
            self._corners.clear()
        for layer, before in self._corners.items():
            now = readable(self.context.recorder.registry.tensor_of(layer.weight))
            if now is not None and now.shape == layer.weight.shape:
                change = _corner(now) - before.to(now.device)
                self.later(
                    layer.copies.extend, [_share_of_equal_rows(change, must_differ_from_zero=True)]
                )


def _corner(weight: torch.Tensor) -> torch.Tensor:
    return weight[:_CORNER].flatten(1)[:, :_CORNER].to(torch.float32, copy=True)


def _share_of_equal_rows(matrix: torch.Tensor, must_differ_from_zero: bool = False) -> torch.Tensor:
    """The share of rows that equal the next row."""
    gaps, sizes = (matrix[1:] - matrix[:-1]).norm(dim=1), matrix[1:].norm(dim=1)
    are_equal: torch.Tensor = gaps < 1e-3 * sizes if must_differ_from_zero else gaps == 0
    return are_equal.float().mean()
