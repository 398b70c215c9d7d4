"""`pytest --gradproof`, and the `gradproof` marker.

Pytest loads this module in every run, so it imports the rest only for a test that is watched.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from gradproof.config import Settings

__all__: list[str] = []

_SETTINGS: pytest.StashKey[Settings] = pytest.StashKey()
_WATCHED: pytest.StashKey[bool] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gradproof").addoption(
        "--gradproof",
        action="store_true",
        help="watch every test, and fail those in which a gradient breaks",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "gradproof(enabled=True): watch this test's gradients, or do not, "
        "with or without --gradproof",
    )
    if config.getoption("gradproof"):
        _settings(config)  # a mistake in them is reported once, before any test runs


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    if not item.stash.get(_WATCHED, False):
        yield
        return
    from gradproof.report import formats
    from gradproof.report.wording import without_traceback
    from gradproof.watcher import Watcher

    settings = _settings(item.config)
    with Watcher(settings.steps, settings=settings) as watched:
        outcome = yield
        if outcome.excinfo is not None:
            watched.stop(outcome.excinfo[1])
    report = without_traceback(watched.report)
    if any(finding.fails for finding in report.findings):
        text = formats.text(report, verbose=item.config.getoption("verbose") > 1)
        if outcome.excinfo is None:
            outcome.force_exception(pytest.fail.Exception(text, pytrace=False))
        else:  # the test's own failure comes first; the report may well explain it
            item.add_report_section("call", "gradproof", text)


def pytest_runtest_setup(item: pytest.Item) -> None:
    marker = item.get_closest_marker("gradproof")
    if marker is None:
        watched = item.config.getoption("gradproof")
    else:
        watched, *extra = [*marker.args, *marker.kwargs.values()] or [True]
        if extra or not isinstance(watched, bool) or set(marker.kwargs) - {"enabled"}:
            pytest.fail("the gradproof marker takes one argument, enabled=True or False", False)
    if watched:
        _settings(item.config)
        item.stash[_WATCHED] = True


def _settings(config: pytest.Config) -> Settings:
    from gradproof.config import SettingsError, load

    if _SETTINGS not in config.stash:
        try:
            config.stash[_SETTINGS] = load(config.rootpath)
        except SettingsError as error:
            raise pytest.UsageError(f"gradproof: {error}") from None
    return config.stash[_SETTINGS]
