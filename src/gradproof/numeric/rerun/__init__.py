"""Calls a user's function again, on copies and at any precision."""
