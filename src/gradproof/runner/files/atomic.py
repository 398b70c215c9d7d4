"""Writing a file in one step."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path


def replace_file(file: Path, content: bytes, mode: int | None = None) -> None:
    """A reader sees the old file or the whole new one. `mode` is for one that does not exist."""
    draft = file.with_name(f".gradproof-{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        if file.exists():
            status = file.stat()
            mode = status.st_mode
            with suppress(PermissionError, AttributeError):
                os.chown(draft, status.st_uid, status.st_gid)
        if mode is not None:
            draft.chmod(mode)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
