"""Gradient and update sizes over a guarded run."""
