"""Rewrites a script without changing what it does, and remembers where each statement came from."""

import ast
import builtins
import io
import tokenize

import numpy as np
import torch

FILE_NAMES = ["test_model.py", "evaluate.py", "utils.py", "teacher.py", "main.py"]
COMMENTS = ["# loss.backward()", "# frozen on purpose", "# TODO: detach?", "# [:, None]", ""]
WORDS = ["target", "loss", "log", "ema", "frozen", "mask", "head", "tmp", "metric", "weight"]
_TIED_TO_ITS_PLACE = ast.Yield | ast.YieldFrom | ast.NamedExpr | ast.Lambda | ast.Starred
# What PyTorch, NumPy or Python looks up by name.
_TAKEN = {"self", "super", "needs_input_grad", "saved_tensors", "setup_context", "jvp"}.union(
    *map(dir, (builtins, torch, torch.Tensor, torch.nn, torch.nn.functional, np, np.ndarray)),
    *map(dir, (dict, list, str, torch.autograd.Function, torch.distributions.Normal(0, 1))),
    *map(dir, (torch.nn.Linear(1, 1), torch.nn.TransformerEncoderLayer(1, 1), torch.nn.GRU(1, 1))),
    *map(dir, (torch.nn.BatchNorm1d(1), torch.nn.MultiheadAttention(1, 1), torch.amp.GradScaler)),
    ["step", "state", "param_groups", "defaults", "probs", "logits", "add_param_group"],
)


def statement_lines(tree):
    """From each line to the first line of the innermost statement on it."""
    return {
        line: getattr(node, "origin", node.lineno)
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt)
        for line in range(_first_line(node), node.end_lineno + 1)
    }


def rewrite(text, rng, rewrites):
    """The new text, and for each of its lines, the old line of the statement that it stands for."""
    tree = ast.parse(text)
    for node in _statements(tree):
        node.origin = node.lineno
    for each in rewrites:
        each(tree, rng)
    text = _laid_out_anew(ast.unparse(ast.fix_missing_locations(tree)), rng)
    parsed = ast.parse(text)
    for old, new in zip(_statements(tree), _statements(parsed), strict=True):
        new.origin = old.origin
    return text, statement_lines(parsed)


def rename(tree, rng):
    """Variables, classes, functions and the attributes of `self` get misleading names."""
    nodes = list(ast.walk(tree))
    stored = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)]
    variables = {n.id for n in stored if isinstance(n, ast.Name)}
    variables |= {n.name for n in tree.body if isinstance(n, ast.FunctionDef | ast.ClassDef)}
    attributes = {n.attr for n in stored if ast.unparse(n) == f"self.{getattr(n, 'attr', '')}"}
    members = [each for n in nodes if isinstance(n, ast.ClassDef) for each in n.body]
    docs = {n.value for n in nodes if isinstance(n, ast.Expr)}
    texts = [str(n.value) for n in nodes if isinstance(n, ast.Constant) and n not in docs]
    kept = _TAKEN | {n.arg for n in nodes if isinstance(n, ast.keyword)}
    kept |= {n.asname or n.name for n in nodes if isinstance(n, ast.alias)}
    kept |= {getattr(m, "name", None) or ast.unparse(m).split()[0].strip(":") for m in members}
    kept |= {name for n in nodes for name in getattr(n, "names", ()) if isinstance(name, str)}
    names = sorted(n for n in (variables | attributes) - kept if not any(n in t for t in texts))
    new = {name: f"{rng.choice(WORDS)}_{index}" for index, name in enumerate(names)}
    for node in nodes:
        for field in ("id", "arg", "name", "attr"):
            name = getattr(node, field, None)
            if name in new and (field != "attr" or name in attributes):
                setattr(node, field, new[name])


def name_conditions(tree, rng):
    """`if a > b:` becomes `flag = a > b` and `if flag:`."""
    for index, (block, node) in enumerate(_in_blocks(tree)):
        if isinstance(node, ast.If):
            node.test = _named(f"flag_{index}", node.test, block, node)


