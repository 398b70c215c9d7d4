"""What a run found, and the formats that show it. Nothing here imports torch."""

from gradproof.report.model import (
    LOSS,
    SCHEMA,
    Edit,
    Finding,
    Flow,
    GradientError,
    GradientPath,
    Parameter,
    ParameterState,
    Related,
    Report,
    Severity,
    Status,
)
from gradproof.source.location import Location

__all__ = [
    "LOSS",
    "SCHEMA",
    "Edit",
    "Finding",
    "Flow",
    "GradientError",
    "GradientPath",
    "Location",
    "Parameter",
    "ParameterState",
    "Related",
    "Report",
    "Severity",
    "Status",
]
