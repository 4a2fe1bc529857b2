"""Writes the files that a command was asked for."""

import os
from pathlib import Path

from isolayer.spec import SpecError


def require_writable(path: Path) -> None:
    """For asking at the start, and not after minutes of work."""
    if os.path.isdir(path) or not os.path.isdir(path.parent):  # noqa: PTH112 (these never raise)
        raise SpecError(f"cannot write {path}. Name a file in a folder that exists.")
    if not os.access(path if os.path.lexists(path) else path.parent, os.W_OK):
        raise SpecError(f"cannot write {path}: it is read-only. Choose another place.")


def write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    except OSError as error:
        raise SpecError(f"cannot write {path}: {error.strerror}. Choose another place.") from None
    print(f"wrote {path}")
