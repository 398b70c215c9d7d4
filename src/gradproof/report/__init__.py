"""What a run found, and the formats that show it. Nothing here imports torch."""

from gradproof.report.model import (
    LOSS,
    SCHEMA,
    Course,
    Edit,
    Finding,
    Flow,
    GradientError,
    GradientPath,
    ModuleCourse,
    Parameter,
    ParameterState,
    Related,
    Report,
    Restored,
    Severity,
    Status,
    Term,
)
from gradproof.source.location import Location

__all__ = [
    "LOSS",
    "SCHEMA",
    "Course",
    "Edit",
    "Finding",
    "Flow",
    "GradientError",
    "GradientPath",
    "Location",
    "ModuleCourse",
    "Parameter",
    "ParameterState",
    "Related",
    "Report",
    "Restored",
    "Severity",
    "Status",
    "Term",
]
