import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from samples import ROOT, at, broken, clean, finding, hostile, layer, transformer

from gradproof.report import Edit, Report, formats, module_groups
from gradproof.report.terminal.screen import PLAIN, Screen

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def full(report, screen=PLAIN, **options):
    return formats.document(report, "full", ROOT, screen, **options)


def underlined(text):
    """The characters that stand above carets, as a terminal lays them out."""
    lines, found = text.splitlines(), []
    for code, carets in zip(lines, lines[1:], strict=False):
        if match := re.match(r" +\| *(\^+)", carets):
            columns = range(*match.span(1))
            found.append("".join(c for i, c in enumerate(code) if cell_len(code[:i]) in columns))
    return found


def test_a_finding_reads_like_a_compiler_error():
    assert (
        full(broken())
        == """\
error[graph-cut]: 4 parameters get no gradient
  --> model.py:31:12
31 |     return torch.tensor([recon, kl]).sum()
   |            ^^^^^^^^^^^^^^^^^^^^^^^^^ copies the values and leaves their history behind
   = it reaches the loss at train.py:58
   = no gradient: encoder.0.weight, encoder.0.bias, encoder.2.weight, encoder.2.bias
   = fix: use torch.stack([recon, kl])
31 -     return torch.tensor([recon, kl]).sum()
31 +     return torch.stack([recon, kl]).sum()

failed: found 1 error
        10 steps watched
"""
    )


def test_a_clean_run_shows_what_was_proved():
    assert (
        full(clean(deliberate_stops=2, unobserved=["code inside torch.compile"]))
        == """\
module   with gradient  gradient  by step     state
embed              0/2         -              frozen
encoder            2/2   2.2e-03  ▇▇▅▅▅▃▃▄▂▂  updated
head               2/2   2.2e-01  ▇▇▅▅▅▃▃▄▂▂  updated

not seen: 1 part of the run (use --verbose)

ok: the gradient flows to all 4 trainable parameters
    10 steps watched, 2 stop-gradients judged deliberate
"""
    )


