"""The work that ops.py times: each op, the ways to write it by hand, and its floor.

The floor is the same arithmetic on rows that are already packed, or one copy of the result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import conllu
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

from gradproof import ops
from gradproof.nn import CharWordEmbedding

try:
    import torchrua
except ImportError:
    torchrua = None

OURS, FLOOR = "gradproof", "the floor"


@dataclass
class Workload:
    """One piece of work, the ways to write it, and the tensors that get its gradient."""

    title: str
    leaves: list[Tensor]
    candidates: dict[str, Callable[[], Tensor]]

    def __post_init__(self) -> None:
        if torchrua is None:
            self.candidates.pop("torchrua", None)


def apply_where(scale: int) -> Workload:
    batch, length = 64 * scale, 128
    linear = nn.Linear(600, 200)
    x = torch.randn(batch, length, 600, requires_grad=True)
    lengths = torch.linspace(1, length - 1, batch).round().long()[torch.randperm(batch)]
    lengths[lengths.argmax()] = length
    mask = torch.arange(length) < lengths[:, None]
    packed = x.detach()[mask].requires_grad_()

    def boolean_indexing() -> Tensor:
        out = x.new_zeros(batch, length, 200)
        out[mask] = linear(x[mask])
        return out

    def nested() -> Tensor:
        jagged = torch.nested.nested_tensor_from_jagged(x[mask], _offsets(lengths))
        return linear(jagged).to_padded_tensor(0.0, (batch, length, 200))

    def rua() -> Tensor:
        rows = torchrua.L(x, lengths).cat()
        return torchrua.C(linear(rows.data), lengths).left().data

    return Workload(
        "`apply_where`: Linear 600→200 on (64, 128), half padding",
        [x, packed, *linear.parameters()],
        {
            OURS: lambda: ops.apply_where(linear, x, mask),
            "dense, then mask": lambda: linear(x) * mask[..., None],
            "boolean indexing": boolean_indexing,
            "`torch.nested`": nested,
            "torchrua": rua,
            FLOOR: lambda: linear(packed),
        },
    )


def split_pad(scale: int) -> Workload:
    lengths = torch.randint(5, 60, (512 * scale,))
    sizes, shape = lengths.tolist(), (len(lengths), int(lengths.max()), 60)
    values = torch.randn(sum(sizes), 60, requires_grad=True)

    def boolean_assignment() -> Tensor:
        out = values.new_zeros(shape)
        out[torch.arange(shape[1], device=values.device) < lengths[:, None]] = values
        return out

    def nested() -> Tensor:
        jagged = torch.nested.nested_tensor_from_jagged(values, _offsets(lengths))
        return jagged.to_padded_tensor(0.0, shape)

    return Workload(
        "`split_pad`: 512 sentences of 5-59 words, 60-d",
        [values],
        {
            OURS: lambda: ops.split_pad(values, lengths)[0],
            "boolean assignment": boolean_assignment,
            "`pad_sequence(split)`": lambda: pad_sequence(values.split(sizes), batch_first=True),
            "`torch.nested`": nested,
            "torchrua": lambda: torchrua.C(values, lengths).left().data,
            FLOOR: lambda: nn.functional.pad(values, (0, 0, 0, shape[0] * shape[1] - len(values))),
        },
    )


def apply_at(scale: int) -> Workload:
    batch = 256 * scale
    linear = nn.Linear(51, 51)
    x = torch.randn(batch, 20, 51, requires_grad=True)
    index = torch.randint(20, (batch,))
    packed = torch.randn(batch, 51, requires_grad=True)

    def loop() -> Tensor:
        out = x.clone()
        for sample, row in enumerate(index.tolist()):
            out[sample, row] = linear(x[sample, row])
        return out

    def clone_and_index() -> Tensor:
        out, samples = x.clone(), torch.arange(batch, device=x.device)
        out[samples, index] = linear(x[samples, index])
        return out

    return Workload(
        "`apply_at`: Linear on one row each of (256, 20, 51)",
        [x, packed, *linear.parameters()],
        {
            OURS: lambda: ops.apply_at(linear, x, index),
            "clone and index": clone_and_index,
            "a loop": loop,
            FLOOR: lambda: linear(packed),
        },
    )


def add_diagonal_blocks(scale: int) -> Workload:
    size = 16
    count = round(128 * scale**0.5)  # The size of the work is the area of the matrix.
    total = count * size
    x = torch.randn(total, total, requires_grad=True)
    q = torch.randn(total, 32, requires_grad=True)
    mask = torch.block_diag(*torch.ones(count, size, size))

    def blocks() -> Tensor:
        rows = q.view(count, size, 32)
        return rows @ rows.mT

    return Workload(
        "`add_diagonal_blocks`: T=2048, B=16, blocks `q @ q.T` of 32-d rows",
        [x, q],
        {
            OURS: lambda: ops.add_diagonal_blocks(x, blocks()),
            "a mask": lambda: x + mask * (q @ q.T),
            "`torch.block_diag`": lambda: x + torch.block_diag(*blocks()),
            FLOOR: x.clone,
        },
    )


def char_word_embedding(scale: int, conllu_file: Path) -> Workload:
    corpus = conllu.parse(conllu_file.read_text(encoding="utf-8"))
    sentences = [corpus[number] for number in torch.randperm(len(corpus))[: 128 * scale].tolist()]
    words = [[w["form"].encode()[:20] for w in s if isinstance(w["id"], int)] for s in sentences]
    chars = pad_sequence(
        [torch.tensor([list(word.ljust(20, b"\0")) for word in s]) for s in words], batch_first=True
    )
    layer = CharWordEmbedding(256, 25, 60)
    lengths = (chars != 0).sum(-1)
    real = lengths > 0

    def last_states(sequence: nn.utils.rnn.PackedSequence) -> Tensor:
        _, (hidden, _) = layer.encoder(sequence)
        out = hidden.new_zeros(*real.shape, 60)
        out[real] = torch.cat([hidden[0], hidden[1]], -1)
        return out

    def packed_lstm() -> Tensor:
        ids = pack_padded_sequence(
            chars[real], lengths[real].cpu(), batch_first=True, enforce_sorted=False
        )
        return last_states(ids._replace(data=layer.embedding(ids.data)))

    def rua() -> Tensor:
        return last_states(torchrua.C(layer.embedding(chars[chars != 0]), lengths[real]).pack())

    # The floor: nn.LSTM on as many letters as the distinct words have, in one rectangle.
    distinct_letters = sum(map(len, {word for sentence in words for word in sentence}))
    packed = torch.randint(1, 256, (6, distinct_letters // 6))
    return Workload(
        "`CharWordEmbedding(256, 25, 60)`: 128 sentences of real text",
        list(layer.parameters()),
        {
            OURS: lambda: layer(chars),
            "a packed BiLSTM": packed_lstm,
            "torchrua": rua,
            FLOOR: lambda: layer.encoder(layer.embedding(packed))[1][0],
        },
    )


def _offsets(lengths: Tensor) -> Tensor:
    return nn.functional.pad(lengths.cumsum(0), (1, 0))


BUILDERS: dict[str, Callable[..., Workload]] = {
    "apply_where": apply_where,
    "split_pad": split_pad,
    "apply_at": apply_at,
    "add_diagonal_blocks": add_diagonal_blocks,
    "CharWordEmbedding": char_word_embedding,
}
