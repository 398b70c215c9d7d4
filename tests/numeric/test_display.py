from html.parser import HTMLParser

import torch
from numeric.known_pairs import DIFFERENT
from torch import randn

from gradproof import compare, influence, verify

HOSTILE = "<script>alert(1)</script>\x1b[31m"


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(result._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def hot_cells(self):
        return [found for tag, found in self.tags if tag == "rect" and "opacity" in found]


def test_a_comparison_shows_its_line_table_and_heat_map():
    result = compare(*DIFFERENT["loop_and_mask_with_broadcasting_bug"]())
    page = Page(result)
    assert len(page.hot_cells()) == 48
    for text in (page.text, str(result)):
        for expected in ("different", "float64", "4x4 diagonal blocks", "(1e-5 * scale)"):
            assert expected in text
    assert not any({"src", "href"} & found.keys() for _, found in page.tags)


def test_large_maps_are_drawn_small():
    result = influence(lambda x: x.cumsum(0), randn(130))
    assert "elements a cell" in str(result)
    assert max(map(len, str(result).splitlines())) < 80
    assert 500 < len(Page(result).hot_cells()) < 1500


def test_users_text_stays_text():
    def raising(x):
        if x.dtype != torch.float32:
            raise ValueError(HOSTILE)
        return x

    def marked_up(x):
        return x * x.data  # <script>alert(1)</script>

    layers = torch.nn.ModuleDict({HOSTILE: torch.nn.Linear(3, 3)})
    for result in (
        verify(raising, randn(3)),
        verify(marked_up, randn(3)),
        verify(lambda x: layers[HOSTILE](x), randn(3)),
        compare(lambda x: {HOSTILE: x}, lambda x: {HOSTILE: -x}, randn(3)),
        influence(lambda x: {HOSTILE: x}, randn(3)),
    ):
        page = Page(result)
        assert "<script>alert(1)</script>" in page.text
        assert "script" not in [tag for tag, _ in page.tags]
        assert "\x1b" not in str(result) + page.text
