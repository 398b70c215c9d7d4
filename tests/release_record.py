"""Describes the gradproof that is imported. As a script, it stores that for test_release.py."""

import inspect
import json
import re
import shutil
import tempfile
from importlib import import_module
from pathlib import Path

import torch
from shell import forked
from torch import nn

import gradproof

STORED = Path(__file__).parent / "compatibility" / "release"
MODULES = ["gradproof", *(f"gradproof.{name}" for name in ("ops", "nn", "testing", "callbacks"))]
# Each is run in a folder made by `set_up`. Between them they use every flag and every setting.
COMMANDS = [
    "run --steps 2 -o out.json train.py",
    "run --keep-going --eager --exit-zero --output-file out.json -m train",
    "run --prove --select graph-cut -v --explain head.weight -o out.json train.py",
    "run --ignore graph-cut,broadcast --verbose --output-format json -o out.json train.py",
    "run -o out.json train.py crash",
    "run -o out.json train.py idle",
    "run -o out.json configured/train.py",
    "run -o out.json configured/old/train.py",
    "run --steps 0 train.py",
    "run missing.py",
    "show report.json -o out.json",
    "show report.json --select broadcast --explain head.bias --exit-zero -v -o out.json",
    "show report.json --ignore ALL --output-file out.json",
    *(
        f"show report.json --output-format {name}"
        for name in ("full", "concise", "json", "html", "sarif", "github")
    ),
    "rule graph-cut",
    "rule no-such-rule",
    "demo --output-format concise -v -o out.txt",
    "--version",
    "-V",
]


def signature(function):
    """Each parameter's name, kind and default."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def public_calls(module):
    """The signature of each public function and class, and of the methods that we define."""
    calls = {}
    for name in import_module(module).__all__:
        public = getattr(import_module(module), name)
        calls[name] = signature(public.__init__ if inspect.isclass(public) else public)
        if inspect.isclass(public) and module != "gradproof.callbacks":  # the trainers call those
            methods = inspect.getmembers(public, inspect.isfunction)
            calls |= {f"{name}.{n}": signature(f) for n, f in methods if _is_our_method(n, f)}
    return calls


def _is_our_method(name, function):
    is_public = not name.startswith("_") or re.fullmatch(
        "__r?(add|sub|mul|matmul|truediv|neg)__", name
    )
    return is_public and function.__module__.startswith("gradproof")


def attributes():
    """The public attributes of what the public functions return."""
    x = torch.ones(2, requires_grad=True)
    report = gradproof.check(lambda x: x.detach() * 2, x)
    path = report.path(report.parameters[0].name)
    results = {
        "report": report,
        "finding": report.findings[0],
        "location": report.findings[0].location,
        "parameter": report.parameters[0],
        "path": path,
        "path line": path.lines[0],
        "error": gradproof.GradientError(report),
        "comparison": gradproof.compare(torch.sin, torch.cos, x),
        "verification": gradproof.verify(torch.sin, x),
        "influence": gradproof.influence(torch.sin, x),
        "block diagonal": gradproof.ops.BlockDiagonal(torch.ones(1, 2, 2)),
    }
    return {kind: [n for n in dir(r) if not n.startswith("_")] for kind, r in results.items()}


def layers():
    """Each layer, new, with inputs for it."""
    ours, chars = gradproof.nn, torch.tensor([[[1, 2, 3], [4, 0, 0], [0, 0, 0]]])
    x = torch.linspace(-1, 1, 18).view(2, 3, 3) * torch.tensor([[1.0], [1.0], [0.0]])
    gru = nn.GRU(2, 2, batch_first=True)
    return {
        "TimeDistributed": (ours.TimeDistributed(nn.Linear(3, 2)), [x]),
        "EmbeddingFusion": (ours.EmbeddingFusion([3, 3], 2), [x, x.square()]),
        "OneHotEmbedding": (ours.OneHotEmbedding(3, 2, padding_idx=0), [x]),
        "CharWordEmbedding": (ours.CharWordEmbedding(5, 2, 3), [chars]),
        "CharWordEmbedding with a GRU": (ours.CharWordEmbedding(5, 2, 2, encoder=gru), [chars]),
    }


def set_up(folder):
    (folder / "configured/old").mkdir(parents=True)
    for place in (".", "configured", "configured/old"):
        shutil.copy(STORED / "train.py", folder / place)
    shutil.copy(STORED / "settings.toml", folder / "configured/pyproject.toml")
    shutil.copy(STORED / "report.json", folder)


def outcome(command, folder):
    """The exit code and, if a JSON report was written, its verdict."""
    set_up(folder)
    result = {"exit code": forked("gradproof", *command.split(), cwd=folder).code}
    if (folder / "out.json").exists():
        report = json.loads((folder / "out.json").read_text())
        faults = [f for f in report["findings"] if f["severity"] != "note"]
        result |= {key: report[key] for key in ("schema", "status", "steps")}
        result["faults"] = sorted(f"{f['rule']} at line {f['location']['line']}" for f in faults)
    return result


def _store(name, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (STORED / name).write_text(f"{{\n{lines}\n}}\n")


def main():
    scratch = Path(tempfile.mkdtemp(prefix="project-"))
    shutil.copy(STORED / "train.py", scratch)
    forked("gradproof", "run", "-o", STORED / "report.json", "train.py", cwd=scratch)
    rules = re.findall(r"^([a-z-]+)  ", forked("gradproof", "rule", cwd=scratch).out, re.MULTILINE)
    calls = {module: public_calls(module) for module in MODULES}
    _store("surface.json", {"rules": rules, "attributes": attributes(), **calls})
    _store("outcomes.json", {c: outcome(c, scratch / str(n)) for n, c in enumerate(COMMANDS)})
    torch.manual_seed(0)
    saved = {name: (m.state_dict(), m(*inputs).detach()) for name, (m, inputs) in layers().items()}
    torch.save(saved, STORED / "layers.pt")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