def name_parts(tree, rng):
    """`y = f(x).g()` becomes `part = f(x)` and `y = part.g()`."""
    for index, (block, node) in enumerate(_in_blocks(tree)):
        if isinstance(node, ast.Assign | ast.Expr | ast.Return) and rng.random() < 0.5:
            match node.value:
                case ast.Call(ast.Attribute(ast.Call() | ast.BinOp() as first) as method):
                    method.value = _named(f"part_{index}", first, block, node)
                case ast.BinOp(ast.Call() | ast.BinOp() as first):
                    node.value.left = _named(f"part_{index}", first, block, node)
                case ast.Call(ast.Name() | ast.Attribute(ast.Name()), [ast.Call() as first, *_]):
                    node.value.args[0] = _named(f"part_{index}", first, block, node)


def extract_functions(tree, rng):
    """`y = a + b` becomes `y = helper(a, b)`."""
    for index, (_, node) in enumerate(_in_blocks(tree)):
        is_plain = isinstance(node, ast.Assign | ast.AugAssign | ast.Return)
        if not (is_plain and isinstance(node.value, ast.Call | ast.BinOp) and rng.random() < 0.3):
            continue
        inner = list(ast.walk(node.value))
        names = [each for each in inner if isinstance(each, ast.Name)]
        used = {each.id for each in names}
        if used & {"super", "locals"} or any(isinstance(n, _TIED_TO_ITS_PLACE) for n in inner):
            continue
        bound = {each.id for each in names if isinstance(each.ctx, ast.Store)}
        imported = {n.asname or n.name for n in ast.walk(tree) if isinstance(n, ast.alias)}
        call = f"helper_{index}({', '.join(sorted(used - bound - imported - {*dir(builtins)}))})"
        helper = _parsed(f"def {call}: return {ast.unparse(node.value)}", node.origin)
        tree.body.insert(0, helper)
        node.value = ast.parse(call).body[0].value


def move_into_main(tree, rng):
    """All that follows the imports goes into a function."""
    if not any(isinstance(node, ast.Global) for node in ast.walk(tree)):
        kinds = ast.Import | ast.ImportFrom
        start = 1 + max(index for index, node in enumerate(tree.body) if isinstance(node, kinds))
        main = _parsed("def run_all(): pass", 0)
        main.body, tree.body[start:] = tree.body[start:], [main, _parsed("run_all()", 0)]


REWRITES = [name_conditions, name_parts, extract_functions, rename, move_into_main]


def _laid_out_anew(text, rng):
    """Blank lines and comments between statements, and line breaks inside brackets."""
    lines = text.splitlines(keepends=True)
    for token in reversed(list(tokenize.generate_tokens(io.StringIO(text).readline))):
        row, column = token.start
        if token.type == tokenize.NEWLINE and token.string and rng.random() < 0.4:
            gap = f"  {rng.choice(COMMENTS)}\n{rng.choice(COMMENTS)}\n"
        elif token.string == "(" and "f'" not in token.line and rng.random() < 0.15:
            gap, column = "\n", column + 1
        else:
            continue
        lines[row - 1] = lines[row - 1][:column] + gap + lines[row - 1][column:]
    return "".join(lines) + "\n"


def _first_line(statement):
    return min(node.lineno for node in [statement, *getattr(statement, "decorator_list", ())])


def _statements(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]


def _in_blocks(tree):
    """Each statement outside a class's own body, with the list that holds it."""
    holders = [node for node in ast.walk(tree) if not isinstance(node, ast.ClassDef)]
    blocks = [getattr(node, field, None) for node in holders for field in ("body", "orelse")]
    return [(block, node) for block in blocks if isinstance(block, list) for node in block]


def _parsed(text, origin):
    tree = ast.parse(text)
    for node in _statements(tree):
        node.origin = origin
    return tree.body[0]


def _named(name, value, block, statement):
    block.insert(
        block.index(statement), _parsed(f"{name} = {ast.unparse(value)}", statement.origin)
    )
    return ast.Name(name, ast.Load())
