"""Writes that autograd can't see."""
