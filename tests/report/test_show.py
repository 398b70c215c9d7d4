"""`gradproof show`, and through it the machine formats and the handling of output."""

import json
import os
import pty
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest
from samples import ROOT, at, broken, clean, finding, guarded, hostile, hostile_run, transformer
from shell import fresh

from gradproof.report import Report, formats, json_file

DATA = Path(__file__).parent / "data"
SAVED = DATA / "report-schema-1.json"
SARIF = jsonschema.Draft4Validator(json.loads((DATA / "sarif-schema-2.1.0.json").read_text()))


@pytest.fixture
def show(command):
    def call(report, *arguments):
        Path("saved.json").write_text(json_file.dumps(report, ROOT))
        return command("show", "saved.json", *arguments)

    return call


def test_a_report_of_schema_1_still_opens_in_every_format_without_torch(tmp_path):
    program = f"""
import sys
sys.modules["torch"] = None
from gradproof import cli
from gradproof.report import formats
for format in formats.FORMATS:
    assert cli.main(["show", {str(SAVED)!r}, "--output-format", format, "-o", format]) == 1
assert cli.main(["rule", "graph-cut"]) == 0
cli.main(["run", "--help"])
"""
    result = fresh("-c", program, cwd=tmp_path)
    assert result.code == 0, result.err
    for format in formats.FORMATS:
        assert "4 parameters get no gradient" in (tmp_path / format).read_text()
    assert "31 +     return torch.stack([recon, kl]).sum()" in (tmp_path / "full").read_text()


def test_no_key_of_schema_1_has_gone_or_changed(command):
    def within(old, new):
        if isinstance(old, dict):
            return all(within(old[key], new[key]) for key in old.keys() - {"version"})
        return all(map(within, old, new)) if isinstance(old, list) and old else old == new

    rewritten = command("show", SAVED, "--output-format", "json").json
    assert within(json.loads(SAVED.read_text()), rewritten)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_round_trips(encoding):
    for report in (broken(), transformer(depth=13), hostile("é\x1b\udcff"), Report()):
        content = json_file.dumps(report, ROOT).replace("\n", "\r\n").encode(encoding)
        assert json_file.loads(content) == (report, ROOT)


def test_json_never_holds_nan():
    report = clean()
    report.parameters[0].gradient_norms[:] = [float("nan"), float("inf"), 1.0]
    norms = json.loads(json_file.dumps(report, ROOT))["parameters"][0]["gradient_norms"]
    assert norms == [None, None, 1.0]


@pytest.mark.parametrize(
    ("damage", "refusal"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: "", "it is empty"),
        (lambda text: "epoch 1\n" + text, "not JSON"),
        (lambda text: "[]", "not a gradproof report"),
        (lambda text: '{"schema": 1}', "status is missing"),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "newer than the schema 1"),
        (lambda text: text.replace('"line": 31', '"line": "31"'), "findings[0].location.line"),
        (lambda text: text.replace('"error"', '"fatal"'), "one of error, warning, note"),
        (lambda text: text.replace('"fix"', '"mend"'), "findings[0].fix is missing"),
    ],
)
def test_a_bad_report_is_refused_with_the_cause(command, damage, refusal):
    Path("bad.json").write_text(damage(SAVED.read_text()))
    code, out, err = command("show", "bad.json")
    assert (code, out) == (2, "")
    assert err.startswith("gradproof: error: cannot show bad.json: ")
    assert refusal in err


def test_a_report_comes_through_a_pipe_onto_an_ascii_screen():
    text = json_file.dumps(clean(unobserved=["größe"]), ROOT)
    code, out, _ = fresh("-m", "gradproof", "show", "-v", "-", stdin=text, PYTHONIOENCODING="ascii")
    assert code == 0
    assert r"not seen: gr\xf6\xdfe" in out
    assert "by step" not in out


@pytest.mark.parametrize(
    ("report", "flags", "code"),
    [
        (clean(), [], 0),
        (clean(findings=[finding(severity="note")]), [], 0),
        (broken(finding(severity="warning")), [], 1),
        (broken(script_error="RuntimeError"), [], 1),
        (broken(internal_error="KeyError"), ["--exit-zero"], 2),
        (clean(script_error="KeyError"), ["--exit-zero"], 3),
        (Report(), [], 3),
        (broken(), ["--exit-zero"], 0),
        (broken(script_error="RuntimeError"), ["--exit-zero"], 3),
        (broken(), ["--ignore", "graph-cut"], 0),
        (broken(), ["--select", "broadcast,non-finite"], 0),
        (broken(), ["--select", "broadcast", "--select", "graph-cut"], 1),
    ],
)
def test_exit_codes(show, report, flags, code):
    assert show(report, *flags).code == code


