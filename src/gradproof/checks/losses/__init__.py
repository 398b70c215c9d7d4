"""Losses that are dropped, broadcast, or send nothing back."""
