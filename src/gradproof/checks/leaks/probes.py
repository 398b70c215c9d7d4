"""The questions that are put to a tape: about samples, time, padding, and unread input."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from gradproof.checks.leaks import crossing, recognition
from gradproof.checks.leaks.recognition import Input, Timing
from gradproof.checks.leaks.records import Kind, Leak, Place, Probes
from gradproof.checks.leaks.replay import Inputs, Replay
from gradproof.checks.leaks.tape import Node, Tape, Untapeable, is_opaque
from gradproof.report.dependence import DependenceMap
from gradproof.trace import optable

_MAP_SIZE = 6
_ATTENTIONS = ("multi_head_attention_forward", "scaled_dot_product_attention")


class Prober:
    """Each question costs a forward pass or two, and finding a line as many again."""

    def __init__(self, tape: Tape, found: Probes, place: Callable[[Node], Place]) -> None:
        self._found, self._place = found, place
        predictions = recognition.predictions(tape)
        self._inputs = recognition.inputs(tape.nodes)
        if is_opaque(tape, tape.behind(each.slot for each in predictions) or tape.nodes):
            raise Untapeable("part of the forward pass is compiled, sharded or in a custom kernel")
        timed = [(t, p) for p in predictions for t in recognition.timings(self._inputs, p)]
        # A decoder's input comes before its encoder's, and the next token before one further on.
        timed.sort(key=lambda pair: (pair[0].shift != 1, pair[0].shift))
        self._timing = timed[0][0] if timed else None
        self._prediction = timed[0][1] if timed else predictions[0] if predictions else None
        nodes = tape.behind([self._prediction.slot]) if self._prediction else []
        used = {slot for node in nodes for slot in node.inputs}
        self._inputs = [each for each in self._inputs if each.slot in used]
        if self._timing and self._timing.input not in self._inputs:
            self._timing = None
        if self._prediction and self._inputs:
            self._replay = Replay(tape, self._prediction.slot)

    def ask(self) -> None:
        if not (self._prediction and self._inputs) or not self._replay.plain.isfinite().any():
            return
        main = self._timing.input if self._timing else self._inputs[0]
        padding = recognition.padding(main)
        if self._samples_mix(main, padding):
            return
        if self._timing:
            self._time(self._timing)
        if padding and not self._found.leaks:
            self._padding(main, padding)

    def _rows(self, inputs: Inputs) -> Tensor:
        assert self._prediction is not None
        return self._prediction.rows(self._replay.changes(inputs))

    def _add(self, kind: Kind, evidence: str, node: Node) -> Leak:
        self._found.leaks.append(leak := Leak(kind, evidence, self._place(node)))
        return leak

    def _batch_axes(self, main: Input, padding: recognition.Padding | None) -> list[int]:
        """With several candidates, it is enough that one of them separates."""
        shape, rows = main.values.shape, self._replay.plain.shape
        origin = recognition.batching(main.slot)
        known = [1 - padding.axis] if padding else [origin.axis] if origin else [0, 1]
        known = [self._timing.batch_axis] if self._timing else known  # type: ignore[list-item]
        if (
            len(known) > 1
            and len(shape) <= 3
            and 1 in shape[: 2 if main.vocabulary else len(shape) - 1]
        ):
            return []  # a batch of one sequence
        sizes = shape if main.vocabulary else shape[:-1]
        fitting = [n for n in known if n is not None and n < len(sizes) and sizes[n] > 1]
        if any(map(_picks_by_mask, self._replay.nodes)):  # then the rows' number says nothing
            return fitting
        return [n for n in fitting if shape[n] in rows[:2] or (rows and rows[0] % shape[n] == 0)]

    def _with_samples(self, axis: int, chosen: Tensor) -> Inputs:
        where = chosen.view(*[1] * axis, -1)
        alike = [
            each for each in self._inputs if each.values.shape[axis : axis + 1] == chosen.shape
        ]
        return {each.slot: each.changed(where) for each in alike}

    def _samples_mix(self, main: Input, padding: recognition.Padding | None) -> bool:
        """Also true if the prediction reads no sample at all, which leaves nothing else to ask."""
        mixing = []
        for axis in self._batch_axes(main, padding):
            count = main.values.shape[axis]
            is_chosen = torch.arange(count) == count // 2
            one, others = (self._with_samples(axis, each) for each in (is_chosen, ~is_chosen))
            by_one, by_others = self._rows(one), self._rows(others)
            if not (by_one.any() or by_others.any()):
                if self._replay.is_unchanged(others) and (
                    node := crossing.end_of(self._replay, others)
                ):
                    self._add(Kind.IGNORED, "no prediction changes when the inputs do", node)
                return True
            if not (by_one & by_others).any():
                self._found.shown.append("samples are independent")
                return False
            mixing.append((axis, count, one, others, by_one))
        for axis, count, one, others, by_one in mixing[:1]:
            node, scramble = crossing.between(self._replay, one, others, count)
            leak = self._add(Kind.SAMPLES, self._sample_map(axis, count, by_one), node)
            leak.scramble = self._place(scramble) if scramble else None
            leak.is_single = _is_single(node, count)
            origin = recognition.batching(main.slot)
            # Rows that are reshaped into sequences were put in their order on purpose.
            is_reshaped = bool(node.inputs) and count not in node.inputs[0].shape[:2]
            leak.is_shuffled = bool(origin and origin.is_shuffled) and not is_reshaped
        return bool(mixing)

    def _sample_map(self, axis: int, count: int, by_one: Tensor) -> str:
        """Draws the map, and returns the evidence."""
        if self._timing is not None:
            owner = self._timing.sample
        elif by_one.shape[0] == count or (axis == 0 and by_one.shape[0] % count == 0):
            owner = (
                torch.arange(count).repeat_interleave(by_one.numel() // count).view(by_one.shape)
            )
        else:
            return f"some predictions change both with sample {count // 2} and with the others"
        samples = list(range(min(count, _MAP_SIZE)))
        columns = [self._rows(self._with_samples(axis, torch.arange(count) == n)) for n in samples]
        cells = [[bool(column[owner == row].any()) for column in columns] for row in samples]
        self._found.maps.append(DependenceMap("sample", samples, cells))
        pairs = [(row, n) for row in samples for n in samples if cells[row][n] and row != n]
        pairs += [(row, count // 2) for row in owner[by_one].tolist() if row != count // 2]
        if not pairs:
            return f"the prediction for sample {count // 2} changes with the other samples"
        return "the prediction for sample {} changes with sample {}".format(*pairs[0])

    def _with_positions(self, data: Input, axis: int, where: Tensor) -> Inputs:
        """`where` is by sample and position."""
        dims = max(axis + 1, 2)
        if axis == 0:
            where = where.T if len(where) > 1 else where[0]
        return {
            data.slot: data.changed(
                where.view(len(where), *[1] * (dims - 2), -1) if axis else where
            )
        }

    def _time(self, timing: Timing) -> None:
        data, axis, shift, sample, position, is_scored = timing
        assert self._prediction is not None
        count, steps = int(sample.max()) + 1, data.values.shape[axis]
        is_token = bool(data.vocabulary)
        gap = (
            min(shift, 1) if is_token else shift
        )  # from a position to the first that it must not read
        # Each row is cut after one of its scored positions, and no two neighbours at the same.
        last = torch.zeros(count, dtype=torch.long)
        for row in range(count):
            scored = position[
                (sample == row) & is_scored & (position + max(gap, 1) < steps)
            ].unique()
            last[row] = (
                scored[(len(scored) - 1 - row % 3 * len(scored) // 4)] if len(scored) else -1
            )

        def victims(first: Tensor) -> tuple[Inputs, Tensor]:
            inputs = self._with_positions(data, axis, torch.arange(steps) >= first[:, None])
            return inputs, self._rows(inputs) & is_scored & (position <= last[sample])

        _, ahead = victims(last + max(gap, 1))
        if shift == 0 and victims(last)[1].any():
            leak = self._add(
                Kind.UNSHIFTED,
                "each label is the input token at the same position, which the model reads",
                self._prediction.node,
            )
            leak.reads_ahead = bool(ahead.any())
        elif ahead.any():
            row = int(sample[ahead][0])
            first = torch.where(torch.arange(count) == row, last + max(gap, 1), steps)
            victim, cause = int(position[ahead & (sample == row)].max()), int(first[row])
            share = (steps - cause + 0.4) / (count * steps)
            node = crossing.beyond(
                self._replay,
                self._with_positions(data, axis, torch.arange(steps) >= first[:, None]),
                share,
            )
            self._add(
                Kind.FUTURE,
                f"the prediction at position {victim} changes "
                f"with the input from position {cause} on",
                node,
            )
            self._time_map(timing, row)
        else:
            self._found.shown.append("no position sees its future")
            if is_token and shift == 2:
                self._add(
                    Kind.SHIFTED_TWICE,
                    "each label is the input token two positions on",
                    self._prediction.node,
                )
            elif is_token:
                self._documents(timing)

    def _time_map(self, timing: Timing, row: int) -> None:
        data, axis, _, sample, position, is_scored = timing
        places = position[(sample == row) & is_scored].unique()[-_MAP_SIZE:].tolist()
        everywhere = torch.arange(data.values.shape[axis]).expand(int(sample.max()) + 1, -1)
        columns = [self._rows(self._with_positions(data, axis, everywhere == n)) for n in places]
        cells = [
            [bool(each[(sample == row) & (position == n)].any()) for each in columns]
            for n in places
        ]
        self._found.maps.append(DependenceMap("position", places, cells))

    def _documents(self, timing: Timing) -> None:
        if (documents := recognition.documents(self._replay.nodes, timing)) is None:
            return
        row = int(documents[:, -1].argmax())
        where = (documents == 0) & (torch.arange(len(documents)) == row)[:, None]
        inputs = self._with_positions(timing.input, timing.axis, where)
        is_later = (documents[timing.sample, timing.position] > 0) & timing.is_scored
        if (self._rows(inputs) & is_later).any():
            node = crossing.beyond(self._replay, inputs, (int(where.sum()) + 0.4) / where.numel())
            self._add(
                Kind.DOCUMENTS,
                f"in row {row}, the positions restart, and the second document reads the first",
                node,
            )
        else:
            self._found.shown.append("packed documents are apart")

    def _padding(self, data: Input, padding: recognition.Padding) -> None:
        assert self._prediction is not None
        timing, target = self._timing, self._prediction.target
        pads = padding.where.movedim(padding.axis, 1)
        is_real = None
        if timing is not None:
            is_real = timing.is_scored & ~pads[timing.sample, timing.position]
        elif (
            target is not None and not target.is_floating_point() and target.numel() == pads.numel()
        ):
            is_real = (target.cpu() != self._prediction.ignored) & ~padding.where.reshape(
                target.shape
            )
        elif (
            self._replay.plain.shape[:1] != (len(pads),)
            or pads.shape[1] in self._replay.plain.shape[1:]
        ):
            return  # which of its rows are padding is not known
        # The pad next to the real tokens may be an end-of-text token.
        inner = pads & pads.roll(1, 1) & pads.roll(-1, 1) | pads & _is_edge(pads) & (
            pads.sum(1, keepdim=True) > 1
        )
        if (
            timing
            and target is not None
            and self._prediction.node.kwargs.get("reduction") != "none"
        ):
            scored = (
                timing.is_scored
                & inner[timing.sample, timing.position]
                & (target.cpu() == padding.value)
            )
            if scored.any() and self._prediction.node.kwargs.get("weight") is None:
                share = float(scored.sum() / timing.is_scored.sum())
                self._add(
                    Kind.PADDING_SCORED,
                    f"{share:.0%} of the scored labels are the padding value, {padding.value}",
                    self._prediction.node,
                ).share = share
                return
        row = int(inner.sum(1).argmax())
        where = inner & (torch.arange(len(pads)) == row)[:, None]
        inputs = self._with_positions(data, padding.axis, where)
        changed = self._rows(inputs)
        if not (changed if is_real is None else changed & is_real).any():
            self._found.shown.append("padding changes no prediction")
            return
        node = crossing.beyond(self._replay, inputs, (int(pads[row].sum()) + 0.4) / where.numel())
        self._add(
            Kind.PADDING_READ,
            f"the prediction for sample {row} changes "
            f"with its {int(pads[row].sum())} padded positions",
            node,
        )


def _picks_by_mask(node: Node) -> bool:
    indices = (slot.held for slot in node.inputs[1:] if slot.held is not None)
    return node.name in ("getitem", "masked_select") and any(i.dtype == torch.bool for i in indices)


def _is_edge(pads: Tensor) -> Tensor:
    steps = torch.arange(pads.shape[1])
    return (steps == 0) | (steps == pads.shape[1] - 1)


def _is_single(node: Node, count: int) -> bool:
    """Is the operation given one sequence or set, so that its items can only be the rows?"""
    shape = list(node.inputs[0].shape)
    if node.name in optable.RECURRENT or node.name == _ATTENTIONS[0]:
        carries_state = any(
            slot.node is None and not slot.is_weight or slot.node and slot.node.name == "detach"
            for slot in node.inputs[1:2]
        )
        return (
            len(shape) < 3
            or 1 in shape[:2]
            or count not in shape[:2]
            or (node.name in optable.RECURRENT and carries_state)
        )
    if node.name == _ATTENTIONS[1]:
        return len(shape) < 3 or shape[0] == 1
    return torch.Size(shape).numel() == count
