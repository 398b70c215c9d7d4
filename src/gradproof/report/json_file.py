"""The JSON report: writing it, and reading it back without trusting it."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import types
import typing
from typing import Any, Literal

from gradproof._version import __version__
from gradproof.report.model import SCHEMA, Report, Status

_JSON_TYPES = {str: "a string", int: "an integer", float: "a number", bool: "true or false"}
_NO_REASON = "the saved report does not say why"
T = typing.TypeVar("T")
_field_types = functools.cache(typing.get_type_hints)


class UnreadableReport(ValueError):
    """The file is not a report that this release can show."""


def dumps(report: Report, root: str) -> str:
    """`root` is the run's working directory, from which other formats count their paths."""
    data: dict[str, Any] = {"schema": SCHEMA, "status": report.status, "verdict": report.verdict}
    data |= {"version": __version__, "root": root, **dataclasses.asdict(report)}
    for term in data["terms"]:
        if not all(map(math.isfinite, term["shares"])):
            term["shares"] = []  # shares of a norm that is not finite mean nothing
    return json.dumps(finite(data), indent=2) + "\n"


def finite(data: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(data, dict):
        return {key: finite(value) for key, value in data.items()}
    if isinstance(data, list):
        return [finite(item) for item in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data


def loads(content: bytes) -> tuple[Report, str]:
    return report_from(parse(content))


def report_from(data: Any) -> tuple[Report, str]:
    """The report and its root. Keys that this release does not know are passed over."""
    if not isinstance(data, dict) or type(data.get("schema")) is not int or data["schema"] < 1:
        raise UnreadableReport("it is not a gradproof report: it has no schema number")
    if data["schema"] > SCHEMA:
        raise UnreadableReport(
            f"it has schema {data['schema']}, which is newer than the schema {SCHEMA} that "
            f"gradproof {__version__} reads; upgrade gradproof"
        )
    for key in ("status", "steps", "findings"):
        if key not in data:
            raise UnreadableReport(f"it is incomplete: {key} is missing")
    report = _as_saved(decode(Report, data), _decode(Status, data["status"], "status"))
    return report, _decode(str, data.get("root", ""), "root")


def decode(kind: type[T], data: Any) -> T:
    """A dataclass of plain fields, from the JSON of its `dataclasses.asdict`."""
    return typing.cast(T, _decode(kind, data, ""))


def _as_saved(report: Report, status: Status) -> Report:
    """People strip tracebacks before they share a report. That must not make it pass."""
    if status == "internal-error" and report.internal_error is None:
        return dataclasses.replace(report, internal_error=_NO_REASON)
    if status == "script-failed" and report.script_error is None:
        return dataclasses.replace(report, script_error=_NO_REASON)
    if status == "incomplete" and report.incomplete is None:
        return dataclasses.replace(report, incomplete=_NO_REASON)
    if status != "clean" and report.status == "clean":
        raise UnreadableReport(f"it is damaged: nothing in it explains its status, {status}")
    return report


def parse(content: bytes) -> Any:
    if not content.strip():
        raise UnreadableReport("it is empty")
    try:
        return json.loads(content)  # finds out the encoding, so PowerShell's UTF-16 works too
    except (ValueError, RecursionError) as error:
        if content.lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith(b"{"):
            raise UnreadableReport(f"it is cut short or damaged ({error})") from None
        raise UnreadableReport("it is not JSON; save one with --output-format json") from None


def _decode(kind: Any, value: Any, where: str) -> Any:
    """Build a `kind` from JSON data, as the annotations in model.py describe it."""

    def require(condition: bool, expected: str) -> None:
        if not condition:
            raise UnreadableReport(f"it is damaged: {where} should be {expected}")

    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _decode(arguments[0], value, where)
    if origin is Literal:
        require(value in arguments, f"one of {', '.join(arguments)}")
        return value
    if origin is list:
        require(isinstance(value, list), "a list")
        return [_decode(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if kind in _JSON_TYPES:
        require(type(value) is kind or (kind is float and type(value) is int), _JSON_TYPES[kind])
        return value

    require(isinstance(value, dict), "an object")
    fields = {}
    for field in dataclasses.fields(kind):
        inner = f"{where}.{field.name}".lstrip(".")
        if field.name in value:
            fields[field.name] = _decode(_field_types(kind)[field.name], value[field.name], inner)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise UnreadableReport(f"it is incomplete: {inner} is missing")
    return kind(**fields)
