"""Conclusions that several rules draw from a trace. Nothing here imports torch."""
