"""Word vectors from characters."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, groupby, pairwise

import torch
from torch import Tensor, nn

from gradproof.nn._bilstm import WordBiLSTM
from gradproof.nn._per_token import reset_layers
from gradproof.ops._checks import as_count, as_integer, as_integers, check_tensor, describe
from gradproof.ops._device import send
from gradproof.ops._rows import flatten_rows, place_rows

Word = tuple[int, ...]


class CharWordEmbedding(nn.Module):
    """Turns character ids, `(..., chars)`, into word vectors, `(..., out_dim)`.

    Each distinct word is encoded once, and without padding, so a word's vector depends on nothing
    but the word. `padding_idx` is skipped wherever it stands, and a word with no characters is
    zero. With `padding_idx=None` every id is a character.

    The default encoder is a BiLSTM, whose two final states are concatenated. `encoder` may be
    another `nn.LSTM`, `nn.GRU` or `nn.RNN`, or any module that maps `(words, length, char_dim)`
    to `(words, out_dim)`; it is called once for each length of word.

    >>> embedding = CharWordEmbedding(num_chars=128, char_dim=8, out_dim=6)
    >>> embedding(torch.tensor([[[104, 105, 0], [121, 111, 117]]])).shape
    torch.Size([1, 2, 6])
    """

    def __init__(
        self,
        num_chars: int,
        char_dim: int,
        out_dim: int,
        *,
        padding_idx: int | None = 0,
        encoder: nn.Module | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_chars = as_count("num_chars", num_chars, minimum=1)
        self.char_dim = as_count("char_dim", char_dim, minimum=1)
        self.out_dim = as_count("out_dim", out_dim, minimum=1)
        self.padding_idx = _as_padding_idx(padding_idx, self.num_chars)
        self.embedding = nn.Embedding(
            num_chars, char_dim, self.padding_idx, device=device, dtype=dtype
        )

        if encoder is None:
            encoder = WordBiLSTM(char_dim, (out_dim + 1) // 2, device, dtype)
        elif not isinstance(encoder, nn.Module):
            raise TypeError(f"encoder must be an nn.Module, but is {describe(encoder)}")
        self.encoder = encoder.to(device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        self.embedding.reset_parameters()
        reset_layers(self.encoder)

    def extra_repr(self) -> str:
        return f"{self.num_chars}, {self.char_dim}, {self.out_dim}, padding_idx={self.padding_idx}"

    def forward(self, chars: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            # The words decide which calls are made, so tracing would recompile for every batch.
            vectors: Tensor = torch.compiler.disable(self._embed)(chars)
            return vectors
        return self._embed(chars)

    def _embed(self, chars: Tensor) -> Tensor:
        positions, words = self._read_words(chars)
        distinct = sorted(dict.fromkeys(words), key=len, reverse=True)
        numbers = {word: number for number, word in enumerate(distinct)}
        vectors = self._encode_sorted(distinct)
        copies = send(_on_cpu(numbers[word] for word in words), vectors.device)
        return place_rows(vectors.index_select(0, copies), positions, chars.shape[:-1])

    def _read_words(self, chars: Tensor) -> tuple[Tensor, list[Word]]:
        """Return the flat positions of the words that aren't empty, and those words."""
        check_tensor("chars", chars)
        if chars.ndim == 0:
            raise ValueError("chars must have shape (..., chars), but has shape ()")
        ids = flatten_rows(as_integers("chars", chars).cpu(), chars.ndim - 1)
        real = torch.ones_like(ids) if self.padding_idx is None else ids != self.padding_idx
        owners, columns = real.nonzero(as_tuple=True)
        letters = ids[owners, columns].tolist()
        for extreme in (min(letters, default=0), max(letters, default=0)):
            if not 0 <= extreme < self.num_chars:
                raise IndexError(
                    f"chars, of shape {tuple(chars.shape)}, holds the id {extreme}, which is out "
                    f"of range for num_chars={self.num_chars}"
                )
        positions, lengths = owners.unique_consecutive(return_counts=True)
        bounds = pairwise(accumulate(lengths.tolist(), initial=0))
        return positions, [tuple(letters[start:end]) for start, end in bounds]

    def _encode_sorted(self, words: Sequence[Word]) -> Tensor:
        """Encode words that are sorted longest first."""
        device = self.embedding.weight.device
        ids = _on_cpu(chain.from_iterable(words))
        if isinstance(self.encoder, WordBiLSTM):
            alphabet, letters = ids.unique(return_inverse=True)
            vectors = self.embedding(send(alphabet, device))
            states = self.encoder.final_states(vectors, letters, _on_cpu(map(len, words)))
            return states[:, : self.out_dim]  # Two directions give one too many for an odd width.

        shapes = [(len(list(group)), length) for length, group in groupby(words, key=len)]
        # With no words the encoder still runs, so that its gradients are zeros instead of None.
        shapes = shapes or [(0, 1)]
        groups = self.embedding(send(ids, device)).split(
            [count * length for count, length in shapes]
        )
        return torch.cat(
            [self._encode(g.unflatten(0, shape)) for g, shape in zip(groups, shapes, strict=True)]
        )

    def _encode(self, letters: Tensor) -> Tensor:
        vectors: Tensor
        if isinstance(self.encoder, nn.RNNBase):
            _, state = self.encoder(
                letters if self.encoder.batch_first else letters.transpose(0, 1)
            )
            hidden = state[0] if isinstance(state, tuple) else state
            last_layer = hidden[-2:] if self.encoder.bidirectional else hidden[-1:]
            vectors = last_layer.transpose(0, 1).flatten(1)
        else:
            vectors = self.encoder(letters)
        wanted = (letters.shape[0], self.out_dim)
        if not isinstance(vectors, Tensor) or vectors.shape != wanted:
            raise ValueError(
                f"encoder must turn {tuple(letters.shape)} into (words, out_dim) = {wanted}, but "
                f"gave {describe(vectors)}"
            )
        return vectors


def _as_padding_idx(padding_idx: int | None, num_chars: int) -> int | None:
    if padding_idx is None:
        return None
    padding_idx = as_integer("padding_idx", padding_idx)
    if not -num_chars <= padding_idx < num_chars:
        raise ValueError(f"{padding_idx=} is out of range for {num_chars=}")
    return padding_idx % num_chars


def _on_cpu(numbers: Iterable[int]) -> Tensor:
    return torch.tensor(list(numbers), dtype=torch.long, device="cpu")