def test_explain_stays_out_of_machine_output_and_suggests_names(show):
    result = show(broken(), "--output-format", "json", "--explain", "encoder.0.weight")
    assert result.json["status"] == "findings"
    assert "the gradient does not reach encoder.0.weight\n  --> model.py:31:12" in result.err
    code, out, err = show(broken(), "--explain", "decoder.wieght")
    assert code == 2
    assert "error[graph-cut]" in out
    assert "did you mean 'decoder.weight'" in err


@pytest.mark.parametrize(
    "report",
    [
        broken(),
        clean(unobserved=["x"]),
        Report(),
        hostile("a b%é\x1b\udcff"),
        clean(script_error="E"),
        hostile_run("a b%é\x1b"),
        guarded(24),
    ],
)
def test_sarif_is_valid(show, report):
    log = show(report, "--output-format", "sarif").json
    SARIF.validate(log)
    (run,) = log["runs"]
    assert len(run["results"]) == len(report.findings)
    succeeded = report.status in ("clean", "findings")
    assert run["invocations"][0]["executionSuccessful"] == succeeded


def test_sarif_has_relative_paths_rules_and_fixes(show):
    where = at("x.item()", "x.item()", file="my nets/model.py")
    (run,) = show(broken(finding(location=where)), "--output-format", "sarif").json["runs"]
    (result,) = run["results"]
    assert (
        result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]
        == "my%20nets/model.py"
    )
    assert result["ruleId"] in [rule["id"] for rule in run["tool"]["driver"]["rules"]]
    assert result["fixes"][0]["artifactChanges"][0]["replacements"] == [
        {
            "deletedRegion": {"startLine": 31, "startColumn": 12, "endLine": 31, "endColumn": 37},
            "insertedContent": {"text": "torch.stack([recon, kl])"},
        }
    ]


def test_fingerprints_survive_moving_the_code_and_the_checkout():
    def fingerprints(root, *locations):
        moved = [replace(where, file=where.file.replace(ROOT, root)) for where in locations]
        report = broken(*(finding(location=where, message=str(where)) for where in moved))
        results = json.loads(formats.document(report, "sarif", root))["runs"][0]["results"]
        return [result["partialFingerprints"]["primaryLocationLineHash"] for result in results]

    first = at("y = x.item()", "x.item()")
    assert fingerprints(ROOT, first) == fingerprints("/ci", at("\ty = x.item()", "x.item()", 99))
    assert len(set(fingerprints(ROOT, first, replace(first, line=5), at("z = float(x)", "x")))) == 3


def test_github_annotations(show, monkeypatch):
    report = broken(finding(), finding(severity="warning", location=at("f(\n  x)", "f(\n  x)")))
    error, warning = show(report, "--output-format", "github").out.splitlines()
    assert error.startswith(
        "::error title=gradproof (graph-cut),file=model.py,line=31,endLine=31,col=12,endColumn=37::"
    )
    assert "%0Afix: use torch.stack([recon, kl])%0A" in error
    assert warning.startswith(
        "::warning title=gradproof (graph-cut),file=model.py,line=31,endLine=32::"
    )
    assert "nothing was checked" in show(Report(), "--output-format", "github").out
    assert show(clean(), "--output-format", "github").out == ""
    monkeypatch.setenv("GITHUB_WORKSPACE", "/")
    assert "file=project/model.py," in show(report, "--output-format", "github").out


@pytest.mark.parametrize("format", ["sarif", "github"])
def test_ci_paths_never_climb(show, monkeypatch, format):
    def output(file):
        where = replace(finding().location, file=file)
        return show(broken(finding(location=where)), "--output-format", format).out

    assert output(f"{ROOT}/jobs/../model.py") == output(f"{ROOT}/model.py")
    assert output(f"{ROOT}/../lib/net.py") == output("../lib/net.py") == output("/lib/net.py")
    monkeypatch.setenv("GITHUB_WORKSPACE", "/")
    assert ".." not in output(f"{ROOT}/../lib/net.py")


@pytest.mark.parametrize("format", ["sarif", "github"])
def test_a_long_message_keeps_its_start_and_its_end(show, format):
    crashed = clean(script_error="Traceback\n" + "  File x\n" * 2000 + "KeyError: 'label'")
    for report, start, end in [
        (crashed, "the script failed", "KeyError: 'label'"),
        (broken(finding(details=["x" * 9000])), "4 parameters get", "fix: use torch.stack"),
    ]:
        out = show(report, "--output-format", format).out.replace("%0A", " ").replace("\\n", " ")
        assert 3000 < out.index(end) - out.index(start) < 4096 - len(end)


