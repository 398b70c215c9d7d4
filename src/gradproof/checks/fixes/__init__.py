"""Edits of the source that carry out a finding's advice."""
