"""`pytest --gradproof`, and the `gradproof` marker.

Pytest loads this module in every project that has gradproof installed. So it imports the rest only
for a test that is watched, and uses nothing newer than pytest 6.2 and pluggy 0.13.
"""

from __future__ import annotations

from collections.abc import Generator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from gradproof.config import Settings
    from gradproof.report import Report

__all__: list[str] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gradproof").addoption(
        "--gradproof",
        action="store_true",
        help="watch every test, and fail those in which a gradient breaks",
    )
    parser.getgroup("gradproof").addoption(
        "--gradproof-baseline",
        metavar="REPORT",
        help="a saved JSON report, whose findings fail no test",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "gradproof(enabled=True): watch this test's gradients, or do not, "
        "with or without --gradproof",
    )
    config.pluginmanager.register(_TestWatcher(config), "gradproof-watcher")


class _TestWatcher:
    """The hooks that watch each test of one pytest run."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._watched: dict[pytest.Item, Settings] = {}
        self._to_fail: dict[pytest.Item, str] = {}

    @cached_property
    def _settings(self) -> Settings:
        from gradproof.config import SettingsError, load

        try:
            root, baseline = self._config.rootpath, self._config.getoption("gradproof_baseline")
            file = baseline and str(self._config.invocation_params.dir / baseline)
            return load(root).with_baseline(file, "--gradproof-baseline", root)
        except SettingsError as error:
            raise pytest.UsageError(f"gradproof: {error}") from None

    def pytest_configure(self) -> None:
        if self._config.getoption("gradproof"):
            _ = self._settings  # a mistake in them is reported once, before any test runs

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if _is_watched(item):
            self._watched[item] = self._settings

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, None]:
        settings = self._watched.pop(item, None)
        if settings is None:
            yield
            return
        from gradproof.watcher import Options, Watcher

        with Watcher(Options(settings.steps, settings)) as watched:
            watched.trace.is_test = True
            outcome = yield
            error = _own_error(item, outcome)
            watched.stop(error)
        if text := self._complaint(watched.report):
            if error is None:
                self._to_fail[item] = text
            else:  # the test's own failure comes first; the report may well explain it
                item.add_report_section("call", "gradproof", text)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        """A test is failed here, because an old pluggy does not let a wrapper do it."""
        if text := self._to_fail.pop(item, None):
            call.excinfo = call.from_call(lambda: pytest.fail(text, False), call.when).excinfo

    def _complaint(self, report: Report) -> str:
        """The report's text if it fails the test, without the traceback that pytest shows."""
        from dataclasses import replace

        from gradproof.report import formats

        if not any(finding.fails for finding in report.findings):
            return ""
        verbose = self._config.getoption("verbose") > 1
        return formats.text(replace(report, script_error=None), verbose=verbose)


def _is_watched(item: pytest.Item) -> bool:
    marker = item.get_closest_marker("gradproof")
    if marker is None:
        return bool(item.config.getoption("gradproof"))
    enabled, *extra = [*marker.args, *marker.kwargs.values()] or [True]
    if extra or not isinstance(enabled, bool) or set(marker.kwargs) - {"enabled"}:
        pytest.fail("the gradproof marker takes one argument, enabled=True or False", False)
    return enabled


def _own_error(item: pytest.Item, outcome: Any) -> BaseException | None:
    """What the test raised. A unittest case catches it, and pytest keeps it on the item."""
    caught = [info.value for info in getattr(item, "_excinfo", None) or []]
    error: BaseException | None = (
        outcome.excinfo[1] if outcome.excinfo else next(iter(caught), None)
    )
    return error
