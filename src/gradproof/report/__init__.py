"""What a run found, and the formats that show it. Nothing here imports torch."""

from gradproof.report.learning import Curve, Learning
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
    Verdict,
)
from gradproof.source.location import Location

__all__ = [
    "LOSS",
    "SCHEMA",
    "Course",
    "Curve",
    "Edit",
    "Finding",
    "Flow",
    "GradientError",
    "GradientPath",
    "Learning",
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
    "Verdict",
]
