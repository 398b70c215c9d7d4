"""The HTML report, in headless Chromium."""

import itertools
import os
import shutil
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import (
    ROOT,
    at,
    broken,
    clean,
    finding,
    guarded,
    hostile,
    hostile_run,
    layer,
    transformer,
    with_terms,
)

from gradproof.report import LOSS, Flow, Report, Restored, formats
from gradproof.report.html.flow_graph import flow_graph
from gradproof.report.html.graph_layout import draw

# For every piece of text: its contrast (as WCAG measures it), and its height on the screen.
LEGIBILITY = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext('2d', {willReadFrequently: true});
  const luminance = colours => {
    for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(v => v / 255)
      .map(v => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const hasText = e => [...e.childNodes].some(n => n.nodeType === 3 && n.data.trim());
  return [...document.querySelectorAll('.gradproof *')]
    .filter(e => hasText(e) && e.checkVisibility() && e.getClientRects().length).map(e => {
      const layers = [], style = getComputedStyle(e), drawn = e.tagName === 'text';
      for (let p = e; p; p = p.parentElement) layers.unshift(getComputedStyle(p).backgroundColor);
      if (drawn) layers.push(getComputedStyle(e.parentNode.querySelector('rect')).fill);
      const ratio = luminance(layers) / luminance([drawn ? style.fill : style.color]);
      const size = parseFloat(style.fontSize) * (drawn ? e.getScreenCTM().a : 1);
      return [e.textContent, Math.max(ratio, 1 / ratio), size];
    });
}"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    executable = next(filter(None, map(shutil.which, names)), None)
    if executable is None:
        pytest.skip("Chromium is not on PATH, and CHROMIUM does not name it")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable)


