"""Checks that plug into the pipeline, one to a folder. docs/architecture.md shows how."""
