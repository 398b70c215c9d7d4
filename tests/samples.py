"""Reports made by hand, so that renderers can be tested without running a model."""

import itertools
import math
from dataclasses import replace

from gradproof.report import (
    LOSS,
    Course,
    Edit,
    Finding,
    Flow,
    ModuleCourse,
    Parameter,
    Related,
    Report,
    Restored,
    Term,
)
from gradproof.source.location import Location

ROOT = "/project"
SUBLAYERS = ("norm1", "attention.qkv", "attention.out", "norm2", "mlp.up", "mlp.down")


def at(source, part, line=31, file="model.py"):
    """The location of `part` within `source`."""
    before, _, _ = source.partition(part)
    start, end = before.split("\n"), (before + part).split("\n")
    columns = len(start[-1]) + 1, len(end[-1]) + 1
    return Location(f"{ROOT}/{file}", line, columns[0], line + len(end) - 1, columns[1], source)


def layer(module, state="updated", scale=1.0, steps=10):
    reached = state in ("updated", "reached")
    norms = [scale * (0.85**n + 0.1 * math.sin(n * 2)) if reached else None for n in range(steps)]
    return [
        Parameter(f"{module}.{name}", module, [8], state, reached, [n and abs(n) for n in norms])
        for name in ("weight", "bias")
    ]


def finding(**changes):
    where = at("    return torch.tensor([recon, kl]).sum()", "torch.tensor([recon, kl])")
    loss = at("    loss.backward()", "loss.backward()", 58, "train.py")
    fields = {
        "rule": "graph-cut",
        "severity": "error",
        "message": "4 parameters get no gradient",
        "fix": "use torch.stack([recon, kl])",
        "location": where,
        "parameters": [f"encoder.{n}.{name}" for n in (0, 2) for name in ("weight", "bias")],
        "related": [Related("it reaches the loss", loss)],
        "label": "copies the values and leaves their history behind",
        "edits": [Edit(where, "torch.stack([recon, kl])")],
    }
    return Finding(**fields | changes)


def broken(*findings, **changes):
    findings = list(findings) or [finding()]
    starved = layer("encoder.0", "starved") + layer("encoder.2", "starved")
    starved[0].path.append(Related("stops here", findings[0].location))
    fields = {
        "steps": 10,
        "backward_calls": 10,
        "findings": findings,
        "parameters": starved + layer("decoder"),
        "flow": [
            Flow("encoder.0", "encoder.2"),
            Flow("encoder.2", "decoder", findings[0].location),
            Flow("decoder", LOSS),
        ],
    }
    return Report(**fields | changes)


def clean(**changes):
    parameters = layer("embed", "frozen") + layer("encoder", scale=0.01) + layer("head")
    flow = [Flow("embed", "encoder"), Flow("encoder", "head"), Flow("head", LOSS)]
    fields = {"steps": 10, "backward_calls": 10, "parameters": parameters, "flow": flow}
    return Report(**fields | changes)


def transformer(cut_after="layers.11.mlp.down", depth=24):
    """A deep model with residual edges. Everything up to `cut_after` is starved."""
    blocks = [f"layers.{n}.{name}" for n in range(depth) for name in SUBLAYERS]
    modules = ["embed.tokens", "embed.positions", *blocks, "norm", "head"]
    edge = modules.index(cut_after) + 1 if cut_after else 0
    parameters = [
        parameter
        for index, name in enumerate(modules)
        for parameter in layer(name, "starved" if index < edge else "updated", 1e-4 * 1.06**index)
    ]
    where = at("            hidden = hidden.detach()", "hidden.detach()", 74)
    pairs = [("embed.tokens", blocks[0]), *itertools.pairwise([*modules[1:], LOSS])]
    pairs += [(f"layers.{n}.attention.out", f"layers.{n}.mlp.down") for n in range(depth)]
    flow = [Flow(a, b, where if a == cut_after else None) for a, b in pairs]
    starved = [p.name for p in parameters if p.state == "starved"]
    cut = finding(
        message=f"{len(starved)} parameters get no gradient",
        location=where,
        label="leaves the history behind",
        fix="drop .detach(), or freeze the layers before it",
        parameters=starved,
        edits=[Edit(where, "hidden")],
    )
    return Report(10, 10, [cut] if cut_after else [], parameters, [], 0, flow)


def with_terms(measured=True):
    source = "    loss = recon + 0.1 * kl + penalty"
    terms = [
        Term(at(source, "recon"), ["encoder", "head"], 0.53, 1.2, 0.31, [0.25, 0.75]),
        Term(at(source, "0.1 * kl"), ["encoder"], 0.002, 3e-4, -0.8, [1.0]),
        Term(at(source, "penalty"), [], 1.5, 0.0),
    ]
    return clean(terms=terms if measured else [Term(t.location, t.modules) for t in terms])


def guarded(depth=48):
    """40,000 steps, in which the embeddings vanish, layers 20 to 23 stall and the head explodes."""
    steps = [*range(1, 11), *range(250, 40_001, 250)]
    report = transformer(None, depth)

    def course(index, name):
        norms = [0.1 * 1.005**index * (1.3 + math.sin(s * index) / 3) / s**0.2 for s in steps]
        ratios = [norm / 50 for norm in norms]
        if name.startswith("embed"):
            norms = [norm * 10 ** (-s / 6000) for norm, s in zip(norms, steps, strict=True)]
        if name == "head":
            norms = [n * 10 ** max(s / 2000 - 15, 0) for n, s in zip(norms, steps, strict=True)]
        if name.startswith(("layers.20.", "layers.21.", "layers.22.", "layers.23.")):
            ratios = [r * (s <= 12_000) for r, s in zip(ratios, steps, strict=True)]
        return ModuleCourse(name, norms, ratios)

    names = dict.fromkeys(parameter.module for parameter in report.parameters)
    modules = list(itertools.starmap(course, enumerate(names)))
    return replace(
        report, steps=40_000, findings=[finding(step=12_001)], course=Course(steps, modules)
    )


def hostile(text):
    """`text` in every place that a user's words can reach."""
    where = at(f"x = f({text})", text, file=f"{text}.py")
    words = dict.fromkeys(("message", "fix", "label"), text)
    found = finding(
        **words,
        location=where,
        parameters=[text],
        related=[Related(text, where)],
        details=[text],
        edits=[Edit(where, text + text)],
    )
    return Report(
        steps=2,
        findings=[found],
        parameters=[Parameter(text, text, [1], "starved", False, [0.0], [Related(text, where)])],
        unobserved=[text],
        flow=[Flow(text, LOSS, where)],
        script_error=text,
    )


def hostile_run(text):
    """`text` in the parts that tell of the whole run."""
    return Report(
        steps=2,
        findings=[finding(rule=text, step=2)],
        incomplete=text,
        left_out=[text] * 3,
        restored=[Restored(text, text)],
        terms=[Term(at(f"x = f({text})", text, file=f"{text}.py"), [text])],
        course=Course([1, 2, 3], [ModuleCourse(text, [1.0] * 3, [0.0] * 3)]),
    )