@pytest.mark.parametrize(
    ("report", "verdict"),
    [
        (Report(), "unchecked: nothing was checked"),
        (clean(script_error="KeyError: 1"), "failed: the script failed"),
        (broken(internal_error="KeyError: 1"), "unchecked: gradproof failed"),
        (replace(broken(), findings=[]), "ok: no findings; the gradient flows to 2 of 6"),
        (broken(finding(severity="warning"), finding()), "failed: found 1 error and 1 warning"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_verdict_claims_no_more_than_was_seen(report, verdict):
    assert verdict in full(report)
    assert (report.script_error or report.internal_error or "") in full(report)


def test_notes_are_counted_and_listed_only_when_verbose():
    report = clean(findings=[finding(severity="note")])
    assert "1 note (use --verbose)" in full(report)
    assert "note[graph-cut]" not in full(report)
    assert "note[graph-cut]" in full(report, verbose=True)
    assert "1 note (see report.findings)" in repr(report)


def test_concise_gives_one_whole_line_a_finding_with_errors_first():
    report = broken(finding(severity="warning", rule="broadcast", ranks=[1]), finding())
    rest = ": copies the values and leaves their history behind; fix: use torch.stack([recon, kl])"
    assert formats.document(report, "concise", ROOT, Screen(30)).splitlines()[:2] == [
        "model.py:31:12: error[graph-cut]: 4 parameters get no gradient" + rest,
        "model.py:31:12: warning[broadcast]: 4 parameters get no gradient" + rest,
    ]
    assert "= only on rank 1" in full(report)


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1", "ascii"])
@pytest.mark.parametrize("width", [None, 80, 30])
@pytest.mark.parametrize("lead", ["", "\t\t", "größe = ", "損失 = ", "e\u0301 = ", "y + " * 40])
def test_carets_stand_under_the_span(lead, width, encoding):
    where = at(f"{lead}x.item() + 1", "x.item()")
    text = full(broken(finding(location=where, edits=[])), Screen(width, False, encoding))
    assert underlined(text) == ["x.item()"]
    assert text.encode(encoding).decode(encoding) == text


def test_a_long_span_shows_its_ends():
    call = "f(\n" + "".join(f"    a{n},\n" for n in range(9)) + ")"
    text = full(broken(finding(location=at(f"y = {call} + 1", call, 95), edits=[])))
    assert underlined(text) == ["f(", "a0,", "a1,", "a8,", ")"]
    assert "\n...\n104 |" in text


def test_a_finding_without_source_keeps_its_label():
    where = replace(finding().location, source="")
    text = full(broken(finding(location=where, edits=[Edit(where, "x")])))
    assert "--> model.py:31:12\n   | copies the values" in text
    assert "31 +" not in text


def test_edits_on_one_line_make_one_hunk_and_other_files_are_named():
    source = "z = a.item() + b.item()"
    edits = [
        Edit(at(source, "b.item()"), "b"),
        Edit(at("w = f(\n    1)", "f(\n    1)", 7, "other.py"), "g(1)"),
        Edit(at(source, "a.item()"), "a"),
    ]
    assert (
        "31 - z = a.item() + b.item()\n"
        "31 + z = a + b\n"
        "  --> other.py:7\n"
        " 7 - w = f(\n"
        " 8 -     1)\n"
        " 7 + w = g(1)\n"
    ) in full(broken(finding(edits=edits)))


@pytest.mark.parametrize("width", [30, 41, 60, 80])
def test_narrow_terminals_never_overflow(width):
    for report in (broken(), transformer(depth=14), clean(unobserved=["word " * 30])):
        lines = full(report, Screen(width), verbose=True).splitlines()
        assert max(map(cell_len, lines)) <= width


def test_colour_changes_nothing_but_colour():
    coloured = full(broken(), Screen(colour=True), verbose=True)
    assert "\x1b[1;31merror[graph-cut]" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == full(broken(), verbose=True)


def test_markup_and_escapes_stay_text():
    text = full(hostile("[bold]:smile:\x1b[2J\u202e"), verbose=True)
    assert text.count(r"[bold]:smile:\x1b[2J\u202e") == 15


TRICKS = ["\x1b[31m", "\x9b", "\r", "\n", "::error::", "##[error]", "\udcff", "\u2028", " ", "x"]


@quick
@given(st.lists(st.sampled_from(TRICKS), min_size=1).map("".join), st.sampled_from([None, 30]))
def test_no_control_character_or_workflow_command_gets_through(words, width):
    report = hostile(words)
    texts = [
        formats.document(report, f, ROOT, Screen(width), verbose=True)
        for f in formats.HUMAN_FORMATS
    ]
    for text in [*texts, str(report.path(words))]:
        assert text.replace("\n", "").isprintable()
        assert not re.search(r"^\s*::|##\[", text, re.MULTILINE)


def test_paths_are_relative_only_under_the_working_directory():
    assert "--> /project/model.py:31" in formats.document(broken(), "full", "/proj")
    where = replace(finding().location, file="C:\\work\\nets\\model.py")
    assert "--> nets/model.py" in formats.document(
        broken(finding(location=where)), "full", "C:\\work"
    )


def test_a_gradient_path_shows_where_it_stops():
    text = str(broken().path("encoder.0.weight"))
    assert text.startswith("the gradient does not reach encoder.0.weight\n")
    assert underlined(text) == ["torch.tensor([recon, kl])"]


def test_a_deep_model_folds_at_the_break():
    rows = module_groups.rows(transformer().parameters, 6)
    assert [(row.label, row.reached) for row in rows] == [
        ("embed.tokens", 0),
        ("embed.positions", 0),
        ("layers.0-11", 0),
        ("layers.12-23", 144),
        ("norm", 2),
        ("head", 2),
    ]


def test_many_loose_tensors_still_make_a_short_table():
    parameters = [p for n in range(200) for p in layer(f"w_{n}", "idle" if n == 150 else "updated")]
    rows = module_groups.rows(parameters, 12)
    assert len(rows) == 12
    assert "w_150" in [row.label for row in rows]
    assert sum(len(row.parameters) for row in rows) == 400


def test_a_row_gives_the_norm_of_all_its_parameters_and_keeps_spikes():
    a, b = layer("fc")
    row = module_groups.Row(
        "fc", [replace(a, gradient_norms=[3, 1, None, 90, None]), replace(b, gradient_norms=[4])]
    )
    assert row.norms(10) == [5, 1, None, 90, None]
    assert row.norms(2) == [5, 90]
    assert row.last_norm == 90


names = st.lists(st.sampled_from(["a", "b", "", "0", "1", "2", "3"]), max_size=4).map(".".join)


@quick
@given(st.dictionaries(names, st.booleans(), max_size=30), st.integers(1, 20))
def test_folding_keeps_every_module_once(kinds, limit):
    groups = module_groups.fold(kinds, limit, limit)
    assert sorted(name for group in groups for name in group.modules) == sorted(kinds)
