"""Where a save writes before it renames: a hidden folder, locked for as long as the save lives."""

import contextlib
import re
import secrets
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO

_DRAFT = re.compile(r"\..*\.[0-9a-f]{8}\.draft", re.DOTALL)
_LOCK = "lock"


def replace_whole(target: Path, write: Callable[[Path], None]) -> None:
    """`write` makes a file at the path that it is given, which then takes the target's place."""

    def write_and_rename(folder: Path) -> None:
        write(folder / "checkpoint")
        (folder / "checkpoint").replace(target)

    in_draft(target, write_and_rename)


def in_draft(target: Path, work: Callable[[Path], None]) -> None:
    """`work` gets a folder beside the target, and moves out of it whatever is to last."""
    _clear_abandoned(target.parent)
    while True:
        # A folder, because safetensors writes a temporary file of its own beside the one it makes.
        folder = _new_name(target)
        folder.mkdir()
        try:
            with (folder / _LOCK).open("wb") as lock:
                _take(lock)
                work(folder)
            return
        except Exception:
            # Where locks do not reach, as between some machines, another save may have cleared it.
            if folder.exists() or not target.parent.is_dir():
                raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _new_name(target: Path) -> Path:
    return target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.draft")


def _take(lock: IO[bytes]) -> bool:
    """False if a living process holds it. Windows needs none: it renames no folder in use."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
    return True


def _clear_abandoned(folder: Path) -> None:
    """Of any checkpoint, since the next one often has another step in its name."""
    for draft in [path for path in folder.glob(".*.draft") if _DRAFT.fullmatch(path.name)]:
        with contextlib.suppress(OSError):  # it is someone else's, or already gone
            if draft.is_symlink() or not draft.is_dir():
                draft.unlink()
                continue
            with (draft / _LOCK).open("ab") as lock:
                is_abandoned = _take(lock)
            if is_abandoned:  # renamed first, so that a save that is alive finds all of it gone
                shutil.rmtree(draft.rename(_new_name(draft)))
