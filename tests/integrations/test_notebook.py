"""The magic, in a real Jupyter kernel."""

import re
import textwrap
from types import SimpleNamespace

import pytest
from shell import CUT_LINE, FAULTY, FIXED

manager = pytest.importorskip("jupyter_client.manager")


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    (folder / "pyproject.toml").write_text("[tool.gradproof]\nsteps = 4")
    kernel = manager.KernelManager(transport="ipc", ip=str(folder / "kernel"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        patch.delenv("PYTEST_CURRENT_TEST", raising=False)
        kernel.start_kernel(cwd=folder)
    client = kernel.client()
    client.start_channels()

    def execute(source):
        messages = []
        reply = client.execute_interactive(source, output_hook=messages.append, timeout=300)

        def data(kind):
            return [m["content"]["data"] for m in messages if m["msg_type"] == kind]

        printed = "".join(m["content"]["text"] for m in messages if m["msg_type"] == "stream")
        return SimpleNamespace(
            **reply["content"],
            printed=printed,
            shown=data("display_data"),
            values=data("execute_result"),
        )

    try:
        client.wait_for_ready(timeout=120)
        assert execute("%load_ext gradproof").status == "ok"
        yield execute
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_a_finding_names_the_cell_and_the_line_in_the_editor(cell):
    result = cell("%%gradproof --report kept\n\n" + FAULTY + "kept.steps")
    (report,) = result.shown
    place = f"Cell In[{result.execution_count}]:{CUT_LINE + 2}:16"
    assert f"--> {place}" in report["text/plain"]
    assert place in report["text/html"]
    assert result.values[0]["text/plain"] == "4"


def test_a_finding_in_an_earlier_cell_names_that_cell(cell):
    definitions, _, loop = FAULTY.partition("for batch")
    earlier = cell(definitions).execution_count
    place = f"Cell In[{earlier}]:{CUT_LINE}:16"
    assert place in cell(f"%%gradproof\nfor batch{loop}").shown[0]["text/plain"]
    block = (
        f"import gradproof\nwith gradproof.watch() as w:\n  exec({'for batch' + loop!r})\nw.report"
    )
    assert place in cell(block).values[0]["text/html"]


def test_flags_and_a_clean_cell(cell):
    (report,) = cell("%%gradproof --steps 2\n" + FIXED).shown
    assert "ok: the gradient flows to all 8 parameters" in report["text/html"]
    assert "2 steps watched" in report["text/plain"]
    assert "ok: " in cell("%%gradproof --ignore graph-cut\n" + FAULTY).shown[0]["text/plain"]


def test_a_semicolon_silences_the_value_and_not_the_report(cell):
    result = cell("%%gradproof\n" + FIXED + "6 * 7;  # quiet")
    assert (len(result.shown), result.values) == (1, [])


@pytest.mark.parametrize(
    ("head", "indent"),
    [
        ("%%gradproof\n", "    "),
        ("%%gradproof\n%%time\n", ""),
        ("%%gradproof\n\n%%time\n\n", "  "),
        ("%%time\n%%gradproof\n", ""),
    ],
)
def test_an_indented_or_timed_cell_keeps_its_lines_its_names_and_its_value(cell, head, indent):
    result = cell(head + textwrap.indent(FAULTY + f"answer = {len(head)}\nanswer", indent))
    line = CUT_LINE + head.count("\n")
    assert f"Cell In[{result.execution_count}]:{line}:" in result.shown[0]["text/plain"]
    assert result.values == cell("answer").values == [{"text/plain": str(len(head))}]
    assert ("Wall time" in result.printed) == ("%%time" in head)


def test_another_cell_magic_may_be_nested(cell):
    result = cell("%%gradproof\n%%capture\n" + FAULTY + "print('hidden')")
    assert (result.status, result.printed) == ("ok", "")


def test_a_cell_that_raises_still_fails_and_still_reports(cell):
    result = cell("%%gradproof --steps 100\n" + FAULTY + "1 / 0")
    assert (result.status, result.ename) == ("error", "ZeroDivisionError")
    assert "error[graph-cut]" in result.shown[0]["text/plain"]
    assert "notebook.py" not in re.sub(r"\x1b\[.*?m", "", "".join(result.traceback))


@pytest.mark.parametrize("flags", ["--steps x", "--select graphcut", "--report 1a", "--nope", "'"])
def test_a_bad_flag_is_refused_before_the_cell_runs(cell, flags):
    assert cell(f"%%gradproof {flags}\n1 / 0").ename == "UsageError"


def test_numeric_results_display_as_html(cell):
    cell("import gradproof, torch; x = torch.randn(4, 4)")
    for call, verdict in [
        ("compare(lambda x: x, lambda x: x.T, x)", "different"),
        ("verify(torch.sin, x)", "correct"),
        ("influence(lambda x: x.cumsum(0), x[0])", "influence"),
    ]:
        (result,) = cell(f"gradproof.{call}").values
        assert verdict in result["text/html"] and result["text/plain"].startswith(verdict)


def test_a_guarded_cell_is_checked_to_its_end(cell):
    (report,) = cell("%%gradproof --guard\n" + FIXED).shown
    assert "64 steps watched" in report["text/plain"]
