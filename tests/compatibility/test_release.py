"""What worked with release 0.1.0 still works. The files in `release` were made by its code."""

import json
import re

import pytest
import release_record
import torch
from release_record import MODULES, STORED
from shell import forked

import gradproof

SURFACE, OUTCOMES, REPORT = (
    json.loads((STORED / f"{name}.json").read_text()) for name in ("surface", "outcomes", "report")
)


def broken_calls(old, new):
    """The ways in which a call that fitted the signature `old` may not fit `new`."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for old_place, (name, old_kind, old_default) in enumerate(old):
        place, kind, default = now.pop(name, (None, None, None))
        if kind != old_kind and (kind != "POSITIONAL_OR_KEYWORD" or old_kind.startswith("VAR")):
            yield f"{name} is gone, or is passed in another way"
        elif "POSITIONAL" in old_kind and place != old_place:
            yield f"{name} has moved"
        elif old_default not in (None, default):
            yield f"{name} has another default"
    for name, (_, kind, default) in now.items():
        if default is None and not kind.startswith("VAR"):
            yield f"{name} is new, and has no default"


@pytest.mark.parametrize(
    ("new", "is_broken"),
    [
        (lambda a, b=1, *, c=2: None, False),
        (lambda a, b=1, c=2, *, d=3: None, False),
        (lambda a, b=1: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, d=0, b=1, *, c=2: None, True),
        (lambda a, b=0, *, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
    ],
)
def test_a_broken_signature_would_be_noticed(new, is_broken):
    signatures = map(release_record.signature, (lambda a, b=1, *, c=2: None, new))
    assert any(broken_calls(*signatures)) == is_broken


@pytest.mark.parametrize("module", MODULES)
def test_public_names_take_the_same_calls(module):
    if module == "gradproof.callbacks":
        pytest.importorskip("lightning")
        pytest.importorskip("transformers")
    now = release_record.public_calls(module)
    assert SURFACE[module].keys() <= now.keys()
    for name, old in SURFACE[module].items():
        assert not list(broken_calls(old, now[name])), name


def test_results_keep_their_attributes():
    now = release_record.attributes()
    for kind, names in SURFACE["attributes"].items():
        assert set(names) <= set(now[kind]), kind


def test_a_watcher_starts_and_stops_and_calls_back():
    steps, reports, weight = [], [], torch.ones(2, requires_grad=True)
    watcher = gradproof.watch(steps=5, on_step=steps.append, on_report=reports.append)
    watcher.start()
    assert watcher.active
    weight.sum().backward()
    torch.optim.SGD([weight], lr=0.1).step()
    watcher.stop()
    assert (watcher.active, steps, reports) == (False, [1], [watcher.report])


@pytest.mark.parametrize("rule", SURFACE["rules"])
def test_rules_keep_their_names(command, rule):
    assert command("rule", rule).code == 0
    assert command("show", STORED / "report.json", "--select", rule, "--exit-zero").code == 0


@pytest.mark.parametrize("line", OUTCOMES)
def test_flags_and_settings_give_the_same_verdict_and_exit_code(line, tmp_path):
    assert release_record.outcome(line, tmp_path) == OUTCOMES[line]


def values(tree, path=""):
    """Every value in a JSON document, by its path."""
    if not isinstance(tree, (dict, list)):
        return {path: tree}
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {p: v for key, item in items for p, v in values(item, f"{path}/{key}").items()}


def test_a_saved_report_is_read_without_loss(command):
    rewritten = command("show", STORED / "report.json", "--output-format", "json").json
    assert values(REPORT).items() <= values(rewritten | {"version": REPORT["version"]}).items()


def test_a_new_report_has_every_key_that_programs_read(tmp_path):
    release_record.set_up(tmp_path)
    report = forked("gradproof", "run", "--output-format", "json", "train.py", cwd=tmp_path).json

    def keys(document):
        return {re.sub(r"/\d+", "", path) for path in values(document)}

    assert keys(REPORT) <= keys(report)


@pytest.mark.parametrize("name", release_record.layers())
def test_a_state_dict_loads_and_gives_the_same_outputs(name):
    state, expected = torch.load(STORED / "layers.pt")[name]
    layer, inputs = release_record.layers()[name]
    layer.load_state_dict(state)
    torch.testing.assert_close(layer(*inputs), expected)
