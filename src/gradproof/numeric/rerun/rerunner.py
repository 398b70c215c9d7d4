"""Running a user's function again and again, at any precision, without leaving a trace."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradproof._torch import private, private_numeric, trees
from gradproof._torch.patches import Patch
from gradproof.numeric import floats
from gradproof.numeric.errors import Failed, Inconclusive, call_theirs, their_errors_as_failed
from gradproof.numeric.rerun import foreign
from gradproof.numeric.rerun.copies import Adjust, Copies
from gradproof.numeric.rerun.dispatch_mode import Kernels, NativeRun
from gradproof.numeric.rerun.function_mode import Calls, Observer, PathEntry, enter
from gradproof.numeric.rerun.snapshot import State
from gradproof.report import wording

Values = dict[str, Tensor]  # real copies of the outputs in the widest dtype, by path
GRADIENT = "gradient of "  # starts the name of a gradient among such values
# The weight of a lone scalar output. With 1, a backward that ignores its argument would pass.
SCALAR_WEIGHT = -0.5


@dataclass
class Run:
    """One call of the function. `gradients` works until its `with` block ends."""

    calls: Calls
    kernels: Kernels
    is_bare: bool  # no mode is active, so compiled code runs as it is
    given: dict[int, Tensor] = field(default_factory=dict)  # what it got for each input
    returned: list[Tensor] = field(default_factory=list)  # the very tensors
    outputs: dict[str, Tensor] = field(default_factory=dict)  # real, and still in the graph
    values: Values = field(default_factory=dict)
    numbers: set[str] = field(default_factory=set)  # outputs that were not tensors
    others: dict[str, Any] = field(default_factory=dict)  # outputs that hold no numbers

    @property
    def copies(self) -> Copies:
        return self.calls.copies

    @contextmanager
    def watching(self, observers: Sequence[Observer] = ()) -> Iterator[None]:
        native_run = self.calls.native_run
        with ExitStack() as stack:
            if not self.is_bare:
                stack.enter_context(self.calls.active(observers))
                stack.enter_context(self.kernels)
            if self.copies.dtype is None and not (self.is_bare or native_run.foreign):
                stack.enter_context(foreign.noticing_extensions(native_run.met_foreign_code))
            yield

    def backward(self, weights: Mapping[str, Tensor], leaves: list[Tensor]) -> list[Tensor | None]:
        """The gradient of the weighted sum of the outputs; None where autograd gives none."""
        live = {name: self.outputs[name] for name in weights if self.outputs[name].requires_grad}
        if not live or not leaves:
            return [None] * len(leaves)
        # Some kernels write their result over the gradient that they are given.
        seeds = [weights[name].to(output.dtype, copy=True) for name, output in live.items()]
        for seed in seeds:
            self.copies.adopt(seed)
        with their_errors_as_failed(), self.watching():
            # Compiled code frees its graph as it goes, and refuses to keep it.
            keep = not self.is_bare
            found = call_theirs(private.gradients, list(live.values()), seeds, leaves, keep)
        return [None if grad is None else trees.real(grad.detach().to_dense()) for grad in found]

    def gradients(self, weights: Mapping[str, Tensor]) -> dict[int, Tensor | None]:
        """The gradient for every outside tensor that was used and asks for one."""
        copies = self.copies
        copied = {k: t for k, t in copies.copies.items() if k in copies.used and t.requires_grad}
        for copy in copied.values():
            copy.grad = None
        leaves = [*copied.values(), *(copies.originals[key] for key in copies.exposed)]
        parts = list(zip([*copied, *copies.exposed], self.backward(weights, leaves), strict=True))
        # A reversible layer calls `backward` from inside its own, which fills `.grad` instead.
        parts += [(key, copy.grad) for key, copy in copied.items() if copy.is_leaf]
        return _summed(parts)


class Rerunner:
    """A function and its inputs. Every run starts from the state that the caller left."""

    def __init__(
        self,
        name: str,
        fn: Any,
        inputs: Sequence[Any],
        *,
        objects: bool = True,
        with_grads: bool = False,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"{name}: expected a function or module, not {type(fn).__name__}")
        self.name, self.fn, self.inputs, self.objects = name, fn, tuple(inputs), objects
        self.native_run = NativeRun()
        self.runs = 0
        self.forced: set[int] = set()
        self.tensors: dict[int, Tensor] = {}  # every outside tensor seen, by id
        self.input_names: dict[int, str] = {}
        self.spare: dict[int, Tensor] = {}
        self._with_grads = with_grads
        self._modules: list[torch.nn.Module] = []  # that are running, outermost first
        self._paths: dict[torch.dtype | None, set[PathEntry]] = {}  # of the latest forward passes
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

    def names_of(self, keys: Iterable[int]) -> str:
        return wording.some([self.name_of(key) for key in keys], 4)

    @property
    def running_module(self) -> str | None:
        """The name and class of the innermost module whose forward is running."""
        if not self._modules:
            return None
        name, kind = self._state.names[id(self._modules[-1])], type(self._modules[-1]).__name__
        return f"{name} ({kind})" if name not in ("", kind) else kind

    @property
    def branches_on_dtype(self) -> bool:
        """Did the float64 run make other calls than the run as written?"""
        if not self.native_run.may_branch_on_dtype:
            return False
        # Numbers that come out of tensors change with the precision, and prove nothing.
        length = 2 if self.native_run.may_branch or self.native_run.exports else 3
        written, precise = (
            {entry[:length] for entry in self._paths[dtype]} for dtype in (None, torch.float64)
        )
        return written != precise

    def differentiable_inputs(self) -> list[int]:
        """The inputs to ask a gradient for: none if the user has already chosen some."""
        inputs = {key: self.tensors[key] for key in self.input_names}
        if any(tensor.requires_grad for tensor in inputs.values()):
            return []
        return [k for k, t in inputs.items() if trees.is_float(t) and t.layout == torch.strided]

    def force(self, keys: Sequence[int], attempt: Callable[[], object]) -> dict[int, str]:
        """Ask a gradient for as many of `keys` as `attempt` can bear, and say why not the rest.

        A failure that `attempt` meets regardless is the user's own, and passes through.
        """
        self.forced = set(keys)
        try:
            attempt()
            return {}
        except Failed:
            if not keys:
                raise
        self.forced = set()
        attempt()
        refused = {}
        for key in keys:
            self.forced.add(key)
            try:
                attempt()
            except Failed as error:  # Some arguments, like class weights, refuse a gradient.
                self.forced.remove(key)
                refused[key] = str(error)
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
        bare: bool = False,
    ) -> Iterator[Run]:
        """Call the function in `dtype`, or as written if that is None. Do that one first.

        A `bare` run has no modes: it is quick, and compiled code runs as it is and not eagerly.
        Raises `Failed` if the function does.
        """
        if dtype is not None and self.native_run.foreign:
            raise Failed(self.native_run.foreign)
        for device in {t.device for t in self.tensors.values()} if dtype == torch.float64 else ():
            if floats.widest(device) != dtype:
                raise Failed(f"{device.type} has no float64")
        self.runs += 1
        native_run = self.native_run
        copies = Copies(dtype, adjust, self.forced, self.spare, self._with_grads)
        run = Run(Calls(copies, native_run, self._state), Kernels(copies, native_run, bits), bare)
        with ExitStack() as stack:
            stack.callback(self._state.restore)
            stack.callback(copies.release)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            if seed is not None:
                torch.default_generator.manual_seed(seed)
            if bare:
                self._lend_copies(copies, stack)
            else:
                stack.enter_context(foreign.compiled_code_run_eagerly(native_run.met_compiled_code))
            self._collect(self._call(run, observers), run)
            if not bare:
                self._paths[dtype] = set(run.calls.path)
            if dtype is None:
                native_run.used |= copies.used
                native_run.written |= {key for key, t in run.given.items() if private.version(t)}
            yield run

    def _call(self, run: Run, observers: Sequence[Observer]) -> Any:
        with ExitStack() as stack:
            stack.callback(self.tensors.update, run.copies.originals)
            if not run.is_bare:
                # A global hook would do, but compiled modules warn of those.
                patch = Patch(torch.nn.Module, "__call__", self._meeting_modules)
                patch.apply()
                stack.callback(patch.undo)
            with their_errors_as_failed(), run.watching(observers):
                return enter(
                    self.fn, private_numeric.map_inputs(lambda t: self._input(run, t), self.inputs)
                )

    @property
    def is_predictable(self) -> bool:
        """Does it use the same plain tensors at every point? Then a bare run can harm none."""
        return not self.native_run.may_branch and all(
            type(tensor) in (Tensor, torch.nn.Parameter)
            and tensor.layout == torch.strided
            and (tensor.is_leaf or key in self.input_names)
            and not tensor.is_inference()
            for key, tensor in self.tensors.items()
        )

    def _lend_copies(self, copies: Copies, stack: ExitStack) -> None:
        """The earlier runs have shown which tensors the function uses."""
        copies.used |= self.native_run.used
        for key, tensor in self.tensors.items():
            if not tensor.is_leaf and key not in self.input_names:
                raise Inconclusive(
                    f"{self.name} is compiled, and uses {self.name_of(key)}, which has a history "
                    "of its own. Pass that tensor as an input"
                )
            if key not in self.forced and tensor.is_leaf and not tensor.is_inference():
                stack.enter_context(copies.lent_to(tensor))

    def values(self, dtype: torch.dtype | None = torch.float64, **options: Any) -> Values:
        with self.run(dtype, **options) as run:
            return run.values

    def _meeting_modules(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def meet(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            self._state.include(module, type(module).__name__)
            self._modules.append(module)
            try:
                return call_theirs(call, module, *args, **kwargs)
            finally:
                self._modules.pop()

        return meet

    def _input(self, run: Run, tensor: Tensor) -> Tensor:
        if id(tensor) not in run.given:
            with private.unobserved():
                is_plain = id(tensor) in self.forced or not tensor.is_leaf
            copy = run.copies.of(tensor)
            run.copies.use(copy)
            # The function may write to it, which a leaf would refuse. The compiler prefers leaves.
            is_plain &= not run.is_bare or id(tensor) in self.native_run.written
            with private_numeric.above_kernels():
                run.given[id(tensor)] = copy.clone() if is_plain else copy
        return run.given[id(tensor)]

    def _collect(self, result: Any, run: Run) -> None:
        leaves = list(trees.named(result, "output", objects=self.objects))
        for path, leaf in leaves or trees.named(result, "output", objects=True):
            if isinstance(leaf, Tensor) and not run.is_bare:
                leaf = run.calls.stand_in(leaf)
                run.copies.use(leaf)
            tensor = trees.as_tensor(leaf)
            if tensor is None:
                run.others[path] = leaf
                continue
            if not isinstance(leaf, Tensor):
                run.numbers.add(path)
            run.returned.append(tensor)
            run.outputs[path] = trees.real(tensor)
            run.values[path] = floats.precise(run.outputs[path].detach(), copy=True)


def nudging(bits: int, seed: int) -> Adjust:
    """Move every outside number by about one part in `2 ** bits`."""
    return lambda _, copy: floats.nudge(copy, bits, seed) if trees.is_float(copy) else None


def _summed(parts: list[tuple[int, Tensor | None]]) -> dict[int, Tensor | None]:
    totals: dict[int, Tensor | None] = {}
    for key, part in parts:
        total = totals.get(key)
        totals[key] = total if part is None else part if total is None else total + part
    return totals
