"""The final states of a BiLSTM over many short words."""

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from gradproof.ops._device import prefers_few_launches, send

# Words x steps x features, past which running every word to the longest takes too much memory.
_MOST_PADDED_STATES = 2**23


class WordBiLSTM(nn.LSTM):
    """A one-layer bidirectional `nn.LSTM`, with a quicker way to its final states.

    For layers this small, PyTorch's kernels spend most of their time on the set-up of each call,
    and a packed sequence makes a full-size gradient at each step. `final_states` avoids both, and
    runs the two directions together. Unlike cuDNN, it has second derivatives and a backward in
    eval mode.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(input_size, hidden_size, bidirectional=True, device=device, dtype=dtype)

    def final_states(self, alphabet: Tensor, letters: Tensor, lengths: Tensor) -> Tensor:
        """Return `(words, 2 * hidden_size)`.

        `alphabet` holds a vector for each character. `letters` indexes it, one word after another,
        and `lengths` must not increase. Both are on the CPU.
        """
        weights = [
            torch.stack([getattr(self, f"{name}_l0"), getattr(self, f"{name}_l0_reverse")])
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        ]
        steps = int(lengths[0]) if len(lengths) else 1  # One even so, to reach every weight.
        states = len(lengths) * steps * max(self.input_size, self.hidden_size)
        is_padded = (
            prefers_few_launches(alphabet.device)
            and 0 < states <= _MOST_PADDED_STATES
            and all(map(_suits_fused_cell, (alphabet, *weights)))
        )
        return (_padded if is_padded else _packed)(weights, alphabet, letters, lengths, steps)


def _suits_fused_cell(tensor: Tensor) -> bool:
    """The cell has no forward-mode derivative, which a `torch.func` transform may be hiding."""
    return torch.func.debug_unwrap(tensor) is tensor and unpack_dual(tensor).tangent is None


def _packed(
    weights: list[Tensor], alphabet: Tensor, letters: Tensor, lengths: Tensor, steps: int
) -> Tensor:
    """The least arithmetic: each character is projected once, and a word leaves when it ends."""
    w_input, w_hidden, b_input, b_hidden = weights
    table = torch.baddbmm((b_input + b_hidden)[:, None], alphabet.expand(2, -1, -1), w_input.mT)

    # List the letters step by step, as each direction meets them.
    unfinished = torch.arange(steps, device="cpu")[:, None] < lengths
    step, word = unfinished.nonzero(as_tuple=True)
    end = lengths.cumsum(0)[word]
    forwards, backwards = letters[end - lengths[word] + step], letters[end - 1 - step]
    table_rows = send(torch.cat([forwards, backwards + len(alphabet)]), table.device)
    inputs = table.flatten(0, 1).index_select(0, table_rows).unflatten(0, (2, len(step)))

    hidden = cell = table.new_zeros(2, len(lengths), w_hidden.shape[-1])
    finished = []
    for step_inputs in inputs.split(unfinished.sum(1).tolist(), 1):
        count = step_inputs.shape[1]
        if count < hidden.shape[1]:
            hidden, done = hidden.split([count, hidden.shape[1] - count], 1)
            cell = cell[:, :count]
            finished.append(done)
        gates = torch.baddbmm(step_inputs, hidden, w_hidden.mT)
        # Activations are vectorized only on contiguous memory, which repays the copy.
        admit, forget, candidate, emit = (gate.contiguous() for gate in gates.chunk(4, -1))
        cell = torch.addcmul(admit.sigmoid() * candidate.tanh(), forget.sigmoid(), cell)
        hidden = emit.sigmoid() * cell.tanh()
    return torch.cat([hidden, *reversed(finished)], 1).transpose(0, 1).flatten(1)


def _padded(
    weights: list[Tensor], alphabet: Tensor, letters: Tensor, lengths: Tensor, steps: int
) -> Tensor:
    """The fewest launches: one cell of twice the width, which a GPU fuses, runs both directions.

    Every word runs to the last step, on repeats of its last letter. Its state is taken at its end.
    """
    w_input, w_hidden, b_input, b_hidden = weights
    # As the weight of a constant input, the bias needs no launches of its own in backward.
    alphabet = nn.functional.pad(alphabet, (0, 1), value=1.0)
    w_input = _side_by_side(torch.cat([w_input, (b_input + b_hidden)[..., None]], -1))
    w_hidden = _side_by_side(w_hidden)

    words, ends = len(lengths), lengths.cumsum(0)
    step = torch.arange(steps, device="cpu")[:, None].minimum(lengths - 1)
    pairs = letters[torch.stack([ends - lengths + step, ends - 1 - step], -1)]
    inputs = alphabet.index_select(0, send(pairs.flatten(), alphabet.device))

    hidden = cell = alphabet.new_zeros(words, w_hidden.shape[1])
    history = []
    for step_inputs in inputs.view(steps, words, -1).unbind():
        hidden, cell = torch.lstm_cell(step_inputs, (hidden, cell), w_input, w_hidden)
        history.append(hidden)
    last = (lengths - 1) * words + torch.arange(words, device="cpu")
    return torch.cat(history).index_select(0, send(last, alphabet.device))


def _side_by_side(weight: Tensor) -> Tensor:
    """From `(2, 4 * H, D)` to `(8 * H, 2 * D)`: within each gate, a block for each direction."""
    gates: Tensor = weight.unflatten(1, (4, -1)).movedim(0, -1).diag_embed(dim1=1, dim2=3)
    return gates.flatten(3).flatten(0, 2)
