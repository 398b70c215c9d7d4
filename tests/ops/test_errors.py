"""Bad input gets an error that names the argument and shows the shapes."""

import pytest
import torch
from torch import nn, ones, sin

from gradproof import ops
from gradproof.nn import CharWordEmbedding, EmbeddingFusion, OneHotEmbedding, TimeDistributed
from gradproof.ops import BlockDiagonal

pytestmark = pytest.mark.usefixtures("methods")

X = ones(2, 3, 4)
MASK = torch.tensor([[True, False, True], [True, True, False]])
ROWS, SQUARE = ones(5, 4), ones(6, 6)
MATRIX = BlockDiagonal(ones(3, 2, 2))
PER_TOKEN, FUSION = TimeDistributed(nn.Bilinear(4, 4, 1)), EmbeddingFusion([4, 4], 1)
WORDS = CharWordEmbedding(5, 2, 4)

# Each entry is a call, then the parts of its message, separated by "|".
TYPE_ERRORS = [
    (lambda: ops.apply_where(sin, X, MASK.float()), "mask must be a boolean|float32|(2, 3)"),
    (lambda: ops.apply_where(sin, X.tolist(), MASK), "x[0] must be a tensor|list"),
    (lambda: ops.apply_where(lambda rows: 1.0, X, MASK), "results must be tensors|float"),
    (lambda: ops.apply_where(X, X, MASK), "fn must be a function|(2, 3, 4)"),
    (lambda: ops.apply_at(sin, X, MASK.float()), "index must hold integers|(2, 3)"),
    (lambda: ops.apply_at(sin, X, MASK.byte()), "index must be a boolean|uint8"),
    (lambda: ops.apply_at(sin, X, [[0], [1, 2]]), "index must be a tensor or a list"),
    (lambda: ops.apply_at(sin, X.long(), [0, 1]), "float32|(2, 4)|int64"),
    (lambda: ops.branch(MASK.long(), sin, sin, X), "condition must be a boolean|(2, 3)"),
    (lambda: ops.branch(MASK, sin, lambda r: (r, r), X), "match item for item|tuple"),
    (lambda: ops.split_pad(ROWS), "exactly one of lengths and ends"),
    (lambda: ops.split_pad(ROWS, [5], ends=[5]), "exactly one of lengths and ends"),
    (lambda: ops.split_pad(ROWS, [2.5, 2.5]), "lengths must hold integers|(2,)"),
    (lambda: ops.split_pad(ROWS, [5], max_length=5.5), "max_length must be an integer"),
    (lambda: ops.unpad(X, MASK.long()), "mask must be a boolean|int64|(2, 3)"),
    (lambda: ops.compact(X, MASK.float()), "keep must be a boolean|(2, 3)"),
    (lambda: ops.straight_through(X, X.long()), "soft must be a floating|(2, 3, 4)"),
    (lambda: ops.hard_one_hot(X.long()), "logits must be a floating|int64"),
    (lambda: ops.diagonal_blocks(SQUARE, 2.0), "size must be an integer or a list"),
    (lambda: ops.add_diagonal_blocks(SQUARE, 1.0), "blocks must be a tensor or a list"),
    (lambda: ops.map_diagonal_blocks(sin, SQUARE.long(), 2), "float32|int64"),
    (lambda: BlockDiagonal([ones(1, 1), ones(2, 2).double()]), "one dtype|blocks[1]|float64"),
    (lambda: MATRIX * MATRIX, "can't be scaled by a BlockDiagonal"),
    (lambda: MATRIX + 1, "+ takes a tensor or another BlockDiagonal|int"),
    (lambda: TimeDistributed(sin), "module must be an nn.Module|apply_where"),
    (lambda: PER_TOKEN(), "at least one tensor"),
    (lambda: FUSION(X, X, mask=MASK.float()), "mask must be a boolean|(2, 3)"),
    (lambda: WORDS(X), "chars must hold integers|(2, 3, 4)"),
    (lambda: CharWordEmbedding(5, 2, 4, padding_idx="0"), "padding_idx must be an integer|str"),
    (lambda: CharWordEmbedding(5, 2, 4, encoder="cnn"), "encoder must be an nn.Module|str"),
]
VALUE_ERRORS = [
    (lambda: ops.apply_where(sin, X, MASK[:1]), "mask has shape (1, 3)|(2, 3, 4)"),
    (lambda: ops.apply_where(sin, X, MASK[..., None]), "(2, 3, 1)|(2, 3, 4)"),
    (lambda: ops.apply_where(torch.add, (X, X[:, :1]), MASK), "x[1]|(2, 1, 4)|(2, 3)"),
    (lambda: ops.apply_where(sin, (), MASK), "at least one tensor"),
    (lambda: ops.apply_where(lambda r: r[:1], X, MASK), "given 4 rows|(1, 4)"),
    (lambda: ops.apply_where(sin, X, MASK, fill=ones(3)), "fill has shape (3,)|(4,)"),
    (lambda: ops.apply_where(abs, X.long(), MASK, fill=0.5), "fill=0.5|int64"),
    (lambda: ops.apply_at(sin, X, [0]), "index has shape (1,)|(2, 3, 4)"),
    (lambda: ops.apply_at(sin, X, [[0, 1], [2, 2]]), "row 2 of sample 1 twice|(2, 2)|(2, 3, 4)"),
    (lambda: ops.apply_at(sin, X, [[2, -1], [0, 1]]), "row 2 of sample 0 twice"),
    (lambda: ops.apply_at(lambda r: r[:, :1], X, [0, 1]), "(2, 4) into (2, 1)"),
    (lambda: ops.branch(MASK, torch.mean, sin, X), 'if_true|4 rows|reduction="none"'),
    (lambda: ops.branch(MASK, sin, lambda r: r[:, :1], X), "(4, 4)|(2, 1)"),
    (lambda: ops.branch(MASK, torch.add, torch.add, X, ones(4)), "args[1]|(4,)|(2, 3)"),
    (lambda: ops.branch(MASK, sin, sin), "args must hold a tensor|(2, 3)"),
    (lambda: ops.split_pad(ROWS, [2, 2]), "add up to 4|5 rows|(2,)|(5, 4)"),
    (lambda: ops.split_pad(ROWS, []), "add up to 0|(5, 4)"),
    (lambda: ops.split_pad(ROWS, [2, 5]), "add up to 7|pass them as ends="),
    (lambda: ops.split_pad(ROWS, [6, -1]), "must not be negative|sequence 1|(5, 4)"),
    (lambda: ops.split_pad(ROWS, ends=[3, 2, 5]), "must not decrease|sequence 1|(3,)"),
    (lambda: ops.split_pad(ROWS, ends=[2, 4]), "ends stop at 4|position after|add 1|(5, 4)"),
    (lambda: ops.split_pad(ROWS.byte(), [5], padding_value=-100), "padding_value=-100|uint8"),
    (lambda: ops.split_pad(ROWS.char(), [5], padding_value=128), "padding_value=128|int8"),
    (lambda: ops.split_pad(ROWS.bool(), [5], padding_value=-1), "padding_value=-1|bool"),
    (lambda: ops.split_pad(ROWS.byte(), [5], padding_value=torch.tensor(-1)), "=-1|uint8"),
    (lambda: ops.split_pad(ROWS, [1, 4], max_length=3), "sequence 1 has 4 rows|max_length=3"),
    (lambda: ops.split_pad(ROWS, [5], padding_side="top"), "padding_side|'top'"),
    (lambda: ops.split_pad(ROWS.long(), [5], padding_value=-torch.inf), "padding_value=-inf"),
    (lambda: ops.split_pad(ones(()), [1]), "values must have shape (N, ...)"),
    (lambda: ops.unpad(X, MASK.T), "(3, 2)|padded|(2, 3, 4)"),
    (lambda: ops.compact(X, MASK[0, 0]), "keep needs a sequence dimension|(2, 3, 4)"),
    (lambda: ops.drop_rows(X, [1.0]), "rows has shape (1,)|(2, 3, 4)"),
    (lambda: ops.drop_rows(X, ones(4), atol=-1), "atol|-1"),
    (lambda: ops.straight_through(X[..., :1], X), "(2, 3, 1)|(2, 3, 4)"),
    (lambda: ops.hard_one_hot(X, tau=0), "tau must be positive"),
    (lambda: ops.hard_one_hot(X, tau=ones(4)), "tau must be one number|(4,)"),
    (lambda: ops.hard_one_hot(ones(2, 0)), "at least one class|(2, 0)"),
    (lambda: ops.diagonal_blocks(X, 1), "x must be square|(2, 3, 4)"),
    (lambda: ops.diagonal_blocks(SQUARE, 0), "size must be at least 1"),
    (lambda: ops.diagonal_blocks(SQUARE, [2, 3]), "(2, 3) add up to 5|(6, 6)"),
    (lambda: ops.add_diagonal_blocks(SQUARE, ones(2, 2)), "(..., n, B, B)|(2, 2)"),
    (lambda: ops.add_diagonal_blocks(SQUARE, ones(3, 1, 2)), "(..., n, B, B)|(3, 1, 2)"),
    (lambda: ops.add_diagonal_blocks(SQUARE, ones(1, 2, 2)), "(6, 6)|3 blocks|(1, 2, 2)"),
    (lambda: ops.add_diagonal_blocks(SQUARE, ones(4, 3, 2, 2)), "(4, 3, 2, 2)|(6, 6)"),
    (lambda: ops.add_diagonal_blocks(ones(4, 4, 2, 2), ones(4, 1, 2, 2)), "leading dimensions"),
    (lambda: ops.add_diagonal_blocks(SQUARE, [ones(3, 3), ones(3, 1)]), "blocks[1]|(3, 1)"),
    (lambda: ops.map_diagonal_blocks(lambda b: b[:1], SQUARE, 2), "(3, 2, 2) into (1, 2, 2)"),
    (lambda: BlockDiagonal([]), "at least one block"),
    (lambda: BlockDiagonal([ones(2, 2), ones(3, 1, 1)]), "(2, 2)|(3, 1, 1)"),
    (lambda: MATRIX @ ones(5, 6), "(6, 6)|(5, 6)"),
    (lambda: ones(6, 5) @ MATRIX, "(6, 6)|(6, 5)"),
    (lambda: MATRIX + ones(6), "(6, 6)|(6,)"),
    (lambda: MATRIX * ones(2), "one number|(2,)"),
    (lambda: MATRIX + BlockDiagonal(ones(2, 3, 3)), "(2, 2, 2) and (3, 3)"),
    (lambda: MATRIX.transpose(0, 0), "last two dimensions"),
    (lambda: PER_TOKEN(X, X[:1]), "(2, 3, 4)|(1, 3, 4)"),
    (lambda: PER_TOKEN(X, input2=ones(4), mask=MASK), "input2|(4,)|(2, 3)"),
    (lambda: FUSION(X), "in_dims=(4, 4)|but got [(2, 3, 4)]"),
    (lambda: FUSION(ones(2, 3), ones(2, 5)), "[(2, 4), (2, 4)]|[(2, 3), (2, 5)]"),
    (lambda: FUSION(X, X, mask=MASK[:, 0]), "one entry per token|(2, 3)|(2,)"),
    (lambda: EmbeddingFusion(4, 2), "in_dims must list"),
    (lambda: CharWordEmbedding(5, 2, 4, padding_idx=5), "padding_idx=5|num_chars=5"),
    (lambda: CharWordEmbedding(5, 2, 4, encoder=nn.GRU(2, 3))(MASK.long()), "(1, 4)|(1, 3)"),
    (lambda: OneHotEmbedding(3, 2)(X), "(..., 3)|(2, 3, 4)"),
    (lambda: OneHotEmbedding(4, 2, max_norm=1.0)(X), "max_norm|ids only"),
]
INDEX_ERRORS = [
    (lambda: ops.apply_at(sin, X, [0, 3]), "index 3 of sample 1|3 rows|(2,)|(2, 3, 4)"),
    (lambda: ops.apply_at(sin, X, [[0, -4], [0, 1]]), "index -4 of sample 0"),
    (lambda: ops.apply_at(sin, X[:, :0], [0, 0]), "0 rows|(2, 0, 4)"),
    (lambda: WORDS(torch.tensor([[1, 5]])), "(1, 2)|id 5|num_chars=5"),
    (lambda: WORDS(torch.tensor([[1, -1]])), "id -1"),
]
ERRORS = {TypeError: TYPE_ERRORS, ValueError: VALUE_ERRORS, IndexError: INDEX_ERRORS}


@pytest.mark.parametrize(
    ("kind", "call", "parts"),
    [pytest.param(kind, *case, id=case[1]) for kind, cases in ERRORS.items() for case in cases],
)
def test_the_error_says_what_is_wrong(kind, call, parts):
    with pytest.raises(kind) as raised:
        call()
    for part in parts.split("|"):
        assert part in str(raised.value)
