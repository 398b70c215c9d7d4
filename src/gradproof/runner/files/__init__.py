"""Keeps the user's files whole: `writers` notice a change, `originals` sets aside, `undo` ends."""