@pytest.fixture
def visit(browser, tmp_path):
    page = browser.new_page()
    file = tmp_path / "report.html"
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def go(report):
        file.write_text(formats.document(report, "html", ROOT), encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield go
    page.close()
    assert set(requests) == {file.as_uri()}
    assert not complaints


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def colour(page, selector, name):
    value = page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{name}")
    return [float(part) for part in value.removeprefix("rgb(").removesuffix(")").split(",")]


def test_the_page_shows_the_finding_the_road_and_every_layer(visit):
    page = visit(transformer())
    assert texts(page, "h1") == ["failed: found 1 error"]
    assert texts(page, "mark") == ["hidden.detach()", "loss.backward()", ".detach()"]
    assert texts(page, ".gp-added .gp-text") == ["hidden = hidden"]
    assert texts(page, ".gp-box.gp-cut title") == ["model.py:74"]
    assert texts(page, ".gp-box.gp-starved title")[-2:] == ["layers.0-5", "layers.6-11"]
    assert texts(page, ".gp-box.gp-updated title") == [
        "layers.12-17",
        "layers.18-23",
        "norm",
        "head",
    ]
    red, green, blue = colour(page, ".gp-arrow.gp-cut path", "stroke")
    assert red > 3 * max(green, blue)
    assert texts(page, "tbody th")[2:26] == [f"layers.{n}" for n in range(24)]
    assert page.locator("tbody i[style]").count() == 14 * 10

    hidden = page.get_by_text("layers.11.mlp.down.bias")
    assert not hidden.is_visible()
    page.get_by_text("and 142 more").click()
    assert hidden.is_visible()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_deep_transformer_is_legible_on_any_screen(visit, scheme):
    report = transformer("layers.11.attention.qkv")
    report.findings.append(finding(severity="warning", details=["a" * 200]))
    report = replace(report, terms=with_terms().terms, course=guarded(24).course)
    report.restored.append(Restored("d" * 200, "e" * 200))
    page = visit(replace(report, script_error="b" * 300, unobserved=["c" * 200]))
    page.emulate_media(color_scheme=scheme)
    assert (max(colour(page, ".gradproof", "backgroundColor")) < 60) == (scheme == "dark")
    for width in (1400, 800, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        measures = page.evaluate(LEGIBILITY)
        assert len(measures) > 150
        assert [m for m in measures if m[1] < 4.5 or m[2] < 8] == []
    assert page.evaluate(
        """[...document.querySelectorAll('.gp-box text')].every(text =>
           text.getBBox().width < text.parentNode.querySelector('rect').getBBox().width)"""
    )


def test_users_text_stays_text(visit):
    words = "\"'></style></title></svg><img src=x><script>console.log(1)</script>{{7*7}}&amp;"
    page = visit(hostile(words + "\x1b\udcff"))
    assert page.locator("img, script").count() == 0
    for selector in (
        ".gp-finding h2",
        "mark",
        ".gp-name",
        "li",
        "pre",
        "tbody th",
        ".gp-box title",
    ):
        assert texts(page, selector)[0] == words + r"\x1b\udcff"


def test_users_text_stays_text_in_the_terms_and_the_course(visit):
    words = "\"'></title></svg><img src=x><script>console.log(1)</script>"
    page = visit(hostile_run(words))
    assert page.locator("img, script").count() == 0
    for selector in ("li", "li .gp-name", ".gp-terms tbody th", ".gp-track title", ".gp-track th"):
        assert texts(page, selector)[0] == words


def test_terms_are_drawn_against_modules(visit):
    page = visit(with_terms())
    assert texts(page, ".gp-terms b") == ["recon", "0.1 * kl", "penalty"]
    assert texts(page, ".gp-terms tbody th") == ["encoder", "head"]
    assert texts(page, ".gp-terms tbody td") == ["25%", "100%", "", "75%", "", ""]
    assert texts(page, ".gp-terms tfoot td")[-3:] == ["+0.31", "-0.80", "-"]
    page = visit(with_terms(measured=False))
    assert texts(page, ".gp-terms tbody td") == ["●", "●", "", "●", "", ""]


def test_the_plot_marks_the_findings_step_and_shows_the_trends(visit):
    panel = visit(guarded()).locator(".gp-plot svg").first

    def box(selector):
        return panel.locator(selector).first.evaluate(
            "e => { const b = e.getBBox(); return [b.x, b.y, b.y + b.height]; }"
        )

    assert box(".gp-mark")[0] == pytest.approx(100 * 12_001 / 40_000, abs=0.1)
    _, top, bottom = box(".gp-track:not(.gp-exploding, .gp-vanishing)")
    assert box(".gp-exploding")[1] < top - 15
    assert box(".gp-vanishing")[2] > bottom + 15


def test_the_page_does_not_hash_all_modules_for_each_of_them():
    class Name(str):
        hashed = 0

        def __hash__(self):
            Name.hashed += 1
            return super().__hash__()

    parameters = [p for n in range(1000) for p in layer(Name(f"w{n}"), steps=1)]
    draw(flow_graph(clean(parameters=parameters, flow=[Flow("w999", LOSS)])))
    assert 1000 < Name.hashed < 100 * 1000


def test_every_verdict_has_a_page(visit):
    for report, headline in [
        (clean(findings=[finding(severity="note")]), "ok: the gradient flows to all 4 trainable"),
        (Report(), "unchecked: nothing was checked"),
        (clean(script_error="KeyError"), "failed: the script failed"),
        (Report(internal_error="KeyError"), "unchecked: gradproof failed"),
    ]:
        assert texts(visit(report), "h1")[0].startswith(headline)


def test_a_fragment_leaves_its_host_alone_and_follows_the_notebook_theme(visit):
    page = visit(Report())
    host = "<body data-jp-theme-light='false'><h2 id='host'>x</h2><table><td id='cell'>y</table>"
    looks = "['host', 'cell'].map(id => document.getElementById(id).offsetHeight)"
    page.set_content(host)
    before = page.evaluate(looks)
    page.set_content(host + broken()._repr_html_())
    assert page.evaluate(looks) == before
    assert max(colour(page, ".gradproof", "backgroundColor")) < 60


def labels(graph, kind):
    return [node.label for node in graph if node.kind == kind]


def test_only_a_cut_that_is_blamed_is_red():
    report = broken()
    same_line = at(report.findings[0].location.source, "sum()")
    report.flow.append(Flow("decoder", LOSS, same_line))
    assert len(labels(flow_graph(report), "cut")) == len(labels(flow_graph(report), "stop")) == 1


def test_the_gradient_is_drawn_through_frozen_modules_but_not_into_them():
    parameters = layer("embed", "frozen") + layer("adapter") + layer("head", "frozen")
    flow = [Flow("embed", "adapter"), Flow("adapter", "head"), Flow("head", LOSS)]
    edges = flow_graph(clean(parameters=parameters, flow=flow)).edges(data="kind")
    kinds = {source.label: kind for source, _, kind in edges}
    assert kinds == {"embed": "dead", "adapter": "live", "head": "live"}


def test_a_module_that_got_a_gradient_is_never_drawn_as_a_dead_end():
    edges = flow_graph(clean(flow=[Flow("head", LOSS)])).edges(data="kind")
    assert [(a.label, b.label) for a, b, kind in edges if kind == "unseen"] == [("encoder", "loss")]


def test_a_wrappers_name_is_said_once(visit):
    parameters = layer("base.model.body") + layer("base.model.head")
    page = visit(clean(parameters=parameters, flow=[Flow("base.model.head", LOSS)]))
    assert texts(page, "tbody th") == texts(page, ".gp-box.gp-updated title") == ["body", "head"]
    assert texts(page, ".gp-sizes .gp-lede") == ["All within base.model"]


def test_a_cut_repeated_in_every_layer_is_opened_up_once():
    report = transformer(None)
    where = finding().location
    flow = [replace(f, cut=where) if f.source.endswith("norm2") else f for f in report.flow]
    graph = flow_graph(replace(report, flow=flow, findings=[finding()]))
    (cut,) = [node for node in graph if node.kind == "cut"]
    assert [node.label for node in graph.predecessors(cut)] == ["layers.0.norm2"]
    assert [node.label for node in graph if "cut inside" in node.caption] == ["layers.1-23"]


def test_a_long_road_is_cropped_around_the_break():
    names = [f"step_{n}" for n in range(50)]
    where = finding().location
    pairs = itertools.pairwise([*names, LOSS])
    flow = [Flow(a, b, where if a == "step_20" else None) for a, b in pairs]
    graph = flow_graph(
        Report(1, 1, [finding()], [p for name in names for p in layer(name)], flow=flow)
    )
    assert labels(graph, "updated") == names[16:26]
    assert labels(graph, "more") == ["16 more modules", "24 more modules"]


modules = st.sampled_from([*"abcdefghijklmnop", "s.0", "s.1", "s.2", "s.2.x", "long" * 20, LOSS])
cuts = st.sampled_from([None, None, None, finding().location, at("x", "x", 2)])


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.builds(Flow, modules, modules, cuts), min_size=1, max_size=40))
def test_any_graph_is_drawn_small_and_without_overlaps(flow):
    graph = flow_graph(broken(flow=flow))
    drawing = draw(graph)
    assert len(drawing.boxes) <= 15
    assert len(drawing.arrows) == len(graph.edges)
    for box in drawing.boxes:
        assert box.width / 2 <= box.x <= drawing.width - box.width / 2
        assert 0 <= box.y <= drawing.height - box.height
    for a, b in itertools.combinations(drawing.boxes, 2):
        assert a.y != b.y or abs(a.x - b.x) >= (a.width + b.width) / 2
