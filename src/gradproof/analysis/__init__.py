"""From a trace to a report. Nothing here imports torch."""
