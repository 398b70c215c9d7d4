"""Running a user's function again and again, at any precision, without leaving a trace."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradproof._torch import private, trees
from gradproof.numeric import floats
from gradproof.numeric.errors import quote
from gradproof.numeric.rerun.copies import Adjust, Copies
from gradproof.numeric.rerun.dispatch_mode import Kernels, NativeRun
from gradproof.numeric.rerun.function_mode import Calls, Observer, enter
from gradproof.numeric.rerun.snapshot import State

Values = dict[str, Tensor]  # real float64 copies of the outputs, by path
GRADIENT = "gradient of "  # starts the name of a gradient among such values
# The weight of a lone scalar output. With 1, a backward that ignores its argument would pass.
SCALAR_WEIGHT = -0.5


@dataclass
class Run:
    """One call of the function. `gradients` works until its `with` block ends."""

    calls: Calls
    kernels: Kernels
    outputs: dict[str, Tensor] = field(default_factory=dict)  # real, and still in the graph
    values: Values = field(default_factory=dict)
    numbers: set[str] = field(default_factory=set)  # outputs that were not tensors
    others: dict[str, Any] = field(default_factory=dict)  # outputs that hold no numbers

    @property
    def copies(self) -> Copies:
        return self.calls.copies

    def backward(self, weights: Mapping[str, Tensor], leaves: list[Tensor]) -> list[Tensor | None]:
        """The gradient of the weighted sum of the outputs; None where autograd gives none."""
        live = {name: self.outputs[name] for name in weights if self.outputs[name].requires_grad}
        if not live or not leaves:
            return [None] * len(leaves)
        seeds = [weights[name].to(output.dtype) for name, output in live.items()]
        with self.calls.active(), self.kernels:
            found = private.gradients(list(live.values()), seeds, leaves)
        return [None if grad is None else trees.real(grad.detach().to_dense()) for grad in found]

    def gradients(self, weights: Mapping[str, Tensor]) -> dict[int, Tensor | None]:
        """The gradient for every outside tensor that was used and asks for one."""
        copies = self.copies
        wanted = [(key, twin) for key, twin in copies.copies.items() if key in copies.used]
        wanted = [(key, twin) for key, twin in wanted if twin.requires_grad]
        for _, twin in wanted:
            twin.grad = None
        exposed = [(key, copies.originals[key]) for key in copies.exposed]
        found = self.backward(weights, [leaf for _, leaf in wanted + exposed])
        # A reversible layer calls `backward` from inside its own, which fills `.grad` instead.
        found += [twin.grad if twin.is_leaf else None for _, twin in wanted]
        totals: dict[int, Tensor | None] = {}
        for (key, _), part in zip(wanted + exposed + wanted, found, strict=True):
            total = totals.get(key)
            totals[key] = total if part is None else part if total is None else total + part
        return totals


class Rerunner:
    """A function and its inputs. Every run starts from the state that the caller left."""

    def __init__(self, name: str, fn: Any, inputs: Sequence[Any], *, objects: bool = True) -> None:
        if not callable(fn):
            raise TypeError(f"{name}: expected a function or module, not {type(fn).__name__}")
        self.name, self.fn, self.inputs, self.objects = name, fn, tuple(inputs), objects
        self.native_run = NativeRun()
        self.runs = 0
        self.forced: set[int] = set()
        self.tensors: dict[int, Tensor] = {}  # every outside tensor seen, by id
        self.input_names: dict[int, str] = {}
        self._spare: dict[int, Tensor] = {}
        self._state = State()
        self._state.include(fn)
        for place, value in enumerate(inputs):
            root = f"input {place}" if len(inputs) > 1 else "input"
            self._state.include(value, root)
            for path, leaf in trees.named(value, root, objects=True):
                if isinstance(leaf, Tensor):
                    self.input_names.setdefault(id(leaf), path)
                    self.tensors[id(leaf)] = leaf

    def name_of(self, key: int) -> str:
        name = self.input_names.get(key) or self._state.names.get(key)
        return name or f"a tensor of shape {tuple(self.tensors[key].shape)}"

    def differentiable_inputs(self) -> list[int]:
        """The inputs to ask a gradient for: none if the user has already chosen some."""
        inputs = {key: self.tensors[key] for key in self.input_names}
        if any(tensor.requires_grad for tensor in inputs.values()):
            return []
        return [k for k, t in inputs.items() if trees.is_float(t) and t.layout == torch.strided]

    def force(self, keys: Sequence[int], attempt: Callable[[], object]) -> dict[int, str]:
        """Ask a gradient for as many of `keys` as `attempt` can bear, and say why not the rest.

        An error that `attempt` raises regardless is the user's own, and passes through.
        """
        self.forced = set(keys)
        try:
            attempt()
            return {}
        except Exception:
            if not keys:
                raise
        self.forced = set()
        attempt()
        refused = {}
        for key in keys:
            self.forced.add(key)
            try:
                attempt()
            except Exception as error:  # Some arguments, like class weights, refuse a gradient.
                self.forced.remove(key)
                refused[key] = quote(error)
        attempt()
        return refused

    @contextmanager
    def run(
        self,
        dtype: torch.dtype | None = torch.float64,
        *,
        bits: int | None = None,
        adjust: Adjust | None = None,
        observers: Sequence[Observer] = (),
        seed: int | None = None,
    ) -> Iterator[Run]:
        """Call the function in `dtype`, or as written if that is None. Do that one first."""
        self.runs += 1
        copies = Copies(dtype, adjust, self.forced, self._spare)
        run = Run(
            Calls(copies, self.native_run, self._state), Kernels(copies, self.native_run, bits)
        )
        with ExitStack() as stack:
            stack.callback(self._state.restore)
            stack.callback(copies.release)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if seed is not None:
                torch.default_generator.manual_seed(seed)
            hook = torch.nn.modules.module.register_module_forward_pre_hook(self._meet)
            try:
                with run.calls.active(observers), run.kernels:
                    inputs = private.map_inputs(lambda t: self._input(copies, t), self.inputs)
                    result = enter(self.fn, inputs)
            finally:
                hook.remove()
                self.tensors.update(copies.originals)
            self._collect(result, run)
            yield run

    def values(self, dtype: torch.dtype | None = torch.float64, **options: Any) -> Values:
        with self.run(dtype, **options) as run:
            return run.values

    def _meet(self, module: torch.nn.Module, args: object) -> None:
        self._state.include(module, type(module).__name__)

    def _input(self, copies: Copies, tensor: Tensor) -> Tensor:
        with private.unobserved():
            is_plain = id(tensor) in self.forced or not tensor.is_leaf
        twin = copies.of(tensor)
        copies.use(twin)
        if not is_plain:
            return twin
        with private.above_kernels():  # The function may write to it, which a leaf would refuse.
            return twin.clone()

    def _collect(self, result: Any, run: Run) -> None:
        leaves = list(trees.named(result, "output", objects=self.objects))
        for path, leaf in leaves or trees.named(result, "output", objects=True):
            if isinstance(leaf, Tensor):
                leaf = run.calls.stand_in(leaf)
                run.copies.use(leaf)
            tensor = trees.as_tensor(leaf)
            if tensor is None:
                run.others[path] = leaf
                continue
            if not isinstance(leaf, Tensor):
                run.numbers.add(path)
            run.outputs[path] = trees.real(tensor)
            run.values[path] = run.outputs[path].detach().to(torch.float64, copy=True)


def nudging(bits: int, seed: int) -> Adjust:
    """Move every outside number by about one part in `2 ** bits`."""
    return lambda _, twin: floats.nudge(twin, bits, seed) if trees.is_float(twin) else None