def test_no_workflow_command_is_smuggled_into_an_annotation(show):
    result = show(hostile("a,line=1::b%0A\r\n::add-mask::c"), "--output-format", "github")
    annotation, notice = result.out.splitlines()
    assert notice.startswith("::notice title=gradproof::not seen: ")
    properties = annotation.split("::")[1].split(",")
    assert properties[1] == r"file=a%2Cline=1%3A%3Ab%250A\r\n%3A%3Aadd-mask%3A%3Ac.py"
    assert properties[2:] == ["line=31", "endLine=32"]
    assert "\n::" not in result.err


@pytest.mark.parametrize(
    ("name", "start"), [("r.json", '{\n  "schema"'), ("r.HTML", "<!doctype"), ("r.txt", "error[")]
)
def test_the_suffix_chooses_the_format(show, name, start):
    code, out, err = show(broken(), "-o", name)
    assert (code, out) == (1, "")
    assert "found 1 error" in err
    assert Path(name).read_text().startswith(start)


def test_a_file_is_replaced_whole_through_its_link_and_keeps_its_mode(show):
    Path("real.txt").write_text("old")
    Path("real.txt").chmod(0o640)
    Path("link.txt").symlink_to("real.txt")
    with open("real.txt") as reader:
        show(broken(), "-o", "link.txt")
        assert reader.read() == "old"
    assert Path("real.txt").read_text().startswith("error[")
    assert Path("real.txt").stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir()) == ["link.txt", "real.txt", "saved.json"]


def test_a_named_pipe_is_written_to_and_not_replaced(show):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    show(broken(), "-o", "pipe")
    assert os.read(reader, 6) == b"error["
    os.close(reader)


def test_a_failed_write_keeps_the_old_file_and_prints_the_report(tmp_path):
    (tmp_path / "r.html").write_text("old")
    program = (
        "import resource, sys; from gradproof.cli import main;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); sys.exit(main())"
    )
    code, _, err = fresh("-Bc", program, "show", SAVED, "-o", "r.html", cwd=tmp_path)
    assert code == 2
    assert "error[graph-cut]" in err
    assert "could not write r.html: File too large" in err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_real_terminal_gets_colour_unless_it_declines_and_its_own_width(no_color):
    import termios

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 44))
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": no_color}
    subprocess.run(
        [sys.executable, "-m", "gradproof", "show", SAVED], stdout=theirs, env=environment
    )
    os.close(theirs)
    text = os.read(ours, 65536).decode()
    os.close(ours)
    assert ("\x1b[" in text) == (not no_color)
    assert "encoder.0.bias, encoder.2.weight," in text
    assert "encoder.0.weight, encoder.0.bias" not in text


def test_a_report_that_was_stripped_of_its_traceback_does_not_pass(command):
    stripped = {"schema": 1, "status": "script-failed", "steps": 3, "findings": []}
    Path("stripped.json").write_text(json.dumps(stripped))
    assert command("show", "stripped.json").code == 3


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_behind_stdout_is_not_called_our_bug():
    with open("/dev/full", "w") as full:
        arguments = [sys.executable, "-m", "gradproof", "show", SAVED]
        done = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr == "gradproof: error: could not write to stdout: No space left on device\n"


def test_a_closed_pipe_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [sys.executable, "-m", "gradproof", "show", SAVED]
    done = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_annotations_keep_within_githubs_limit_and_the_whole_run_comes_first(show):
    lines = [replace(finding().location, line=n, end_line=n) for n in range(1, 15)]
    report = replace(broken(*(finding(location=each) for each in lines)), not_restored=["Boom"])
    errors = show(report, "--output-format", "github").out.splitlines()
    assert len(errors) == 10 and "Boom" in errors[0] and "line=1," in errors[1]
    assert "and 6 more" in errors[-1] and "model.py:14" in errors[-1]


def test_a_notebooks_finding_names_a_file_that_exists(show):
    report = broken(finding(location=replace(finding().location, file=f"{ROOT}/nb.ipynb:cell 2")))
    assert "file=nb.ipynb::nb.ipynb:cell 2" in show(report, "--output-format", "github").out
    assert '"uri": "nb.ipynb"' in show(report, "--output-format", "sarif").out


def test_braces_in_a_sarif_message_are_no_placeholder(show):
    log = show(broken(finding(message="{0} of x")), "--output-format", "sarif").json
    assert log["runs"][0]["results"][0]["message"]["text"].startswith("{{0}} of x")
