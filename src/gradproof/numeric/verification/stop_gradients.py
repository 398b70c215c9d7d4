"""Holding deliberate stop-gradients constant while the inputs move."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof._torch import private, trees
from gradproof.numeric.errors import Failed
from gradproof.numeric.rerun.copies import Adjust
from gradproof.numeric.rerun.function_mode import Call, Observer, Proceed, is_live, site
from gradproof.numeric.rerun.rerunner import Rerunner, Values
from gradproof.source.sites import Instruction
from gradproof.trace import optable


class Holds(NamedTuple):
    """Which stop-gradients count as deliberate."""

    at: Callable[[Instruction], bool]
    # The custom Functions that are straight-through estimators, each with its soft argument.
    estimators: Mapping[type, int] = {}


class Tape:
    """Tensors recorded in one run, and handed back in the same order in later ones."""

    def __init__(self) -> None:
        self.entries: list[Tensor] = []
        self._cursor: int | None = None

    @property
    def is_playing(self) -> bool:
        return self._cursor is not None

    def rewind(self) -> None:
        self._cursor = 0

    def hold(self, tensor: Tensor) -> Tensor:
        """While recording, `tensor` itself. Afterwards, what it was then."""
        copy = tensor.detach().clone()
        plain = private.layers(copy)[-1]
        if self._cursor is None:
            self.entries.append(plain)
            return tensor
        if self._cursor == len(self.entries) or self.entries[self._cursor].shape != plain.shape:
            raise Failed("the function took another path")
        with private.unobserved(), torch.inference_mode(plain.is_inference()):
            plain.copy_(self.entries[self._cursor])
        self._cursor += 1
        if tensor.requires_grad and plain is copy:  # as a view made under `no_grad` claims to
            copy.requires_grad = True
        return copy


class Stops:
    """Observe one run to record the stop-gradients; `replay` then keeps their values."""

    def __init__(self, holds: Holds) -> None:
        self.found: dict[Instruction, str] = {}  # held or not
        self._holds = holds
        self._tape = Tape()
        self._escapes: Tape | None = None
        self._aliases: dict[object, tuple[Tensor, Tensor]] = {}
        self._frozen: dict[int, Tensor] = {}

    def replay(
        self, subject: Rerunner, adjust: Adjust, observers: Callable[[], Sequence[Observer]] = tuple
    ) -> Values:
        """The outputs at another point. `observers` makes further observers for each run."""
        self.rewind(subject, torch.float64, adjust, observers())
        return subject.values(adjust=adjust, observers=[*observers(), self])

    def rewind(
        self,
        subject: Rerunner,
        dtype: torch.dtype | None,
        adjust: Adjust,
        others: Sequence[Observer],
    ) -> None:
        """Get ready to observe a run at another point, and to hold the recorded values in it."""
        if self._escapes and self._tape.entries:
            # `x.detach().numpy()` must follow x, so take such values from a run that holds nothing.
            self._escapes = Tape()
            subject.values(dtype, adjust=adjust, observers=[*others, self._escape])
            self._escapes.rewind()
        self._tape.rewind()
        self._aliases.clear()
        self._frozen.clear()

    def __call__(self, call: Call, proceed: Proceed) -> Any:
        if call.escapes:
            return self._escape(call, proceed)
        if any(private.storage(tensor) in self._aliases for tensor in call.written):
            return self._write_through(call, proceed)
        return self._stop(call, proceed)

    def _stop(self, call: Call, proceed: Proceed) -> Any:
        if self._tape.is_playing:
            call = _symmetrized(call)
        if call.name == "requires_grad_":
            return self._freeze(call, proceed)
        if not any(map(is_live, call.tensors)):
            return proceed(call)
        if not torch.is_grad_enabled():
            return self._hold(call, proceed, "no_grad")
        if call.name in ("detach", "detach_"):
            return self._hold(call, proceed, "detach")
        return self._built_in_stop(call, proceed)

    def _built_in_stop(self, call: Call, proceed: Proceed) -> Any:
        """Some calls stop a part of the gradient because that is what they are for."""
        if call.custom in self._holds.estimators:
            return self._straight_through(call, proceed)
        if call.name == "embedding" and not call.custom:
            return self._embedding(call, proceed)
        if call.name == "gumbel_softmax" and call.argument(2, "hard"):
            return self._gumbel_softmax(call, proceed)
        return proceed(call)

    def _meets(self, kind: str) -> bool:
        where = site()
        self.found.setdefault(where, kind)
        return self._holds.at(where)

    def _hold(self, call: Call, proceed: Proceed, kind: str) -> Any:
        if written := call.written:
            return self._hold_write(call, proceed, written) if self._meets(kind) else proceed(call)
        result = proceed(call)
        given = {id(tensor) for tensor in call.tensors}
        if all(id(tensor) in given for tensor in trees.tensors(result)) or not self._meets(kind):
            return result
        sources = {private.storage(tensor) for tensor in call.tensors} - {None}

        def hold(tensor: Tensor) -> Tensor:
            held = self._tape.hold(tensor)
            if held is not tensor and private.storage(tensor) in sources:
                self._aliases[private.storage(held)] = (held, tensor)
            return held

        return trees.replace(hold, result)

    def _hold_write(self, call: Call, proceed: Proceed, written: list[Tensor]) -> Any:
        """Autograd takes a write under `no_grad` to add a constant, so hold the change."""
        before = [tensor.detach().clone() for tensor in written]
        result = proceed(call)
        for tensor, old in zip(written, before, strict=True):
            if not is_live(tensor):
                new = self._tape.hold(tensor)
            else:
                new = (old + self._tape.hold(tensor - old)).where(tensor.isfinite(), tensor)
            if self._tape.is_playing:
                tensor.copy_(new)
        return result

    def _write_through(self, call: Call, proceed: Proceed) -> Any:
        """A held copy stands for a view, so a write to it must reach what it was a view of."""
        memories = {private.storage(tensor) for tensor in call.written}
        pairs = [self._aliases[memory] for memory in memories if memory in self._aliases]
        before = [held.detach().clone() for held, _ in pairs]
        result = self._stop(call, proceed)
        with private.unobserved():
            for (held, view), old in zip(pairs, before, strict=True):
                view.data.add_(held - old)
        return result

    def _freeze(self, call: Call, proceed: Proceed) -> Any:
        """A parameter that is frozen for part of the call keeps its value for that part."""
        tensor, wanted = call.args[0], call.argument(1, "requires_grad", True)
        if wanted and id(tensor) in self._frozen:
            tensor.data = self._frozen.pop(id(tensor))
        elif not wanted and tensor.requires_grad and self._meets("requires_grad_(False)"):
            self._frozen[id(tensor)] = tensor.data
            tensor.data = self._tape.hold(tensor.data)
        return proceed(call)

    def _escape(self, call: Call, proceed: Proceed) -> Any:
        if not call.escapes or not trees.is_float(source := call.args[0]) or is_live(source):
            return proceed(call)
        if not self._escapes:
            self._escapes = Tape()
        return proceed(call.with_argument(0, "self", self._escapes.hold(source)))

    def _embedding(self, call: Call, proceed: Proceed) -> Any:
        """`padding_idx` and `max_norm` are stop-gradients that torch makes on request."""
        ids, weight = call.argument(0, "input"), call.argument(1, "weight")
        padding, max_norm = call.argument(2, "padding_idx"), call.argument(3, "max_norm")
        if max_norm is not None and self._meets("max_norm"):
            limit = (weight, ids.contiguous(), max_norm, call.argument(4, "norm_type", 2.0))
            with torch.no_grad():
                renorm = Call("renorm_", torch.embedding_renorm_, limit, {})
                self._hold_write(renorm, Call.__call__, [weight])
            call = call.with_argument(3, "max_norm", None)
        rows = proceed(call)
        if padding is None:
            return rows
        is_padding = (ids == padding % len(weight)).unsqueeze(-1)
        if not private.layers(is_padding)[-1].any() or not self._meets("padding_idx"):
            return rows
        held = self._tape.hold(rows)
        return rows if held is rows else held.where(is_padding, rows)

    def _straight_through(self, call: Call, proceed: Proceed) -> Any:
        soft, hard = call.args[self._holds.estimators[call.custom]].clone(), proceed(call)
        return self._hold_offset(hard, soft) if self._meets("straight-through") else hard

    def _gumbel_softmax(self, call: Call, proceed: Proceed) -> Any:
        if not self._meets("straight-through"):
            return proceed(call)
        logits = call.argument(0, "logits")
        with torch.random.fork_rng([logits.device] if logits.is_cuda else []):
            soft = proceed(call.with_argument(2, "hard", False))
        return self._hold_offset(proceed(call), soft)

    def _hold_offset(self, hard: Tensor, soft: Tensor) -> Any:
        offset = self._tape.hold(hard - soft)
        return soft + offset if self._tape.is_playing else hard


def _symmetrized(call: Call) -> Call:
    is_symmetric = call.name in optable.SYMMETRIC or call.kwargs.get("hermitian")
    matrix = call.args[0] if call.args and is_symmetric else None
    if matrix is None or not matrix.numel():
        return call
    if (matrix - matrix.mH).abs().max() > 0.1 * matrix.abs().max():
        return call  # The other triangle holds something else.
    return call.with_argument(0, "input", (matrix + matrix.mH) / 2)
