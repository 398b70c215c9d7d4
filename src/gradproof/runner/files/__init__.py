"""Keeps the user's files whole during a short run.

`syscalls` (Linux) or `writers` (elsewhere) tell the `keeper` of each change before it happens.
`originals` and `logs` remember what was there, and `undo` brings it back.
"""
